"""What a model takes in memory once loaded, worked out from its spec alone."""

from dataclasses import dataclass

from inference.checkpoints.checkpoint import CHUNK_VALUES
from inference.families import FAMILIES
from inference.spec import GROUP, ModelSpec, Precision, round_up
from inference.step import STEP_SEQUENCES, STEP_TOKENS

_FLOAT_BYTES = 4
_LOADING_BYTES = 6 * CHUNK_VALUES * _FLOAT_BYTES  # a chunk as read, widened and padded, and the one before it


@dataclass(frozen=True)
class Footprint:
    layer_bytes: int
    kv_bytes_per_token: int  # in one layer
    driver_bytes: int
    working_bytes: int
    working_bytes_per_token: int


def footprint(spec: ModelSpec, precision: Precision) -> Footprint:
    shapes = FAMILIES[spec.family].shapes(spec).values()
    vocabulary_bytes = _tensor_bytes((spec.vocabulary, spec.hidden), precision.for_vocabulary)
    logit_bytes = 2 * STEP_SEQUENCES * spec.vocabulary * _FLOAT_BYTES
    row_values = 4 * spec.intermediate + 4 * spec.hidden + 6 * spec.heads * spec.head_dim
    # Attention's scores for a whole step. The tuned kernels share that much among their threads.
    score_bytes = 2 * STEP_TOKENS * _FLOAT_BYTES
    if precision is Precision.F32:
        kv_bytes = 2 * spec.kv_heads * spec.head_dim * _FLOAT_BYTES
        score_bytes += 2 * kv_bytes  # torch copies one layer's pages together, and the last copy is still alive
    else:
        kv_bytes = 2 * spec.kv_heads * (spec.head_dim + round_up(spec.head_dim, GROUP))
    return Footprint(
        layer_bytes=sum(_tensor_bytes(shape, precision) for shape in shapes),
        kv_bytes_per_token=kv_bytes,
        driver_bytes=vocabulary_bytes * (1 if spec.tied_head else 2) + logit_bytes,
        # Twice a layer's activations, since the allocator does not reuse every freed block.
        working_bytes=_LOADING_BYTES + 2 * STEP_TOKENS * row_values * _FLOAT_BYTES,
        working_bytes_per_token=score_bytes,
    )


def _tensor_bytes(shape: tuple[int, ...], precision: Precision) -> int:
    if len(shape) == 1:
        return shape[0] * _FLOAT_BYTES
    return round_up(shape[0], GROUP) * round_up(shape[1], GROUP) // GROUP * precision.group_bytes

"""What a model takes in memory once loaded, worked out without reading its weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from inference.checkpoints.checkpoint import EMBEDDING, HEAD, Checkpoint, Weight
from inference.checkpoints.tensor import CHUNK_VALUES
from inference.families import FAMILIES
from inference.forms import Form, Quantised, held_form
from inference.spec import GROUP, Precision, round_up
from inference.step import STEP_SEQUENCES, STEP_TOKENS

_FLOAT_BYTES = 4
_LOADING_BYTES = 6 * CHUNK_VALUES * _FLOAT_BYTES  # a chunk as read, widened and padded, and the one before it


@dataclass(frozen=True)
class Footprint:
    layer_bytes: tuple[int, ...]
    kv_bytes_per_token: int  # in one layer
    driver_bytes: int
    head_bytes: int  # the part of that which every step reads
    working_bytes: int
    working_bytes_per_token: int


@lru_cache(maxsize=256)  # every request asks, and a large model has hundreds of tensors
def footprint(checkpoint: Checkpoint, precision: Precision) -> Footprint:
    spec, (*layers, driver) = checkpoint.spec, checkpoint.parts
    shapes = FAMILIES[spec.family].shapes(spec)
    present = [_part_bytes(shapes, layer, precision) if layer else 0 for layer in layers]
    absent_bytes = max(present) or _part_bytes(shapes, {}, precision)
    tables = dict.fromkeys([EMBEDDING] if spec.tied_head else [EMBEDDING, HEAD], (spec.vocabulary, spec.hidden))
    quantised = (tensor for tensor in checkpoint.tensors.values() if isinstance(tensor, Quantised))
    staging_bytes = max((tensor.staging_bytes for tensor in quantised), default=0)
    logit_bytes = 2 * STEP_SEQUENCES * spec.vocabulary * _FLOAT_BYTES
    row_values = 4 * spec.intermediate + 8 * spec.hidden + 6 * spec.heads * spec.head_dim
    # Attention's scores for a whole step. The tuned kernels share that much among their threads.
    score_bytes = 2 * STEP_TOKENS * _FLOAT_BYTES
    if precision is Precision.F32:
        kv_bytes = 2 * spec.kv_heads * spec.head_dim * _FLOAT_BYTES
        score_bytes += 2 * kv_bytes  # torch copies one layer's pages together, and the last copy is still alive
    else:
        kv_bytes = 2 * spec.kv_heads * (spec.head_dim + round_up(spec.head_dim, GROUP))
    return Footprint(
        layer_bytes=tuple(size or absent_bytes for size in present),
        kv_bytes_per_token=kv_bytes,
        driver_bytes=_part_bytes(tables, driver, precision.for_vocabulary) + logit_bytes,
        head_bytes=_tensor_bytes(tables[EMBEDDING], driver.get(HEAD, driver.get(EMBEDDING)), precision.for_vocabulary),
        # Twice a layer's activations: smaller steps keep buffers of their own. Loading comes first.
        working_bytes=_LOADING_BYTES + max(2 * STEP_TOKENS * row_values * _FLOAT_BYTES, staging_bytes),
        working_bytes_per_token=score_bytes,
    )


def _part_bytes(shapes: Mapping[str, tuple[int, ...]], tensors: Mapping[str, Weight], precision: Precision) -> int:
    return sum(_tensor_bytes(shape, tensors.get(name), precision) for name, shape in shapes.items())


def _tensor_bytes(shape: tuple[int, ...], tensor: Weight | None, precision: Precision) -> int:
    if len(shape) == 1:
        return shape[0] * _FLOAT_BYTES
    if tensor is None:  # in a file that is elsewhere; what quantisers leave alone has 16 bits
        return Form.plain(Precision.BF16 if precision is Precision.STORED else precision, shape[1]).matrix_bytes(
            shape[0]
        )
    return held_form(tensor, shape[1], precision).matrix_bytes(shape[0])

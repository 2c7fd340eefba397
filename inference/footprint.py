"""What a model takes in memory once loaded, worked out without reading its weights."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from inference.backends.arrays.gathering import GATHERED_TOKENS
from inference.backends.arrays.layouts import LAYOUTS, Layout, row_bytes
from inference.backends.arrays.plain import DECODED_VALUES
from inference.checkpoints.checkpoint import EMBEDDING, HEAD, Checkpoint, Weight
from inference.checkpoints.tensor import CHUNK_VALUES
from inference.families import needs_of
from inference.families.loading import Need
from inference.forms import Form, held_form
from inference.pools import RUNTIME_BYTES
from inference.spec import GROUP, Attention, Delta, LayerSpec, ModelSpec, Precision, round_up
from inference.step import FEWEST_SLOTS, PAGE_TOKENS, STEP_SEQUENCES, STEP_TOKENS, ring_pages

_FLOAT_BYTES = 4
_LOADING_BYTES = 6 * CHUNK_VALUES * _FLOAT_BYTES  # a chunk as read, widened and padded, and the one before it
_DECODED_BYTES = 12  # held for each weight that the plain path decodes; it moves about three times as many


@dataclass(frozen=True)
class LayerSize:
    """The fields are those of the planner's `LayerCost`."""

    weight_bytes: int
    kv_bytes_per_token: int
    slot_bytes: int
    paged_up_to: int
    unread_bytes: int
    may_start: bool


@dataclass(frozen=True)
class Footprint:
    layers: tuple[LayerSize, ...]
    driver_bytes: int
    head_bytes: int  # the part of that which every step reads
    working_bytes: int
    working_bytes_per_token: int
    drag: float  # how many times as long as reading its weights a token takes


def footprint(checkpoint: Checkpoint, precision: Precision, backend: str = "cpu") -> Footprint:
    layout = LAYOUTS.get(backend)
    spec, (*layer_needs, driver_needs) = checkpoint.spec, needs_of(checkpoint.spec)
    # A layer whose file is elsewhere is taken to be stored like those that are here.
    examples = {name: tensor for part in checkpoint.parts[:-1] for name, tensor in part.items()}
    layers = []
    for index, (block, needs) in enumerate(zip(spec.blocks, layer_needs, strict=True)):
        sizes = _sizes(needs, checkpoint.parts[index] or examples, precision, layout)
        expert_bytes = sum(size for name, size in sizes.items() if needs[name].role == "expert")
        unread_bytes = expert_bytes - expert_bytes * block.experts.chosen // block.experts.count if block.experts else 0
        layers.append(
            LayerSize(
                sum(sizes.values()), *_state(block.mixer, precision, layout), unread_bytes, spec.may_start_at(index)
            )
        )

    ends = _sizes(driver_needs, checkpoint.parts[-1], precision, layout)
    staging_bytes = max((getattr(tensor, "staging_bytes", 0) for tensor in checkpoint.tensors.values()), default=0)
    logit_bytes = (2 + bool(spec.logit_cap)) * STEP_SEQUENCES * spec.vocabulary * _FLOAT_BYTES
    row_values = max(_row_values(spec, block) for block in set(spec.blocks))
    # Twice a layer's activations: smaller steps keep buffers of their own. Loading comes first.
    working_bytes = _LOADING_BYTES + max(2 * STEP_TOKENS * row_values * _FLOAT_BYTES, staging_bytes)
    # Attention's scores for a whole step. The tuned kernels share that much among their threads.
    token_bytes, drag = 2 * STEP_TOKENS * _FLOAT_BYTES, 1.0
    if layout or precision is Precision.F32:  # one layer's pages are copied together, and the last copy is still alive
        gathered_bytes = 2 * max(layer.kv_bytes_per_token for layer in layers)
        working_bytes, token_bytes = working_bytes + GATHERED_TOKENS * gathered_bytes, token_bytes + gathered_bytes
        sharing = max((attention.heads // attention.kv_heads for attention in spec.attentions), default=0)
        token_bytes += sharing * STEP_TOKENS * _FLOAT_BYTES  # a mask for each head that shares keys
    if layout:
        # A GPU may hold the scores of every head at once, and any of them may have to fall back to the plain path.
        token_bytes += max((attention.heads for attention in spec.attentions), default=0) * STEP_TOKENS * _FLOAT_BYTES
        values = sum(math.prod(need.shape) for need in layer_needs[0].values())
        working_bytes += RUNTIME_BYTES[backend] + min(values, DECODED_VALUES) * _DECODED_BYTES
        if backend in ("mlx", "mps"):  # a matrix is laid out in the same memory that it is then copied to
            working_bytes += max(layer.weight_bytes for layer in layers)
        if backend in ("rocm", "mps") and precision in (Precision.Q4, Precision.Q8, Precision.STORED):
            drag = 3 * _DECODED_BYTES * values / layers[0].weight_bytes
    driver_bytes, head_bytes = sum(ends.values()) + logit_bytes, ends.get(HEAD, ends[EMBEDDING])
    return Footprint(tuple(layers), driver_bytes, head_bytes, working_bytes, token_bytes, drag)


def _state(mixer: Attention | Delta, precision: Precision, layout: Layout | None) -> tuple[int, int, int]:
    """Bytes for each token in pages, bytes for each slot, and the context up to which pages take less."""
    if isinstance(mixer, Delta):
        return 0, mixer.state_values * _FLOAT_BYTES, 0
    dim = mixer.head_dim
    halves = dim + (dim if layout else round_up(dim, GROUP))
    head_bytes = 2 * dim * _FLOAT_BYTES if precision is Precision.F32 else 2 * halves
    token_bytes = mixer.kv_heads * head_bytes * (mixer.source is None)
    ring_tokens = ring_pages(mixer.window) * PAGE_TOKENS if mixer.window else 0
    return token_bytes, token_bytes * ring_tokens, FEWEST_SLOTS * ring_tokens


def _row_values(spec: ModelSpec, block: LayerSpec) -> int:
    mixer, experts = block.mixer, block.experts
    mixing = 4 * mixer.channels if isinstance(mixer, Delta) else (6 + 4 * mixer.gated) * mixer.heads * mixer.head_dim
    routed = experts.chosen * 5 * (experts.mlp.width + spec.hidden) if experts else 0
    return (
        8 * spec.hidden
        + mixing
        + routed
        + 4 * (block.mlp.width if block.mlp else 0)
        + 4 * spec.layers * spec.layer_inputs
    )


def _sizes(
    needs: Mapping[str, Need], tensors: Mapping[str, Weight], precision: Precision, layout: Layout | None
) -> dict[str, int]:
    return {name: _tensor_bytes(need, tensors.get(name), precision, layout) for name, need in needs.items()}


def _tensor_bytes(need: Need, tensor: Weight | None, precision: Precision, layout: Layout | None) -> int:
    if need.role == "values":
        return math.prod(need.shape) * _FLOAT_BYTES
    if precision is not Precision.F32:
        precision = {"exact": Precision.STORED, "table": precision.for_vocabulary}.get(need.role, precision)
    outputs, inputs = need.shape
    if tensor is None:  # what quantisers leave alone has 16 bits
        form, width = Form.plain(Precision.BF16 if precision is Precision.STORED else precision, inputs), inputs
    else:
        form, width = held_form(tensor, tensor.shape[1], precision), tensor.shape[1]
    if layout and not form.kind.is_dense:
        return (outputs * row_bytes(layout.fields(form)) + 16 * form.places * bool(form.order)) * inputs // width
    return form.matrix_bytes(outputs) * inputs // width

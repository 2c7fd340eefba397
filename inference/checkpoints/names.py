"""From the names that safetensors files give tensors to the ones that families ask for."""

import re
from collections.abc import Iterator
from dataclasses import replace

from inference.checkpoints.tensor import StoredTensor
from inference.errors import ModelError
from inference.spec import Attention, ModelSpec

_PREFIX = re.compile(r"^(model\.|language_model\.)*")
_RENAMES = {
    r"\.block_sparse_moe\.": ".mlp.",  # Mixtral
    r"(\.experts\.\d+)\.w1\.": r"\1.gate_proj.",
    r"(\.experts\.\d+)\.w2\.": r"\1.down_proj.",
    r"(\.experts\.\d+)\.w3\.": r"\1.up_proj.",
    r"\.(mlp\.router|router\.proj)\.": ".mlp.gate.",  # gpt-oss, Gemma 4
    r"(\d)\.experts\.": r"\1.mlp.experts.",
    r"\.(switch_mlp|experts\.switch_glu)\.": ".experts.",  # MLX
}
_PATTERNS = [(re.compile(pattern), new) for pattern, new in _RENAMES.items()]
# The other senses of a multimodal model, heads that guess further tokens, and values that are computed instead.
_FOREIGN = re.compile(
    r"^(visual|vision_tower|vision_embedder|embed_vision|audio_tower|embed_audio|multi_modal_projector|mtp)\."
    r"|rotary_emb\.(inv_freq|cos_cached|sin_cached)$"
)
_STACKED = re.compile(r"(?P<layer>.*\.mlp\.experts\.)(?P<matrix>gate_up|gate|up|down)_proj(?P<piece>[._].+)?")
_UNSHARED = re.compile(r"layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.")


def canonical(name: str) -> str:
    name = _PREFIX.sub("", name)
    if "moe" in name or "expert" in name or "router" in name or "switch" in name:
        for pattern, new in _PATTERNS:
            name = pattern.sub(new, name)
    return name


def is_foreign(name: str) -> bool:
    return _FOREIGN.search(name) is not None


def is_unused(name: str, spec: ModelSpec) -> bool:
    """A layer that reads another's keys and values may still have matrices for its own."""
    if (match := _UNSHARED.match(name)) and int(match[1]) < spec.layers:
        mixer = spec.blocks[int(match[1])].mixer
        return isinstance(mixer, Attention) and mixer.source is not None
    return is_foreign(name)


def unstack(name: str, tensor: StoredTensor, spec: ModelSpec) -> Iterator[tuple[str, StoredTensor]]:
    """Experts that are stored as one tensor become one each, and a gate and a value that are stored together, two."""
    if name.endswith("conv1d.weight") and len(tensor.shape) == 3 and 1 in tensor.shape[1:]:
        tensor = replace(tensor, shape=(tensor.shape[0], max(tensor.shape[1:])))
    if not (match := _STACKED.fullmatch(name)):
        yield name, tensor
        return
    if len(tensor.shape) < 2 or not tensor.size_bytes:
        raise ModelError(f"{name} in {tensor.folder.path / tensor.file} has no row for each expert. Download it again.")
    piece = (match["piece"] or ".weight")[1:]
    piece = f"weight_{piece}" if piece.startswith("scale") and piece != "scales" else piece
    is_gpt_oss = spec.family == "gpt_oss"  # its own files hold the transposes, with gate and value rows in turn
    misshapen = tensor.shape[-2 if match["matrix"] == "down" else -1] != spec.hidden
    flipped = not match["piece"] and (is_gpt_oss or (spec.family == "qwen3_moe" and misshapen))  # as Qwen3-VL's are
    for expert in range(tensor.shape[0]):
        one = tensor.at(expert).transposed() if flipped else tensor.at(expert)
        matrices = {match["matrix"]: one}
        if match["matrix"] == "gate_up":
            half = one.shape[0] // 2
            rows = (
                [range(first, 2 * half, 2) for first in (0, 1)] if is_gpt_oss else [range(half), range(half, 2 * half)]
            )
            matrices = {"gate": one.rows(rows[0]), "up": one.rows(rows[1])}
        for matrix, part in matrices.items():
            yield f"{match['layer']}{expert}.{matrix}_proj.{piece}", part

"""One short file for each architecture, over shared blocks that are written once over the `Backend` protocol."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from inference.errors import ModelError
from inference.families import gemma3, gemma4, gpt_oss, llama, mistral, phi3, qwen, qwen3_5
from inference.families.config import Config
from inference.families.loading import Inventory, Need
from inference.spec import ModelSpec

FAMILIES = {  # by model_type
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "ministral": mistral.MISTRAL,
    "mixtral": mistral.MIXTRAL,
    "phi3": phi3.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_5": qwen3_5.QWEN3_5,
    "qwen3_5_moe": qwen3_5.QWEN3_5_MOE,
    "gemma3": gemma3.GEMMA3,
    "gemma4": gemma4.GEMMA4,
    "gemma4_unified": gemma4.GEMMA4_UNIFIED,
    "gpt_oss": gpt_oss.GPT_OSS,
}
# Multimodal types whose text model is another's. Of the others it has their own name, with or without `_text`.
_TEXT_OF = {
    "mistral3": "mistral",
    "qwen2_vl": "qwen2",
    "qwen2_5_vl": "qwen2",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
}


def make_spec(where: str, fields: Mapping[str, Any]) -> ModelSpec:
    """From a Hugging Face config. Of a multimodal model, only the text model."""
    outer, inner = str(fields.get("model_type")), fields.get("text_config")
    if isinstance(inner, dict) and outer in (*FAMILIES, *_TEXT_OF):
        tied = [part["tie_word_embeddings"] for part in (fields, inner) if part.get("tie_word_embeddings") is not None]
        fields = {"model_type": outer} | inner | ({"tie_word_embeddings": any(tied)} if tied else {})
    name = str(fields.get("model_type")).removesuffix("_text")
    if name == "qwen3_vl_moe":
        fields = {**fields, "norm_topk_prob": True}
    if (name := _TEXT_OF.get(name, name)) not in FAMILIES:
        raise ModelError(
            f"The architecture {fields.get('model_type')!r} in {where} is not implemented. "
            f"Choose a model of one of these types: {', '.join(FAMILIES)}."
        )
    return FAMILIES[name].describe(Config(where, {**FAMILIES[name].defaults, **fields, "model_type": name}))


@lru_cache(maxsize=16)
def needs_of(spec: ModelSpec) -> tuple[dict[str, Need], ...]:
    """Every tensor of each layer, and last the driver's. Checkpoints are checked against it, and memory counted."""
    family, by_block = FAMILIES[spec.family], {}
    for index, block in enumerate(spec.blocks):
        if block not in by_block:
            family.layer(inventory := Inventory(spec, index), block)
            by_block[block] = inventory.needs
    family.ends(ends := Inventory(spec, spec.layers))
    return *(by_block[block] for block in spec.blocks), ends.needs

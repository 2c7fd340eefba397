"""Phi-3 and Phi-4: Llama with its matrices stored stacked. Long models have other angles for long sequences."""

from inference.families.config import Config
from inference.families.layer import Family
from inference.spec import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    given = config.get("rope_scaling") or config.get("rope_parameters", {})
    if not isinstance(given, dict):
        raise config.wrong("rope_scaling", "It should be an object")
    kind = given.get("rope_type") or given.get("type")
    trained = config.get("original_max_position_embeddings") or given.get("original_max_position_embeddings", 4096)
    rope = given | {
        "rope_type": "longrope" if kind in ("su", "yarn") else kind,
        "original_max_position_embeddings": trained,
    }
    attention = config.attention(rope=rope, partial=True, window=config.window(), fused=True)
    return config.model([LayerSpec(attention, config.mlp(fused=True))] * config.layers)


PHI3 = Family(describe, {"max_position_embeddings": 4096, "rope_theta": 1e4, "rms_norm_eps": 1e-5})

"""Llama 1 to 3, SmolLM and their kin: grouped-query attention and a gated MLP."""

from inference.families.config import Config
from inference.families.layer import Family
from inference.spec import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    return config.model([LayerSpec(config.attention(), config.mlp(bias=config.flag("mlp_bias")))] * config.layers)


LLAMA = Family(describe, {"max_position_embeddings": 2048, "rope_theta": 1e4})

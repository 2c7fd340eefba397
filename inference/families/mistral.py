"""Mistral is Llama with a window, in the early models. Mixtral has experts in place of the MLP."""

from inference.families.config import FULL, SLIDING, Config
from inference.families.layer import Family
from inference.spec import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    mlp, mixers = config.mlp(), {FULL: config.attention(), SLIDING: config.attention(window=config.window())}
    rest = (None, config.experts(mlp)) if config.get("model_type") == "mixtral" else (mlp, None)
    return config.model(LayerSpec(mixers[kind], *rest) for kind in config.layer_types([SLIDING] * config.layers))


_SHARED = {"num_key_value_heads": 8, "max_position_embeddings": 131_072}
MISTRAL = Family(describe, _SHARED | {"sliding_window": 4096, "rope_theta": 1e4})
MIXTRAL = Family(
    describe, _SHARED | {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_local_experts": 8, "num_experts_per_tok": 2}
)

"""gpt-oss: attention with sinks, in every other layer in a short window; experts with biases and a clamped gate."""

from inference.families.config import FULL, SLIDING, Config
from inference.families.layer import Family
from inference.spec import Activation, LayerSpec, Mlp, ModelSpec

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def describe(config: Config) -> ModelSpec:
    rope = None if config.get("rope_scaling") or config.get("rope_parameters") else _YARN
    windows = {FULL: 0, SLIDING: config.window()}
    mixers = {kind: config.attention(rope=rope, window=window, sinks=True) for kind, window in windows.items()}
    activation = Activation("clamped", config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0))
    experts = config.experts(Mlp(config.count("intermediate_size"), activation, bias=True))
    return config.model(LayerSpec(mixers[kind], None, experts) for kind in config.layer_types(config.every(2, SLIDING)))


GPT_OSS = Family(
    describe,
    {
        "head_dim": 64,
        "num_key_value_heads": 8,
        "attention_bias": True,
        "sliding_window": 128,
        "max_position_embeddings": 131_072,
        "rope_theta": 150_000,
        "rms_norm_eps": 1e-5,
        "num_experts_per_tok": 4,
    },
)

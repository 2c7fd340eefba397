"""Qwen 2 and 2.5 are Llama with biases on queries, keys and values. Qwen 3 norms heads, and may have experts."""

from typing import Any

from inference.families.config import FULL, SLIDING, Config
from inference.families.layer import Family
from inference.spec import Attention, LayerSpec, ModelSpec


def _mixers(config: Config, first_sliding: int, **features: Any) -> list[Attention]:
    window = config.window() if config.flag("use_sliding_window") else 0
    mixers = {FULL: config.attention(**features), SLIDING: config.attention(window=window, **features)}
    return [
        mixers[kind]
        for kind in config.layer_types(SLIDING if i >= first_sliding else FULL for i in range(config.layers))
    ]


def describe_dense(config: Config) -> ModelSpec:
    features = {"qk_norm": True} if config.get("model_type") == "qwen3" else {"qkv_bias": True, "out_bias": False}
    first_sliding = config.count("max_window_layers") if config.get("max_window_layers") else 0
    return config.model(LayerSpec(mixer, config.mlp()) for mixer in _mixers(config, first_sliding, **features))


def describe_moe(config: Config) -> ModelSpec:
    experts = config.experts(config.mlp("moe_intermediate_size"), renormalise=config.flag("norm_topk_prob"))
    step, dense = config.count("decoder_sparse_step", 1), config.get("mlp_only_layers", [])
    if not isinstance(dense, list):
        raise config.wrong("mlp_only_layers", "It should be a list")
    return config.model(
        LayerSpec(mixer, config.mlp()) if index in dense or (index + 1) % step else LayerSpec(mixer, None, experts)
        for index, mixer in enumerate(_mixers(config, 0, qk_norm=True))
    )


_SHARED = {"max_position_embeddings": 32_768, "rope_theta": 1e4, "sliding_window": 4096, "max_window_layers": 28}
QWEN2 = Family(describe_dense, _SHARED)
QWEN3 = Family(describe_dense, _SHARED | {"head_dim": 128})
QWEN3_MOE = Family(describe_moe, _SHARED | {"num_key_value_heads": 4, "num_experts_per_tok": 8})

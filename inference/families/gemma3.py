"""Gemma 3: five layers with a window to each one without, and a norm after each block as well as before it."""

from inference.backends.base import Array, Batch
from inference.families.config import FULL, SLIDING, Config
from inference.families.layer import Family, Layer
from inference.families.loading import Loader
from inference.spec import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    given, scaling = config.get("rope_parameters", {}), config.get("rope_scaling", {})
    if not isinstance(given, dict) or not all(isinstance(part, dict) for part in (*given.values(), scaling)):
        raise config.wrong("rope_parameters", "It should have an object for each type of layer")
    ropes = {
        FULL: given.get(FULL, {}) | scaling,
        SLIDING: {"rope_theta": config.number("rope_local_base_freq", 1e4)} | given.get(SLIDING, {}),
    }
    scale, windows = config.number("query_pre_attn_scalar") ** -0.5, {FULL: 0, SLIDING: config.window()}
    mixers = {
        kind: config.attention(rope=ropes[kind], window=windows[kind], scale=scale, qk_norm=True) for kind in ropes
    }
    types = config.layer_types(config.every(config.count("sliding_window_pattern", 6), SLIDING))
    blocks = (LayerSpec(mixers[kind], config.mlp(activation="hidden_activation")) for kind in types)
    return config.model(blocks, norm_offset=1.0, embedding_scale=config.hidden**0.5, logit_cap=logit_cap(config))


def logit_cap(config: Config) -> float:
    return config.number("final_logit_softcapping") if config.get("final_logit_softcapping") else 0.0


class GemmaLayer(Layer):
    def __init__(self, load: Loader, spec: LayerSpec) -> None:
        super().__init__(load, spec)
        self.mixed_norm = self.mlp_norm  # here post_attention_layernorm means what it says
        self.mlp_norm, self.result_norm = (
            load.norm("pre_feedforward_layernorm"),
            load.norm("post_feedforward_layernorm"),
        )

    def __call__(self, x: Array, inputs: Array, batch: Batch) -> Array:
        x = self.backend.add(x, self.mixed_norm(self.mixer(self.mixer_norm(x), batch)))
        return self.backend.add(x, self.result_norm(self.feed_forward(x)))

    def feed_forward(self, x: Array) -> Array:
        return self.mlp(self.mlp_norm(x))


# Google's multimodal configs leave out every field that has its default.
DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}
_OWN = {"vocab_size": 262_208, "query_pre_attn_scalar": 256, "sliding_window": 4096, "rope_theta": 1e6}
GEMMA3 = Family(describe, DEFAULTS | _OWN, GemmaLayer)

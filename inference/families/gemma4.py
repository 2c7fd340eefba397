"""Gemma 4: Gemma 3 with wider heads in its full layers, and some of three more things.

Experts may run beside the MLP. The last layers may read an earlier one's keys and values, so no stage starts among
them. And each layer may get an input of its own, which the driver makes from the tokens.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from inference.backends.base import Array, Batch
from inference.families.config import FULL, SLIDING, Config
from inference.families.gemma3 import DEFAULTS, GemmaLayer, logit_cap
from inference.families.layer import Ends, Family
from inference.families.loading import Loader
from inference.families.mlps import ExpertsBlock
from inference.spec import Attention, LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    types = [*config.layer_types(config.every(6, SLIDING))[:-1], FULL]
    shared = config.count("num_kv_shared_layers", most=config.layers) if config.get("num_kv_shared_layers") else 0
    sources = {kind: index for index, kind in enumerate(types[: config.layers - shared])}
    if sources.keys() != set(types):
        raise config.unimplemented("num_kv_shared_layers", shared)
    mlp, experts = config.mlp(activation="hidden_activation"), None
    if config.flag("enable_moe_block"):
        experts = config.experts(config.mlp("moe_intermediate_size", "hidden_activation"), "top_k_experts")
    wide = replace(mlp, width=mlp.width * (1 + config.flag("use_double_wide_mlp")))
    blocks = [
        LayerSpec(_attention(config, index, kind), mlp, experts)
        for index, kind in enumerate(types[: config.layers - shared])
    ]
    for index, kind in list(enumerate(types))[config.layers - shared :]:
        blocks.append(LayerSpec(replace(_attention(config, index, kind), source=sources[kind]), wide, experts))
    inputs = config.count("hidden_size_per_layer_input") if config.get("hidden_size_per_layer_input") else 0
    return config.model(blocks, embedding_scale=config.hidden**0.5, logit_cap=logit_cap(config), layer_inputs=inputs)


def _attention(config: Config, index: int, kind: str) -> Attention:
    same = config.flag("attention_k_eq_v") and kind == FULL
    own = {"head_dim": config.get("global_head_dim", 512)} if kind == FULL else {}
    own |= {"num_key_value_heads": config.get("num_global_key_value_heads")} if same else {}
    try:
        if config.get("per_layer_config") is not None:
            own = {int(key): value for key, value in config.get("per_layer_config").items()}.get(index, {})
        sizes = {"head_dim": int(own.get("head_dim") or 0), "kv_heads": int(own.get("num_key_value_heads") or 0)}
        rope = config.get("rope_parameters")[kind]
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise config.wrong("per_layer_config or rope_parameters", repr(error)) from error
    if others := own.keys() - {"head_dim", "num_key_value_heads"}:
        raise config.unimplemented("per_layer_config", min(others))
    features = {"qk_norm": True, "value_norm": True, "values_from_keys": same, "scale": 1.0}
    return config.attention(rope=rope, partial=True, window=config.window() * (kind == SLIDING), **sizes, **features)


class Gemma4Layer(GemmaLayer):
    def __init__(self, load: Loader, spec: LayerSpec) -> None:
        super().__init__(load, spec)
        assert spec.mlp
        hidden, width = load.spec.hidden, load.spec.layer_inputs
        self._factors = load.array(load.values("layer_scalar", 1).repeat(hidden))
        self._experts, self._columns = None, slice(load.index * width, (load.index + 1) * width) if width else None
        if spec.experts:
            self._experts = ExpertsBlock(
                load, spec.experts, load.array(load.values("router.per_expert_scale", spec.experts.count))
            )
            self._router_norm = load.norm_with(load.values("router.scale", hidden) * hidden**-0.5)
            self._experts_norm = load.norm("pre_feedforward_layernorm_2")
            self._result_norms = [load.norm(f"post_feedforward_layernorm_{number}") for number in (1, 2)]
        if width:
            self._input_gate, self._activation = (
                load.linear(hidden, {"per_layer_input_gate": width}),
                spec.mlp.activation,
            )
            self._input_out = load.linear(width, {"per_layer_projection": hidden})
            self._input_norm = load.norm("post_per_layer_input_norm")

    def __call__(self, x: Array, inputs: Array, batch: Batch) -> Array:
        backend, x = self.backend, super().__call__(x, inputs, batch)
        if self._columns:
            gated = backend.gate(backend.linear(x, self._input_gate), inputs[:, self._columns], self._activation)
            x = backend.add(x, self._input_norm(backend.linear(gated, self._input_out)))
        return backend.scale(x, self._factors)

    def feed_forward(self, x: Array) -> Array:
        dense = super().feed_forward(x)
        if self._experts is None:
            return dense
        sparse = self._experts(self._experts_norm(x), self._router_norm(x))
        return self.backend.add(self._result_norms[0](dense), self._result_norms[1](sparse))


class Gemma4Ends(Ends):
    def __init__(self, load: Loader) -> None:
        super().__init__(load)
        if width := load.spec.layer_inputs * load.spec.layers:
            self._table = load.table("embed_tokens_per_layer", width)
            self._projection = load.linear(load.spec.hidden, {"per_layer_model_projection": width})
            self._projection_norm = load.norm("per_layer_projection_norm", load.spec.layer_inputs)
            scales = (load.spec.hidden**-0.5, load.spec.layer_inputs**0.5, 0.5**0.5)
            self._of_projected, self._of_looked_up, self._of_both = (load.array(np.full(width, s)) for s in scales)

    def embed(self, tokens: Sequence[int]) -> tuple[Array, Array]:
        backend, (x, nothing) = self.backend, super().embed(tokens)
        if not self.spec.layer_inputs:
            return x, nothing
        projected = self._projection_norm(backend.scale(backend.linear(x, self._projection), self._of_projected))
        looked_up = backend.scale(backend.embed(tokens, self._table), self._of_looked_up)
        return x, backend.scale(backend.add(projected, looked_up), self._of_both)


_ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_DEFAULTS = DEFAULTS | {"vocab_size": 262_144, "rope_parameters": _ROPES}
GEMMA4 = Family(
    describe, _DEFAULTS | {"sliding_window": 512, "hidden_size_per_layer_input": 256}, Gemma4Layer, Gemma4Ends
)
GEMMA4_UNIFIED = replace(GEMMA4, defaults=_DEFAULTS | {"sliding_window": 1024, "max_position_embeddings": 262_144})

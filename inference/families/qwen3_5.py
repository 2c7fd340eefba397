"""Qwen 3.5: three gated delta nets to each layer of gated attention. Its experts have a shared one beside them."""

from collections.abc import Callable

from inference.backends.base import Array
from inference.families.config import FULL, LINEAR, Config
from inference.families.layer import Family, Layer
from inference.families.loading import Loader
from inference.families.mlps import ExpertsBlock, MlpBlock
from inference.spec import Activation, Attention, Delta, LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    key_heads, value_heads, key_dim, value_dim, kernel = (config.count(f"linear_{size}") for size in sizes)
    if value_heads % key_heads:
        raise config.wrong("linear_num_value_heads", "It should be a multiple of linear_num_key_heads")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):  # the convolution has it too
        raise config.unimplemented("hidden_act", config.get("hidden_act"))
    mixers: dict[str, Attention | Delta] = {
        LINEAR: Delta(key_heads, value_heads, key_dim, value_dim, kernel, config.flag("value_heads_tiled")),
        FULL: config.attention(partial=True, qk_norm=True, gated=True),
    }
    experts = config.experts(config.mlp("moe_intermediate_size")) if config.get("model_type") == "qwen3_5_moe" else None
    mlp = config.mlp("shared_expert_intermediate_size" if experts else "intermediate_size")
    types = config.layer_types(config.every(config.count("full_attention_interval", 4), LINEAR), (LINEAR, FULL))
    return config.model((LayerSpec(mixers[kind], mlp, experts) for kind in types), norm_offset=1.0)


class MoeLayer(Layer):
    def make_mlp(self, load: Loader, spec: LayerSpec) -> Callable[[Array], Array]:
        assert spec.mlp and spec.experts
        backend, experts, shared = (
            load.backend,
            ExpertsBlock(load, spec.experts),
            MlpBlock(load, spec.mlp, "mlp.shared_expert"),
        )
        gate = load.linear(load.spec.hidden, {"mlp.shared_expert_gate": 1}, exact=True)
        return lambda x: backend.add(
            experts(x), backend.gate(backend.linear(x, gate), shared(x), Activation("sigmoid"))
        )


_DEFAULTS = {"max_position_embeddings": 32_768, "rope_theta": 1e4, "head_dim": 256, "partial_rotary_factor": 0.25}
QWEN3_5, QWEN3_5_MOE = Family(describe, _DEFAULTS), Family(describe, _DEFAULTS, MoeLayer)

"""Llama 1 to 3, SmolLM and their kin: grouped-query attention and a gated MLP, each after an RMS norm."""

from collections.abc import Mapping

from inference.backends.base import Array, Backend, Batch, Linear, Stored
from inference.spec import ModelSpec


class LlamaLayer:
    def __init__(self, backend: Backend, spec: ModelSpec, tensors: Mapping[str, Stored], pages: int) -> None:
        def linear(*names: str) -> Linear:
            biases = [tensors[f"{name}.bias"] for name in names if f"{name}.bias" in tensors]
            return backend.load_linear([tensors[f"{name}.weight"] for name in names], biases)

        self.backend, self.spec = backend, spec
        self.attention_norm = backend.array(tensors["input_layernorm.weight"].read())
        self.qkv = linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        self.out = linear("self_attn.o_proj")
        self.mlp_norm = backend.array(tensors["post_attention_layernorm.weight"].read())
        self.gate_up = linear("mlp.gate_proj", "mlp.up_proj")
        self.down = linear("mlp.down_proj")
        self.cache = backend.kv_cache(pages, spec.kv_heads, spec.head_dim)

    def __call__(self, x: Array, batch: Batch) -> Array:
        backend = self.backend
        x = backend.add(x, backend.linear(self._attend(x, batch), self.out))
        gated = backend.gate(backend.linear(backend.norm(x, self.mlp_norm, self.spec.norm_eps), self.gate_up))
        return backend.add(x, backend.linear(gated, self.down))

    def remember(self, x: Array, batch: Batch) -> Array:
        self._attend(x, batch)
        return x

    def _attend(self, x: Array, batch: Batch) -> Array:
        backend, spec = self.backend, self.spec
        keys_at, values_at = spec.heads * spec.head_dim, (spec.heads + spec.kv_heads) * spec.head_dim
        qkv = backend.linear(backend.norm(x, self.attention_norm, spec.norm_eps), self.qkv)
        qk = backend.rope(qkv[:, :values_at], batch)
        return backend.attention(qk[:, :keys_at], qk[:, keys_at:], qkv[:, values_at:], self.cache, batch)

    @staticmethod
    def shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        linears = {
            "self_attn.q_proj": (queries, spec.hidden),
            "self_attn.k_proj": (keys, spec.hidden),
            "self_attn.v_proj": (keys, spec.hidden),
            "self_attn.o_proj": (spec.hidden, queries),
            "mlp.gate_proj": (spec.intermediate, spec.hidden),
            "mlp.up_proj": (spec.intermediate, spec.hidden),
            "mlp.down_proj": (spec.hidden, spec.intermediate),
        }
        shapes: dict[str, tuple[int, ...]] = {f"{name}.weight": shape for name, shape in linears.items()}
        for name, (outputs, _) in linears.items():
            if spec.mlp_bias if name.startswith("mlp") else spec.attention_bias:
                shapes[f"{name}.bias"] = (outputs,)
        return shapes | {"input_layernorm.weight": (spec.hidden,), "post_attention_layernorm.weight": (spec.hidden,)}

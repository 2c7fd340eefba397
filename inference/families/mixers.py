"""The blocks in which a token learns of those before it."""

import numpy as np

from inference.backends.base import Array, Batch
from inference.families.loading import Loader
from inference.spec import Activation, Attention, Delta


class AttentionBlock:
    def __init__(self, load: Loader, spec: Attention) -> None:
        self._backend, self._spec, dim = load.backend, spec, spec.head_dim
        queries, keys = spec.heads * dim, spec.kv_heads * dim * (spec.source is None)
        self._keys_at = queries * (1 + spec.gated)
        self._values_at = self._keys_at + keys
        widths = {"q_proj": self._keys_at, "k_proj": keys, "v_proj": 0 if spec.values_from_keys else keys}
        widths = {"qkv_proj": queries + 2 * keys} if spec.fused else widths
        stacked = {f"self_attn.{name}": width for name, width in widths.items() if width}
        self._qkv = load.linear(load.spec.hidden, stacked, spec.qkv_bias)
        self._out = load.linear(queries, {"self_attn.o_proj": load.spec.hidden}, spec.out_bias)
        self._q_norm = load.norm("self_attn.q_norm", dim) if spec.qk_norm else _as_it_is
        self._k_norm = load.norm("self_attn.k_norm", dim) if spec.qk_norm and keys else _as_it_is
        self._v_norm = load.norm_with(np.ones(dim)) if spec.value_norm else _as_it_is
        self._sinks = load.array(load.values("self_attn.sinks", spec.heads)) if spec.sinks else None
        self._cache = load.cache(spec)
        # Where there are gates, each head's follow its queries.
        places = np.arange(self._keys_at * spec.gated, dtype=np.int32).reshape(-1, 2, dim)
        self._query_columns, self._gate_columns = places[:, 0].ravel(), places[:, 1].ravel()

    def __call__(self, x: Array, batch: Batch) -> Array:
        backend, spec, qkv = self._backend, self._spec, self.remember(x, batch)
        q = backend.columns(qkv, self._query_columns) if spec.gated else qkv[:, : self._keys_at]
        y = backend.attend(backend.rope(self._q_norm(q), spec, batch), self._cache, spec, self._sinks, batch)
        if spec.gated:
            y = backend.gate(backend.columns(qkv, self._gate_columns), y, Activation("sigmoid"))
        return backend.linear(y, self._out)

    def remember(self, x: Array, batch: Batch) -> Array:
        backend, spec = self._backend, self._spec
        qkv = backend.linear(x, self._qkv)
        if spec.source is None:
            k = qkv[:, self._keys_at : self._values_at]
            v = k if spec.values_from_keys else qkv[:, self._values_at :]
            backend.write(backend.rope(self._k_norm(k), spec, batch), self._v_norm(v), self._cache, batch)
        return qkv


class DeltaBlock:
    def __init__(self, load: Loader, spec: Delta) -> None:
        self._backend, self._channels = load.backend, spec.channels
        hidden, heads, values = load.spec.hidden, spec.value_heads, spec.value_heads * spec.value_dim
        self._qkvz = load.linear(hidden, {"linear_attn.in_proj_qkv": spec.channels, "linear_attn.in_proj_z": values})
        self._ba = load.linear(hidden, {"linear_attn.in_proj_b": heads, "linear_attn.in_proj_a": heads}, exact=True)
        self._taps = load.array(load.values("linear_attn.conv1d.weight", spec.channels, spec.kernel).T)
        self._rates = load.array(
            [-np.exp(load.values("linear_attn.A_log", heads)), load.values("linear_attn.dt_bias", heads)]
        )
        self._norm = load.norm("linear_attn.norm", spec.value_dim, offset=0)
        self._out = load.linear(values, {"linear_attn.out_proj": hidden})
        self._state = load.delta_state(spec)

    def __call__(self, x: Array, batch: Batch) -> Array:
        backend, qkvz = self._backend, self._backend.linear(x, self._qkvz)
        qkv = backend.convolve(qkvz[:, : self._channels], self._taps, self._state, batch)
        y = backend.delta_rule(qkv, backend.linear(x, self._ba), self._rates, self._state, batch)
        return backend.linear(backend.gate(qkvz[:, self._channels :], self._norm(y), Activation()), self._out)

    remember = __call__


def _as_it_is(x: Array) -> Array:
    return x

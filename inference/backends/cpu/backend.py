"""The `Backend` protocol on the tuned kernels. Arrays are NumPy's."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from inference.backends.base import Layers, Stored
from inference.backends.cpu import attention, delta, experts, matmul, packing, pointwise
from inference.backends.cpu.attention import Cache
from inference.backends.cpu.delta import DeltaState
from inference.backends.cpu.experts import Routing
from inference.backends.cpu.jobs import Jobs, Tape
from inference.backends.cpu.layout import Layout
from inference.backends.cpu.packing import Stack
from inference.backends.cpu.pool import shared_pool
from inference.backends.store import Store
from inference.rope import Floats, Rope
from inference.spec import Activation, Attention, Delta, Experts, Precision
from inference.step import Segment

_TAPES_KEPT = 64


class CpuBackend:
    dtype = "f32"

    def __init__(self, precision: Precision, threads: int, cache_bytes: int) -> None:
        self._precision, self._jobs, self._store = precision, Jobs(shared_pool(threads)), Store(cache_bytes)
        self._layout = Layout(threads)
        self._tapes: OrderedDict[object, tuple[Tape, Floats, Floats]] = OrderedDict()  # each with what it works on

    def load_linear(self, weights: Sequence[Stored], biases: Sequence[Stored], exact: bool = False) -> Stack:
        return packing.pack(
            self._jobs, self._store, Precision.STORED if exact else self._precision, [weights], [biases]
        )

    def load_bank(self, weights: Sequence[Sequence[Stored]], biases: Sequence[Sequence[Stored]]) -> Stack:
        return packing.pack(self._jobs, self._store, self._precision, weights, biases)

    def load_vocabulary(self, weight: Stored) -> Stack:
        return packing.pack(self._jobs, self._store, self._precision.for_vocabulary, [[weight]], [[]])

    def kv_cache(self, spec: Attention, pages: int, slots: int = 0) -> Cache:
        return Cache.empty(spec, pages, slots)

    def delta_state(self, spec: Delta, slots: int) -> DeltaState:
        return DeltaState.empty(spec, slots)

    def copy_slot(self, state: Cache | DeltaState, source: int, target: int) -> None:
        state.slots[target] = state.slots[source]

    def batch(self, segments: Sequence[Segment], ropes: Iterable[Rope]) -> Layout:
        self._layout.set(segments, ropes)
        return self._layout

    def through(self, layers: Layers, x: Floats, inputs: Floats, batch: Layout) -> Floats:
        jobs, shape = self._jobs, (layers, batch.lengths)
        if shape in self._tapes:
            self._tapes.move_to_end(shape)
            tape, hidden, given = self._tapes[shape]
            hidden[:], given[:] = x, inputs
            jobs.replay(tape.jobs)
            return hidden.copy()
        with jobs.taping() as tape:
            jobs.recycle()
            hidden, given = jobs.empty(np.float32, *x.shape), jobs.empty(np.float32, *inputs.shape)
            hidden[:], given[:] = x, inputs
            for layer in layers:
                jobs.recycle(keep=2)
                pointwise.copy(jobs, layer(hidden, given, batch), hidden)
        self._tapes[shape] = tape, hidden, given
        if len(self._tapes) > _TAPES_KEPT:
            self._tapes.popitem(last=False)
        return hidden.copy()

    def array(self, values: Floats) -> Floats:
        return values

    def numpy(self, x: Floats) -> Floats:
        return x

    def embed(self, tokens: Sequence[int], table: Stack) -> Floats:
        return packing.read_rows(table.matrices[0], tokens)

    def linear(self, x: Floats, weight: Stack) -> Floats:
        return matmul.multiply(self._jobs, x, weight)

    def add(self, x: Floats, other: Floats) -> Floats:
        return pointwise.add(self._jobs, x, other)

    def scale(self, x: Floats, factors: Floats) -> Floats:
        return pointwise.scale(self._jobs, x, factors)

    def columns(self, x: Floats, indexes: NDArray[np.int32]) -> Floats:
        return pointwise.gather(self._jobs, x, indexes)

    def norm(self, x: Floats, weight: Floats, eps: float) -> Floats:
        return pointwise.rms_norm(self._jobs, x, weight, eps)

    def gate(self, gates: Floats, x: Floats, activation: Activation) -> Floats:
        return pointwise.gate(self._jobs, gates, x, activation)

    def rope(self, x: Floats, spec: Attention, batch: Layout) -> Floats:
        return pointwise.rotate(self._jobs, x, batch.angles[spec.rope], len(spec.rope.frequencies), spec.head_dim)

    def write(self, k: Floats, v: Floats, cache: Cache, batch: Layout) -> None:
        attention.write(self._jobs, k, v, cache, batch)

    def attend(self, q: Floats, cache: Cache, spec: Attention, sinks: Floats | None, batch: Layout) -> Floats:
        return attention.attend(self._jobs, q, cache, spec, sinks, batch)

    def convolve(self, x: Floats, taps: Floats, state: DeltaState, batch: Layout) -> Floats:
        return delta.convolve(self._jobs, x, taps, state, batch)

    def delta_rule(self, qkv: Floats, ba: Floats, rates: Floats, state: DeltaState, batch: Layout) -> Floats:
        return delta.delta_rule(self._jobs, qkv, ba, rates, state, batch)

    def route(self, scores: Floats, spec: Experts, factors: Floats | None) -> Routing:
        return experts.route(self._jobs, scores, spec, factors)

    def dispatch(self, x: Floats, routing: Routing) -> Floats:
        return experts.dispatch(self._jobs, x, routing)

    def pairs(self, routing: Routing) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
        return routing.rows, routing.experts

    def expert_linear(self, x: Floats, bank: Stack, routing: Routing) -> Floats:
        return experts.multiply(self._jobs, x, bank, routing)

    def combine(self, x: Floats, routing: Routing) -> Floats:
        return experts.combine(self._jobs, x, routing)

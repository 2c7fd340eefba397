"""The `Backend` protocol on the tuned kernels. Arrays are NumPy's."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from inference.backends.base import Layers, Stored, positions_of
from inference.backends.cpu import attention, matmul, packing, pointwise
from inference.backends.cpu.jobs import Jobs, Tape
from inference.backends.cpu.packing import Stack
from inference.backends.cpu.pool import shared_pool
from inference.backends.cpu.store import Store
from inference.rope import Floats, Rope
from inference.spec import Precision
from inference.step import Segment

_TAPES_KEPT = 64


class _Batch:
    """One for the back end's life, changed by each step: tapes hold the addresses of its fields."""

    def __init__(self, threads: int) -> None:
        self.layout, self.angles, self.half = attention.Layout(threads), np.zeros(2, np.int64), 0

    def set(self, segments: Sequence[Segment], rope: Rope) -> None:
        self.layout.set(segments)
        self._cos, self._sin = rope.angles(positions_of(segments))
        self.angles[:], self.half = (self._cos.ctypes.data, self._sin.ctypes.data), self._cos.shape[1]


class CpuBackend:
    def __init__(self, precision: Precision, threads: int, cache_bytes: int) -> None:
        self._precision, self._jobs, self._store = precision, Jobs(shared_pool(threads)), Store(cache_bytes)
        self._batch = _Batch(threads)
        self._tapes: OrderedDict[object, tuple[Tape, Floats]] = OrderedDict()  # each with the rows that it works on

    def load_linear(self, weights: Sequence[Stored], biases: Sequence[Stored]) -> Stack:
        return packing.pack(self._jobs, self._store, self._precision, weights, biases)

    def load_vocabulary(self, weight: Stored) -> Stack:
        return packing.pack(self._jobs, self._store, self._precision.for_vocabulary, [weight], [])

    def kv_cache(self, pages: int, kv_heads: int, head_dim: int) -> attention.Cache:
        return attention.Cache.empty(pages, kv_heads, head_dim)

    def batch(self, segments: Sequence[Segment], rope: Rope) -> _Batch:
        self._batch.set(segments, rope)
        return self._batch

    def through(self, layers: Layers, x: Floats, batch: _Batch) -> Floats:
        jobs, shape = self._jobs, (layers, batch.layout.lengths)
        if shape in self._tapes:
            self._tapes.move_to_end(shape)
            tape, hidden = self._tapes[shape]
            hidden[:] = x
            jobs.replay(tape.jobs)
            return hidden.copy()
        with jobs.taping() as tape:
            jobs.recycle()
            hidden = jobs.empty(np.float32, *x.shape)
            hidden[:] = x
            for layer in layers:
                jobs.recycle(keep=1)
                pointwise.copy(jobs, layer(hidden, batch), hidden)
        self._tapes[shape] = tape, hidden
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

    def norm(self, x: Floats, weight: Floats, eps: float) -> Floats:
        return pointwise.rms_norm(self._jobs, x, weight, eps)

    def rope(self, x: Floats, batch: _Batch) -> Floats:
        return pointwise.rotate(self._jobs, x, batch.angles, batch.half)

    def attention(self, q: Floats, k: Floats, v: Floats, cache: attention.Cache, batch: _Batch) -> Floats:
        return attention.attend(self._jobs, q, k, v, cache, batch.layout)

    def gate(self, x: Floats) -> Floats:
        return pointwise.gate(self._jobs, x)

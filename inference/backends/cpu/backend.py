"""The `Backend` protocol on the tuned kernels. Arrays are NumPy's."""

from collections.abc import Sequence
from dataclasses import dataclass

from inference.backends.base import Stored, positions_of
from inference.backends.cpu import attention, matmul, packing, pointwise
from inference.backends.cpu.packing import Stack
from inference.backends.cpu.pool import Pool
from inference.rope import Floats, Rope
from inference.spec import Precision
from inference.step import Segment


@dataclass(frozen=True)
class _Batch:
    layout: attention.Layout
    cos: Floats
    sin: Floats


class CpuBackend:
    def __init__(self, precision: Precision, threads: int) -> None:
        self._precision, self._pool = precision, Pool(threads)

    def load_linear(self, weights: Sequence[Stored], biases: Sequence[Stored]) -> Stack:
        return packing.pack(self._pool, self._precision, weights, biases)

    def load_vocabulary(self, weight: Stored) -> Stack:
        return packing.pack(self._pool, self._precision.for_vocabulary, [weight], [])

    def kv_cache(self, pages: int, kv_heads: int, head_dim: int) -> attention.Cache:
        return attention.Cache.empty(pages, kv_heads, head_dim)

    def batch(self, segments: Sequence[Segment], rope: Rope) -> _Batch:
        return _Batch(attention.Layout.of(segments), *rope.angles(positions_of(segments)))

    def array(self, values: Floats) -> Floats:
        return values

    def numpy(self, x: Floats) -> Floats:
        return x

    def embed(self, tokens: Sequence[int], table: Stack) -> Floats:
        return packing.read_rows(table.matrices[0], tokens)

    def linear(self, x: Floats, weight: Stack) -> Floats:
        return matmul.multiply(self._pool, x, weight)

    def norm(self, x: Floats, weight: Floats, eps: float) -> Floats:
        normed: Floats = pointwise.rms_norm(x, weight, eps)
        return normed

    def rope(self, x: Floats, batch: _Batch) -> Floats:
        rotated: Floats = pointwise.rotate(x, batch.cos, batch.sin)
        return rotated

    def attention(self, q: Floats, k: Floats, v: Floats, cache: attention.Cache, batch: _Batch) -> Floats:
        return attention.attend(self._pool, q, k, v, cache, batch.layout)

    def gate(self, x: Floats) -> Floats:
        return pointwise.gate(self._pool, x)

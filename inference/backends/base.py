"""The operations that families are written in."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from inference.rope import Rope
from inference.step import Segment

# Each back end has its own types for these. A family only passes them on, and slices arrays by column.
Array: TypeAlias = Any  # float32, one row a token
Linear: TypeAlias = Any
KVCache: TypeAlias = Any
Batch: TypeAlias = Any  # a step's positions, pages and angles, prepared once for all layers; valid until the next
Layers: TypeAlias = tuple[Callable[[Array, Batch], Array], ...]


class Stored(Protocol):
    """A tensor in a checkpoint."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def origin(self) -> str:
        """Changes whenever its values may have, and is equal for no other tensor. Empty if it has no lasting place."""

    def read(self) -> NDArray[np.float32]: ...

    def chunks(self) -> Iterator[NDArray[np.float32]]:
        """All rows, a few at a time."""


class Backend(Protocol):
    """A back end is made for one precision, and holds each matrix in the form that `held_form` gives for it."""

    def load_linear(self, weights: Sequence[Stored], biases: Sequence[Stored]) -> Linear:
        """Matrices [outputs, inputs] that share their input, stacked so that one product serves them all."""

    def load_vocabulary(self, weight: Stored) -> Linear:
        """An embedding or an output head. One copy serves both `embed` and `linear`."""

    def kv_cache(self, pages: int, kv_heads: int, head_dim: int) -> KVCache:
        """One layer's pool. A page takes memory only once it is written."""

    def batch(self, segments: Sequence[Segment], rope: Rope) -> Batch: ...

    def through(self, layers: Layers, x: Array, batch: Batch) -> Array:
        """Run the layers in turn. A back end may note their operations once, and repeat those without calling them."""

    def array(self, values: NDArray[np.float32]) -> Array: ...

    def numpy(self, x: Array) -> NDArray[np.float32]: ...

    def embed(self, tokens: Sequence[int], table: Linear) -> Array: ...

    def linear(self, x: Array, weight: Linear) -> Array: ...

    def add(self, x: Array, other: Array) -> Array: ...

    def norm(self, x: Array, weight: Array, eps: float) -> Array:
        """RMS norm."""

    def rope(self, x: Array, batch: Batch) -> Array:
        """Rotate every head in a row. Dimension i is paired with dimension i + head_dim / 2."""

    def attention(self, q: Array, k: Array, v: Array, cache: KVCache, batch: Batch) -> Array:
        """Write the keys and values to their pages, then attend causally over each segment's whole sequence."""

    def gate(self, x: Array) -> Array:
        """silu(the first half of a row) × its second half."""


def in_turn(layers: Layers, x: Array, batch: Batch) -> Array:
    for layer in layers:
        x = layer(x, batch)
    return x


def positions_of(segments: Sequence[Segment]) -> NDArray[np.int64]:
    return np.concatenate([np.arange(segment.start, segment.end) for segment in segments])

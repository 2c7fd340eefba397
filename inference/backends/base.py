"""The operations that families are written in."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from inference.rope import Rope
from inference.spec import Activation, Attention, Delta, Experts
from inference.step import Segment

# Each back end has its own types for these. A family only passes them on, and slices arrays by column;
# adapters also use @ and +=.
Array: TypeAlias = Any  # of the back end's `dtype`, one row a token
Linear: TypeAlias = Any
Bank: TypeAlias = Any  # a `Linear` for each expert
Routing: TypeAlias = Any  # the experts that each row goes to, and their weights
State: TypeAlias = Any  # one layer's KV cache or recurrent state
Batch: TypeAlias = Any  # a step's positions, pages and angles, prepared once for all layers; valid until the next
Layers: TypeAlias = tuple[Callable[[Array, Array, Batch], Array], ...]  # each takes the rows and the layers' inputs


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

    dtype: str  # of its arrays: f32, or bf16

    def load_linear(self, weights: Sequence[Stored], biases: Sequence[Stored], exact: bool = False) -> Linear:
        """Matrices [outputs, inputs] that share their input, stacked so that one product serves them all.

        An `exact` one is small and decides much, and is held as it is stored at any precision.
        """

    def load_bank(self, weights: Sequence[Sequence[Stored]], biases: Sequence[Sequence[Stored]]) -> Bank:
        """The same for each expert."""

    def load_vocabulary(self, weight: Stored) -> Linear:
        """An embedding or an output head. One copy serves both `embed` and `linear`."""

    def kv_cache(self, spec: Attention, pages: int, slots: int = 0) -> State:
        """A pool of pages, or with `slots` that many rings of as many. On the CPU, only written pages take memory."""

    def delta_state(self, spec: Delta, slots: int) -> State: ...

    def copy_slot(self, state: State, source: int, target: int) -> None: ...

    def batch(self, segments: Sequence[Segment], ropes: Iterable[Rope]) -> Batch: ...

    def through(self, layers: Layers, x: Array, inputs: Array, batch: Batch) -> Array:
        """Run the layers in turn. A back end may note their operations once, and repeat those without calling them."""

    def array(self, values: NDArray[np.float32]) -> Array: ...

    def numpy(self, x: Array) -> NDArray[np.float32]:
        """Here a back end waits for its device."""

    def embed(self, tokens: Sequence[int], table: Linear) -> Array: ...

    def linear(self, x: Array, weight: Linear) -> Array: ...

    def add(self, x: Array, other: Array) -> Array: ...

    def scale(self, x: Array, factors: Array) -> Array:
        """Multiply each column by its factor."""

    def columns(self, x: Array, indexes: NDArray[np.int32]) -> Array: ...

    def norm(self, x: Array, weight: Array, eps: float) -> Array:
        """RMS norm, of each run of as many values as `weight` has."""

    def gate(self, gates: Array, x: Array, activation: Activation) -> Array:
        """`gates` has a column for each of x, or one for all."""

    def rope(self, x: Array, spec: Attention, batch: Batch) -> Array:
        """Rotate every head in a row. Of the dimensions that turn, the first half is paired with the second."""

    def write(self, k: Array, v: Array, cache: State, batch: Batch) -> None: ...

    def attend(self, q: Array, cache: State, spec: Attention, sinks: Array | None, batch: Batch) -> Array:
        """Causally, over each segment's whole sequence or its window."""

    def convolve(self, x: Array, taps: Array, state: State, batch: Batch) -> Array:
        """silu of each column's causal convolution over its sequence. `taps` is [kernel, columns], oldest first."""

    def delta_rule(self, qkv: Array, ba: Array, rates: Array, state: State, batch: Batch) -> Array:
        """`ba` has each value head's strength of writing and then its step; `rates` its decay and its step's bias."""

    def route(self, scores: Array, spec: Experts, factors: Array | None) -> Routing:
        """Softmax, and the greatest few. `factors` scales each expert's weight."""

    def dispatch(self, x: Array, routing: Routing) -> Array:
        """A copy of each row for each of its experts, in the order of `pairs`."""

    def pairs(self, routing: Routing) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
        """The row and the expert of each copy."""

    def expert_linear(self, x: Array, bank: Bank, routing: Routing) -> Array:
        """Each copy times its own expert's matrix. No other expert's weights are read."""

    def combine(self, x: Array, routing: Routing) -> Array:
        """The weighted sum of each row's copies."""


def in_turn(layers: Layers, x: Array, inputs: Array, batch: Batch) -> Array:
    for layer in layers:
        x = layer(x, inputs, batch)
    return x

"""What `ArrayBackend` needs of torch or MLX, beyond the operators and functions that they have in common."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from inference.backends.arrays.layouts import Layout
from inference.backends.base import Array
from inference.forms import Form
from inference.rope import Floats
from inference.spec import Activation, Attention
from inference.step import Segment


@dataclass(frozen=True)
class Matrix:
    form: Form
    fields: Mapping[str, Array]  # those of the layout, [expert, output, …] unless the library's `arrange` moved them
    experts: int
    outputs: int
    dtype: str  # to which a product may round its input and its weights


@dataclass(frozen=True)
class Choice:
    """The expert that each row of a product's input goes to."""

    experts: Array
    is_sorted: bool
    most: int  # no expert has more rows


@dataclass(frozen=True)
class Kernels:
    """plain.py has one of each. A library offers those that it can do faster."""

    norm: Callable[[Array, Array, float], Array]  # over the last axis
    gate: Callable[[Array, Array, Activation], Array]
    # Gives what rotates these segments' [row, head, dimension].
    rotation: Callable[[Attention, Sequence[Segment]], Callable[[Array], Array]]
    # Queries [sequence, row, head, dimension], keys and values likewise, and an additive mask [sequence, 1, row, key];
    # then the sinks and the scale. Of several sequences, each has one row.
    attention: Callable[[Array, Array, Array, Array, Array | None, float], Array]
    product: Callable[[Array, Matrix, Choice | None], Array]  # its result has the type of its input


class Library(Protocol):
    """Types go by the names in inference/floats.py."""

    xp: Any  # its module
    name: str
    half: str  # the 16-bit type that it computes in
    static: bool  # shapes are to change rarely from step to step

    @property
    def layout(self) -> Layout: ...

    def kernels(self, plain: Kernels) -> Kernels: ...

    def upload(self, values: NDArray[Any], element: str = "") -> Array:
        """`element` says what the bits are, where NumPy's type does not."""

    def download(self, x: Array) -> Floats:
        """Finishes all that was asked for."""

    def cast(self, x: Array, dtype: str) -> Array: ...

    def take_along(self, x: Array, indexes: Array) -> Array:
        """Its own columns from each row."""

    def slots(self, count: int, shape: tuple[int, ...], dtype: str) -> Any:
        """Arrays by number, whose values are undefined."""

    def put(self, slots: Any, slot: int, values: Array, places: Array | None = None) -> None:
        """Into some rows of a slot, or all of it."""

    def arrange(self, matrix: Matrix) -> Matrix:
        """Once, after its fields were uploaded."""

    def decode(self, matrix: Matrix, expert: int, rows: slice | Array) -> Array:
        """The weights of a quantised matrix, [row, place]."""

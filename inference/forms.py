"""The few forms in which a matrix is held in memory, whichever of the many formats it was stored in."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from inference.spec import GROUP, Precision, round_up


class Kind(IntEnum):
    """Kernels know a kind by its number."""

    Q4 = 0
    Q8 = 1
    INT4 = 2  # (value - zero point) × a float16 scale
    INT8 = 3
    INT4_WIDE = 4  # the same with a float32 scale
    INT8_WIDE = 5
    FP8 = 6  # e4m3 × a float32 scale
    F16 = 7
    BF16 = 8
    F32 = 9

    @property
    def is_integer(self) -> bool:
        return self < Kind.FP8


# The bits of a weight, and the bytes of scale and zero point that one output has in each tile.
_SIZES = {
    Kind.Q4: (4, 2),
    Kind.Q8: (8, 2),
    Kind.INT4: (4, 3),
    Kind.INT8: (8, 3),
    Kind.INT4_WIDE: (4, 5),
    Kind.INT8_WIDE: (8, 5),
    Kind.FP8: (8, 4),
    Kind.F16: (16, 0),
    Kind.BF16: (16, 0),
    Kind.F32: (32, 0),
}


@dataclass(frozen=True)
class Form:
    """A row is cut into tiles, each of inputs that share a scale. Matrices of equal form can be stacked."""

    kind: Kind
    tiles: int
    tile_inputs: int = GROUP
    order: str = ""  # a digest of the order in which tiles take the inputs; empty if they take them as they come

    @classmethod
    def plain(cls, precision: Precision, inputs: int) -> "Form":
        return cls(Kind[precision.name], round_up(inputs, GROUP) // GROUP)

    @classmethod
    def grouped(cls, kind: Kind, groups: NDArray[np.int32]) -> "Form":
        # An FP8 tile is as long as its group, so that a scale for a whole row is held once.
        tile_inputs = round_up(int(np.bincount(groups).max()), GROUP) if kind is Kind.FP8 else GROUP
        columns, owners = arrange(groups, tile_inputs)
        in_order = len(columns) == round_up(len(groups), GROUP) and (columns[: len(groups)] == np.arange(len(groups)))
        order = "" if np.all(in_order) else hashlib.sha256(columns.tobytes()).hexdigest()[:16]
        return cls(kind, len(owners), tile_inputs, order)

    @property
    def bits(self) -> int:
        return _SIZES[self.kind][0]

    @property
    def tile_bytes(self) -> int:
        """For one output."""
        return self.tile_inputs * self.bits // 8 + _SIZES[self.kind][1]

    def matrix_bytes(self, outputs: int) -> int:
        order_bytes = 4 * self.tiles * self.tile_inputs if self.order else 0
        return round_up(outputs, GROUP) * self.tiles * self.tile_bytes + order_bytes


@dataclass(frozen=True)
class Codes:
    """Some rows of a quantised matrix."""

    values: NDArray[np.uint8]  # [row, input]
    scales: NDArray[np.float32]  # [row, group]
    zeros: NDArray[np.uint8] | None  # [row, group]; FP8 has none


@runtime_checkable
class Formed(Protocol):
    """A matrix that knows the form that holds its stored values exactly."""

    @property
    def form(self) -> Form: ...


@runtime_checkable
class Quantised(Formed, Protocol):
    @property
    def staging_bytes(self) -> int:
        """What reading it takes, beside one chunk."""

    def groups(self) -> NDArray[np.int32]:
        """For each input, the group whose scale it has."""

    def codes(self) -> Iterator[Codes]:
        """All rows, a few at a time."""


def held_form(matrix: object, inputs: int, precision: Precision) -> Form:
    stored = matrix.form if isinstance(matrix, Formed) else Form.plain(Precision.F32, inputs)
    if precision is Precision.STORED:
        return stored
    asked = Form.plain(precision, inputs)
    return stored if stored.bits <= asked.bits <= 8 else asked  # quantising twice would only add error


def arrange(groups: NDArray[np.int32], tile_inputs: int) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
    """Sort inputs into tiles that hold one group each: the input at each place (-1 pads), and each tile's group."""
    sizes = np.bincount(groups)
    tiles = -(-sizes // tile_inputs)
    padding = tiles * tile_inputs - sizes
    inputs = np.argsort(groups, kind="stable")
    columns = np.full(tiles.sum() * tile_inputs, -1, np.int32)
    columns[np.arange(len(groups)) + (np.cumsum(padding) - padding)[groups[inputs]]] = inputs
    return columns, np.repeat(np.arange(len(sizes)), tiles)

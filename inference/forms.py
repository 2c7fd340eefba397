"""The few forms in which a matrix is held in memory, whichever of the many formats it was stored in."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from inference.spec import GROUP, Precision, round_up

SCALE_BYTES = {"f16": 2, "bf16": 2, "f32": 4, "e8m0": 1, "u8": 1, "i8": 1}


@dataclass(frozen=True)
class Kind:
    """How weights are coded. An integer weight is

        (code - centre - zero) × scale × sub_scale + offset × sub_offset

    with whichever of these the kind has. Its tile is `span` GROUPs of inputs under one scale, zero and offset.
    """

    bits: int
    element: str = "int"  # or fp8, which has a scale too; or f16, bf16, f32
    scale: str = "f16"  # the type of scales and offsets
    centre: int = 0
    zeros: bool = False
    offsets: bool = False
    span: int = 1
    sub: int = 0  # unless 0, the inputs under each signed byte of sub_scale: a GROUP, or half of one
    table: tuple[int, ...] = ()  # if given, what each stored code stands for

    @property
    def is_integer(self) -> bool:
        return self.element == "int"

    @property
    def is_dense(self) -> bool:
        return self.element not in ("int", "fp8")

    @property
    def name(self) -> str:
        return f"{self.element}{self.bits}-{hashlib.sha256(repr(self).encode()).hexdigest()[:8]}"

    @cached_property
    def fields(self) -> dict[str, tuple[int, str]]:
        """What one output has in each tile after its codes: how many, of which type. The names are `Codes`'s."""
        counts = {
            "scales": (not self.is_dense, self.scale),
            "zeros": (self.zeros, "u8"),
            "offsets": (self.offsets, self.scale),
            "sub_scales": (self.sub and self.span * GROUP // self.sub, "i8"),
            "sub_offsets": (bool(self.sub and self.offsets) * self.span, "i8"),
        }
        return {name: (int(count), kind) for name, (count, kind) in counts.items() if count}


Q4, Q8, FP8 = Kind(4, centre=8), Kind(8, centre=128), Kind(8, "fp8", "f32")
F16, BF16, F32 = Kind(16, "f16"), Kind(16, "bf16"), Kind(32, "f32")
# e2m1 doubled, to make integers of it. Its readers halve the scales.
MXFP4 = Kind(4, scale="e8m0", centre=12, table=tuple(12 + s * v for s in (1, -1) for v in (0, 1, 2, 3, 4, 6, 8, 12)))
_PLAIN = {Precision.Q4: Q4, Precision.Q8: Q8, Precision.F16: F16, Precision.BF16: BF16, Precision.F32: F32}
_LONGEST_SPAN = 4  # of the kinds that may choose; a longer one would save under 1%


@dataclass(frozen=True)
class Form:
    """A row is cut into tiles, each of inputs that share a scale. Matrices of equal form can be stacked."""

    kind: Kind
    tiles: int
    tile_inputs: int = GROUP
    order: str = ""  # a digest of the order in which tiles take the inputs; empty if they take them as they come

    @classmethod
    def plain(cls, precision: Precision, inputs: int) -> "Form":
        return cls(_PLAIN[precision], round_up(inputs, GROUP) // GROUP)

    @classmethod
    def grouped(cls, kind: Kind, groups: NDArray[np.int32]) -> "Form":
        return _grouped(kind, groups.astype(np.int32).tobytes())

    @property
    def bits(self) -> int:
        return self.kind.bits

    @property
    def places(self) -> int:
        """A row's inputs, with the padding."""
        return self.tiles * self.tile_inputs

    @property
    def tile_bytes(self) -> int:
        """For one output."""
        return self.tile_inputs * self.bits // 8 + sum(n * SCALE_BYTES[kind] for n, kind in self.kind.fields.values())

    def matrix_bytes(self, outputs: int) -> int:
        order_bytes = 4 * self.places if self.order else 0
        return round_up(outputs, GROUP) * self.tiles * self.tile_bytes + order_bytes


@lru_cache(maxsize=64)  # thousands of experts have the same
def _grouped(kind: Kind, group_bytes: bytes) -> Form:
    """A tile is as long as its group where it can be, so that a scale is held once."""
    sizes = np.bincount(groups := np.frombuffer(group_bytes, np.int32))
    if not kind.is_integer:
        tile_inputs = round_up(int(sizes.max()), GROUP)
    else:
        span = math.gcd(_LONGEST_SPAN, *(-(-sizes // GROUP)).tolist())
        kind = kind if kind.sub else replace(kind, span=span)
        tile_inputs = kind.span * GROUP
    columns, owners = arrange(groups, tile_inputs)
    in_order = len(columns) == round_up(len(groups), GROUP) and (columns[: len(groups)] == np.arange(len(groups)))
    order = "" if np.all(in_order) else hashlib.sha256(columns.tobytes()).hexdigest()[:16]
    return Form(kind, len(owners), tile_inputs, order)


def even_groups(inputs: int, size: int) -> NDArray[np.int32]:
    """A size that is not positive is the whole row."""
    return np.arange(inputs, dtype=np.int32) // (min(size, inputs) if size > 0 else inputs)


@dataclass(frozen=True)
class Codes:
    """Some rows of a quantised matrix, with the fields that its kind has."""

    values: NDArray[np.uint8]  # [row, input]
    scales: NDArray[np.float32]  # [row, group], and so are the next two
    zeros: NDArray[np.uint8] | None = None
    offsets: NDArray[np.float32] | None = None
    sub_scales: NDArray[np.int8] | None = None  # [row, input // sub]
    sub_offsets: NDArray[np.int8] | None = None

    def weights(self, kind: Kind, groups: NDArray[np.int32]) -> NDArray[np.float32]:
        """Of an integer kind."""

        def each(field: NDArray[np.float32], sub: NDArray[np.int8] | None) -> NDArray[np.float32]:
            spread = field.take(groups, 1)
            return spread if sub is None else spread * sub.repeat(kind.sub, 1)

        codes = np.array(kind.table, np.uint8)[self.values] if kind.table else self.values
        weights = np.subtract(
            codes, kind.centre if self.zeros is None else self.zeros.take(groups, 1), dtype=np.float32
        )
        weights *= each(self.scales, self.sub_scales)
        if self.offsets is not None:
            weights += each(self.offsets, self.sub_offsets)
        return weights


class Formed(Protocol):
    """A matrix that knows the form that holds its stored values exactly."""

    @property
    def form(self) -> Form: ...


class Quantised(ABC):
    """A matrix that is stored as codes."""

    @property
    def staging_bytes(self) -> int:
        """What reading it takes, beside one chunk."""
        return 0

    @property
    @abstractmethod
    def kind(self) -> Kind: ...

    @abstractmethod
    def groups(self) -> NDArray[np.int32]:
        """For each input, the group whose scale it has."""

    @abstractmethod
    def codes(self) -> Iterator[Codes]:
        """All rows, a few at a time."""

    @cached_property
    def form(self) -> Form:
        return Form.grouped(self.kind, self.groups())

    def chunks(self) -> Iterator[NDArray[np.float32]]:
        groups = self.groups()
        return (codes.weights(self.kind, groups) for codes in self.codes())

    def read(self) -> NDArray[np.float32]:
        return np.concatenate(list(self.chunks()))


def held_form(matrix: object, inputs: int, precision: Precision) -> Form:
    stored: Form = getattr(matrix, "form", None) or Form.plain(Precision.F32, inputs)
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

"""The unit of work that goes round the ring. It belongs to no framework."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from inference.errors import StepError
from inference.floats import STORAGE, narrowed, widened

PAGE_TOKENS = 32
STEP_TOKENS = 128  # a longer prompt is cut into chunks, so that other streams and cancellations get their turn
STEP_SEQUENCES = 32  # also the most rows of logits in a step, guesses included
HIDDEN = "hidden"  # the tensor that every family passes on
LAYER_INPUTS = "layer_inputs"  # and one that the driver makes for the layers of some
FEWEST_SLOTS = 3  # of a model that has any: a running answer, and snapshots at the ends of its prompt and of its text


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def ring_pages(window: int) -> int:
    """What a sequence needs of a layer that sees only a window: that, and a step beyond it."""
    return pages_for(window + STEP_TOKENS) + 1


@dataclass(frozen=True)
class Tensor:
    dtype: str  # the plan's: f32 or bf16
    shape: tuple[int, ...]
    data: bytes  # row-major, little-endian

    @classmethod
    def of(cls, array: NDArray[np.float32], dtype: str = "f32") -> "Tensor":
        return cls(dtype, array.shape, narrowed(array, dtype).tobytes())

    def matrix(self, rows: int, columns: int, dtype: str = "f32") -> NDArray[np.float32]:
        size = np.dtype(STORAGE[dtype]).itemsize * rows * columns
        if (self.dtype, self.shape, len(self.data)) != (dtype, (rows, columns), size):
            raise StepError(f"Expected {dtype} activations of shape {(rows, columns)}, got {self.dtype} {self.shape}.")
        return widened(np.frombuffer(self.data, STORAGE[dtype]).reshape(rows, columns).copy(), dtype)


@dataclass(frozen=True)
class Segment:
    """Consecutive tokens of one sequence."""

    sequence: int
    start: int  # the position of the first token
    tokens: tuple[int, ...]
    pages: tuple[int, ...]  # where positions 0 to `end` live in the KV pool
    outputs: int  # how many of the last rows return to the driver
    adapter: str = ""
    slot: int = 0  # where the sequence has its state that is not in pages
    passing: int = 0  # how many of the last rows are to leave no mark on recurrent state
    stretched: bool = False  # see `Rope`

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class StateAction(IntEnum):
    SNAPSHOT = 1
    RESTORE = 2


@dataclass(frozen=True)
class StateOp:
    """A copy between a sequence's slot and a snapshot's. RESTORE comes before the step's layers, SNAPSHOT after."""

    action: StateAction
    slot: int
    snapshot: int


@dataclass(frozen=True)
class Step:
    id: int
    segments: tuple[Segment, ...]
    tensors: Mapping[str, Tensor] = field(default_factory=dict)  # one row a token, in the order of the segments
    state_ops: tuple[StateOp, ...] = ()

    @property
    def rows(self) -> int:
        return sum(len(segment.tokens) for segment in self.segments)

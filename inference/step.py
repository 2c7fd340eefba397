"""The unit of work that goes round the ring. It belongs to no framework."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from inference.errors import StepError

PAGE_TOKENS = 32
STEP_TOKENS = 128  # a longer prompt is cut into chunks, so that other streams and cancellations get their turn
STEP_SEQUENCES = 32  # also the most rows of logits in a step, guesses included
HIDDEN = "hidden"  # the tensor that every family passes on


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    data: bytes  # row-major, little-endian

    @classmethod
    def of(cls, array: NDArray[np.float32]) -> "Tensor":
        return cls("f32", array.shape, array.tobytes())

    def matrix(self, rows: int, columns: int) -> NDArray[np.float32]:
        if (self.dtype, self.shape, len(self.data)) != ("f32", (rows, columns), 4 * rows * columns):
            raise StepError(f"Expected f32 activations of shape {(rows, columns)}, got {self.dtype} {self.shape}.")
        return np.frombuffer(self.data, np.float32).reshape(rows, columns).copy()


@dataclass(frozen=True)
class Segment:
    """Consecutive tokens of one sequence."""

    sequence: int
    start: int  # the position of the first token
    tokens: tuple[int, ...]
    pages: tuple[int, ...]  # where positions 0 to `end` live in the KV pool
    outputs: int  # how many of the last rows return to the driver
    adapter: str = ""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class StateAction(IntEnum):
    SNAPSHOT = 1
    RESTORE = 2
    FREE = 3


@dataclass(frozen=True)
class StateOp:
    """For layers whose state is not addressed by position. A paged KV cache needs none."""

    action: StateAction
    sequence: int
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

"""A tensor as a range of bytes in a file, whichever container that is."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from download.folder import Folder
from inference.floats import E4M3, widened
from inference.forms import Form
from inference.spec import Precision, round_up

CHUNK_VALUES = 1 << 20  # tensors are read in pieces of about this size, so that loading needs little working space
FLOATS = {"F32": Precision.F32, "F16": Precision.F16, "BF16": Precision.BF16}
# Types go by their names in safetensors. Those that NumPy lacks are read as their bits.
DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(code)
    for name, code in {
        "F32": "<f4",
        "F16": "<f2",
        "BF16": "<u2",
        "F8_E4M3": "u1",
        "F8_E8M0": "u1",
        "U8": "u1",
        "U32": "<u4",
        "I32": "<i4",
        "I64": "<i8",
    }.items()
}
_SAMPLE_BYTES = 256


@dataclass(frozen=True)
class StoredTensor:
    folder: Folder
    file: str
    offset: int
    dtype: str
    shape: tuple[int, ...]
    # If set, the rows of each head of this size are stored with RoPE's pairs side by side, and read as two halves.
    paired_head_dim: int = 0
    # If set, it is these rows of a whole of that shape; and if `flipped`, the file holds the whole's transpose.
    among: tuple[range, tuple[int, ...]] | None = None
    flipped: bool = False

    def at(self, index: int) -> "StoredTensor":
        return replace(self, offset=self.offset + index * (self.size_bytes // self.shape[0]), shape=self.shape[1:])

    def transposed(self) -> "StoredTensor":
        return replace(self, shape=self.shape[::-1], among=(range(self.shape[-1]), self.shape[::-1]), flipped=True)

    def rows(self, chosen: range) -> "StoredTensor":
        shape = (len(chosen), *self.shape[1:])
        if chosen.step == 1 and not self.flipped:
            return replace(self, offset=self.offset + chosen.start * (self.size_bytes // self.shape[0]), shape=shape)
        return replace(self, shape=shape, among=(chosen, self.shape))

    @property
    def staging_bytes(self) -> int:
        """What reading it takes, beside one chunk."""
        return 2 * math.prod(self.among[1]) * DTYPES[self.dtype].itemsize if self.among else 0

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def extent(self) -> range:
        """What reading it takes of its file."""
        return range(
            self.offset,
            self.offset + math.prod(self.among[1] if self.among else self.shape) * DTYPES[self.dtype].itemsize,
        )

    @property
    def sample_extent(self) -> range:
        length = min(self.size_bytes, _SAMPLE_BYTES)
        return range(start := self.offset + (self.size_bytes - length) // 2, start + length)

    @property
    def form(self) -> Form:
        return Form.plain(FLOATS[self.dtype], self.shape[-1])

    @property
    def origin(self) -> str:
        how = (self.offset, self.dtype, self.shape, self.paired_head_dim, self.among, self.flipped)
        return f"{self.folder.version(self.file)} {how}"

    def raw(self) -> NDArray[Any]:
        if self.among:
            chosen, shape = self.among
            whole = replace(self, shape=shape[::-1] if self.flipped else shape, among=None).raw()
            return np.ascontiguousarray((whole.T if self.flipped else whole)[chosen.start : chosen.stop : chosen.step])
        data = self.folder.read(self.file, self.offset, self.size_bytes)
        return np.frombuffer(data, DTYPES[self.dtype]).reshape(self.shape)

    def raw_chunks(self, row_values: int = 0) -> Iterator[tuple[NDArray[np.intp], NDArray[Any]]]:
        """All rows, a few at a time, each time with their numbers in the file. A row may stand for more values."""
        head_dim = self.paired_head_dim
        step = round_up(chunk_rows(row_values or math.prod(self.shape[1:])), head_dim or 1)
        whole = self.raw() if self.among else None
        for first in range(0, self.shape[0], step):
            rows = np.arange(min(step, self.shape[0] - first))
            values = self.rows(range(first, first + len(rows))).raw() if whole is None else whole[first : first + step]
            if head_dim:
                rows = rows.reshape(-1, head_dim // 2, 2).transpose(0, 2, 1).ravel()
                values = values[rows]
            yield first + rows, values

    def widen(self, raw: NDArray[Any]) -> NDArray[np.float32]:
        if self.dtype == "BF16":
            return widened(raw, "bf16")
        if self.dtype == "F8_E8M0":
            return np.asarray(np.exp2(raw - 127.0), np.float32)
        return E4M3[raw] if self.dtype == "F8_E4M3" else raw.astype(np.float32, copy=False)

    def read(self) -> NDArray[np.float32]:
        return np.concatenate(list(self.chunks())) if self.paired_head_dim else self.widen(self.raw())

    def chunks(self) -> Iterator[NDArray[np.float32]]:
        return (self.widen(values) for _, values in self.raw_chunks())

    def sample(self) -> bytes:
        middle = self.folder.read(self.file, self.sample_extent.start, len(self.sample_extent))
        return f"{self.dtype} {self.paired_head_dim}".encode() + middle


def chunk_rows(row_values: int) -> int:
    return max(CHUNK_VALUES // row_values, 1)

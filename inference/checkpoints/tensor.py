"""A tensor as a range of bytes in a file, whichever container that is."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from download.folder import Folder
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
        "I32": "<i4",
        "I64": "<i8",
    }.items()
}
_SAMPLE_BYTES = 256


def _e4m3_values() -> NDArray[np.float32]:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    sizes = np.ldexp(mantissa / 8 + (exponent > 0), np.maximum(exponent, 1) - 7)
    sizes[127] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)


E4M3 = _e4m3_values()


@dataclass(frozen=True)
class StoredTensor:
    folder: Folder
    file: str
    offset: int
    dtype: str
    shape: tuple[int, ...]
    # If set, the rows of each head of this size are stored with RoPE's pairs side by side, and read as two halves.
    paired_head_dim: int = 0

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def form(self) -> Form:
        return Form.plain(FLOATS[self.dtype], self.shape[-1])

    @property
    def origin(self) -> str:
        return f"{self.folder.version(self.file)} {self.offset} {self.dtype} {self.shape} {self.paired_head_dim}"

    def raw(self) -> NDArray[Any]:
        data = self.folder.read(self.file, self.offset, self.size_bytes)
        return np.frombuffer(data, DTYPES[self.dtype]).reshape(self.shape)

    def raw_chunks(self) -> Iterator[tuple[NDArray[np.intp], NDArray[Any]]]:
        """All rows, a few at a time, each time with their numbers in the file."""
        row_bytes, head_dim = self.size_bytes // self.shape[0], self.paired_head_dim
        step = round_up(chunk_rows(math.prod(self.shape[1:])), head_dim or 1)
        for first in range(0, self.shape[0], step):
            rows = np.arange(min(step, self.shape[0] - first))
            data = self.folder.read(self.file, self.offset + first * row_bytes, len(rows) * row_bytes)
            values = np.frombuffer(data, DTYPES[self.dtype]).reshape(len(rows), *self.shape[1:])
            if head_dim:
                rows = rows.reshape(-1, head_dim // 2, 2).transpose(0, 2, 1).ravel()
                values = values[rows]
            yield first + rows, values

    def widen(self, raw: NDArray[Any]) -> NDArray[np.float32]:
        if self.dtype == "BF16":
            return np.asarray(np.left_shift(raw, 16, dtype=np.uint32)).view(np.float32)
        if self.dtype == "F8_E8M0":
            return np.asarray(np.exp2(raw - 127.0), np.float32)
        return E4M3[raw] if self.dtype == "F8_E4M3" else raw.astype(np.float32, copy=False)

    def read(self) -> NDArray[np.float32]:
        return np.concatenate(list(self.chunks())) if self.paired_head_dim else self.widen(self.raw())

    def chunks(self) -> Iterator[NDArray[np.float32]]:
        return (self.widen(values) for _, values in self.raw_chunks())

    def sample(self) -> bytes:
        length = min(self.size_bytes, _SAMPLE_BYTES)
        middle = self.folder.read(self.file, self.offset + (self.size_bytes - length) // 2, length)
        return f"{self.dtype} {self.paired_head_dim}".encode() + middle


def chunk_rows(row_values: int) -> int:
    return max(CHUNK_VALUES // row_values, 1)

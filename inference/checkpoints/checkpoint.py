"""What every reader produces: a spec and canonically named tensors, not yet read."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from download.folder import Folder
from inference.spec import GROUP, ModelSpec, Precision

EMBEDDING, FINAL_NORM, HEAD = "embed_tokens.weight", "norm.weight", "lm_head.weight"
CHUNK_VALUES = 1 << 20  # tensors are read in pieces of about this size, so that loading needs little working space
_SAMPLE_BYTES = 256


@dataclass(frozen=True)
class StoredTensor:
    folder: Folder
    file: str
    offset: int
    dtype: Precision  # one of the three float types
    shape: tuple[int, ...]

    @property
    def value_bytes(self) -> int:
        return self.dtype.group_bytes // GROUP

    def read_rows(self, first: int, end: int) -> NDArray[np.float32]:
        row_bytes = math.prod(self.shape[1:]) * self.value_bytes
        data = self.folder.read(self.file, self.offset + first * row_bytes, (end - first) * row_bytes)
        if self.dtype is Precision.BF16:
            values = np.left_shift(np.frombuffer(data, np.uint16), 16, dtype=np.uint32).view(np.float32)
        else:
            values = np.frombuffer(data, f"<f{self.value_bytes}").astype(np.float32, copy=False)
        return values.reshape(end - first, *self.shape[1:])

    def read(self) -> NDArray[np.float32]:
        return self.read_rows(0, self.shape[0])

    def chunks(self) -> Iterator[NDArray[np.float32]]:
        rows = max(CHUNK_VALUES // math.prod(self.shape[1:]), 1)
        for first in range(0, self.shape[0], rows):
            yield self.read_rows(first, min(first + rows, self.shape[0]))

    def sample(self) -> bytes:
        """A few bytes from the middle: enough to tell a fine-tune from its base."""
        size = math.prod(self.shape) * self.value_bytes
        length = min(size, _SAMPLE_BYTES)
        return bytes(self.folder.read(self.file, self.offset + (size - length) // 2, length))


@dataclass(frozen=True)
class Checkpoint:
    spec: ModelSpec
    tensors: Mapping[str, StoredTensor]  # EMBEDDING, FINAL_NORM, HEAD unless tied, and layers.N.<the family's names>

    @property
    def precision(self) -> Precision:
        """The narrowest that holds every matrix as it is stored."""
        dtypes = {tensor.dtype for tensor in self.tensors.values() if len(tensor.shape) == 2}
        return dtypes.pop() if len(dtypes) == 1 else Precision.F32

    def layer(self, index: int) -> dict[str, StoredTensor]:
        prefix = f"layers.{index}."
        return {name.removeprefix(prefix): tensor for name, tensor in self.tensors.items() if name.startswith(prefix)}

    @cached_property
    def fingerprint(self) -> str:
        """Equal on two machines when they hold the same model, however it is named and sharded."""
        digest = hashlib.sha256(self.spec.describe().encode())
        for name, tensor in sorted(self.tensors.items()):
            digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode() + tensor.sample())
        return digest.hexdigest()[:32]

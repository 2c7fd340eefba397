"""Packed matrices on disk, so that the next load only maps them. Any file may be deleted at any time."""

import hashlib
import mmap
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from inference.cache import cache_root, write_whole

VERSION = 1  # raise it when the same weights would be packed otherwise
_LEFT_FREE_BYTES = 5_000_000_000
# What was used this lately is not given up. A model larger than the limit would otherwise evict its own first layers
# to make room for its last, at every load.
_IN_USE_S = 600


class Store:
    def __init__(self, limit_bytes: int) -> None:
        self._folder, self._limit_bytes = cache_root() / "weights", limit_bytes
        self._in_use_since = time.time() - _IN_USE_S

    def kept(self, key: str, size: int, make: Callable[[], NDArray[np.uint8]]) -> NDArray[np.uint8]:
        """The bytes that `make` gives, of which `key` says everything. Trouble with the disk costs time, no more."""
        if not (key and self._limit_bytes):
            return make()
        file = self._folder / f"v{VERSION}-{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:40]}"
        with suppress(OSError, ValueError):
            return _mapped(file, size)
        data = make()
        with suppress(OSError):
            if self._make_room(size):
                write_whole(file, data.data)
        return data

    def _make_room(self, size: int) -> bool:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        entries = []
        for file in self._folder.iterdir():
            with suppress(FileNotFoundError):  # another worker got there first
                status = file.stat()
                entries.append((not file.name.endswith(".partial"), status.st_mtime, status.st_size, file))
        excess = size + max(
            sum(entry[2] for entry in entries) - self._limit_bytes,
            _LEFT_FREE_BYTES - shutil.disk_usage(self._folder).free,
        )
        old = [entry for entry in sorted(entries) if entry[1] < self._in_use_since]
        if sum(entry[2] for entry in old) < excess:
            return False
        for whole, _, file_bytes, file in old:
            if excess > 0 or not whole:
                file.unlink(missing_ok=True)
                excess -= file_bytes
        return True


def _mapped(file: Path, size: int) -> NDArray[np.uint8]:
    with file.open("rb") as source:
        mapping = mmap.mmap(source.fileno(), size, access=mmap.ACCESS_READ)  # which refuses a file that is shorter
    with suppress(OSError):
        os.utime(file)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)

"""How fast this machine reads its memory, which is what limits decoding. A child process measures it, once a day."""

import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from inference.cache import cache_root, write_whole
from node.lifeline import output_of
from node.resources import probe_memory

_READ_BYTES = 256 * 2**20  # well beyond a home CPU's caches
_PASSES = 8
_KEPT_S = 24 * 3600


def measure(threads: int, size_bytes: int) -> float:
    """Bytes a second in the best pass, since other work can only slow one down."""
    # No two pages are alike: a virtual machine can read equal ones several times too fast.
    parts, best_s = np.array_split(np.arange(size_bytes // 8), threads), float("inf")
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_PASSES):
            start = time.perf_counter()
            list(pool.map(lambda part: part.view(np.uint8).max(), parts))
            best_s = min(best_s, time.perf_counter() - start)
    return size_bytes / best_s


async def bandwidth(threads: int) -> float:
    """0 if it cannot be measured."""
    if known := _recall(threads):
        return known
    if probe_memory().available_bytes < 2 * _READ_BYTES:
        return 0
    return int(await output_of("node.bandwidth", str(threads)) or 0)


def _file(threads: int) -> Path:
    return cache_root() / "bandwidth" / f"v1-{socket.gethostname()}-{threads}"


def _recall(threads: int) -> int:
    with suppress(OSError, ValueError):
        if 0 <= time.time() - _file(threads).stat().st_mtime < _KEPT_S:
            return int(_file(threads).read_text())
    return 0


def _measure_once(threads: int) -> int:
    """Nodes that start together on one machine would slow each other's measurements, so they share one."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(FileLock(_file(threads).with_name("lock")))
        if not (result := _recall(threads)):
            result = round(measure(threads, _READ_BYTES))
            with suppress(OSError):
                write_whole(_file(threads), str(result).encode())
    return result


if __name__ == "__main__":
    print(_measure_once(int(sys.argv[1])))

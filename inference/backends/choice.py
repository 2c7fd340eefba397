"""Which back end runs a precision. Each is imported only when chosen: torch alone costs seconds and 200 MB."""

from filelock import FileLock

from inference.backends.base import Backend
from inference.spec import Precision


def make_backend(precision: Precision, threads: int, cache_bytes: int = 0) -> Backend:
    """`cache_bytes` limits the packed weights kept on disk."""
    if precision is Precision.F32:
        from inference.backends.pytorch import TorchBackend

        return TorchBackend(threads)
    from inference.backends.cpu.target import CACHE_DIR

    # The import compiles the kernels, the first time. Workers that start together leave that to one of them.
    with FileLock(CACHE_DIR / "lock"):
        from inference.backends.cpu.backend import CpuBackend

    return CpuBackend(precision, threads, cache_bytes)

"""Which back end runs on a pool. Each is imported only when chosen: torch alone costs seconds and 200 MB."""

import os
from contextlib import AbstractContextManager
from functools import cache, partial

from filelock import FileLock

from inference.backends.arrays.backend import ArrayBackend
from inference.backends.arrays.library import Library
from inference.backends.arrays.loading import Quantiser
from inference.backends.base import Backend
from inference.backends.store import Store
from inference.pools import Pool
from inference.spec import Precision

_CPU = Pool()


def make_backend(
    precision: Precision, threads: int, cache_bytes: int = 0, pool: Pool = _CPU, dtype: str = "f32"
) -> Backend:
    """`cache_bytes` limits the packed weights kept on disk. `dtype` is the plan's."""
    if pool.backend == "cpu" and precision is not Precision.F32:
        with _compiling():
            from inference.backends.cpu.backend import CpuBackend

        return CpuBackend(precision, threads, cache_bytes)
    if precision is Precision.F32:
        os.environ["MLX_ENABLE_TF32"] = "0"  # by which the newest Macs round float32 products; torch's is off already
    return on_library(make_library(pool, threads), precision, threads, cache_bytes, dtype)


def on_library(library: Library, precision: Precision, threads: int, cache_bytes: int, dtype: str) -> Backend:
    return ArrayBackend(library, precision, dtype, Store(cache_bytes), lambda *given: _quantiser(threads)(*given))


def make_library(pool: Pool, threads: int) -> Library:
    if pool.backend == "mlx":
        from inference.backends.apple.library import MlxLibrary

        return MlxLibrary()
    import torch

    from inference.backends.pytorch.library import TorchLibrary

    torch.set_num_threads(threads)
    return TorchLibrary(pool.id, "bf16" if pool.bf16 else "f16", fused=pool.backend == "cuda")


@cache
def _quantiser(threads: int) -> Quantiser:
    with _compiling():
        from inference.backends.cpu.jobs import Jobs
        from inference.backends.cpu.pool import shared_pool
        from inference.backends.cpu.quantiser import quantise

    return partial(quantise, Jobs(shared_pool(threads)))


def _compiling() -> AbstractContextManager[object]:
    """Importing the CPU's kernels compiles them, the first time. Workers that start together leave that to one."""
    from inference.backends.cpu.target import CACHE_DIR

    return FileLock(CACHE_DIR / "lock")

"""Which instruction set the kernels are compiled for, and where the compiled code is kept."""

import hashlib
import os
import platform
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import platformdirs
from llvmlite import binding

from inference.errors import InferenceError

_AVX2 = ("avx2", "fma", "f16c")
# Best first: the CPU features needed, and the float32 lanes in a vector.
_INSTRUCTION_SETS: dict[str, tuple[tuple[str, ...], int]] = {
    "avx512vnni": ((*_AVX2, "avx512f", "avx512bw", "avx512vnni"), 16),
    "avx2": (_AVX2, 8),
    "portable": ((), 8),
    "portable16": ((), 16),  # AVX-512's data layout on any CPU, so that it can be tested anywhere
}


def _choose() -> str:
    """An instruction that the target lacks aborts the compiler, so Numba's own override of the target counts too."""
    features = numba.config.CPU_FEATURES
    if features is None:
        features = binding.get_host_cpu_features().flatten() if platform.machine() == "x86_64" else ""
    present = features.split(",")
    possible = [name for name, (needs, _) in _INSTRUCTION_SETS.items() if all(f"+{need}" in present for need in needs)]
    chosen = os.environ.get("HEARTH_ISA") or possible[0]
    if chosen not in possible:
        raise InferenceError(f"HEARTH_ISA is {chosen}, but this CPU runs only {', '.join(possible)}. Unset it.")
    return chosen


def _cache_dir() -> Path:
    """Numba notices changes to a kernel's own file only, so the folder is named after everything that it uses."""
    here = Path(__file__).parent
    sources = [*sorted(here.glob("*.py")), *(here.parents[1] / f"{name}.py" for name in ("forms", "spec", "step"))]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:16]
    folder = (
        Path(os.environ.get("HEARTH_CACHE_DIR") or platformdirs.user_cache_dir("hearth")) / f"kernels/{ISA}-{digest}"
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:  # a read-only home costs a compilation at each load, no more
        return Path(tempfile.mkdtemp(prefix="hearth-kernels-"))
    return folder


ISA = _choose()
LANES = _INSTRUCTION_SETS[ISA][1]
CONVERTS_HALVES = ISA.startswith("avx") or platform.machine() in ("arm64", "aarch64")
CACHE_DIR = _cache_dir()
numba.config.CACHE_DIR = str(CACHE_DIR)

# Sums may be reordered, for the vectoriser; NaN keeps its meaning, so that a broken model is noticed.
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
Decorator = Callable[[Callable[..., Any]], Any]

helper: Decorator = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
# A piece of a parallel job: `task(arguments, index, thread)`. See pool.py.
task: Decorator = numba.cfunc("void(CPointer(int64), int64, int64)", cache=True, **_OPTIONS)


def kernel(signature: str) -> Decorator:
    """Callable from Python. The signature makes it compile, or load from the cache, on import."""
    decorator: Decorator = numba.njit(signature, cache=True, nogil=True, **_OPTIONS)
    return decorator

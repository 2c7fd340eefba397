"""How kernels are compiled for this machine, and where the compiled code is kept."""

import hashlib
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from inference.backends.cpu.isa import choose_isa
from inference.cache import cache_root

ISA = choose_isa()
LANES = ISA.lanes
_UNUSED_S = 30 * 86_400  # then another release's kernels are deleted


def _source_digest() -> str:
    """Numba notices changes to a kernel's own file only, so what is cached is named after everything that it uses."""
    here = Path(__file__).parent
    sources = [*sorted(here.glob("*.py")), *(here.parents[1] / f"{name}.py" for name in ("forms", "spec", "step"))]
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:16]


def _cache_dir() -> Path:
    folder = cache_root() / f"kernels/{ISA.name}-{_source_digest()}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        folder.touch()
        for other in folder.parent.iterdir():
            if other.stat().st_mtime < time.time() - _UNUSED_S:
                shutil.rmtree(other, ignore_errors=True)
    except OSError:  # a read-only home costs a compilation at each load, no more
        return Path(tempfile.mkdtemp(prefix="hearth-kernels-"))
    return folder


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

"""The folder of things that are slow to make and safe to delete."""

import os
from pathlib import Path

import platformdirs


def cache_root() -> Path:
    return Path(os.environ.get("HEARTH_CACHE_DIR") or platformdirs.user_cache_dir("hearth")).expanduser()


def write_whole(path: Path, data: bytes | memoryview) -> None:
    """Whatever cuts it short, a power failure included, `path` is then absent or whole."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)

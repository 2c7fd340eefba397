"""What a node and its own worker say to each other, over a private socket pair. Only here is anything pickled."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from api.errors import Kind
from inference.pools import Pool
from inference.request import Draw, Lexicon
from inference.spec import Precision
from inference.step import Step

LENGTH_BYTES = 8


@dataclass(frozen=True)
class Load:
    folder: Path
    adapters: Sequence[Path]
    precision: Precision
    pool: Pool
    dtype: str
    layers: range
    kv_tokens: int
    slots: int
    threads: int
    cache_bytes: int
    draft: tuple[Path, Precision, int] | None  # its folder, precision and context


@dataclass(frozen=True)
class Sample:
    step: Step
    draws: Sequence[Draw]


@dataclass(frozen=True)
class Draft:
    tokens: Sequence[int]
    count: int


@dataclass(frozen=True)
class LoadEncoder:
    folder: Path
    threads: int


@dataclass(frozen=True)
class Embed:
    texts: Sequence[str]
    truncate: bool


@dataclass(frozen=True)
class LayerLoaded:
    """Sent ahead of the answer to `Load`."""


@dataclass(frozen=True)
class Failed:
    kind: Kind
    message: str
    free_bytes: int | None = None  # see `OutOfMemory`


Order = Load | Step | Sample | Draft | Lexicon | LoadEncoder | Embed


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(LENGTH_BYTES) + data

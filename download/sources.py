"""Where an edition's bytes can be had."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Protocol, TypeVar

from download.editions import Edition
from download.errors import PassingError
from download.progress import Progress
from download.ranges import Ranges

T = TypeVar("T")
_LONGEST_WAIT_S = 330  # the Hub counts requests in windows of five minutes


@dataclass(frozen=True)
class Listed:
    size_bytes: int
    held: Ranges
    sha256: str = ""  # of the whole file, if it is known


@dataclass(frozen=True)
class Offer:
    """One node's copy of a model."""

    edition: Edition
    files: Mapping[str, Listed]
    digests: tuple[str, ...]  # of its parts, which mean nothing here; empty where unknown
    parts: frozenset[int]  # those whose bytes it has
    complete: bool  # a file that it does not list is not needed


class Source(Protocol):
    """Methods raise a `DownloadError`."""

    @property
    def name(self) -> str: ...

    @property
    def tries(self) -> int:
        """How often in a row it may fail."""

    def look(self, file: str) -> Listed | None: ...

    def names(self) -> Sequence[str]: ...

    def read(self, file: str, span: range, skipping: bool = False) -> Iterator[bytes]:
        """Exactly those bytes, each checked as far as it can be before it is given.

        With `skipping`, a server that sends only whole files will do.
        """


class Hub(Source, Protocol):
    """It also puts whole files where other programs find them."""

    def download(self, file: str) -> Path | None: ...

    def adopt(self, file: str, whole: Path) -> Path: ...

    def is_on_another_disk(self, path: Path) -> bool:
        """Whether a file that it adopts from there frees its space."""


def patiently(action: Callable[[], T], source: Source, progress: Progress, mark: Callable[[], int] = int) -> T:
    """A failure after which `mark` has moved on counts as the first."""
    failures, before = count(1), mark()
    while True:
        try:
            return action()
        except PassingError as error:
            if mark() != before:
                failures, before = count(1), mark()
            if (number := next(failures)) >= source.tries or error.wait_s > _LONGEST_WAIT_S:
                raise
            progress.pause(error.wait_s or 2.0 ** (number - 2))

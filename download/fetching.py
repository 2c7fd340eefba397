"""A folder that fetches whatever is read from it.

A reader thus downloads just what it reads, in the order in which it reads it: a model is refused for its config before
any header arrives, and for its size before any weights do. A repo's other copies of the model stay where they are.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from download.editions import is_weights, may_pass
from download.errors import DamagedFileError, DiskError, DownloadError, MissingFileError
from download.folder import Folder
from download.partial import PartialFolder
from download.progress import Progress
from download.sources import Hub, Listed, Source, patiently
from download.transfer import Carrier, on_disk

_FIRST_READ_BYTES = 2**16  # which holds most headers
_MOST_SMALL_BYTES = 2**28


@dataclass(frozen=True)
class Supply:
    """The ways to one edition."""

    sources: Sequence[Source]  # in the order in which they are tried
    hub: Hub | None = None  # which is among them
    neighbours: Sequence[Folder] = ()  # on this machine. Their files are linked to, never changed
    listed: bool = False  # the peers list every file that is needed, so the Hub is not asked about others


class FetchingFolder(PartialFolder):
    def __init__(self, path: Path, supply: Supply, progress: Progress) -> None:
        super().__init__(path)
        self._supply, self._progress, self._absent = supply, progress, set[str]()
        self.carrier = Carrier(self, supply.sources, supply.hub, progress)

    def has(self, name: str) -> bool:
        if not super().has(name) and name not in self._absent:
            with on_disk(self.path.parent):
                if not self._find(name):
                    self._absent.add(name)
        return super().has(name)

    def offered(self) -> list[str]:
        sources = (
            source for source in self._supply.sources if not (self._supply.listed and source is self._supply.hub)
        )
        return sorted({*self.names(), *(name for source in sources for name in source.names())})

    def size(self, name: str) -> int:
        self.has(name)
        return super().size(name)

    def read(self, name: str, offset: int, length: int) -> bytearray:
        if self.has(name):
            with suppress(MissingFileError):
                return super().read(name, offset, length)
            self.carrier.bring_little(
                {name: [range(offset, min(max(offset + length, _FIRST_READ_BYTES), self.size(name)))]}
            )
        return super().read(name, offset, length)

    def complete_cache(self) -> None:
        """Once all weights are in the Hugging Face cache, other programs need the small files there too."""
        weights = [name for name in self.names() if is_weights(name)]
        if (hub := self._supply.hub) and all((self.path / name).is_symlink() for name in weights):
            with suppress(DownloadError, OSError):
                for name in self.from_peers():
                    # One that a peer's owner has edited is part of the model that runs.
                    if (path := hub.download(name)) and path.read_bytes() == (self.path / name).read_bytes():
                        self.link(name, path)

    @contextmanager
    def doubting_the_peers(self) -> Iterator[None]:
        """A snapshot may lack files of its commit. Meanwhile, the Hub is asked about those that no peer lists."""
        supply = self._supply
        if supply.listed:
            self._supply, self._absent = replace(supply, listed=False), set()
        try:
            yield
        finally:
            self._supply = supply

    def _find(self, name: str) -> bool:
        supply, problem = self._supply, None
        for folder in supply.neighbours:
            with suppress(DownloadError):
                self.link(name, folder.content(name))
                return True
        sources = [
            source for source in supply.sources if source is supply.hub or (may_pass(name) and source.look(name))
        ]
        if supply.listed and all(source is supply.hub for source in sources):
            return False
        for source in sources:
            try:
                if self._take(source, name):
                    return True
            except DiskError:
                raise
            except DownloadError as error:
                problem = problem or error
        if problem:
            raise problem
        return False

    def _take(self, source: Source, name: str) -> bool:
        if (hub := self._supply.hub) and source is hub and not is_weights(name):
            if path := hub.download(name):
                self.link(name, path)
            return bool(path)
        if not (listed := source.look(name)):
            return False
        if is_weights(name) and listed.size_bytes:
            self.begin(name, listed.size_bytes)
        else:
            patiently(partial(self._copy, source, name, listed), source, self._progress)
        return True

    def _copy(self, source: Source, name: str, listed: Listed) -> None:
        if listed.size_bytes > _MOST_SMALL_BYTES:
            raise DamagedFileError(f"{name} on {source.name} is too large to be what its name says. Check it there.")
        with self.writing(name, None) as file:
            file.writelines(source.read(name, range(listed.size_bytes)) if listed.size_bytes else ())

"""Bringing ranges of an edition's files into its folder: from each source in turn, several pieces at a time."""

import logging
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

from filelock import FileLock, Timeout

from download.errors import DiskError, DownloadError, NoRangesError, NotFoundError, TransferError
from download.partial import OWN, PartialFolder
from download.progress import Progress
from download.ranges import Ranges, cut, merged, total, within, without
from download.sources import Hub, Source, patiently

log = logging.getLogger("hearth")

Wanted = Mapping[str, Ranges]  # by file
_PIECE_BYTES = 8 * 2**20  # what a kill loses, for each of the threads
_THREADS = 8
_GAP_BYTES = 4096  # padding, or what is here already, is fetched rather than split a request
_LEFT_FREE_BYTES = 100_000_000  # joining pieces takes most of it
_MAKE_ROOM = "Make room, as with `node rm`, or give --layers-dir a larger disk."


class Carrier:
    def __init__(self, folder: PartialFolder, sources: Sequence[Source], hub: Hub | None, progress: Progress) -> None:
        """`hub` is among the `sources`, if there is one."""
        self._folder, self._sources, self._hub, self._progress = folder, list(sources), hub, progress
        self._used: dict[str, list[Source]] = {}  # by file

    def bring_little(self, wanted: Wanted) -> None:
        """Headers and samples. They do not wait for a large transfer."""
        with on_disk(self._folder.path.parent):
            self._bring(wanted, "small")

    def bring(self, wanted: Wanted) -> None:
        """Any file that this completes is checked against its sha256, and goes to the Hugging Face cache if it can."""
        with on_disk(self._folder.path.parent), self._alone():
            self._folder.sweep()
            self._expect(wanted)
            for name in dict.fromkeys([*self._folder.unjoined(), *wanted]):
                had_some = bool(self._folder.held(name))
                self._bring({name: wanted.get(name, ())}, "bulk")
                if name in self._folder.unjoined() and not self._finish(name):
                    self._bring_again(name, had_some)

    def _missing(self, wanted: Wanted) -> dict[str, list[range]]:
        return {name: lacking for name, own in wanted.items() if (lacking := without(own, self._folder.held(name)))}

    def _expect(self, wanted: Wanted) -> None:
        sizes = {name: total(lacking) for name, lacking in self._missing(wanted).items()}
        moves_on = self._hub and self._hub.is_on_another_disk(self._folder.path)
        passing = [
            size
            for name, size in sizes.items()
            if moves_on and size + total(self._folder.held(name)) == self._folder.size(name)
        ]
        needed_bytes = sum(sizes.values()) - sum(passing) + max(passing, default=0)
        free_bytes = shutil.disk_usage(self._folder.path).free
        if needed_bytes and free_bytes < needed_bytes + min(needed_bytes, _LEFT_FREE_BYTES):
            raise DiskError(
                f"{self._folder.edition.repo} needs {needed_bytes / 1e6:,.0f} MB more in {self._folder.path.parent}, "
                f"and a little to spare; {free_bytes / 1e6:,.0f} MB are free. {_MAKE_ROOM}"
            )
        self._progress.expect(sum(sizes.values()))

    def _bring(self, wanted: Wanted, kind: str) -> None:
        problems: list[DownloadError] = []
        for source in self._sources:
            if not (missing := self._missing(wanted)):
                return
            self._progress.source = source.name
            try:
                try:
                    self._in_parallel(source, self._pieces(source, missing), kind)
                except NoRangesError:
                    self._in_one_pass(source, self._missing(wanted), kind)
            except DiskError:
                raise
            except DownloadError as error:
                self._progress.pause()
                problems.append(error)
        if missing := self._missing(wanted):
            if not problems:
                raise NotFoundError(
                    f"No source has all that is needed of {', '.join(missing)}. Allow `hub` in --sources."
                )
            kind_of_error = NotFoundError if all(isinstance(p, NotFoundError) for p in problems) else TransferError
            raise kind_of_error(" ".join(dict.fromkeys(map(str, problems)))) from problems[-1]

    def _pieces(self, source: Source, missing: Wanted) -> list[tuple[str, range]]:
        pieces = []
        for name, lacking in missing.items():
            if (listed := source.look(name)) and listed.size_bytes == self._folder.size(name):
                own = within(merged(within(lacking, listed.held), _GAP_BYTES), listed.held)
                pieces += [(name, piece) for piece in cut(own, _PIECE_BYTES)]
                self._used.setdefault(name, []).extend([source] * bool(own))
        return pieces

    def _in_one_pass(self, source: Source, missing: Wanted, kind: str) -> None:
        """For a server that ignores Range. What it must send anyway is kept, unless this is the last that is wanted."""
        spans = {}
        for name, lacking in missing.items():
            rest = without([range(self._folder.size(name))], self._folder.held(name))
            is_header = lacking == [range(rest[0].start, lacking[0].stop)]
            chosen = lacking if kind == "bulk" or is_header else rest
            spans[name] = [range(chosen[0].start, chosen[-1].stop)]
        self._expect(spans)
        self._in_parallel(source, [(name, span) for name, (span,) in spans.items()], kind, skipping=True)

    def _in_parallel(
        self, source: Source, pieces: Sequence[tuple[str, range]], kind: str, skipping: bool = False
    ) -> None:
        """On threads that do not keep the program from ending."""

        def work() -> None:
            try:
                for name, span in waiting:
                    if not failures:
                        self._fetch(source, name, span, kind, skipping, lambda: bool(failures))
            except Exception as error:  # noqa: BLE001
                failures.append(error)

        waiting, failures = iter(pieces), list[Exception]()
        threads = [threading.Thread(target=work, daemon=True) for _ in pieces[:_THREADS]]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if failures:
            raise failures[0]

    def _fetch(
        self, source: Source, name: str, span: range, kind: str, skipping: bool, is_off: Callable[[], bool]
    ) -> None:
        at = span.start

        def attempt() -> None:
            nonlocal at
            stream = source.read(name, range(at, span.stop), skipping)
            while at < span.stop and not is_off():
                first, failure = next(stream), None
                with self._folder.writing(name, at, kind) as file:
                    try:
                        for data in chain([first], stream):
                            file.write(data)
                            self._progress.add(len(data))
                            self._progress.pause()
                            if is_off() or _PIECE_BYTES <= file.tell() < span.stop - at:
                                break
                    except DownloadError as error:
                        failure = error  # what has arrived is good, and is kept
                    at += file.tell()
                if failure:
                    raise failure

        patiently(attempt, source, self._progress, lambda: at)

    def _finish(self, name: str) -> bool:
        """False if it is not the file that it should be."""
        whole, sha256 = self._folder.join(name)
        expected = ""
        for source in sorted(self._sources, key=lambda source: source is not self._hub):
            with suppress(DownloadError):
                expected = expected or (listed.sha256 if (listed := source.look(name)) else "")
        if expected and sha256 != expected:
            self._folder.discard(name)
            return False
        in_cache = None
        with suppress(DownloadError, OSError):  # it serves as well from here
            # Other programs trust the cache, so it gets nothing on a peer's word alone.
            if self._hub and (listed := self._hub.look(name)) and (listed.sha256 or self._is_from_hub(name)):
                in_cache = self._hub.adopt(name, whole)
        self._folder.settle(name, in_cache)
        return True

    def _is_from_hub(self, name: str) -> bool:
        return all(source is self._hub for source in self._used.get(name, ()))

    def _bring_again(self, name: str, had_some: bool) -> None:
        """Bytes that were here before may be the bad ones. Only a source that gave nothing else is given up."""
        suspects = self._used.pop(name, [])
        senders = " and ".join(dict.fromkeys(source.name for source in suspects)) or "an earlier download"
        message = f"{name} of {self._folder.edition.repo}, from {senders}, does not match its sha256, and was deleted."
        is_in_doubt = had_some and any(source is not self._hub for source in suspects)
        if not is_in_doubt:
            self._sources = [source for source in self._sources if source is self._hub or source not in suspects]
        if self._sources:
            log.warning("%s It is fetched again.", message)
            self._expect(wanted := {name: [range(self._folder.size(name))]})
            self._bring(wanted, "bulk")
            if self._finish(name):
                return
        if not is_in_doubt:
            raise TransferError(f"{message} If that is a node, its copy is damaged: run `node rm` there.")
        self._bring_again(name, had_some=False)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Nodes on one machine share the store, and so do a node's stages."""
        lock = FileLock(self._folder.path / OWN / "lock")
        while not lock.is_locked:
            self._progress.pause()
            with suppress(Timeout):
                lock.acquire(0.5)
        try:
            yield
        finally:
            lock.release()


@contextmanager
def on_disk(place: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DiskError(f"Could not write into {place}: {error.strerror or error}. {_MAKE_ROOM}") from error

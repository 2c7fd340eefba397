"""A stage's side of a model: which of its layers this node has, with the very same weights, and getting the rest."""

import asyncio
import time
from collections.abc import Collection
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from api.errors import Failure, Kind
from download.errors import DownloadError, NotFoundError
from download.names import ModelName
from download.partial import PartialFolder, open_folder
from download.places import Copy
from download.progress import Progress
from inference.checkpoints.checkpoint import Checkpoint, fingerprint_of
from inference.checkpoints.extents import extents
from node.cluster.values import Adapter, Holding, Model
from node.models.fetcher import Fetcher, agree, names_of
from node.models.files import FILE_ERRORS, Files
from node.models.options import ModelOptions
from node.models.sharing import Sharing
from node.threads import in_background, stoppable

_FETCH_AGAIN_AFTER_S = 120
_DISK_S = 25


class Holdings:
    def __init__(
        self, options: ModelOptions, files: Files, fetcher: Fetcher, sharing: Sharing, for_peers: bool
    ) -> None:
        """Without `for_peers`, it fetches only what this node's own users have asked for."""
        self._options, self._files, self._fetcher, self._sharing = options, files, fetcher, sharing
        self._for_peers, self._asked_for, self.transfers = for_peers, set[str](), fetcher.transfers
        self._failed: dict[str, tuple[float, Failure]] = {}  # by fingerprint: until when it is not fetched, and why

    def allow(self, model: Model) -> None:
        """A user of this node has asked for it, which is also the time to try again."""
        for item in _with_adapters(model):
            self._asked_for.add(item.fingerprint)
            self._failed.pop(item.fingerprint, None)

    async def inspect(self, model: Model) -> Holding:
        try:
            return await asyncio.wait_for(in_background(lambda: self._inspect(model)), _DISK_S)
        except TimeoutError:
            return Holding(note=f"Its disk gave no answer in {_DISK_S} s. Check any network mount that holds models.")

    async def obtain(self, model: Model, layers: range, whole: bool = False) -> list[Path]:
        """The model's folder, then each adapter's. `whole` asks for whole files."""

        def find(item: Model | Adapter) -> Copy:
            return self._find_model(item, parts)[0] if isinstance(item, Model) else self._find_adapter(item)

        def find_or_fetch(item: Model | Adapter, progress: Progress) -> Path:
            try:
                if not _is_unfinished(copy := find(item), whole) or not self._may_fetch(item):
                    return copy.path
            except FILE_ERRORS:
                if not self._may_fetch(item):
                    raise
            try:
                self._fetcher.obtain(item, parts if item is model else [0], progress, whole)
                return find(item).path
            except DownloadError as error:  # the next plan will give this node only what it has
                if not progress.stop.is_set():
                    kind = Kind.NOT_FOUND if isinstance(error, NotFoundError) else Kind.UNAVAILABLE
                    self._failed[item.fingerprint] = (
                        time.monotonic() + _FETCH_AGAIN_AFTER_S,
                        Failure(kind, str(error)),
                    )
                raise Failure(Kind.PLAN_LOST, str(error)) from error

        parts = [*layers, *[len(model.digests) - 1] * (0 in layers)]
        return await stoppable(model.name, lambda progress: [find_or_fetch(i, progress) for i in _with_adapters(model)])

    def _inspect(self, model: Model) -> Holding:
        for adapter in model.adapters:
            try:
                self._find_adapter(adapter)
            except FILE_ERRORS as error:
                if not self._may_fetch(adapter):
                    return Holding(note=str(self._failure(adapter) or error))
        fetcher, failure, digests, edition = self._fetcher, self._failure(model), tuple[str, ...](), ""
        try:
            copy, held = self._find_model(model, ())
            checkpoint, may_fetch = self._files.checkpoint(copy), self._may_fetch(model)
            digests = tuple(digest * (part in held) for part, digest in enumerate(checkpoint.digests))
            note = describe_share(checkpoint, held)
            with suppress(*FILE_ERRORS):
                edition = self._sharing.edition_of(copy).id if self._sharing.serves else ""
        except FILE_ERRORS as error:  # a damaged file is for its owner to replace
            note, may_fetch = str(error), isinstance(error, NotFoundError) and self._may_fetch(model)
        return Holding(
            digests,
            from_hub=may_fetch and fetcher.uses_hub and bool(model.source),
            from_peers=may_fetch and fetcher.uses_peers,
            edition=edition,
            note=failure.message if failure else note,
            failed=bool(failure and failure.kind is Kind.UNAVAILABLE),
        )

    def _may_fetch(self, item: Model | Adapter) -> bool:
        has_source = self._fetcher.uses_peers or (self._fetcher.uses_hub and bool(item.source))
        return has_source and (self._for_peers or item.fingerprint in self._asked_for) and not self._failure(item)

    def _failure(self, item: Model | Adapter) -> Failure | None:
        until, failure = self._failed.get(item.fingerprint, (0, None))
        return failure if time.monotonic() < until else None

    def _copies(self, item: Model | Adapter) -> list[Copy]:
        return list(dict.fromkeys(copy for name in names_of(item) for copy in self._options.library.find(name)))

    def _find_model(self, model: Model, parts: Collection[int]) -> tuple[Copy, frozenset[int]]:
        """Of the copies that agree with the model and have these parts, the most complete; and its parts."""
        matches, problem = [], None
        for copy in self._copies(model):
            try:
                checkpoint, held = self._files.checkpoint(copy), self._files.held_parts(copy)
            except FILE_ERRORS as error:
                problem = problem or error
                continue
            same = fingerprint_of(checkpoint.spec, model.digests) == model.fingerprint and agree(
                checkpoint.digests, model.digests
            )
            if same and held.issuperset(parts):
                matches.append((copy, held))
            else:
                what = (
                    describe_share(checkpoint, held)
                    if same
                    else "It has other weights. Copy the same files to each node."
                )
                problem = problem or NotFoundError(f"{copy.path}: {what}")
        if not matches:
            raise problem or NotFoundError(self._options.library.describe_miss(ModelName.parse(model.name)))
        return max(matches, key=lambda match: len(match[1]))

    def _find_adapter(self, adapter: Adapter) -> Copy:
        given = [copy for origin in self._options.loras.values() for copy in self._options.library.find(origin)]
        for copy in [*self._copies(adapter), *given]:
            with suppress(*FILE_ERRORS):
                if self._files.lora(copy).fingerprint == adapter.fingerprint:
                    return copy
        raise NotFoundError(f"The adapter {adapter.name} is not there. Copy it, and name it there with --lora.")


def describe_layers(checkpoint: Checkpoint, held: Collection[int]) -> str:
    runs = (list(run) for has, run in groupby(range(checkpoint.spec.layers), held.__contains__) if has)
    return ", ".join(f"{run[0]}-{run[-1]}" for run in runs) or "none"


def describe_share(checkpoint: Checkpoint, held: Collection[int]) -> str:
    """Empty for a whole model."""
    if not (lacking := [part for part in range(len(checkpoint.parts)) if part not in held]):
        return ""
    files = [*checkpoint.missing_files, *(f"a part of {file}" for file in extents(checkpoint, lacking))]
    return f"It has the files for layers {describe_layers(checkpoint, held)}, and lacks {', '.join(files)}."


def _with_adapters(model: Model) -> list[Model | Adapter]:
    return [model, *model.adapters]


def _is_unfinished(copy: Copy, whole: bool) -> bool:
    """A node may have been killed between a file's last byte and its sha256."""
    if not isinstance(folder := open_folder(copy.path), PartialFolder):
        return False
    return any(map(folder.held, folder.in_pieces())) if whole else bool(folder.unjoined())

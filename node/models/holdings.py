"""A stage's side of a model: which of its layers this node has, with the very same weights, and getting the rest."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from api.errors import Failure, Kind
from download.errors import DownloadError, NotFoundError
from download.names import ModelName
from download.places import Copy
from inference.checkpoints.checkpoint import Checkpoint, fingerprint_of
from node.cluster.values import Adapter, Holding, Model
from node.models.files import FILE_ERRORS, Files
from node.models.options import ModelOptions
from node.threads import in_background

_FETCH_AGAIN_AFTER_S = 120
_DISK_S = 25


class Holdings:
    def __init__(self, options: ModelOptions, files: Files, fetch_for_peers: bool) -> None:
        self._options, self._files = options, files
        self._may_fetch = fetch_for_peers and not options.offline
        self._failed_fetches: dict[str, tuple[float, str]] = {}  # by source: until when, and why

    async def inspect(self, model: Model) -> Holding:
        try:
            return await asyncio.wait_for(in_background(lambda: self._inspect(model)), _DISK_S)
        except TimeoutError:
            return Holding(note=f"Its disk gave no answer in {_DISK_S} s. Check any network mount that holds models.")

    async def obtain(self, model: Model, layers: range) -> list[Path]:
        """The model's folder, then each adapter's."""

        def find(item: Model | Adapter) -> Copy:
            return self._find_model(item, layers)[0] if isinstance(item, Model) else self._find_adapter(item)

        def find_or_fetch(item: Model | Adapter) -> Path:
            try:
                return find(item).path
            except FILE_ERRORS:
                if not self._can_fetch(item):
                    raise
            try:
                self._files.download(ModelName.parse(item.source), to_answer=False)
                return find(item).path
            except DownloadError as error:  # the next plan will leave this node out
                self._failed_fetches[item.source] = (time.monotonic() + _FETCH_AGAIN_AFTER_S, str(error))
                raise Failure(Kind.PLAN_LOST, str(error)) from error

        return await in_background(lambda: [find_or_fetch(model), *map(find_or_fetch, model.adapters)])

    def _inspect(self, model: Model) -> Holding:
        for adapter in model.adapters:
            try:
                self._find_adapter(adapter)
            except FILE_ERRORS as error:
                if not self._can_fetch(adapter):
                    return Holding(note=self._why(adapter, error))
        try:
            _, checkpoint = self._find_model(model, range(0))
        except FILE_ERRORS as error:  # a damaged file is for its owner to replace
            return Holding((), isinstance(error, NotFoundError) and self._can_fetch(model), self._why(model, error))
        return Holding(checkpoint.digests, self._can_fetch(model), describe_share(checkpoint))

    def _can_fetch(self, item: Model | Adapter) -> bool:
        failed_until, _ = self._failed_fetches.get(item.source, (0, ""))
        return self._may_fetch and bool(item.source) and time.monotonic() >= failed_until

    def _why(self, item: Model | Adapter, error: Exception) -> str:
        return self._failed_fetches.get(item.source, (0, str(error)))[1]

    def _copies(self, item: Model | Adapter) -> list[Copy]:
        names = [item.name, item.source.partition("@")[0]] if item.source else [item.name]
        wanted = (
            replace(ModelName.parse(name), variant=None) for name in names
        )  # the weights decide, not a file's name
        return [copy for name in wanted for copy in self._options.library.find(name)]

    def _find_model(self, model: Model, layers: range) -> tuple[Copy, Checkpoint]:
        """Of the copies that agree with the model and have these layers, the most complete."""
        parts = [*layers, -1] if 0 in layers else layers
        matches, problem = [], None
        for copy in self._copies(model):
            try:
                checkpoint = self._files.checkpoint(copy)
            except FILE_ERRORS as error:
                problem = problem or error
                continue
            same = fingerprint_of(checkpoint.spec, model.digests) == model.fingerprint and all(
                own == theirs for own, theirs in zip(checkpoint.digests, model.digests, strict=False) if own and theirs
            )
            if same and all(checkpoint.digests[part] for part in parts):
                matches.append((copy, checkpoint))
            else:
                what = describe_share(checkpoint) if same else "It has other weights. Copy the same files to each node."
                problem = problem or NotFoundError(f"{copy.path}: {what}")
        if not matches:
            raise problem or NotFoundError(self._options.library.describe_miss(ModelName.parse(model.name)))
        return min(matches, key=lambda match: match[1].digests.count(""))

    def _find_adapter(self, adapter: Adapter) -> Copy:
        given = [copy for origin in self._options.loras.values() for copy in self._options.library.find(origin)]
        for copy in [*self._copies(adapter), *given]:
            with suppress(*FILE_ERRORS):
                if self._files.lora(copy).fingerprint == adapter.fingerprint:
                    return copy
        raise NotFoundError(f"The adapter {adapter.name} is not there. Copy it, and name it there with --lora.")


def describe_share(checkpoint: Checkpoint) -> str:
    """Empty for a whole model."""
    if all(checkpoint.digests):
        return ""
    runs = (list(run) for held, run in groupby(enumerate(checkpoint.digests[:-1]), lambda part: bool(part[1])) if held)
    layers = ", ".join(f"{run[0][0]}-{run[-1][0]}" for run in runs) or "none"
    return f"It has the files for layers {layers}, and lacks {', '.join(checkpoint.missing_files)}."

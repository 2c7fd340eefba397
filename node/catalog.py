"""The models that this node has or may fetch. The network is used only for a file that is not on disk."""

import asyncio
import logging
import threading
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from api.errors import Failure, Kind
from download.errors import DownloadError, NotFoundError
from download.folder import Folder
from download.library import Library
from download.names import ModelName
from inference.checkpoints.checkpoint import Checkpoint
from inference.checkpoints.reader import read_checkpoint, read_spec
from inference.errors import ModelError
from inference.text.opening import open_tokenizer
from inference.text.tokenizer import Tokenizer
from node.cluster.decision import Demand
from node.cluster.values import Holding, Model
from node.demand import demand_for, tagged_precision
from node.threads import in_background

log = logging.getLogger("hearth")

_FETCH_AGAIN_AFTER_S = 120


@dataclass(frozen=True)
class OpenModel:
    demand: Demand
    tokenizer: Tokenizer
    vocabulary: int


class Catalog:
    def __init__(self, library: Library, offline: bool, fetch_for_peers: bool) -> None:
        self._library, self._offline, self._fetch_for_peers = library, offline, fetch_for_peers
        self._failed_fetches: dict[str, tuple[float, str]] = {}  # by fingerprint: until when, and why
        self._reading = threading.Lock()
        self._downloading: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)  # by repo

    async def open(self, name: ModelName) -> OpenModel:
        """For a gateway."""
        tagged_precision(name)  # a wrong tag is refused before any download
        return await in_background(lambda: self._open(name, may_fetch=True))

    async def on_disk(self) -> list[Demand]:
        """Every model here that is whole and can run."""

        def look() -> list[Demand]:
            found = {}
            for name in self._library.names():
                if folder := self._library.find(name):
                    with suppress(DownloadError, ModelError):
                        checkpoint = _checkpoint(folder.path, folder.stamp())
                        found[name] = demand_for(name, checkpoint, self._library.commit(folder))
            return list(found.values())

        return await asyncio.to_thread(look)

    async def can_chat(self, name: ModelName) -> bool:
        try:
            return (await asyncio.to_thread(self._open, name, may_fetch=False)).tokenizer.template_origin is not None
        except (DownloadError, ModelError):
            return False

    async def inspect(self, model: Model) -> Holding:
        try:
            await asyncio.to_thread(self._holding, model)
        except (DownloadError, ModelError) as error:
            if not isinstance(error, NotFoundError) or not self._may_fetch(model):
                return Holding(held=False, obstacle=str(error))
            until, problem = self._failed_fetches.get(model.fingerprint, (0, ""))
            return Holding(held=False, obstacle=problem if time.monotonic() < until else "")
        return Holding(held=True)

    async def obtain(self, model: Model) -> Folder:
        """For a stage: the folder that holds exactly this model."""

        def find_or_fetch() -> Folder:
            try:
                return self._holding(model)
            except NotFoundError:
                if not self._may_fetch(model):
                    raise
            self._download(replace(ModelName.parse(model.name), revision=model.commit))
            return self._holding(model)

        try:
            return await in_background(find_or_fetch)
        except DownloadError as error:  # the next plan will leave this node out
            self._failed_fetches[model.fingerprint] = (time.monotonic() + _FETCH_AGAIN_AFTER_S, str(error))
            raise Failure(Kind.PLAN_LOST, str(error)) from error

    def _may_fetch(self, model: Model) -> bool:
        named_here = ModelName.parse(model.name).repo in self._library.named
        return bool(model.commit) and self._fetch_for_peers and not self._offline and not named_here

    def _holding(self, model: Model) -> Folder:
        name = ModelName.parse(model.name)
        pinned = ModelName.parse(f"{name.repo}@{model.commit}") if model.commit else name
        folder = self._library.find(pinned) or self._library.find(name)
        if folder is None:
            raise self._not_here(name)
        if _checkpoint(folder.path, folder.stamp()).fingerprint != model.fingerprint:
            raise NotFoundError(
                f"Its {name.repo}, in {folder.path}, has other weights. Copy the same files to each node."
            )
        return folder

    def _open(self, name: ModelName, may_fetch: bool) -> OpenModel:
        may_fetch = may_fetch and not self._offline and "/" in name.repo
        folder = self._library.find(name)
        try:
            if folder is None:
                raise self._not_here(name)
            return self._read(name, folder)
        except NotFoundError:
            if not may_fetch:
                raise
        commit = self._library.commit(folder) if folder else None  # a partial download goes on at its own commit
        return self._read(name, self._download(replace(name, revision=commit or name.revision)))

    def _read(self, name: ModelName, folder: Folder) -> OpenModel:
        with self._reading:  # requests that arrive together share one reading
            stamp = folder.stamp()
            checkpoint, tokenizer = _checkpoint(folder.path, stamp), _tokenizer(folder.path, stamp)
        return OpenModel(
            demand_for(name, checkpoint, self._library.commit(folder)), tokenizer, checkpoint.spec.vocabulary
        )

    def _download(self, name: ModelName) -> Folder:
        from download.hub import HubFolder  # slow to import, and an offline node never needs it

        with self._downloading[name.repo]:
            folder = HubFolder(name, self._library.cache)
            read_spec(folder)
            log.info("Downloading %s into %s", name.repo, self._library.cache)
            # Reading is fetching. The weights come last, so a folder that has them has everything.
            open_tokenizer(folder, name=name.repo)
            read_checkpoint(folder)
        return Folder(folder.path)

    def _not_here(self, name: ModelName) -> NotFoundError:
        if "/" not in name.repo:
            remedy = "Use a full Hub id (org/name), or serve a folder of that name with `node start --model FOLDER`."
        elif self._offline:
            remedy = "The node is offline: copy the model there, or start it once without --offline."
        else:
            remedy = f"Download it there with `hf download {name.repo}`."
        return NotFoundError(f"{replace(name, tag=None)} is not in {self._library.places()}. {remedy}")


# The stamp is part of the key, so that a changed file is read again.
@lru_cache(maxsize=64)
def _checkpoint(path: Path, stamp: object) -> Checkpoint:
    return read_checkpoint(Folder(path))


@lru_cache(maxsize=4)
def _tokenizer(path: Path, stamp: object) -> Tokenizer:
    return open_tokenizer(Folder(path), name=path.name)

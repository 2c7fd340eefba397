"""Reading a copy of a model once, and downloading one. All of it blocks, and is called in threads."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from download.errors import DownloadError
from download.folder import Folder
from download.ggufs import parts_of
from download.names import ModelName
from download.places import Copy
from inference.adapters.lora import Lora, is_adapter, read_lora
from inference.checkpoints.checkpoint import Checkpoint
from inference.checkpoints.encoder import MODULES, not_an_encoder, read_encoder
from inference.checkpoints.reader import read_checkpoint, read_spec
from inference.errors import EncoderError, ModelError
from inference.spec import EncoderSpec
from inference.text.declared import find_template
from inference.text.opening import has_tokenizer, open_tokenizer
from inference.text.tokenizer import Tokenizer
from node.models.options import ModelOptions

log = logging.getLogger("hearth")

T = TypeVar("T")
FILE_ERRORS = (DownloadError, ModelError)


def _remembered(read: Callable[..., T], count: int) -> Callable[..., T]:
    """Until a file of the folder changes. Requests that arrive together share one reading."""
    locks: defaultdict[Path, threading.Lock] = defaultdict(threading.Lock)

    @lru_cache(count)
    def stamped(path: Path, stamp: object, **options: Any) -> T | ModelError:
        try:
            return read(Folder(path), **options)
        except ModelError as error:
            if not Folder(path).gguf:
                raise
            return type(error)(*error.args)  # a header takes up to a second, and every listing asks

    def recall(path: Path, **options: Any) -> T:
        with locks[path]:
            found = stamped(path, Folder(path).stamp(), **options)
        if isinstance(found, ModelError):
            raise type(found)(*found.args)
        return found

    return recall


@contextmanager
def _unless_encoder(folder: Folder, name: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        if folder.has(MODULES):
            raise EncoderError(f"{name} makes embeddings, and cannot answer. Use it on /v1/embeddings.") from error
        raise


class Files:
    def __init__(self, options: ModelOptions) -> None:
        self._options = options
        self._checkpoint, self._lora = _remembered(read_checkpoint, 64), _remembered(read_lora, 64)
        self.check_fits = lru_cache(64)(Lora.check_fits)  # it may read two whole embeddings
        self._encoder = _remembered(read_encoder, 16)
        self._tokenizer = _remembered(open_tokenizer, 4)
        self._downloading: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)  # by repo

    def checkpoint(self, copy: Copy, whole: bool = False) -> Checkpoint:
        with _unless_encoder(Folder(copy.path), copy.repo):
            return self._checkpoint(copy.path, allow_missing_shards=not whole)

    def encoder(self, copy: Copy) -> EncoderSpec:
        return self._encoder(copy.path)

    def lora(self, copy: Copy) -> Lora:
        return self._lora(copy.path)

    def tokenizer(self, copy: Copy) -> Tokenizer:
        return self._tokenizer(copy.path, **self._tokenizer_options(copy))

    def adapted_tokenizer(self, adapter: Copy, base: Copy) -> Tokenizer:
        """An adapter often brings the template that it was trained with, with or without a tokenizer."""
        folder, options = Folder(adapter.path), self._tokenizer_options(base)
        if not (found := find_template(folder)):
            return self.tokenizer(base)
        if has_tokenizer(folder):
            return self.tokenizer(adapter)
        return self._tokenizer(base.path, **options, adapters_template=(f"the adapter's {found[0]}", found[1]))

    def download(self, name: ModelName, to_answer: bool) -> Copy:
        """Reading is fetching, so a model is refused for its config or its tokenizer before its weights arrive."""
        with self._from_hub(name) as (folder, copy):
            if not (adapter := is_adapter(folder)):
                with _unless_encoder(folder, name.repo):
                    read_spec(folder)
            log.info("Downloading %s into %s", name.repo, self._options.library.caches[0])
            options = self._tokenizer_options(copy)
            options["trust_code"] &= to_answer  # a stage fetches the tokenizer, but only a gateway runs a model's code
            try:
                if not adapter or (find_template(folder) and has_tokenizer(folder)):
                    open_tokenizer(folder, **options)
            except ModelError:
                if to_answer:
                    raise
            (read_lora if adapter else read_checkpoint)(folder)
        return copy

    def download_encoder(self, name: ModelName) -> Copy:
        with self._from_hub(name) as (folder, copy):
            if not folder.has(MODULES):
                raise not_an_encoder(name.repo)
            log.info("Downloading %s into %s", name.repo, self._options.library.caches[0])
            read_encoder(folder)
        return copy

    @contextmanager
    def _from_hub(self, name: ModelName) -> Iterator[tuple[Folder, Copy]]:
        from download.hub import HubFolder  # slow to import, and an offline node never needs it

        with self._downloading[name.repo]:
            folder = HubFolder(name, self._options.library.caches[0])
            variant = parts_of(folder.gguf)[1] if folder.gguf else ""
            yield folder, Copy(name.repo, folder.path / (folder.gguf or ""), folder.commit, variant=variant)

    def _tokenizer_options(self, copy: Copy) -> dict[str, Any]:
        """Trust goes with the folder that the owner's word leads to, not with the name in a request."""
        options = self._options
        trusted = any(copy.path == own.path for name in options.trusted for own in options.library.find(name))
        return {"name": copy.repo, "template": options.template, "trust_code": trusted, "offline": options.offline}

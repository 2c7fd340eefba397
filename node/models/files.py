"""Reading a copy of a model once. All of it blocks, and is called in threads."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from download.errors import DownloadError, MissingFileError
from download.folder import Folder
from download.partial import PartialFolder, open_folder
from download.places import Copy
from inference.adapters.lora import Lora, read_lora
from inference.checkpoints.checkpoint import Checkpoint
from inference.checkpoints.encoder import MODULES, read_encoder
from inference.checkpoints.extents import held_parts
from inference.checkpoints.reader import read_checkpoint
from inference.errors import EncoderError, ModelError
from inference.spec import EncoderSpec
from inference.text.declared import find_template
from inference.text.opening import has_tokenizer, open_tokenizer
from inference.text.own_code import find_own_class
from inference.text.tokenizer import Tokenizer
from node.models.options import ModelOptions

T = TypeVar("T")
FILE_ERRORS = (DownloadError, ModelError)


def _remembered(read: Callable[..., T], count: int) -> Callable[..., T]:
    """Until a file of the folder changes. Requests that arrive together share one reading."""
    locks: defaultdict[Path, threading.Lock] = defaultdict(threading.Lock)

    @lru_cache(count)
    def stamped(path: Path, stamp: object, **options: Any) -> T | ModelError:
        try:
            return read(open_folder(path), **options)
        except ModelError as error:
            if not Folder(path).gguf:
                raise
            return type(error)(*error.args)  # a header takes up to a second, and every listing asks

    def recall(path: Path, **options: Any) -> T:
        with locks[path]:
            found = stamped(path, open_folder(path).stamp(), **options)
        if isinstance(found, ModelError):
            raise type(found)(*found.args)
        return found

    return recall


@contextmanager
def unless_encoder(folder: Folder, name: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        if folder.has(MODULES):
            raise EncoderError(f"{name} makes embeddings, and cannot answer. Use it on /v1/embeddings.") from error
        raise


class Files:
    def __init__(self, options: ModelOptions) -> None:
        self._options = options
        self._checkpoint, self._lora = _remembered(_read_with_digests, 64), _remembered(_whole(read_lora), 64)
        self.check_fits = lru_cache(64)(Lora.check_fits)  # it may read two whole embeddings
        self._encoder = _remembered(_whole(read_encoder), 16)
        self._tokenizer = _remembered(_open_tokenizer, 4)

    def checkpoint(self, copy: Copy, whole: bool = False) -> Checkpoint:
        with unless_encoder(open_folder(copy.path), copy.repo):
            return self._checkpoint(copy.path, allow_missing_shards=not whole)

    def encoder(self, copy: Copy) -> EncoderSpec:
        return self._encoder(copy.path)

    def lora(self, copy: Copy) -> Lora:
        return self._lora(copy.path)

    def tokenizer(self, copy: Copy) -> Tokenizer:
        return self._tokenizer(copy.path, **self.tokenizer_options(copy))

    def adapted_tokenizer(self, adapter: Copy, base: Copy) -> Tokenizer:
        """An adapter often brings the template that it was trained with, with or without a tokenizer."""
        folder, options = open_folder(adapter.path), self.tokenizer_options(base)
        if not (found := find_template(folder)):
            return self.tokenizer(base)
        if has_tokenizer(folder):
            return self.tokenizer(adapter)
        return self._tokenizer(base.path, **options, adapters_template=(f"the adapter's {found[0]}", found[1]))

    def held_parts(self, copy: Copy) -> frozenset[int]:
        return held_parts(self.checkpoint(copy), open_folder(copy.path))

    def trusts(self, copy: Copy) -> bool:
        """Trust goes with the folder that the owner's word leads to, not with the name in a request."""
        options = self._options
        owns = (own for name in options.trusted for own in options.library.find(name))
        is_stored = copy.commit and copy.path.is_relative_to(options.store)  # with its small files in the cache
        return any(
            copy.path == own.path or (is_stored and (own.repo, own.commit) == (copy.repo, copy.commit)) for own in owns
        )

    def tokenizer_options(self, copy: Copy) -> dict[str, Any]:
        options, trusted = self._options, self.trusts(copy)
        return {"name": copy.repo, "template": options.template, "trust_code": trusted, "offline": options.offline}


def runs_code_at_a_peers_word(folder: Folder) -> bool:
    """No code comes from a peer, and neither may the settings that choose it or the files that it reads."""
    return isinstance(folder, PartialFolder) and bool(folder.from_peers() and find_own_class(folder))


def _open_tokenizer(folder: Folder, **options: Any) -> Tokenizer:
    if options["trust_code"] and runs_code_at_a_peers_word(folder):
        raise MissingFileError(f"The tokenizer of {options['name']} is code, which is never taken from a peer.")
    return open_tokenizer(folder, **options)


def _whole(read: Callable[[Folder], T]) -> Callable[[Folder], T]:
    """For what is not run in parts."""

    def checked(folder: Folder) -> T:
        found = read(folder)
        if isinstance(folder, PartialFolder) and (lacking := folder.in_pieces()):
            raise MissingFileError(f"Only a part of {', '.join(lacking)} of {folder.edition.repo} has been fetched.")
        return found

    return checked


def _read_with_digests(folder: Folder, allow_missing_shards: bool) -> Checkpoint:
    """A download may have been cut off between its headers and its samples."""
    checkpoint = read_checkpoint(folder, allow_missing_shards)
    _ = checkpoint.digests
    return checkpoint

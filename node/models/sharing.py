"""This node's models, as it offers them to its peers. It blocks, and is called in threads."""

import hashlib
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from download.editions import Edition, is_weights, may_pass
from download.errors import DownloadError, NotFoundError
from download.folder import Folder
from download.ggufs import splits_of
from download.library import Library
from download.names import ModelName
from download.partial import PartialFolder, open_folder
from download.places import Copy
from download.sources import Listed, Offer
from inference.adapters.lora import is_adapter
from inference.errors import EncoderError
from inference.text.opening import has_tokenizer
from node.models.files import FILE_ERRORS, Files

MOST_READ_BYTES = 2**21  # more would hold up other traffic on a slow link
_EDITED_BYTES = 2**21
_NAMELESS = "model.gguf"  # for a file whose own name will not do, such as Ollama's


@dataclass(frozen=True)
class _Served:
    folder: Folder
    file: str
    version: str
    size_bytes: int


class Sharing:
    def __init__(self, library: Library, files: Files, serves: bool) -> None:
        self._library, self._files, self.serves = library, files, serves
        self._listed: dict[tuple[str, str], _Served] = {}  # by edition and name

    def offers(self, names: Sequence[str]) -> list[Offer]:
        """Best first. Only what has been offered can be read."""
        offers: dict[str, Offer] = {}
        for copy in dict.fromkeys(
            c for name in names if self.serves for c in self._library.find(ModelName.parse(name))
        ):
            with suppress(*FILE_ERRORS):
                offer, served = self._offer(copy)
                if (edition := offer.edition.id) not in offers or len(offer.parts) > len(offers[edition].parts):
                    offers[edition] = offer
                    self._listed |= {(edition, name): one for name, one in served.items()}
        return list(offers.values())

    def read(self, edition: str, name: str, offset: int, length: int) -> bytes:
        if not (served := self._listed.get((edition, name))) or length > MOST_READ_BYTES:
            raise NotFoundError("That file was not offered.")
        if served.folder.version(served.file) != served.version or offset + length > served.size_bytes:
            raise NotFoundError(f"{name} is not as it was offered.")
        return served.folder.read_bytes(served.file, offset, length)

    def edition_of(self, copy: Copy) -> Edition:
        if isinstance(folder := open_folder(copy.path), PartialFolder):
            return folder.edition
        if edition := hub_edition(copy):
            return edition
        names = _names_in(folder)
        weights = sorted((name, folder.size(file)) for name, file in names.items() if is_weights(name))
        settings = sorted((name, _mark(folder, name)) for name in names if not is_weights(name))
        content = hashlib.sha256(repr((weights, settings, self._contents(copy)[0])).encode()).hexdigest()
        return Edition(copy.repo, content=content, gguf=next(iter(names)) if folder.gguf else "", variant=copy.variant)

    def _offer(self, copy: Copy) -> tuple[Offer, dict[str, _Served]]:
        folder, (digests, parts, complete) = open_folder(copy.path), self._contents(copy)
        names = _names_in(folder)
        files = {
            name: Listed(folder.size(file), folder.held(file), _sha256(folder, file)) for name, file in names.items()
        }
        served = {
            name: _Served(folder, file, folder.version(file), files[name].size_bytes) for name, file in names.items()
        }
        return Offer(self.edition_of(copy), files, digests, parts, complete), served

    def _contents(self, copy: Copy) -> tuple[tuple[str, ...], frozenset[int], bool]:
        """As in an `Offer`. An adapter or an encoder is one part."""
        if is_adapter(folder := open_folder(copy.path)):
            return (self._files.lora(copy).fingerprint,), frozenset([0]), True
        try:
            digests = self._files.checkpoint(copy).digests
        except EncoderError:
            stamp = repr((self._files.encoder(copy), sorted(folder.stamp())))
            return (hashlib.sha256(stamp.encode()).hexdigest(),), frozenset([0]), True
        return digests, self._files.held_parts(copy), all(digests) and has_tokenizer(folder)


def hub_edition(copy: Copy) -> Edition | None:
    """Of a snapshot in a Hugging Face cache."""
    parts = copy.path.parts
    if not re.fullmatch(r"[0-9a-f]{40}", copy.commit) or copy.commit not in parts:
        return None
    below = parts[len(parts) - parts[::-1].index(copy.commit) :]
    return Edition(copy.repo, copy.commit, gguf=str(PurePosixPath(*below)) if below else "", variant=copy.variant)


def _names_in(folder: Folder) -> dict[str, str]:
    """The files that may pass, by the names that they pass under."""
    if folder.gguf:
        return {name: name for name in splits_of(folder.gguf)} if is_weights(folder.gguf) else {_NAMELESS: folder.gguf}
    return {name: name for name in _readable(folder)}


def _readable(folder: Folder) -> Iterator[str]:
    below = (file.relative_to(folder.path).as_posix() for file in folder.path.glob("[0-9a]*/*"))
    for name in (*folder.names(), *below):
        if may_pass(name) and not name.casefold().endswith(".gguf"):
            with suppress(DownloadError):  # an LFS pointer or a dead link
                folder.size(name)
                yield name


def _mark(folder: Folder, file: str) -> int:
    """Changes when a config or a template is edited. A vocabulary is too large to read each time."""
    size_bytes = folder.size(file)
    return zlib.crc32(folder.read(file, 0, size_bytes)) if size_bytes < _EDITED_BYTES else size_bytes


def _sha256(folder: Folder, file: str) -> str:
    """The Hugging Face cache and Ollama name a file's content after it."""
    with suppress(DownloadError, OSError):
        path = folder.path / file
        blob = path.parent / path.readlink() if path.is_symlink() else path  # one step: the next may have another hash
        if blob.parent.name == "blobs" and (found := re.fullmatch(r"(?:sha256-)?([0-9a-f]{64})", blob.name)):
            return found[1]
    return ""

"""The store of models of which only some bytes are here. Each edition has a folder:

    .hearth/edition.json            what it is, and the format's version
    .hearth/pieces/NAME.SIZE/N      bytes of the file NAME from offset N on. A piece may overlap others
    NAME                            a file that is whole: a link into the Hugging Face cache, or the file itself

Pieces are files, not holes in one: the listing is then the index, a rename commits, and every file system will do.
"""

import errno
import hashlib
import json
import os
import secrets
import shutil
import sys
import time
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO
from urllib.parse import quote, unquote

from download.editions import Edition, is_weights
from download.errors import DamagedFileError, DownloadError, MissingFileError
from download.folder import Folder
from download.places import Copy
from download.ranges import merged, total

VERSION = 1
OWN = ".hearth"
_MANIFEST = f"{OWN}/edition.json"
_NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)  # as on exFAT
_ABANDONED_S = 3600
_JOINED_BYTES = 64 * 2**20  # the most that is on disk twice while pieces become a file


class PartialFolder(Folder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._pieces_root = self.path / OWN / "pieces"
        self._indexes: dict[str, tuple[Path, list[range]]] = {}  # as last seen; other processes add and join pieces
        record = _read_manifest(self.path)
        self.edition, self._token = Edition(**record["edition"]), str(record["token"])
        self.copy = Copy(self.edition.repo, path, self.edition.commit, frozenset(record["refs"]), self.edition.variant)

    def is_whole(self, name: str) -> bool:
        """A link whose file has been deleted from the cache is simply absent."""
        return self._file(name).is_file()

    def has(self, name: str) -> bool:
        return self.is_whole(name) or name in self.in_pieces()

    def names(self) -> list[str]:
        return sorted(
            {*filter(self.is_whole, super().names()), *(name for name in self.in_pieces() if "/" not in name)}
        )

    def in_pieces(self) -> dict[str, int]:
        """The files that are not whole, with their sizes."""
        entries = (entry.name.rpartition(".") for entry in _entries(self._pieces_root))
        sizes = {unquote(name): int(size) for name, _, size in entries if size.isdecimal()}
        return {name: size for name, size in sizes.items() if not self.is_whole(name)}

    def unjoined(self) -> list[str]:
        """Those whose every byte has arrived."""
        return [name for name, size in self.in_pieces().items() if total(self.held(name)) == size]

    def size(self, name: str) -> int:
        return self.in_pieces().get(name) or super().size(name)

    def version(self, name: str) -> str:
        return f"{self._token} {name} {self.size(name)}" if is_weights(name) else super().version(name)

    def held(self, name: str) -> list[range]:
        return merged(self._index(name)[1]) or (super().held(name) if self.is_whole(name) else [])

    def read(self, name: str, offset: int, length: int) -> bytearray:
        for is_fresh in (False, True, True):
            if self.is_whole(name):
                return super().read(name, offset, length)
            with suppress(FileNotFoundError, LookupError):
                return self._read_pieces(*(self._index(name) if is_fresh else self._indexes[name]), offset, length)
        if offset + length > self.size(name):
            raise DamagedFileError(f"{self._file(name)} is cut short at its source. Choose another copy.")
        raise MissingFileError(f"Only a part of {self._file(name)} has been fetched.")

    def read_bytes(self, name: str, offset: int, length: int) -> bytes:
        return (
            super().read_bytes(name, offset, length) if self.is_whole(name) else bytes(self.read(name, offset, length))
        )

    def stamp(self) -> frozenset[tuple[str, int, int]]:
        made_ns = (self.path / _MANIFEST).stat().st_mtime_ns if (self.path / _MANIFEST).exists() else 0
        return super().stamp() | {(name, size, made_ns) for name, size in self.in_pieces().items()}

    def stored_bytes(self) -> int:
        return sum(size for _, size, _ in super().stamp()) + sum(total(self.held(name)) for name in self.in_pieces())

    def own_bytes(self) -> int:
        """Without what is only linked to."""
        return sum(file.stat().st_size for file in self._own_files())

    def from_peers(self) -> list[str]:
        """The small files that did not come from the Hub or from this machine."""
        names = (file.relative_to(self.path).as_posix() for file in self._own_files())
        return [name for name in names if not name.startswith(OWN) and not is_weights(name)]

    def begin(self, name: str, size: int) -> None:
        (self._pieces_root / f"{quote(name, safe='')}.{size}").mkdir(parents=True, exist_ok=True)

    def link(self, name: str, target: Path, twin: Path | None = None) -> None:
        """On a disk that has no links, it takes `twin` or a copy."""
        with self._aside(self._file(name), "small") as temporary:
            try:
                temporary.symlink_to(target)
            except OSError as error:
                if error.errno not in _NO_LINKS:
                    raise
                if twin:
                    twin.replace(temporary)
                else:
                    shutil.copyfile(target, temporary)

    @contextmanager
    def writing(self, name: str, offset: int | None, kind: str = "small") -> Iterator[BinaryIO]:
        """A piece, or with no offset the whole file. It appears once it is safely on disk."""
        target = self._file(name) if offset is None else self._folder_of(name) / str(offset)
        with self._aside(target, kind) as temporary, temporary.open("wb") as file:
            yield file
            _commit(file)

    def sweep(self) -> None:
        """What a killed process was writing. The caller holds the lock, which small writes do not take."""
        for file in (self.path / OWN).glob("*-*"):
            with suppress(FileNotFoundError):
                if file.name.startswith("bulk-") or time.time() - file.lstat().st_mtime > _ABANDONED_S:
                    file.unlink()

    def join(self, name: str) -> tuple[Path, str]:
        """Make one piece of them all; and its sha256. The first grows as the others go, so a kill loses nothing."""
        folder, pieces = self._index(name)
        with (folder / "0").open("r+b") as whole:
            digest, used, synced = hashlib.file_digest(whole, "sha256"), list[Path](), 0
            for piece in pieces[1:]:
                with (file := folder / str(piece.start)).open("rb") as part:
                    part.seek(whole.tell() - piece.start)
                    while data := part.read(2**20):
                        whole.write(data)
                        digest.update(data)
                used.append(file)
                if whole.tell() - synced > _JOINED_BYTES or piece is pieces[-1]:
                    _commit(whole)
                    while used:
                        used.pop().unlink()
                    synced = whole.tell()
        return folder / "0", digest.hexdigest()

    def settle(self, name: str, in_cache: Path | None) -> None:
        """After `join`: the file takes its own name, here or as a link to where it has gone."""
        folder = self._folder_of(name)
        if in_cache:
            self.link(name, in_cache, twin=folder / "0")
        else:
            self._file(name).parent.mkdir(exist_ok=True)
            (folder / "0").replace(self._file(name))
        shutil.rmtree(folder, ignore_errors=True)

    def discard(self, name: str) -> None:
        for entry in _entries(self._folder_of(name)):
            Path(entry).unlink(missing_ok=True)

    def _folder_of(self, name: str) -> Path:
        if not (size := self.in_pieces().get(name)):
            raise MissingFileError(f"{self._file(name)} was removed meanwhile. Ask for the model again.")
        return self._pieces_root / f"{quote(name, safe='')}.{size}"

    def _index(self, name: str) -> tuple[Path, list[range]]:
        folder, pieces = self._pieces_root, []
        with suppress(MissingFileError):
            for entry in _entries(folder := self._folder_of(name)):
                with suppress(FileNotFoundError, ValueError):
                    pieces.append(range(int(entry.name), int(entry.name) + entry.stat().st_size))
        self._indexes[name] = index = folder, sorted(pieces, key=lambda piece: piece.start)
        return index

    def _read_pieces(self, folder: Path, pieces: list[range], offset: int, length: int) -> bytearray:
        data, at, end = bytearray(length), offset, offset + length
        while at < end:
            before = (pieces[i] for i in reversed(range(bisect_right(pieces, at, key=lambda piece: piece.start))))
            if not (piece := next((piece for piece in before if at in piece), None)):
                raise LookupError(at)
            with (folder / str(piece.start)).open("rb") as file:
                file.seek(at - piece.start)
                if not (count := file.readinto(memoryview(data)[at - offset : min(end, piece.stop) - offset])):
                    raise LookupError(at)
            at += count
        return data

    def _own_files(self) -> list[Path]:
        files = (Path(folder, name) for folder, _, names in os.walk(self.path) for name in names)
        return [file for file in files if not file.is_symlink() and file.parent != self.path / OWN and file.is_file()]

    def _file(self, name: str) -> Path:
        if PurePosixPath(name).parts[:1] == (OWN,):
            raise DamagedFileError(f"The model in {self.path} names a file {name!r}. Do not use it.")
        return super()._file(name)

    @contextmanager
    def _aside(self, target: Path, kind: str) -> Iterator[Path]:
        temporary = self.path / OWN / f"{kind}-{secrets.token_hex(8)}"
        try:
            yield temporary
            target.parent.mkdir(exist_ok=True)
            is_piece = target.parent.parent == self._pieces_root
            if not (is_piece and target.exists() and target.stat().st_size >= temporary.stat().st_size):
                temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


def open_folder(path: Path) -> Folder:
    """For the path of any `Copy`."""
    folder = Folder(path)
    return PartialFolder(path) if os.path.isfile(folder.path / _MANIFEST) else folder  # noqa: PTH113


def path_of(root: Path, edition: Edition) -> Path:
    return root / f"{edition.repo.casefold().replace('/', '--')[:60]}-{edition.id}" / PurePosixPath(edition.gguf).name


def prepare(root: Path, edition: Edition, ref: str = "") -> Path:
    """The edition's folder, made if need be. `ref` is a branch or tag that is known to point at it."""
    file = Folder(path := path_of(root, edition)).path / _MANIFEST
    fresh: dict[str, Any] = {"version": VERSION, "edition": asdict(edition), "token": secrets.token_hex(8), "refs": []}
    record = _read_manifest(file.parents[1]) if file.exists() else fresh
    if record is fresh or (ref and ref not in record["refs"]):
        file.parent.mkdir(parents=True, exist_ok=True)
        with (temporary := file.with_name(f"small-{secrets.token_hex(8)}")).open("w") as output:
            json.dump(record | {"refs": [*record["refs"], *[ref] * bool(ref)]}, output)
            output.flush()
            os.fsync(output.fileno())
        temporary.replace(file)
    return path


def folders_under(root: Path) -> Iterator[PartialFolder]:
    for entry in sorted(_entries(root), key=lambda entry: entry.name):
        with suppress(DownloadError):  # such as one of a newer release, which is left as it is
            edition = Edition(**_read_manifest(Path(entry))["edition"])
            yield PartialFolder(Path(entry) / PurePosixPath(edition.gguf).name)


def stored_copies(root: Path) -> list[Copy]:
    """One whose files have all gone on into the Hugging Face cache is found there."""
    return [f.copy for f in folders_under(root) if f.in_pieces() or f.own_bytes()]


def _commit(file: BinaryIO) -> None:
    """To the disk and out of memory, where gigabytes of it would push out the weights of a running model."""
    file.flush()
    os.fsync(file.fileno())
    if sys.platform == "linux":
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads((folder / _MANIFEST).read_bytes())
        if record["version"] > VERSION:
            raise DamagedFileError(
                f"{folder} was written by a newer release of Hearth. Upgrade, or delete that folder."
            )
        _ = Edition(**record["edition"]), record["token"], frozenset(record["refs"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise DamagedFileError(f"{folder / _MANIFEST} cannot be read. Delete {folder}.") from error
    return record


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []

"""The Hugging Face Hub, or the mirror in HF_ENDPOINT, as a source."""

import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import httpx2
from huggingface_hub import (
    HfApi,
    HfFileMetadata,
    errors,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
    hf_raise_for_status,
)
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    disable_progress_bars,
    parse_ratelimit_headers,
)

from download.editions import Edition
from download.errors import DiskError, NoRangesError, NotFoundError, PassingError, TransferError
from download.ggufs import choose, is_model_file, parts_of
from download.names import ModelName
from download.places import MARKERS
from download.progress import Progress
from download.sources import Listed, patiently

T = TypeVar("T")
_ANSWER_S, _SILENCE_S = 10, 30
_SHA256 = re.compile(r"[0-9a-f]{64}")
if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
    disable_progress_bars()  # the library fetches only small files here


class HubSource:
    name = "the Hub"

    def __init__(self, edition: Edition, cache: Path, progress: Progress, ref: str = "main") -> None:
        """`ref` is entered in the cache, if it points at this commit."""
        self._edition, self._cache, self._progress, self._ref = edition, cache, progress, ref
        self._repo, self._revision = edition.repo, edition.commit
        self._folder = cache / repo_folder_name(repo_id=edition.repo, repo_type="model")
        self._found: dict[str, HfFileMetadata | None] = {}
        self._has_answered, self._unreachable = False, ""

    @classmethod
    def of(cls, name: ModelName, cache: Path, progress: Progress) -> "HubSource":
        """At the commit that the name means now. Every later file comes from that one, even if the branch moves."""
        hub = cls(Edition(name.repo, content="0"), cache, progress, name.revision or "main")
        hub._revision = hub._ref
        hub._edition = hub._find_edition(name)
        hub._revision, hub._found = hub._edition.commit, {}
        if hub._revision.startswith(hub._ref):
            hub._ref = "main"
        return hub

    @property
    def edition(self) -> Edition:
        return self._edition

    @property
    def tries(self) -> int:
        """A home with no internet should hear so at once."""
        return 7 if self._has_answered else 2

    def look(self, file: str) -> Listed | None:
        if not (found := self._metadata(self._edition.in_repo(file))):
            return None
        if found.size is None:
            raise TransferError(f"The Hub does not give the size of {file} of {self._repo}. Check HF_ENDPOINT.")
        etag = found.etag or ""  # of a small file it is Git's name for it
        return Listed(found.size, [range(found.size)], etag if _SHA256.fullmatch(etag) else "")

    def names(self) -> list[str]:
        return (
            self._ask("the list of files", lambda: HfApi().list_repo_files(self._repo, revision=self._revision)) or []
        )

    def read(self, file: str, span: range, skipping: bool = False) -> Iterator[bytes]:
        path = self._edition.in_repo(file)
        if not (found := self._metadata(path)):
            raise NotFoundError(f"{self._repo} has no {path} at the commit {self._revision[:8]}.")
        # The file may lie on another host, which is not to see the token. httpx drops it on any further redirect.
        home, there = httpx2.URL(self._url(path)), httpx2.URL(found.location)
        is_home = (home.scheme, home.netloc) == (there.scheme, there.netloc)
        headers = build_hf_headers(token=None if is_home else False)
        headers |= {"Range": f"bytes={span.start}-{span.stop - 1}", "Accept-Encoding": "identity"}
        with (
            self._failures(file, absent_ok=False),
            get_session().stream("GET", there, headers=headers, timeout=_SILENCE_S, follow_redirects=True) as response,
        ):
            if not is_home and response.status_code in (401, 403, 410):
                self._found.pop(path, None)
                raise PassingError(f"The Hub's link to {file} of {self._repo} is refused. Try again later.")
            hf_raise_for_status(response)
            if response.history:  # the Hub counts each redirect against a limit
                self._found[path] = replace(found, location=str(response.url))
            at = self._start_of(response, file, span, found, skipping)
            for data in response.iter_bytes(2**18):
                self._progress.pause()
                if wanted := data[max(span.start - at, 0) : span.stop - at]:
                    yield wanted
                at += len(data)
                if at > span.stop:  # a range is read to its end instead, which keeps the connection
                    return
            if at < span.stop:
                raise PassingError(f"{file} of {self._repo} arrived cut short. Check the connection, then try again.")

    def download(self, file: str) -> Path | None:
        """A small file, whole."""
        was_there = (self._folder / "snapshots" / self._revision / self._edition.in_repo(file)).exists()
        if not (path := self._into_cache(file)) or was_there:
            return path
        if _SHA256.fullmatch((blob := path.resolve()).name) and blob.parent.name == "blobs":
            with blob.open("rb") as content:
                if hashlib.file_digest(content, "sha256").hexdigest() != blob.name:
                    blob.unlink()
                    path.unlink()
                    raise TransferError(f"{file} of {self._repo} arrived damaged, and was deleted. Try again.")
        return path

    def adopt(self, file: str, whole: Path) -> Path:
        """The library cannot resume after a kill, so it is handed the finished file as a blob, and only links to it."""
        found = self._metadata(self._edition.in_repo(file))
        if not (found and re.fullmatch(r"[\w-]{1,128}", found.etag or "")):
            raise TransferError(f"The Hub has no name for the content of {file}.")
        if not (blob := self._folder / "blobs" / str(found.etag)).exists():
            blob.parent.mkdir(parents=True, exist_ok=True)
            temporary = blob.with_name(f"{blob.name}.{secrets.token_hex(4)}.incomplete")
            try:
                _link_or_copy(whole, temporary)
                temporary.replace(blob)
            finally:
                temporary.unlink(missing_ok=True)
        if not (path := self._into_cache(file)):
            raise TransferError(f"The Hub no longer has {file}.")
        return path

    def is_on_another_disk(self, path: Path) -> bool:
        there = next(folder for folder in [self._cache, *self._cache.parents] if folder.exists())
        return there.stat().st_dev != path.stat().st_dev

    def _find_edition(self, name: ModelName) -> Edition:
        config = next(filter(None, map(self._metadata, () if name.variant else MARKERS)), None)
        if not config or name.repo.casefold().endswith("gguf"):  # some such repos have a config.json too
            files = self.names()
            if (file := choose(files, name.variant, name.tag)) and (found := self._metadata(file)):
                return Edition(name.repo, _commit_of(found), gguf=file, variant=parts_of(file)[1])
            if variants := ", ".join(sorted({parts_of(file)[1] for file in files if is_model_file(file)})):
                raise NotFoundError(f"{name.repo} has no {name.variant} file. It has {variants}.")
        if not config:
            raise NotFoundError(
                f"The Hub has no model {replace(name, tag=None)}. Check the spelling "
                "and that it is in safetensors or GGUF; for a private repo, run `hf auth login`."
            )
        return Edition(name.repo, _commit_of(config))

    def _start_of(
        self, response: httpx2.Response, file: str, span: range, found: HfFileMetadata, skipping: bool
    ) -> int:
        """Of the response's bytes in the file. A range has no checksum, only a revision and a length."""
        told, is_range = response.headers, response.status_code == 206
        if is_range:
            asked = f"bytes {span.start}-{span.stop - 1}"
            fits = told.get("Content-Range") in (f"{asked}/{found.size}", f"{asked}/*")
        else:
            fits = response.status_code == 200 and told.get("Content-Length", str(found.size)) == str(found.size)
        if not fits or told.get("X-Repo-Commit", self._revision) != self._revision:
            raise TransferError(
                f"The Hub sent other bytes of {file} of {self._repo} than were asked for. Check HF_ENDPOINT."
            )
        if not is_range and span.start and not skipping:
            raise NoRangesError(f"The Hub does not send ranges of {file}.")
        return span.start if is_range else 0

    def _into_cache(self, file: str) -> Path | None:
        name = self._edition.in_repo(file)
        path = self._ask(
            file,
            lambda: hf_hub_download(
                self._repo, name, revision=self._revision, cache_dir=self._cache, etag_timeout=_ANSWER_S
            ),
        )
        if (
            path
            and (ref := self._ref)
            and not self._revision.startswith(ref)
            and not (self._folder / "refs" / ref).exists()
        ):
            self._ref = ""  # without it, other programs would not find the model when they are offline
            with suppress(OSError, httpx2.HTTPError):
                if get_hf_file_metadata(self._url(name, ref), timeout=_ANSWER_S).commit_hash == self._revision:
                    (self._folder / "refs" / ref).parent.mkdir(parents=True, exist_ok=True)
                    (self._folder / "refs" / ref).write_text(self._revision)
        return Path(path) if path else None

    def _metadata(self, path: str) -> HfFileMetadata | None:
        with suppress(KeyError):
            return self._found[path]
        self._found[path] = found = self._ask(path, lambda: get_hf_file_metadata(self._url(path), timeout=_ANSWER_S))
        return found

    def _url(self, path: str, revision: str = "") -> str:
        return hf_hub_url(self._repo, path, revision=revision or self._revision)

    def _ask(self, what: str, call: Callable[[], T]) -> T | None:
        """None for what the Hub does not have."""

        def attempt() -> T | None:
            with self._failures(what, absent_ok=True):
                return call()
            return None

        if self._unreachable:
            raise TransferError(self._unreachable)
        try:
            return patiently(attempt, self, self._progress)
        except PassingError as error:
            self._unreachable = str(error)
            raise TransferError(str(error)) from error

    @contextmanager
    def _failures(self, what: str, absent_ok: bool) -> Iterator[None]:
        repo = self._repo
        try:
            yield
            self._has_answered = True
        except errors.HFValidationError:
            return
        except (OSError, httpx2.HTTPError, RuntimeError) as error:
            # The library wraps some answers. And a mirror's 404 lacks the header that it tells its errors apart by.
            told = next((e for e in (error, error.__cause__) if isinstance(e, errors.HfHubHTTPError)), None)
            status = told.response.status_code if told else 0
            self._has_answered |= bool(status)
            if isinstance(told, errors.GatedRepoError):
                raise NotFoundError(
                    f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then run `hf auth login`."
                ) from error
            if isinstance(told, errors.RevisionNotFoundError):
                raise NotFoundError(f"{repo} has no revision {self._revision}. Check what follows the @.") from error
            if absent_ok and (status == 404 or isinstance(told, errors.RepositoryNotFoundError)):
                return
            cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            if isinstance(error, OSError) and error.errno and not told:
                raise DiskError(
                    f"Could not write {what} into {self._cache}: {error.strerror}. Make room there."
                ) from error
            remedy = (
                "Check your access with `hf auth login`"
                if status in (401, 403)
                else "Check the connection, then try again"
            )
            message = f"Could not download {what} of {repo}: {cause}. {remedy}."
            if status in (0, 408, 429) or status >= 500:
                raise PassingError(message, _asked_wait_s(told.response) if told else 0) from error
            raise TransferError(message) from error


def _asked_wait_s(response: httpx2.Response) -> float:
    if (asked := response.headers.get("Retry-After", "")).isdecimal():
        return float(asked)
    limit = parse_ratelimit_headers(response.headers) if response.status_code == 429 else None
    return limit.reset_in_seconds + 1 if limit else 0


def _commit_of(found: HfFileMetadata) -> str:
    if not re.fullmatch(r"[0-9a-f]{40}", found.commit_hash or ""):
        raise TransferError("The server does not say which commit it sends, as the Hub does. Check HF_ENDPOINT.")
    return str(found.commit_hash)


def _link_or_copy(file: Path, target: Path) -> None:
    try:
        target.hardlink_to(file)
    except OSError:  # another file system
        if shutil.disk_usage(target.parent).free < 1.1 * file.stat().st_size:
            raise
        shutil.copyfile(file, target)
        with target.open("rb+") as written:
            os.fsync(written.fileno())

"""Downloads from the Hugging Face Hub into the standard cache."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath

import httpx2
from huggingface_hub import HfApi, errors, hf_hub_download

from download.errors import NotFoundError, TransferError
from download.folder import Folder
from download.ggufs import choose, is_model_file, parts_of
from download.names import ModelName
from download.places import MARKERS

log = logging.getLogger("hearth")


class HubFolder(Folder):
    """A cache folder that fetches each file when it is first asked for.

    A reader thus downloads just what it reads, in the order in which it reads it: a model is refused for
    its config before any weights arrive, and a repo's ONNX and GGUF copies stay where they are.
    """

    def __init__(self, name: ModelName, cache: Path) -> None:
        self._name, self._cache = name, cache
        self._absent: set[str] = set()
        markers = () if name.variant else MARKERS
        if config := next(filter(None, (self._fetch(marker, name.revision) for marker in markers)), None):
            super().__init__(config.parent)
            self.commit, self._below = config.parent.name, PurePosixPath()
            if not name.repo.casefold().endswith("gguf"):  # some such repos have a config.json too
                return
        with self._failures("the list of files"):
            files = HfApi().list_repo_files(name.repo, revision=name.revision)
            if not (file := choose(files, name.variant, name.tag)):
                variants = ", ".join(sorted({parts_of(file)[1] for file in files if is_model_file(file)}))
                if variants:
                    raise NotFoundError(f"{name.repo} has no {name.variant} file. It has {variants}.")
            else:
                log.info("Fetching %s of %s", file, name.repo)
                if path := self._fetch(file, name.revision):
                    super().__init__(path)
                    self.commit, self._below = path.parents[file.count("/")].name, PurePosixPath(file).parent
                    return
        if not config:
            raise NotFoundError(
                f"The Hub has no model {replace(name, tag=None)}. Check the spelling "
                "and that it is in safetensors or GGUF; for a private repo, run `hf auth login`."
            )

    def has(self, name: str) -> bool:
        # Later files come from the commit of the first, even if the branch moves meanwhile.
        if (
            not super().has(name)
            and name not in self._absent
            and self._fetch(str(self._below / name), self.commit) is None
        ):
            self._absent.add(name)
        return super().has(name)

    def offered(self) -> list[str]:
        with self._failures("the list of files"):
            return HfApi().list_repo_files(self._name.repo, revision=self.commit)
        return self.names()

    def _fetch(self, file: str, revision: str | None) -> Path | None:
        with self._failures(file):
            return Path(hf_hub_download(self._name.repo, file, revision=revision, cache_dir=self._cache))
        return None

    @contextmanager
    def _failures(self, file: str) -> Iterator[None]:
        """What the Hub does not have ends the block quietly."""
        repo, revision = self._name.repo, self._name.revision
        try:
            yield
        except errors.GatedRepoError as error:
            raise NotFoundError(
                f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then run `hf auth login`."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise NotFoundError(f"{repo} has no revision {revision}. Check what follows the @.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            return
        except (OSError, httpx2.HTTPError, RuntimeError) as error:
            # A mirror's 404 lacks the header that the library tells its errors apart by.
            if any(
                isinstance(e, errors.HfHubHTTPError) and e.response.status_code == 404 for e in (error, error.__cause__)
            ):
                return
            cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
            raise TransferError(
                f"Could not download {file} of {repo} into {self._cache}: {cause}. "
                "Check the connection and the free disk space, then try again."
            ) from error

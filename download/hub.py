"""Downloads from the Hugging Face Hub into the standard cache."""

from pathlib import Path

import httpx2
from huggingface_hub import errors, hf_hub_download

from download.errors import NotFoundError, TransferError
from download.folder import Folder
from download.names import ModelName
from download.places import MARKERS


class HubFolder(Folder):
    """A cache folder that fetches each file when it is first asked for.

    A reader thus downloads just what it reads, in the order in which it reads it: a model is refused for
    its config before any weights arrive, and a repo's ONNX and GGUF copies stay where they are.
    """

    def __init__(self, name: ModelName, cache: Path) -> None:
        self._name, self._cache = name, cache
        self._absent: set[str] = set()
        config = next(filter(None, (self._fetch(marker, name.revision) for marker in MARKERS)), None)
        if config is None:
            raise NotFoundError(
                f"The Hub has no model {name.repo}. Check the spelling "
                "and that it is in the safetensors format; for a private repo, run `hf auth login`."
            )
        super().__init__(config.parent)

    def has(self, name: str) -> bool:
        # Later files come from the commit of the first, even if the branch moves meanwhile.
        if not super().has(name) and name not in self._absent and self._fetch(name, self.path.name) is None:
            self._absent.add(name)
        return super().has(name)

    def _fetch(self, file: str, revision: str | None) -> Path | None:
        repo = self._name.repo
        try:
            return Path(hf_hub_download(repo, file, revision=revision, cache_dir=self._cache))
        except errors.GatedRepoError as error:
            raise NotFoundError(
                f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then run `hf auth login`."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise NotFoundError(f"{repo} has no revision {revision}. Check what follows the @.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            return None
        except (OSError, httpx2.HTTPError, RuntimeError) as error:
            # A mirror's 404 lacks the header that the library tells its errors apart by.
            if any(
                isinstance(e, errors.HfHubHTTPError) and e.response.status_code == 404 for e in (error, error.__cause__)
            ):
                return None
            cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
            raise TransferError(
                f"Could not download {file} of {repo} into {self._cache}: {cause}. "
                "Check the connection and the free disk space, then try again."
            ) from error

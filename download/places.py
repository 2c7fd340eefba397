"""The places and shapes in which people leave models."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from download.ggufs import is_model_file, parts_of

MARKERS = ("config.json", "params.json", "adapter_config.json")  # a folder with one of these is a model or an adapter
_CACHE_PREFIX = "models--"
_CACHE_VARIABLES = {
    "HF_HUB_CACHE": "",
    "HUGGINGFACE_HUB_CACHE": "",
    "HF_HOME": "hub",
    "XDG_CACHE_HOME": "huggingface/hub",
}


@dataclass(frozen=True)
class Copy:
    """One copy of a model on disk."""

    repo: str
    path: Path  # a folder, or a GGUF file
    commit: str = ""
    refs: frozenset[str] = frozenset()  # the branches and tags known to point at it
    variant: str = ""  # a GGUF's quantisation, or Ollama's tag

    @property
    def name(self) -> str:
        return f"{self.repo}:{self.variant}" if self.variant not in ("", "latest") else self.repo


def cache_roots() -> list[Path]:
    """The cache that huggingface_hub uses now, then those that other variables name and may have filled earlier."""

    def named(variables: dict[str, str]) -> list[Path]:
        values = ((os.environ.get(variable), below) for variable, below in variables.items())
        return [Path(os.path.expandvars(value)).expanduser().absolute() / below for value, below in values if value]

    current = named(_CACHE_VARIABLES) or [Path.home() / ".cache/huggingface/hub"]
    return list(dict.fromkeys([*current, *named({"TRANSFORMERS_CACHE": ""})]))


def is_model(path: Path) -> bool:
    """A dead link counts, so that it is reported and not passed over."""
    return any(os.path.lexists(path / marker) for marker in MARKERS)


def app_folders() -> list[Path]:
    """Where LM Studio and Ollama keep their models."""
    roots = [Path.home() / ".lmstudio/models", Path.home() / ".cache/lm-studio/models"]
    with suppress(OSError, ValueError, LookupError, TypeError):
        roots.insert(0, Path(json.loads((Path.home() / ".lmstudio/settings.json").read_bytes())["downloadsFolder"]))
    given = os.environ.get("OLLAMA_MODELS")
    roots += (
        [Path(given).expanduser()]
        if given
        else [Path.home() / ".ollama/models", Path("/usr/share/ollama/.ollama/models")]
    )
    return [root for root in dict.fromkeys(roots) if os.path.isdir(root)]  # noqa: PTH112  (false where it is forbidden)


def copies_under(root: Path) -> Iterator[Copy]:
    """`root` may be a model, a cache, a folder above a cache, Ollama's, or hold `name` and `org/name` folders."""
    if os.path.isdir(root / "manifests"):  # noqa: PTH112
        yield from _ollama_copies(root)
        return
    yield from copies_in(root, root.name, loose=True)
    for child in _folders(root):
        if found := list(copies_in(child, child.name)):
            yield from found
        if all(copy.path.parent == child for copy in found):  # beside loose files there may be more folders
            for grandchild in _folders(child):
                yield from copies_in(grandchild, f"{child.name}/{grandchild.name}")


def copies_in(folder: Path, name: str, loose: bool = False) -> Iterator[Copy]:
    """The snapshots of a cache folder, `main` first and then the newest; and files that lie flat in any folder.

    GGUF files that are `loose`, or of several models, go by their own names.
    """
    if os.path.isfile(folder):  # noqa: PTH113
        yield Copy(name, folder)
        return
    if folder.name.startswith(_CACHE_PREFIX):
        name = folder.name.removeprefix(_CACHE_PREFIX).replace("--", "/", 1)
    snapshots = _folders(folder / "snapshots")
    refs = _refs(folder / "refs") if snapshots else {}
    for path in sorted(snapshots, key=lambda path: (refs.get("main") != path.name, -path.stat().st_mtime)):
        copy = Copy(name, path, path.name, frozenset(ref for ref, commit in refs.items() if commit == path.name))
        yield from [copy] * is_model(path)
        yield from (replace(copy, path=file, variant=parts_of(file.name)[1]) for file in _ggufs(path, is_repo=True))
    yield from [Copy(name, folder)] * is_model(folder)
    files = _ggufs(folder)
    loose = loose or len({parts_of(file.name)[0] for file in files}) > 1
    yield from (Copy(file.name, file) if loose else Copy(name, file, variant=parts_of(file.name)[1]) for file in files)


def _ggufs(folder: Path, is_repo: bool = False) -> list[Path]:
    """A large model's splits lie in a folder of their own, which outside a repo must be named after their variant."""
    files = []
    for place in [folder, *(child for child in _folders(folder) if is_repo or not parts_of(f"{child.name}.gguf")[0])]:
        with suppress(OSError):
            files += sorted(file for file in place.iterdir() if is_model_file(file.name) and not file.is_dir())
    return files


def _ollama_copies(root: Path) -> Iterator[Copy]:
    for manifest in sorted(root.glob("manifests/*/*/*/*")):
        with suppress(OSError, ValueError, LookupError, TypeError):
            owner, name, tag = manifest.parts[-3:]
            for layer in json.loads(manifest.read_bytes())["layers"]:
                if layer["mediaType"] == "application/vnd.ollama.image.model" and re.fullmatch(
                    r"sha256:\w+", layer["digest"]
                ):
                    blob = root / "blobs" / layer["digest"].replace(":", "-")
                    yield from [
                        Copy(name if owner == "library" else f"{owner}/{name}", blob, variant=tag)
                    ] * blob.is_file()


def _refs(folder: Path) -> dict[str, str]:
    refs = {}
    for file in folder.rglob("*"):
        with suppress(OSError):
            refs[file.relative_to(folder).as_posix()] = file.read_text("utf-8-sig", errors="replace").strip()
    return refs


def _folders(path: Path) -> list[Path]:
    try:
        return sorted(child for child in path.iterdir() if not child.name.startswith(".") and child.is_dir())
    except OSError:  # absent, or somebody else's
        return []

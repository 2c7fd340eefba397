"""The places and shapes in which people leave models."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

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
    path: Path
    commit: str = ""
    refs: frozenset[str] = frozenset()  # the branches and tags known to point at it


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


def copies_under(root: Path) -> Iterator[Copy]:
    """`root` may be a model, a cache, a folder above a cache, or hold `name` and `org/name` folders."""
    yield from copies_in(root, root.name)
    for child in _folders(root):
        if found := list(copies_in(child, child.name)):
            yield from found
        else:
            for grandchild in _folders(child):
                yield from copies_in(grandchild, f"{child.name}/{grandchild.name}")


def copies_in(folder: Path, name: str) -> Iterator[Copy]:
    """The snapshots of a cache folder, `main` first and then the newest; and files that lie flat in any folder."""
    if folder.name.startswith(_CACHE_PREFIX):
        name = folder.name.removeprefix(_CACHE_PREFIX).replace("--", "/", 1)
    snapshots = [path for path in _folders(folder / "snapshots") if is_model(path)]
    refs = _refs(folder / "refs") if snapshots else {}
    for path in sorted(snapshots, key=lambda path: (refs.get("main") != path.name, -path.stat().st_mtime)):
        yield Copy(name, path, path.name, frozenset(ref for ref, commit in refs.items() if commit == path.name))
    if is_model(folder):
        yield Copy(name, folder)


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

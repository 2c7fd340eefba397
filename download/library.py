"""Finding models on this machine. Nothing here opens a connection."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from download.folder import Folder
from download.names import ModelName


def cache_root() -> Path:
    """Where huggingface_hub keeps models: the first of its variables that is set."""
    below = {"HF_HUB_CACHE": "", "HUGGINGFACE_HUB_CACHE": "", "HF_HOME": "hub", "XDG_CACHE_HOME": "huggingface/hub"}
    for variable, suffix in below.items():
        if value := os.environ.get(variable):
            return Path(os.path.expandvars(value)).expanduser() / suffix
    return Path.home() / ".cache/huggingface/hub"


@dataclass(frozen=True)
class Library:
    cache: Path
    named: Mapping[str, Path]  # folders that this node's owner gave on the command line
    models_dirs: Sequence[Path] = ()

    def find(self, name: ModelName) -> Folder | None:
        plain = (root / name.repo for root in self.models_dirs if (root / name.repo / "config.json").is_file())
        path = self.named.get(name.repo) or next(plain, None) or self._snapshot(name)
        return Folder(path) if path and path.is_dir() else None

    def commit(self, folder: Folder) -> str | None:
        """The Hub commit that a folder holds, where that is known."""
        return folder.path.name if folder.path.parent.name == "snapshots" else None

    def names(self) -> list[ModelName]:
        cached = (entry.name.removeprefix("models--").replace("--", "/") for entry in self.cache.glob("models--*"))
        plain = (
            config.parent.relative_to(root).as_posix()
            for root in self.models_dirs
            for config in [*root.glob("*/config.json"), *root.glob("*/*/config.json")]
        )
        return [
            ModelName(repo)
            for repo in dict.fromkeys([*self.named, *sorted(plain), *sorted(cached)])
            if ModelName.is_repo(repo)
        ]

    def places(self) -> str:
        return " or ".join(map(str, [*self.models_dirs, self.cache]))

    def _snapshot(self, name: ModelName) -> Path | None:
        repo = self.cache / f"models--{name.repo.replace('/', '--')}"
        ref = repo / "refs" / (name.revision or "main")
        if ref.is_file():
            return repo / "snapshots" / ref.read_text().strip()
        if name.revision:
            return repo / "snapshots" / name.revision
        # A download by commit leaves no ref.
        return max(repo.glob("snapshots/*"), key=lambda path: path.stat().st_mtime, default=None)

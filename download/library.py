"""From a name to the copies of that model on this machine. Nothing here opens a connection."""

import difflib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from download.errors import BadNameError
from download.ggufs import is_variant, preference
from download.names import ModelName
from download.partial import stored_copies
from download.places import Copy, app_folders, cache_roots, copies_in, copies_under

# Each alias lists its repos, the one to download first.
ALIASES: dict[str, list[str]] = json.loads(Path(__file__).with_name("aliases.json").read_text())


@dataclass(frozen=True)
class Library:
    named: Mapping[str, Path] = field(default_factory=dict)  # folders that the owner gave on the command line
    models_dirs: Sequence[Path] = ()
    caches: Sequence[Path] = field(default_factory=cache_roots)  # downloads go to the first
    apps: Sequence[Path] = field(default_factory=app_folders)
    store: Path | None = None  # of what is here only in part

    def copies(self) -> list[Copy]:
        given = (
            replace(copy, repo=name) if copy.commit else copy
            for name, path in self.named.items()
            for copy in copies_in(path, name)
        )
        chosen = (copy for root in self.models_dirs for copy in copies_under(root))
        found = [copy for root in [*self.caches, *self.apps] for copy in copies_under(root)]
        found += stored_copies(self.store) if self.store else []
        found.sort(key=lambda copy: 0 if "main" in copy.refs or not copy.commit else 2 if copy.refs else 1)
        return [copy for copy in dict.fromkeys([*given, *chosen, *found]) if ModelName.is_repo(copy.repo)]

    def find(self, name: ModelName, *, aliases: bool = True) -> list[Copy]:
        """Best first. Case is ignored, and a folder may lack the `org/` of a name or a name that of a folder.

        The worse ones matter too: a cache often holds a repo's config and tokenizer but not its weights.
        """
        copies = [c for c in self.copies() if name.revision is None or _is_revision(c, name.revision)]
        copies = [c for c in copies if not name.variant or is_variant(c.variant, name.variant)]
        if name.tag in ("F16", "BF16", "F32"):  # in capitals, as GGUF files are named
            copies = [c for c in copies if c.variant.upper() in ("", name.tag)]
        copies.sort(key=lambda copy: preference(copy.variant, name.tag) if copy.variant else (-1, 0))
        asked = name.repo.casefold()
        if found := _copies_of(asked, copies):
            return found
        repos = ALIASES.get(asked, []) if aliases else []
        if found := [copy for repo in repos for copy in _copies_of(repo.casefold(), copies)]:
            return list(dict.fromkeys(found))
        if found := [copy for copy in copies if copy.path.name.casefold() == f"{asked.removesuffix('.gguf')}.gguf"]:
            return found
        without_org = [copy for copy in copies if copy.repo.casefold().partition("/")[2] == asked]
        if len(repos := sorted({copy.repo for copy in without_org})) > 1:
            raise BadNameError(f"{name.repo} could be {' or '.join(repos)}. Give the full name.")
        return without_org

    def hub_repo(self, name: ModelName) -> str | None:
        """What to download for a name, if anything."""
        if name.repo in self.named:
            return None
        repos = ALIASES.get(name.repo.casefold(), ())
        fitting = (repo for repo in repos if bool(name.variant) == repo.casefold().endswith("gguf"))
        return name.repo if "/" in name.repo else next(fitting, None)

    def places(self) -> str:
        return ", ".join(map(str, [*self.models_dirs, *self.caches, *self.apps]))

    def describe_miss(self, name: ModelName) -> str:
        repos = {copy.repo.rpartition("/")[2].casefold(): copy.name for copy in self.copies()}
        asked = name.repo.rpartition("/")[2].casefold()
        near = dict.fromkeys(
            [*difflib.get_close_matches(asked, repos, cutoff=0.7), *(key for key in repos if asked in key)]
        )
        similar = f" Similar models here: {', '.join(repos[key] for key in list(near)[:5])}." if near else ""
        return f"{replace(name, tag=None)} is not on this machine; looked in {self.places()}.{similar}"


def _copies_of(repo: str, copies: Sequence[Copy]) -> list[Copy]:
    spellings = dict.fromkeys([repo, repo.replace("/", "--"), repo.rpartition("/")[2]])
    return [copy for spelling in spellings for copy in copies if copy.repo.casefold() == spelling]


def _is_revision(copy: Copy, revision: str) -> bool:
    is_commit = len(revision) >= 7 and copy.commit.startswith(revision)
    return is_commit or revision in copy.refs or (revision == "main" and not copy.refs)

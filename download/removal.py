"""Deleting a model from the store and from the Hugging Face cache. Folders that people made themselves are left."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from huggingface_hub import DeleteCacheStrategy, errors, scan_cache_dir

from download.folder import Folder
from download.ggufs import splits_of
from download.library import Library
from download.names import ModelName
from download.partial import folders_under
from download.places import Copy


@dataclass(frozen=True)
class Removal:
    path: Path
    freed_bytes: int
    carry_out: Callable[[], object] | None  # None for what is not ours to delete


def removals(library: Library, name: ModelName) -> list[Removal]:
    """A repo's name means all of its revisions and variants. An alias, or a name like it, means the best repo alone."""
    copies = library.find(name)
    copies = [copy for copy in copies if copy.repo.casefold() == copies[0].repo.casefold()]
    found = []
    for folder in folders_under(library.store) if library.store else ():
        if any(copy == folder.copy or _is_twin(copy, folder.copy) for copy in copies):
            found.append(Removal(folder.path, folder.own_bytes(), partial(shutil.rmtree, folder.path)))
            copies = [copy for copy in copies if copy != folder.copy]
    for cache in library.caches:
        cached = [copy for copy in copies if copy.commit and copy.path.is_relative_to(cache)]
        if cached and (strategy := _strategy(cache, cached, by_file=bool(name.variant or name.tag))):
            repo = cache / cached[0].path.relative_to(cache).parts[0]
            found.append(Removal(repo, strategy.expected_freed_size, strategy.execute))
            copies = [copy for copy in copies if copy not in cached]
    return found + [Removal(copy.path, 0, None) for copy in copies]


def _is_twin(cached: Copy, stored: Copy) -> bool:
    """The store keeps a folder of links for a model that has gone on into the cache."""
    same = (cached.repo.casefold(), cached.commit, cached.variant) == (
        stored.repo.casefold(),
        stored.commit,
        stored.variant,
    )
    return same and bool(cached.commit)


def _strategy(cache: Path, copies: Sequence[Copy], by_file: bool) -> DeleteCacheStrategy | None:
    """The library knows which blobs other revisions and repos share."""
    with suppress(errors.CacheNotFound, ValueError, OSError):
        scan, paths = scan_cache_dir(cache), [copy.path.parent.resolve() / copy.path.name for copy in copies]
        revisions = [
            revision
            for repo in scan.repos
            for revision in repo.revisions
            if any(path.is_relative_to(revision.snapshot_path) for path in paths)
        ]
        if revisions and by_file and all(Folder(path).gguf for path in paths):
            splits = {path.parent / split for path in paths for split in splits_of(path.name)}
            return scan.delete_files(*(file for one in revisions for file in one.files if file.file_path in splits))
        # It looks revisions up by commit, and two repos can have the same one.
        own = replace(scan, repos=frozenset(repo for repo in scan.repos if repo.revisions & set(revisions)))
        return own.delete_revisions(*(revision.commit_hash for revision in revisions)) if revisions else None
    return None

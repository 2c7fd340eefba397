"""Deleting a model from the store and from the Hugging Face cache. Folders that people made themselves are left."""

import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from huggingface_hub import CachedFileInfo, CachedRevisionInfo, errors, scan_cache_dir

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
    copies, found = _meant(library, name), []
    for folder in folders_under(library.store) if library.store else ():
        if any(copy == folder.copy or _is_twin(copy, folder.copy) for copy in copies):
            found.append(Removal(folder.copy.path, folder.own_bytes(), partial(shutil.rmtree, folder.path)))
            copies = [copy for copy in copies if copy != folder.copy]
    for cache in library.caches:
        cached = [copy for copy in copies if copy.commit and copy.path.is_relative_to(cache)]
        if cached and (own := _in_cache(cache, cached, whole_revisions=not (name.variant or name.tag))):
            found += own
            copies = [copy for copy in copies if copy not in cached]
    return found + [Removal(copy.path, 0, None) for copy in copies]


def _meant(library: Library, name: ModelName) -> list[Copy]:
    """A repo's name means all of its revisions and variants. An alias, or a name like it, means the best repo alone.

    A request makes do with a near match. This does not: `:q8` is never a Q4_K_M, nor `@main` a pinned commit.
    """
    copies = library.find(name)
    copies = [copy for copy in copies if copy.repo.casefold() == copies[0].repo.casefold()]
    if revision := name.revision:
        commits = {copy.commit for copy in copies if revision in copy.refs or copy.commit.startswith(revision)}
        copies = [copy for copy in copies if copy.commit in commits]
    if name.tag and not name.variant:
        fitting = [copy for copy in copies if re.match(f"(ud-)?{name.tag}", copy.variant, re.IGNORECASE)]
        return [copy for copy in copies if copy.variant == (fitting[0].variant if fitting else "")]
    return [copy for copy in copies if not name.variant or copy.variant == copies[0].variant]


def _is_twin(cached: Copy, stored: Copy) -> bool:
    """The store keeps a folder of links for a model that has gone on into the cache."""
    same = (cached.repo.casefold(), cached.commit, cached.variant) == (
        stored.repo.casefold(),
        stored.commit,
        stored.variant,
    )
    return same and bool(cached.commit)


def _in_cache(cache: Path, copies: Sequence[Copy], whole_revisions: bool) -> list[Removal]:
    """The library knows which blobs other revisions and repos share. It would also delete what people have added."""
    try:
        scan, paths = scan_cache_dir(cache), [copy.path.parent.resolve() / copy.path.name for copy in copies]
    except (errors.CacheNotFound, ValueError, OSError):
        return []
    revisions = [
        revision
        for repo in scan.repos
        for revision in repo.revisions
        if any(path.is_relative_to(revision.snapshot_path) for path in paths)
    ]
    if not revisions:
        return []
    splits = {path.parent / split for path in paths if Folder(path).gguf for split in splits_of(path.name)}

    def is_meant(file: CachedFileInfo) -> bool:
        in_a_folder = any(file.file_path.is_relative_to(path) for path in paths if not Folder(path).gguf)
        return whole_revisions or file.file_path in splits or (in_a_folder and file.file_path.suffix != ".gguf")

    files = {file for revision in revisions for file in revision.files}
    added = {file for revision in revisions for file in _added_by_hand(revision, cache.resolve())}
    if files == (meant := set(filter(is_meant, files - added))):
        # It looks revisions up by commit, and two repos can have the same one.
        own = replace(scan, repos=frozenset(repo for repo in scan.repos if repo.revisions & set(revisions)))
        strategy = own.delete_revisions(*(revision.commit_hash for revision in revisions))
    else:
        strategy = scan.delete_files(*meant)
    where = paths[0] if len(paths) == 1 and not whole_revisions else revisions[0].snapshot_path.parents[1]
    left = [Removal(path, 0, None) for path in sorted(file.file_path for file in added if is_meant(file))]
    return [Removal(where, strategy.expected_freed_size, strategy.execute)] * bool(meant) + left


def _added_by_hand(revision: CachedRevisionInfo, cache: Path) -> list[CachedFileInfo]:
    """Links that leave the cache, and plain files among links. A cache on a disk with no links has only plain files."""
    has_links = any(file.file_path.is_symlink() for file in revision.files)
    return [
        file
        for file in revision.files
        if (not file.blob_path.resolve().is_relative_to(cache) if file.file_path.is_symlink() else has_links)
    ]

"""Getting what this node lacks from its --sources. It blocks, and is called in threads."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Protocol

from download.editions import Edition, is_weights
from download.errors import DiskError, DownloadError, NotFoundError, TransferError
from download.fetching import FetchingFolder, Supply
from download.folder import Folder
from download.names import ModelName
from download.partial import PartialFolder, open_folder, path_of, prepare
from download.places import Copy
from download.progress import Progress, Transfer
from download.sources import Hub, Offer, Source
from download.transfer import on_disk
from inference.adapters.lora import is_adapter, read_lora
from inference.checkpoints.checkpoint import Checkpoint
from inference.checkpoints.encoder import MODULES, not_an_encoder, read_encoder
from inference.checkpoints.extents import extents, sample_extents
from inference.checkpoints.reader import read_checkpoint, read_spec
from inference.errors import ModelError
from inference.text.declared import find_template
from inference.text.opening import has_tokenizer, open_tokenizer
from inference.text.own_code import find_own_class
from node.cluster.values import Adapter, Model
from node.models.files import Files, unless_encoder
from node.models.options import ModelOptions
from node.models.sharing import hub_edition

_WORTH_RETRYING_BYTES = 2**20
Offered = tuple[Offer, Source]


class Peers(Protocol):
    def offers(self, names: Sequence[str]) -> list[Offered]:
        """Of every member that answers, each one's best first."""


class Fetcher:
    def __init__(self, options: ModelOptions, files: Files, peers: Peers | None = None) -> None:
        self._options, self._library, self._files = options, options.library, files
        self._peers = peers if "peers" in options.sources else None
        self.uses_peers, self.uses_hub = bool(self._peers), "hub" in options.sources
        self._running: list[Progress] = []

    def transfers(self) -> tuple[Transfer, ...]:
        return tuple(progress.now() for progress in list(self._running) if progress.total_bytes)

    def open(self, name: ModelName, ready: Collection[Copy], progress: Progress) -> Copy:
        """Enough to plan a model and to take its requests, unless it is among `ready`. An adapter comes whole."""
        with self._shown(progress):
            folder = self._by_name(name, progress, self._options.sources)
            if any(copy.path == folder.copy.path for copy in ready):
                return folder.copy
            if (
                not folder.gguf
                and folder.has("config.json")
                and find_own_class(folder)
                and self._files.trusts(folder.copy)
            ):
                folder = self._from_the_hub_alone(name, progress)
            self._read(folder, to_answer=True)
            return folder.copy

    def open_encoder(self, name: ModelName, ready: Collection[Copy], progress: Progress) -> Copy:
        with self._shown(progress):
            if not (folder := self._by_name(name, progress, self._options.sources)).has(MODULES):
                raise not_an_encoder(name.repo)
            read_encoder(folder)
            _bring_all(folder, folder.in_pieces())
            return folder.copy

    def obtain(self, item: Model | Adapter, parts: Collection[int], progress: Progress, whole: bool) -> None:
        """While it gets anywhere, a failure only makes it look again at who has what.

        With `whole`, what the model does not read is wanted too, such as a vision tower.
        """
        with self._shown(progress):
            while True:
                folder = self._by_content(item, parts, progress)
                held_bytes = folder.stored_bytes()
                try:
                    return self._obtain(folder, item, parts, whole)
                except TransferError as error:
                    progress.pause()
                    if isinstance(error, DiskError) or folder.stored_bytes() < held_bytes + _WORTH_RETRYING_BYTES:
                        raise

    def _obtain(self, folder: FetchingFolder, item: Model | Adapter, parts: Collection[int], whole: bool) -> None:
        if not (checkpoint := self._read(folder, to_answer=False)):
            return
        if not (isinstance(item, Model) and agree(checkpoint.digests, item.digests)):
            raise NotFoundError(f"What can be fetched as {folder.edition.repo} has other weights than the plan's.")
        folder.carrier.bring(wanted := extents(checkpoint, parts))
        if len(parts) == len(checkpoint.parts):
            with suppress(NotFoundError if whole else DownloadError):  # peers may have only what they run
                _bring_all(folder, list(filter(folder.held, folder.in_pieces())) if whole else wanted)

    def _read(self, folder: FetchingFolder, to_answer: bool) -> Checkpoint | None:
        """Reading is fetching. The weights come last, so a copy that can be opened has all of its small files."""
        if not (adapter := is_adapter(folder)) and not folder.gguf:
            with unless_encoder(folder, folder.edition.repo):
                read_spec(folder)
            if not find_template(folder) or not folder.has("generation_config.json"):
                _ask_the_hub_too(folder)
        options = self._files.tokenizer_options(folder.copy)
        options["trust_code"] &= to_answer  # a stage fetches the tokenizer, but only a gateway runs a model's code
        try:
            if not adapter or (find_template(folder) and has_tokenizer(folder)):
                open_tokenizer(folder, **options)
        except (ModelError, NotFoundError):
            if to_answer:
                raise
        if adapter:
            read_lora(folder)
            _bring_all(folder, folder.in_pieces())
            return None
        checkpoint = read_checkpoint(folder, allow_missing_shards=not self.uses_hub or not folder.edition.is_on_hub)
        folder.carrier.bring_little(sample_extents(checkpoint))
        return checkpoint

    def _by_name(self, name: ModelName, progress: Progress, sources: Sequence[str]) -> FetchingFolder:
        """A download that was begun goes on at its commit."""
        repo, problems = self._library.hub_repo(name), list[DownloadError]()
        offered = self._peers.offers([str(name)]) if self._peers and "peers" in sources else []
        for source in sources:
            if source == "peers" and (editions := [one for one in self._ranked(offered) if _parts_in(one, offered)]):
                return self._folder(editions[0], offered, progress, name.revision or "")
            if source == "hub" and repo:
                begun = next((copy for copy in self._library.find(name) if self._is_begun(copy, name)), None)
                wanted = replace(name, repo=begun.repo, revision=begun.commit) if begun else replace(name, repo=repo)
                try:
                    hub, edition = self._find_on_hub(wanted, progress)
                    return self._folder(edition, offered, progress, "" if begun else name.revision or "main", hub)
                except (NotFoundError, TransferError) as error:
                    problems.append(error)
        if problems:
            raise problems[0]
        raise NotFoundError(self._remedy(repo))

    def _is_begun(self, copy: Copy, name: ModelName) -> bool:
        """A config that some program left in the cache pins nothing."""
        folder = open_folder(copy.path)
        if not (copy.commit and (folder.gguf or any(map(is_weights, folder.names())))):
            return False
        if copy.refs or name.revision:
            return bool(name.revision) or "main" in copy.refs
        # A commit that no branch is known to point at may be one that a peer chose.
        return isinstance(folder, PartialFolder) and not self._files.trusts(copy)

    def _from_the_hub_alone(self, name: ModelName, progress: Progress) -> FetchingFolder:
        if not (self.uses_hub and self._library.hub_repo(name)):
            raise NotFoundError(
                f"The tokenizer of {name.repo} is code, which is never taken from a peer. "
                "Copy the model to this node, or allow `hub` in --sources."
            )
        folder = self._by_name(name, progress, ["hub"])
        for file in folder.from_peers():
            (folder.path / file).unlink()
        return folder

    def _by_content(self, item: Model | Adapter, parts: Collection[int], progress: Progress) -> FetchingFolder:
        digests = item.digests if isinstance(item, Model) else (item.fingerprint,)
        offered = self._peers.offers([str(name) for name in names_of(item)]) if self._peers else []
        offered = [one for one in offered if agree(one[0].digests, digests)]
        editions = self._ranked(offered)
        covering = [edition for edition in editions if _parts_in(edition, offered).issuperset(parts)]
        on_hub = [edition for edition in editions if self.uses_hub and edition.is_on_hub]
        first = [e for e in covering if e in on_hub or self._options.sources[0] == "peers" or not item.source]
        if chosen := [*first, *on_hub]:
            return self._folder(chosen[0], offered, progress)
        try:
            if not (self.uses_hub and item.source):
                raise NotFoundError(
                    f"No peer offers the files of {item.name}. Copy them here, or allow `hub` in --sources."
                )
            hub, edition = self._find_on_hub(ModelName.parse(item.source), progress)
            return self._folder(edition, offered, progress, hub=hub)
        except DownloadError:
            if not covering:
                raise
            return self._folder(covering[0], offered, progress)

    def _ranked(self, offered: Sequence[Offered]) -> list[Edition]:
        """Those that can be had whole, and of those the one that is begun here."""

        def rank(edition: Edition) -> tuple[bool, bool, bool]:
            own = [offer for offer, _ in offered if offer.edition.id == edition.id]
            whole = len(_parts_in(edition, offered)) == len(own[0].digests) or (self.uses_hub and edition.is_on_hub)
            is_begun = Folder(path_of(self._options.store, edition)).path.exists()
            return not whole, not any(offer.complete for offer in own), not is_begun

        return sorted({offer.edition.id: offer.edition for offer, _ in offered}.values(), key=rank)

    def _find_on_hub(self, name: ModelName, progress: Progress) -> tuple[Hub, Edition]:
        from download.hub import HubSource  # slow to import, and an offline node never needs it

        hub = HubSource.of(name, self._library.caches[0], progress)
        return hub, hub.edition

    def _folder(
        self, edition: Edition, offered: Sequence[Offered], progress: Progress, ref: str = "", hub: Hub | None = None
    ) -> FetchingFolder:
        if self.uses_hub and edition.is_on_hub and not hub:
            from download.hub import HubSource

            hub = HubSource(edition, self._library.caches[0], progress)
        own = [(offer, source) for offer, source in offered if offer.edition.id == edition.id]
        by_kind: dict[str, list[Source]] = {"peers": [source for _, source in own], "hub": [hub] if hub else []}
        copies = self._library.find(ModelName(edition.repo), aliases=False)
        supply = Supply(
            [source for kind in self._options.sources for source in by_kind[kind]],
            hub,
            [open_folder(copy.path) for copy in copies if (twin := hub_edition(copy)) and twin.id == edition.id],
            listed=any(offer.complete for offer, _ in own),
        )
        with on_disk(self._options.store):
            return FetchingFolder(prepare(self._options.store, edition, ref), supply, progress)

    def _remedy(self, repo: str | None) -> str:
        peers = "No peer has it either. " * self.uses_peers
        if repo is None:
            return f"{peers}Use a full Hub id (org/name), or name its folder with --model or --models-dir."
        return f"{peers}Copy it to a node, or allow `hub` in --sources."

    @contextmanager
    def _shown(self, progress: Progress) -> Iterator[None]:
        self._running.append(progress)
        try:
            yield
        finally:
            self._running.remove(progress)


def names_of(item: Model | Adapter) -> list[ModelName]:
    """Under which its copies may be found. The weights decide, not a file's name."""
    names = [item.name, item.source.partition("@")[0]] if item.source else [item.name]
    return [replace(ModelName.parse(name), variant=None) for name in names]


def agree(digests: Sequence[str], others: Sequence[str]) -> bool:
    """Wherever both are known."""
    return len(digests) == len(others) and all(a == b for a, b in zip(digests, others, strict=True) if a and b)


def _parts_in(edition: Edition, offered: Sequence[Offered]) -> set[int]:
    return {part for offer, _ in offered if offer.edition.id == edition.id for part in offer.parts}


def _ask_the_hub_too(folder: FetchingFolder) -> None:
    """For the two files whose absence from a peer's snapshot would change answers, and raise nothing."""
    with suppress(DownloadError), folder.doubting_the_peers():
        find_template(folder)
        folder.has("generation_config.json")


def _bring_all(folder: FetchingFolder, names: Collection[str]) -> None:
    folder.carrier.bring({name: [range(folder.size(name))] for name in names})
    folder.complete_cache()

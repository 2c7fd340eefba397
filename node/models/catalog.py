"""A gateway's side of a model: from the name in a request to a checked model, adapter and tokenizer.

Everything that configs and headers can show to be wrong is found here, before any memory is taken. The network
is used only for what is not on disk.
"""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import PureWindowsPath
from typing import Any

from download.errors import BadNameError, DownloadError, NotFoundError
from download.ggufs import parts_of
from download.library import ALIASES
from download.names import PRECISIONS, ModelName
from download.partial import PartialFolder, open_folder
from download.places import Copy
from download.progress import Progress
from inference.adapters.lora import Lora, declared_base, is_adapter
from inference.checkpoints.checkpoint import Checkpoint
from inference.errors import EncoderError, ModelError
from inference.spec import EncoderSpec
from inference.text.tokenizer import Tokenizer
from node.cluster.decision import Demand
from node.models.demand import demand_for, describe_adapter, with_adapters
from node.models.fetcher import Fetcher
from node.models.files import FILE_ERRORS, Files
from node.models.options import ModelOptions
from node.threads import stoppable

Download = Callable[[ModelName, Collection[Copy]], Copy]


@dataclass(frozen=True)
class OpenModel:
    name: ModelName  # as it was asked for
    copy: Copy  # of the weights, which for an adapter are its base's
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    end_tokens: frozenset[int]
    sampling_defaults: Mapping[str, Any]
    demand: Demand
    lora: Lora | None = None

    @property
    def warning(self) -> str:
        if self.tokenizer.template_origin:
            return ""
        return (
            f"{self.name} has no chat template, so chats use a plain User/Assistant form. "
            "If it is a base model, use its instruct version; else give one with --chat-template."
        )


@dataclass(frozen=True)
class Shelved:
    """A language model, with its tokenizer left unread."""

    copy: Copy
    checkpoint: Checkpoint
    demand: Demand


@dataclass(frozen=True)
class OpenEncoder:
    copy: Copy
    spec: EncoderSpec


class Catalog:
    def __init__(self, options: ModelOptions, files: Files, fetcher: Fetcher | None = None) -> None:
        self._options, self._library, self._files = options, options.library, files
        self._fetcher = fetcher if options.sources else None
        self._fetching: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)  # by repo

    async def open(self, name: ModelName, *, fetch: bool = True, whole: bool = True, loras: bool = False) -> OpenModel:
        """Unless `whole`, shards may be missing. With `loras`, the demand includes every --lora that is for it."""
        return await stoppable(str(name), lambda progress: self._open(name, progress if fetch else None, whole, loras))

    async def open_encoder(self, name: ModelName, *, fetch: bool = True) -> OpenEncoder:
        def look(progress: Progress) -> OpenEncoder:
            download = partial(self._fetcher.open_encoder, progress=progress) if fetch and self._fetcher else None
            copy = self._locate(name, self._files.encoder, download)
            return OpenEncoder(copy, self._files.encoder(copy))

        return await stoppable(str(name), look)

    async def resolve(self, text: str) -> ModelName:
        """An --alias comes first, then a model on this machine, then an --alias with a wildcard."""
        text, aliases = text.strip().removesuffix(":latest").removeprefix("hf.co/"), self._options.aliases
        base, _, tag = text.rpartition(":")
        if name := aliases.get(text.casefold()):
            return name
        if name := aliases.get(base.casefold()):
            return ModelName.parse(f"{replace(name, tag=None)}:{tag}")
        if name := next((aliases[alias] for alias in aliases if fnmatchcase(text.casefold(), alias)), None):
            with suppress(BadNameError):
                own = ModelName.parse(text)
                if own.repo in self._options.loras or len(await asyncio.to_thread(self._library.find, own)):
                    return own
            return name
        return ModelName.parse(text)

    async def on_disk(self) -> dict[str, Shelved | OpenEncoder]:
        """By name, every model that can run, and is here whole or as this node's share."""

        def look() -> dict[str, Shelved | OpenEncoder]:
            found: dict[str, Shelved | OpenEncoder] = {}
            for copy in (copy for copy in self._library.copies() if copy.name not in found):
                with suppress(*FILE_ERRORS):
                    try:
                        checkpoint = self._files.checkpoint(copy, True)
                        if not self._files.held_parts(copy):
                            continue
                        found[copy.name] = Shelved(
                            copy, checkpoint, demand_for(ModelName.parse(copy.name), checkpoint, copy)
                        )
                    except EncoderError:
                        found[copy.repo] = OpenEncoder(copy, self._files.encoder(copy))
            return found

        return await asyncio.to_thread(look)

    def _open(self, name: ModelName, progress: Progress | None, whole: bool, loras: bool) -> OpenModel:
        """Without `progress`, nothing is fetched."""

        def check(copy: Copy) -> None:
            if is_adapter(open_folder(copy.path)):
                self._files.lora(copy)
            else:
                self._files.checkpoint(copy, whole)
                self._files.tokenizer(copy)

        origin = self._options.loras.get(name.repo, name)
        download = partial(self._fetcher.open, progress=progress) if progress and self._fetcher else None
        copy = self._locate(origin, check, download)
        if not is_adapter(open_folder(copy.path)):
            if name.repo in self._options.loras:
                raise ModelError(f"{copy.path} is a whole model, not an adapter. Give it with --model, not --lora.")
            return self._with_loras(self._model(name, copy, whole)) if loras else self._model(name, copy, whole)

        base_name = self._base_of(copy, given=name.repo in self._options.loras)
        base_name = replace(base_name, tag=name.tag or origin.tag or base_name.tag)
        try:
            base_copy = self._locate(base_name, check, download)
        except FILE_ERRORS as error:
            raise type(error)(f"{name.repo} is an adapter for {base_name.repo}. {error}") from error
        base, lora = self._model(base_name, base_copy, whole), self._files.lora(copy)
        self._files.check_fits(lora, base.checkpoint, base_name.repo)
        tokenizer = self._files.adapted_tokenizer(copy, base_copy)
        demand = with_adapters(base.demand, [describe_adapter(copy, lora, base.checkpoint)])
        end_tokens = base.end_tokens | tokenizer.end_tokens
        defaults = {**base.sampling_defaults, **tokenizer.sampling_defaults}
        return OpenModel(name, base.copy, base.checkpoint, tokenizer, end_tokens, defaults, demand, lora)

    def _model(self, name: ModelName, copy: Copy, whole: bool) -> OpenModel:
        checkpoint, tokenizer = self._files.checkpoint(copy, whole), self._files.tokenizer(copy)
        demand = demand_for(name, checkpoint, copy)
        return OpenModel(name, copy, checkpoint, tokenizer, tokenizer.end_tokens, tokenizer.sampling_defaults, demand)

    def _with_loras(self, model: OpenModel) -> OpenModel:
        demand = model.demand
        for name in self._options.loras:
            with suppress(*FILE_ERRORS):  # it is reported under its own name
                adapted = self._open(ModelName(name), None, whole=False, loras=False)
                if adapted.copy == model.copy:
                    demand = with_adapters(demand, adapted.demand.model.adapters)
        return replace(model, demand=demand)

    def _locate(self, name: ModelName, check: Callable[[Copy], object], download: Download | None) -> Copy:
        """Requests that arrive together share one download."""
        with suppress(NotFoundError, BadNameError) if download else nullcontext():
            copy = self._find(name, check, None)
            if not (download and self._standing(copy, name)[0]):
                return copy
        with self._fetching[name.repo]:
            return self._find(name, check, download)

    def _standing(self, copy: Copy, name: ModelName) -> tuple[bool, bool]:
        """Whether to ask again what the name means, and whether the copy has no layers. The best has neither.

        Headers may be left from a request for another revision or variant, and a peer's own folder may be gone.
        """
        if isinstance(folder := open_folder(copy.path), PartialFolder):
            with suppress(*FILE_ERRORS):  # an adapter or an encoder is whole
                held = self._files.held_parts(copy)
                if not folder.edition.is_on_hub:
                    return len(held) < len(self._files.checkpoint(copy).parts), not held
                is_exact = (name.revision or "main" in copy.refs) and (name.variant or not copy.variant)
                return not (held or is_exact), not held
        return False, False

    def _find(self, name: ModelName, check: Callable[[Copy], object], download: Download | None) -> Copy:
        """The best copy that passes the check. Only absence is cured by a download; damage is for the owner to see."""
        copies, problems, ready = self._library.find(name), list[Exception](), dict[Copy, tuple[bool, bool]]()
        for copy in copies:
            try:
                check(copy)
            except FILE_ERRORS as error:
                is_fetched = copy.path.is_relative_to(self._options.store) and not isinstance(
                    error, NotFoundError | EncoderError
                )
                problems.append(type(error)(f"{error} `node rm {copy.name}` deletes it.") if is_fetched else error)
            else:
                ready[copy] = self._standing(copy, name)
                if not any(ready[copy]):
                    return copy
        if ready:
            if download and all(is_in_doubt for is_in_doubt, _ in ready.values()):
                with suppress(DownloadError):
                    check(copy := download(name, ready))
                    return copy
            return min(ready, key=ready.__getitem__)
        others = self._library.find(replace(name, variant=None)) if name.variant and not copies else []
        may_be_on_the_hub = download and parts_of(f"{name.variant}.gguf")[1]
        if others and not (may_be_on_the_hub or any(copy.variant for copy in others)):
            tags = ", ".join(f":{tag}" for tag in PRECISIONS)
            raise BadNameError(
                f":{name.variant} is not a precision, and {name.repo} has no GGUF files here. "
                f"Use one of {tags}, or none."
            )
        repo = self._library.hub_repo(name)
        if download and all(isinstance(problem, NotFoundError) for problem in problems):
            try:
                check(copy := download(name, ()))  # peers may have had only some of its shards
                return copy
            except NotFoundError as error:
                raise NotFoundError(
                    f"{problems[0] if problems else self._library.describe_miss(name)} {error}"
                ) from error
        raise problems[0] if problems else NotFoundError(f"{self._library.describe_miss(name)} {self._remedy(repo)}")

    def _remedy(self, repo: str | None) -> str:
        if repo is None:
            return "Use a full Hub id (org/name), or name its folder with --model or --models-dir."
        if not self._options.sources:
            return "The node is offline: copy the model there, or name its folder with --models-dir."
        return f"`node pull {repo}` fetches it, as does a request from the node's owner or with its API key."

    def _base_of(self, adapter: Copy, given: bool) -> ModelName:
        """The --model that its config names; else what it names, if that can run; else, for a --lora, the --model.

        Never an alias: an adapter fits the instruct version of its base just as well, and would answer wrongly.
        """
        declared = declared_base(open_folder(adapter.path))
        last_part = PureWindowsPath(declared).name  # which knows both kinds of slash
        name = next((ModelName(text) for text in (declared, last_part) if ModelName.is_repo(text)), None)
        models = [model for model in self._options.preload if not self._is_adapter(model)]
        with suppress(BadNameError):
            for copy in self._library.find(name, aliases=False) if name else ():
                with suppress(*FILE_ERRORS):
                    self._files.checkpoint(copy)
                    same = (model for model in models if self._library.find(model)[:1] == [copy])
                    return next(same, ModelName.parse(copy.name))
        if given and models:
            return next((m for m in models if m.repo.rpartition("/")[2].casefold() == last_part.casefold()), models[0])
        if name is None or name.repo.casefold() in ALIASES:
            raise NotFoundError(
                f"{adapter.repo} does not say which repo its base is. Serve it with --lora, and the base with --model."
            )
        return name

    def _is_adapter(self, name: ModelName) -> bool:
        with suppress(BadNameError):
            copies = self._library.find(name)
            return name.repo in self._options.loras or any(is_adapter(open_folder(copy.path)) for copy in copies)
        return False

"""The models that a node offers, as clients see them listed, and the one that it uses when none is named."""

import asyncio
import hashlib
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from api.errors import Failure, Kind
from api.service import MAY_DOWNLOAD, Card
from download.folder import Folder
from download.names import ModelName
from download.partial import open_folder
from download.places import Copy
from inference.spec import Precision
from node.cluster.survey import Survey
from node.cluster.values import Blueprint
from node.failures import EXPECTED
from node.gateway.models import Models
from node.gateway.preload import Preloader
from node.models.catalog import OpenEncoder, OpenModel, Shelved
from node.models.inventory import Entry
from node.settings import STARTER_MODEL
from node.threads import in_background
from node.transport.files import PeerFiles
from partitioning.planner import choose_context, wanted_context

_PEERS_S = 5


class Shelf:
    def __init__(
        self,
        models: Models,
        preloader: Preloader,
        aliases: Mapping[str, ModelName],
        context: int | None,
        peers: PeerFiles | None,
    ):
        """`peers` is None if this node takes no files from them."""
        self._peers = peers
        self._models, self._directory, self._catalog = models, models.directory, models.catalog
        self._preloader, self._aliases, self._context = preloader, aliases, context

    async def cards(self) -> list[Card]:
        """Loaded models, those on disk here and on peers, each --lora and --alias. No tokenizer is opened."""
        running, on_disk, elsewhere = await asyncio.gather(self._running(), self._catalog.on_disk(), self._elsewhere())
        stored = await asyncio.to_thread(lambda: {name: self._card(name, one) for name, one in on_disk.items()})
        stored |= {entry.id: _of_entry(entry) for entry in elsewhere if entry.id not in stored}

        def card_of(name: str) -> Card:
            return stored.get(name) or stored.get(name.rpartition(":")[0]) or Card(name)

        cards = [_as_loaded(replace(card_of(b.model.name), name=b.model.name), b) for b in running]
        cards += [*stored.values(), *map(Card, self._preloader.sound_loras())]
        cards += [replace(card_of(str(to)), name=name, loaded_bytes=0) for name, to in self._aliases.items()]
        unique: dict[str, Card] = {}
        for card in sorted(cards, key=lambda card: card.embeds):  # many programs chat with the first
            unique.setdefault(card.name, card)
        return [card for card in unique.values() if "*" not in card.name]

    async def describe(self, text: str) -> Card:
        name = await self._catalog.resolve(text)
        try:
            model = await self._models.open(name, fetch=False)
        except EXPECTED:
            if entry := next((one for one in await self._elsewhere() if one.id == str(replace(name, tag=None))), None):
                return replace(_of_entry(entry), name=text)
            raise
        card = await asyncio.to_thread(self._card, text, model)
        if isinstance(model, OpenEncoder):
            return card
        reasons, infill = await asyncio.to_thread(lambda: (model.tokenizer.reasons, model.tokenizer.infill))
        card = replace(card, reasons=reasons, infills=infill is not None)
        blueprint = next((b for b in await self._running() if b.model.key == model.demand.model.key), None)
        return _as_loaded(card, blueprint) if blueprint else card

    async def default_model(self) -> str:
        """The one last used, else the first --model, else the largest chat model on disk that one node holds.

        With none on this disk, a peer's.
        """
        if running := await self._running():
            return running[0].model.name
        on_disk = await self._catalog.on_disk()
        for name in self._preloader.names:
            if not isinstance(on_disk.get(name.repo), OpenEncoder):
                return str(name)
        room_bytes = max(node.memory_bytes for node in self._directory.nodes())
        costs = {name: model.demand.costs for name, model in on_disk.items() if isinstance(model, Shelved)}
        sizes = {name: one.total_bytes(wanted_context(one, None)) for name, one in costs.items()}
        ranked = _by_size(sizes, room_bytes)
        for text in ranked:
            with suppress(*EXPECTED):
                if not (await self._catalog.open(ModelName.parse(text), fetch=False)).warning:
                    return text
        if ranked:
            return ranked[0]
        if chats := [entry for entry in await self._elsewhere() if entry.kind == "chat"]:
            return _by_size({entry.id: entry.choices[0].memory_bytes for entry in chats}, room_bytes)[0]
        raise _none_here(STARTER_MODEL)

    async def default_encoder(self) -> str:
        for name, model in (await self._catalog.on_disk()).items():
            if isinstance(model, OpenEncoder):
                return name
        for entry in await self._elsewhere():
            if entry.kind == "embedding":
                return entry.id
        raise _none_here("sentence-transformers/all-MiniLM-L6-v2")

    async def _elsewhere(self) -> list[Entry]:
        """What this caller could have a peer supply. A list of models does not wait long for a peer's disk."""
        if self._peers and MAY_DOWNLOAD.get():
            with suppress(TimeoutError):
                held = await asyncio.wait_for(in_background(self._peers.inventories), _PEERS_S)
                return [
                    entry for _, entry in held if not entry.problem and (entry.choices or entry.kind == "embedding")
                ]
        return []

    async def _running(self) -> list[Blueprint]:
        return [deployment.blueprint for deployment in (await Survey.take(self._directory)).running()]

    def _card(self, name: str, model: Shelved | OpenModel | OpenEncoder) -> Card:
        card = _of_files(name, model.copy)
        if isinstance(model, OpenEncoder):
            encoder = model.spec
            loaded_bytes = encoder.weight_bytes * self._models.encoders.is_loaded(model)
            card = replace(card, family=encoder.family, context=encoder.max_tokens, width=encoder.dimensions)
            return replace(card, embeds=True, precision="f32", loaded_bytes=loaded_bytes)
        spec, costs = model.checkpoint.spec, model.demand.costs
        devices = [device for node in self._directory.nodes() for device in node.devices()]
        return replace(
            card,
            family=spec.family,
            format="gguf" if Folder(model.copy.path).gguf else "safetensors",
            precision=_precision(model.demand.model.precision, model.checkpoint.format),
            parameters=sum(math.prod(tensor.shape) for tensor in model.checkpoint.tensors.values()),
            context=choose_context(devices, costs, self._context) or wanted_context(costs, self._context),
            width=spec.hidden,
        )


def _by_size(sizes: Mapping[str, int], room_bytes: int) -> list[str]:
    """The largest that fit, then the smallest that do not."""
    return sorted(sizes, key=lambda name: -sizes[name] if sizes[name] <= room_bytes else sizes[name])


def _of_entry(entry: Entry) -> Card:
    return Card(
        entry.id,
        embeds=entry.kind == "embedding",
        format="gguf" if entry.format.startswith("GGUF") else "safetensors",
        context=entry.choices[0].context if entry.choices else 0,
        size_bytes=entry.size_bytes,
        digest=hashlib.sha256(f"{entry.id} {entry.size_bytes}".encode()).hexdigest(),
    )


def _of_files(name: str, copy: Copy) -> Card:
    files = sorted(open_folder(copy.path).stamp())
    return Card(
        name,
        digest=hashlib.sha256(repr(files).encode()).hexdigest(),
        size_bytes=sum(size for _, size, _ in files),
        modified_at=max((changed_ns for _, _, changed_ns in files), default=0) / 1e9,
    )


def _as_loaded(card: Card, blueprint: Blueprint) -> Card:
    loaded_bytes = sum(stage.memory_bytes for stage in blueprint.plan.stages)
    return replace(
        card,
        precision=_precision(blueprint.model.precision, card.precision),
        context=blueprint.plan.context,
        loaded_bytes=loaded_bytes,
    )


def _precision(held: Precision, stored: str) -> str:
    return stored.removeprefix("GGUF, ").partition(" and ")[0] if held is Precision.STORED else held


def _none_here(example: str) -> Failure:
    return Failure(
        Kind.NOT_FOUND, f"No model was named and none is on this node. Name one, such as {example}.", "model"
    )

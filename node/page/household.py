"""What the page asks of a node."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import asdict, replace

from api.errors import Failure, Kind
from api.service import MAY_DOWNLOAD
from download.partial import open_folder
from download.places import Copy
from inference.text.chat import Json
from node.failures import as_failures
from node.gateway.gateway import Gateway
from node.gateway.models import Models
from node.models.catalog import OpenEncoder
from node.models.inventory import ENCODER, Entry, choices_of, listed
from node.models.options import ModelOptions
from node.page.errands import Errands
from node.page.starters import starters_for
from node.page.typesetter import Typesetter
from node.presence import Presence
from node.settings import Settings
from node.threads import in_background
from node.transport.files import PeerFiles

log = logging.getLogger("hearth")

_LETTING_GO_S = 0.3  # for a driver on another node to learn that a load is no longer waited for


class Household:
    """Implements `api.page.home.Home`."""

    def __init__(
        self,
        gateway: Gateway,
        models: Models,
        presence: Presence,
        peers: PeerFiles,
        inventory: Callable[[], dict[Copy, Entry]],
        urls: Callable[[], list[str]],
        options: ModelOptions,
        settings: Settings,
    ) -> None:
        self._gateway, self._models, self._presence, self._peers = gateway, models, presence, peers
        self._inventory, self._urls, self._options, self._settings = inventory, urls, options, settings
        self._errands, self._typesetter = Errands(), Typesetter()

    @property
    def urls(self) -> list[str]:
        return self._urls()[1:]

    async def cluster(self) -> Json:
        return await self._gateway.cluster(self._errands.waiting)

    async def models(self) -> Json:
        nodes = self._models.directory.nodes()
        here, elsewhere = await asyncio.gather(in_background(self._inventory), in_background(self._peers.inventories))
        rows: dict[str, Json] = {}
        for row in sorted(listed(here, nodes[0].name, elsewhere), key=lambda row: bool(row["problem"])):
            rows.setdefault(row["id"], {key: value for key, value in row.items() if key != "path"})
        hub = MAY_DOWNLOAD.get() and not self._options.offline
        starters = starters_for(sum(node.memory_bytes for node in nodes), rows) if hub else []
        names = [name for name in [*self._options.aliases, *self._options.loras] if "*" not in name]
        return {"models": list(rows.values()), "names": names, "starters": list(map(asdict, starters)), "hub": hub}

    async def examine(self, name: str) -> Json:
        with as_failures():
            resolved = await self._models.catalog.resolve(name)
            model = await self._models.open(resolved)
        size_bytes = await in_background(lambda: sum(size for _, size, _ in open_folder(model.copy.path).stamp()))
        entry = Entry(str(replace(resolved, tag=None)), size_bytes, 0, ENCODER, kind="embedding")
        if not isinstance(model, OpenEncoder):
            devices = [device for node in self._models.directory.nodes() for device in node.devices()]
            choices = await in_background(lambda: choices_of(model.checkpoint, devices, self._settings.context))
            entry = replace(entry, format=model.checkpoint.format, kind="chat", choices=choices)
        return asdict(entry) | {"nodes": [], "tag": resolved.tag}

    async def load(self, name: str, spread: bool | None) -> None:
        name = await self._resolved(name)
        await self._errands.start(name, lambda: self._gateway.load(name, spread))

    async def unload(self, name: str) -> None:
        if await self._errands.end(name := await self._resolved(name)):
            await asyncio.sleep(_LETTING_GO_S)
            try:
                await self._gateway.unload(name)
            except Failure as failure:
                if failure.kind is Kind.BUSY:  # any other says that it never got as far as a plan
                    raise
        else:
            await self._gateway.unload(name)

    async def invite(self, caller: str) -> Json:
        self._note_pairing(f"The page at {caller} asks for an invite to this cluster.")
        with as_failures():
            return await self._presence.invite()

    async def join(self, code: str, peer: str | None, caller: str) -> None:
        self._note_pairing(f"The page at {caller} asks this node to join another cluster.")
        with as_failures():
            await self._presence.join(code, peer)

    async def markdown(self, text: str) -> Json:
        return await self._typesetter.render(text)

    async def aclose(self) -> None:
        await asyncio.gather(self._errands.aclose(), self._typesetter.aclose())

    async def _resolved(self, name: str) -> str:
        with as_failures():
            return str(await self._models.catalog.resolve(name))

    def _note_pairing(self, news: str) -> None:
        if self._settings.no_page_pairing:
            raise Failure(Kind.FORBIDDEN, "This node does not pair from its page. Use `node invite` and `node join`.")
        log.info("%s", news)

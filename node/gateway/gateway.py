"""What the HTTP layer asks of a node."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any

from api.errors import Failure, Kind
from api.service import Card, Embeddings, Event, Pulled, Request, Started
from inference.text.chat import Chat
from node.cluster.keeper import Keeper
from node.cluster.replay import tokens_of, too_long
from node.cluster.survey import Survey
from node.cluster.values import State
from node.failures import as_failures
from node.gateway.admission import Admission
from node.gateway.answering import events_of
from node.gateway.asking import ask, prompt_of
from node.gateway.models import Models
from node.gateway.preload import Preloader
from node.gateway.shelf import Shelf
from node.metrics import Metrics, Record
from node.models.catalog import OpenModel
from node.overview import overview
from node.transport.directory import NetworkDirectory
from partitioning.plan import Plan

log = logging.getLogger("hearth")

_MOST_COUNTED = 500_000  # tokens; more would take gigabytes
_PROGRESS_EVERY_S = 0.25


class Gateway:
    """Implements `api.service.Service`."""

    def __init__(
        self, directory: NetworkDirectory, models: Models, shelf: Shelf, preloader: Preloader, keeper: Keeper
    ) -> None:
        self._directory, self._models, self._catalog, self._shelf = directory, models, models.catalog, shelf
        self._preloader, self._keeper, self._metrics = preloader, keeper, Metrics()
        self._warned: set[str] = {""}
        self.admission = Admission(directory.own.name)

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        with self._metrics.request() as record, self.admission.admitted(), as_failures():
            async with aclosing(self._answer(request, record)) as events:
                while True:
                    async with self.admission.endable():
                        event = await anext(events, None)
                    if event is None:
                        return
                    yield event

    async def _answer(self, request: Request, record: Record) -> AsyncGenerator[Event, None]:
        name, model = await self._open(request)
        question = await asyncio.to_thread(ask, request, model)
        demand = await self._models.demand_of(model)
        warning = model.warning if isinstance(request.prompt, Chat) else ""
        for news in {warning, model.checkpoint.note and f"{name}: {model.checkpoint.note}"} - self._warned:
            self._warned.add(news)
            log.warning("%s", news)
        async with aclosing(tokens_of(self._models.placement, demand, question.request, question.lexicon)) as tokens:
            await anext(tokens)  # a driver has accepted it
            record.model, record.prompt_tokens = demand.model.name, question.request.prompt_length
            yield Started(name, record.prompt_tokens, warning)
            async with aclosing(events_of(tokens, request, question, model.tokenizer, record)) as events:
                async for event in events:
                    yield event

    async def count_tokens(self, request: Request) -> int:
        async with self._task():
            _, model = await self._open(request)
            limit = max(_MOST_COUNTED, model.demand.costs.max_context)
            tokens, _ = await asyncio.to_thread(prompt_of, request, model.tokenizer, limit)
            if len(tokens) > limit:
                raise too_long(len(tokens), model.demand.costs.max_context, "It is too long even to count.")
            return len(tokens)

    async def embed(self, name: str | None, texts: Sequence[str], truncate: bool) -> Embeddings:
        async with self._task():
            name = name or await self._shelf.default_encoder()
            encoder = await self._models.open_encoder(await self._catalog.resolve(name))
            return Embeddings(name, *await self._models.encoders.embed(encoder, texts, truncate))

    async def models(self) -> list[Card]:
        return await self._shelf.cards()

    async def describe(self, name: str) -> Card:
        with as_failures():
            return await self._shelf.describe(name)

    async def pull(self, name: str) -> AsyncGenerator[Pulled, None]:
        with as_failures():
            resolved = await self._catalog.resolve(name)
        work, last = asyncio.create_task(self.fetch(name, for_cluster=False)), None
        try:
            while not (await asyncio.wait([work], timeout=_PROGRESS_EVERY_S))[0]:
                if own := [one for one in self._models.holdings.transfers() if one.model == str(resolved)]:
                    yield (last := Pulled(max(one.done_bytes for one in own), max(one.total_bytes for one in own)))
            work.result()
            if last:
                yield Pulled(last.total_bytes, last.total_bytes)
        finally:
            work.cancel()

    async def fetch(self, name: str, for_cluster: bool) -> Plan | None:
        async with self._task():
            return await self._models.pull(await self._catalog.resolve(name), for_cluster)

    async def load(self, name: str | None, spread: bool | None = None) -> None:
        async with self._task():
            resolved = await self._catalog.resolve(name or await self._shelf.default_model())
            await self._models.load(resolved, spread=spread)

    async def unload(self, name: str | None) -> None:
        async with self._task():
            await self._models.unload(await self._catalog.resolve(name or await self._shelf.default_model()))

    async def cluster(self, also_waiting: Mapping[str, Failure | None] | None = None) -> dict[str, Any]:
        survey = await Survey.take(self._directory)
        return overview(
            self._directory, survey, {**self._keeper.waiting, **self._preloader.waiting, **(also_waiting or {})}
        )

    async def metrics(self) -> bytes:
        return self._metrics.render(self._directory.nodes(), await self._directory.host.status())

    async def trouble(self) -> str | None:
        """A node is well while any model answers. It is not ill for having lost a peer that no --model needs."""
        deployments = (await Survey.take(self._directory)).deployments()
        if self.admission.closing:
            return self.admission.closing.message
        if any(deployment.state is State.READY for deployment in deployments):
            return None
        owed = self._keeper.pinned
        lost = [f for name, f in self._keeper.waiting.items() if name in owed or f.kind is Kind.WORKER_LOST]
        failures = [*(deployment.failure for deployment in deployments), *self._preloader.waiting.values(), *lost]
        return next((f.message for f in failures if f and f.kind not in (Kind.PLAN_LOST, Kind.DOES_NOT_FIT)), None)

    async def _open(self, request: Request) -> tuple[str, OpenModel]:
        name = request.model or await self._shelf.default_model()
        return name, await self._models.open_language_model(await self._catalog.resolve(name))

    @asynccontextmanager
    async def _task(self) -> AsyncIterator[None]:
        with self.admission.admitted(), as_failures():
            async with self.admission.endable():
                yield

"""The node that got a request: it turns the prompt into tokens, finds them a driver, and turns the answer into text."""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from typing import Any

from api import limits
from api.errors import Failure, Kind
from api.service import Chat, Event, Finished, Request, Started, Text
from download.names import ModelName
from inference.request import Finish, Sampling, Token, TokenRequest
from inference.text.stream import Detokenizer, StopFilter
from node.cluster.keeper import Keeper
from node.cluster.placement import Placement
from node.cluster.replay import tokens_of, too_long
from node.cluster.survey import Survey
from node.cluster.values import State
from node.failures import EXPECTED, as_failure
from node.metrics import Metrics, Record
from node.models.catalog import Catalog, OpenModel
from node.models.drafts import Drafts
from node.models.pooling import open_in_cluster
from node.overview import overview
from node.preload import Preloader
from node.settings import STARTER_MODEL
from node.transport.directory import NetworkDirectory
from partitioning.planner import wanted_context

log = logging.getLogger("hearth")


class Gateway:
    """Implements `api.service.Service`."""

    def __init__(
        self,
        directory: NetworkDirectory,
        catalog: Catalog,
        drafts: Drafts,
        placement: Placement,
        preloader: Preloader,
        keeper: Keeper,
    ) -> None:
        self._directory, self._catalog, self._drafts = directory, catalog, drafts
        self._placement, self._preloader, self._metrics = placement, preloader, Metrics()
        self._warned: set[str] = {""}
        self._keeper, self._requests, self.idle = keeper, 0, asyncio.Event()
        self._waits: set[asyncio.Timeout] = set()
        self._end_at: float | None = None
        self._closing: Failure | None = None
        self.idle.set()

    def refuse_new_requests(self) -> None:
        self._closing = Failure(
            Kind.UNAVAILABLE, f"{self._directory.own.name} is stopping. Send the request to another node."
        )

    def end_running_requests(self) -> None:
        self._end_at = asyncio.get_running_loop().time()
        for wait in self._waits:
            wait.reschedule(self._end_at)

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        with self._metrics.request() as record, self._admitted():
            async with aclosing(self._answer(request, record)) as events:
                while event := await self._next(events):
                    yield event

    async def _next(self, events: AsyncGenerator[Event, None]) -> Event | None:
        """A wait for a load, a prompt or a replay can be ended too."""
        try:
            async with asyncio.timeout_at(self._end_at) as wait:
                self._waits.add(wait)
                return await anext(events, None)
        except TimeoutError:
            if self._closing and wait.expired():
                raise self._closing from None
            raise
        finally:
            self._waits.discard(wait)

    @contextmanager
    def _admitted(self) -> Iterator[None]:
        if self._closing:
            raise self._closing
        if self._requests >= limits.REQUESTS:
            raise Failure(
                Kind.OVERLOADED, f"{limits.REQUESTS} requests are running or waiting here. Try again shortly."
            )
        self._requests += 1
        self.idle.clear()
        try:
            yield
        finally:
            self._requests -= 1
            if not self._requests:
                self.idle.set()

    async def _answer(self, request: Request, record: Record) -> AsyncGenerator[Event, None]:
        try:
            name = ModelName.parse(request.model or await self._default_model())
            model = await open_in_cluster(self._catalog, self._directory, name)
            asked = await asyncio.to_thread(_in_tokens, request, model)
            demand = await self._drafts.demand_of(model)
        except EXPECTED as error:
            raise as_failure(error) from error

        is_chat = isinstance(request.prompt, Chat)
        warning = model.warning if is_chat else ""
        if warning not in self._warned:
            self._warned.add(warning)
            log.warning("%s", warning)
        # A completion continues its prompt, so its first token may bring a space. A chat's answer starts afresh.
        text = Detokenizer(model.tokenizer.decode, () if is_chat else asked.tokens)
        stops = StopFilter([*request.stop, *(model.tokenizer.chat_stops if is_chat else ())])

        def text_of(token: Token) -> str:
            try:
                piece = "" if token.finish is Finish.STOP else stops.push(text.push(token.id))
                return piece + stops.push(text.flush()) + stops.flush() if token.finish else piece
            except EXPECTED as error:
                raise as_failure(error) from error

        async with aclosing(tokens_of(self._placement, demand, asked)) as tokens:
            async for token in tokens:
                if token is None:
                    record.model, record.prompt_tokens = demand.model.name, asked.prompt_length
                    yield Started(str(model.name), asked.prompt_length, warning)
                    continue
                record.count(token)
                piece = text_of(token) if model.tokenizer.in_process else await asyncio.to_thread(text_of, token)
                if piece:
                    yield Text(piece)
                if finish := Finish.STOP if stops.stopped else token.finish:
                    break
            else:
                raise Failure(Kind.INTERNAL, "The driver ended the answer without saying why. Try again.")
        record.outcome = finish
        yield Finished(finish, record.completion_tokens, record.cached_tokens)

    async def models(self) -> list[str]:
        running = [deployment.blueprint.model for deployment in (await Survey.take(self._directory)).running()]
        on_disk = [demand.model for demand in await self._catalog.on_disk()]
        return list(dict.fromkeys([*(model.name for model in [*running, *on_disk]), *self._preloader.sound_loras()]))

    async def cluster(self) -> dict[str, Any]:
        survey = await Survey.take(self._directory)
        return overview(self._directory, survey, self._keeper.waiting | self._preloader.waiting)

    async def metrics(self) -> bytes:
        return self._metrics.render(self._directory.nodes(), await self._directory.host.status())

    async def trouble(self) -> str | None:
        """A node is well while any model answers. It is not ill for having lost a peer that no --model needs."""
        deployments = (await Survey.take(self._directory)).deployments()
        if self._closing:
            return self._closing.message
        if any(deployment.state is State.READY for deployment in deployments):
            return None
        owed = set(map(str, self._preloader.names))
        lost = [f for name, f in self._keeper.waiting.items() if name in owed or f.kind is Kind.WORKER_LOST]
        failures = [*(deployment.failure for deployment in deployments), *self._preloader.waiting.values(), *lost]
        return next((f.message for f in failures if f and f.kind not in (Kind.PLAN_LOST, Kind.DOES_NOT_FIT)), None)

    async def _default_model(self) -> str:
        """The one last used, else the first --model, else the largest chat model on disk that one node holds."""
        if running := (await Survey.take(self._directory)).running():
            return running[0].blueprint.model.name
        if self._preloader.names:
            return str(self._preloader.names[0])
        room_bytes = max(node.memory_bytes for node in self._directory.nodes())
        sizes = {
            d.model.name: d.costs.total_bytes(wanted_context(d.costs, None)) for d in await self._catalog.on_disk()
        }
        ranked = sorted(sizes, key=lambda name: -sizes[name] if sizes[name] <= room_bytes else sizes[name])
        for name in ranked:
            with suppress(*EXPECTED):
                if not (await self._catalog.open(ModelName.parse(name), fetch=False)).warning:
                    return name
        if ranked:
            return ranked[0]
        raise Failure(
            Kind.NOT_FOUND, f"No model was named and none is on this node. Name one, such as {STARTER_MODEL}.", "model"
        )


def _in_tokens(request: Request, model: OpenModel) -> TokenRequest:
    tokenizer, context = model.tokenizer, model.demand.costs.max_context
    prompt: Sequence[int]
    if isinstance(request.prompt, Chat):
        prompt = tokenizer.encode_chat(request.prompt.messages, context)
    else:
        prompt = tokenizer.encode(request.prompt, context) if isinstance(request.prompt, str) else request.prompt
    if not prompt:
        raise Failure(Kind.INVALID, "The prompt is empty. Give the model something to continue.", "prompt")
    if not 0 <= min(prompt) <= max(prompt) < model.checkpoint.spec.vocabulary:
        raise Failure(
            Kind.INVALID, f"This model's token ids run from 0 to {model.checkpoint.spec.vocabulary - 1}.", "prompt"
        )
    if len(prompt) >= context:
        raise too_long(len(prompt), context, "Shorten it.")
    sampling = Sampling(**{"seed": secrets.randbits(64), **model.sampling_defaults, **request.sampling})
    max_length = min(len(prompt) + (request.max_tokens or context), context)
    adapter = model.lora.fingerprint if model.lora else ""
    return TokenRequest(tuple(prompt), len(prompt), max_length, model.end_tokens, sampling, adapter)

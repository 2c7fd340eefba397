"""The owner of a plan. It loads the stages, keeps their leases, and turns requests into steps and steps into tokens."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from api.errors import Failure, Kind
from inference.request import Draw, Lexicon, Sampling, Token, TokenRequest
from inference.scheduler import Scheduler
from inference.speculation.guesser import Guesser
from inference.step import Step, pages_for
from node.cluster.peer import Directory, Worker
from node.cluster.shortages import OutOfMemory
from node.cluster.stage import Stage
from node.cluster.values import Deployment, Hop, State, Tally
from node.failures import as_failure
from partitioning import plan

RENEW_S = 1.0
_LEAST_CACHE_TOKENS = 8192
_FIRST_TOKEN = TokenRequest((0,), 1, 2, frozenset(), Sampling(temperature=0))


class Driver:
    def __init__(self, stage: Stage, directory: Directory) -> None:
        self.blueprint, self._stage, self._directory = stage.blueprint, stage, directory
        self._plan = stage.blueprint.plan
        self._nodes = self._plan.one_stage_a_node
        self._guesser = Guesser() if stage.blueprint.wishes.speculate else None
        pages, cache_pages = (
            pages_for(self._plan.kv_tokens),
            pages_for(max(2 * self._plan.context, _LEAST_CACHE_TOKENS)),
        )
        self._scheduler = Scheduler(
            pages,
            len(self._plan.stages),
            self._guesser,
            cache_pages,
            slots=self._plan.slots,
            traits=stage.blueprint.model.traits,
        )
        self._tally = Tally(stage_s=(0.0,) * len(self._plan.stages))
        self._listeners: dict[int, asyncio.Queue[Token | Failure]] = {}  # by sequence
        self._under_way: dict[int, asyncio.Future[Hop]] = {}  # by step
        self._lessons: dict[str, asyncio.Task[None]] = {}  # by lexicon
        self._news, self._settled = asyncio.Event(), asyncio.Event()
        self._requests, self._last_used = 0, asyncio.get_running_loop().time()
        self.failure: Failure | None = None
        self._work = asyncio.create_task(self._run())
        self.task = asyncio.create_task(self._release_afterwards())

    def deployment(self) -> Deployment:
        state = State.FAILED if self.failure else State.READY if self._settled.is_set() else State.LOADING
        idle_s = 0 if self._requests else asyncio.get_running_loop().time() - self._last_used
        return Deployment(self.blueprint, state, self.failure, self._requests, idle_s, self._tally)

    def stop(self, failure: Failure) -> None:
        """End every request with `failure`. `task` finishes when every stage's memory is free."""
        if self.failure is None:
            self.failure, self._last_used = failure, asyncio.get_running_loop().time()
            self._settled.set()
            for task in (self._work, *self._lessons.values()):
                task.cancel()
            for listener in self._listeners.values():
                listener.put_nowait(failure)

    async def learn(self, lexicon: Lexicon) -> None:
        """In a task of its own: cancelling a call to the worker would end the worker."""

        async def lesson() -> None:
            with suppress(Failure):  # the request that needs it then fails, or is replayed
                await (await self._stage.load()).learn(lexicon)

        with self._in_use():
            await self._until_ready()
            if lexicon.id not in self._lessons:
                self._lessons[lexicon.id] = asyncio.create_task(lesson())
            await asyncio.wait([self._lessons[lexicon.id]])

    async def generate(self, request: TokenRequest) -> AsyncGenerator[Token | None, None]:
        """A request that is already at its greatest length just waits for the model."""
        if not 0 < request.prompt_length <= len(request.tokens) <= request.max_length <= self._plan.context:
            raise Failure(Kind.INVALID, f"The request does not fit the plan's context of {self._plan.context} tokens.")
        with self._in_use():
            await self._until_ready()
            yield None
            if len(request.tokens) < request.max_length:
                sequence = self._submit(request)
                try:
                    while (token := await self._next_token(sequence)).finish is None:
                        yield token
                    yield token
                finally:
                    self._withdraw(sequence)

    def take_back(self, hop: Hop) -> None:
        if (trip := self._under_way.get(hop.step.id)) and not trip.done():
            trip.set_result(hop)

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            self._last_used = asyncio.get_running_loop().time()

    async def _until_ready(self) -> None:
        await self._settled.wait()
        if self.failure:
            raise self.failure

    def _submit(self, request: TokenRequest) -> int:
        if self.failure:
            raise self.failure
        sequence = self._scheduler.add(request)
        self._listeners[sequence] = asyncio.Queue()
        self._news.set()
        return sequence

    async def _next_token(self, sequence: int) -> Token:
        result = await self._listeners[sequence].get()
        if isinstance(result, Failure):
            raise result
        return result

    def _withdraw(self, sequence: int) -> None:
        self._scheduler.remove(sequence)
        del self._listeners[sequence]
        self._news.set()

    async def _run(self) -> None:
        name = self.blueprint.model.name
        try:
            async with asyncio.TaskGroup() as group:
                for stage in self._nodes:
                    group.create_task(self._keep_lease(stage))
                loads = [group.create_task(self._load(stage)) for stage in self._nodes]
                await asyncio.gather(*loads)
                group.create_task(self._schedule(await self._stage.load(), group))
                sequence = self._submit(_FIRST_TOKEN)
                await self._next_token(sequence)
                self._withdraw(sequence)
                self._last_used = asyncio.get_running_loop().time()
                self._settled.set()
        except Exception as error:  # noqa: BLE001
            if isinstance(cause := as_failure(error), OutOfMemory):  # in the head; a stage reports its own
                self._stage.ran_out(cause)
            self.stop(Failure(cause.kind, f"{name} stopped. {cause.message}"))

    async def _load(self, stage: plan.Stage) -> None:
        await self._directory.peer(stage.node_id, stage.node_name).load(self._plan.id)

    async def _keep_lease(self, stage: plan.Stage) -> None:
        while True:
            await self._directory.peer(stage.node_id, stage.node_name).renew(self._plan.id)
            await asyncio.sleep(RENEW_S)

    async def _release_afterwards(self) -> None:
        async def release(stage: plan.Stage) -> None:
            with suppress(Failure):  # a lease that cannot be released expires
                await self._directory.peer(stage.node_id, stage.node_name).release(self._plan.id)

        await asyncio.wait([self._work])
        await asyncio.gather(*map(release, self._nodes))

    async def _schedule(self, worker: Worker, group: asyncio.TaskGroup) -> None:
        """Keep every stage at work, where there is that much to do."""
        while True:
            await self._news.wait()
            self._news.clear()
            if self.blueprint.draft:
                await self._draft(worker)
            while len(self._under_way) < self._scheduler.depth and (work := self._scheduler.schedule()):
                step, draws = work
                self._under_way[step.id] = asyncio.get_running_loop().create_future()
                self._stage.inbox.put_nowait(Hop(self._plan.id, 0, step))
                group.create_task(self._finish_step(worker, step, draws, asyncio.get_running_loop().time()))

    async def _draft(self, worker: Worker) -> None:
        """With several streams there is no idle arithmetic for a draft model to use."""
        guesser, sequence, now = self._guesser, self._scheduler.lone_stream(), asyncio.get_running_loop().time
        if guesser and sequence and (count := guesser.draft_length(sequence)):
            start = now()
            guesser.drafted(sequence, *await worker.draft(sequence.tokens, count))
            self._tally = replace(self._tally, draft_s=self._tally.draft_s + now() - start)

    async def _finish_step(self, worker: Worker, step: Step, draws: list[Draw], sent_at: float) -> None:
        hop, now = await self._under_way[step.id], asyncio.get_running_loop().time
        try:
            if hop.error:
                raise Failure(Kind.INTERNAL, hop.error)
            back_at, drawn = now(), await worker.sample(hop.step, draws) if draws else []
            if sum(len(draw.tokens) > draw.prompt_length for draw in draws) == len(step.segments):
                self._count(hop, drawn, back_at - sent_at, now() - back_at)
            for sequence, tokens in self._scheduler.complete(step, drawn).items():
                for token in tokens:
                    self._listeners[sequence].put_nowait(token)
        except Failure as failure:
            if failure.kind.needs_new_plan:
                raise
            for segment in step.segments:  # only the requests in this step are affected
                self._scheduler.remove(segment.sequence)
                if listener := self._listeners.get(segment.sequence):
                    listener.put_nowait(failure)
        del self._under_way[step.id]
        self._news.set()

    def _count(self, hop: Hop, drawn: list[list[Token]], ring_s: float, head_s: float) -> None:
        if self._guesser:
            self._guesser.costs.observe(hop.step.rows, ring_s + head_s)
        old, tokens = self._tally, sum(map(len, drawn))
        self._tally = replace(
            old,
            stage_s=tuple(map(sum, zip(old.stage_s, hop.stage_s, strict=True))),
            steps=old.steps + 1,
            tokens=old.tokens + tokens,
            guessed=old.guessed + sum(segment.outputs for segment in hop.step.segments) - len(drawn),
            accepted=old.accepted + tokens - len(drawn),
            head_s=old.head_s + head_s,
            hops_s=old.hops_s + ring_s - sum(hop.stage_s),
        )

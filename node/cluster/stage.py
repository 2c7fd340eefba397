"""One pool's part in one plan: a lease on memory, a worker, and the link to the next stage."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import replace

from api.errors import Failure, Kind
from node.cluster.crashes import Crashes
from node.cluster.peer import Directory, Worker, Workshop
from node.cluster.shortages import OutOfMemory
from node.cluster.values import Blueprint, Hop, Lease
from node.failures import as_failure

LEASE_S = 15
_CHECK_EVERY_S = 0.25


class Stage:
    def __init__(
        self,
        blueprint: Blueprint,
        index: int,
        directory: Directory,
        workshop: Workshop,
        crashes: Crashes,
        ran_out: Callable[[OutOfMemory], None],
    ) -> None:
        self.blueprint, self.index, self.share = blueprint, index, blueprint.plan.stages[index]
        self._directory, self._workshop, self._crashes, self.ran_out = directory, workshop, crashes, ran_out
        self.inbox: asyncio.Queue[Hop] = asyncio.Queue()
        self._outbox: asyncio.Queue[Hop] = asyncio.Queue()
        self._wanted, self._settled = asyncio.Event(), asyncio.Event()
        self._worker: Worker | None = None
        self._loaded_layers = 0
        self._failure: Failure | None = None
        self._expires = asyncio.get_running_loop().time() + LEASE_S
        self.task = asyncio.create_task(self._run())

    def lease(self) -> Lease:
        loaded_layers = len(self.share.layers) if self._worker else self._loaded_layers
        return Lease(self.blueprint.plan.id, self.share.pool, self.share.memory_bytes, loaded_layers)

    def renew(self) -> None:
        if self._failure:
            raise self._failure
        self._expires = asyncio.get_running_loop().time() + LEASE_S

    async def load(self) -> Worker:
        self._wanted.set()
        await self._settled.wait()
        if self._failure or not self._worker:
            raise self._failure or Failure(Kind.PLAN_LOST, f"{self.share.node_name} has unloaded its layers.")
        return self._worker

    async def _run(self) -> None:
        """The lease ends when it expires, or as soon as its driver leaves: a new plan will want the memory."""
        work, driver_seen = asyncio.create_task(self._work()), False
        try:
            while asyncio.get_running_loop().time() < self._expires:
                present = any(node.id == self.blueprint.driver_id for node in self._directory.nodes())
                if driver_seen and not present:
                    break
                driver_seen |= present
                await asyncio.sleep(_CHECK_EVERY_S)
        finally:
            work.cancel()
            await asyncio.wait([work])
            self._settled.set()

    async def _work(self) -> None:
        """A failure is kept until the lease ends, for the driver to learn when it renews."""
        plan = self.blueprint.plan
        following = plan.stages[(self.index + 1) % len(plan.stages)]
        await self._wanted.wait()
        await asyncio.sleep(self._crashes.wait_s)
        try:
            async with (
                self._workshop.worker(self.blueprint, self.share, self._count_layer) as worker,
                asyncio.TaskGroup() as group,
            ):
                group.create_task(worker.watch())
                group.create_task(self._compute(worker))
                self._worker = worker
                self._settled.set()
                await self._directory.peer(following.node_id, following.node_name).ring(self._results())
                raise Failure(Kind.PLAN_LOST, f"{following.node_name} has left the ring.")
        except Exception as error:  # noqa: BLE001
            cause = as_failure(error)
            if cause.kind is Kind.WORKER_LOST:
                self._crashes.record(cause, while_loading=not self._settled.is_set())
            if isinstance(cause, OutOfMemory):
                self.ran_out(cause)
            self._failure = Failure(cause.kind, f"On {self.share.label}: {cause.message}")
        finally:
            self._worker = None
            self._settled.set()

    def _count_layer(self) -> None:
        self._loaded_layers += 1

    async def _compute(self, worker: Worker) -> None:
        now = asyncio.get_running_loop().time
        while True:
            hop = await self.inbox.get()
            try:
                if not hop.error:
                    start, step = now(), await worker.forward(hop.step)
                    hop = replace(hop, step=step, stage_s=(*hop.stage_s, now() - start))
            except Failure as failure:
                if failure.kind.needs_new_plan:
                    raise
                hop = replace(hop, error=f"On {self.share.label}: {failure.message}")
            self._outbox.put_nowait(replace(hop, stage=self.index + 1))

    async def _results(self) -> AsyncIterator[Hop]:
        while True:
            yield await self._outbox.get()

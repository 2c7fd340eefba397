"""Embedding models. They are small, so each runs whole in a worker of the node that is asked, until it is idle."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from api.errors import Failure, Kind
from node.failures import as_failure
from node.models.catalog import OpenEncoder
from node.resources import probe_memory
from node.worker.messages import Embed, LoadEncoder
from node.worker.process import worker_process
from partitioning.units import format_bytes

IDLE_S = 300
_TEXTS_A_TURN = 16  # then other requests get theirs, and one whose client has left ends

_Result = tuple[NDArray[np.float32], int]


@dataclass(frozen=True)
class _Job:
    order: Embed
    result: asyncio.Future[_Result]


class Encoders:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._running: dict[Path, tuple[asyncio.Queue[_Job | None], asyncio.Task[None]]] = {}  # None unloads

    def is_loaded(self, encoder: OpenEncoder) -> bool:
        return encoder.copy.path in self._running

    async def embed(self, encoder: OpenEncoder, texts: Sequence[str], truncate: bool) -> _Result:
        """A row for each text, and their tokens in all."""
        results = []
        for first in range(0, len(texts), _TEXTS_A_TURN):
            order = Embed(texts[first : first + _TEXTS_A_TURN], truncate)
            try:
                results.append(await self._submit(encoder, order))
            except Failure as failure:
                if failure.kind is not Kind.WORKER_LOST:
                    raise
                results.append(await self._submit(encoder, order))
        return np.concatenate([vectors for vectors, _ in results]), sum(tokens for _, tokens in results)

    def unload(self, encoder: OpenEncoder) -> None:
        if self.is_loaded(encoder):
            self._running[encoder.copy.path][0].put_nowait(None)

    async def aclose(self) -> None:
        tasks = [task for _, task in self._running.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _submit(self, encoder: OpenEncoder, order: Embed) -> _Result:
        if not self.is_loaded(encoder):
            needed, free = 2 * encoder.spec.weight_bytes, probe_memory().available_bytes  # 16 bits become 32
            if needed > free:
                raise Failure(
                    Kind.DOES_NOT_FIT,
                    f"{encoder.copy.repo} needs up to {format_bytes(needed)}, and this machine has "
                    f"{format_bytes(free)} free. Ask another node, or use a smaller embedding model.",
                )
            jobs = asyncio.Queue[_Job | None]()
            self._running[encoder.copy.path] = jobs, asyncio.create_task(self._serve(encoder.copy.path, jobs))
        job = _Job(order, asyncio.get_running_loop().create_future())
        self._running[encoder.copy.path][0].put_nowait(job)
        return await job.result

    async def _serve(self, path: Path, jobs: "asyncio.Queue[_Job | None]") -> None:
        """A task of its own, so that a client's leaving never interrupts the worker."""
        job, failure = None, Failure(Kind.WORKER_LOST, "The embedding model was unloaded. Try again.")
        try:
            async with worker_process(LoadEncoder(path, self._threads)) as worker:
                with suppress(TimeoutError):
                    while job := await asyncio.wait_for(jobs.get(), IDLE_S):
                        try:
                            _settle(job, await worker.ask(job.order))
                        except Failure as refusal:
                            if refusal.kind is Kind.WORKER_LOST:
                                raise
                            _settle(job, refusal)
        except Exception as error:  # noqa: BLE001
            failure = as_failure(error)
        finally:
            del self._running[path]
            for left in filter(None, [job, *(jobs.get_nowait() for _ in range(jobs.qsize()))]):
                _settle(left, failure)


def _settle(job: _Job, outcome: _Result | Failure) -> None:
    if not job.result.done():
        job.result.set_exception(outcome) if isinstance(outcome, Failure) else job.result.set_result(outcome)

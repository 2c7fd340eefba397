"""The daemon's end of a worker process."""

import asyncio
import os
import pickle
import signal
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, NoReturn

from api.errors import Failure, Kind
from inference.pools import Pool
from inference.request import Draw, Lexicon, Token
from inference.step import Step
from node.cluster.shortages import OutOfMemory
from node.cluster.values import Blueprint, Model
from node.lifeline import python_module
from node.models.holdings import Holdings
from node.worker.messages import LENGTH_BYTES, Draft, Failed, LayerLoaded, Load, LoadEncoder, Order, Sample, frame
from node.worker.watchdog import until_stuck
from partitioning.plan import Stage

# NumPy's own thread pool would only compete with the kernels'.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1"}
_BUFFER_BYTES = 2**20


class WorkerProcess:
    def __init__(self, process: asyncio.subprocess.Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter):
        self._process, self._reader, self._writer = process, reader, writer
        self._turn = asyncio.Lock()
        self._stuck = ""  # how

    async def end_if_stuck(self) -> None:
        self._stuck = await until_stuck(self._process.pid, self._turn.locked)
        with suppress(ProcessLookupError):
            self._process.kill()

    async def forward(self, step: Step) -> Step:
        result: Step = await self.ask(step)
        return result

    async def sample(self, step: Step, draws: Sequence[Draw]) -> list[list[Token]]:
        result: list[list[Token]] = await self.ask(Sample(step, draws))
        return result

    async def learn(self, lexicon: Lexicon) -> None:
        await self.ask(lexicon)

    async def draft(self, tokens: Sequence[int], count: int) -> tuple[tuple[int, ...], float]:
        result: tuple[tuple[int, ...], float] = await self.ask(Draft(tokens, count))
        return result

    async def watch(self) -> NoReturn:
        code = await self._process.wait()
        if self._stuck:
            raise Failure(Kind.WORKER_LOST, f"The worker process {self._stuck}, and was ended.")
        hint = " If the system ran out of memory, lower --memory." if code == -signal.SIGKILL else ""
        how = f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"
        raise Failure(Kind.WORKER_LOST, f"The worker process {how}.{hint}")

    async def ask(self, order: Order, on_layer: Callable[[], None] = lambda: None) -> Any:
        async with self._turn:
            try:
                self._writer.write(frame(order))
                while isinstance(result := await self._receive(), LayerLoaded):
                    on_layer()
            except (asyncio.IncompleteReadError, ConnectionError):
                await self.watch()
            except asyncio.CancelledError:  # its answer would go to the next caller
                self._writer.close()
                raise
        if isinstance(result, Failed):
            if result.kind is Kind.OUT_OF_MEMORY:
                raise OutOfMemory(result.message, result.free_bytes)
            raise Failure(result.kind, result.message)
        return result

    async def _receive(self) -> Any:
        length = int.from_bytes(await self._reader.readexactly(LENGTH_BYTES))
        return pickle.loads(await self._reader.readexactly(length))


@asynccontextmanager
async def worker_process(
    order: Load | LoadEncoder, on_layer: Callable[[], None] = lambda: None
) -> AsyncIterator[WorkerProcess]:
    ours, theirs = socket.socketpair()
    for end in (ours, theirs):  # macOS starts at 8 kB, which would pass a step on in hundreds of turns
        with suppress(OSError):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
    reader, writer = await asyncio.open_connection(sock=ours, limit=2**22)
    with theirs:
        process = await asyncio.create_subprocess_exec(
            *python_module("node.worker"),
            str(theirs.fileno()),
            pass_fds=[theirs.fileno()],
            stdin=asyncio.subprocess.PIPE,
            env=os.environ | _ENVIRONMENT,
            process_group=0,  # Ctrl-C is for the daemon, which ends its workers itself
        )
    try:
        worker = WorkerProcess(process, reader, writer)
        guard = asyncio.create_task(worker.end_if_stuck())
        try:
            await worker.ask(order, on_layer)
            yield worker
        finally:
            guard.cancel()
    finally:
        writer.close()
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


class ProcessWorkshop:
    def __init__(self, holdings: Holdings, pools: Sequence[Pool], threads: int, cache_bytes: int) -> None:
        self._pools = {pool.id: pool for pool in pools}
        self._holdings, self._threads, self._cache_bytes = holdings, threads, cache_bytes
        self.inspect, self.transfers = holdings.inspect, holdings.transfers

    async def fetch(self, model: Model, layers: range) -> None:
        await self._holdings.obtain(model, layers)

    @asynccontextmanager
    async def worker(
        self, blueprint: Blueprint, share: Stage, on_layer: Callable[[], None]
    ) -> AsyncIterator[WorkerProcess]:
        async with worker_process(await self._load_order(blueprint, share), on_layer) as worker:
            yield worker

    async def _load_order(self, blueprint: Blueprint, share: Stage) -> Load:
        model, plan, layers, draft = blueprint.model, blueprint.plan, share.layers, None
        folder, *adapters = await self._holdings.obtain(model, layers)
        if (small := blueprint.draft) and layers.start == 0:
            small_folder, *_ = await self._holdings.obtain(small, range(len(small.digests) - 1))
            draft = (small_folder, small.precision, plan.context)
        return Load(
            folder,
            adapters,
            model.precision,
            self._pools[share.pool],
            blueprint.dtype,
            layers,
            plan.kv_tokens,
            plan.slots,
            self._threads,
            self._cache_bytes,
            draft,
        )

"""Another node as a `Peer`."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields

import grpc

from api.errors import Failure, Kind
from inference.request import Lexicon, Token, TokenRequest
from networking.channels import SILENCE_S
from networking.wire import cluster_pb2 as wire
from networking.wire.cluster_pb2_grpc import ClusterStub
from node.cluster.values import Blueprint, Holding, Hop, Model, Status
from node.transport import codec

_STATUS_S = 3
_DISK_S = 30


class RemotePeer:
    """Calls without a deadline may rightly take long; the channel's keep-alive ends them if the node falls silent."""

    def __init__(self, name: str, channel: Callable[[], grpc.aio.Channel | None]) -> None:
        self._name, self._channel = name, channel

    async def status(self) -> Status:
        with self._stub() as stub:
            return codec.read_status(await stub.GetStatus(wire.Nothing(), timeout=_STATUS_S))

    async def inspect(self, model: Model) -> Holding:
        with self._stub() as stub:
            answer = await stub.Inspect(codec.write_model(model), timeout=_DISK_S)
            return Holding(tuple(answer.digests), *(getattr(answer, field.name) for field in fields(Holding)[1:]))

    async def fetch(self, model: Model, layers: range) -> None:
        with self._stub() as stub:
            await stub.Fetch(
                wire.Share(model=codec.write_model(model), first_layer=layers.start, end_layer=layers.stop)
            )

    async def reserve(self, blueprint: Blueprint) -> None:
        with self._stub() as stub:
            await stub.Reserve(codec.write_blueprint(blueprint), timeout=SILENCE_S)

    async def renew(self, plan_id: str) -> None:
        with self._stub() as stub:
            await stub.Renew(wire.PlanId(id=plan_id), timeout=SILENCE_S)

    async def release(self, plan_id: str) -> None:
        with self._stub() as stub:
            await stub.Release(wire.PlanId(id=plan_id), timeout=_STATUS_S)

    async def load(self, plan_id: str) -> None:
        with self._stub() as stub:
            await stub.Load(wire.PlanId(id=plan_id))

    async def drive(self, plan_id: str) -> None:
        with self._stub() as stub:
            await stub.Drive(wire.PlanId(id=plan_id), timeout=SILENCE_S)

    async def retire(self, plan_id: str, for_good: bool = False) -> bool:
        with self._stub() as stub:
            answer = await stub.Retire(wire.Retirement(plan_id=plan_id, for_good=for_good), timeout=SILENCE_S)
            return bool(answer.retired)

    async def teach(self, plan_id: str, lexicon: Lexicon) -> None:
        with self._stub() as stub:
            await stub.Teach(wire.Lexicon(plan_id=plan_id, id=lexicon.id, pieces=lexicon.pieces))

    async def generate(self, plan_id: str, request: TokenRequest) -> AsyncGenerator[Token | None, None]:
        with self._stub() as stub:
            call = stub.Generate(codec.write_request(plan_id, request))
            try:
                async for message in call:
                    yield codec.read_token(message)
            finally:
                call.cancel()

    async def ring(self, hops: AsyncIterator[Hop]) -> None:
        with self._stub() as stub:
            await stub.Ring(codec.write_hop(hop) async for hop in hops)

    @contextmanager
    def _stub(self) -> Iterator[ClusterStub]:
        lost = Failure(Kind.PLAN_LOST, f"{self._name} cannot be reached. Check that it is awake and on the network.")
        if (channel := self._channel()) is None:
            raise lost
        try:
            yield ClusterStub(channel)
        except grpc.aio.AioRpcError as error:
            told = (error.trailing_metadata() or grpc.aio.Metadata()).get(codec.FAILURE_KEY)
            raise codec.read_failure(wire.Failure.FromString(told)) if isinstance(told, bytes) else lost from error
        except (asyncio.CancelledError, grpc.aio.UsageError) as error:
            # gRPC reports a call whose channel was closed as if the caller had been cancelled.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise lost from error

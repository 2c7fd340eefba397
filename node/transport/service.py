"""This node's `Peer`, served to the others. Method names are gRPC's."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeAlias

import grpc

from inference.request import Lexicon
from networking.wire import cluster_pb2 as wire
from node.cluster.peer import Peer
from node.failures import as_failure
from node.transport import codec

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


@asynccontextmanager
async def reporting(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001
        told = ((codec.FAILURE_KEY, codec.write_failure(as_failure(error)).SerializeToString()),)
        await context.abort(grpc.StatusCode.ABORTED, trailing_metadata=told)


class ClusterService:
    def __init__(self, host: Peer) -> None:
        self._host = host

    async def GetStatus(self, _: wire.Nothing, context: Context) -> wire.Status:
        async with reporting(context):
            return codec.write_status(await self._host.status())

    async def Inspect(self, model: wire.Model, context: Context) -> wire.Holding:
        async with reporting(context):
            return wire.Holding(**vars(await self._host.inspect(codec.read_model(model))))

    async def Fetch(self, share: wire.Share, context: Context) -> wire.Nothing:
        async with reporting(context):
            model = codec.read_model(share.model)
            await self._host.fetch(model, range(len(model.digests) - 1)[share.first_layer : share.end_layer])
        return wire.Nothing()

    async def Reserve(self, blueprint: wire.Blueprint, context: Context) -> wire.Nothing:
        async with reporting(context):
            await self._host.reserve(codec.read_blueprint(blueprint))
        return wire.Nothing()

    async def Renew(self, plan: wire.PlanId, context: Context) -> wire.Nothing:
        async with reporting(context):
            await self._host.renew(plan.id)
        return wire.Nothing()

    async def Release(self, plan: wire.PlanId, context: Context) -> wire.Nothing:
        async with reporting(context):
            await self._host.release(plan.id)
        return wire.Nothing()

    async def Load(self, plan: wire.PlanId, context: Context) -> wire.Nothing:
        async with reporting(context):
            await self._host.load(plan.id)
        return wire.Nothing()

    async def Drive(self, plan: wire.PlanId, context: Context) -> wire.Nothing:
        async with reporting(context):
            await self._host.drive(plan.id)
        return wire.Nothing()

    async def Retire(self, retirement: wire.Retirement, context: Context) -> wire.Retired:
        async with reporting(context):
            return wire.Retired(retired=await self._host.retire(retirement.plan_id, retirement.for_good))

    async def Teach(self, lexicon: wire.Lexicon, context: Context) -> wire.Nothing:
        async with reporting(context):
            await self._host.teach(lexicon.plan_id, Lexicon(lexicon.id, tuple(lexicon.pieces)))
        return wire.Nothing()

    async def Generate(self, request: wire.TokenRequest, context: Context) -> None:
        async with (
            reporting(context),
            aclosing(self._host.generate(request.plan_id, codec.read_request(request))) as tokens,
        ):
            async for token in tokens:
                try:
                    await context.write(codec.write_token(token))
                except grpc.aio.InternalError:  # the gateway hung up
                    return

    async def Ring(self, hops: AsyncIterator[wire.Hop], context: Context) -> wire.Nothing:
        async with reporting(context):
            await self._host.ring(codec.read_hop(hop) async for hop in hops)
        return wire.Nothing()

"""A node's presence on the network under one cluster key: its server, its announcement and its members."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import grpc

from networking.addresses import DEFAULT_PEER_PORT, Address, Scope
from networking.channels import make_server
from networking.errors import NetworkError
from networking.mdns import Mdns, Sighting
from networking.membership import Membership
from networking.trust import ClusterKey
from networking.wire import peer_pb2, peer_pb2_grpc

log = logging.getLogger("hearth")


@dataclass(frozen=True)
class Network:
    membership: Membership
    port: int
    sightings: Callable[[], list[Sighting]]


@asynccontextmanager
async def connect(
    own: peer_pb2.Hello,
    key: ClusterKey,
    scope: Scope,
    port: int | None,
    peers: Sequence[Address],
    use_mdns: bool,
    add_services: Callable[[grpc.aio.Server], None],
) -> AsyncIterator[Network]:
    async with AsyncExitStack() as stack:
        server, port = make_server(scope.listen_hosts, port, DEFAULT_PEER_PORT, key)
        own.addresses[:] = [str(Address(host, port)) for host in scope.public_hosts]
        mdns = None
        if use_mdns:
            try:
                mdns = Mdns(scope)
                stack.push_async_callback(mdns.close)
            except NetworkError as error:
                log.warning("%s", error)
        sightings: Callable[[], list[Sighting]] = mdns.sightings if mdns else list
        membership = Membership(own, key, scope, peers, sightings)
        peer_pb2_grpc.add_MembershipServicer_to_server(membership, server)
        add_services(server)
        await server.start()
        stack.push_async_callback(server.stop, None)
        if mdns:
            await mdns.announce(own.id, own.name, key.public_id, port)
        heartbeats = asyncio.create_task(membership.run())
        try:
            yield Network(membership, port, sightings)
        finally:
            heartbeats.cancel()
            await asyncio.wait([heartbeats])

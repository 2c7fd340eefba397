"""Keeping this node on the network under the current cluster key, which `join` may change at any time."""

import asyncio
import logging
import secrets
from contextlib import suppress
from functools import partial

from api.errors import Failure, Kind
from networking import pairing
from networking.addresses import Address, Scope
from networking.network import Network, connect
from networking.trust import ClusterKey
from networking.version import WIRE_VERSION
from networking.wire.cluster_pb2_grpc import add_ClusterServicer_to_server
from networking.wire.peer_pb2 import Hello
from node.joining import pair, reachable, until
from node.settings import Settings
from node.state import Keys, StateDir
from node.transport.directory import NetworkDirectory
from node.transport.service import ClusterService

log = logging.getLogger("hearth")

_CHECK_KEY_EVERY_S = 0.5
_MEETING_S = 10


class Presence:
    def __init__(self, settings: Settings, scope: Scope, state: StateDir, directory: NetworkDirectory) -> None:
        self._settings, self._scope, self._state, self._directory = settings, scope, state, directory
        self._peers = [reachable(text, scope) for text in settings.peers]
        self._keys = state.keys()
        self._given_key = None
        if settings.open:
            self._given_key = ClusterKey.well_known()
        elif settings.cluster_key:
            self._given_key = ClusterKey.from_phrase(settings.cluster_key)
        self._invitation: asyncio.Task[None] | None = None
        self.up = asyncio.Event()

    async def run(self) -> None:
        own, port = self._directory.own, self._settings.peer_port
        hello = Hello(wire_version=WIRE_VERSION, run=secrets.token_hex(8), **vars(own))
        add_services = partial(add_ClusterServicer_to_server, ClusterService(self._directory.host))
        while True:
            peers = self._peers if self._given_key else [*self._peers, *map(Address.parse, self._keys.peers)]
            use_mdns = not self._settings.no_mdns
            async with connect(hello, self._key(), self._scope, port, peers, use_mdns, add_services) as network:
                self._directory.network, port = network, network.port
                self.up.set()
                try:
                    keys = await self._changed_keys()
                finally:
                    self.up.clear()
                    await self._end_invite()
                    await self._directory.host.vacate()
                    self._directory.network = None
            self._keys = keys
            log.info("This machine has joined another cluster.")

    async def invite(self) -> pairing.Code:
        """A new invite replaces the last."""
        if self._settings.open:
            raise Failure(
                Kind.INVALID, "This node runs with --open, so no invite is needed: start the other with it too."
            )
        await self._end_invite()
        port = (await self.network()).port
        invite = pairing.Invite(self._key(), self._scope, port)
        self._invitation = asyncio.create_task(invite.serve())
        return invite.code

    async def join(self, code: str, peer: str | None) -> None:
        if self._given_key:
            raise Failure(
                Kind.INVALID, "This node's key is fixed by --cluster-key or --open. Start it without that, then join."
            )
        parsed, network = pairing.Code.parse(code), await self.network()
        named = [reachable(peer, self._scope)] if peer else self._peers
        address = await pair(self._state, parsed, named, None if peer or self._settings.no_mdns else network.sightings)
        keys = self._state.keys()

        def met() -> bool:
            return self._keys == keys and len(self._directory.nodes()) > 1

        if not await until(met, _MEETING_S):
            raise Failure(Kind.UNAVAILABLE, f"Paired, but {address} does not answer yet. Check its firewall.")

    async def network(self) -> Network:
        await self.up.wait()
        assert self._directory.network
        return self._directory.network

    def _key(self) -> ClusterKey:
        return self._given_key or ClusterKey(bytes.fromhex(self._keys.cluster_key))

    async def _changed_keys(self) -> Keys:
        """Every node that shares the state folder follows it, whichever of them did the joining."""
        while True:
            await asyncio.sleep(_CHECK_KEY_EVERY_S)
            with suppress(Failure):  # a damaged file is reported at the next start; the key in memory still works
                if not self._given_key and (keys := await asyncio.to_thread(self._state.stored_keys)) != self._keys:
                    return keys

    async def _end_invite(self) -> None:
        if self._invitation:
            self._invitation.cancel()
            await asyncio.wait([self._invitation])

"""Keeping this node on the network while its cluster key and its addresses change, and the machine sleeps."""

import asyncio
import logging
import secrets
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import grpc

from api.errors import Failure, Kind
from networking import pairing
from networking.addresses import Address, Scope
from networking.errors import NetworkError
from networking.network import Network, connect
from networking.trust import ClusterKey
from networking.version import WIRE_VERSION
from networking.wire.cluster_pb2_grpc import add_ClusterServicer_to_server
from networking.wire.files_pb2_grpc import add_FilesServicer_to_server
from node.acquaintances import Acquaintances
from node.joining import pair, reachable, until
from node.settings import Settings
from node.state import StateDir
from node.transport.codec import write_node
from node.transport.directory import NetworkDirectory
from node.transport.files import FilesService
from node.transport.service import ClusterService

log = logging.getLogger("hearth")

_LOOK_EVERY_S = 0.5
_SLEEP_S = 5  # a gap this long between looks
_LOOKS_PER_MDNS_TRY = 20
_REBIND_S = 5
_MEETING_S = 10


class Presence:
    def __init__(
        self,
        settings: Settings,
        scope: Scope,
        state: StateDir,
        peers_file: Path,
        directory: NetworkDirectory,
        files: FilesService,
    ) -> None:
        self._files = files
        self._settings, self.scope, self._state, self._directory = settings, scope, state, directory
        self._peers = [reachable(text, scope) for text in settings.peers]
        self._keys, self._peers_file = state.keys(), peers_file
        self._given_key = None
        if settings.open:
            self._given_key = ClusterKey.well_known()
        elif settings.cluster_key:
            self._given_key = ClusterKey.from_phrase(settings.cluster_key)
        self._invitation: asyncio.Task[None] | None = None
        self.up = asyncio.Event()

    async def run(self) -> None:
        own, port = self._directory.own, self._settings.peer_port
        hello = write_node(own)
        hello.wire_version, hello.run = WIRE_VERSION, secrets.token_hex(8)
        use_mdns, first = not self._settings.no_mdns, True
        while True:
            peers = self._peers if self._given_key else [*self._peers, *map(Address.parse, self._keys.peers)]
            key = self._key()
            memory = Acquaintances(self._peers_file, key.public_id)
            try:
                async with connect(
                    hello, key, self.scope, port, peers, use_mdns, self._add_services, memory.known
                ) as network:
                    self._directory.network, port, first = network, network.port, False
                    self.up.set()
                    try:
                        await self._until_it_must_reconnect(network, memory)
                    finally:
                        self.up.clear()
                        await self._end_invite()
                        await self._directory.host.vacate()
                        self._directory.network = None
            except NetworkError as error:
                if first:
                    raise
                log.warning("%s", error)
                await asyncio.sleep(_REBIND_S)
                self.scope, port = self._current_scope(), self._settings.peer_port

    async def invite(self) -> dict[str, Any]:
        """A new invite replaces the last."""
        if self._settings.open:
            raise Failure(
                Kind.INVALID, "This node runs with --open, so no invite is needed: start the other with it too."
            )
        await self._end_invite()
        port = (await self.network()).port
        invite = pairing.Invite(self._key(), self.scope, port)
        self._invitation = asyncio.create_task(invite.serve())
        return {"code": str(invite.code), "expires_in_s": pairing.INVITE_S, "peers": await self.addresses()}

    async def addresses(self) -> list[str]:
        return list((await self.network()).membership.own.addresses)

    async def join(self, code: str, peer: str | None) -> None:
        self._require_own_key()
        parsed, network = pairing.Code.parse(code), await self.network()
        named = [reachable(peer, self.scope)] if peer else self._peers
        address = await pair(self._state, parsed, named, None if peer or self._settings.no_mdns else network.sightings)
        keys = self._state.keys()

        def met() -> bool:
            return self._keys == keys and len(self._directory.nodes()) > 1

        if not await until(met, _MEETING_S):
            raise Failure(Kind.UNAVAILABLE, f"Paired, but {address} does not answer yet. Check its firewall.")

    async def leave(self) -> None:
        self._require_own_key()
        await asyncio.to_thread(self._state.leave)
        keys = self._state.keys()
        await until(lambda: self._keys == keys and self.up.is_set() and len(self._directory.nodes()) == 1, _SLEEP_S)

    def _add_services(self, server: grpc.aio.Server) -> None:
        add_ClusterServicer_to_server(ClusterService(self._directory.host), server)
        add_FilesServicer_to_server(self._files, server)

    def _require_own_key(self) -> None:
        if self._given_key:
            raise Failure(Kind.INVALID, "This node's key is fixed by --cluster-key or --open. Start it without that.")

    async def network(self) -> Network:
        await self.up.wait()
        assert self._directory.network
        return self._directory.network

    def _key(self) -> ClusterKey:
        return self._given_key or ClusterKey(bytes.fromhex(self._keys.cluster_key))

    async def _until_it_must_reconnect(self, network: Network, memory: Acquaintances) -> None:
        """Every node that shares the state folder follows its key, whichever of them did the joining."""
        for look in count(1):
            before = time.time()  # the monotonic clock stops during sleep
            await asyncio.sleep(_LOOK_EVERY_S)
            slept, scope, membership = time.time() - before > _SLEEP_S, self._current_scope(), network.membership
            if not self._settings.supervised:
                await asyncio.to_thread(memory.update, dict(membership.known), set(membership.members))
            with suppress(Failure):  # a damaged file is reported at the next start; the key in memory still works
                if not self._given_key and (keys := await asyncio.to_thread(self._state.stored_keys)) != self._keys:
                    self._keys = keys
                    log.info("This machine has %s.", "joined another cluster" if keys.peers else "left its cluster")
                    return
            moved, self.scope = scope != self.scope, scope
            if moved and scope.confined:
                return
            if moved or slept or (network.mdns_problem and look % _LOOKS_PER_MDNS_TRY == 0):
                await network.announce(scope)

    def _current_scope(self) -> Scope:
        """While a chosen interface is down, the node waits where it was."""
        with suppress(NetworkError, OSError):
            return Scope.of(self._settings.interfaces)
        return self.scope

    async def _end_invite(self) -> None:
        if self._invitation:
            self._invitation.cancel()
            await asyncio.wait([self._invitation])

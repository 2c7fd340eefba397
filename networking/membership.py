"""Which nodes are in the cluster now.

Every address that might be a member is sent a heartbeat each second. A node is a member while it answers one,
under the cluster's TLS and in our wire version. Heartbeats name the sender's members, so one address is enough
to learn them all.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

import grpc

from networking.addresses import Address, Scope
from networking.channels import SILENCE_S, caller_host, open_channel
from networking.errors import NetworkError
from networking.links import BALLAST_BYTES, Meter
from networking.mdns import Sighting
from networking.trust import ClusterKey
from networking.version import WIRE_VERSION, mismatch
from networking.wire import peer_pb2, peer_pb2_grpc

BEAT_S = 1.0
_HEARSAY_S = 30  # how long an address is tried after it was last mentioned or answered
NOT_PAIRED = "not paired"


@dataclass(frozen=True)
class Member:
    hello: peer_pb2.Hello
    address: Address
    channel: grpc.aio.Channel
    meter: Meter


@dataclass(frozen=True)
class Outsider:
    """A node that was seen or named and is not a member."""

    name: str
    address: Address
    reason: str


class Membership:
    def __init__(
        self,
        own: peer_pb2.Hello,
        key: ClusterKey,
        scope: Scope,
        named: Iterable[Address],
        sightings: Callable[[], list[Sighting]],
    ) -> None:
        self._own, self._key, self._scope = own, key, scope
        self._named, self._sightings = list(named), sightings
        self.members: dict[str, Member] = {}  # by id, without this node
        self._hearsay: dict[Address, float] = {}  # until when
        self._problems: dict[Address, str] = {}
        self._news = asyncio.Event()

    async def run(self) -> None:
        callers: dict[Address, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                self._news.clear()
                wanted = self._candidates()
                for address in wanted - callers.keys():
                    callers[address] = group.create_task(self._call_repeatedly(address))
                for address in callers.keys() - wanted:
                    callers.pop(address).cancel()
                with suppress(TimeoutError):
                    async with asyncio.timeout(BEAT_S / 4):
                        await self._news.wait()

    def outsiders(self) -> list[Outsider]:
        found: dict[Address, Outsider] = {}
        for seen in self._sightings():
            if seen.wire_version != str(WIRE_VERSION):
                reason = mismatch(seen.wire_version)
            elif seen.cluster_id != self._key.public_id:
                reason = NOT_PAIRED
            else:
                reason = self._problems.get(seen.addresses[0], "")
            if reason and seen.id not in self.members:
                found[seen.addresses[0]] = Outsider(seen.name, seen.addresses[0], reason)
        for address in self._named:
            if address in self._problems:
                found.setdefault(address, Outsider(str(address), address, self._problems[address]))
        return list(found.values())

    async def Heartbeat(  # gRPC's name for it
        self, hello: peer_pb2.Hello, context: grpc.aio.ServicerContext[peer_pb2.Hello, peer_pb2.Hello]
    ) -> peer_pb2.Hello:
        if not self._objection(hello) and hello.id not in self.members and hello.addresses:
            # The address that the call came from may be one that the caller does not know it has.
            port = hello.addresses[0].rpartition(":")[2]
            self._hear([*hello.addresses, f"{caller_host(context.peer())}:{port}"])
        return self._hello()

    def _hello(self) -> peer_pb2.Hello:
        hello = peer_pb2.Hello()
        hello.CopyFrom(self._own)
        for member in self.members.values():
            hello.members.add(id=member.hello.id, addresses=[str(member.address), *member.hello.addresses])
        return hello

    def _candidates(self) -> set[Address]:
        now = asyncio.get_running_loop().time()
        self._hearsay = {address: until for address, until in self._hearsay.items() if until > now}
        ours = (self._key.public_id, str(WIRE_VERSION))
        seen = [a for s in self._sightings() if (s.cluster_id, s.wire_version) == ours for a in s.addresses]
        return {address for address in [*self._named, *seen, *self._hearsay] if self._scope.may_dial(address.host)}

    def _hear(self, addresses: Iterable[str]) -> None:
        for text in addresses:
            with suppress(NetworkError):
                self._hearsay[Address.parse(text)] = asyncio.get_running_loop().time() + _HEARSAY_S
        self._news.set()

    def _objection(self, hello: peer_pb2.Hello) -> str:
        if hello.wire_version != self._own.wire_version:
            return mismatch(hello.wire_version)
        if hello.id == self._own.id and hello.run != self._own.run:
            return "it has this node's id; its state folder is a copy, so delete the `nodes` folder in it"
        return ""

    async def _call_repeatedly(self, address: Address) -> None:
        try:
            async with open_channel(address, self._key) as channel:
                stub, meter, now = peer_pb2_grpc.MembershipStub(channel), Meter(), asyncio.get_running_loop().time
                while True:
                    ours, start = self._hello(), now()
                    ours.ballast = bytes(BALLAST_BYTES * meter.wants_ballast)
                    try:
                        hello = await stub.Heartbeat(ours, timeout=SILENCE_S)
                    except grpc.aio.AioRpcError as error:
                        self._lose(address, _explain(error))
                        meter = Meter()
                    else:
                        meter.answered(now() - start)
                        self._answered(Member(hello, address, channel, meter))
                        if not meter.bytes_per_s:
                            continue
                    await asyncio.sleep(BEAT_S)
        finally:
            self._lose(address, "")

    def _answered(self, member: Member) -> None:
        hello, current = member.hello, self.members.get(member.hello.id)
        objection = self._objection(hello)
        self._lose(member.address, objection)  # another node may have had this address a moment ago
        if objection or hello.id == self._own.id:
            return
        if current is None or current.address == member.address:  # the first address to answer is kept
            self.members[hello.id] = member
            self._hear([str(member.address)])
        for other in hello.members:
            if other.id != self._own.id and other.id not in self.members:
                self._hear(other.addresses)

    def _lose(self, address: Address, problem: str) -> None:
        self.members = {node_id: member for node_id, member in self.members.items() if member.address != address}
        self._problems.pop(address, None)
        if problem:
            self._problems[address] = problem


def _explain(error: grpc.aio.AioRpcError) -> str:
    if any(word in (error.details() or "").lower() for word in ("certificate", "ssl", "tls")):
        return NOT_PAIRED
    return "it does not answer; check that it runs, and that no firewall blocks its peer port"

"""The `Directory` of a real network."""

import grpc

from networking import obstacles
from networking.membership import Member
from networking.network import Network
from node.cluster.host import Host
from node.cluster.peer import Peer, Workshop
from node.cluster.values import Node, Speed
from node.transport.client import RemotePeer
from node.transport.codec import read_node
from partitioning.plan import Link


class NetworkDirectory:
    def __init__(self, own: Node, workshop: Workshop) -> None:
        self.own = own
        self.host = Host(own, self, workshop)
        self.network: Network | None = None  # replaced when the cluster key changes
        self.bytes_per_s: dict[str, float] = {}  # of each pool, once it is measured

    def nodes(self) -> list[Node]:
        hellos = sorted((member.hello for member in self._members().values()), key=lambda hello: (hello.name, hello.id))
        return [self.own, *map(read_node, hellos)]

    def speed(self) -> Speed:
        meters = {node_id: member.meter for node_id, member in self._members().items() if member.meter.bytes_per_s}
        return Speed(
            dict(self.bytes_per_s), {node_id: Link(m.round_trip_s, m.bytes_per_s) for node_id, m in meters.items()}
        )

    def outsiders(self) -> list[obstacles.Outsider]:
        return obstacles.outsiders(self.network.membership) if self.network else []

    def routes(self, node_id: str) -> dict[str, str]:
        return obstacles.routes(self.network.membership, node_id) if self.network else {}

    def peer(self, node_id: str, name: str) -> Peer:
        def channel() -> grpc.aio.Channel | None:
            member = self._members().get(node_id)
            return member.channel if member else None

        return self.host if node_id == self.own.id else RemotePeer(name, channel)

    def _members(self) -> dict[str, Member]:
        return self.network.membership.members if self.network else {}

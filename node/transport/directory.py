"""The `Directory` of a real network."""

import grpc

from networking.membership import Member, Outsider
from networking.network import Network
from node.cluster.host import Host
from node.cluster.peer import Peer, Workshop
from node.cluster.values import Node
from node.transport.client import RemotePeer


class NetworkDirectory:
    def __init__(self, own: Node, workshop: Workshop) -> None:
        self.own = own
        self.host = Host(own, self, workshop)
        self.network: Network | None = None  # replaced when the cluster key changes

    def nodes(self) -> list[Node]:
        hellos = sorted((member.hello for member in self._members().values()), key=lambda hello: (hello.name, hello.id))
        return [self.own, *(Node(hello.id, hello.name, hello.backend, hello.memory_bytes) for hello in hellos)]

    def outsiders(self) -> list[Outsider]:
        return self.network.membership.outsiders() if self.network else []

    def peer(self, node_id: str, name: str) -> Peer:
        def channel() -> grpc.aio.Channel | None:
            member = self._members().get(node_id)
            return member.channel if member else None

        return self.host if node_id == self.own.id else RemotePeer(name, channel)

    def _members(self) -> dict[str, Member]:
        return self.network.membership.members if self.network else {}

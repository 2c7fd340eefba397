"""The state of the cluster at one moment. Nobody keeps it: it is asked of every node when it is needed."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from api.errors import Failure
from node.cluster.peer import Directory
from node.cluster.values import Deployment, Holding, Model, Node, State, Status
from partitioning.plan import Device


@dataclass(frozen=True)
class Survey:
    statuses: dict[Node, Status]  # of the nodes that answered

    @classmethod
    async def take(cls, directory: Directory) -> "Survey":
        async def ask(node: Node) -> Status | None:
            try:
                return await directory.peer(node.id, node.name).status()
            except Failure:
                return None

        nodes = directory.nodes()
        answers = await asyncio.gather(*map(ask, nodes))
        return cls({node: status for node, status in zip(nodes, answers, strict=True) if status})

    @property
    def is_mesh(self) -> bool:
        return all(node.id in status.members for node in self.statuses for status in self.statuses.values())

    @property
    def shape(self) -> object:
        """Changes when a better plan may have become possible."""
        return {
            node: (status.members, status.leaving, bool(status.speed.bytes_per_s), set(status.speed.links))
            for node, status in self.statuses.items()
        }

    def deployments(self) -> list[Deployment]:
        """Most recently used first."""
        return sorted((d for status in self.statuses.values() for d in status.deployments), key=lambda d: d.idle_s)

    def running(self) -> list[Deployment]:
        return [deployment for deployment in self.deployments() if deployment.state is not State.FAILED]

    def free_memory(self, devices: Sequence[Device], without: Collection[Deployment]) -> list[Device]:
        """The devices with what they would have free once the deployments in `without` were gone."""
        gone = {deployment.blueprint.plan.id for deployment in without}
        leased = {
            node.id: sum(size for plan_id, size in status.leased_bytes.items() if plan_id not in gone)
            for node, status in self.statuses.items()
        }
        return [replace(device, memory_bytes=device.memory_bytes - leased[device.id]) for device in devices]

    def devices(self, holdings: Mapping[Node, Holding], fetching: bool) -> list[Device]:
        """The nodes that have some of a model's layers, or with `fetching` may download them, and can work together."""
        devices = []
        for node, holding in holdings.items():
            speed = self.statuses[node].speed
            device = Device(node.id, node.name, node.memory_bytes, bytes_per_s=speed.bytes_per_s, links=speed.links)
            layers = frozenset(index for index, digest in enumerate(holding.digests[:-1]) if digest)
            if self.statuses[node].leaving:
                continue
            if (fetching and holding.may_fetch) or (layers and all(holding.digests)):
                devices.append(device)
            elif layers:
                devices.append(replace(device, layers=layers, can_drive=bool(holding.digests[-1])))
        return self._largest_group(devices)

    def _largest_group(self, devices: list[Device]) -> list[Device]:
        """Of devices that all reach each other. A firewall can let calls through one way, or between some only."""
        if self.is_mesh:
            return devices
        members = {node.id: status.members for node, status in self.statuses.items()}
        groups = [[device] for device in devices]
        for device in sorted(devices, key=lambda device: -device.memory_bytes):
            for group in groups:
                if all(
                    device != other and device.id in members[other.id] and other.id in members[device.id]
                    for other in group
                ):
                    group.append(device)
        return max(groups, key=lambda group: sum(device.memory_bytes for device in group), default=[])

    def why_not(self, node: Node, holding: Holding) -> str:
        """For a node that is not among the `devices`."""
        if self.statuses[node].leaving or holding.resting:
            return "rests after a crash" if holding.resting else "is leaving"
        usable = holding.may_fetch or any(holding.digests[:-1])
        return "cannot reach every other node, or be reached (see `node doctor`)" if usable else "lacks its files"


async def holdings_of(directory: Directory, nodes: Collection[Node], model: Model) -> dict[Node, Holding]:
    async def ask(node: Node) -> Holding:
        try:
            return await directory.peer(node.id, node.name).inspect(model)
        except Failure as failure:
            return Holding(note=failure.message)

    return dict(zip(nodes, await asyncio.gather(*map(ask, nodes)), strict=True))

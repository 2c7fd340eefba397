"""The state of the cluster at one moment. Nobody keeps it: it is asked of every node when it is needed."""

import asyncio
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from api.errors import Failure
from inference.pools import Pool
from node.cluster.peer import Directory
from node.cluster.values import Deployment, Holding, Model, Node, State, Status
from partitioning.plan import Device, Plan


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
            node: (
                status.members,
                status.leaving,
                set(status.speed.bytes_per_s),
                set(status.speed.links),
                status.ceilings,
            )
            for node, status in self.statuses.items()
        }

    def with_only(self, model: Model) -> "Survey":
        """As if no other model were loaded."""

        def cleared(status: Status) -> Status:
            leases = tuple(lease for lease in status.leases if lease.plan_id in plans)
            return replace(
                status, leases=leases, deployments=tuple(d for d in status.deployments if d.blueprint.plan.id in plans)
            )

        plans = {d.blueprint.plan.id for d in self.deployments() if d.blueprint.model.key == model.key}
        return Survey({node: cleared(status) for node, status in self.statuses.items()})

    def deployments(self) -> list[Deployment]:
        """Most recently used first."""
        return sorted((d for status in self.statuses.values() for d in status.deployments), key=lambda d: d.idle_s)

    def running(self) -> list[Deployment]:
        return [deployment for deployment in self.deployments() if deployment.state is not State.FAILED]

    def free_memory(self, devices: Sequence[Device], without: Collection[Deployment]) -> list[Device]:
        """The devices with what they would have free once the deployments in `without` were gone."""
        gone = {deployment.blueprint.plan.id for deployment in without}
        leased: Counter[tuple[str, str]] = Counter()
        for node, status in self.statuses.items():
            for lease in status.leases:
                leased[node.id, lease.pool] += lease.memory_bytes * (lease.plan_id not in gone)
        return [replace(device, memory_bytes=device.memory_bytes - leased[device.key]) for device in devices]

    def pools(self, plan: Plan) -> list[Pool]:
        keys = {stage.key for stage in plan.stages}
        return [pool for node in self.statuses for pool in node.pools if (node.id, pool.id) in keys]

    def devices(self, holdings: Mapping[Node, Holding], fetching: bool) -> list[Device]:
        """Of the nodes that have some of a model's layers, or with `fetching` may get them, and can work together."""
        devices: list[Device] = []
        for node, holding in holdings.items():
            if self.statuses[node].leaving:
                continue
            parts = within_reach(holding, holdings.values(), fetching)
            last = max(len(other.digests) for other in holdings.values()) - 1  # the driver's part
            own = (replace(device, held=holding.parts - {last}) for device in self._devices_of(node))
            if parts is None or len(parts) == last + 1 > 0:
                devices += own
            elif parts - {last}:
                devices += (replace(device, layers=parts - {last}, can_drive=last in parts) for device in own)
        return self._largest_group(devices)

    def _devices_of(self, node: Node) -> Iterator[Device]:
        status = self.statuses[node]
        for device in node.devices():
            size_bytes, rate = (
                status.ceilings.get(device.pool, device.memory_bytes),
                status.speed.bytes_per_s.get(device.pool, 0),
            )
            yield replace(device, memory_bytes=size_bytes, bytes_per_s=rate, links=status.speed.links)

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
        usable = holding.from_hub or any(holding.digests[:-1])
        return "cannot reach every other node, or be reached (see `node doctor`)" if usable else "lacks its files"


def within_reach(holding: Holding, holdings: Collection[Holding], fetching: bool) -> frozenset[int] | None:
    """The parts that a node has or may get; None for all. A stage reads one edition, so two do not add up."""
    if fetching and holding.from_hub:
        return None
    editions = {other.edition for other in holdings if other.edition and fetching and holding.from_peers}
    served = (
        frozenset(p for other in holdings if other.edition == one for p in other.parts) for one in sorted(editions)
    )
    return max([holding.parts, *served], key=len)


async def holdings_of(directory: Directory, nodes: Collection[Node], model: Model) -> dict[Node, Holding]:
    async def ask(node: Node) -> Holding:
        try:
            return await directory.peer(node.id, node.name).inspect(model)
        except Failure as failure:
            return Holding(note=failure.message)

    return dict(zip(nodes, await asyncio.gather(*map(ask, nodes)), strict=True))

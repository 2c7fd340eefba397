"""This node as a `Peer`: it keeps the account of its memory, and the stages and drivers that live here."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator

from api.errors import Failure, Kind
from inference.request import Lexicon, Token, TokenRequest
from node.cluster.crashes import Crashes
from node.cluster.driver import Driver
from node.cluster.peer import Directory, Workshop
from node.cluster.shortages import OutOfMemory, Shortages
from node.cluster.stage import Stage
from node.cluster.values import Blueprint, Holding, Hop, Model, Node, Status

_FAILURE_SHOWN_S = 60
_UNWANTED_S = 10  # long enough for every keeper to see it


class Host:
    def __init__(self, node: Node, directory: Directory, workshop: Workshop) -> None:
        self._node, self._directory, self._workshop = node, directory, workshop
        self._stages: dict[tuple[str, int], Stage] = {}  # by plan id and place in its ring
        self._drivers: dict[str, Driver] = {}  # by plan id
        self._shortages = Shortages()
        self._crashes: defaultdict[object, Crashes] = defaultdict(Crashes)  # by model key
        self._unwanted_until: dict[str, float] = {}  # likewise
        self.leaving = False

    async def status(self) -> Status:
        for plan_id, driver in list(self._drivers.items()):
            if driver.task.done() and driver.deployment().idle_s > _FAILURE_SHOWN_S:
                del self._drivers[plan_id]
        leases = tuple(stage.lease() for stage in self._stages.values())
        deployments = tuple(driver.deployment() for driver in self._drivers.values())
        members = frozenset(node.id for node in self._directory.nodes())
        now = asyncio.get_running_loop().time()
        unwanted = frozenset(model for model, until in self._unwanted_until.items() if now < until)
        return Status(
            leases,
            deployments,
            self._directory.speed(),
            members,
            self.leaving,
            unwanted,
            self._shortages.ceilings,
            self._workshop.transfers(),
        )

    async def inspect(self, model: Model) -> Holding:
        if model.key in self._crashes and (excuse := self._crashes[model.key].excuse):
            return Holding(note=excuse, resting=True)
        return await self._workshop.inspect(model)

    async def fetch(self, model: Model, layers: range) -> None:
        await self._workshop.fetch(model, layers)

    async def reserve(self, blueprint: Blueprint) -> None:
        plan = blueprint.plan
        shares = {index: stage for index, stage in enumerate(plan.stages) if stage.node_id == self._node.id}
        if self.leaving:
            raise Failure(Kind.PLAN_LOST, f"{self._node.name} is leaving.")
        if not shares:
            raise Failure(Kind.PLAN_LOST, f"{self._node.name} has no part in that plan.")
        # Leases are asked for in the order of node ids, so of two racing plans one meets this, and adopts the other.
        if any(stage.blueprint.model.key == blueprint.model.key for stage in self._stages.values()):
            raise Failure(Kind.BUSY, f"{self._node.name} holds {blueprint.model.name} for another plan.")
        for share in shares.values():
            pool = self._node.pool(share.pool)
            room_bytes = self._shortages.ceilings.get(share.pool, pool.memory_bytes) if pool else 0
            if self._leased_bytes(share.pool) + share.memory_bytes > room_bytes:
                raise Failure(Kind.BUSY, f"The memory of {share.label} is taken by other models.")
        for index in shares:
            self._start(blueprint, index)

    async def renew(self, plan_id: str) -> None:
        for stage in self._part_in(plan_id):
            stage.renew()

    async def release(self, plan_id: str) -> None:
        if tasks := [stage.task for (own, _), stage in self._stages.items() if own == plan_id]:
            for task in tasks:
                if not task.cancelling():
                    task.cancel()
            await asyncio.wait(tasks)

    async def load(self, plan_id: str) -> None:
        await asyncio.gather(*(stage.load() for stage in self._part_in(plan_id)))

    async def drive(self, plan_id: str) -> None:
        if plan_id not in self._drivers:
            self._drivers[plan_id] = Driver(self._part_in(plan_id)[0], self._directory)

    async def retire(self, plan_id: str, for_good: bool = False) -> bool:
        if driver := self._drivers.get(plan_id):
            deployment = driver.deployment()  # only a user may end a load, and then not one that others wait for
            if not driver.failure and not (deployment.idle or (for_good and not deployment.requests)):
                return False
            if for_good:
                self._unwanted_until[driver.blueprint.model.key] = asyncio.get_running_loop().time() + _UNWANTED_S
            await self._dismiss(driver, f"{driver.blueprint.model.name} was unloaded.")
        return True

    async def teach(self, plan_id: str, lexicon: Lexicon) -> None:
        await self._driver(plan_id).learn(lexicon)

    def generate(self, plan_id: str, request: TokenRequest) -> AsyncGenerator[Token | None, None]:
        return self._driver(plan_id).generate(request)

    async def ring(self, hops: AsyncIterator[Hop]) -> None:
        async for hop in hops:
            if stage := next((stage for stage in self._part_in(hop.plan_id) if stage.index == hop.stage), None):
                stage.inbox.put_nowait(hop)
            elif driver := self._drivers.get(hop.plan_id):
                driver.take_back(hop)

    def blueprints(self) -> list[Blueprint]:
        return list({plan_id: stage.blueprint for (plan_id, _), stage in self._stages.items()}.values())

    async def give_up(self, plan_id: str) -> None:
        if driver := self._drivers.get(plan_id):
            await self._dismiss(driver, f"{self._node.name} has left.")
        await self.release(plan_id)

    async def vacate(self) -> None:
        await asyncio.gather(
            *map(self.give_up, dict.fromkeys([*self._drivers, *(plan_id for plan_id, _ in self._stages)]))
        )

    async def _dismiss(self, driver: Driver, why: str) -> None:
        self._drivers.pop(driver.blueprint.plan.id, None)
        driver.stop(Failure(Kind.PLAN_LOST, why))
        await asyncio.wait([driver.task])

    def _driver(self, plan_id: str) -> Driver:
        if plan_id not in self._drivers:
            raise Failure(Kind.PLAN_LOST, f"{self._node.name} no longer runs that plan.")
        return self._drivers[plan_id]

    def _part_in(self, plan_id: str) -> list[Stage]:
        """One stage for each of this node's pools that the plan uses."""
        if not (stages := [stage for (own, _), stage in self._stages.items() if own == plan_id]):
            raise Failure(Kind.PLAN_LOST, f"{self._node.name} no longer holds its layers.")
        return stages

    def _leased_bytes(self, pool: str) -> int:
        return sum(stage.share.memory_bytes for stage in self._stages.values() if stage.share.pool == pool)

    def _start(self, blueprint: Blueprint, index: int) -> None:
        def ran_out(failure: OutOfMemory) -> None:
            others_bytes = self._leased_bytes(share.pool) - share.memory_bytes
            self._shortages.record(share.pool, failure, share.memory_bytes, others_bytes)

        share, key, crashes = (
            blueprint.plan.stages[index],
            (blueprint.plan.id, index),
            self._crashes[blueprint.model.key],
        )
        self._stages[key] = stage = Stage(blueprint, index, self._directory, self._workshop, crashes, ran_out)
        stage.task.add_done_callback(lambda _: self._stages.pop(key))

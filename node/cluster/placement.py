"""Getting a model a plan: adopting one, or making one and leasing its memory. Any node does this."""

import asyncio
import random
from collections import defaultdict, deque
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

from api.errors import Failure, Kind
from inference.request import Lexicon
from node.cluster.decision import Adopt, Demand, Deploy, decide, with_draft
from node.cluster.peer import Directory, Peer
from node.cluster.refusals import explained
from node.cluster.survey import Survey, holdings_of
from node.cluster.values import Blueprint, Model, Node, Wishes
from partitioning.plan import Plan, Stage

WAIT_FOR_MEMORY_S = 120
_RETRY_S = 0.5
_MEETING_S = 2.5  # for a node that has just joined to be known to all, before it is taken to be cut off from some
_ADAPTERS_KEPT = 16


class Placement:
    def __init__(self, directory: Directory, wishes: Wishes, rng: random.Random) -> None:
        self._directory, self._wishes, self._rng = directory, wishes, rng
        self._locks: defaultdict[object, asyncio.Lock] = defaultdict(asyncio.Lock)  # all by model key
        self._latest: dict[object, Blueprint] = {}
        self._before: dict[object, Blueprint | None] = {}
        self._switched: dict[object, Wishes] = {}
        self._settled_among: dict[object, set[Node]] = {}
        self._taught: deque[tuple[str, str]] = deque(maxlen=64)  # ids of plan and lexicon
        self.wanted: dict[object, Demand] = {}  # for the keeper

    def is_settled(self, model: Model) -> bool:
        """Whether the model's last plan stands, with no need to ask around."""
        same_nodes = self._settled_among.get(model.key) == set(self._directory.nodes())
        return same_nodes and not self._latest[model.key].model.lacks(model)

    def doubt(self, blueprint: Blueprint) -> None:
        if self._latest.get(blueprint.model.key) == blueprint:
            self._settled_among.pop(blueprint.model.key, None)

    def lost(self, model: Model, survey: Survey) -> list[str]:
        """Who is gone or going, of the nodes of the model's last plan, or if that failed, of the one before."""
        present = {node.id for node, status in survey.statuses.items() if not status.leaving}

        def gone(blueprint: Blueprint | None) -> list[str]:
            stages = blueprint.plan.one_stage_a_node if blueprint else ()
            return [stage.node_name for stage in stages if stage.node_id not in present]

        latest = self._latest.get(model.key)
        has_failed = any(d.blueprint == latest and d.failure for d in survey.deployments())
        return gone(latest) or gone(self._before.get(model.key) if has_failed else None)

    async def place(self, demand: Demand) -> Blueprint:
        """A plan that a driver has taken. It may still be loading."""
        key, now = demand.model.key, asyncio.get_running_loop().time
        start = now()
        async with self._locks[key]:
            while not self.is_settled(demand.model):
                survey = await Survey.take(self._directory)
                try:
                    if survey.is_mesh or now() - start > _MEETING_S:
                        await self._settle(demand, survey, evict=True)
                        break
                except Failure as failure:
                    if failure.kind not in (Kind.BUSY, Kind.PLAN_LOST) or now() - start > WAIT_FOR_MEMORY_S:
                        raise
                await asyncio.sleep(_RETRY_S * (0.5 + self._rng.random()))  # so that rivals fall out of step
            self.wanted[key] = replace(demand)  # a new object, by which the keeper sees that it was asked for again
            return self._latest[key]

    async def switch(self, model: Model, spread: bool) -> None:
        """The model's next plan, by whichever node, is spread or not, whatever their --spread."""
        async with self._locks[model.key]:
            plans = (d.blueprint for d in (await Survey.take(self._directory)).deployments())
            known = [self._wishes_for(model), *(plan.wishes for plan in plans if plan.model.key == model.key)]
            self._switched[model.key] = Wishes(spread=spread, switches=1 + max(wishes.switches for wishes in known))
            self._settled_among.pop(model.key, None)

    async def unload(self, model: Model) -> None:
        for deployment in (await Survey.take(self._directory)).deployments():
            if (blueprint := deployment.blueprint).model.key == model.key:
                if not await self.driver_of(blueprint).retire(blueprint.plan.id, for_good=True):
                    raise Failure(Kind.BUSY, f"{model.name} is in use. Unload it when it is idle.")
                self.doubt(blueprint)
        self.wanted.pop(model.key, None)

    async def fetch_shares(self, demand: Demand) -> Plan:
        """Each node gets the layers that it would run if no other model were loaded. Nothing is loaded."""
        survey = await Survey.take(self._directory)
        holdings = await holdings_of(self._directory, survey.statuses, demand.model)
        try:
            plan = decide(
                "", demand, self._wishes_for(demand.model), survey.with_only(demand.model), holdings
            ).blueprint.plan
        except Failure as refusal:
            raise explained(refusal, demand, survey, holdings, []) from None

        async def fetch(stage: Stage) -> None:
            try:
                await self._directory.peer(stage.node_id, stage.node_name).fetch(demand.model, stage.layers)
            except Failure as failure:
                raise Failure(Kind.UNAVAILABLE, f"On {stage.node_name}: {failure.message}") from failure

        async with asyncio.TaskGroup() as group:
            for stage in plan.stages:
                group.create_task(fetch(stage))
        return plan

    async def teach(self, blueprint: Blueprint, lexicon: Lexicon) -> None:
        if (lesson := (blueprint.plan.id, lexicon.id)) not in self._taught:
            await self.driver_of(blueprint).teach(blueprint.plan.id, lexicon)
            self._taught.append(lesson)

    async def tend(self, demand: Demand) -> None:
        """One attempt, with no request waiting and at no other model's cost."""
        if not (lock := self._locks[demand.model.key]).locked():
            async with lock:
                await self._settle(demand, await Survey.take(self._directory), evict=False)

    def _wishes_for(self, model: Model) -> Wishes:
        """A switch that was set on another node is remembered too, in case that node is the one to be lost."""
        wishes, latest = self._wishes.spread_as(self._switched.get(model.key, Wishes())), self._latest.get(model.key)
        return wishes.spread_as(latest.wishes) if latest and latest.wishes.switches else wishes

    async def _settle(self, demand: Demand, survey: Survey, evict: bool) -> None:
        adopted = await self._attempt(demand, survey, evict)
        if adopted.blueprint != (latest := self._latest.get(demand.model.key)):
            self._before[demand.model.key], self._latest[demand.model.key] = latest, adopted.blueprint
        # A node that was too slow for this survey is asked again with the next request.
        self._settled_among[demand.model.key] = set(survey.statuses) if adopted.final else set()

    async def _attempt(self, demand: Demand, survey: Survey, evict: bool) -> Adopt:
        for deployment in survey.running():  # a plan for a new adapter keeps those in use
            if deployment.blueprint.model.key == demand.model.key:
                adapters = demand.model.adapters + demand.model.lacks(deployment.blueprint.model)[:_ADAPTERS_KEPT]
                demand = replace(demand, model=replace(demand.model, adapters=adapters))
        holdings = await holdings_of(self._directory, survey.statuses, demand.model)
        plan_id = f"{self._rng.getrandbits(64):016x}"
        try:
            decision = decide(plan_id, demand, self._wishes_for(demand.model), survey, holdings, evict)
        except Failure as refusal:
            raise explained(refusal, demand, survey, holdings, self.lost(demand.model, survey)) from None
        if isinstance(decision, Adopt):
            return decision
        if demand.draft and decision.blueprint.wishes.speculate:
            holdings = await holdings_of(self._directory, survey.statuses, demand.draft.model)
            decision = with_draft(decision, demand.draft, survey, holdings)
        await self._deploy(decision)
        return Adopt(decision.blueprint, final=True)

    async def _deploy(self, decision: Deploy) -> None:
        for old in (deployment.blueprint for deployment in decision.retire):
            if not await self.driver_of(old).retire(old.plan.id):
                raise Failure(Kind.BUSY, f"{old.model.name} is in use and must make room. Try again when it is idle.")
            self.doubt(old)
        plan = decision.blueprint.plan
        async with AsyncExitStack() as undo:
            for stage in sorted(plan.one_stage_a_node, key=lambda stage: stage.node_id):
                peer = self._directory.peer(stage.node_id, stage.node_name)
                undo.push_async_callback(_release, peer, plan.id)
                await peer.reserve(decision.blueprint)
            await self.driver_of(decision.blueprint).drive(plan.id)
            undo.pop_all()

    def driver_of(self, blueprint: Blueprint) -> Peer:
        first = blueprint.plan.stages[0]
        return self._directory.peer(first.node_id, first.node_name)


async def _release(peer: Peer, plan_id: str) -> None:
    with suppress(Failure):  # a lease that cannot be released expires
        await peer.release(plan_id)

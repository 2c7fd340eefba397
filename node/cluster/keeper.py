"""Keeping the models that this node has asked for: loading a lost one again, and moving one to where it runs better."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass, replace

from api.errors import Failure, Kind
from node.cluster.decision import Demand
from node.cluster.peer import Directory
from node.cluster.placement import Placement
from node.cluster.survey import Survey
from node.cluster.values import State

_LOOK_EVERY_S = 1
_SOON_S, _LATER_S = 2, 30
_MOST_LOADS = 3
_RETURNS_WITHIN_S = 300  # a node that only restarts should cost no download. A request does not wait for it
_CROWDED_OUT_S = 60  # after this, a model whose memory others have taken waits for a request


@dataclass
class _Care:
    shape: object = None  # the cluster, at the last attempt
    next_try: float = 0
    loads: int = 0  # that it has started since the model was last ready
    busy_since: float | None = None
    lost_at: float | None = None
    failure: Failure | None = None  # why it is not ready


class Keeper:
    """It never unloads another model, so two keepers cannot take turns at evicting each other's."""

    def __init__(self, directory: Directory, placement: Placement, pinned: Collection[str] = ()) -> None:
        """`pinned` names the models that it never gives up on."""
        self._directory, self._placement, self.pinned = directory, placement, pinned
        self._cares: dict[object, _Care] = {}  # by model key

    @property
    def waiting(self) -> dict[str, Failure]:
        """By name, the models that were lost and are not back yet."""
        cares = ((demand, self._cares.get(key)) for key, demand in self._placement.wanted.items())
        return {demand.model.name: care.failure for demand, care in cares if care and care.failure}

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY_S)
            self._cares = {key: care for key, care in self._cares.items() if key in self._placement.wanted}
            if wanted := dict(self._placement.wanted):
                survey = await Survey.take(self._directory)
                for key, demand in wanted.items():
                    if key not in self._placement.wanted:
                        continue  # it has been unloaded meanwhile
                    if not await self._look_after(demand, self._cares.setdefault(key, _Care()), survey):
                        del self._cares[key]
                        if self._placement.wanted.get(key) is demand:  # else a request has come meanwhile
                            del self._placement.wanted[key]

    async def _look_after(self, demand: Demand, care: _Care, survey: Survey) -> bool:
        """False once it is no longer wanted."""
        model, now = demand.model, asyncio.get_running_loop().time()
        deployments = [d for d in survey.deployments() if d.blueprint.model.key == model.key]
        if running := next((d for d in deployments if d.state is not State.FAILED), None):
            if running.state is State.READY:
                care.failure, care.busy_since, care.lost_at, care.loads = None, None, None, 0
            if not running.idle or (care.shape == survey.shape and self._placement.is_settled(model)):
                return True
        elif any(model.key in status.unwanted for status in survey.statuses.values()):
            return False
        else:
            failures = [d.failure for d in deployments if d.failure and d.failure.kind.needs_new_plan]
            lost = [
                Failure(Kind.PLAN_LOST, f"{name} left the cluster.") for name in self._placement.lost(model, survey)
            ]
            if not deployments and not any(status.leases for status in survey.statuses.values()):
                lost.append(Failure(Kind.PLAN_LOST, f"{model.name} was unloaded, and nothing took its place."))
            if not (failure := next(filter(None, [care.failure, *failures, *lost]), None)):
                return False  # it made room for another, or cannot run at all
            if care.loads >= _MOST_LOADS and model.name not in self.pinned:
                return False  # it may be what brings its workers down
            care.failure, care.lost_at = failure, care.lost_at or now
        if care.shape == survey.shape and now < care.next_try:
            return True
        care.shape, care.next_try = survey.shape, now + _SOON_S
        try:
            may_fetch = demand.may_fetch and (care.lost_at is None or now - care.lost_at > _RETURNS_WITHIN_S)
            await self._placement.tend(replace(demand, may_fetch=may_fetch))
        except Failure as refusal:
            care.busy_since = (care.busy_since or now) if refusal.kind is Kind.BUSY else None
            care.failure = refusal  # even if it was running: the attempt may have unloaded it
            if refusal.kind is not Kind.BUSY and not refusal.kind.needs_new_plan:
                care.next_try = now + _LATER_S
        else:
            care.loads += not running
            if not running and any(d.failure and not d.failure.kind.needs_new_plan for d in deployments):
                care.next_try = now + _LATER_S  # it failed by a fault of its own, and may again
        return now - (care.busy_since or now) < _CROWDED_OUT_S

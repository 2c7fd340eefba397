"""Pairing a model with the --draft model, where that can guess for it."""

import asyncio
import logging
from dataclasses import replace

from download.names import ModelName
from node.cluster.decision import Demand
from node.failures import EXPECTED, as_failure
from node.models.catalog import Catalog, OpenModel
from partitioning.units import format_bytes

log = logging.getLogger("hearth")

_SAMPLE = "The 3 quick foxes (naïvely) jumped: 1,024 times!\n    def f(x): return x  # 你好"
_TRY_AGAIN_S = 120


class Drafts:
    def __init__(self, catalog: Catalog, name: ModelName | None) -> None:
        self._catalog, self._name = catalog, name
        self._not_before, self._unsuited = 0.0, set[str]()

    async def demand_of(self, model: OpenModel) -> Demand:
        """A draft model only ever saves time, so trouble with it is told and fails no request."""
        if (draft := await self.open()) is None or draft.demand.model.key == model.demand.model.key:
            return model.demand
        small, large = (sum(layer.weight_bytes for layer in m.demand.costs.layers) for m in (draft, model))
        if await asyncio.to_thread(lambda: draft.tokenizer.encode(_SAMPLE) != model.tokenizer.encode(_SAMPLE)):
            why = "its tokenizer differs. Name a small model of that family"
        elif small >= large:
            why = (
                f"its layers take {format_bytes(small)}, against {format_bytes(large)}. Add :q4, or name a smaller one"
            )
        else:
            return replace(model.demand, draft=draft.demand)
        if str(model.name) not in self._unsuited:
            self._unsuited.add(str(model.name))
            log.warning("--draft %s is not used for %s: %s.", draft.name, model.name, why)
        return model.demand

    async def open(self) -> OpenModel | None:
        if self._name is None or asyncio.get_running_loop().time() < self._not_before:
            return None
        try:
            return await self._catalog.open(self._name)
        except EXPECTED as error:
            self._not_before = asyncio.get_running_loop().time() + _TRY_AGAIN_S
            log.warning("--draft is not used. %s", as_failure(error).message)
            return None

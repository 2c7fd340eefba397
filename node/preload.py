"""Loading the models of --model. Devices start in any order, so each is looked at again when the cluster changes."""

import asyncio
import logging
from collections.abc import Sequence

from api.errors import Failure, Kind
from download.names import ModelName
from inference.request import Sampling, TokenRequest
from node.catalog import Catalog
from node.cluster.decision import Demand
from node.cluster.peer import Directory
from node.cluster.placement import Placement
from node.cluster.replay import tokens_of
from node.cluster.survey import Survey
from node.failures import EXPECTED, as_failure

log = logging.getLogger("hearth")

_NO_TOKENS = TokenRequest((0,), 1, 1, frozenset(), Sampling())
_LOOK_EVERY_S = 1


class Preloader:
    def __init__(
        self, names: Sequence[ModelName], directory: Directory, catalog: Catalog, placement: Placement
    ) -> None:
        self.names, self._directory, self._catalog, self._placement = names, directory, catalog, placement
        self.waiting = dict.fromkeys(map(str, names), "")  # those not yet loaded, with the reason if one was refused

    async def run(self, delay_s: float) -> None:
        """The delay lets neighbours be found, so that the first plan is usually the last."""
        await asyncio.sleep(delay_s)
        async with asyncio.TaskGroup() as group:
            for name in self.names:
                group.create_task(self._look_after(name))

    async def _look_after(self, name: ModelName) -> None:
        try:
            demand = (await self._catalog.open(name)).demand
        except EXPECTED as error:
            self._refused(name, as_failure(error))
            return
        while True:
            nodes = self._directory.nodes()
            try:
                async for _ in tokens_of(self._placement, demand, _NO_TOKENS):
                    self.waiting.pop(str(name), None)
            except Failure as failure:
                self._refused(name, failure)
                while failure.kind is not Kind.BUSY and self._directory.nodes() == nodes:  # noqa: ASYNC110
                    await asyncio.sleep(_LOOK_EVERY_S)
                continue
            await asyncio.sleep(_LOOK_EVERY_S)
            # Once it has made room for another model, it waits for a request like any other.
            while self._placement.is_settled(demand.model) or not await self._is_running(demand):  # noqa: ASYNC110
                await asyncio.sleep(_LOOK_EVERY_S)

    async def _is_running(self, demand: Demand) -> bool:
        running = (await Survey.take(self._directory)).running()
        return any(deployment.blueprint.model.key == demand.model.key for deployment in running)

    def _refused(self, name: ModelName, failure: Failure) -> None:
        self.waiting[str(name)] = failure.message
        log.warning("%s", failure.message)

"""Loading each --model and checking each --lora. Devices start in any order, so a change brings another look."""

import asyncio
import logging
from collections.abc import Awaitable
from itertools import count

from api.errors import Failure
from download.names import ModelName
from node.cluster.peer import Directory
from node.cluster.values import Node
from node.failures import EXPECTED, as_failure
from node.gateway.models import Models
from node.models.drafts import Drafts
from node.models.options import ModelOptions
from node.terminal import one_line

log = logging.getLogger("hearth")

_LOOK_EVERY_S = 1
_RETRY_S = 30


class Preloader:
    def __init__(self, options: ModelOptions, directory: Directory, drafts: Drafts, models: Models) -> None:
        self._directory, self._drafts, self._models = directory, drafts, models
        self.names, self._loras = options.preload, list(options.loras)
        # Those not yet loaded, with the reason where one was refused.
        self.waiting: dict[str, Failure | None] = dict.fromkeys(map(str, self.names))

    async def run(self, settled: Awaitable[object]) -> None:
        """It waits for neighbours and measurements, so that the first plan is usually the last."""
        await settled
        async with asyncio.TaskGroup() as group:
            group.create_task(self._drafts.open())
            for lora in self._loras:
                group.create_task(self._check_lora(ModelName(lora)))
            for name in self.names:
                group.create_task(self._load(name))

    def sound_loras(self) -> list[str]:
        return [name for name in self._loras if not self.waiting.get(name)]

    async def _check_lora(self, name: ModelName) -> None:
        while True:
            nodes = set(self._directory.nodes())
            try:
                await self._models.open(name)
            except EXPECTED as error:
                await self._after_refusal(name, as_failure(error), nodes)
            else:
                self.waiting.pop(str(name), None)
                return

    async def _load(self, name: ModelName) -> None:
        while True:
            nodes = set(self._directory.nodes())
            try:
                await self._models.load(name, loras=True)
            except EXPECTED as error:
                await self._after_refusal(name, as_failure(error), nodes)
            else:
                self.waiting.pop(str(name), None)
                return

    async def _after_refusal(self, name: ModelName, failure: Failure, nodes: set[Node]) -> None:
        """Wait for another node, or, if the trouble may pass by itself, for a while."""
        if str(self.waiting.get(str(name))) != failure.message:
            log.warning("%s", one_line(failure.message))
        self.waiting[str(name)] = failure
        for waited_s in count(0, _LOOK_EVERY_S):
            await asyncio.sleep(_LOOK_EVERY_S)
            if set(self._directory.nodes()) != nodes or (failure.kind.status == 503 and waited_s >= _RETRY_S):
                return

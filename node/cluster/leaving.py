"""Handing a node's work to the others before it stops."""

import asyncio

from node.cluster.host import Host
from node.cluster.peer import Directory
from node.cluster.survey import Survey, holdings_of
from node.cluster.values import Blueprint

_LOOK_EVERY_S = 0.2


async def hand_over(host: Host, directory: Directory) -> None:
    """Answers move at once if the others can hold their model. If not, they are let finish; the caller sets a limit."""

    async def pass_on(blueprint: Blueprint) -> None:
        while await _is_needed(blueprint, directory):  # noqa: ASYNC110
            await asyncio.sleep(_LOOK_EVERY_S)
        await host.give_up(blueprint.plan.id)

    host.leaving = True
    await asyncio.gather(*map(pass_on, host.blueprints()))


async def _is_needed(blueprint: Blueprint, directory: Directory) -> bool:
    survey = await Survey.take(directory)
    if not (busy := [d for d in survey.running() if d.blueprint.plan.id == blueprint.plan.id and d.requests]):
        return False
    holders = survey.devices(await holdings_of(directory, survey.statuses, blueprint.model), fetching=False)
    room_bytes = sum(device.memory_bytes for device in survey.free_memory(holders, busy) if device.layers is None)
    return room_bytes < sum(stage.memory_bytes for stage in blueprint.plan.stages)

"""Choosing the context, the devices and the size of the KV pool."""

from bisect import bisect_left
from collections.abc import Sequence

from partitioning import dealing
from partitioning.plan import Device, ModelCosts, Plan, Stage

DEFAULT_CONTEXT = 32_768
SHORTEST_CONTEXT = 512  # a plan is not shortened below this unless the user asks for it
CONTEXT_STEP = 256
MOST_CONTEXTS_POOLED = 4


def wanted_context(costs: ModelCosts, requested: int | None) -> int:
    return min(requested or DEFAULT_CONTEXT, costs.max_context)


def fits(devices: Sequence[Device], costs: ModelCosts, context: int) -> bool:
    return dealing.fewest(costs.layer_bytes(context), _rooms(_ranked(devices), costs, context)) is not None


def longest_context(devices: Sequence[Device], costs: ModelCosts, limit: int) -> int | None:
    """The longest useful context up to `limit` that the devices hold together."""
    descending = [limit, *reversed(range(SHORTEST_CONTEXT, limit, CONTEXT_STEP))]
    index = bisect_left(descending, True, key=lambda context: fits(devices, costs, context))
    return descending[index] if index < len(descending) else None


def choose_context(devices: Sequence[Device], costs: ModelCosts, requested: int | None) -> int | None:
    """A requested context is met or refused; the default one is shortened until it fits."""
    wanted = wanted_context(costs, requested)
    if requested is None:
        return longest_context(devices, costs, wanted)
    return wanted if fits(devices, costs, wanted) else None


def make_plan(plan_id: str, devices: Sequence[Device], costs: ModelCosts, context: int, *, spread: bool) -> Plan | None:
    """The fewest devices that hold the model, or with `spread` as many as can take a layer. None if it does not fit."""
    ranked = _ranked(devices)
    layer_bytes, rooms = costs.layer_bytes(context), _rooms(ranked, costs, context)
    needed = dealing.fewest(layer_bytes, rooms)
    if needed is None:
        return None
    wider = [list(range(count)) for count in range(len(ranked), len(needed), -1)] if spread else []
    chosen, ranges = next(
        (indexes, ranges)
        for indexes in [*wider, needed]
        if (ranges := dealing.in_proportion(layer_bytes, [rooms[index] for index in indexes]))
    )

    loads = [sum(layer_bytes[layer] for layer in layers) for layers in ranges]
    token_bytes = [sum(costs.layers[layer].kv_bytes_per_token for layer in layers) for layers in ranges]
    # More KV lets long conversations run side by side. It leaves most of what is spare to other models.
    spare_tokens = min(
        (rooms[index] - load) // 4 // max(size, 1) for index, load, size in zip(chosen, loads, token_bytes, strict=True)
    )
    one_context = costs.pool_tokens(context)
    extra_tokens = min(spare_tokens // costs.page_tokens * costs.page_tokens, (MOST_CONTEXTS_POOLED - 1) * one_context)

    stages = tuple(
        Stage(
            ranked[index].id,
            ranked[index].name,
            layers,
            costs.fixed_bytes(context, driver=index == 0) + load + extra_tokens * size,
        )
        for index, layers, load, size in zip(chosen, ranges, loads, token_bytes, strict=True)
    )
    left_out = [device for index, device in enumerate(ranked) if index not in chosen]
    return Plan(plan_id, stages, context, one_context + extra_tokens, _reason(stages, left_out, costs, spread))


def _ranked(devices: Sequence[Device]) -> list[Device]:
    return sorted(devices, key=lambda device: (-device.memory_bytes, device.id))


def _rooms(ranked: Sequence[Device], costs: ModelCosts, context: int) -> list[int]:
    return [device.memory_bytes - costs.fixed_bytes(context, driver=index == 0) for index, device in enumerate(ranked)]


def _reason(stages: Sequence[Stage], left_out: Sequence[Device], costs: ModelCosts, spread: bool) -> str:
    if spread and not left_out:
        return "spread over all nodes on request"
    if spread:
        why = (
            "there are more nodes than layers" if len(stages) == len(costs.layers) else "too little memory for a layer"
        )
        return f"spread on request, without {', '.join(device.name for device in left_out)}: {why}"
    reason = "fits on one node" if len(stages) == 1 else f"needs {len(stages)} nodes"
    if left_out:
        reason += "; each further node would add a hop to every token (--spread uses them all)"
    return reason

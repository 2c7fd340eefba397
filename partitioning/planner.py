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
    return _line_up(devices, costs, context) is not None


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
    if (line_up := _line_up(devices, costs, context)) is None:
        return None
    (ranked, rooms, needed), layer_bytes = line_up, costs.layer_bytes(context)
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
        (rooms[index].size_bytes - load) // 4 // max(size, 1)
        for index, load, size in zip(chosen, loads, token_bytes, strict=True)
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


def _line_up(
    devices: Sequence[Device], costs: ModelCosts, context: int
) -> tuple[list[Device], list[dealing.Room], list[int]] | None:
    """The devices with the driver first, their rooms, and the fewest of them that hold the model."""
    by_memory = sorted(devices, key=lambda device: (-device.memory_bytes, device.id))
    for driver in (device for device in by_memory if device.can_drive):
        others = sorted((d for d in by_memory if d is not driver), key=lambda d: min(d.layers or (), default=0))
        ranked = [driver, *others]
        rooms = [
            dealing.Room(d.memory_bytes - costs.fixed_bytes(context, driver=d is driver), d.layers) for d in ranked
        ]
        if needed := dealing.fewest(costs.layer_bytes(context), rooms):
            return ranked, rooms, needed
        if all(device.layers is None for device in devices):
            break  # a smaller driver can help only by the layers that it holds
    return None


def _reason(stages: Sequence[Stage], left_out: Sequence[Device], costs: ModelCosts, spread: bool) -> str:
    if spread and not left_out:
        return "spread over all nodes on request"
    if spread:
        why = (
            "there are more nodes than layers"
            if len(stages) == len(costs.layers)
            else "too little memory for a layer, or not its files"
        )
        return f"spread on request, without {', '.join(device.name for device in left_out)}: {why}"
    reason = "fits on one node" if len(stages) == 1 else f"needs {len(stages)} nodes"
    if left_out:
        reason += "; each further node would add a hop to every token (--spread uses them all)"
    return reason

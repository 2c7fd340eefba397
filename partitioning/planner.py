"""Choosing the context, the devices and the size of the KV pool."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import combinations, islice

from partitioning import dealing, speed
from partitioning.plan import Device, ModelCosts, Plan, Stage

DEFAULT_CONTEXT = 32_768
SHORTEST_CONTEXT = 512  # a plan is not shortened below this unless the user asks for it
CONTEXT_STEP = 256
MOST_CONTEXTS_POOLED = 4
MOST_SLOTS = 24
# The share of a set's time for a token that another must beat: one of the same size, and one with a further device.
_BEYOND_NOISE, _CLEARLY_FASTER = 0.9, 0.75
_WORTH_MOVING_S = 0.003
_SETS_TRIED = 128  # of each size, those with the fastest devices first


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
    """The fastest of the fewest devices, or with `spread` as many as can take a layer. None if it does not fit."""
    devices = (rated := speed.with_rates(devices)) or devices
    if (line_up := _line_up(devices, costs, context)) is None:
        return None
    ranked, needed = line_up
    wider = [ranked[:count] for count in range(len(ranked), len(needed), -1)] if spread else []
    ring, why = next(ring for ring in [*wider, needed] if _deal(ring, costs, context)), ""
    if rated and not spread:
        ring, why = _fastest(ring, devices, costs, context)
    if (ordered := speed.in_best_order(ring, costs)) != ring and _deal(ordered, costs, context):
        ring, why = ordered, f"{why}; ordered by link times"

    ranges, layer_bytes = _deal(ring, costs, context), costs.layer_bytes(context)
    loads = [sum(layer_bytes[layer] for layer in layers) for layers in ranges]
    spare = [room.size_bytes - load for room, load in zip(_rooms(ring, costs, context), loads, strict=True)]

    def state_bytes(layers: range, tokens: int, slots: int) -> int:
        return sum(costs.layers[layer].state_bytes(context, tokens, slots) for layer in layers)

    def affordable(tokens: int, slots: int) -> int:
        return min(
            size // 4 // max(state_bytes(layers, tokens, slots), 1) for size, layers in zip(spare, ranges, strict=True)
        )

    # More state lets long conversations run side by side. It leaves at least half of what is spare to other models.
    one_context, has_slots = costs.pool_tokens(context), any(layer.in_slots(context) for layer in costs.layers)
    extra_tokens = min(affordable(costs.page_tokens, 0) * costs.page_tokens, (MOST_CONTEXTS_POOLED - 1) * one_context)
    extra_slots = min(affordable(0, 1), MOST_SLOTS - costs.fewest_slots)

    stages = tuple(
        Stage(d.id, d.name, layers, d.memory_bytes - size + state_bytes(layers, extra_tokens, extra_slots))
        for d, layers, size in zip(ring, ranges, spare, strict=True)
    )
    left_out = [device for device in ranked if device not in ring]
    reason = _reason(stages, left_out, costs, spread) if spread or len(ring) == len(needed) else _one_more(needed)
    return Plan(
        plan_id,
        stages,
        context,
        one_context + extra_tokens,
        reason + why,
        has_slots * (costs.fewest_slots + extra_slots),
    )


def is_clearly_faster(new: Plan, old: Plan, devices: Sequence[Device], costs: ModelCosts) -> bool:
    """By enough to be worth loading the model again."""
    by_id = {device.id: device for device in speed.with_rates(devices)}
    if any(stage.node_id not in by_id for stage in old.stages):
        return False
    new_s, old_s = (speed.token_s([by_id[s.node_id] for s in plan.stages], costs, plan.context) for plan in (new, old))
    return new_s < min(_CLEARLY_FASTER * old_s, old_s - _WORTH_MOVING_S)


def _line_up(devices: Sequence[Device], costs: ModelCosts, context: int) -> tuple[list[Device], list[Device]] | None:
    """The devices by memory with the driver first, and the fewest of them that hold the model, in ring order."""
    by_memory = sorted(devices, key=lambda device: (-device.memory_bytes, device.id))
    for driver in (device for device in by_memory if device.can_drive):
        others = sorted((d for d in by_memory if d is not driver), key=lambda d: min(d.layers or (), default=0))
        ranked = [driver, *others]
        if needed := dealing.fewest(costs.layer_bytes(context), _rooms(ranked, costs, context)):
            return ranked, [ranked[index] for index in needed]
        if all(device.layers is None for device in devices):
            break  # a smaller driver can help only by the layers that it holds
    return None


def _rooms(ring: Sequence[Device], costs: ModelCosts, context: int) -> list[dealing.Room]:
    cuts = costs.cuts
    return [
        dealing.Room(d.memory_bytes - costs.fixed_bytes(context, driver=d is ring[0]), d.layers, cuts) for d in ring
    ]


def _deal(ring: Sequence[Device], costs: ModelCosts, context: int) -> list[range]:
    """Empty unless every device can have some layers."""
    return dealing.in_proportion(costs.layer_bytes(context), _rooms(ring, costs, context)) or []


def _fastest(
    roomiest: list[Device], devices: Sequence[Device], costs: ModelCosts, context: int
) -> tuple[list[Device], str]:
    """Of the sets as small as `roomiest`, or one device larger, the fastest; and the figures for that choice."""

    def token_s(ring: Sequence[Device]) -> float:
        return speed.token_s(speed.in_best_order(ring, costs, thorough=False), costs, context)

    best, by_speed = roomiest, sorted(devices, key=lambda device: -device.bytes_per_s)
    for size, share in ((len(roomiest), _BEYOND_NOISE), (len(roomiest) + 1, _CLEARLY_FASTER)):
        line_ups = (_line_up(chosen, costs, context) for chosen in islice(combinations(by_speed, size), _SETS_TRIED))
        limit_s = share * token_s(best)
        faster = sorted((ring for ring, _ in filter(None, line_ups) if token_s(ring) < limit_s), key=token_s)
        best = next((ring for ring in faster if _deal(ring, costs, context)), best)
    if best is roomiest:
        return best, ""
    return best, (
        f"; chosen for speed: an estimated {1000 * token_s(best):.0f} ms a token, "
        f"against {1000 * token_s(roomiest):.0f} ms on {' and '.join(device.name for device in roomiest)}"
    )


def _one_more(needed: Sequence[Device]) -> str:
    return f"would fit on {'one node' if len(needed) == 1 else f'{len(needed)} nodes'}, and is faster on one more"


def _reason(stages: Sequence[Stage], left_out: Sequence[Device], costs: ModelCosts, spread: bool) -> str:
    if spread and not left_out:
        return "spread over all nodes on request"
    if spread:
        why = (
            f"there are more nodes than layers{' that can be parted' * (len(costs.cuts) <= len(costs.layers))}"
            if len(stages) == len(costs.cuts) - 1
            else "too little memory for a layer, or not its files"
        )
        return f"spread on request, without {', '.join(device.name for device in left_out)}: {why}"
    reason = "fits on one node" if len(stages) == 1 else f"needs {len(stages)} nodes"
    if left_out:
        reason += "; each further node would add a hop to every token (--spread uses them all)"
    return reason

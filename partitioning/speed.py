"""How long a token would take round a ring of devices, from what they have measured."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, permutations

from partitioning.plan import Device, ModelCosts

_STAGE_S = 0.0005  # what a stage's own handling adds to each hop
_ORDERED_EXACTLY = 7  # devices; more are ordered by nearest neighbour
_WORTH_REORDERING_S = 0.001


def with_rates(devices: Sequence[Device]) -> list[Device]:
    """One that has not measured its memory counts as the slowest that has. Empty if none has."""
    slowest = min((device.bytes_per_s for device in devices if device.bytes_per_s), default=0)
    return [replace(device, bytes_per_s=device.bytes_per_s or slowest) for device in devices if slowest]


def token_s(ring: Sequence[Device], costs: ModelCosts, context: int) -> float:
    """A decode step reads each weight that it uses once. Layers are taken to be dealt exactly in proportion to room."""
    rooms = [max(d.memory_bytes - costs.fixed_bytes(context, driver=d is ring[0]), 1) for d in ring]
    weight_bytes = sum(layer.weight_bytes - layer.unread_bytes for layer in costs.layers)
    reading_s = sum(weight_bytes * room / sum(rooms) / d.bytes_per_s for d, room in zip(ring, rooms, strict=True))
    return reading_s + costs.head_bytes / ring[0].bytes_per_s + hops_s(ring, costs)


def hops_s(ring: Sequence[Device], costs: ModelCosts) -> float:
    return sum(_hop_s(a, b, costs) for a, b in pairwise([*ring, ring[0]])) if len(ring) > 1 else 0


def in_best_order(ring: Sequence[Device], costs: ModelCosts, thorough: bool = True) -> list[Device]:
    """The driver stays first. Devices that hold only some layers have no choice of place."""
    driver, *others = ring
    if any(device.layers is not None for device in ring):
        return list(ring)
    if thorough and len(ring) <= _ORDERED_EXACTLY:
        best = min(([driver, *order] for order in permutations(others)), key=lambda order: hops_s(order, costs))
    else:
        best = [driver]
        while others:
            best.append(min(others, key=lambda device: _hop_s(best[-1], device, costs)))
            others.remove(best[-1])
    return best if hops_s(best, costs) + _WORTH_REORDERING_S < hops_s(ring, costs) else list(ring)


def _hop_s(a: Device, b: Device, costs: ModelCosts) -> float:
    """A link that nobody has measured yet is taken to be as slow as the slowest of these two devices' others."""
    known = a.links.get(b.id) or b.links.get(a.id)
    links = [known] if known else [*a.links.values(), *b.links.values()]
    return _STAGE_S + max((link.round_trip_s / 2 + costs.hop_bytes / link.bytes_per_s for link in links), default=0)

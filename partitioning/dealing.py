"""Cutting a row of layers into contiguous ranges, given each device's room in bytes."""

from collections.abc import Sequence
from itertools import accumulate


def fewest(layer_bytes: Sequence[int], rooms: Sequence[int]) -> list[int] | None:
    """Fill the rooms in order until every layer is placed; the indexes of the rooms used, or None.

    The first room is the driver's and must take a layer. A later one that cannot is passed over.
    """
    used: list[int] = []
    placed = 0
    for index, room in enumerate(rooms):
        before = placed
        while placed < len(layer_bytes) and layer_bytes[placed] <= room:
            room -= layer_bytes[placed]
            placed += 1
        if placed > before:
            used.append(index)
        elif index == 0:
            return None
        if placed == len(layer_bytes):
            return used
    return None


def in_proportion(layer_bytes: Sequence[int], rooms: Sequence[int]) -> list[range] | None:
    """One non-empty range for every room, each fitting it, with sizes as near to proportional as whole layers allow.

    The sum of load² / room is least when load / room is the same everywhere. Minimising it over all cuts
    avoids the rounding that would leave one device with no layer or with one too many.
    """
    edges = [0, *accumulate(layer_bytes)]
    best: dict[int, tuple[float, list[range]]] = {0: (0.0, [])}  # by the number of layers placed
    for room in rooms:
        following: dict[int, tuple[float, list[range]]] = {}
        for first, (score, ranges) in best.items():
            for end in range(first + 1, len(edges)):
                load = edges[end] - edges[first]
                if load > room:
                    break
                total = score + load * load / room
                if end not in following or total <= following[end][0]:
                    following[end] = (total, [*ranges, range(first, end)])
        best = following
    return best[len(layer_bytes)][1] if len(layer_bytes) in best else None

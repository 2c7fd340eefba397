"""Cutting a row of layers into contiguous ranges, given each device's room."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

_ORDERS_TRIED = 64


@dataclass(frozen=True)
class Room:
    size_bytes: int
    layers: frozenset[int] | None  # the only ones that it can take
    cuts: frozenset[int]  # where its range may end

    def reach(self, layer_bytes: Sequence[int], first: int) -> int:
        """The end of the longest range from `first` that it can take."""
        end, left_bytes = first, self.size_bytes
        while end < len(layer_bytes) and layer_bytes[end] <= left_bytes and (self.layers is None or end in self.layers):
            end, left_bytes = end + 1, left_bytes - layer_bytes[end]
        return next((cut for cut in range(end, first, -1) if cut in self.cuts), first)


def fewest(layer_bytes: Sequence[int], rooms: Sequence[Room]) -> list[int] | None:
    """The indexes, in ring order, of the fewest rooms that take every layer, or None. The first is the driver's.

    Where any room can take any layer, the one that reaches furthest is always the best next one. Otherwise it
    may be the only one that holds a later layer, so several orders are followed at once.
    """
    width = 1 if all(room.layers is None for room in rooms) else _ORDERS_TRIED
    orders = [(placed, [0])] if (placed := rooms[0].reach(layer_bytes, 0)) else []
    while orders and orders[0][0] < len(layer_bytes):
        longer = [
            (end, [*order, index])
            for placed, order in orders
            for index, room in enumerate(rooms)
            if index not in order and (end := room.reach(layer_bytes, placed)) > placed
        ]
        best: dict[frozenset[int], tuple[int, list[int]]] = {}
        for end, order in sorted(longer, key=lambda entry: -entry[0]):
            best.setdefault(frozenset(order), (end, order))
        orders = list(best.values())[:width]
    return orders[0][1] if orders else None


def in_proportion(layer_bytes: Sequence[int], rooms: Sequence[Room]) -> list[range] | None:
    """One non-empty range for every room, each fitting it, with sizes as near to proportional as whole layers allow.

    The sum of load² / room is least when load / room is the same everywhere. Minimising it over all cuts
    avoids the rounding that would leave one device with no layer or with one too many.
    """
    edges = [0, *accumulate(layer_bytes)]
    best: dict[int, tuple[float, list[range]]] = {0: (0.0, [])}  # by the number of layers placed
    for room in rooms:
        following: dict[int, tuple[float, list[range]]] = {}
        for first, (score, ranges) in best.items():
            for end in filter(room.cuts.__contains__, range(first + 1, room.reach(layer_bytes, first) + 1)):
                total = score + (edges[end] - edges[first]) ** 2 / room.size_bytes
                if end not in following or total <= following[end][0]:
                    following[end] = (total, [*ranges, range(first, end)])
        best = following
    return best[len(layer_bytes)][1] if len(layer_bytes) in best else None

"""Cutting a row of layers into contiguous ranges, given each device's room."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

_ORDERS_TRIED = 64


@dataclass(frozen=True)
class Room:
    size_bytes: int
    layer_bytes: Sequence[int]  # what each of the model's layers would take of it
    layers: frozenset[int] | None  # the only ones that it can take
    cuts: frozenset[int]  # where its range may end
    tier: int = 0  # those of a higher one are slower

    def reach(self, first: int) -> int:
        """The end of the longest range from `first` that it can take."""
        end, left_bytes, sizes = first, self.size_bytes, self.layer_bytes
        while end < len(sizes) and sizes[end] <= left_bytes and (self.layers is None or end in self.layers):
            end, left_bytes = end + 1, left_bytes - sizes[end]
        return next((cut for cut in range(end, first, -1) if cut in self.cuts), first)


def fewest(rooms: Sequence[Room]) -> list[int] | None:
    """The indexes, in ring order, of the fewest rooms that take every layer, or None. The first is the driver's.

    Where any room can take any layer, the one that reaches furthest is always the best next one. Otherwise it
    may be the only one that holds a later layer, so several orders are followed at once.
    """
    width = 1 if all(room.layers is None for room in rooms) else _ORDERS_TRIED
    orders = [(placed, [0])] if (placed := rooms[0].reach(0)) else []
    while orders and orders[0][0] < len(rooms[0].layer_bytes):
        longer = [
            (end, [*order, index])
            for placed, order in orders
            for index, room in enumerate(rooms)
            if index not in order and (end := room.reach(placed)) > placed
        ]
        best: dict[frozenset[int], tuple[int, list[int]]] = {}
        for end, order in sorted(longer, key=lambda entry: -entry[0]):
            best.setdefault(frozenset(order), (end, order))
        orders = list(best.values())[:width]
    return orders[0][1] if orders else None


def deal(rooms: Sequence[Room]) -> list[range] | None:
    """One non-empty range for every room, each fitting it. The fastest are filled first, and equals in proportion.

    The sum of load² / room is least when load / room is the same everywhere. Minimising it over all cuts
    avoids the rounding that would leave one device with no layer or with one too many.
    """
    best: dict[int, tuple[tuple[int, float], list[range]]] = {0: ((0, 0.0), [])}  # by the number of layers placed
    for room in rooms:
        edges = [0, *accumulate(room.layer_bytes)]
        following: dict[int, tuple[tuple[int, float], list[range]]] = {}
        for first, ((slowness, imbalance), ranges) in best.items():
            for end in filter(room.cuts.__contains__, range(first + 1, room.reach(first) + 1)):
                score = (
                    slowness + room.tier * (end - first),
                    imbalance + (edges[end] - edges[first]) ** 2 / room.size_bytes,
                )
                if end not in following or score <= following[end][0]:
                    following[end] = (score, [*ranges, range(first, end)])
        best = following
    count = len(rooms[0].layer_bytes)
    return best[count][1] if count in best else None

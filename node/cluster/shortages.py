"""A pool that has run out of memory offers less for a while: another program has some, or the estimate was short."""

import asyncio

from api.errors import Failure, Kind

_FIRST_S, _LONGEST_S = 600, 6 * 3600  # it doubles each time that offering everything again has failed


class OutOfMemory(Failure):
    def __init__(self, message: str, free_bytes: int | None) -> None:
        """`free_bytes` is what the device had before the worker loaded anything, if it can tell."""
        super().__init__(Kind.OUT_OF_MEMORY, message)
        self.free_bytes = free_bytes


class Shortages:
    def __init__(self) -> None:
        self._by_pool: dict[str, tuple[int, float, float]] = {}  # its ceiling, since when, and for how long

    def record(self, pool: str, failure: OutOfMemory, own_bytes: int, others_bytes: int) -> None:
        """Of the lease that could not be met, and of the pool's others. Steps are large, since each costs a load."""
        room_bytes = own_bytes / 2
        if failure.free_bytes is not None:  # if that was enough, and it has happened before, it is no guide
            room_bytes = min(0.9 * failure.free_bytes, room_bytes if pool in self.ceilings else 0.9 * own_bytes)
        earlier_s = self._by_pool.get(pool, (0, 0, _FIRST_S / 2))[2]
        lasting_s = earlier_s if pool in self.ceilings else min(2 * earlier_s, _LONGEST_S)
        self._by_pool[pool] = (others_bytes + int(room_bytes), asyncio.get_running_loop().time(), lasting_s)

    @property
    def ceilings(self) -> dict[str, int]:
        now = asyncio.get_running_loop().time()
        return {pool: size for pool, (size, since, lasting_s) in self._by_pool.items() if now < since + lasting_s}

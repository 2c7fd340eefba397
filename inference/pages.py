"""Which pages of the KV pool are in use. The pages themselves live in the back ends."""

import heapq
from collections.abc import Iterable


class PagePool:
    def __init__(self, count: int) -> None:
        self._free = list(range(count))

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        """Lowest first, so that the far end of the pool is never touched and takes no memory."""
        return [heapq.heappop(self._free) for _ in range(count)]

    def give_back(self, pages: Iterable[int]) -> None:
        for page in pages:
            heapq.heappush(self._free, page)

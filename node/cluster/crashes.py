"""Back-off for one model's workers on one node."""

import asyncio

from api.errors import Failure

_RESTING_FROM = 3  # crashes. From then on plans leave this node out for a while, so that others take the layers
_LONGEST_REST_S = 60
_FORGIVEN_AFTER_S = 600


class Crashes:
    def __init__(self) -> None:
        self._count, self._at, self._cause = 0, 0.0, ""

    def record(self, failure: Failure, while_loading: bool) -> None:
        """A load that crashed or stuck would most likely do so again."""
        now = asyncio.get_running_loop().time()
        self._count = (self._count if now - self._at < _FORGIVEN_AFTER_S else 0) + 1
        self._count, self._at, self._cause = max(self._count, _RESTING_FROM * while_loading), now, failure.message

    @property
    def wait_s(self) -> float:
        """Until the next worker may start: nothing after the first crash, then 2, 4, 8 seconds and so on."""
        pause_s = min(2.0 ** min(self._count - 1, 10), _LONGEST_REST_S) if self._count > 1 else 0
        return max(self._at + pause_s - asyncio.get_running_loop().time(), 0)

    @property
    def excuse(self) -> str:
        """Empty unless the node is resting."""
        resting = self._count >= _RESTING_FROM and self.wait_s
        return f"{self._cause} It is tried again in {self.wait_s:.0f} s." if resting else ""

"""Telling a worker that is stuck from one that is slow: by whether it runs at all, never by how long it takes."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import psutil

# In looks, not seconds, so that a machine that has slept does not blame its worker.
_LOOK_EVERY_S = 1
_FROZEN_LOOKS, _BLOCKED_LOOKS = 6, 60  # a disk may take long to spin up


async def until_stuck(pid: int, has_work: Callable[[], bool]) -> str:
    """Returns what is wrong."""
    before, frozen, blocked = None, 0, 0
    while True:
        await asyncio.sleep(_LOOK_EVERY_S)
        with suppress(psutil.Error, OSError):  # its end is noticed elsewhere
            process = psutil.Process(pid)
            progress = (process.cpu_times()[:2], process.num_ctx_switches())
            frozen = frozen + 1 if process.status() == psutil.STATUS_STOPPED else 0
            blocked, before = blocked + 1 if has_work() and progress == before else 0, progress
        if frozen >= _FROZEN_LOOKS:
            return "was frozen"
        if blocked >= _BLOCKED_LOOKS:
            return f"made no progress for {blocked * _LOOK_EVERY_S:.0f} s, perhaps waiting for a disk"

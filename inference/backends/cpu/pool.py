"""The threads that share a kernel's work.

A decode step starts hundreds of parallel jobs, so starting one must cost about a microsecond. Numba's own
threading does that only through OpenMP, which is absent or unsafe on some platforms. Here the caller posts a job
on a shared board and starts on it; helpers take tasks from the same counter. The caller waits only for tasks
that were taken, so a helper that is asleep or descheduled costs nothing, and a slow core simply takes fewer.
"""

import threading
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from inference.backends.cpu.emit import I32, I64, Builder, Value, call, operation
from inference.backends.cpu.scalars import address
from inference.backends.cpu.target import helper, kernel

# Places on the board. The two counters have a cache line each.
_UNTAKEN, _DONE, _FUNCTION, _TASKS, THREADS, _ARGUMENTS, _SIZE = 0, 16, 32, 33, 34, 35, 64
_SPINS_PER_YIELD = 256
_YIELDS_BEFORE_SLEEP = 4000  # a few milliseconds: longer than the gap between two steps of one answer

_int = types.int64


def _slot(builder: Builder, place: Value) -> Value:
    return builder.inttoptr(place, I64.as_pointer())


@operation(_int(_int))
def _read(builder: Builder, place: Value) -> Value:
    return builder.load_atomic(_slot(builder, place), "acquire", 8)


@operation(_int(_int, _int))
def _add(builder: Builder, place: Value, amount: Value) -> Value:
    return builder.atomic_rmw("add", _slot(builder, place), amount, "acq_rel")


@operation(types.boolean(_int, _int, _int))
def _replace(builder: Builder, place: Value, old: Value, new: Value) -> Value:
    return builder.extract_value(builder.cmpxchg(_slot(builder, place), old, new, "acq_rel", "acquire"), 1)


@operation(types.void(_int, _int, _int, _int))
def _call_task(builder: Builder, function: Value, arguments: Value, index: Value, thread: Value) -> None:
    kind = ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64, I64])
    builder.call(builder.inttoptr(function, kind.as_pointer()), [_slot(builder, arguments), index, thread])


@operation(types.void())
def _yield(builder: Builder) -> None:
    call(builder, "sched_yield", I32)


@helper
def _work(board: Any, thread: int) -> bool:
    """Run tasks until none is left; whether there were any."""
    base, worked = address(board), False
    while True:
        untaken = _read(base + 8 * _UNTAKEN)
        if untaken == 0:
            return worked
        # The job is read only after a task of it is ours, and it cannot be replaced until that task is done.
        if _replace(base + 8 * _UNTAKEN, untaken, untaken - 1):
            _call_task(board[_FUNCTION], base + 8 * _ARGUMENTS, board[_TASKS] - untaken, thread)
            _add(base + 8 * _DONE, 1)
            worked = True


@helper
def run(board: Any, function: int, tasks: int, arguments: tuple[int, ...]) -> None:
    """Call the `@task` at `function` once for each index below `tasks`, and return when all calls have."""
    for index in range(len(arguments)):
        board[_ARGUMENTS + index] = arguments[index]
    board[_FUNCTION], board[_TASKS], board[_DONE] = function, tasks, 0
    _add(address(board) + 8 * _UNTAKEN, tasks)
    _work(board, 0)
    spins = 0
    while _read(address(board) + 8 * _DONE) < tasks:
        spins += 1
        if spins % _SPINS_PER_YIELD == 0:
            _yield()


@kernel("void(int64[::1], int64)")
def _help_until_idle(board: Any, thread: int) -> None:
    spins = 0
    while spins < _SPINS_PER_YIELD * _YIELDS_BEFORE_SLEEP:
        spins = 0 if _work(board, thread) else spins + 1
        if spins % _SPINS_PER_YIELD == _SPINS_PER_YIELD - 1:
            _yield()


class Pool:
    """For use from one thread. The helpers last as long as the process."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._board = np.zeros(_SIZE, np.int64)
        self._board[THREADS] = threads
        self._wanted = threading.Event()
        for thread in range(1, threads):
            threading.Thread(target=self._help, args=(thread,), daemon=True).start()

    def board(self) -> Any:
        """What a kernel needs to post a job. Asking for it wakes the helpers."""
        if not self._wanted.is_set():
            self._wanted.set()
        return self._board

    def _help(self, thread: int) -> None:
        while self._wanted.wait():
            _help_until_idle(self._board, thread)
            self._wanted.clear()

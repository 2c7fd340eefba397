"""The small operations of a layer. A row is small, so threads share a step row by row."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from inference.backends.cpu.pool import Pool, run
from inference.backends.cpu.scalars import address, exp, f32, floats_at
from inference.backends.cpu.target import kernel, task


def gate(pool: Pool, gate_up: NDArray[np.float32]) -> NDArray[np.float32]:
    """silu(first half of a row) × second half."""
    y = np.empty((len(gate_up), gate_up.shape[1] // 2), np.float32)
    _gate(pool.board(), _GATE, gate_up, y)
    return y


@task
def _gate_task(arguments: Any, row: int, thread: int) -> None:
    width = arguments[2]
    x, y = floats_at(arguments[0] + 8 * row * width), floats_at(arguments[1] + 4 * row * width)
    for index in range(width):
        y[index] = x[index] * x[width + index] / (f32(1) + exp(-x[index]))


@kernel("void(int64[::1], int64, float32[:, ::1], float32[:, ::1])")
def _gate(board: Any, function: int, gate_up: Any, y: Any) -> None:
    run(board, function, len(y), (address(gate_up), address(y), y.shape[1]))


_GATE = _gate_task.address


@kernel("float32[:, ::1](float32[:, ::1], float32[::1], float32)")
def rms_norm(x: Any, weight: Any, eps: float) -> Any:
    y = np.empty_like(x)
    for row in range(len(x)):
        squares = f32(0)
        for index in range(len(weight)):
            squares += x[row, index] * x[row, index]
        scale = f32(1) / np.sqrt(squares / f32(len(weight)) + eps)
        for index in range(len(weight)):
            y[row, index] = x[row, index] * scale * weight[index]
    return y


@kernel("float32[:, ::1](float32[:, :], float32[:, ::1], float32[:, ::1])")
def rotate(x: Any, cos: Any, sin: Any) -> Any:
    y, half = np.empty(x.shape, np.float32), cos.shape[1]
    for row in range(len(x)):
        for head in range(0, x.shape[1], 2 * half):
            source, target = floats_at(address(x[row, head:])), floats_at(address(y[row, head:]))
            for index in range(half):
                low, high = source[index], source[half + index]
                target[index] = low * cos[row, index] - high * sin[row, index]
                target[half + index] = high * cos[row, index] + low * sin[row, index]
    return y

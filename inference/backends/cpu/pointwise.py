"""The small operations of a layer. Threads share them row by row; a single row is not worth sharing."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from inference.backends.cpu.jobs import Jobs
from inference.backends.cpu.scalars import exp, f32, float_of, floats_at, int32s_at, int64s_at
from inference.backends.cpu.target import helper, task
from inference.rope import Floats


def _by_rows(jobs: Jobs, function: Any, x: Floats, y: Floats, *more: int | NDArray[Any]) -> Floats:
    jobs.run(function, len(x), x, x.strides[0], y, y.strides[0], y.shape[1], *more)
    return y


@helper
def _row(arguments: Any, row: int) -> tuple[Any, Any, int]:
    """A row of x, the same row of y, and its width."""
    return floats_at(arguments[0] + row * arguments[1]), floats_at(arguments[2] + row * arguments[3]), arguments[4]


def copy(jobs: Jobs, x: Floats, y: Floats) -> Floats:
    return _by_rows(jobs, _copy, x, y)


@task
def _copy(arguments: Any, row: int, thread: int) -> None:
    x, y, width = _row(arguments, row)
    for index in range(width):
        y[index] = x[index]


def gather(jobs: Jobs, x: Floats, columns: NDArray[np.int32]) -> Floats:
    """Column -1 is zeros."""
    return _by_rows(jobs, _gather, x, jobs.empty(np.float32, len(x), len(columns)), columns)


@task
def _gather(arguments: Any, row: int, thread: int) -> None:
    (x, y, width), columns = _row(arguments, row), int32s_at(arguments[5])
    for index in range(width):
        y[index] = x[columns[index]] if columns[index] >= 0 else f32(0)


def add(jobs: Jobs, x: Floats, other: Floats) -> Floats:
    """`other` may be one row for all."""
    stride = other.strides[0] if other.ndim == 2 else 0
    return _by_rows(jobs, _add, x, jobs.empty(np.float32, *x.shape), other, stride)


@task
def _add(arguments: Any, row: int, thread: int) -> None:
    (x, y, width), other = _row(arguments, row), floats_at(arguments[5] + row * arguments[6])
    for index in range(width):
        y[index] = x[index] + other[index]


def gate(jobs: Jobs, gate_up: Floats) -> Floats:
    return _by_rows(jobs, _gate, gate_up, jobs.empty(np.float32, len(gate_up), gate_up.shape[1] // 2))


@task
def _gate(arguments: Any, row: int, thread: int) -> None:
    x, y, width = _row(arguments, row)
    for index in range(width):
        y[index] = x[index] * x[width + index] / (f32(1) + exp(-x[index]))


def rms_norm(jobs: Jobs, x: Floats, weight: Floats, eps: float) -> Floats:
    return _by_rows(jobs, _rms_norm, x, jobs.empty(np.float32, *x.shape), weight, int(f32(eps).view(np.int32)))


@task
def _rms_norm(arguments: Any, row: int, thread: int) -> None:
    (x, y, width), weight, squares = _row(arguments, row), floats_at(arguments[5]), f32(0)
    for index in range(width):
        squares += x[index] * x[index]
    scale = f32(1) / np.sqrt(squares / f32(width) + float_of(arguments[6]))
    for index in range(width):
        y[index] = x[index] * scale * weight[index]


def rotate(jobs: Jobs, x: Floats, angles: NDArray[np.int64], half: int) -> Floats:
    """`angles` holds the addresses of the cosines and the sines, each [row, half]."""
    return _by_rows(jobs, _rotate, x, jobs.empty(np.float32, *x.shape), angles, half)


@task
def _rotate(arguments: Any, row: int, thread: int) -> None:
    angles, half = int64s_at(arguments[5]), arguments[6]
    cos, sin = floats_at(angles[0] + 4 * row * half), floats_at(angles[1] + 4 * row * half)
    for head in range(0, 4 * arguments[4], 8 * half):
        x, y = floats_at(arguments[0] + row * arguments[1] + head), floats_at(arguments[2] + row * arguments[3] + head)
        for index in range(half):
            y[index] = x[index] * cos[index] - x[half + index] * sin[index]
        for index in range(half):
            y[half + index] = x[half + index] * cos[index] + x[index] * sin[index]

"""Rows of activations times a packed matrix."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from inference.backends.cpu import blocks
from inference.backends.cpu.blocks import BLOCK_ROWS, DENSE_WIDTH, INPUT_GROUP_BYTES
from inference.backends.cpu.packing import BF16, Q4, Q8, Matrix, pad_columns
from inference.backends.cpu.pool import THREADS, Pool, run
from inference.backends.cpu.scalars import address, f32, floats_at, greater, int8s_at, nearest
from inference.backends.cpu.target import LANES, kernel, task
from inference.spec import GROUP

_TASK_BYTES = 192 * 1024  # a task's weights stay in the L2 cache while every block of rows passes over them
_TASKS_PER_THREAD = 4  # at least, so that threads finish together


def multiply(pool: Pool, x: NDArray[np.float32], matrix: Matrix) -> NDArray[np.float32]:
    x = pad_columns(x)
    width = LANES if matrix.form <= Q8 else DENSE_WIDTH
    y = np.empty((len(x), len(matrix.strips) * width), np.float32)
    quantised = np.empty((len(x), x.shape[1] // GROUP * INPUT_GROUP_BYTES if matrix.form <= Q8 else 0), np.uint8)
    _multiply(pool.board(), _QUANTISE, _MULTIPLY, matrix.form, matrix.strips, x, quantised, y)
    if y.shape[1] != matrix.outputs:
        y = np.ascontiguousarray(y[:, : matrix.outputs])
    if matrix.bias is not None:
        y += matrix.bias
    return y


@task
def _quantise_task(arguments: Any, row: int, thread: int) -> None:
    x, quantised, groups, weight_offset = arguments[0], arguments[1], arguments[2], f32(arguments[3])
    for group in range(row * groups, (row + 1) * groups):
        values, target = floats_at(x + 4 * GROUP * group), quantised + INPUT_GROUP_BYTES * group
        peak, total = f32(1e-30), np.int32(0)
        for index in range(GROUP):
            peak = greater(peak, abs(values[index]))
        inverse = f32(127) / peak
        for index in range(GROUP):
            step = nearest(values[index] * inverse)
            int8s_at(target)[index] = step
            total = np.int32(total + step)
        scale = peak * f32(1 / 127)
        floats_at(target + GROUP)[0] = scale
        floats_at(target + GROUP)[1] = -weight_offset * f32(total) * scale


@task
def _multiply_task(arguments: Any, index: int, thread: int) -> None:
    form, weights, strips, groups, tile_bytes = arguments[0], arguments[1], arguments[2], arguments[3], arguments[4]
    x, x_stride, y, y_stride, rows = arguments[5], arguments[6], arguments[7], arguments[8], arguments[9]
    task_strips, column_bytes = arguments[10], 2 * DENSE_WIDTH
    for row in range(0, rows, BLOCK_ROWS):
        count, inputs = min(BLOCK_ROWS, rows - row), x + row * x_stride
        for strip in range(index * task_strips, min((index + 1) * task_strips, strips)):
            w, out = weights + strip * groups * tile_bytes, y + row * y_stride + strip * (y_stride // strips)
            if form == Q4:
                blocks.q4_block(w, tile_bytes, groups, inputs, x_stride, out, y_stride, count, False)
            elif form == Q8:
                blocks.q8_block(w, tile_bytes, groups, inputs, x_stride, out, y_stride, count, False)
            elif form == BF16:
                blocks.bf16_block(w, column_bytes, groups * GROUP, inputs, x_stride, out, y_stride, count, False)
            else:
                blocks.f16_block(w, column_bytes, groups * GROUP, inputs, x_stride, out, y_stride, count, False)


@kernel("void(int64[::1], int64, int64, int64, uint8[:, :, ::1], float32[:, ::1], uint8[:, ::1], float32[:, ::1])")
def _multiply(board: Any, quantise: int, multiply: int, form: int, strips: Any, x: Any, quantised: Any, y: Any) -> None:
    count, groups, tile_bytes = strips.shape
    inputs, input_stride = address(x), 4 * x.shape[1]
    if form <= Q8:
        run(board, quantise, len(x), (inputs, address(quantised), groups, 1 << (form - 1)))
        inputs, input_stride = address(quantised), quantised.shape[1]
    task_strips = max(1, min(_TASK_BYTES // (groups * tile_bytes), count // (_TASKS_PER_THREAD * board[THREADS])))
    matrix = (form, address(strips), count, groups, tile_bytes)
    operands = (inputs, input_stride, address(y), 4 * y.shape[1], len(x), task_strips)
    run(board, multiply, -(-count // task_strips), matrix + operands)


_QUANTISE, _MULTIPLY = _quantise_task.address, _multiply_task.address

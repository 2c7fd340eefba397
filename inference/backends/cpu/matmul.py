"""Rows of activations times a packed matrix."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from inference.backends.cpu import blocks
from inference.backends.cpu.blocks import BLOCK_ROWS, DENSE_WIDTH, INPUT_GROUP_BYTES
from inference.backends.cpu.packing import Matrix, Stack, pad_columns, strip_width
from inference.backends.cpu.pool import THREADS, Pool, run
from inference.backends.cpu.scalars import address, f32, floats_at, greater, int8s_at, nearest
from inference.backends.cpu.target import kernel, task
from inference.forms import Kind
from inference.spec import GROUP

_TASK_BYTES = 192 * 1024  # a task's weights stay in the L2 cache while every block of rows passes over them
_TASKS_PER_THREAD = 4  # at least, so that threads finish together
# What the input's last term must cancel: a fixed offset, or one that the kernel multiplies by each zero point.
_WEIGHT_OFFSETS = {Kind.Q4: 8, Kind.Q8: 128}


def multiply(pool: Pool, x: NDArray[np.float32], stack: Stack) -> NDArray[np.float32]:
    products = [_product(pool, x, matrix) for matrix in stack.matrices]
    y = np.ascontiguousarray(products[0]) if len(products) == 1 else np.concatenate(products, 1)
    if stack.bias is not None:
        y += stack.bias
    return y


def _product(pool: Pool, x: NDArray[np.float32], matrix: Matrix) -> NDArray[np.float32]:
    kind, strips = matrix.form.kind, matrix.strips
    x = pad_columns(x) if matrix.columns is None else _gather(x, matrix.columns)
    y = np.empty((len(x), len(strips) * strip_width(matrix.form)), np.float32)
    quantised = np.empty((len(x), matrix.form.tiles * INPUT_GROUP_BYTES if kind < Kind.FP8 else 0), np.uint8)
    _multiply(pool.board(), _QUANTISE, _MULTIPLY, int(kind), _WEIGHT_OFFSETS.get(kind, 1), strips, x, quantised, y)
    return y[:, : matrix.outputs]


@kernel("float32[:, ::1](float32[:, ::1], int32[::1])")
def _gather(x: Any, columns: Any) -> Any:
    y = np.empty((len(x), len(columns)), np.float32)
    for row in range(len(x)):
        for place in range(len(columns)):
            y[row, place] = x[row, columns[place]] if columns[place] >= 0 else f32(0)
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
    kind, weights, strips, tiles, tile_bytes = arguments[0], arguments[1], arguments[2], arguments[3], arguments[4]
    x, x_stride, y, y_stride, rows = arguments[5], arguments[6], arguments[7], arguments[8], arguments[9]
    task_strips, columns = arguments[10], tiles * GROUP
    for row in range(0, rows, BLOCK_ROWS):
        count, inputs = min(BLOCK_ROWS, rows - row), x + row * x_stride
        for strip in range(index * task_strips, min((index + 1) * task_strips, strips)):
            w, out = weights + strip * tiles * tile_bytes, y + row * y_stride + strip * (y_stride // strips)
            if kind == Kind.Q4.value:
                blocks.q4_block(w, tile_bytes, tiles, inputs, x_stride, out, y_stride, count, False)
            elif kind == Kind.Q8.value:
                blocks.q8_block(w, tile_bytes, tiles, inputs, x_stride, out, y_stride, count, False)
            elif kind == Kind.INT4.value:
                blocks.int4_block(w, tile_bytes, tiles, inputs, x_stride, out, y_stride, count, False)
            elif kind == Kind.INT8.value:
                blocks.int8_block(w, tile_bytes, tiles, inputs, x_stride, out, y_stride, count, False)
            elif kind == Kind.INT4_WIDE.value:
                blocks.int4_wide_block(w, tile_bytes, tiles, inputs, x_stride, out, y_stride, count, False)
            elif kind == Kind.INT8_WIDE.value:
                blocks.int8_wide_block(w, tile_bytes, tiles, inputs, x_stride, out, y_stride, count, False)
            elif kind == Kind.FP8.value:
                span = tile_bytes // DENSE_WIDTH - 4
                for tile in range(tiles):
                    codes, part = w + tile * tile_bytes, inputs + 4 * tile * span
                    blocks.fp8_block(codes, DENSE_WIDTH, span, part, x_stride, out, y_stride, count, tile > 0)
            elif kind == Kind.BF16.value:
                blocks.bf16_block(w, 2 * DENSE_WIDTH, columns, inputs, x_stride, out, y_stride, count, False)
            elif kind == Kind.F16.value:
                blocks.f16_block(w, 2 * DENSE_WIDTH, columns, inputs, x_stride, out, y_stride, count, False)
            else:
                blocks.f32_block(w, 4 * DENSE_WIDTH, columns, inputs, x_stride, out, y_stride, count, False)


@kernel(
    "void(int64[::1], int64, int64, int64, int64, uint8[:, :, ::1], float32[:, ::1], uint8[:, ::1], float32[:, ::1])"
)
def _multiply(
    board: Any, quantise: int, multiply: int, kind: int, offset: int, strips: Any, x: Any, quantised: Any, y: Any
) -> None:
    count, tiles, tile_bytes = strips.shape
    inputs, input_stride = address(x), 4 * x.shape[1]
    if kind < Kind.FP8.value:
        run(board, quantise, len(x), (inputs, address(quantised), tiles, offset))
        inputs, input_stride = address(quantised), quantised.shape[1]
    task_strips = max(1, min(_TASK_BYTES // (tiles * tile_bytes), count // (_TASKS_PER_THREAD * board[THREADS])))
    matrix = (kind, address(strips), count, tiles, tile_bytes)
    operands = (inputs, input_stride, address(y), 4 * y.shape[1], len(x), task_strips)
    run(board, multiply, -(-count // task_strips), matrix + operands)


_QUANTISE, _MULTIPLY = _quantise_task.address, _multiply_task.address

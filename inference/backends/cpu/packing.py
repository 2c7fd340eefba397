"""Matrices in the strips that blocks.py multiplies: writing them, quantising on the way, and reading rows back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inference.backends.base import Stored
from inference.backends.cpu.blocks import DENSE_WIDTH
from inference.backends.cpu.pool import Pool, run
from inference.backends.cpu.scalars import (
    address,
    f32,
    floats_at,
    from_f16,
    greater,
    nearest,
    to_bf16,
    to_f16,
    uint16s_at,
    uint32s_at,
)
from inference.backends.cpu.target import LANES, helper, kernel, task
from inference.spec import GROUP, Precision, round_up

# Kernels know a precision by a number. For the quantised ones it is their bits.
Q4, Q8, F16, BF16 = 4, 8, 16, 17
_FORMS = {Precision.Q4: Q4, Precision.Q8: Q8, Precision.F16: F16, Precision.BF16: BF16}


@dataclass(frozen=True)
class Matrix:
    """Both dimensions are padded with zeros to a multiple of GROUP."""

    form: int
    strips: NDArray[np.uint8]  # [strip, group of inputs, bytes]
    outputs: int
    inputs: int
    bias: NDArray[np.float32] | None


def pad_columns(x: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.pad(x, ((0, 0), (0, -x.shape[1] % GROUP))) if x.shape[1] % GROUP else x


def pack(pool: Pool, precision: Precision, weights: Sequence[Stored], biases: Sequence[Stored]) -> Matrix:
    form, outputs, inputs = _FORMS[precision], sum(weight.shape[0] for weight in weights), weights[0].shape[1]
    width = LANES if form <= Q8 else DENSE_WIDTH
    shape = (round_up(outputs, GROUP) // width, round_up(inputs, GROUP) // GROUP, width * precision.group_bytes)
    strips = aligned_zeros(shape)
    row = 0
    for weight in weights:
        for chunk in weight.chunks():
            _pack_rows(pool.board(), _pack_task.address, form, strips, pad_columns(chunk), row)
            row += len(chunk)
    return Matrix(form, strips, outputs, inputs, np.concatenate([bias.read() for bias in biases]) if biases else None)


def aligned_zeros(shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Bytes that start on a cache line, and take no memory until they are written."""
    size = int(np.prod(shape))
    raw = np.zeros(size + 64, np.uint8)
    skip = -raw.ctypes.data % 64
    return raw[skip : skip + size].reshape(shape)


def read_rows(matrix: Matrix, rows: Sequence[int]) -> NDArray[np.float32]:
    """Rows of an embedding, which is never held at four bits."""
    count, groups = matrix.strips.shape[:2]
    if matrix.form == Q8:
        strip, lane = np.divmod(rows, LANES)
        steps = matrix.strips[:, :, : GROUP * LANES].reshape(count, groups, GROUP // 4, LANES, 4)[strip, :, :, lane]
        scales = matrix.strips[:, :, GROUP * LANES :].view(np.float16)[strip, :, lane]
        values = (steps.astype(np.float32) - 128) * scales[:, :, None, None]
    else:
        strip, lane = np.divmod(rows, DENSE_WIDTH)
        bits = matrix.strips.view(np.uint16).reshape(count, -1, DENSE_WIDTH)[strip, :, lane]
        values = bits.view(np.float16) if matrix.form == F16 else (bits.astype(np.uint32) << 16).view(np.float32)
    return np.ascontiguousarray(values.reshape(len(rows), -1)[:, : matrix.inputs], np.float32)


@helper
def _quantise_group(bits: int, values: Any, tile: int, lane: int) -> None:
    """The value furthest from zero lands on the lowest step, where the range is one step longer."""
    highest, lowest, offset = f32(0), f32(0), 1 << (bits - 1)
    for index in range(GROUP):
        highest, lowest = greater(highest, values[index]), greater(lowest, -values[index])
    extreme = highest if highest > lowest else -lowest
    scale_bits = to_f16(extreme / f32(-offset))
    scale = from_f16(scale_bits)
    inverse = f32(1) / scale if scale != 0 else f32(0)
    words = uint32s_at(tile + 4 * lane)
    for quad in range(GROUP // 4):
        word = 0
        for index in range(4):
            step = nearest(values[4 * quad + index] * inverse) + offset
            word |= min(max(step, 0), 2 * offset - 1) << (8 * index)
        words[quad % bits * LANES] |= word << (quad // bits * 4)
    uint16s_at(tile + 4 * bits * LANES)[lane] = scale_bits


@task
def _pack_task(arguments: Any, index: int, thread: int) -> None:
    form, strips, groups, tile_bytes = arguments[0], arguments[1], arguments[2], arguments[3]
    source, rows, first_row = arguments[4], arguments[5], arguments[6]
    for row in range(index * GROUP, min((index + 1) * GROUP, rows)):
        values = source + 4 * row * groups * GROUP
        strip, lane = divmod(first_row + row, LANES if form <= Q8 else DENSE_WIDTH)
        target = strips + strip * groups * tile_bytes
        if form == Q4:
            for group in range(groups):
                _quantise_group(4, floats_at(values + 4 * GROUP * group), target + group * tile_bytes, lane)
        elif form == Q8:
            for group in range(groups):
                _quantise_group(8, floats_at(values + 4 * GROUP * group), target + group * tile_bytes, lane)
        else:
            for column in range(groups * GROUP):
                value = floats_at(values)[column]
                uint16s_at(target)[column * DENSE_WIDTH + lane] = to_f16(value) if form == F16 else to_bf16(value)


@kernel("void(int64[::1], int64, int64, uint8[:, :, ::1], float32[:, ::1], int64)")
def _pack_rows(board: Any, function: int, form: int, strips: Any, rows: Any, first_row: int) -> None:
    arguments = (form, address(strips), strips.shape[1], strips.shape[2], address(rows), len(rows), first_row)
    run(board, function, -(-len(rows) // GROUP), arguments)

"""Matrices in the strips that blocks.py multiplies: writing them, quantising on the way, and reading rows back."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inference.backends.base import Stored
from inference.backends.cpu.blocks import DENSE_WIDTH
from inference.backends.cpu.pool import Pool, run
from inference.backends.cpu.recoding import write_codes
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
from inference.forms import Form, Kind, Quantised, held_form
from inference.spec import GROUP, Precision, round_up

_Q4, _Q8, _F16, _F32 = Kind.Q4.value, Kind.Q8.value, Kind.F16.value, Kind.F32.value


@dataclass(frozen=True)
class Matrix:
    """Outputs are padded to a multiple of GROUP, and inputs to whole tiles."""

    form: Form
    strips: NDArray[np.uint8]  # [strip, tile, bytes]
    outputs: int
    inputs: int
    columns: NDArray[np.int32] | None  # the input at each place of a row (-1 pads), if they are not in order


@dataclass(frozen=True)
class Stack:
    """Matrices that share their input. Neighbours of equal form are one."""

    matrices: tuple[Matrix, ...]
    bias: NDArray[np.float32] | None


def strip_width(form: Form) -> int:
    return LANES if form.kind < Kind.FP8 else DENSE_WIDTH


def pad_columns(x: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.pad(x, ((0, 0), (0, -x.shape[1] % GROUP))) if x.shape[1] % GROUP else x


def pack(pool: Pool, precision: Precision, weights: Sequence[Stored], biases: Sequence[Stored]) -> Stack:
    runs = groupby(weights, lambda weight: held_form(weight, weight.shape[1], precision))
    matrices = tuple(_pack_matrix(pool, form, list(parts)) for form, parts in runs)
    return Stack(matrices, np.concatenate([bias.read() for bias in biases]) if biases else None)


def _pack_matrix(pool: Pool, form: Form, parts: Sequence[Stored]) -> Matrix:
    outputs, width = sum(part.shape[0] for part in parts), strip_width(form)
    strips = aligned_zeros((round_up(outputs, GROUP) // width, form.tiles, width * form.tile_bytes))
    row, columns = 0, None
    for part in parts:
        if isinstance(part, Quantised) and part.form == form:
            columns = write_codes(strips, row, part)
            row += part.shape[0]
            continue
        for chunk in part.chunks():
            _pack_rows(pool.board(), _pack_task.address, form.kind.value, strips, pad_columns(chunk), row)
            row += len(chunk)
    return Matrix(form, strips, outputs, parts[0].shape[1], columns if form.order else None)


def aligned_zeros(shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Bytes that start on a cache line, and take no memory until they are written."""
    size = int(np.prod(shape))
    raw = np.zeros(size + 64, np.uint8)
    skip = -raw.ctypes.data % 64
    return raw[skip : skip + size].reshape(shape)


def read_rows(matrix: Matrix, rows: Sequence[int]) -> NDArray[np.float32]:
    """Rows of an embedding, which is either dense or Q8."""
    count, groups = matrix.strips.shape[:2]
    if matrix.form.kind is Kind.Q8:
        strip, lane = np.divmod(rows, LANES)
        steps = matrix.strips[:, :, : GROUP * LANES].reshape(count, groups, GROUP // 4, LANES, 4)[strip, :, :, lane]
        scales = matrix.strips[:, :, GROUP * LANES :].view(np.float16)[strip, :, lane]
        values = (steps.astype(np.float32) - 128) * scales[:, :, None, None]
    elif matrix.form.kind is Kind.F32:
        strip, lane = np.divmod(rows, DENSE_WIDTH)
        values = matrix.strips.view(np.float32).reshape(count, -1, DENSE_WIDTH)[strip, :, lane]
    else:
        strip, lane = np.divmod(rows, DENSE_WIDTH)
        bits = matrix.strips.view(np.uint16).reshape(count, -1, DENSE_WIDTH)[strip, :, lane]
        half = matrix.form.kind is Kind.F16
        values = bits.view(np.float16) if half else (bits.astype(np.uint32) << 16).view(np.float32)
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
    kind, strips, groups, tile_bytes = arguments[0], arguments[1], arguments[2], arguments[3]
    source, rows, first_row = arguments[4], arguments[5], arguments[6]
    for row in range(index * GROUP, min((index + 1) * GROUP, rows)):
        values = source + 4 * row * groups * GROUP
        strip, lane = divmod(first_row + row, LANES if kind <= _Q8 else DENSE_WIDTH)
        target = strips + strip * groups * tile_bytes
        if kind == _Q4:
            for group in range(groups):
                _quantise_group(4, floats_at(values + 4 * GROUP * group), target + group * tile_bytes, lane)
        elif kind == _Q8:
            for group in range(groups):
                _quantise_group(8, floats_at(values + 4 * GROUP * group), target + group * tile_bytes, lane)
        elif kind == _F32:
            for column in range(groups * GROUP):
                floats_at(target)[column * DENSE_WIDTH + lane] = floats_at(values)[column]
        else:
            for column in range(groups * GROUP):
                value = floats_at(values)[column]
                uint16s_at(target)[column * DENSE_WIDTH + lane] = to_f16(value) if kind == _F16 else to_bf16(value)


@kernel("void(int64[::1], int64, int64, uint8[:, :, ::1], float32[:, ::1], int64)")
def _pack_rows(board: Any, function: int, kind: int, strips: Any, rows: Any, first_row: int) -> None:
    arguments = (kind, address(strips), strips.shape[1], strips.shape[2], address(rows), len(rows), first_row)
    run(board, function, -(-len(rows) // GROUP), arguments)

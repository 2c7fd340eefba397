"""Matrices in the strips that blocks.py multiplies: writing them, quantising on the way, and reading rows back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inference.backends.base import Stored
from inference.backends.cpu.blocks import strip_width
from inference.backends.cpu.jobs import Jobs, aligned_bytes
from inference.backends.cpu.quantiser import quantise_group
from inference.backends.cpu.recoding import DENSE_WIDTH, write_codes
from inference.backends.cpu.scalars import floats_at, to_bf16, to_f16, uint16s_at
from inference.backends.cpu.store import Store
from inference.backends.cpu.target import ISA, LANES, task
from inference.forms import Form, Kind, Quantised, arrange, held_form
from inference.spec import GROUP, Precision, round_up

_Q4, _Q8, _F16, _F32 = Kind.Q4.value, Kind.Q8.value, Kind.F16.value, Kind.F32.value


@dataclass(frozen=True)
class Matrix:
    """Outputs are padded to a multiple of GROUP, and inputs to whole tiles."""

    form: Form
    strips: NDArray[np.uint8]  # [strip, tile, bytes]
    outputs: int
    inputs: int
    columns: NDArray[np.int32] | None  # the input at each place of a row (-1 pads), unless they come as they are


@dataclass(frozen=True)
class Stack:
    """Matrices that share their input. Neighbours of equal form are one."""

    matrices: tuple[Matrix, ...]
    bias: NDArray[np.float32] | None


def pack(jobs: Jobs, store: Store, precision: Precision, weights: Sequence[Stored], biases: Sequence[Stored]) -> Stack:
    runs = groupby(weights, lambda weight: held_form(weight, weight.shape[1], precision))
    matrices = tuple(_pack_matrix(jobs, store, form, list(parts)) for form, parts in runs)
    return Stack(matrices, np.concatenate([bias.read() for bias in biases]) if biases else None)


def _pack_matrix(jobs: Jobs, store: Store, form: Form, parts: Sequence[Stored]) -> Matrix:
    outputs, inputs, width = sum(part.shape[0] for part in parts), parts[0].shape[1], strip_width(ISA, form.kind)
    shape = (round_up(outputs, GROUP) // width, form.tiles, width * form.tile_bytes)

    def fill() -> NDArray[np.uint8]:
        packed, row = aligned_bytes(math.prod(shape), zeros=True), 0
        for part in parts:
            if isinstance(part, Quantised) and part.form == form:
                write_codes(packed.reshape(shape), row, part)
                row += part.shape[0]
                continue
            for chunk in part.chunks():
                rows = np.pad(chunk, ((0, 0), (0, -inputs % GROUP))) if inputs % GROUP else np.ascontiguousarray(chunk)
                jobs.run(_pack, -(-len(rows) // GROUP), form.kind, packed, *shape[1:], rows, len(rows), row)
                row += len(rows)
        return packed

    origins = [part.origin for part in parts]
    strips = store.kept(f"{LANES} {form} {origins}" if all(origins) else "", math.prod(shape), fill).reshape(shape)
    columns = None
    if form.order or inputs % GROUP:
        groups = parts[0].groups() if form.order and isinstance(parts[0], Quantised) else np.zeros(inputs, np.int32)
        columns = arrange(groups, form.tile_inputs)[0]
    return Matrix(form, strips, outputs, inputs, columns)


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


@task
def _pack(arguments: Any, index: int, thread: int) -> None:
    kind, strips, groups, tile_bytes = arguments[0], arguments[1], arguments[2], arguments[3]
    source, rows, first_row = arguments[4], arguments[5], arguments[6]
    for row in range(index * GROUP, min((index + 1) * GROUP, rows)):
        values = source + 4 * row * groups * GROUP
        strip, lane = divmod(first_row + row, LANES if kind <= _Q8 else DENSE_WIDTH)
        target = strips + strip * groups * tile_bytes
        if kind == _Q4:
            for group in range(groups):
                quantise_group(4, values + 4 * GROUP * group, target + group * tile_bytes, lane)
        elif kind == _Q8:
            for group in range(groups):
                quantise_group(8, values + 4 * GROUP * group, target + group * tile_bytes, lane)
        elif kind == _F32:
            for column in range(groups * GROUP):
                floats_at(target)[column * DENSE_WIDTH + lane] = floats_at(values)[column]
        else:
            for column in range(groups * GROUP):
                value = floats_at(values)[column]
                uint16s_at(target)[column * DENSE_WIDTH + lane] = to_f16(value) if kind == _F16 else to_bf16(value)

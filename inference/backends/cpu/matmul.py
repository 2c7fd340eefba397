"""Rows of activations times a packed matrix."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from inference.backends.cpu import pointwise
from inference.backends.cpu.blocks import WEIGHT_OFFSETS, block_rows, strip_width
from inference.backends.cpu.inputs import round_inputs
from inference.backends.cpu.jobs import Jobs
from inference.backends.cpu.native import block_for, call_block
from inference.backends.cpu.packing import Matrix, Stack
from inference.backends.cpu.target import ISA, task
from inference.forms import Kind
from inference.rope import Floats

_TASK_BYTES = 192 * 1024  # a task's weights stay in the L2 cache while every block of rows passes over them
_TASKS_PER_THREAD = 4  # at least, so that threads finish together
_PREFETCH_BYTES = 8192  # enough to keep memory busy while a block of 16 rows computes


def multiply(jobs: Jobs, x: Floats, stack: Stack) -> Floats:
    y, *others = products = [_product(jobs, x, matrix) for matrix in stack.matrices]
    if others:
        y, first = jobs.empty(np.float32, len(x), sum(matrix.outputs for matrix in stack.matrices)), 0
        for product in products:
            first += pointwise.copy(jobs, product, y[:, first : first + product.shape[1]]).shape[1]
    return y if stack.bias is None else pointwise.add(jobs, y, stack.bias)


def _product(jobs: Jobs, x: Floats, matrix: Matrix) -> Floats:
    form, (strips, tiles, tile_bytes) = matrix.form, matrix.strips.shape
    rows, width = len(x), strip_width(ISA, form.kind)
    blocks = -(-rows // block_rows(ISA, form.kind))
    rows_per_block = -(-rows // blocks)  # evenly, since a block of few rows takes almost as long as a full one
    inputs: NDArray[Any] = x if matrix.columns is None else pointwise.gather(jobs, x, matrix.columns)
    if form.kind.is_integer:
        inputs = round_inputs(jobs, inputs, WEIGHT_OFFSETS.get(form.kind, 1), rows_per_block)

    # A strip is one run of the block's loop, but for FP8, where it is one run for each tile.
    runs, turns, turn_bytes = 1, tiles, tile_bytes
    if not form.kind.is_integer:
        runs = tiles if form.kind is Kind.FP8 else 1
        turns, turn_bytes = tiles * form.tile_inputs // runs, width * form.bits // 8
    y = jobs.empty(np.float32, rows, strips * width)
    per_task = max(1, min(_TASK_BYTES // (tiles * tile_bytes), strips // (_TASKS_PER_THREAD * jobs.threads)))
    weights = (block_for(form.kind), matrix.strips, strips, tiles * tile_bytes, runs, turns, turn_bytes)
    operands = (inputs, inputs.strides[0], y, y.strides[0], rows, rows_per_block, per_task)
    per_thread = -(-strips // (per_task * jobs.threads))
    jobs.run(_multiply, per_thread * jobs.threads, *weights, *operands, jobs.threads, per_thread)
    return y[:, : matrix.outputs]


@task
def _multiply(arguments: Any, index: int, thread: int) -> None:
    block, weights, strips, strip_bytes = arguments[0], arguments[1], arguments[2], arguments[3]
    runs, turns, turn_bytes = arguments[4], arguments[5], arguments[6]
    x, x_stride, y, y_stride, rows = arguments[7], arguments[8], arguments[9], arguments[10], arguments[11]
    rows_per_block, per_task, run_bytes, out_bytes = (
        arguments[12],
        arguments[13],
        strip_bytes // runs,
        y_stride // strips,
    )
    # Threads mostly take tasks in turn. Each then reads on where it stopped, and has that prefetched.
    index = index % arguments[14] * arguments[15] + index // arguments[14]
    for row in range(0, rows, rows_per_block):
        count = min(rows_per_block, rows - row)
        for strip in range(index * per_task, min((index + 1) * per_task, strips)):
            out = y + row * y_stride + strip * out_bytes
            for run in range(runs):
                w, inputs = weights + strip * strip_bytes + run * run_bytes, x + row * x_stride + 4 * run * turns
                call_block(block, w, turn_bytes, turns, inputs, x_stride, out, y_stride, count, run, _PREFETCH_BYTES)

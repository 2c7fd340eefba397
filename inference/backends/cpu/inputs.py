"""Activations rounded to 8 bits, in the groups that the integer loops of blocks.py read."""

from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from inference.backends.cpu import emit
from inference.backends.cpu.blocks import INPUT_GROUP_BYTES
from inference.backends.cpu.emit import F32, I8, I32, Builder, Value, like, vector
from inference.backends.cpu.jobs import Jobs
from inference.backends.cpu.target import task
from inference.rope import Floats
from inference.spec import GROUP

_TASK_GROUPS = 256  # at least, of all rows together


def round_inputs(jobs: Jobs, x: Floats, weight_offset: int, rows_per_block: int) -> NDArray[np.uint8]:
    """Tasks share the columns, not the rows: neighbouring rows go to one cache line."""
    rows, groups = len(x), x.shape[1] // GROUP
    y, per_task = jobs.empty(np.uint8, rows, groups * INPUT_GROUP_BYTES), max(8, _TASK_GROUPS // rows)
    jobs.run(_round, -(-groups // per_task), x, x.strides[0], y, groups, weight_offset, rows, rows_per_block, per_task)
    return y


@emit.operation(types.void(types.int64, types.int64, types.int32))
def _round_group(builder: Builder, source: Value, target: Value, weight_offset: Value) -> None:
    values, target = (
        emit.load(builder, emit.pointer(builder, source), 0, vector(F32, GROUP)),
        emit.pointer(builder, target),
    )
    # The sizes of floats are in the order of their bits. NaN is the greatest, and so reaches the result.
    bits = builder.bitcast(values, vector(I32, GROUP))
    greatest = emit.call(
        builder, f"llvm.vector.reduce.smax.v{GROUP}i32", I32, builder.and_(bits, like(bits, 2**31 - 1))
    )
    peak = builder.fadd(builder.bitcast(greatest, F32), F32(1e-30))
    steps = emit.nearest(builder, builder.fmul(values, emit.spread(builder, builder.fdiv(F32(127), peak), GROUP)))
    total = emit.call(builder, f"llvm.vector.reduce.add.v{GROUP}i32", I32, steps)
    emit.store(builder, target, 0, builder.trunc(steps, vector(I8, GROUP)))
    emit.store(builder, target, GROUP, builder.fmul(peak, F32(1 / 127)))
    emit.store(builder, target, GROUP + 4, builder.neg(builder.mul(weight_offset, total)))


@task
def _round(arguments: Any, index: int, thread: int) -> None:
    x, x_stride, y, groups, weight_offset = arguments[0], arguments[1], arguments[2], arguments[3], arguments[4]
    rows, rows_per_block, per_task = arguments[5], arguments[6], arguments[7]
    for row in range(rows):
        first = row - row % rows_per_block
        block = min(rows_per_block, rows - first)
        for group in range(index * per_task, min((index + 1) * per_task, groups)):
            target = y + INPUT_GROUP_BYTES * (first * groups + group * block + row - first)
            _round_group(x + row * x_stride + 4 * GROUP * group, target, weight_offset)

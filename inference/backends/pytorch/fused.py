"""One Triton kernel for every form of matrix. It decodes weights in registers, so each is read once, as it is held."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from inference.backends.arrays.layouts import Planes
from inference.backends.arrays.library import Choice, Matrix
from inference.forms import FP8
from inference.spec import GROUP

_FIELDS = ("weights", "low", "high", "scales", "zeros", "offsets", "sub_scales", "sub_offsets")
_TYPES = {"f32": tl.float32, "f16": tl.float16, "bf16": tl.bfloat16}


@dataclass(frozen=True)
class Block:
    """What one program works on at a time."""

    rows: int
    outputs: int
    inputs: int


# One row is bound by memory, and is summed directly. More go to the tensor cores, which take 16 at least.
ONE, FEW, MANY = Block(1, 8, 512), Block(16, 32, 128), Block(64, 64, 64)


def multiply(x: Tensor, matrix: Matrix, choice: Choice | None, table: Tensor | None) -> Tensor:
    y = x.new_empty(len(x), matrix.outputs)
    grid, arguments = launch(x.contiguous(), y, matrix, choice, table)
    product[grid](**arguments)
    return y


def launch(
    x: Tensor, y: Tensor, matrix: Matrix, choice: Choice | None, table: Tensor | None
) -> tuple[tuple[int, int, int], dict[str, Any]]:
    """The grid and the arguments. Neither depends on which experts were chosen, so nothing waits for the router."""
    kind, experts, edges = matrix.form.kind, None, None
    if choice is None:
        block, most, count = ONE if len(x) <= 2 else FEW if len(x) <= 2 * FEW.rows else MANY, len(x), 1
    elif choice.is_sorted:
        block, most, count = FEW, choice.most, matrix.experts
        edges = torch.searchsorted(choice.experts, torch.arange(count + 1, device=x.device))
    else:
        block, most, count, experts = ONE, len(x), 1, choice.experts.contiguous()
    low_bits, high_bits = Planes.widths(kind)
    return (triton.cdiv(matrix.outputs, block.outputs), triton.cdiv(most, block.rows), count), {
        **{name: matrix.fields.get(name) for name in _FIELDS},
        **{
            "x": x,
            "y": y,
            "table": table,
            "experts": experts,
            "edges": edges,
            "rows": len(x),
            "outputs": matrix.outputs,
        },
        "INPUTS": x.shape[1],
        "TILE": matrix.form.tile_inputs,
        "UNIT": kind.sub or GROUP,
        "LOW_BITS": low_bits,
        "HIGH_BITS": high_bits,
        "CENTRE": kind.centre,
        "IS_FP8": kind == FP8,
        "IS_E8M0": kind.scale == "e8m0",
        "DOT_TYPE": _TYPES[matrix.dtype],
        "ROWS": block.rows,
        "OUTPUTS": block.outputs,
        "STEP": block.inputs,
    }


@triton.jit
def _plane(
    words: tl.tensor,
    lines: tl.tensor,
    first: tl.tensor,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    EACH: tl.constexpr = 32 // BITS
    at = first // EACH + tl.arange(0, STEP // EACH)[None, :]
    packed = tl.load(words + lines[:, None] * (INPUTS // EACH) + at, mask=at < INPUTS // EACH, other=0)
    codes = (packed[:, :, None] >> (tl.arange(0, EACH) * BITS)[None, None, :]) & ((1 << BITS) - 1)
    return tl.reshape(codes, (OUTPUTS, STEP))


@triton.jit
def _field(
    field: tl.tensor, lines: tl.tensor, starts: tl.tensor, INPUTS: tl.constexpr, UNDER: tl.constexpr
) -> tl.tensor:
    """[output, unit, 1], of a field that has a value for every `UNDER` inputs."""
    at = field + lines[:, None] * (INPUTS // UNDER) + (starts // UNDER)[None, :]
    return tl.load(at, mask=(starts < INPUTS)[None, :], other=0)[:, :, None]


@triton.jit(do_not_specialize=["rows", "outputs"])
def product(
    x: tl.tensor,
    y: tl.tensor,
    weights: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    offsets: tl.tensor,
    sub_scales: tl.tensor,
    sub_offsets: tl.tensor,
    table: tl.tensor,
    experts: tl.tensor,  # of each row, if they are in no order
    edges: tl.tensor,  # else where each expert's rows start
    rows: tl.tensor,
    outputs: tl.tensor,
    INPUTS: tl.constexpr,
    TILE: tl.constexpr,
    UNIT: tl.constexpr,  # the inputs that share all their scales
    LOW_BITS: tl.constexpr,
    HIGH_BITS: tl.constexpr,
    CENTRE: tl.constexpr,
    IS_FP8: tl.constexpr,
    IS_E8M0: tl.constexpr,
    DOT_TYPE: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    expert, start, end = tl.program_id(2).to(tl.int64), tl.program_id(1).to(tl.int64) * ROWS, rows
    if edges is not None:
        start, end = start + tl.load(edges + expert), tl.load(edges + expert + 1)
    if experts is not None:
        expert = tl.load(experts + start)
    if start >= end:
        return
    own_rows, own_outputs = start + tl.arange(0, ROWS), tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    lines = expert * outputs + tl.minimum(own_outputs, outputs - 1)

    sums = tl.zeros((OUTPUTS, STEP) if ROWS == 1 else (ROWS, OUTPUTS), tl.float32)
    for first in range(0, INPUTS, STEP):
        inputs = first + tl.arange(0, STEP)[None, :]
        if weights is not None:
            values = tl.load(weights + lines[:, None] * INPUTS + inputs, mask=inputs < INPUTS, other=0)
        else:
            codes = _plane(low, lines, first, INPUTS, LOW_BITS, OUTPUTS, STEP)
            if high is not None:
                codes |= _plane(high, lines, first, INPUTS, HIGH_BITS, OUTPUTS, STEP) << LOW_BITS
            if IS_FP8:  # its bits, moved to where a float16 has them, are the number / 256
                halves = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).to(tl.int16)
                steps = halves.to(tl.float16, bitcast=True).to(tl.float32) * 256
            elif table is not None:
                steps = tl.load(table + codes) - CENTRE
            else:  # as the low bits of 2²³, which is several times faster than a conversion
                steps = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + CENTRE)
            units, starts = tl.reshape(steps, (OUTPUTS, STEP // UNIT, UNIT)), first + tl.arange(0, STEP // UNIT) * UNIT
            if zeros is not None:
                units -= _field(zeros, lines, starts, INPUTS, TILE).to(tl.float32)
            stored = _field(scales, lines, starts, INPUTS, TILE)
            scale = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True) if IS_E8M0 else stored.to(tl.float32)
            if sub_scales is not None:
                scale *= _field(sub_scales, lines, starts, INPUTS, UNIT).to(tl.float32)
            units *= scale
            if offsets is not None:
                offset = _field(offsets, lines, starts, INPUTS, TILE).to(tl.float32)
                if sub_offsets is not None:
                    offset *= _field(sub_offsets, lines, starts, INPUTS, UNIT).to(tl.float32)
                units += offset
            values = tl.reshape(units, (OUTPUTS, STEP))

        given = tl.load(
            x + own_rows[:, None] * INPUTS + inputs, mask=(own_rows[:, None] < end) & (inputs < INPUTS), other=0
        )
        if ROWS == 1:
            sums += values.to(tl.float32) * given.to(tl.float32)
        else:
            sums = tl.dot(given.to(DOT_TYPE), tl.trans(values.to(DOT_TYPE)), sums, input_precision="ieee")

    results = tl.sum(sums, 1)[None, :] if ROWS == 1 else sums
    inside = (own_rows[:, None] < end) & (own_outputs[None, :] < outputs)
    tl.store(y + own_rows[:, None] * outputs + own_outputs[None, :], results.to(y.dtype.element_ty), mask=inside)

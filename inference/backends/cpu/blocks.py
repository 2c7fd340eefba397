"""The innermost loops: one strip of a matrix times up to BLOCK_ROWS rows of input.

A strip is a few outputs of a matrix, stored so that each vector lane owns one output and no sum crosses lanes.

- A dense strip has DENSE_WIDTH outputs, stored input by input.
- A quantised strip has LANES outputs, in one tile for each GROUP inputs. A tile is vectors in which a lane holds
  four consecutive inputs as unsigned bytes, then a float16 scale a lane. At four bits a byte also holds, in its
  high half, the input 16 places on. A weight is (value - 2^(bits - 1)) × scale.
- A tile with zero points has float16 or float32 scales, then a byte a lane. A weight is (value - that byte) × scale.
- An FP8 strip is a dense strip of e4m3 bytes, with a float32 scale for each output after every run of inputs.
- Input to a quantised strip comes in groups of INPUT_GROUP_BYTES: GROUP signed bytes, their float32 scale, and
  the float32 term that cancels the weights' offset (an offset of one, if they have zero points).
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from inference.backends.cpu import emit
from inference.backends.cpu.emit import F32, I8, I16, I32, I64, Builder, Value, advance, broadcast, splat, vector
from inference.backends.cpu.target import ISA, LANES
from inference.spec import GROUP

BLOCK_ROWS = 4
DENSE_WIDTH = 2 * LANES
INPUT_GROUP_BYTES = GROUP + 8
FP8_SHRINK = 256  # an e4m3 value's fields, read as a float16, give the value divided by this
_VECTOR_BYTES = 4 * LANES
_PREFETCH_BYTES = 1024

# Emits one turn of the loop: (builder, weights, each row's input, each row's sums) -> each row's new sums.
_Turn = Callable[[Builder, Value, list[Value], list[list[Value]]], list[list[Value]]]


def _nibbles(builder: Builder, packed: Value) -> list[Value]:
    words = builder.bitcast(packed, vector(I16, 2 * LANES))
    halves = (words, builder.lshr(words, splat(I16, 4, 2 * LANES)))
    return [builder.bitcast(builder.and_(half, splat(I16, 0x0F0F, 2 * LANES)), packed.type) for half in halves]


def _dot_vnni(builder: Builder, weights: list[Value], inputs: list[Value], bits: int) -> Value:
    total = splat(I32, 0)
    for pair in zip(weights, inputs, strict=True):
        total = emit.call(builder, "llvm.x86.avx512.vpdpbusd.512", vector(I32), total, *pair)
    return total


def _dot_avx2(builder: Builder, weights: list[Value], inputs: list[Value], bits: int) -> Value:
    if bits == 8:  # whole bytes would saturate the 16-bit products, so each half goes by itself
        halves = zip(*(_nibbles(builder, packed) for packed in weights), strict=True)
        low, high = (_dot_avx2(builder, list(half), inputs, 4) for half in halves)
        return builder.add(low, builder.shl(high, splat(I32, 4)))
    total = splat(I16, 0, 16)  # at most 16 × 15 × 127, which fits
    for pair in zip(weights, inputs, strict=True):
        operands = (builder.bitcast(side, vector(I8, 32)) for side in pair)
        total = builder.add(total, emit.call(builder, "llvm.x86.avx2.pmadd.ub.sw", total.type, *operands))
    return emit.call(builder, "llvm.x86.avx2.pmadd.wd", vector(I32), total, splat(I16, 1, 16))


def _dot_portable(builder: Builder, weights: list[Value], inputs: list[Value], bits: int) -> Value:
    def add_neighbours(values: Value) -> Value:
        count = values.type.count
        picks = (ir.Constant(vector(I32, count // 2), list(range(first, count, 2))) for first in (0, 1))
        return builder.add(*(builder.shuffle_vector(values, values, pick) for pick in picks))

    narrow, wide = vector(I8, 4 * LANES), vector(I32, 4 * LANES)
    total = splat(I32, 0, 2 * LANES)
    for weight, four in zip(weights, inputs, strict=True):
        unsigned, signed = builder.bitcast(weight, narrow), builder.bitcast(four, narrow)
        total = builder.add(
            total, add_neighbours(builder.mul(builder.zext(unsigned, wide), builder.sext(signed, wide)))
        )
    return add_neighbours(total)


# Each lane's exact sum of unsigned weights times signed inputs: all that differs between instruction sets.
_dot = {"avx512vnni": _dot_vnni, "avx2": _dot_avx2}.get(ISA, _dot_portable)


def _load_f32(builder: Builder, base: Value, offset: int) -> Value:
    return emit.load(builder, base, offset, vector(F32))


def _load_f16(builder: Builder, base: Value, offset: int) -> Value:
    return emit.widen_f16(builder, emit.load(builder, base, offset, vector(I16)))


def _load_bf16(builder: Builder, base: Value, offset: int) -> Value:
    return emit.widen_bf16(builder, emit.load(builder, base, offset, vector(I16)))


def _load_fp8(builder: Builder, base: Value, offset: int) -> Value:
    shifted = builder.shl(builder.sext(emit.load(builder, base, offset, vector(I8)), vector(I16)), splat(I16, 7))
    return emit.widen_f16(builder, builder.and_(shifted, splat(I16, 0xBF80)))


def _quantised_turn(bits: int, scale_bytes: int = 2, zero_points: bool = False) -> _Turn:
    scales_at = bits * _VECTOR_BYTES
    zeros_at = scales_at + scale_bytes * LANES

    def turn(builder: Builder, tile: Value, groups: list[Value], sums: list[list[Value]]) -> list[list[Value]]:
        for line in range(0, zeros_at + zero_points * LANES, 64):
            emit.prefetch(builder, tile, _PREFETCH_BYTES + line)
        weights = [emit.load(builder, tile, index * _VECTOR_BYTES, vector(I32)) for index in range(bits)]
        if bits == 4:
            low, high = zip(*(_nibbles(builder, packed) for packed in weights), strict=True)
            weights = [*low, *high]
        scales = (_load_f16 if scale_bytes == 2 else _load_f32)(builder, tile, scales_at)
        zeros = builder.uitofp(emit.load(builder, tile, zeros_at, vector(I8)), vector(F32)) if zero_points else None
        results = []
        for group, (total,) in zip(groups, sums, strict=True):
            inputs = [broadcast(builder, group, offset, I32) for offset in range(0, GROUP, 4)]
            product = builder.sitofp(_dot(builder, weights, inputs, bits), vector(F32))
            scale, offset_term = broadcast(builder, group, GROUP, F32), broadcast(builder, group, GROUP + 4, F32)
            if zeros is not None:
                offset_term = builder.fmul(offset_term, zeros)
            product = emit.multiply_add(builder, product, scale, offset_term)
            results.append([emit.multiply_add(builder, product, scales, total)])
        return results

    return turn


def _dense_turn(load: Callable[[Builder, Value, int], Value], weight_bytes: int) -> _Turn:
    def turn(builder: Builder, column: Value, inputs: list[Value], sums: list[list[Value]]) -> list[list[Value]]:
        emit.prefetch(builder, column, _PREFETCH_BYTES)
        weights = [load(builder, column, offset) for offset in (0, weight_bytes * LANES)]
        values = [broadcast(builder, row, 0, F32) for row in inputs]
        return [
            [emit.multiply_add(builder, weight, value, total) for weight, total in zip(weights, totals, strict=True)]
            for value, totals in zip(values, sums, strict=True)
        ]

    return turn


def _block(turn: _Turn, vectors: int, input_bytes: int, scaled: bool = False) -> Any:
    """`block(weights, stride, turns, x, stride, y, stride, rows, add_to_y)`, with addresses and strides in bytes.

    If `scaled`, the weights are followed by a scale for each output, which multiplies its sum.
    """

    def emit_rows(builder: Builder, rows: int, arguments: tuple[Value, ...]) -> None:
        weights, weight_stride, turns, x, x_stride, y, y_stride, _, add_to_y = arguments
        weights, x, y = (emit.pointer(builder, address) for address in (weights, x, y))
        sums = [[cgutils.alloca_once_value(builder, splat(F32, 0)) for _ in range(vectors)] for _ in range(rows)]
        places = [
            (total, advance(builder, y, row, y_stride), index * _VECTOR_BYTES)
            for row in range(rows)
            for index, total in enumerate(sums[row])
        ]
        if not scaled:
            with builder.if_then(add_to_y):
                for total, base, offset in places:
                    builder.store(_load_f32(builder, base, offset), total)
        with cgutils.for_range(builder, turns) as loop:
            first = advance(builder, x, loop.index, input_bytes)
            inputs = [advance(builder, first, row, x_stride) for row in range(rows)]
            before = [[builder.load(total) for total in row] for row in sums]
            after = turn(builder, advance(builder, weights, loop.index, weight_stride), inputs, before)
            for value, (total, _, _) in zip((value for row in after for value in row), places, strict=True):
                builder.store(value, total)
        if scaled:
            scales = advance(builder, weights, turns, weight_stride)
            for total, _, offset in places:
                builder.store(builder.fmul(builder.load(total), _load_f32(builder, scales, offset)), total)
            with builder.if_then(add_to_y):
                for total, base, offset in places:
                    builder.store(builder.fadd(builder.load(total), _load_f32(builder, base, offset)), total)
        for total, base, offset in places:
            emit.store(builder, base, offset, builder.load(total))

    @emit.operation(types.void(*[types.int64] * 8, types.boolean))
    def block(builder: Builder, *arguments: Value) -> None:
        # One loop for each number of rows, so that the sums stay in registers and weights are unpacked once.
        for rows in range(1, BLOCK_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", arguments[7], I64(rows))):
                emit_rows(builder, rows, arguments)

    return block


q4_block = _block(_quantised_turn(4), 1, INPUT_GROUP_BYTES)
q8_block = _block(_quantised_turn(8), 1, INPUT_GROUP_BYTES)
int4_block = _block(_quantised_turn(4, 2, zero_points=True), 1, INPUT_GROUP_BYTES)
int8_block = _block(_quantised_turn(8, 2, zero_points=True), 1, INPUT_GROUP_BYTES)
int4_wide_block = _block(_quantised_turn(4, 4, zero_points=True), 1, INPUT_GROUP_BYTES)
int8_wide_block = _block(_quantised_turn(8, 4, zero_points=True), 1, INPUT_GROUP_BYTES)
fp8_block = _block(_dense_turn(_load_fp8, 1), 2, 4, scaled=True)
bf16_block = _block(_dense_turn(_load_bf16, 2), 2, 4)
f16_block = _block(_dense_turn(_load_f16, 2), 2, 4)
f32_block = _block(_dense_turn(_load_f32, 4), 2, 4)

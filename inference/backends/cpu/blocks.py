"""The innermost loops, as LLVM code: one strip of a matrix times a block of a few rows of input.

A strip is a few outputs of a matrix, stored so that each vector lane owns one output and no sum crosses lanes.

- A dense strip has two vectors of outputs, stored input by input.
- An FP8 strip is a dense strip of e4m3 bytes, with a float32 scale for each output after every run of inputs.
- An integer strip has one vector of outputs, in one tile for each GROUP inputs. A tile is vectors in which a lane holds
  four consecutive inputs as unsigned bytes, then a float16 scale a lane. At four bits a byte also holds, in its
  high half, the input 16 places on. A weight is (value - 2^(bits - 1)) × scale.
- A tile with zero points has float16 or float32 scales, then a byte a lane. A weight is (value - that byte) × scale.
- Input to an integer strip comes in groups of INPUT_GROUP_BYTES: GROUP signed bytes, their float32 scale, and minus
  their sum times the weights' offset (one, if they have zero points). A block's rows take turns, group by group.
"""

from collections.abc import Sequence

from llvmlite import ir
from numba.core import cgutils

from inference.backends.cpu import dots
from inference.backends.cpu.emit import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Type,
    Value,
    advance,
    like,
    load,
    multiply_add,
    pointer,
    prefetch,
    splat,
    spread,
    store,
    vector,
)
from inference.backends.cpu.isa import Isa
from inference.forms import Form, Kind
from inference.spec import GROUP

INPUT_GROUP_BYTES = GROUP + 8
FP8_SHRINK = 256  # an e4m3 value's fields, read as a float16, give the value divided by this
WEIGHT_OFFSETS = {Kind.Q4: 8, Kind.Q8: 128}
# block(weights, their stride, turns, x, its stride, y, its stride, rows, whether to add to y, prefetch distance),
# with addresses and strides in bytes. A turn is a tile of an integer strip, or one input of any other.
BLOCK_TYPE = ir.FunctionType(ir.VoidType(), [I64] * 10)

_Sums = list[list[Value]]  # by row, then by vector of outputs


def block_rows(isa: Isa, kind: Kind) -> int:
    return isa.integer_rows if kind.is_integer else isa.dense_rows


def strip_width(isa: Isa, kind: Kind) -> int:
    return isa.lanes if kind.is_integer else 2 * isa.lanes


def write_block(isa: Isa, kind: Kind, row_counts: Sequence[int]) -> ir.Module:
    """One loop for each number of rows, so that the sums stay in registers and weights are unpacked once."""
    function = ir.Function(ir.Module(), BLOCK_TYPE, "block")
    writer = _Writer(ir.IRBuilder(function.append_basic_block()), isa, kind)
    for rows in row_counts:
        with writer.builder.if_then(writer.builder.icmp_signed("==", function.args[7], I64(rows))):
            writer.loop(rows, *function.args)
    writer.builder.ret_void()
    return function.module


class _Writer:
    def __init__(self, builder: ir.IRBuilder, isa: Isa, kind: Kind) -> None:
        self.builder, self._isa, self._kind, self._form = builder, isa, kind, Form(kind, 1)
        self._lanes = isa.lanes

    def loop(self, rows: int, *arguments: Value) -> None:
        builder, (weights, weight_stride, turns, x, x_stride, y, y_stride, _, add_to_y, ahead) = self.builder, arguments
        weights, x, y = (pointer(builder, address) for address in (weights, x, y))
        offsets = range(0, 4 * strip_width(self._isa, self._kind), 4 * self._lanes)
        sums = [[cgutils.alloca_once_value(builder, splat(F32, 0, self._lanes)) for _ in offsets] for _ in range(rows)]
        places = [(total, row, at) for row in range(rows) for total, at in zip(sums[row], offsets, strict=True)]

        def add_y() -> None:
            with builder.if_then(builder.icmp_signed("!=", add_to_y, I64(0))):
                for total, row, at in places:
                    before = self._load(advance(builder, y, row, y_stride), at, F32)
                    builder.store(builder.fadd(builder.load(total), before), total)

        if self._kind is not Kind.FP8:
            add_y()
        with cgutils.for_range(builder, turns) as turn:
            here = advance(builder, weights, turn.index, weight_stride)
            turn_bytes = self._lanes * (self._form.tile_bytes if self._kind.is_integer else self._form.bits // 4)
            for line in range(0, turn_bytes, 64):
                prefetch(builder, advance(builder, here, ahead), line)
            before = [[builder.load(total) for total in row] for row in sums]
            if self._kind.is_integer:
                after = self._integer_turn(here, advance(builder, x, turn.index, rows * INPUT_GROUP_BYTES), before)
            else:
                after = self._dense_turn(here, advance(builder, x, turn.index, 4), x_stride, before)
            for value, (total, _, _) in zip((value for row in after for value in row), places, strict=True):
                builder.store(value, total)
        if self._kind is Kind.FP8:
            scales = advance(builder, weights, turns, weight_stride)
            for total, _, at in places:
                builder.store(builder.fmul(builder.load(total), self._load(scales, at, F32)), total)
            add_y()
        for total, row, at in places:
            store(builder, advance(builder, y, row, y_stride), at, builder.load(total))

    def _integer_turn(self, tile: Value, groups: Value, sums: _Sums) -> _Sums:
        builder, bits, lanes = self.builder, self._form.bits, self._lanes
        weights = [self._load(tile, 4 * lanes * index, I32) for index in range(bits)]
        if bits == 4:
            low, high = zip(*(dots.nibbles(builder, packed) for packed in weights), strict=True)
            weights = [*low, *high]
        wide = self._kind in (Kind.INT4_WIDE, Kind.INT8_WIDE)
        scales = self._floats(tile, 4 * lanes * bits, Kind.F32 if wide else Kind.F16)
        # The input's last term times this cancels the offset, in whole numbers and so exactly.
        shift = dots.shift(self._isa, bits)
        if self._kind in WEIGHT_OFFSETS:
            factor = splat(I32, 1 - shift // WEIGHT_OFFSETS[self._kind], lanes)
        else:
            zeros = builder.zext(self._load(tile, (self._form.tile_bytes - 1) * lanes, I8), vector(I32, lanes))
            factor = builder.sub(zeros, like(zeros, shift))
        results = []
        for row, (total,) in enumerate(sums):
            group = advance(builder, groups, row, INPUT_GROUP_BYTES)
            inputs = [self._broadcast(group, offset, I32) for offset in range(0, GROUP, 4)]
            start = builder.mul(self._broadcast(group, GROUP + 4, I32), factor)
            product = builder.sitofp(dots.dot_for(self._isa)(builder, start, weights, inputs, bits), total.type)
            results.append(
                [multiply_add(builder, product, builder.fmul(scales, self._broadcast(group, GROUP, F32)), total)]
            )
        return results

    def _dense_turn(self, column: Value, x: Value, x_stride: Value, sums: _Sums) -> _Sums:
        builder = self.builder
        weights = [self._floats(column, at, self._kind) for at in (0, self._form.bits // 8 * self._lanes)]
        values = (self._broadcast(advance(builder, x, row, x_stride), 0, F32) for row in range(len(sums)))
        return [
            [multiply_add(builder, weight, value, total) for weight, total in zip(weights, totals, strict=True)]
            for value, totals in zip(values, sums, strict=True)
        ]

    def _floats(self, base: Value, offset: int, kind: Kind) -> Value:
        builder, words, floats = self.builder, vector(I32, self._lanes), vector(F32, self._lanes)
        if kind is Kind.F32:
            return self._load(base, offset, F32)
        if kind is Kind.FP8:
            bits = builder.sext(self._load(base, offset, I8), vector(I16, self._lanes))
            bits = builder.and_(builder.shl(bits, like(bits, 7)), like(bits, 0xBF80))
        else:
            bits = self._load(base, offset, I16)
        if kind is Kind.BF16:
            return builder.bitcast(builder.shl(builder.zext(bits, words), splat(I32, 16, self._lanes)), floats)
        if self._isa.features:
            return builder.fpext(builder.bitcast(bits, vector(ir.HalfType(), self._lanes)), floats)
        # A baseline may have no instruction for it. Shift the fields into place (the sign by way of its extension),
        # then correct the exponent's bias.
        shifted = builder.shl(builder.sext(bits, words), splat(I32, 13, self._lanes))
        small = builder.bitcast(builder.and_(shifted, like(shifted, 0x8FFFE000)), floats)
        return builder.fmul(small, like(small, 2.0**112))

    def _load(self, base: Value, offset: int, element: Type) -> Value:
        return load(self.builder, base, offset, vector(element, self._lanes))

    def _broadcast(self, base: Value, offset: int, element: Type) -> Value:
        return spread(self.builder, load(self.builder, base, offset, element), self._lanes)

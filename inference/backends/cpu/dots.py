"""The integer dot product, which is all that differs between instruction sets.

In each vector of 32-bit lanes, a lane holds four bytes: unsigned weights, or signed inputs. A dot product adds each
lane's exact sum of weights times inputs to `start`.
"""

from collections.abc import Callable

from inference.backends.cpu.emit import I8, I16, I32, Builder, Value, call, like, pick, splat, vector
from inference.backends.cpu.isa import Isa

Dot = Callable[[Builder, Value, list[Value], list[Value], int], Value]  # builder, start, weights, inputs, bits


def nibbles(builder: Builder, packed: Value) -> list[Value]:
    words = builder.bitcast(packed, vector(I16, 2 * packed.type.count))
    halves = (words, builder.lshr(words, like(words, 4)))
    return [builder.bitcast(builder.and_(half, like(words, 0x0F0F)), packed.type) for half in halves]


def _vnni(builder: Builder, start: Value, weights: list[Value], inputs: list[Value], bits: int) -> Value:
    for pair in zip(weights, inputs, strict=True):
        start = call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * start.type.count}", start.type, start, *pair)
    return start


def _avx2(builder: Builder, start: Value, weights: list[Value], inputs: list[Value], bits: int) -> Value:
    def widened(values: list[Value], factor: int) -> Value:
        total = splat(I16, 0, 16)  # at most 16 × 15 × 127, which fits
        for pair in zip(values, inputs, strict=True):
            operands = (builder.bitcast(side, vector(I8, 32)) for side in pair)
            total = builder.add(total, call(builder, "llvm.x86.avx2.pmadd.ub.sw", total.type, *operands))
        return call(builder, "llvm.x86.avx2.pmadd.wd", start.type, total, like(total, factor))

    if bits == 4:
        return builder.add(start, widened(weights, 1))
    # Whole bytes would saturate the 16-bit products, so each half goes by itself.
    low, high = zip(*(nibbles(builder, packed) for packed in weights), strict=True)
    return builder.add(builder.add(start, widened(list(low), 1)), widened(list(high), 16))


def _sdot(builder: Builder, start: Value, weights: list[Value], inputs: list[Value], bits: int) -> Value:
    """The instruction takes both sides as signed, so whole bytes count as 128 less. See `shift`."""
    if bits == 8:
        weights = [builder.xor(weight, like(weight, 0x80808080)) for weight in weights]
    halves = []
    for lanes in (range(4), range(4, 8)):
        total = pick(builder, lanes, start)
        for pair in zip(weights, inputs, strict=True):
            operands = (builder.bitcast(pick(builder, lanes, side), vector(I8, 16)) for side in pair)
            total = call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, *operands)
        halves.append(total)
    return pick(builder, range(8), *halves)


def _portable(builder: Builder, start: Value, weights: list[Value], inputs: list[Value], bits: int) -> Value:
    def add_neighbours(values: Value) -> Value:
        return builder.add(*(pick(builder, range(first, values.type.count, 2), values) for first in (0, 1)))

    lanes = start.type.count
    narrow, wide, total = vector(I8, 4 * lanes), vector(I32, 4 * lanes), splat(I32, 0, 2 * lanes)
    for weight, four in zip(weights, inputs, strict=True):
        unsigned, signed = builder.bitcast(weight, narrow), builder.bitcast(four, narrow)
        products = builder.mul(builder.zext(unsigned, wide), builder.sext(signed, wide))
        total = builder.add(total, add_neighbours(products))
    return builder.add(start, add_neighbours(total))


def dot_for(isa: Isa) -> Dot:
    return {"avx512vnni": _vnni, "avxvnni": _vnni, "avx2": _avx2, "sdot": _sdot}.get(isa.name, _portable)


def shift(isa: Isa, bits: int) -> int:
    """What the dot product takes off every weight."""
    return 128 if isa.name == "sdot" and bits == 8 else 0

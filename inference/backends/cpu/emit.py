"""Shorthand for writing LLVM vector code."""

from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from inference.backends.cpu.target import CONVERTS_HALVES, LANES

Value: TypeAlias = Any
Type: TypeAlias = Any
Builder: TypeAlias = Any

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


def vector(element: Type, count: int = LANES) -> Type:
    return ir.VectorType(element, count)


def splat(element: Type, value: float, count: int = LANES) -> Value:
    return ir.Constant(vector(element, count), [value] * count)


def call(builder: Builder, name: str, result: Type, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def multiply_add(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", a.type, a, b, c)


def pointer(builder: Builder, address: Value) -> Value:
    return builder.inttoptr(address, I8.as_pointer())


def advance(builder: Builder, base: Value, count: Value | int, stride: Value | int = 1) -> Value:
    """`base` plus count × stride bytes."""
    factors = (I64(factor) if isinstance(factor, int) else factor for factor in (count, stride))
    return builder.gep(base, [builder.mul(*factors)])


def load(builder: Builder, base: Value, offset: int, kind: Type) -> Value:
    return builder.load(builder.bitcast(advance(builder, base, offset), kind.as_pointer()), align=1)


def store(builder: Builder, base: Value, offset: int, value: Value) -> None:
    builder.store(value, builder.bitcast(advance(builder, base, offset), value.type.as_pointer()), align=1)


def broadcast(builder: Builder, base: Value, offset: int, kind: Type) -> Value:
    first = builder.insert_element(ir.Constant(vector(kind), None), load(builder, base, offset, kind), I32(0))
    return builder.shuffle_vector(first, first, splat(I32, 0))


def prefetch(builder: Builder, base: Value, offset: int) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), advance(builder, base, offset), I32(0), I32(3), I32(1))


def widen_bf16(builder: Builder, bits: Value) -> Value:
    return builder.bitcast(builder.shl(builder.zext(bits, vector(I32)), splat(I32, 16)), vector(F32))


def widen_f16(builder: Builder, bits: Value) -> Value:
    if CONVERTS_HALVES:
        return builder.fpext(builder.bitcast(bits, vector(ir.HalfType())), vector(F32))
    # Without the instruction LLVM would call a library routine that the JIT may not find. Shift the fields into
    # place (the sign by way of its extension), then correct the exponent's bias.
    shifted = builder.and_(builder.shl(builder.sext(bits, vector(I32)), splat(I32, 13)), splat(I32, 0x8FFFE000))
    return builder.fmul(builder.bitcast(shifted, vector(F32)), splat(F32, 2.0**112))


def operation(signature: Any) -> Callable[[Callable[..., Value]], Any]:
    """Make `emit(builder, *arguments)` a function that kernels can call."""

    def define(emit: Callable[..., Value]) -> Any:
        def generate(context: Any, builder: Builder, called: Any, packed: Any) -> Value:
            values = zip(cgutils.unpack_tuple(builder, packed[0]), called.args[0], signature.args, strict=True)
            result = emit(builder, *(context.cast(builder, value, given, wanted) for value, given, wanted in values))
            return context.get_dummy_value() if result is None else result

        def typer(typing_context: Any, *arguments: Any) -> Any:
            return signature.return_type(types.StarArgTuple.from_types(arguments)), generate

        return intrinsic(typer)

    return define

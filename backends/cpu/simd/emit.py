"""Small LLVM IR idioms shared by the intrinsics and the tile."""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

Builder = Any
Value = Any
Type = Any
I1, I8, I16, I32, I64 = (ir.IntType(bit_count) for bit_count in (1, 8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()


def is_float(value: Value) -> bool:
    return not isinstance(getattr(value.type, "element", value.type), ir.IntType)


def mangle_type(vector_type: Type) -> str:
    """Return the suffix for a vector type in the name of an LLVM intrinsic."""
    return f"v{vector_type.count}{vector_type.element.intrinsic_name}"


def call_function(builder: Builder, name: str, result_type: Type, *operands: Value) -> Value:
    signature = ir.FunctionType(result_type, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def call_lanewise(builder: Builder, name: str, *operands: Value) -> Value:
    vector_type = operands[0].type
    return call_function(builder, f"llvm.{name}.{mangle_type(vector_type)}", vector_type, *operands)


def shuffle(builder: Builder, first: Value, lanes: Iterable[int], second: Value = None) -> Value:
    lanes = list(lanes)
    return builder.shuffle_vector(first, second or first, ir.VectorType(I32, len(lanes))(lanes))


def splat(builder: Builder, scalar: Value, lane_count: int) -> Value:
    single_lane = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0))
    return shuffle(builder, single_lane, [0] * lane_count)


def make_constant(vector_type: Type, value: float) -> Value:
    return vector_type([vector_type.element(value)] * vector_type.count)


def compare(builder: Builder, operator: str, x: Value, y: Value) -> Value:
    """The result is false in every lane with a NaN."""
    return (builder.fcmp_ordered if is_float(x) else builder.icmp_signed)(operator, x, y)


def maximum(builder: Builder, x: Value, y: Value) -> Value:
    """One instruction, which gives `y` if either operand is NaN."""
    return builder.select(compare(builder, ">", x, y), x, y)


def minimum(builder: Builder, x: Value, y: Value) -> Value:
    return builder.select(compare(builder, "<", x, y), x, y)


def to_bitmask(builder: Builder, mask: Value) -> Value:
    return builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), I64)


def offset_pointer(
    builder: Builder, pointer: Value, offset: Value | int, element_type: Type, pointee_type: Type
) -> Value:
    """Return a pointer to `pointee_type`, `offset` elements past `pointer`."""
    offset = I64(offset) if isinstance(offset, int) else offset
    element = builder.gep(builder.bitcast(pointer, element_type.as_pointer()), [offset])
    return builder.bitcast(element, pointee_type.as_pointer())

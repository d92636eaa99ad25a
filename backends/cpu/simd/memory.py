"""Raw pointers for Numba kernels. A pointer is passed in one register, where an array takes seven."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from . import emit
from .emit import I8, I32, I64, Builder, Type, Value
from .vectors import define_intrinsic

CACHE_LINE_BYTES = 64
_PREFETCH_FLAGS = I32(0), I32(3), I32(1)  # for reading, into every cache level, as data


def _to_pointer_type(numba_type: Type) -> Type:
    if isinstance(numba_type, types.BaseTuple):
        member_types = [*map(_to_pointer_type, numba_type)]
        return types.BaseTuple.from_types(member_types, getattr(numba_type, "instance_class", None))
    return types.CPointer(numba_type.dtype) if isinstance(numba_type, types.Array) else numba_type


def _to_pointer_value(context: Any, builder: Builder, numba_type: Type, value: Value) -> Value:
    if isinstance(numba_type, types.BaseTuple):
        members = zip(numba_type, cgutils.unpack_tuple(builder, value), strict=True)
        converted = [_to_pointer_value(context, builder, *member) for member in members]
        return context.make_tuple(builder, _to_pointer_type(numba_type), converted)
    if isinstance(numba_type, types.Array):
        return context.make_array(numba_type)(context, builder, value).data
    return value


@define_intrinsic
def to_pointers(typing_context: Any, record: Type) -> Any:
    """Return the same tuple with each (C-contiguous) array, at any depth, replaced by its pointer."""

    def codegen(context: Any, builder: Builder, signature: Any, args: Any) -> Value:
        return _to_pointer_value(context, builder, record, args[0])

    return _to_pointer_type(record)(record), codegen


@define_intrinsic
def cast_pointer(typing_context: Any, address: Type, dtype: Type) -> Any:
    """Convert an integer address or another pointer to a pointer to `dtype`."""
    result_type = types.CPointer(dtype.instance_type)

    def codegen(context: Any, builder: Builder, signature: Any, args: Any) -> Value:
        cast = builder.inttoptr if isinstance(address, types.Integer) else builder.bitcast
        return cast(args[0], context.get_value_type(result_type))

    return result_type(address, dtype), codegen


@define_intrinsic
def allocate(typing_context: Any, cursor: Type, count: Type, dtype: Type) -> Any:
    """Return a pointer to `count` values at the address `cursor`, and the next cache line after them."""
    result_type = types.Tuple([types.CPointer(dtype.instance_type), types.int64])

    def codegen(context: Any, builder: Builder, signature: Any, args: Any) -> Value:
        end = builder.add(args[0], builder.mul(args[1], I64(dtype.instance_type.bitwidth // 8)))
        pointer = builder.inttoptr(args[0], context.get_value_type(result_type[0]))
        aligned_end = builder.and_(builder.add(end, I64(CACHE_LINE_BYTES - 1)), I64(-CACHE_LINE_BYTES))
        return context.make_tuple(builder, result_type, [pointer, aligned_end])

    return result_type(types.int64, types.int64, dtype), codegen


@define_intrinsic
def advance(typing_context: Any, pointer: Type, offset: Type) -> Any:
    """Return `pointer + offset`, in elements."""
    return pointer(pointer, types.int64), lambda context, builder, _, args: builder.gep(args[0], [args[1]])


@define_intrinsic
def prefetch(typing_context: Any, pointer: Type, offset: Type) -> Any:
    def codegen(context: Any, builder: Builder, signature: Any, args: Any) -> None:
        address = builder.bitcast(builder.gep(args[0], [args[1]]), I8.as_pointer())
        emit.call_function(builder, "llvm.prefetch.p0", ir.VoidType(), address, *_PREFETCH_FLAGS)

    return types.void(pointer, types.int64), codegen


def define_indirect_call(parameter_types: tuple[Type, ...]) -> Any:
    """Return an intrinsic `call(address, arguments)` for void callbacks with these parameter types."""

    @define_intrinsic
    def call_address(typing_context: Any, address: Type, arguments: Type) -> Any:
        def codegen(context: Any, builder: Builder, signature: Any, args: Any) -> None:
            casts = zip(cgutils.unpack_tuple(builder, args[1]), arguments, parameter_types, strict=True)
            operands = [context.cast(builder, *cast) for cast in casts]
            function_type = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
            builder.call(builder.inttoptr(args[0], function_type.as_pointer()), operands)

        return types.void(types.int64, arguments), codegen

    return call_address

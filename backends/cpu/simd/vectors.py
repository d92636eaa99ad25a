"""Fixed-width vectors for Numba kernels. LLVM maps them onto whatever registers the processor has.

Operators work lane by lane and take a scalar on either side. Nothing is fused or reordered implicitly.
Operations have the names of their NumPy or LLVM counterparts.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ..arch import get_host_arch
from . import emit
from .emit import I1, I8, I32, I64, Builder, Type, Value

Vector = Any
Emitter = Callable[..., Value]
"""Takes a builder and the operands."""
_AVX2_LANES, _AVX512_LANES = 8, 16


class VectorType(types.Type):
    def __init__(self, dtype: Type, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"vector({dtype} x {lanes})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.lanes))


def _find_vector_type(*operand_types: Type) -> Any:
    """Return the first numeric vector type, or else the first mask type, or else None."""
    vector_types = [operand_type for operand_type in operand_types if isinstance(operand_type, VectorType)]
    return min(vector_types, key=lambda vector_type: vector_type.dtype == types.boolean, default=None)


def _broadcast_operands(context: Any, builder: Builder, operand_types: Any, operands: Any) -> list[Value]:
    """Cast each scalar operand and copy it to every lane."""
    vector_type = _find_vector_type(*operand_types)
    return [
        operand
        if isinstance(operand_type, VectorType)
        else emit.splat(
            builder, context.cast(builder, operand, operand_type, vector_type.dtype), vector_type.lanes
        )
        for operand_type, operand in zip(operand_types, operands, strict=True)
    ]


def _overload_lanewise(function: Any, arity: int, emitter: Emitter, returns_mask: bool = False) -> Any:
    """Make `function` a lanewise operation in compiled code."""

    def infer_type(*operand_types: Type) -> Any:
        vector_type = _find_vector_type(*operand_types)
        return VectorType(types.boolean, vector_type.lanes) if vector_type and returns_mask else vector_type

    def codegen(context: Any, builder: Builder, signature: Any, args: Any) -> Value:
        return emitter(builder, *_broadcast_operands(context, builder, signature.args, args))

    # Numba inspects a typer's signature, so it cannot be variadic.
    typers = {
        1: lambda x: infer_type(x),
        2: lambda x, y: infer_type(x, y),
        3: lambda x, y, z: infer_type(x, y, z),
    }
    type_callable(function)(lambda context: typers[arity])
    lower_builtin(function, VectorType, *[types.Any] * (arity - 1))(codegen)
    if arity > 1:
        lower_builtin(function, types.Number, VectorType, *[types.Any] * (arity - 2))(codegen)
    return function


def _define_lanewise(arity: int, emitter: Emitter) -> Any:
    def reject_python_call(*operands: Any) -> Any:
        raise TypeError("vector operations exist only in compiled code")

    return _overload_lanewise(reject_python_call, arity, emitter)


def _wrap_llvm_intrinsic(arity: int, name: str) -> Any:
    return _define_lanewise(arity, lambda builder, *operands: emit.call_lanewise(builder, name, *operands))


def _make_arithmetic_emitter(float_opcode: str, integer_opcode: str) -> Emitter:
    return lambda builder, x, y: getattr(builder, float_opcode if emit.is_float(x) else integer_opcode)(x, y)


def _make_comparison_emitter(symbol: str) -> Emitter:
    return lambda builder, x, y: emit.compare(builder, symbol, x, y)


_emit_add = _make_arithmetic_emitter("fadd", "add")
for _operator, _emitter in {
    operator.add: _emit_add,
    operator.iadd: _emit_add,
    operator.sub: _make_arithmetic_emitter("fsub", "sub"),
    operator.mul: _make_arithmetic_emitter("fmul", "mul"),
    operator.truediv: _make_arithmetic_emitter("fdiv", "sdiv"),
    operator.and_: _make_arithmetic_emitter("", "and_"),
    operator.or_: _make_arithmetic_emitter("", "or_"),
    operator.lshift: _make_arithmetic_emitter("", "shl"),
}.items():
    _overload_lanewise(_operator, 2, _emitter)
for _operator, _symbol in {operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.eq: "=="}.items():
    _overload_lanewise(_operator, 2, _make_comparison_emitter(_symbol), returns_mask=True)

maximum = _define_lanewise(2, emit.maximum)
minimum = _define_lanewise(2, emit.minimum)
absolute = _wrap_llvm_intrinsic(1, "fabs")
sqrt = _wrap_llvm_intrinsic(1, "sqrt")
rint = _wrap_llvm_intrinsic(1, "rint")
multiply_add = _wrap_llvm_intrinsic(3, "fmuladd")  # may fuse, so for filters only
power = _wrap_llvm_intrinsic(2, "pow")
where = _define_lanewise(3, lambda builder, mask, x, y: builder.select(mask, x, y))
reverse = _define_lanewise(1, lambda builder, x: emit.shuffle(builder, x, reversed(range(x.type.count))))
# Lanes 1, 2, ... of the first vector, then lane 0 of the second.
shift_lanes_down = _define_lanewise(
    2, lambda builder, x, y: emit.shuffle(builder, x, range(1, x.type.count + 1), y)
)
# Lane 0 of the second vector, then all but the last lane of the first.
shift_lanes_up = _define_lanewise(
    2, lambda builder, x, y: emit.shuffle(builder, x, [x.type.count, *range(x.type.count - 1)], y)
)


def _emit_sorting_network(builder: Builder, vector: Value, xor_masks: list[int]) -> Value:
    """For each mask in turn, compare and exchange every lane i with lane i ^ mask."""
    lanes = range(vector.type.count)
    for xor_mask in xor_masks:
        partners = emit.shuffle(builder, vector, (lane ^ xor_mask for lane in lanes))
        # Not emit.minimum and emit.maximum: LLVM would merge their selects, and shuffle the masks instead.
        low, high = (emit.call_lanewise(builder, name, vector, partners) for name in ("minnum", "maxnum"))
        for call in (low, high):
            call.fastmath.add("nnan")
        selection = (lane + len(lanes) if lane > lane ^ xor_mask else lane for lane in lanes)
        vector = emit.shuffle(builder, low, selection, high)
    return vector


def _list_strides(lane_count: int) -> list[int]:
    """Return lane_count / 2, lane_count / 4, ..., 1."""
    return [1 << bit for bit in reversed(range(lane_count.bit_length() - 1))]


def _emit_sort(builder: Builder, vector: Value) -> Value:
    run_lengths = reversed(_list_strides(vector.type.count))
    xor_masks = [mask for length in run_lengths for mask in (2 * length - 1, *_list_strides(length))]
    return _emit_sorting_network(builder, vector, xor_masks)


# Ascending, by Batcher's network. No lane may be NaN. A bitonic vector rises and then falls.
sort = _define_lanewise(1, _emit_sort)
sort_bitonic = _define_lanewise(
    1, lambda builder, x: _emit_sorting_network(builder, x, _list_strides(x.type.count))
)


def define_intrinsic(typer: Callable[..., Any]) -> Any:
    """`typer` maps argument types to (signature, codegen). Integer constants keep their literal types."""
    return intrinsic(prefer_literal=True)(typer)


def _emit_group_reduction(builder: Builder, vector: Value, group_size: int, combine: Emitter) -> Value:
    """Combine each group's upper half with its lower half until one lane remains: the order of exact sums."""
    for stride in _list_strides(group_size):
        lower_lanes = [lane for lane in range(vector.type.count) if not lane & stride]
        lower = emit.shuffle(builder, vector, lower_lanes)
        vector = combine(
            builder, lower, emit.shuffle(builder, vector, (lane + stride for lane in lower_lanes))
        )
    return vector


def _define_reduction(combine: Emitter) -> Any:
    def codegen(context: Any, builder: Builder, signature: Any, args: Any) -> Value:
        return builder.extract_element(
            _emit_group_reduction(builder, args[0], args[0].type.count, combine), I32(0)
        )

    return define_intrinsic(lambda typing_context, vector: (vector.dtype(vector), codegen))


def _define_group_reduction(combine: Emitter) -> Any:
    def reduce_groups(typing_context: Any, vector: Type, group_size: Type) -> Any:
        def codegen(context: Any, builder: Builder, signature: Any, args: Any) -> Value:
            return _emit_group_reduction(builder, args[0], group_size.literal_value, combine)

        return VectorType(vector.dtype, vector.lanes // group_size.literal_value)(vector, group_size), codegen

    return define_intrinsic(reduce_groups)


reduce_add, reduce_max, reduce_min = map(_define_reduction, (_emit_add, emit.maximum, emit.minimum))
reduce_add_groups, reduce_max_groups = map(_define_group_reduction, (_emit_add, emit.maximum))


def _make_shuffle_codegen(lanes: list[int] | range, operand_count: int = 1) -> Callable[..., Value]:
    return lambda context, builder, _, args: emit.shuffle(builder, args[0], lanes, *args[1:operand_count])


@define_intrinsic
def concatenate(typing_context: Any, low: Type, high: Type) -> Any:
    return VectorType(low.dtype, 2 * low.lanes)(low, high), _make_shuffle_codegen(range(2 * low.lanes), 2)


@define_intrinsic
def repeat(typing_context: Any, vector: Type, count: Type) -> Any:
    """Repeat each lane `count` times."""
    lanes = sorted([*range(vector.lanes)] * count.literal_value)
    return VectorType(vector.dtype, len(lanes))(vector, count), _make_shuffle_codegen(lanes)


@define_intrinsic
def extract_low_half(typing_context: Any, vector: Type) -> Any:
    return VectorType(vector.dtype, vector.lanes // 2)(vector), _make_shuffle_codegen(
        range(vector.lanes // 2)
    )


@define_intrinsic
def extract_last(typing_context: Any, vector: Type) -> Any:
    last_lane = I32(vector.lanes - 1)
    return vector.dtype(vector), lambda context, builder, _, args: builder.extract_element(args[0], last_lane)


@define_intrinsic
def splat(typing_context: Any, scalar: Type, lanes: Type) -> Any:
    result_type = VectorType(types.unliteral(scalar), lanes.literal_value)

    def codegen(context: Any, builder: Builder, signature: Any, args: Any) -> Value:
        return emit.splat(builder, args[0], result_type.lanes)

    return result_type(result_type.dtype, lanes), codegen


@define_intrinsic
def iota(typing_context: Any, dtype: Type, lanes: Type) -> Any:
    """Return the vector 0, 1, 2, ..."""
    result_type, values = VectorType(dtype.instance_type, lanes.literal_value), [*range(lanes.literal_value)]
    return result_type(dtype, lanes), lambda context, *_: context.get_value_type(result_type)(values)


@define_intrinsic
def to_bitmask(typing_context: Any, mask: Type) -> Any:
    """Return lane i of a mask as bit i."""
    return types.int64(mask), lambda context, builder, _, args: emit.to_bitmask(builder, args[0])


def _get_conversion_opcode(source: Type, target: Type) -> str:
    is_widening = target.bitwidth > source.bitwidth
    if isinstance(source, types.Float):
        if isinstance(target, types.Float):
            return "fpext" if is_widening else "fptrunc"
        return "fptosi"
    if isinstance(target, types.Float):
        return "sitofp" if source.signed else "uitofp"
    return ("sext" if source.signed else "zext") if is_widening else "trunc"


def _define_cast(vector: Type, dtype: Type, opcode: str) -> Any:
    result_type = VectorType(dtype.instance_type, vector.lanes)

    def codegen(context: Any, builder: Builder, signature: Any, args: Any) -> Value:
        return getattr(builder, opcode)(args[0], context.get_value_type(result_type))

    return result_type(vector, dtype), codegen


@define_intrinsic
def convert(typing_context: Any, vector: Type, dtype: Type) -> Any:
    return _define_cast(vector, dtype, _get_conversion_opcode(vector.dtype, dtype.instance_type))


@define_intrinsic
def reinterpret(typing_context: Any, vector: Type, dtype: Type) -> Any:
    return _define_cast(vector, dtype, "bitcast")


def _emit_address(
    context: Any, builder: Builder, vector_type: VectorType, pointer: Value, offset: Value
) -> Value:
    llvm_type = context.get_value_type(vector_type)
    return emit.offset_pointer(builder, pointer, offset, llvm_type.element, llvm_type)


def _emit_prefix_mask(builder: Builder, count: Value, lane_count: int) -> Value:
    lane_indices = ir.VectorType(I32, lane_count)(list(range(lane_count)))
    return builder.icmp_signed("<", lane_indices, emit.splat(builder, builder.trunc(count, I32), lane_count))


@define_intrinsic
def load(typing_context: Any, pointer: Type, offset: Type, lanes: Type) -> Any:
    result_type = VectorType(pointer.dtype, lanes.literal_value)

    def codegen(context: Any, builder: Builder, signature: Any, args: Any) -> Value:
        return builder.load(_emit_address(context, builder, result_type, *args[:2]), align=1)

    return result_type(pointer, types.int64, lanes), codegen


@define_intrinsic
def load_prefix(typing_context: Any, pointer: Type, offset: Type, count: Type, lanes: Type) -> Any:
    """Load `count` values and zero the other lanes, without reading past them."""
    result_type = VectorType(pointer.dtype, lanes.literal_value)

    def codegen(context: Any, builder: Builder, signature: Any, args: Any) -> Value:
        llvm_type, mask = (
            context.get_value_type(result_type),
            _emit_prefix_mask(builder, args[2], result_type.lanes),
        )
        address = _emit_address(context, builder, result_type, *args[:2])
        name = f"llvm.masked.load.{emit.mangle_type(llvm_type)}.p0"
        return emit.call_function(builder, name, llvm_type, address, I32(1), mask, llvm_type(None))

    return result_type(pointer, types.int64, types.int64, lanes), codegen


@define_intrinsic
def store(typing_context: Any, pointer: Type, offset: Type, vector: Type) -> Any:
    assert pointer.dtype == vector.dtype

    def codegen(context: Any, builder: Builder, signature: Any, args: Any) -> None:
        builder.store(args[2], _emit_address(context, builder, vector, *args[:2]), align=1)

    return types.void(pointer, types.int64, vector), codegen


@define_intrinsic
def store_prefix(typing_context: Any, pointer: Type, offset: Type, count: Type, vector: Type) -> Any:
    """Store only the first `count` lanes."""

    def codegen(context: Any, builder: Builder, signature: Any, args: Any) -> None:
        address = _emit_address(context, builder, vector, *args[:2])
        mask = _emit_prefix_mask(builder, args[2], vector.lanes)
        name = f"llvm.masked.store.{emit.mangle_type(args[3].type)}.p0"
        emit.call_function(builder, name, ir.VoidType(), args[3], address, I32(1), mask)

    return types.void(pointer, types.int64, types.int64, vector), codegen


def _emit_avx2_compress(builder: Builder, register: Value, bitmask: Value) -> Value:
    """AVX2 has no compress instruction, but it can permute 32-bit words by a table indexed by the mask."""
    lane_count, words_type = register.type.count, ir.VectorType(I32, _AVX2_LANES)
    permutations = bytearray()
    for mask in range(1 << lane_count):
        words = (word for word in range(_AVX2_LANES) if mask >> (word * lane_count // _AVX2_LANES) & 1)
        permutations += bytes(words).ljust(_AVX2_LANES, b"\0")
    name = f"compress_permutations_{lane_count}"
    table = builder.module.globals.get(name) or cgutils.global_constant(
        builder.module, name, cgutils.make_bytearray(permutations)
    )
    entry = emit.offset_pointer(
        builder, table, builder.zext(bitmask, I64), I64, ir.VectorType(I8, _AVX2_LANES)
    )
    permutation = builder.load(entry, align=1)
    operands = builder.bitcast(register, words_type), builder.zext(permutation, words_type)
    return builder.bitcast(
        emit.call_function(builder, "llvm.x86.avx2.permd", words_type, *operands), register.type
    )


@define_intrinsic
def compress_store(typing_context: Any, pointer: Type, offset: Type, vector: Type, bitmask: Type) -> Any:
    """Store the lanes in `bitmask` contiguously, and return the new offset. May overwrite a whole vector."""
    assert pointer.dtype == vector.dtype
    host_lanes = get_host_arch().lanes
    lanes_per_store = 32 * host_lanes // vector.dtype.bitwidth if host_lanes >= _AVX2_LANES else 1

    def codegen(context: Any, builder: Builder, signature: Any, args: Any) -> Value:
        base, cursor, values, full_mask = args
        for start in range(0, vector.lanes, lanes_per_store):
            register = emit.shuffle(builder, values, range(start, start + lanes_per_store))
            register_mask = builder.trunc(builder.lshr(full_mask, I64(start)), ir.IntType(lanes_per_store))
            if host_lanes == _AVX2_LANES:
                register = _emit_avx2_compress(builder, register, register_mask)
            elif host_lanes == _AVX512_LANES:
                mask = builder.bitcast(register_mask, ir.VectorType(I1, lanes_per_store))
                name = f"llvm.x86.avx512.mask.compress.{emit.mangle_type(register.type)}"
                register = emit.call_function(builder, name, register.type, register, register, mask)
            address = emit.offset_pointer(builder, base, cursor, register.type.element, register.type)
            builder.store(register, address, align=1)
            cursor = builder.add(cursor, builder.ctpop(builder.zext(register_mask, I64)))
        return cursor

    return types.int64(pointer, types.int64, vector, types.int64), codegen


@define_intrinsic
def count_trailing_zeros(typing_context: Any, bitmask: Type) -> Any:
    return types.int64(types.int64), lambda context, builder, _, args: builder.cttz(args[0], cgutils.true_bit)


@define_intrinsic
def popcount(typing_context: Any, bitmask: Type) -> Any:
    return types.int64(types.int64), lambda context, builder, _, args: builder.ctpop(args[0])

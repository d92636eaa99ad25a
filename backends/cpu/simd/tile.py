"""The register tile: one microkernel generator for every filter and instruction set. See filters.py."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ..arch import ARM_DOT, AVX512_VNNI, AVX_VNNI, Arch, get_host_arch
from ..filters import BIAS, BIAS_GAIN, ERROR, ERROR_GAIN, INITIAL_SUM, STEP, THRESHOLD, FilterType
from . import emit
from .emit import F32, I8, I16, I32, I64, Builder, Type, Value
from .vectors import define_intrinsic

# The bits of float32 powers of two, read as integers.
_ONE_BITS, _SMALLEST_NORMAL_BITS, _MAX_TERM_BITS = ((exponent + 127) << 23 for exponent in (0, -126, 100))
_INT16_ONES, _INT8_ONES = 0x00010001, 0x01010101


def _bitcast_words(builder: Builder, words: Value, element_type: Type) -> Value:
    return builder.bitcast(words, ir.VectorType(element_type, words.type.count * 32 // element_type.width))


def _get_x86_intrinsic(arch: Arch, avx2_name: str, avx512_name: str) -> str:
    return f"llvm.x86.avx512.{avx512_name}.512" if arch.lanes == 16 else f"llvm.x86.avx2.{avx2_name}"


def _emit_vnni(builder: Builder, arch: Arch, name: str, *operands: Value) -> Value:
    # LLVM 22 changed these operands' types, but upgrades the older form when it parses it.
    return emit.call_function(
        builder, f"llvm.x86.avx512.{name}.{32 * arch.lanes}", operands[0].type, *operands
    )


def _emit_int16_dot(builder: Builder, arch: Arch, sums: Value, x: Value, y: Value) -> Value:
    if arch in (AVX512_VNNI, AVX_VNNI):
        return _emit_vnni(builder, arch, "vpdpwssd", sums, x, y)
    name = _get_x86_intrinsic(arch, "pmadd.wd", "pmaddw.d")
    x, y = _bitcast_words(builder, x, I16), _bitcast_words(builder, y, I16)
    return builder.add(sums, emit.call_function(builder, name, sums.type, x, y))


def _emit_int8_dot(
    builder: Builder, arch: Arch, sums: Value, x: Value, y: Value, arm_name: str = "sdot"
) -> Value:
    """On x86, `x` is unsigned and `y` signed."""
    if arch in (AVX512_VNNI, AVX_VNNI):
        return _emit_vnni(builder, arch, "vpdpbusd", sums, x, y)
    x, y = _bitcast_words(builder, x, I8), _bitcast_words(builder, y, I8)
    if arch == ARM_DOT:
        return emit.call_function(builder, f"llvm.aarch64.neon.{arm_name}.v4i32.v16i8", sums.type, sums, x, y)
    name = _get_x86_intrinsic(arch, "pmadd.ub.sw", "pmaddubs.w")
    pair_sums = emit.call_function(builder, name, ir.VectorType(I16, 2 * arch.lanes), x, y)
    ones = emit.make_constant(sums.type, _INT16_ONES)
    return _emit_int16_dot(builder, arch, sums, builder.bitcast(pair_sums, sums.type), ones)


def _emit_approximate_power(builder: Builder, base: Value, p: Value) -> Value:
    """Emit at most 1.064 * base**p. A float's bits, read as an integer, approximate its logarithm."""
    float_type, integer_type = base.type, ir.VectorType(I32, base.type.count)
    offset = emit.splat(
        builder, builder.fmul(builder.fsub(F32(1), p), F32(float(_ONE_BITS))), float_type.count
    )
    logarithm = builder.sitofp(builder.bitcast(base, integer_type), float_type)
    scaled = emit.call_lanewise(
        builder, "fmuladd", logarithm, emit.splat(builder, p, float_type.count), offset
    )
    scaled = emit.maximum(builder, scaled, emit.make_constant(float_type, _SMALLEST_NORMAL_BITS))
    scaled = emit.minimum(builder, scaled, emit.make_constant(float_type, _MAX_TERM_BITS))
    return builder.bitcast(builder.fptosi(scaled, integer_type), float_type)


def _emit_accumulate(
    builder: Builder, arch: Arch, filter_type: FilterType, sums: Value, row: Value, query: Value, p: Value
) -> Value:
    """Accumulate one more word of each row into the sums."""
    if filter_type == FilterType.INT8_DOT:
        return _emit_int8_dot(builder, arch, sums, row, query)
    if filter_type == FilterType.INT16_DOT:
        return _emit_int16_dot(builder, arch, sums, row, query)
    if filter_type == FilterType.FLOAT_DOT:
        return emit.call_lanewise(builder, "fmuladd", row, query, sums)
    if filter_type.is_byte_grid:
        x, y = _bitcast_words(builder, row, I8), _bitcast_words(builder, query, I8)
        minima = emit.call_lanewise(builder, "umin", x, y)
        if filter_type == FilterType.BYTE_L1:
            ones = emit.make_constant(sums.type, _INT8_ONES)
            return _emit_int8_dot(builder, arch, sums, builder.bitcast(minima, sums.type), ones, "udot")
        differences = builder.sub(emit.call_lanewise(builder, "umax", x, y), minima)
        maxima = emit.call_lanewise(builder, "umax", _bitcast_words(builder, sums, I8), differences)
        return builder.bitcast(maxima, sums.type)
    differences = builder.fsub(row, query)
    if filter_type == FilterType.FLOAT_L2:
        return emit.call_lanewise(builder, "fmuladd", differences, differences, sums)
    differences = emit.call_lanewise(builder, "fabs", differences)
    if filter_type == FilterType.FLOAT_LINF:
        return emit.maximum(builder, sums, differences)
    if filter_type == FilterType.FLOAT_LP:
        differences = _emit_approximate_power(builder, differences, p)
    return builder.fadd(sums, differences)


def _emit_float_sums(builder: Builder, filter_type: FilterType, sums: Value) -> Value:
    if filter_type == FilterType.BYTE_LINF:  # reduce the four bytes of each word
        for shift in (16, 8):
            shifted = builder.lshr(sums, emit.make_constant(sums.type, shift))
            operands = _bitcast_words(builder, sums, I8), _bitcast_words(builder, shifted, I8)
            sums = builder.bitcast(emit.call_lanewise(builder, "umax", *operands), sums.type)
        sums = builder.and_(sums, emit.make_constant(sums.type, 0xFF))
    return sums if emit.is_float(sums) else builder.sitofp(sums, ir.VectorType(F32, sums.type.count))


def emit_tile(builder: Builder, arch: Arch, filter_type: FilterType, operands: list[Value]) -> Value:
    """Test one tile against one panel, log each query that has candidates, and return the log's length.

    A log entry is a line of sums, and a header: the bitmask of the candidate rows, and `tag` plus the query's
    index in the tile. Every query writes one, but only a nonzero mask advances the length, so there is no
    branch to mispredict.
    """
    panel, tile, word_count, p, log_sums, log_headers, log_length, tag = operands
    word_type = F32 if filter_type.columns_per_word == 1 else I32
    vector_indices, query_indices = range(arch.tile_vectors), range(arch.tile_queries)

    def get_line_pointers(base: Value, line: Value, width: int, scalar_type: Type, lanes: int) -> list[Value]:
        start = emit.offset_pointer(builder, base, builder.mul(line, I64(width)), scalar_type, scalar_type)
        vector_type = ir.VectorType(scalar_type, lanes)
        return [
            emit.offset_pointer(builder, start, i, scalar_type, vector_type) for i in range(0, width, lanes)
        ]

    def load_rows(line: Value, scalar_type: Type) -> list[Value]:
        pointers = get_line_pointers(panel, line, arch.panel_rows, scalar_type, arch.lanes)
        return [builder.load(pointer, align=4) for pointer in pointers]

    def broadcast_query(line: Value, query_index: int, scalar_type: Type) -> Value:
        pointer = get_line_pointers(tile, line, arch.tile_queries, scalar_type, 1)[query_index]
        return emit.shuffle(builder, builder.load(pointer, align=4), [0] * arch.lanes)

    def get_term_line(term: int) -> Value:
        return builder.add(word_count, I64(term))

    def allocate_sum(query_index: int) -> Value:
        return cgutils.alloca_once_value(
            builder, broadcast_query(get_term_line(INITIAL_SUM), query_index, word_type)
        )

    sums = [[allocate_sum(i) for _ in vector_indices] for i in query_indices]
    with cgutils.for_range(builder, word_count) as loop:
        row_words = load_rows(loop.index, word_type)
        for i in query_indices:
            query_word = broadcast_query(loop.index, i, word_type)
            for j in vector_indices:
                previous = builder.load(sums[i][j])
                updated = _emit_accumulate(builder, arch, filter_type, previous, row_words[j], query_word, p)
                builder.store(updated, sums[i][j])

    for i in query_indices:
        step, bias, error = (load_rows(get_term_line(term), F32) for term in (STEP, BIAS, ERROR))
        bias_gain, error_gain, threshold = (
            broadcast_query(get_term_line(term), i, F32) for term in (BIAS_GAIN, ERROR_GAIN, THRESHOLD)
        )
        masks = []
        for j, pointer in enumerate(
            get_line_pointers(log_sums, log_length, arch.panel_rows, F32, arch.lanes)
        ):
            float_sums = _emit_float_sums(builder, filter_type, builder.load(sums[i][j]))
            builder.store(float_sums, pointer, align=4)
            margin = emit.call_lanewise(
                builder, "fmuladd", error_gain, error[j], builder.fmul(bias_gain, bias[j])
            )
            upper_bound = emit.call_lanewise(builder, "fmuladd", float_sums, step[j], margin)
            masks.append(builder.fcmp_ordered(">=", upper_bound, threshold))
        while len(masks) > 1:
            pairs = zip(masks[::2], masks[1::2], strict=True)
            masks = [emit.shuffle(builder, low, range(2 * low.type.count), high) for low, high in pairs]
        bitmask = emit.to_bitmask(builder, masks[0])
        for field_index, field in enumerate([bitmask, builder.add(tag, I64(i))]):
            offset = builder.add(builder.shl(log_length, I64(1)), I64(field_index))
            builder.store(field, emit.offset_pointer(builder, log_headers, offset, I64, I64))
        log_length = builder.add(log_length, builder.zext(builder.icmp_unsigned("!=", bitmask, I64(0)), I64))
    return log_length


@define_intrinsic
def run_tile(
    typing_context: Any,
    filter_type: Type,
    panel: Type,
    tile: Type,
    word_count: Type,
    p: Type,
    log_sums: Type,
    log_headers: Type,
    log_length: Type,
    tag: Type,
) -> Any:
    """Run `emit_tile` for this processor. `filter_type` is a compile-time constant."""
    int64 = types.int64

    def codegen(context: Any, builder: Builder, signature: Any, args: Any) -> Value:
        return emit_tile(builder, get_host_arch(), FilterType(filter_type.literal_value), args[1:])

    return int64(filter_type, panel, tile, int64, types.float32, log_sums, log_headers, int64, int64), codegen

"""A second filter for a projection's candidates: every column scalar-quantized to int8, row by row.

A projection leaves hundreds of candidates per query, scattered in memory. Their SQ8 codes are a quarter of
the size of float32 rows, need no float64, and exclude nearly all of them. docs/exactness.md has the bound.
"""

import math
from typing import NamedTuple

import numpy as np

from ...runtime import threads
from ...runtime.batching import round_up
from .. import refine, workspace
from ..filters import FilterType
from ..jit import Pointer, compile_inline, compile_kernel
from ..simd import vectors as vec
from ..simd.memory import CACHE_LINE_BYTES, advance, cast_pointer, prefetch, to_pointers
from . import bounds, quantizer
from .bounds import LANES, MAX_COORDINATE, QuantizerParams

_TERM_BYTES = 16  # after a row's codes: its step and its error, as float64
_PREFETCH_DISTANCE = 3  # rows
_BYTES_PER_TASK = 1 << 21
_encode_point = bounds.compile_filter_functions(FilterType.INT8_DOT).encode_point


class SQ8Codes(NamedTuple):
    params: QuantizerParams
    records: np.ndarray
    """One per row."""
    record_bytes: int
    """0 in NO_CODES."""


NO_CODES = SQ8Codes(quantizer.make_identity(1), np.empty(0, np.int8), 0)


def encode_rows(rows: refine.RowSource, n_rows: int, params: QuantizerParams, n_threads: int) -> SQ8Codes:
    """`params` are those of a float32 filter."""
    record_bytes = round_up(rows.n_columns, LANES) + _TERM_BYTES
    codes = SQ8Codes(params, workspace.allocate_aligned(n_rows * record_bytes, np.int8), record_bytes)

    def encode_range(row_range: slice) -> None:
        workspace.run_kernel(_write_records, rows, codes, row_range.start, row_range.stop)

    threads.run_tasks(encode_range, threads.split_range(n_rows, _BYTES_PER_TASK // record_bytes), n_threads)
    return codes


@compile_kernel
def _write_records(arena: np.ndarray, rows: refine.RowSource, codes: SQ8Codes, start: int, stop: int) -> int:
    (params, records, record_bytes), width = to_pointers(codes), codes.record_bytes - _TERM_BYTES
    point, cursor = workspace.allocate_point(workspace.get_base_address(arena), rows.n_columns, np.float64)
    transformed, cursor = workspace.allocate_point(cursor, rows.n_columns, np.float32)
    if workspace.get_resize_request(arena, cursor):
        return workspace.get_resize_request(arena, cursor)
    workspace.clear_padding(point, rows.n_columns)
    for row in range(start, stop):
        refine.read_point(rows, row, point)
        max_abs, norm = bounds.transform_point(params, 0, point, MAX_COORDINATE, transformed)
        code, record = (
            _encode_point(params, transformed, max_abs, norm, False),
            advance(records, row * record_bytes),
        )
        for column in range(0, width, LANES):
            vec.store(record, column, vec.load(cast_pointer(transformed, np.int8), column, LANES))
        terms = cast_pointer(advance(record, width), np.float64)
        terms[0], terms[1] = code.step, code.error
    return 0


@compile_inline
def _compute_decoded_distance(record: Pointer, step: np.float32, point: Pointer, width: int) -> float:
    """Return the distance from a decoded row to `point`. Two accumulators alternate, to hide latency."""
    sums = other_sums = vec.splat(np.float32(0), LANES)
    for column in range(0, width, LANES):
        values = vec.convert(vec.load(record, column, LANES), np.float32)
        differences = vec.multiply_add(values, -step, vec.load(point, column, LANES))
        sums, other_sums = other_sums, vec.multiply_add(differences, differences, sums)
    return math.sqrt(np.float64(vec.reduce_add(sums + other_sums)))


@compile_inline
def prefilter_candidates(
    codes: SQ8Codes, point: Pointer, distance: float, candidates: Pointer, count: int, transformed: Pointer
) -> int:
    """Compact `candidates` to those that may be within `distance` of `point`, and return their count."""
    params, records, record_bytes = codes
    width, kept_count = record_bytes - _TERM_BYTES, 0
    norm = bounds.transform_point(params, 0, point, MAX_COORDINATE, transformed)[1]
    radius = bounds.get_scaled_radius(params, distance) + 2 * (
        bounds.CONVERSION_ERROR * norm + bounds.MIN_ERROR
    )
    for i in range(-_PREFETCH_DISTANCE, count):
        prefetch_bytes = record_bytes + CACHE_LINE_BYTES if i + _PREFETCH_DISTANCE < count else 0
        for offset in range(0, prefetch_bytes, CACHE_LINE_BYTES):
            prefetch(records, candidates[i + _PREFETCH_DISTANCE] * record_bytes + offset)
        if i >= 0:
            record = advance(records, candidates[i] * record_bytes)
            terms = cast_pointer(advance(record, width), np.float64)
            estimate = _compute_decoded_distance(record, np.float32(terms[0]), transformed, width)
            lower_bound = estimate * (1 - params.rounding_error) - terms[1]
            candidates[kept_count] = candidates[i]
            kept_count += lower_bound <= radius
    return kept_count

"""Reading rows and computing their exact distances in float64, with the bits of `metrics.compute_distances`.

These small callbacks are the only compiled code that knows a dtype or a metric's formula. Kernels call them
by address, so a new dtype or metric does not compile a kernel again.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from numba import types

from ..metrics import MAGNIFIER, TINY_SUM, Metric, MetricType
from ..metrics import PARTIAL_SUMS as LANES
from .jit import Compiled, Pointer, compile_callback, compile_inline, name_variant
from .simd import vectors as vec
from .simd.memory import CACHE_LINE_BYTES, advance, cast_pointer, define_indirect_call, prefetch
from .simd.vectors import Vector

UNDERFLOW_ERROR = 2.0**-1000
"""The absolute error that underflow can cause in a computed distance."""
RADIUS_MARGIN = 1 + 2.0**-28
"""Covers the relative error of a computed distance."""
GROUP_SIZE = 4
GROUP_LANES = GROUP_SIZE * LANES
RowGroup = tuple[Pointer, Pointer, Pointer, Pointer]
_DOUBLES, _INT = types.CPointer(types.float64), types.int64
_READ_ARGUMENTS = (_INT, _INT, _INT, _DOUBLES)
_DISTANCE_ARGUMENTS = (_INT, _INT, types.float64, _DOUBLES, types.CPointer(types.int32), _INT, _DOUBLES)
_call_reader, _call_distance = (
    define_indirect_call(_READ_ARGUMENTS),
    define_indirect_call(_DISTANCE_ARGUMENTS),
)
_PREFETCH_BYTES = 512  # per row: the hardware prefetcher follows a longer one
_HALF_SIGN_MASK, _HALF_MAGNITUDE_MASK = 0x8000, 0x7FFF
_HALF_BIAS_CORRECTION = 2.0 ** (127 - 15)


class RowSource(NamedTuple):
    """An array of rows as kernels see it."""

    address: int
    n_columns: int
    row_bytes: int
    read_callback: int
    distance_callback: int
    p: float


class _OwningRowSource(RowSource):
    """Keeps its array alive: after Ctrl-C, worker threads outlive the call that owns it."""

    values: np.ndarray


def make_row_source(values: np.ndarray, metric: Metric, with_distances: bool = False) -> RowSource:
    """Wrap `values`. `compute_distances` accepts the result only if `with_distances` is set."""
    n_columns = values.shape[1]
    reader = _compile_reader(values.dtype, metric.metric_type == MetricType.COSINE).address
    distance = _compile_distance_callback(values.dtype, metric.metric_type).address if with_distances else 0
    source = _OwningRowSource(
        values.ctypes.data, n_columns, n_columns * values.itemsize, reader, distance, metric.p
    )
    source.values = values
    return source


@compile_inline
def read_point(rows: RowSource, row: int, point: Pointer) -> None:
    """Write a row to `point`, normalized under cosine and zero-padded to a multiple of LANES."""
    _call_reader(rows.read_callback, (rows.address, rows.n_columns, row, point))


@compile_inline
def read_points(rows: RowSource, start: int, count: int, is_cosine: bool, points: Pointer) -> None:
    """Write consecutive rows contiguously. They are read as one long row, unless each is normalized."""
    n_columns = rows.n_columns
    if is_cosine:
        for i in range(count):
            read_point(rows, start + i, advance(points, i * n_columns))
    else:
        _call_reader(
            rows.read_callback, (rows.address + start * rows.row_bytes, count * n_columns, 0, points)
        )


@compile_inline
def prefetch_row(rows: RowSource, row: int) -> None:
    for offset in range(0, min(rows.row_bytes, _PREFETCH_BYTES), CACHE_LINE_BYTES):
        prefetch(cast_pointer(rows.address, np.uint8), row * rows.row_bytes + offset)


@compile_inline
def compute_distances(rows: RowSource, point: Pointer, candidates: Pointer, count: int, out: Pointer) -> None:
    """Write the exact distances from `point` to the first `count` rows in `candidates`."""
    _call_distance(
        rows.distance_callback, (rows.address, rows.n_columns, rows.p, point, candidates, count, out)
    )


@compile_inline
def get_pruning_radius(metric_type: int, distance: float) -> float:
    """Return the largest true norm (or negated product) of a pair whose computed distance is `distance`."""
    if metric_type == MetricType.INNER_PRODUCT:
        return distance + UNDERFLOW_ERROR
    if metric_type == MetricType.SQEUCLIDEAN:
        distance = math.sqrt(distance + UNDERFLOW_ERROR)
    elif metric_type == MetricType.COSINE:
        distance = math.sqrt(2 * distance + UNDERFLOW_ERROR)
    return distance * RADIUS_MARGIN + UNDERFLOW_ERROR


@cache
def _compile_loader(dtype: np.dtype) -> tuple[type, Compiled]:
    """Return the element type to address `dtype` by, and a function that loads LANES columns as float64."""
    is_half = dtype == np.float16

    @compile_inline
    @name_variant(dtype)
    def load_columns(row: Pointer, column: int, n_columns: int) -> Vector:
        remaining = n_columns - column
        raw = (
            vec.load(row, column, LANES)
            if remaining >= LANES
            else vec.load_prefix(row, column, remaining, LANES)
        )
        if is_half:  # move the fields into a float32, then correct the exponent's bias
            bits = vec.convert(raw, np.int32)
            float_bits = ((bits & _HALF_SIGN_MASK) << 16) | ((bits & _HALF_MAGNITUDE_MASK) << 13)
            return vec.convert(vec.reinterpret(float_bits, np.float32), np.float64) * _HALF_BIAS_CORRECTION
        return vec.convert(raw, np.float64)

    return np.uint16 if is_half else dtype.type, load_columns


@cache
def _compile_reader(dtype: np.dtype, normalize: bool) -> Compiled:
    element_type, load_columns = _compile_loader(dtype)

    @name_variant(dtype, normalize)
    def read_row(address: int, n_columns: int, row_index: int, point: Pointer) -> None:
        row, sums = advance(cast_pointer(address, element_type), row_index * n_columns), vec.splat(0.0, LANES)
        for column in range(0, n_columns, LANES):
            values = load_columns(row, column, n_columns)
            vec.store(point, column, values)
            if normalize:
                sums += values * values
        if normalize:
            norm = math.sqrt(vec.reduce_add(sums))
            if vec.reduce_add(sums) < TINY_SUM:
                sums = vec.splat(0.0, LANES)
                for column in range(0, n_columns, LANES):
                    values = vec.load(point, column, LANES) * MAGNIFIER
                    sums += values * values
                norm = math.sqrt(vec.reduce_add(sums)) / MAGNIFIER
            for column in range(0, n_columns, LANES):
                vec.store(point, column, vec.load(point, column, LANES) / norm)

    return compile_callback(read_row, _READ_ARGUMENTS, types.void)


def _compile_group_distances(dtype: np.dtype, metric_type: MetricType) -> Compiled:
    """Compile the distances of GROUP_SIZE rows, computed side by side to hide the latency of their sums."""
    load_columns, name_function = _compile_loader(dtype)[1], name_variant(dtype, metric_type.name)
    is_cosine, is_inner_product = metric_type == MetricType.COSINE, metric_type == MetricType.INNER_PRODUCT
    is_manhattan, is_chebyshev = metric_type == MetricType.MANHATTAN, metric_type == MetricType.CHEBYSHEV

    @compile_inline
    @name_function
    def load_operands(rows: RowGroup, point: Pointer, column: int, n_columns: int) -> tuple[Vector, Vector]:
        low = vec.concatenate(
            load_columns(rows[0], column, n_columns), load_columns(rows[1], column, n_columns)
        )
        high = vec.concatenate(
            load_columns(rows[2], column, n_columns), load_columns(rows[3], column, n_columns)
        )
        point_twice = vec.concatenate(vec.load(point, column, LANES), vec.load(point, column, LANES))
        return vec.concatenate(low, high), vec.concatenate(point_twice, point_twice)

    @compile_inline
    @name_function
    def compute_l2_norms(rows: RowGroup, point: Pointer, n_columns: int, p: float) -> Vector:
        """Measure from `point`; under cosine, from the origin."""
        sums = vec.splat(0.0, GROUP_LANES)
        for column in range(0, n_columns, LANES):
            x, q = load_operands(rows, point, column, n_columns)
            differences = x if is_cosine else x - q
            sums += differences * differences
        squares = vec.reduce_add_groups(sums, LANES)
        if not vec.to_bitmask(squares < TINY_SUM):
            return vec.sqrt(squares)
        sums = vec.splat(0.0, GROUP_LANES)
        for column in range(0, n_columns, LANES):
            x, q = load_operands(rows, point, column, n_columns)
            differences = (x if is_cosine else x - q) * MAGNIFIER
            sums += differences * differences
        return vec.where(
            squares < TINY_SUM, vec.sqrt(vec.reduce_add_groups(sums, LANES)) / MAGNIFIER, vec.sqrt(squares)
        )

    @compile_inline
    @name_function
    def compute_sums(rows: RowGroup, point: Pointer, n_columns: int, p: float) -> Vector:
        if is_cosine:
            norms = vec.repeat(compute_l2_norms(rows, point, n_columns, p), LANES)
        sums = vec.splat(0.0, GROUP_LANES)
        for column in range(0, n_columns, LANES):
            x, q = load_operands(rows, point, column, n_columns)
            differences = (x / norms if is_cosine else x) - q
            if is_inner_product:
                sums += x * q
            else:
                sums += vec.absolute(differences) if is_manhattan else differences * differences
        totals = vec.reduce_add_groups(sums, LANES)
        return 0.0 - totals if is_inner_product else totals * 0.5 if is_cosine else totals

    @compile_inline
    @name_function
    def compute_lp_norms(rows: RowGroup, point: Pointer, n_columns: int, p: float) -> Vector:
        """Divide by the largest difference first, so that no power overflows."""
        differences = vec.splat(0.0, GROUP_LANES)
        for column in range(0, n_columns, LANES):
            x, q = load_operands(rows, point, column, n_columns)
            differences = vec.maximum(differences, vec.absolute(x - q))
        largest = vec.reduce_max_groups(differences, LANES)
        if is_chebyshev:
            return largest
        sums, divisors = vec.splat(0.0, GROUP_LANES), vec.repeat(vec.where(largest > 0, largest, 1.0), LANES)
        for column in range(0, n_columns, LANES):
            x, q = load_operands(rows, point, column, n_columns)
            sums += vec.power(vec.absolute(x - q) / divisors, p)
        return largest * vec.power(vec.reduce_add_groups(sums, LANES), 1.0 / p)

    return {
        MetricType.EUCLIDEAN: compute_l2_norms,
        MetricType.SQEUCLIDEAN: compute_sums,
        MetricType.COSINE: compute_sums,
        MetricType.INNER_PRODUCT: compute_sums,
        MetricType.MANHATTAN: compute_sums,
        MetricType.CHEBYSHEV: compute_lp_norms,
        MetricType.MINKOWSKI: compute_lp_norms,
    }[metric_type]


@cache
def _compile_distance_callback(dtype: np.dtype, metric_type: MetricType) -> Compiled:
    element_type, compute_group = _compile_loader(dtype)[0], _compile_group_distances(dtype, metric_type)
    columns_per_line, prefetched_columns = (
        CACHE_LINE_BYTES // dtype.itemsize,
        _PREFETCH_BYTES // dtype.itemsize,
    )

    @name_variant(dtype, metric_type.name)
    def refine_candidates(
        address: int, n_columns: int, p: float, point: Pointer, candidates: Pointer, count: int, out: Pointer
    ) -> None:
        rows, last = cast_pointer(address, element_type), count - 1
        should_prefetch = (
            n_columns > columns_per_line // 2
            and count > GROUP_SIZE
            and candidates[last] - candidates[0] != last
        )
        for i in range(0, count, GROUP_SIZE):
            for ahead in range(i + GROUP_SIZE, min(i + 2 * GROUP_SIZE, count) if should_prefetch else 0):
                for column in range(0, min(n_columns, prefetched_columns), columns_per_line):
                    prefetch(rows, candidates[ahead] * n_columns + column)
            group = (
                advance(rows, candidates[i] * n_columns),
                advance(rows, candidates[min(i + 1, last)] * n_columns),
                advance(rows, candidates[min(i + 2, last)] * n_columns),
                advance(rows, candidates[min(i + 3, last)] * n_columns),
            )
            distances = compute_group(group, point, n_columns, p)
            if i + GROUP_SIZE <= count:
                vec.store(out, i, distances)
            else:
                vec.store_prefix(out, i, count - i, distances)

    return compile_callback(refine_candidates, _DISTANCE_ARGUMENTS, types.void)

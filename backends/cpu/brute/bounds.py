"""Each filter's encoding and error bound. docs/exactness.md proves what this module computes.

Filters work on points that are centered, scaled and clamped. Clamping never increases a distance, so a lower
bound between clamped points holds for the original ones.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from ...metrics import MetricType
from .. import arch, refine, workspace
from ..filters import BIAS, BIAS_GAIN, ERROR, ERROR_GAIN, INITIAL_SUM, STEP, THRESHOLD, FilterType
from ..jit import Compiled, Pointer, compile_inline, name_variant
from ..simd import vectors as vec
from ..simd.memory import cast_pointer

LANES = workspace.POINT_PADDING
MAX_COORDINATE = 2.0**20
MIN_ERROR = 2.0**-40  # added to every error, and the smallest step: it exceeds any float32 underflow
CONVERSION_ERROR = 2.0**-22
SUM_ERROR = 1 + 2.0**-9  # of a float32 sum of up to MAX_COLUMNS errors
POWER_ERROR = 1.064
MAX_COLUMNS = 1 << 16
MAX_POWER = 32
_BASE_ROUNDING_ERROR = 2.0**-19
_ROUNDING_ERROR_PER_COLUMN = 2.0**-22
_GRID_ERROR_PER_WORD = 2.0**-10
_SUM_UNDERFLOW_ERROR = 2.0**-100
_MAX_INT8_CODE, _MAX_INT16_CODE = 127, 32767
_MAX_INT16_NORM = 46000.0  # two code vectors this long, rounding included, have a product below 2^31
_GRID_OFFSET = 128


class QuantizerParams(NamedTuple):
    """The space that a filter works in."""

    metric_type: int
    p: float
    n_columns: int
    word_count: int
    scale: float
    """Multiplies the points that the filter reads."""
    distance_scale: float
    """Multiplies exact distances. It differs from `scale` if the points are a projection."""
    rounding_error: float
    """The relative error of the filter's own float32 arithmetic."""
    error_weight: float
    """Multiplies the quantization error. It is 1, except in tests that show the term is needed."""
    centers: np.ndarray
    """One per cluster, zero-padded as points are."""


class CodeTerms(NamedTuple):
    """The terms that an encoded point contributes to a bound."""

    step: float
    norm_term: float
    """The squared norm of the decoded point; on the byte grid, the sum of its codes."""
    error: float
    initial_sum: int | np.int64


class FilterFunctions(NamedTuple):
    encode_point: Compiled
    """(params, point, max_abs, norm, is_row): overwrite `point` with its codes; return `CodeTerms`."""
    write_row_terms: Compiled
    """(params, code, terms, stride)"""
    write_query_terms: Compiled
    """(params, code, radius, terms, stride): write terms with which every row within `radius` passes."""
    estimate_distance: Compiled
    """(params, code, tile_sum, terms, stride): return an estimated distance and its error bound."""


def get_rounding_error(filter_type: FilterType, n_columns: int) -> float:
    has_float_sum = filter_type.columns_per_word == 1
    return _BASE_ROUNDING_ERROR + (n_columns * _ROUNDING_ERROR_PER_COLUMN if has_float_sum else 0.0)


def get_max_coordinate(filter_type: FilterType) -> float:
    return float(_MAX_INT8_CODE) if filter_type.is_byte_grid else MAX_COORDINATE


@compile_inline
def transform_point(
    params: QuantizerParams, cluster: int, point: Pointer, max_coordinate: float, out: Pointer
) -> tuple[float, float]:
    """Write `point` centered, scaled and clamped, as float32. Return its largest magnitude and its norm."""
    width = workspace.round_up(params.n_columns, LANES)
    maxima = squares = vec.splat(np.float32(0), LANES)
    for column in range(0, width, LANES):
        centered = vec.load(point, column, LANES) - vec.load(params.centers, cluster * width + column, LANES)
        values = vec.convert(centered * params.scale, np.float32)
        values = vec.minimum(vec.maximum(values, -max_coordinate), max_coordinate)
        vec.store(out, column, values)
        maxima, squares = vec.maximum(maxima, vec.absolute(values)), vec.multiply_add(values, values, squares)
    return np.float64(vec.reduce_max(maxima)), math.sqrt(np.float64(vec.reduce_add(squares)))


@compile_inline
def get_scaled_radius(params: QuantizerParams, distance: float) -> float:
    """Return the pruning radius of an exact distance, in the filter's units."""
    radius = refine.get_pruning_radius(params.metric_type, distance) * params.distance_scale
    if params.p < 1:  # the sum of powers then obeys the triangle inequality, and its root does not
        return radius**params.p
    return radius * params.distance_scale if params.metric_type == MetricType.INNER_PRODUCT else radius


@cache
def compile_filter_functions(filter_type: FilterType) -> FilterFunctions:
    if filter_type.is_dot_product:
        functions = _define_dot_product_filter(filter_type)
    elif filter_type.is_byte_grid:
        functions = _define_byte_grid_filter(filter_type)
    else:
        functions = _define_difference_filter(filter_type)
    return FilterFunctions(
        *(compile_inline(name_variant(filter_type.name)(function)) for function in functions)
    )


def _define_dot_product_filter(filter_type: FilterType) -> FilterFunctions:
    is_float, is_int8 = filter_type == FilterType.FLOAT_DOT, filter_type == FilterType.INT8_DOT
    max_row_code = arch.get_host_arch().max_row_code
    row_code_offset = arch.get_host_arch().row_code_offset if is_int8 else 0
    code_type = np.int8 if is_int8 else np.int16

    def encode_point(
        params: QuantizerParams, point: Pointer, max_abs: float, norm: float, is_row: bool
    ) -> CodeTerms:
        error = CONVERSION_ERROR * norm + MIN_ERROR
        if is_float:
            return CodeTerms(1.0, norm * norm, error, np.int64(0))
        if is_int8:
            step = np.float32(max(max_abs / (max_row_code if is_row else _MAX_INT8_CODE), MIN_ERROR))
        else:
            step = np.float32(max(max_abs / _MAX_INT16_CODE, norm / _MAX_INT16_NORM, MIN_ERROR))
        inverse_step, offset = np.float32(1) / step, row_code_offset if is_row else 0
        squared_errors = vec.splat(np.float32(0), LANES)
        sums = squares = vec.splat(np.int32(0), LANES)
        for column in range(0, params.n_columns, LANES):
            values = vec.load(point, column, LANES)
            rounded = vec.rint(values * inverse_step)
            residuals = vec.multiply_add(rounded, -step, values)
            codes = vec.convert(rounded, np.int32)
            squared_errors = vec.multiply_add(residuals, residuals, squared_errors)
            sums, squares = sums + codes, squares + codes * codes
            vec.store(cast_pointer(point, code_type), column, vec.convert(codes + offset, code_type))
        error += params.error_weight * SUM_ERROR * math.sqrt(np.float64(vec.reduce_add(squared_errors)))
        squared_norm = np.float64(step) * step * vec.reduce_add(squares)
        initial_sum = 0 if is_row else -row_code_offset * np.int64(vec.reduce_add(sums))
        return CodeTerms(np.float64(step), squared_norm, error, initial_sum)

    def write_row_terms(params: QuantizerParams, code: CodeTerms, terms: Pointer, stride: int) -> None:
        bias = 0.5 * (
            code.error**2 * (1 + params.rounding_error) - code.norm_term * (1 - params.rounding_error)
        )
        terms[BIAS * stride] = (
            math.sqrt(code.norm_term) if params.metric_type == MetricType.INNER_PRODUCT else bias
        )
        terms[STEP * stride], terms[ERROR * stride] = code.step, code.error

    @compile_inline
    @name_variant(filter_type.name)
    def get_inner_product_gains(params: QuantizerParams, code: CodeTerms) -> tuple[float, float]:
        norm, margin = math.sqrt(code.norm_term), 1 + params.rounding_error
        return (code.error + params.rounding_error * norm) * margin, (norm + code.error) * margin

    def write_query_terms(
        params: QuantizerParams, code: CodeTerms, radius: float, terms: Pointer, stride: int
    ) -> None:
        if params.metric_type == MetricType.INNER_PRODUCT:
            (bias_gain, error_gain), threshold = get_inner_product_gains(params, code), -radius
        else:
            bias_gain, error_gain = 1.0, min(radius + code.error, MAX_COORDINATE * MAX_COORDINATE)
            threshold = 0.5 * (
                code.norm_term * (1 - params.rounding_error) - error_gain**2 * (1 + params.rounding_error)
            )
        inverse_step = 1 / code.step
        cast_pointer(terms, np.int32)[INITIAL_SUM * stride] = code.initial_sum
        terms[BIAS_GAIN * stride], terms[ERROR_GAIN * stride] = (
            bias_gain * inverse_step,
            error_gain * inverse_step,
        )
        terms[THRESHOLD * stride] = threshold * inverse_step

    def estimate_distance(
        params: QuantizerParams, code: CodeTerms, tile_sum: float, terms: Pointer, stride: int
    ) -> tuple[float, float]:
        product = code.step * terms[STEP * stride] * tile_sum
        bias, row_error = terms[BIAS * stride], terms[ERROR * stride]
        if params.metric_type == MetricType.INNER_PRODUCT:
            bias_gain, error_gain = get_inner_product_gains(params, code)
            return -product, bias_gain * bias + error_gain * row_error
        squared_distance = code.norm_term * (1 - params.rounding_error) - 2 * (product + bias)
        return math.sqrt(max(squared_distance, 0.0)), code.error + row_error

    return FilterFunctions(encode_point, write_row_terms, write_query_terms, estimate_distance)


def _define_byte_grid_filter(filter_type: FilterType) -> FilterFunctions:
    is_l1, grid_offset_per_word = filter_type == FilterType.BYTE_L1, 4.0 * _GRID_OFFSET

    def encode_point(
        params: QuantizerParams, point: Pointer, max_abs: float, norm: float, is_row: bool
    ) -> CodeTerms:
        errors, sums = vec.splat(np.float32(0), LANES), vec.splat(np.int32(0), LANES)
        for column in range(0, params.n_columns, LANES):
            values = vec.load(point, column, LANES)
            rounded = vec.rint(values)
            residuals, codes = vec.absolute(values - rounded), vec.convert(rounded, np.int32)
            errors, sums = errors + residuals if is_l1 else vec.maximum(errors, residuals), sums + codes
            vec.store(cast_pointer(point, np.uint8), column, vec.convert(codes + _GRID_OFFSET, np.uint8))
        error = (
            params.error_weight * SUM_ERROR * (vec.reduce_add(errors) if is_l1 else vec.reduce_max(errors))
        )
        code_sum = vec.reduce_add(sums) + grid_offset_per_word * params.word_count if is_l1 else 0.0
        return CodeTerms(
            1.0, code_sum, error + _GRID_ERROR_PER_WORD * (params.word_count if is_l1 else 1), np.int64(0)
        )

    def write_row_terms(params: QuantizerParams, code: CodeTerms, terms: Pointer, stride: int) -> None:
        terms[STEP * stride] = 2 if is_l1 else -1
        terms[BIAS * stride], terms[ERROR * stride] = -code.norm_term, code.error

    def write_query_terms(
        params: QuantizerParams, code: CodeTerms, radius: float, terms: Pointer, stride: int
    ) -> None:
        terms[INITIAL_SUM * stride], terms[BIAS_GAIN * stride], terms[ERROR_GAIN * stride] = 0, 1, 1
        terms[THRESHOLD * stride] = code.norm_term - code.error - radius

    def estimate_distance(
        params: QuantizerParams, code: CodeTerms, tile_sum: float, terms: Pointer, stride: int
    ) -> tuple[float, float]:
        estimate = code.norm_term - terms[BIAS * stride] - tile_sum * terms[STEP * stride]
        return estimate, code.error + terms[ERROR * stride]

    return FilterFunctions(encode_point, write_row_terms, write_query_terms, estimate_distance)


def _define_difference_filter(filter_type: FilterType) -> FilterFunctions:
    is_lp, is_l2 = filter_type == FilterType.FLOAT_LP, filter_type == FilterType.FLOAT_L2
    is_linf = filter_type == FilterType.FLOAT_LINF
    term_error = POWER_ERROR if is_lp else 1.0

    def encode_point(
        params: QuantizerParams, point: Pointer, max_abs: float, norm: float, is_row: bool
    ) -> CodeTerms:
        error = params.error_weight * CONVERSION_ERROR * max_abs + MIN_ERROR  # in one coordinate
        if is_lp and not is_row:
            error = params.n_columns ** (1 / max(params.p, 1)) * error ** min(params.p, 1)
        elif not is_linf:
            error *= math.sqrt(params.n_columns) if is_l2 else params.n_columns
        return CodeTerms(1.0, 0.0, error, np.int64(0))

    def write_row_terms(params: QuantizerParams, code: CodeTerms, terms: Pointer, stride: int) -> None:
        terms[STEP * stride], terms[BIAS * stride], terms[ERROR * stride] = -1, 0, 0

    def write_query_terms(
        params: QuantizerParams, code: CodeTerms, radius: float, terms: Pointer, stride: int
    ) -> None:
        max_norm = (radius + code.error) * (1 + params.rounding_error)
        max_sum = max_norm ** max(params.p, 1) if is_lp else max_norm * max_norm if is_l2 else max_norm
        terms[INITIAL_SUM * stride], terms[BIAS_GAIN * stride], terms[ERROR_GAIN * stride] = 0, 1, 0
        terms[THRESHOLD * stride] = -(max_sum * term_error + _SUM_UNDERFLOW_ERROR)

    def estimate_distance(
        params: QuantizerParams, code: CodeTerms, tile_sum: float, terms: Pointer, stride: int
    ) -> tuple[float, float]:
        min_sum = max(tile_sum - _SUM_UNDERFLOW_ERROR, 0.0) / term_error
        min_norm = min_sum ** (1 / max(params.p, 1)) if is_lp else math.sqrt(min_sum) if is_l2 else min_sum
        return min_norm / (1 + params.rounding_error), code.error

    return FilterFunctions(encode_point, write_row_terms, write_query_terms, estimate_distance)

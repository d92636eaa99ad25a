"""The run time of the compiled code, in nanoseconds on one AVX-512 core, fitted to timings of Gaussian data.

The planner compares backends by these estimates, and the filter cascade its stages. Only the ratios matter.
In the formulas, n is the row count, d the column count and m the query count.
"""

import math

from ..base import Problem
from ..metrics import MetricType

LEAF_SIZE = 32
"""Rows in a kd-tree leaf. It is defined here because planning must not import Numba."""
MAX_DEFERRED_K = 16
"""Up to this k, the kd-tree refines only its final candidates."""
MAX_PREFILTER_COLUMNS = 32
"""The most columns at which the direct scan prefilters rows."""
_MIN_PREFILTER_QUERIES = 4  # with fewer, transposing the rows pays only at a quarter of the columns
_CACHE_BYTES = 3e7
_REFINE_COSTS = {MetricType.MINKOWSKI: (35, 8.0), MetricType.COSINE: (3, 0.17)}  # fixed, and per column
_DEFAULT_REFINE_COST = (1.6, 0.052)
_SCAN_SLOWDOWNS = {MetricType.MINKOWSKI: 6, MetricType.CHEBYSHEV: 1.8, MetricType.MANHATTAN: 1.5}


def should_prefilter(metric_type: int, n_columns: int, n_queries: int) -> bool:
    max_columns = MAX_PREFILTER_COLUMNS if n_queries >= _MIN_PREFILTER_QUERIES else MAX_PREFILTER_COLUMNS // 4
    is_narrow = n_columns <= max_columns
    return is_narrow and metric_type != MetricType.INNER_PRODUCT and metric_type != MetricType.MINKOWSKI


def _estimate_refine(problem: Problem) -> float:
    """Estimate one exact distance."""
    fixed, per_column = _REFINE_COSTS.get(problem.metric.metric_type, _DEFAULT_REFINE_COST)
    return fixed + per_column * problem.n_columns


def _estimate_insertion_count(n_rows: float, k: int) -> float:
    """Estimate how many rows, scanned in random order, enter the running top k."""
    return k * (1 + math.log(max(1, n_rows / k)))


def estimate_int8_scan(n_rows: int, n_columns: int) -> float:
    """Estimate one query's pass through the int8 filter."""
    return n_rows * (n_columns + 16) * 0.0026


def estimate_direct_search(problem: Problem) -> float:
    n, d, m, k = problem[:4]
    refine, insertions = _estimate_refine(problem), _estimate_insertion_count(n, k)
    if not should_prefilter(problem.metric.metric_type, d, m):
        return 1e4 + m * (350 + n * refine + 7.5 * insertions)
    transpose = 0.15 + 0.14 * d + (2 if problem.metric.metric_type == MetricType.COSINE else 0)
    return 1e4 + n * transpose + m * (140 + n * (0.035 + 0.06 * d) + (9 + refine) * insertions)


def estimate_packing(problem: Problem) -> float:
    n, d = problem[:2]
    return 7e4 + 160 * d + n * (19 + d * (0.55 if problem.metric.metric_type == MetricType.COSINE else 0.34))


def estimate_filtered_search(problem: Problem) -> float:
    n, d, m, k = problem[:4]
    metric_type, insertions = problem.metric.metric_type, _estimate_insertion_count(n, k)
    refined_count = 1.5 * insertions if metric_type == MetricType.MINKOWSKI else 2.4 * k
    selection = 350 + d + 3 * insertions + 4 * k + refined_count * _estimate_refine(problem)
    scan = estimate_int8_scan(n, d) * _SCAN_SLOWDOWNS.get(metric_type, 1) + 0.02 * n
    return 2e4 + max(m, 6) * scan + m * selection


def _estimate_tree_column_cost(problem: Problem) -> float:
    """Estimate the relative cost of one column: higher in float64, and once the tree exceeds the caches."""
    itemsize = 8 if problem.itemsize == 8 else 4
    cache_fraction = min(1.0, problem.n_rows * problem.n_columns * itemsize / _CACHE_BYTES)
    return (1.7 if itemsize == 8 else 1) * (1 + cache_fraction / 2)


def estimate_tree_build(problem: Problem) -> float:
    n, d = problem[:2]
    depth, column_cost = math.log2(max(2, n / LEAF_SIZE)), _estimate_tree_column_cost(problem)
    return 4e4 + 160 * d + n * (2.6 + 0.6 * depth + d * column_cost * (1.5 + 0.06 * depth))


def estimate_tree_search(problem: Problem, visited_node_count: float) -> float:
    """Estimate a search in which each query visits `visited_node_count` leaves and inner nodes."""
    d, m, k = problem[1:4]
    visited_row_count = visited_node_count * LEAF_SIZE
    refined_count = k if k <= MAX_DEFERRED_K else _estimate_insertion_count(visited_row_count, k)
    if problem.metric.metric_type == MetricType.MINKOWSKI:
        # It is filtered in another norm, whose bound loosens with each column.
        refined_count = min(visited_row_count, refined_count * 1.2 ** min(d, 128))
    traversal = visited_node_count * (7 + 1.15 * d * _estimate_tree_column_cost(problem))
    return 7e3 + m * (110 + traversal + refined_count * (8 + _estimate_refine(problem)))

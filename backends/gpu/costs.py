"""Estimated seconds of a build and a search on a mid-range GPU, from data sheets and operation counts."""

import math

from ..base import Problem
from ..metrics import MetricType

STARTUP_SECONDS = 2.0
CALL_SECONDS = 3e-4
SORT_SECONDS = 5e-4
TRANSFER_BYTES_PER_SECOND = 1.2e10
MEMORY_BYTES_PER_SECOND = 5e11
INT8_TERMS_PER_SECOND = 8e13
FLOAT32_TERMS_PER_SECOND = 4e12
EXACT_TERMS_PER_SECOND = 1e11
TREE_TERMS_PER_SECOND = 6e11
MIN_TENSOR_COLUMNS = 9
MIN_BUSY_QUERIES = 64
"""Brute force takes about as long for fewer queries."""
MIN_BUSY_TREE_QUERIES = 1024


def estimate_brute_force(problem: Problem, row_count: float) -> tuple[float, float]:
    """Return the seconds of the build and of the search, transfers aside."""
    _, column_count, query_count, k = problem[:4]
    pair_count = max(query_count, MIN_BUSY_QUERIES) * row_count
    if problem.metric.is_quadratic and column_count >= MIN_TENSOR_COLUMNS:
        filtering = pair_count * max(column_count, 64) / INT8_TERMS_PER_SECOND
    else:
        slowdown = 8 if problem.metric.metric_type == MetricType.MINKOWSKI else 1
        filtering = 3 * CALL_SECONDS + pair_count * (column_count + 2) * slowdown / FLOAT32_TERMS_PER_SECOND
    refining = query_count * min(row_count, 128 + 8 * k) * (column_count + 64) / EXACT_TERMS_PER_SECOND
    return _estimate_build(problem, row_count), CALL_SECONDS + filtering + refining


def estimate_tree(problem: Problem, row_count: float) -> tuple[float, float]:
    """As `estimate_brute_force`, for rows that fill all their dimensions."""
    _, column_count, query_count, k = problem[:4]
    growth = 2.3 if problem.metric.p < 4 / 3 or 2 < problem.metric.p < math.inf else 2.0
    visited_rows = min(row_count, 32 * (6 + k / 8 + 0.3 * growth ** min(column_count, 64) * math.sqrt(k)))
    terms = (visited_rows + 32 * k) * (column_count + 8)
    search = max(query_count, MIN_BUSY_TREE_QUERIES) * terms / TREE_TERMS_PER_SECOND
    return _estimate_build(problem, row_count), CALL_SECONDS + search


def _estimate_build(problem: Problem, row_count: float) -> float:
    return (
        SORT_SECONDS + row_count * (3 * problem.n_columns * problem.itemsize + 200) / MEMORY_BYTES_PER_SECOND
    )

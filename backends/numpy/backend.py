"""The NumPy backend as the planner sees it."""

import math

import numpy as np

from ..base import Backend, Cost, Dataset, Problem, Searcher
from ..metrics import BaseMetric, Metric, MetricType
from .gemm import NumpySearcher, is_filter_worthwhile
from .pairwise import PairwiseSearcher


class NumpyBackend(Backend):
    """Brute force on the CPU, under every metric.

    Parameters
    ----------
    memory_limit : int, optional
    """

    name = "numpy"

    def __init__(self, memory_limit: int | None = None) -> None:
        self._memory_limit = memory_limit

    def configure(self, device_indices: tuple[int, ...], memory_limit: int | None = None) -> Backend:
        return NumpyBackend(memory_limit)

    def check_support(self, metric: BaseMetric, is_sparse: bool, is_pairwise: bool) -> str | None:
        if is_sparse and not metric.allows_sparse:
            return f"it does not support sparse input with metric={metric.name!r}"
        return None

    def describe(self) -> str:
        return f"NumPy {np.__version__}"

    def estimate_cost(self, problem: Problem) -> Cost:
        n_rows, n_columns, n_queries, k, metric = problem[:5]
        pair_count = n_rows * n_queries
        if not metric.is_native:
            row_length = (
                n_columns if problem.stored_value_count is None else problem.stored_value_count / n_rows
            )
            nanoseconds = 1e5 + pair_count * (10 + (0 if metric.is_precomputed else 2 * row_length))
        elif is_filter_worthwhile(metric, n_rows, n_columns, n_queries, k):
            product = pair_count * (0.75 + 0.012 * n_columns / problem.threads)
            refinement = n_queries * k * (1 + n_rows / 8e4) * 2 * n_columns
            nanoseconds = 1.2e5 + n_rows * (9 + 1.4 * n_columns) + product + refinement
        else:
            term = 2.6 if metric.metric_type == MetricType.MINKOWSKI else 0.8
            nanoseconds = 2e4 + n_rows * n_columns * 0.5 + pair_count * (4 + n_columns * term)
        insertion_count = n_queries * k * (1 + math.log(max(1, n_rows / k)))
        return Cost(0.0, 0.0, 1e-9 * (nanoseconds + 27 * insertion_count))

    def build(self, rows: Dataset, metric: BaseMetric, threads: int) -> Searcher:
        if isinstance(metric, Metric):
            return NumpySearcher(rows, metric)
        return PairwiseSearcher(rows, metric, threads, self._memory_limit)

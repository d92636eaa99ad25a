"""The kd-tree as a searcher."""

import math

import numpy as np

from ...base import Dataset, KnnResult, PreparedQuery, RangeResult, Searcher
from ...metrics import Metric, MetricType
from ...quantization import fit_uncentered_scale
from ...runtime import threads
from ...runtime.batching import round_up
from ...runtime.float_environment import use_default_float_environment
from .. import refine, schedule, workspace
from ..prepared_query import record_search
from ..result_handler import KnnResultHandler, RangeResultHandler, ResultHandler
from . import start_leaves
from .build import build_tree
from .search import UNKNOWN_LEAF, ErrorBounds, FilterNorm, compile_search_kernel

_CALIBRATION_QUERY_COUNT = 16
_MAX_UNSORTED_QUERIES = 512
_UNSORTED_PAIRS = np.array([(query, UNKNOWN_LEAF) for query in range(_MAX_UNSORTED_QUERIES)], np.int32)
_DESCENTS_PER_TASK = 1 << 14
_MAX_FLOAT32_COLUMNS = 1 << 16
_L1_L2_MIDPOINT, _L2_LINF_MIDPOINT = 4 / 3, 4  # the orders p whose 1 / p lies midway between two norms
_SQUARED_UNDERFLOW_ERROR = 2.0**-499  # squared distances that underflow tie


def _select_norm(p: float) -> tuple[FilterNorm, float]:
    """Return the filter norm nearest to the order `p`, and its own order."""
    if p < _L1_L2_MIDPOINT:
        return FilterNorm.L1, 1.0
    return (FilterNorm.L2, 2.0) if p <= _L2_LINF_MIDPOINT else (FilterNorm.LINF, math.inf)


def _compute_error_bounds(
    metric: Metric, filter_p: float, n_columns: int, dtype: type, scale: float
) -> ErrorBounds:
    norm_ratio = n_columns ** (1 / filter_p - 1 / metric.p)
    stored, compared = np.finfo(dtype), np.finfo(np.float32)
    rounding_factor = 1 + 2 * (n_columns + 8) * float(stored.eps) + 2 * float(compared.eps)
    underflow_error = n_columns * 4 * float(compared.tiny)
    row_error = underflow_error + refine.UNDERFLOW_ERROR * scale
    if metric.metric_type == MetricType.COSINE:  # normalized rows are rounded when stored
        row_error += float(stored.eps) * scale
    if metric.metric_type in (MetricType.COSINE, MetricType.SQEUCLIDEAN):
        row_error += _SQUARED_UNDERFLOW_ERROR * scale
    radius_factor = max(norm_ratio, 1.0) * rounding_factor
    order_factor = max(norm_ratio, 1 / norm_ratio) * rounding_factor**2
    return ErrorBounds(int(metric.metric_type), radius_factor, order_factor, row_error, underflow_error)


class TreeSearcher(Searcher):
    @use_default_float_environment
    def __init__(self, rows: Dataset, metric: Metric, n_threads: int) -> None:
        self.rows, self.metric, self.n_threads = rows, metric, n_threads
        self._source = refine.make_row_source(rows.values, metric, with_distances=True)
        n_rows, n_columns = rows.values.shape
        needs_float64 = rows.values.dtype == np.float64 or n_columns > _MAX_FLOAT32_COLUMNS
        dtype = np.float64 if needs_float64 else np.float32
        scale, (norm, filter_p) = fit_uncentered_scale(rows, metric, dtype), _select_norm(metric.p)
        self.tree = build_tree(self._source, n_rows, scale, dtype, n_threads)
        self.error_bounds = _compute_error_bounds(metric, filter_p, n_columns, dtype, scale)
        self._kernel = compile_search_kernel(norm, dtype)

    @use_default_float_environment
    def search_knn(self, queries: Dataset, k: int) -> KnnResult:
        handler = KnnResultHandler(len(queries.values), k)
        self.search(queries, handler)
        return handler.get_result()

    @use_default_float_environment
    def search_range(self, queries: Dataset, radii: np.ndarray) -> RangeResult:
        handler = RangeResultHandler(radii, self.n_threads)
        self.search(queries, handler)
        return handler.get_result()

    @use_default_float_environment
    def prepare_query(self, query: Dataset, k: int) -> PreparedQuery | None:
        return record_search(self.search, query, k)

    def search(self, queries: Dataset, handler: ResultHandler) -> int:
        """Write the results to `handler`, and return the number of leaves and inner nodes visited."""
        source, (n_queries, n_columns) = (
            refine.make_row_source(queries.values, self.metric),
            queries.values.shape,
        )

        def search_batch(batch: np.ndarray) -> int:
            arguments = (self.tree, self._source, self.error_bounds, source, batch)
            return handler.run_kernel(self._kernel, arguments, len(batch))

        should_sort = n_queries > _MAX_UNSORTED_QUERIES
        pairs = self._sort_queries(source, n_queries) if should_sort else _UNSORTED_PAIRS[:n_queries]
        # The calibration queries measure the work per query, and so the size of a task.
        visited_count = search_batch(pairs[:_CALIBRATION_QUERY_COUNT])
        if n_queries <= _CALIBRATION_QUERY_COUNT:
            return visited_count
        nodes_per_query, remaining = (
            visited_count / _CALIBRATION_QUERY_COUNT,
            pairs[_CALIBRATION_QUERY_COUNT:],
        )
        batch_size = schedule.plan_tree_batch_size(n_queries, n_columns, nodes_per_query, self.n_threads)
        batches = [remaining[batch] for batch in threads.split_range(len(remaining), batch_size)]
        return visited_count + sum(threads.run_tasks(search_batch, batches, self.n_threads))

    def _sort_queries(self, queries: refine.RowSource, n_queries: int) -> np.ndarray:
        """Return (query, start leaf) pairs in leaf order, so that consecutive queries share cached nodes."""
        leaves, pairs = np.empty(n_queries, np.int32), np.empty((n_queries, 2), np.int32)
        buffer_size = start_leaves.BATCH_SIZE * round_up(queries.n_columns, refine.LANES)

        def find_batch_leaves(batch: slice) -> None:
            points = workspace.allocate_aligned(buffer_size, np.float64)
            start_leaves.find_leaves(queries, batch.start, batch.stop, (self.tree, points, leaves))

        threads.run_tasks(
            find_batch_leaves, threads.split_range(n_queries, _DESCENTS_PER_TASK), self.n_threads
        )
        start_leaves.sort_by_leaf(leaves, np.zeros(self.tree.n_leaves + 1, np.int32), pairs)
        return pairs

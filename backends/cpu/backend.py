"""The two compiled backends as the planner sees them. Importing this module does not import Numba."""

import math
import sys

from ..base import Backend, Cost, Dataset, Problem, Searcher, StartupFailure
from ..metrics import BaseMetric, Metric, MetricType, is_sparse
from . import costs
from .costs import LEAF_SIZE
from .loading import IMPORT_LOCK, start_numba

# Compiling takes seconds, but only once per installation, so it is charged as a load from the cache.
IMPORT_SECONDS = 0.3
LOAD_SECONDS = 0.1
PROBE_QUERY_COUNT = 24
_THREAD_WAKEUP_NANOSECONDS = 1e5
_MIN_TREE_QUERIES_PER_THREAD = 32
_BEST_CASE_DIMENSION = 2
_SPARSE_METRIC_NAMES = ("euclidean", "sqeuclidean", "manhattan", "cosine")


class CompiledBackend(Backend):
    """A backend whose kernels Numba compiles. They compile on first use, so any call can fail."""

    is_optional = True

    def __init__(self) -> None:
        self._loaded_kernels: set[tuple[MetricType, int]] = set()

    def start(self, metric: Metric) -> StartupFailure | None:
        return start_numba()

    def describe(self) -> str:
        if failure := start_numba():
            return failure.reason
        import numba

        from . import arch

        return f"Numba {numba.__version__}, {arch.get_host_arch().name}"

    def _mark_loaded(self, rows: Dataset, metric: Metric) -> None:
        self._loaded_kernels.add((metric.metric_type, rows.values.itemsize))

    def _estimate_startup_seconds(self, problem: Problem) -> float:
        if (problem.metric.metric_type, problem.itemsize) in self._loaded_kernels:
            return 0.0
        return LOAD_SECONDS if "numba" in sys.modules else LOAD_SECONDS + IMPORT_SECONDS


def _to_wall_seconds(nanoseconds: float, n_threads: int) -> float:
    """Convert single-core nanoseconds to elapsed seconds. Short work stays on one thread."""
    return 1e-9 * min(nanoseconds, _THREAD_WAKEUP_NANOSECONDS + nanoseconds / n_threads)


class BruteBackend(CompiledBackend):
    """SIMD brute force, or an inverted index for sparse rows."""

    name = "numba"
    is_default = True

    def check_support(self, metric: BaseMetric, is_sparse: bool, is_pairwise: bool) -> str | None:
        if is_sparse and not (metric.is_native and metric.name in _SPARSE_METRIC_NAMES):
            return f"on sparse input it supports only {', '.join(_SPARSE_METRIC_NAMES)}"
        return super().check_support(metric, False, is_pairwise)

    def estimate_cost(self, problem: Problem) -> Cost:
        startup, n_threads = self._estimate_startup_seconds(problem), problem.threads
        if (value_count := problem.stored_value_count) is not None:
            posting_count = value_count**2 / (
                problem.n_rows * problem.n_columns
            )  # per query, on uniform data
            query = 1e5 + problem.n_queries * 2 * (problem.n_rows + posting_count)
            return Cost(startup, 3e-8 * value_count, _to_wall_seconds(query, n_threads))
        direct = costs.estimate_direct_search(problem)
        packing, filtered = costs.estimate_packing(problem), costs.estimate_filtered_search(problem)
        if direct < packing + filtered:
            return Cost(startup, 1e-5, _to_wall_seconds(direct, n_threads))
        return Cost(startup, _to_wall_seconds(packing, n_threads), _to_wall_seconds(filtered, n_threads))

    def build(self, rows: Dataset, metric: Metric, threads: int) -> Searcher:
        if is_sparse(rows.values):
            with IMPORT_LOCK:
                from .sparse.searcher import InvertedIndexSearcher

            return InvertedIndexSearcher(rows, metric, threads)
        with IMPORT_LOCK:
            from .brute.cascade import BruteSearcher

        self._mark_loaded(rows, metric)
        return BruteSearcher(rows, metric, threads)


class TreeBackend(CompiledBackend):
    """A kd-tree."""

    name = "kdtree"
    supports_pairwise = False

    def get_unsupported_reason(self, metric: Metric) -> str | None:
        if metric.is_similarity:
            return "it does not support metric='inner_product', which is not a distance; use backend='numba'"
        return f"it needs p >= 1, got p={metric.p}; use backend='numba'" if metric.p < 1 else None

    def estimate_cost(self, problem: Problem) -> Cost:
        n_rows, n_columns, n_queries, k = problem[:4]
        startup = self._estimate_startup_seconds(problem)
        build = _to_wall_seconds(costs.estimate_tree_build(problem), problem.threads)
        n_threads = min(problem.threads, 1 + n_queries // _MIN_TREE_QUERIES_PER_THREAD)

        def estimate_query_seconds(visited_node_count: float) -> float:
            return _to_wall_seconds(costs.estimate_tree_search(problem, visited_node_count), n_threads)

        if problem.visited_row_count is not None:
            return Cost(startup, build, estimate_query_seconds(problem.visited_row_count / LEAF_SIZE))
        worst_case, best_case = (
            estimate_query_seconds(_estimate_visited_nodes(n_rows, k, problem.metric, dimension))
            for dimension in (n_columns, _BEST_CASE_DIMENSION)
        )
        return Cost(startup, build, worst_case, best_case if n_columns > _BEST_CASE_DIMENSION else None)

    def probe(self, rows: Dataset, queries: Dataset, problem: Problem) -> float:
        """Search a tree over a sample of the rows, and extrapolate the rows that a query visits."""
        n_rows, n_queries = problem.n_rows, len(queries.values)
        if start_numba():
            return n_rows
        with IMPORT_LOCK:
            from .kdtree.searcher import TreeSearcher
            from .result_handler import KnnResultHandler

        self._mark_loaded(rows, problem.metric)
        row_sample = rows.values[:: max(1, min(31, n_rows // 1024), n_rows >> 15)].copy()
        query_sample = queries.values[n_queries // 97 :: n_queries // PROBE_QUERY_COUNT + 1].copy()
        tree = TreeSearcher(Dataset(row_sample, rows.magnitude), problem.metric, problem.threads)
        handler = KnnResultHandler(len(query_sample), min(problem.k, len(row_sample) // 16 + 1))
        visited = tree.search(Dataset(query_sample, queries.magnitude), handler) / len(query_sample)
        # Undo the sample tree's saturation, grow as on Gaussian data, and apply the full tree's saturation.
        node_count = _count_nodes(len(row_sample))
        unsaturated = visited * node_count / max(node_count - visited, 1e-3)
        growth = (n_rows / len(row_sample)) ** 0.15 * (problem.k / handler.k) ** 0.5
        return LEAF_SIZE * _saturate_visited_nodes(unsaturated * growth, n_rows)

    def build(self, rows: Dataset, metric: Metric, threads: int) -> Searcher:
        with IMPORT_LOCK:
            from .kdtree.searcher import TreeSearcher

        self._mark_loaded(rows, metric)
        return TreeSearcher(rows, metric, threads)


def _count_nodes(n_rows: int) -> float:
    """Count leaves and inner nodes together: they cost about as much to visit."""
    return n_rows / LEAF_SIZE * 16 / 15 + 1


def _saturate_visited_nodes(visited_node_count: float, n_rows: int) -> float:
    """Limit the count smoothly to the size of the tree."""
    return 1 / (1 / visited_node_count + 1 / _count_nodes(n_rows))


def _estimate_visited_nodes(n_rows: int, k: int, metric: Metric, intrinsic_dimension: int) -> float:
    """Estimate from counts on Gaussian data, which is about the worst case for a tree."""
    growth = 2.05 if metric.p < 4 / 3 else 1.6 if metric.p == math.inf else 1.78
    unsaturated = 2 + k / 24 + 0.5 * growth ** min(intrinsic_dimension, 64) * (1 + k) ** 0.5
    return _saturate_visited_nodes(unsaturated, n_rows)

"""Metrics with no filter: every distance is computed, or looked up, a bounded block at a time."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from .. import merge
from ..base import Dataset, KnnResult, RangeResult, Searcher
from ..metrics import BaseMetric, is_sparse
from ..runtime.batching import get_batch_size
from ..runtime.threads import run_tasks, split_range

Result = TypeVar("Result")
_MIN_QUERIES_PER_TASK = 16


class PairwiseSearcher(Searcher):
    """Selects neighbours from the distance matrix.

    Parameters
    ----------
    rows : Dataset
    metric : BaseMetric
    thread_count : int
    memory_limit : int or None
    """

    def __init__(
        self, rows: Dataset, metric: BaseMetric, thread_count: int, memory_limit: int | None
    ) -> None:
        self._rows: Any = rows.values
        self._metric, self._memory_limit, self._row_count = metric, memory_limit, rows.values.shape[0]
        self._thread_count = thread_count if metric.is_thread_safe else 1

    def search_knn(self, queries: Dataset, k: int) -> KnnResult:
        if self._is_graph(queries):
            return _select_from_graph(queries.values, k)
        parts = self._map_matrices(lambda matrix, _: _select_smallest(matrix, k), queries)
        return KnnResult(*map(np.concatenate, zip(*parts, strict=True)))

    def search_range(self, queries: Dataset, radii: np.ndarray) -> RangeResult:
        def select_matches(matrix: np.ndarray, batch: slice) -> RangeResult:
            query_indices, indices = pairs = np.nonzero(matrix <= radii[batch, None])
            distances = matrix[pairs].astype(np.float64)
            return merge.group_range_results(query_indices, distances, indices, len(matrix))

        if self._is_graph(queries):
            return _filter_graph(queries.values, radii)
        return merge.concatenate_range_results(self._map_matrices(select_matches, queries))

    def compute_pairwise(self, queries: Dataset) -> np.ndarray:
        result = np.full((queries.values.shape[0], self._row_count), np.inf)
        if self._is_graph(queries):
            entries = _filter_graph(queries.values, np.full(len(result), np.inf))
            result[merge.get_query_indices(entries), entries.indices] = entries.distances
        else:
            self._map_matrices(lambda matrix, batch: np.copyto(result[batch], matrix), queries)
        return result

    def _is_graph(self, queries: Dataset) -> bool:
        return self._metric.is_precomputed and is_sparse(queries.values)

    def _map_matrices(self, work: Callable[[np.ndarray, slice], Result], queries: Dataset) -> list[Result]:
        """Return `work(distance matrix, batch)` for consecutive batches of queries."""
        query_count, thread_count = queries.values.shape[0], self._thread_count
        size = get_batch_size(16 * self._row_count * thread_count, self._memory_limit)
        batches = split_range(
            query_count, min(size, max(_MIN_QUERIES_PER_TASK, query_count // thread_count + 1))
        )
        return run_tasks(
            lambda batch: work(self._compute_matrix(queries.values[batch]), batch), batches, thread_count
        )

    def _compute_matrix(self, queries: np.ndarray) -> np.ndarray:
        if self._metric.is_precomputed:
            return queries
        row_length = 1 + self._rows.nnz // self._row_count if is_sparse(self._rows) else self._rows.shape[1]
        blocks = split_range(self._row_count, get_batch_size(64 * row_length, self._memory_limit))
        return np.hstack([self._metric.compute_pairwise(queries, self._rows[block]) for block in blocks])


def _select_smallest(matrix: np.ndarray, k: int) -> KnnResult:
    """Return each row's k least entries by (value, column). NaN comes last."""
    kth = np.partition(matrix, k - 1, axis=1)[:, k - 1 : k].copy()
    is_selected, is_tied = matrix < kth, matrix == kth
    undefined = np.flatnonzero(np.isnan(kth))
    is_tied[undefined] = np.isnan(matrix[undefined])
    is_selected[undefined] = ~is_tied[undefined]
    is_selected |= is_tied & (is_tied.cumsum(axis=1, dtype=np.int32) <= k - is_selected.sum(axis=1)[:, None])
    columns = is_selected.nonzero()[1].reshape(-1, k)
    distances = np.take_along_axis(matrix, columns, axis=1).astype(np.float64)
    order = distances.argsort(axis=1, kind="stable")
    return KnnResult(np.take_along_axis(distances, order, axis=1), np.take_along_axis(columns, order, axis=1))


def _filter_graph(graph: Any, radii: np.ndarray) -> RangeResult:
    entries = RangeResult(graph.data.astype(np.float64), graph.indices.astype(np.int64), graph.indptr)
    return merge.select_within_radii(merge.get_query_indices(entries), *entries[:2], radii)


def _select_from_graph(graph: Any, k: int) -> KnnResult:
    if (min_count := np.diff(graph.indptr).min()) < k:
        raise ValueError(
            f"{k} neighbors per samples are required, but some samples have only {min_count} neighbors in "
            "precomputed graph matrix. Ask for fewer, or compute the graph with more."
        )
    entries = _filter_graph(graph, np.full(graph.shape[0], np.inf))
    positions = entries.offsets[:-1, None] + np.arange(k)
    return KnnResult(entries.distances[positions], entries.indices[positions])

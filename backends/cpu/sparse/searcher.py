"""Building the inverted index, and distributing queries over threads. Numba loads on first use."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from ... import merge
from ...base import Dataset, KnnResult, RangeResult, Searcher
from ...metrics import PARTIAL_SUMS, Metric, MetricType
from ...runtime import threads
from ...runtime.float_environment import use_default_float_environment
from ..loading import IMPORT_LOCK
from .layout import CompressedMatrix, SparseVectors, Workspace

CsrArray = Any
"""A SciPy CSR array of float64 with sorted, distinct columns and no stored zeros."""
Result = TypeVar("Result")
_MAX_DIMENSION = 2**32 - 1
_MAX_TASK_STEPS = 1 << 26  # in the worst case; short enough for Ctrl-C
_MIN_TASK_STEPS = 1 << 18
_TASKS_PER_THREAD = 4
_MAX_COLUMNS_PER_VALUE = 4


def get_filter_margin(n_terms: int) -> float:
    """Return the error of an estimate, relative to the sum of the two rows' norms.

    Parameters
    ----------
    n_terms : int
        The number of values that the two rows store.

    Returns
    -------
    float
    """
    return 4 * (n_terms + 16) * 2.0**-52


def _import_kernels() -> ModuleType:
    with IMPORT_LOCK:
        from . import kernels
    return kernels


def _to_canonical(rows: Any) -> CsrArray:
    canonical = rows.astype(np.float64)
    canonical.sum_duplicates()
    canonical.eliminate_zeros()
    return canonical


def _make_matrix(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray) -> CompressedMatrix:
    indices = np.append(indices.astype(np.uint32), np.uint32(0))
    return CompressedMatrix(indptr.astype(np.uint64), indices, np.append(data, 0.0))


def _compute_norms(matrix: CompressedMatrix, metric_type: MetricType) -> np.ndarray:
    origin = _make_matrix(np.zeros(2), np.zeros(0), np.zeros(0))
    norms = np.empty(len(matrix.indptr) - 1)
    _import_kernels().compute_norms(matrix, origin, int(metric_type), np.empty(PARTIAL_SUMS), norms)
    return norms


def _prepare_vectors(array: CsrArray, metric_type: MetricType) -> SparseVectors:
    matrix = _make_matrix(array.indptr, array.indices, array.data)
    if metric_type == MetricType.COSINE:
        matrix.data[:-1] /= _compute_norms(matrix, MetricType.EUCLIDEAN).repeat(np.diff(array.indptr))
        return SparseVectors(matrix, np.ones(array.shape[0]))  # this also puts a zero vector at distance 1
    norm_type = metric_type if metric_type == MetricType.MANHATTAN else MetricType.SQEUCLIDEAN
    return SparseVectors(matrix, _compute_norms(matrix, norm_type))


class InvertedIndexSearcher(Searcher):
    """Searches CSR rows through the columns that they share with each query.

    Parameters
    ----------
    dataset : Dataset
    metric : Metric
    thread_count : int
    """

    @use_default_float_environment
    def __init__(self, dataset: Dataset, metric: Metric, thread_count: int) -> None:
        rows, self.thread_count = _to_canonical(dataset.values), thread_count
        if max(rows.shape) > _MAX_DIMENSION:
            raise ValueError(
                f"sparse input may have at most {_MAX_DIMENSION} rows or columns, got {rows.shape}"
            )
        self.metric_type, self.n_rows = metric.metric_type, rows.shape[0]
        self.rows = _prepare_vectors(rows, metric.metric_type)
        self.max_row_nnz = int(np.diff(rows.indptr).max())
        # Hashed features can have far more columns than values. Then only the used ones get posting lists.
        is_hypersparse = rows.shape[1] > _MAX_COLUMNS_PER_VALUE * rows.nnz
        self.used_columns = np.unique(rows.indices) if is_hypersparse else None
        list_count = rows.shape[1] if self.used_columns is None else len(self.used_columns) + 1
        csr_parts = (self.rows.matrix.data[:-1], self._get_posting_ids(rows.indices), rows.indptr)
        csc = type(rows)(csr_parts, shape=(self.n_rows, list_count)).tocsc()
        self.postings = _make_matrix(csc.indptr, csc.indices, csc.data)

    @use_default_float_environment
    def search_knn(self, queries: Dataset, k: int) -> KnnResult:
        n_queries, arguments = queries.values.shape[0], self._make_kernel_arguments(queries)
        distances, indices = np.empty((n_queries, k)), np.empty((n_queries, k), np.int64)
        kernel = _import_kernels().search_knn

        def search_batch(batch: slice) -> None:
            kernel(*arguments, batch.start, self._allocate_workspace(), distances[batch], indices[batch])

        threads.run_tasks(search_batch, self._split_queries(n_queries), self.thread_count)
        return KnnResult(distances, indices)

    def search_range(self, queries: Dataset, radii: np.ndarray) -> RangeResult:
        def sort_matches(
            batch: slice, query_indices: np.ndarray, distances: np.ndarray, indices: np.ndarray
        ) -> RangeResult:
            return merge.group_range_results(query_indices, distances, indices, batch.stop - batch.start)

        return merge.concatenate_range_results(self._map_matches(sort_matches, queries, radii))

    def compute_pairwise(self, queries: Dataset) -> np.ndarray:
        def scatter(
            batch: slice, query_indices: np.ndarray, distances: np.ndarray, indices: np.ndarray
        ) -> None:
            result[batch][query_indices, indices] = distances

        result = np.empty((queries.values.shape[0], self.n_rows))
        self._map_matches(scatter, queries, np.full(len(result), np.inf))
        return result

    @use_default_float_environment
    def _map_matches(self, work: Callable[..., Result], queries: Dataset, radii: np.ndarray) -> list[Result]:
        """Return `work(batch, query_indices, distances, indices)` for the unsorted matches of each batch."""
        arguments, kernel = self._make_kernel_arguments(queries), _import_kernels().search_range

        def search_batch(batch: slice) -> list[Result]:
            workspace, parts, start = self._allocate_workspace(), [], batch.start
            distances, indices = np.empty(2 * self.n_rows), np.empty(2 * self.n_rows, np.int64)
            counts = np.empty(batch.stop - start, np.int64)
            while start < batch.stop:
                completed_count = kernel(
                    *arguments, start, workspace, radii[start : batch.stop], counts, distances, indices
                )
                query_indices = np.arange(completed_count).repeat(counts[:completed_count])
                matches = distances[: len(query_indices)], indices[: len(query_indices)]
                parts.append(work(slice(start, start := start + completed_count), query_indices, *matches))
            return parts

        batch_results = threads.run_tasks(search_batch, self._split_queries(len(radii)), self.thread_count)
        return [part for parts in batch_results for part in parts]

    def _get_posting_ids(self, columns: np.ndarray) -> np.ndarray:
        """Return the index of each column's posting list. Unused columns share the last, which is empty."""
        if self.used_columns is None:
            return columns
        ids = np.searchsorted(self.used_columns, columns)
        return np.where(np.append(self.used_columns, -1)[ids] == columns, ids, len(self.used_columns))

    def _make_kernel_arguments(
        self, dataset: Dataset
    ) -> tuple[SparseVectors, CompressedMatrix, SparseVectors, np.ndarray, int, float]:
        queries = _to_canonical(dataset.values)
        margin = get_filter_margin(self.max_row_nnz + int(np.diff(queries.indptr).max()))
        posting_ids = self._get_posting_ids(queries.indices).astype(np.int64)
        vectors = _prepare_vectors(queries, self.metric_type)
        return self.rows, self.postings, vectors, posting_ids, int(self.metric_type), margin

    def _allocate_workspace(self) -> Workspace:
        n_rows = self.n_rows
        return Workspace(
            np.zeros(n_rows), np.empty(n_rows, np.int64), np.empty(n_rows), np.empty(PARTIAL_SUMS)
        )

    def _split_queries(self, n_queries: int) -> list[slice]:
        steps_per_query = self.n_rows + len(self.postings.data)
        batch_size = max(
            n_queries // (_TASKS_PER_THREAD * self.thread_count), _MIN_TASK_STEPS // steps_per_query
        )
        return threads.split_range(n_queries, min(_MAX_TASK_STEPS // steps_per_query, batch_size))

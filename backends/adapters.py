"""Searchers that wrap any other searcher: for transformed metrics, and for zero vectors under cosine."""

from abc import abstractmethod
from collections.abc import Callable

import numpy as np

from . import merge
from .base import NEIGHBOR_BYTES, Dataset, KnnResult, Plan, RangeResult, Searcher
from .metrics import MAX_MAGNITUDE, ZERO_VECTOR_DISTANCE, TransformedMetric
from .runtime.batching import get_batch_size
from .runtime.threads import split_range

_NO_INDICES = np.empty(0, np.int64)
_VALUES_PER_BLOCK = 1 << 20
_CANDIDATE_GROWTH = 4


class PlannedSearcher(Searcher):
    """A searcher that selects a backend for each call, or wraps one that does."""

    @abstractmethod
    def plan(self, n_queries: int, k: int) -> Plan:
        """Select the backend for a search without running it.

        Parameters
        ----------
        n_queries, k : int

        Returns
        -------
        Plan
        """

    @abstractmethod
    def search_range(self, queries: Dataset, radii: np.ndarray, expected_count: int = 1) -> RangeResult:
        """Find the rows at distance <= radii[i] from query i.

        Parameters
        ----------
        queries : Dataset
        radii : ndarray of float64, of shape (n_queries,)
        expected_count : int, default=1
            An estimate of the matches per query, for planning.

        Returns
        -------
        RangeResult
        """

    def count_candidates(self, queries: Dataset, radii: np.ndarray) -> np.ndarray:
        """Count the rows that `search_range` would hold in memory.

        Parameters
        ----------
        queries : Dataset
        radii : ndarray of float64, of shape (n_queries,)

        Returns
        -------
        ndarray of shape (n_queries,)
        """
        return np.diff(self.search_range(queries, radii).offsets)


SearcherFactory = Callable[[Dataset], PlannedSearcher]


class TransformingSearcher(PlannedSearcher):
    """Searches the transformed rows of a metric that needs no refinement.

    Parameters
    ----------
    rows : Dataset
    metric : TransformedMetric
    make_inner : callable
        Returns a searcher of its argument under `metric.native_metric`.
    """

    def __init__(self, rows: Dataset, metric: TransformedMetric, make_inner: SearcherFactory) -> None:
        self.metric, self._summary = metric, metric.summarize_rows(rows.values)
        self._inner = make_inner(self._transform(rows))

    def plan(self, n_queries: int, k: int) -> Plan:
        return self._inner.plan(n_queries, k)

    def search_knn(self, queries: Dataset, k: int) -> KnnResult:
        return self._inner.search_knn(self._transform(queries), k)

    def search_range(self, queries: Dataset, radii: np.ndarray, expected_count: int = 1) -> RangeResult:
        return self._inner.search_range(self._transform(queries), radii, expected_count)

    def compute_pairwise(self, queries: Dataset) -> np.ndarray:
        return self._inner.compute_pairwise(self._transform(queries))

    def _transform(self, rows: Dataset) -> Dataset:
        values = np.ascontiguousarray(self.metric.transform(rows.values, self._summary), np.float64)
        magnitude = float(np.maximum(values.max(), -values.min()))
        if np.isnan(magnitude):
            row = rows.values[np.isnan(values).any(axis=1).argmax()]
            raise ValueError(f"metric={self.metric.name!r} is not defined for the row {row}: it maps to NaN")
        if magnitude > MAX_MAGNITUDE:
            raise ValueError(
                f"metric={self.metric.name!r} maps a value to {magnitude:g}; beyond {MAX_MAGNITUDE:g} "
                "distances overflow, so rescale the data or metric_params"
            )
        return Dataset(values, magnitude)


class RefiningSearcher(TransformingSearcher):
    """Takes candidates from the transformed rows, and ranks them by the true metric.

    The metric's bound shows that no neighbour is missing from the candidates.

    Parameters
    ----------
    rows : Dataset
    metric : TransformedMetric
    make_inner : callable
        Returns a searcher of its argument under `metric.native_metric`.
    memory_limit : int or None
    """

    def __init__(
        self, rows: Dataset, metric: TransformedMetric, make_inner: SearcherFactory, memory_limit: int | None
    ) -> None:
        super().__init__(rows, metric, make_inner)
        self._rows, self._make_inner, self._memory_limit = rows, make_inner, memory_limit
        self._deduplicated: tuple[int, PlannedSearcher, np.ndarray] | None = None

    def search_knn(self, queries: Dataset, k: int) -> KnnResult:
        query_count, transformed = len(queries.values), self._transform(queries)
        result = KnnResult(np.empty((query_count, k)), np.empty((query_count, k), np.int64))
        searcher, row_indices, row_count = self._inner, None, len(self._rows.values)
        pending, width = np.arange(query_count), k + 1
        while len(pending):
            if width > 8 * k + 32:
                searcher, row_indices = self._drop_surplus_duplicates(k)
                row_count = len(row_indices)
            width, incomplete = min(width, row_count), []
            batch_size = get_batch_size(4 * width * NEIGHBOR_BYTES, self._memory_limit)
            for batch in (pending[span] for span in split_range(len(pending), batch_size)):
                batch_queries = transformed.take(batch)
                native_distances, candidates = searcher.search_knn(batch_queries, width)
                candidates = candidates if row_indices is None else row_indices[candidates]
                distances = self._compute_distances(queries, batch.repeat(width), candidates.ravel())
                nearest = merge.merge_knn_results([KnnResult(distances.reshape(-1, width), candidates)], k)
                result.distances[batch], result.indices[batch] = nearest
                bounds = self.metric.bound_radii(
                    queries.values[batch], batch_queries.values, nearest.distances[:, -1], self._summary
                )
                incomplete.append(batch[(native_distances[:, -1] <= bounds) & (width < row_count)])
            pending, width = np.concatenate(incomplete), _CANDIDATE_GROWTH * width
        return result

    def search_range(self, queries: Dataset, radii: np.ndarray, expected_count: int = 1) -> RangeResult:
        candidates = self._find_candidates(queries, radii, expected_count)
        query_indices = merge.get_query_indices(candidates)
        distances = self._compute_distances(queries, query_indices, candidates.indices)
        return merge.select_within_radii(query_indices, distances, candidates.indices, radii)

    def count_candidates(self, queries: Dataset, radii: np.ndarray) -> np.ndarray:
        return np.diff(self._find_candidates(queries, radii, 1).offsets)

    def _find_candidates(self, queries: Dataset, radii: np.ndarray, expected_count: int) -> RangeResult:
        transformed = self._transform(queries)
        bounds = self.metric.bound_radii(queries.values, transformed.values, radii, self._summary)
        return self._inner.search_range(transformed, bounds, expected_count)

    def _compute_distances(
        self, queries: Dataset, query_indices: np.ndarray, row_indices: np.ndarray
    ) -> np.ndarray:
        return self.metric.compute_paired(queries.values, self._rows.values, query_indices, row_indices)

    def _drop_surplus_duplicates(self, k: int) -> tuple[PlannedSearcher, np.ndarray]:
        """Return a searcher of only the first k duplicates of each row, and their row indices.

        Later duplicates are never among the k nearest, but would all be candidates of every nearby query.
        """
        cached = self._deduplicated
        if cached is None or cached[0] != k:
            order = np.lexsort(self._rows.values.T)
            ascending, is_surplus = self._rows.values[order], np.zeros(len(order), bool)
            is_surplus[order[k:]] = (ascending[k:] == ascending[:-k]).all(axis=1)
            kept, searcher = np.flatnonzero(~is_surplus), self._inner
            if is_surplus.any():
                searcher = self._make_inner(self._transform(self._rows.take(kept)))
            self._deduplicated = cached = (k, searcher, kept)
        return cached[1:]


class ZeroVectorSearcher(PlannedSearcher):
    """Keeps zero vectors from the backends under cosine. On a device, the kernels handle them.

    Parameters
    ----------
    rows : Dataset
    make_inner : callable
        Returns a searcher of its argument under cosine.
    """

    def __init__(self, rows: Dataset, make_inner: SearcherFactory) -> None:
        self._row_count = len(rows.values)
        self._zero_rows, self._nonzero_rows = _find_zero_vectors(rows), _NO_INDICES
        if len(self._zero_rows):
            rows, self._nonzero_rows = _exclude(rows, self._zero_rows)
        self._inner, self._inner_row_count = make_inner(rows), len(rows.values)
        if not len(self._zero_rows):
            for name in (
                "prepare_query",
                "search_knn_on_device",
                "search_range_on_device",
                "compute_pairwise_on_device",
            ):
                setattr(self, name, getattr(self._inner, name))

    def plan(self, n_queries: int, k: int) -> Plan:
        if not self._inner_row_count:
            return Plan("numpy", "every row is a zero vector, so there is nothing to search", {"numpy": 0.0})
        return self._inner.plan(n_queries, min(k, self._inner_row_count))

    def search_knn(self, queries: Dataset, k: int) -> KnnResult:
        query_count, zero_queries = len(queries.values), _find_zero_vectors(queries)
        if len(zero_queries):
            result = _make_constant_knn(query_count, np.arange(k))
            nonzero, kept = _exclude(queries, zero_queries)
            if len(kept):
                result.distances[kept], result.indices[kept] = self.search_knn(nonzero, k)
            return result
        if not len(self._zero_rows):
            return self._inner.search_knn(queries, k)
        parts = [_make_constant_knn(query_count, self._zero_rows[:k])]
        if self._inner_row_count:
            distances, indices = self._inner.search_knn(queries, min(k, self._inner_row_count))
            parts.append(KnnResult(distances, self._nonzero_rows[indices]))
        return merge.merge_knn_results(parts, k)

    def search_range(self, queries: Dataset, radii: np.ndarray, expected_count: int = 1) -> RangeResult:
        query_count, zero_queries = len(radii), _find_zero_vectors(queries)
        if not len(zero_queries) and not len(self._zero_rows):
            return self._inner.search_range(queries, radii, expected_count)
        nonzero, kept = _exclude(queries, zero_queries)
        is_wide = radii >= ZERO_VECTOR_DISTANCE
        parts = [
            _make_constant_range(
                zero_queries[is_wide[zero_queries]], np.arange(self._row_count), query_count
            ),
            _make_constant_range(kept[is_wide[kept]], self._zero_rows, query_count),
        ]
        if len(kept) and self._inner_row_count:
            distances, indices, offsets = self._inner.search_range(nonzero, radii[kept], expected_count)
            counts = np.zeros(query_count, np.int64)
            counts[kept] = np.diff(offsets)
            indices = self._nonzero_rows[indices] if len(self._zero_rows) else indices
            parts.append(RangeResult(distances, indices, merge.counts_to_offsets(counts)))
        return merge.merge_range_results(parts)

    def compute_pairwise(self, queries: Dataset) -> np.ndarray:
        zero_queries = _find_zero_vectors(queries)
        if not len(zero_queries) and not len(self._zero_rows):
            return self._inner.compute_pairwise(queries)
        matrix = np.full((len(queries.values), self._row_count), ZERO_VECTOR_DISTANCE)
        nonzero, kept = _exclude(queries, zero_queries)
        if len(kept) and self._inner_row_count:
            columns = self._nonzero_rows if len(self._zero_rows) else np.arange(self._row_count)
            matrix[np.ix_(kept, columns)] = self._inner.compute_pairwise(nonzero)
        return matrix


def _find_zero_vectors(rows: Dataset) -> np.ndarray:
    if rows.on_device:
        return _NO_INDICES
    values = rows.values
    candidates = np.flatnonzero(values[:, values.shape[1] // 2] == 0)
    blocks = (candidates[span] for span in split_range(len(candidates), _VALUES_PER_BLOCK // values.shape[1]))
    return np.concatenate([_NO_INDICES, *(block[~values[block].any(axis=1)] for block in blocks)])


def _exclude(rows: Dataset, excluded: np.ndarray) -> tuple[Dataset, np.ndarray]:
    kept = np.delete(np.arange(len(rows.values)), excluded)
    return rows.take(kept) if len(excluded) else rows, kept


def _make_constant_knn(query_count: int, row_indices: np.ndarray) -> KnnResult:
    distances = np.full((query_count, len(row_indices)), ZERO_VECTOR_DISTANCE)
    return KnnResult(distances, np.tile(row_indices, (query_count, 1)))


def _make_constant_range(query_indices: np.ndarray, row_indices: np.ndarray, query_count: int) -> RangeResult:
    distances = np.full(len(query_indices) * len(row_indices), ZERO_VECTOR_DISTANCE)
    return merge.group_range_results(
        query_indices.repeat(len(row_indices)),
        distances,
        np.tile(row_indices, len(query_indices)),
        query_count,
    )

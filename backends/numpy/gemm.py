"""The native metrics in plain NumPy: a matrix product as the filter, then exact refinement."""

import math
from collections.abc import Iterator

import numpy as np

from .. import merge
from ..base import Dataset, KnnResult, RangeResult, Searcher
from ..metrics import Metric, MetricType, to_column_major
from ..metrics.base import CACHED_VALUES
from ..runtime.threads import split_range

BLOCK_PAIRS = 1 << 21
BLOCK_VALUES = 1 << 22
NO_ROW = np.iinfo(np.int64).max
_MAX_SORTED_PAIRS = 2048
_MAX_FLOAT32_COLUMNS = 1 << 16
Pairs = tuple[np.ndarray, np.ndarray]
"""Query indices and row indices."""


def is_filter_worthwhile(metric: Metric, n_rows: int, n_columns: int, n_queries: int, k: int) -> bool:
    """Decide whether a matrix product is faster than computing every distance.

    Parameters
    ----------
    metric : Metric
    n_rows, n_columns, n_queries, k : int

    Returns
    -------
    bool
    """
    is_large = n_queries > 1 and n_rows * n_queries * n_columns > 2 * CACHED_VALUES
    return metric.is_quadratic and is_large and 4 * k < n_rows


def get_product_margin(n_columns: int, dtype: np.dtype) -> float:
    """Return the rounding error of a lower bound, relative to the sum of the two squared norms.

    Parameters
    ----------
    n_columns : int
    dtype : dtype
        Of the matrix product.

    Returns
    -------
    float
    """
    return 2 * (n_columns + 8) * float(np.finfo(dtype).eps)


class _ExactBlock:
    """Distances to a block of rows with no filter: each is its own lower bound."""

    def __init__(self, metric: Metric, rows: np.ndarray) -> None:
        self.metric, self.rows = metric, rows

    def compute_lower_bounds(self, queries: np.ndarray) -> np.ndarray:
        """Return a (queries, rows) matrix. The other methods refer to these queries."""
        self.matrix = self.metric.compute_pairwise(queries, self.rows)
        return self.matrix

    def compute_thresholds(self, radii: np.ndarray) -> np.ndarray:
        """Return, per query, a value that the lower bound of no row within the radius exceeds."""
        return radii

    def compute_distances(self, pairs: Pairs) -> np.ndarray:
        return self.matrix[pairs]


class _ProductBlock(_ExactBlock):
    """Lower bounds from one matrix product. The proof is in docs/exactness.md."""

    def __init__(self, metric: Metric, rows: np.ndarray, magnitude: float, dtype: type) -> None:
        super().__init__(metric, rows)
        self.dtype = np.dtype(dtype)
        self.margin = get_product_margin(rows.shape[1], self.dtype)
        self.floor = (rows.shape[1] + 8) * 2.0**30 * float(np.finfo(self.dtype).tiny)
        sample = to_column_major(metric, rows[:: len(rows) // 63 + 1])
        # Centering shrinks the norms, and the rounding error with them. It would change an inner product.
        self.center = 0.0 if metric.is_similarity else np.median(sample, axis=1)
        self.scale = math.ldexp(1.0, min(20 - math.frexp(1.0 if metric.is_angular else magnitude)[1], 500))
        self.operand, squares = self._make_operand(rows)
        if metric.is_similarity:
            self.operand[:, -1] = -self.margin * np.sqrt(squares + self.floor)
        else:
            self.operand[:, -1] = squares * (0.5 - self.margin)

    def _make_operand(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return centered, scaled values with an unset last column, and their squared norms."""
        operand = np.empty((len(values), values.shape[1] + 1), self.dtype)
        for block in split_range(len(values), CACHED_VALUES // values.shape[1]):
            if self.metric.is_angular:
                converted = to_column_major(self.metric, values[block]).T
            else:
                converted = values[block].astype(np.float64)
            converted -= self.center
            converted *= self.scale
            operand[block, :-1] = converted
        return operand, np.vecdot(operand[:, :-1], operand[:, :-1]).astype(np.float64)

    def compute_lower_bounds(self, queries: np.ndarray) -> np.ndarray:
        self.queries = queries
        operand, self.squares = self._make_operand(queries)
        np.negative(operand, out=operand)
        operand[:, -1] = np.sqrt(self.squares + self.floor) if self.metric.is_similarity else 1.0
        return operand @ self.operand.T

    def compute_thresholds(self, radii: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            if self.metric.metric_type == MetricType.EUCLIDEAN:
                # A subnormal literal would be folded to 0 if this file were compiled under flush-to-zero.
                thresholds = 0.5 * np.square((radii + math.ldexp(1.0, -1070)) * self.scale)
            else:  # these distances are themselves sums that may underflow
                thresholds = (radii + 2.0**-1000) * self.scale * self.scale
                thresholds *= 0.5 if self.metric.metric_type == MetricType.SQEUCLIDEAN else 1.0
            if not self.metric.is_similarity:
                thresholds = thresholds * (1 + self.margin) - self.squares * (0.5 - self.margin)
            return np.nextafter((thresholds + self.floor).astype(self.dtype), np.inf)

    def compute_distances(self, pairs: Pairs) -> np.ndarray:
        return self.metric.compute_paired(self.queries, self.rows, *pairs)


class NumpySearcher(Searcher):
    """Brute force over tiles of rows and queries.

    Parameters
    ----------
    rows : Dataset
    metric : Metric
    """

    def __init__(self, rows: Dataset, metric: Metric) -> None:
        self.rows, self.metric = rows, metric

    def compute_pairwise(self, queries: Dataset) -> np.ndarray:
        return self.metric.compute_pairwise(queries.values, self.rows.values)

    def search_knn(self, queries: Dataset, k: int) -> KnnResult:
        query_count = len(queries.values)
        if query_count * len(self.rows.values) <= _MAX_SORTED_PAIRS:
            matrix = self.metric.compute_pairwise(queries.values, self.rows.values)
            order = matrix.argsort(axis=1, kind="stable")[:, :k].astype(np.int64)
            return KnnResult(matrix[np.arange(query_count)[:, None], order], order)
        result = KnnResult(np.full((query_count, k), np.inf), np.full((query_count, k), NO_ROW))
        use_float64 = False
        for span, batches in self._split_tiles(query_count, k):
            block = self._make_block(span, queries, k, use_float64)
            for batch in batches:
                view = KnnResult(result.distances[batch], result.indices[batch])
                while not _merge_block(view, block, span.start, queries.values[batch], not use_float64):
                    use_float64 = True
                    block = self._make_block(span, queries, k, use_float64)
        return result

    def search_range(self, queries: Dataset, radii: np.ndarray) -> RangeResult:
        block_results = []
        for span, batches in self._split_tiles(len(radii), 1):
            block, batch_results = self._make_block(span, queries, 1, use_float64=True), []
            for batch in batches:
                lower_bounds = block.compute_lower_bounds(queries.values[batch])
                pairs = _find_pairs(lower_bounds <= block.compute_thresholds(radii[batch])[:, None])
                distances, indices = block.compute_distances(pairs), pairs[1] + span.start
                batch_results.append(merge.select_within_radii(pairs[0], distances, indices, radii[batch]))
            block_results.append(merge.concatenate_range_results(batch_results))
        return merge.merge_range_results(block_results)

    def _split_tiles(self, query_count: int, k: int) -> Iterator[tuple[slice, list[slice]]]:
        row_count, column_count = self.rows.values.shape
        max_rows = BLOCK_VALUES // column_count
        block_size = min(row_count, max(min(max_rows, 1 << 14), min(16 * k, 4 * max_rows), 1))
        batches = split_range(query_count, min(BLOCK_PAIRS // max(block_size, k), max_rows))
        return ((span, batches) for span in split_range(row_count, block_size))

    def _make_block(self, span: slice, queries: Dataset, k: int, use_float64: bool) -> _ExactBlock:
        rows = self.rows.values[span]
        if not is_filter_worthwhile(self.metric, len(rows), rows.shape[1], len(queries.values), k):
            return _ExactBlock(self.metric, rows)
        dtype = np.float64 if use_float64 or rows.shape[1] > _MAX_FLOAT32_COLUMNS else np.float32
        return _ProductBlock(self.metric, rows, max(self.rows.magnitude, queries.magnitude), dtype)


def _find_pairs(mask: np.ndarray) -> Pairs:
    return np.divmod(np.flatnonzero(mask), mask.shape[1])


def _merge_block(
    result: KnnResult, block: _ExactBlock, first_row: int, queries: np.ndarray, may_abort: bool
) -> bool:
    """Merge a block's nearer rows into `result`. If `may_abort`, return False on too many candidates."""
    k = result.indices.shape[1]
    lower_bounds = block.compute_lower_bounds(queries)
    query_count, row_count = lower_bounds.shape
    # The minima of interleaved groups of rows summarize the matrix, which is then read only once.
    group_size = max(1, min(32, row_count // (8 * k)))
    group_count = row_count // group_size
    grouped = lower_bounds[:, : group_count * group_size].reshape(query_count, group_size, group_count)
    minima = np.concatenate([grouped.min(axis=1), lower_bounds[:, group_count * group_size :]], axis=1)

    def find_candidates(low: np.ndarray | None, high: np.ndarray) -> Pairs:
        query_indices, groups = _find_pairs(minima <= high[:, None])
        indices = groups[:, None] + group_count * np.arange(group_size)
        indices[groups >= group_count] += group_count * (group_size - 1)  # a leftover row is its own group
        values = lower_bounds[query_indices[:, None], np.minimum(indices, row_count - 1)]
        is_candidate = (values <= high[query_indices, None]) & (indices < row_count)
        if low is not None:
            is_candidate &= values > low[query_indices, None]
        entries, members = _find_pairs(is_candidate)
        return query_indices[entries], indices[entries, members]

    def refine_and_merge(nearest: KnnResult, pairs: Pairs) -> KnnResult:
        query_indices, indices = pairs
        if not len(indices):
            return nearest
        counts = np.bincount(query_indices, minlength=query_count)
        shape = (query_count, counts.max())
        slots = query_indices, np.arange(len(indices)) - merge.counts_to_offsets(counts)[query_indices]
        refined = KnnResult(np.full(shape, np.inf), np.full(shape, NO_ROW))
        refined.distances[slots], refined.indices[slots] = block.compute_distances(pairs), indices + first_row
        return merge.merge_knn_results([nearest, refined], k)

    # Refine the likeliest k rows first: their distances rule out nearly all the others.
    kth = min(k, minima.shape[1]) - 1
    first_thresholds = np.minimum(
        np.partition(minima, kth, axis=1)[:, kth], block.compute_thresholds(result.distances[:, -1])
    )
    is_limited = may_abort and isinstance(block, _ProductBlock)
    max_candidates = query_count * (2 * k + row_count / 200) if is_limited else math.inf
    candidates = find_candidates(None, first_thresholds)
    if len(candidates[0]) > max_candidates:
        return False
    nearest = refine_and_merge(result, candidates)
    candidates = find_candidates(first_thresholds, block.compute_thresholds(nearest.distances[:, -1]))
    if len(candidates[0]) > max_candidates:
        return False
    result.distances[:], result.indices[:] = refine_and_merge(nearest, candidates)
    return True

"""Checking results on a sample of the queries, by direct float64 arithmetic that no backend shares."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backends.runtime.threads import split_range
from .case import Job
from .contenders import CLASS_COUNT

TIE_TOLERANCE = 1e-12
"""Distances this close, relatively, are ties: another order of summation could swap them."""
GPU_SAMPLE_SIZE = 256
_SAMPLE_OPERATIONS = 5e8  # multiply-adds, a fraction of a second


class _Expected(NamedTuple):
    required: np.ndarray
    """Rows that every correct result contains."""
    tied: np.ndarray
    """Rows on the boundary, any of which a correct result may contain."""
    distances: np.ndarray
    """Of both, sorted."""
    tolerance: float


def sample_queries(query_count: int, X: np.ndarray, job: Job) -> np.ndarray:
    """Return the indices of the queries to check, the first and the last among them."""
    operations = len(X) * (X.shape[1] + 16) * (30 if job.metric == "minkowski" else 1)
    size = int(np.clip(_SAMPLE_OPERATIONS / operations, 8, 200)) if job.device == "cpu" else GPU_SAMPLE_SIZE
    sample = np.random.default_rng(0).choice(query_count, min(size, query_count), replace=False)
    return np.unique([0, query_count - 1, *sample])


class Oracle:
    def __init__(self, X: np.ndarray, queries: np.ndarray | None, sample: np.ndarray, job: Job) -> None:
        self.job = job
        self._sign = -1 if job.metric == "inner_product" else 1
        points = (X if queries is None else queries)[sample].astype(np.float64)
        # A product can cancel to zero, so its rounding error scales with the terms, not the result.
        max_magnitude = max(abs(float(X.min())), abs(float(X.max()))) if self._sign < 0 else 0.0
        self._expected = []
        for index, point, distances in zip(sample, points, _iterate_distances(X, points, job), strict=True):
            if queries is None:
                distances[index] = np.nan  # sorts last and fails every comparison
            self._expected.append(self._select_neighbors(distances, max_magnitude * np.abs(point).sum()))

    def get_median_radius(self) -> float:
        """Return the median distance to the last neighbour."""
        return self._sign * float(np.median([expected.distances[-1] for expected in self._expected]))

    def compute_wrong_share(self, indices: Sequence[np.ndarray]) -> float:
        """Return the fraction of neighbours that are missing or spurious. Any tied row is correct."""
        is_knn, k = self.job.radius is None, self.job.k
        correct_count = total_count = 0
        for (required, tied, *_), actual in zip(self._expected, indices, strict=True):
            total_count += max(len(actual), k if is_knn else len(required))
            correct_count += len(np.intersect1d(actual, required))
            correct_count += min(
                k - len(required) if is_knn else len(tied), len(np.intersect1d(actual, tied))
            )
        return (total_count - correct_count) / max(total_count, 1)

    def find_fault(self, distances: Sequence[np.ndarray], indices: Sequence[np.ndarray]) -> str | None:
        """Check anyknn's stricter contract: the true distances, ordered by (distance, index)."""
        if wrong_share := self.compute_wrong_share(indices):
            return f"{wrong_share:.2%} of the checked neighbours are wrong"
        for expected, signed, actual in zip(self._expected, distances, indices, strict=True):
            keys = self._sign * signed
            if not np.allclose(keys, expected.distances[: len(keys)], TIE_TOLERANCE, 2 * expected.tolerance):
                return "distances differ from the oracle's"
            if (np.lexsort((actual, keys)) != np.arange(len(actual))).any():
                return "neighbours are not ordered by (distance, index)"
        return None

    def _select_neighbors(self, distances: np.ndarray, term_magnitude: float) -> _Expected:
        k, radius = self.job.k, self.job.radius
        boundary = np.partition(distances, k - 1)[k - 1] if radius is None else self._sign * radius
        tolerance = (
            TIE_TOLERANCE * (abs(boundary) + term_magnitude) + 1e-150 if np.isfinite(boundary) else 0.0
        )
        if self.job.metric == "cosine":  # normalization moves each row by a few ulps
            tolerance += 1e-14 * np.sqrt(min(boundary, 2)) + 1e-29
        rows = np.flatnonzero(distances <= boundary + tolerance)
        is_required = distances[rows] < boundary - tolerance
        return _Expected(rows[is_required], rows[~is_required], np.sort(distances[rows]), tolerance)


class GpuOracle:
    """Compares with the NumPy backend, which can afford far more queries than `Oracle` on 1M rows."""

    def __init__(self, X: np.ndarray, queries: Any, sample: np.ndarray, job: Job) -> None:
        from anyknn import search

        self.X, self.queries, self.job = X, queries[sample], job
        self.distances, self.indices = search(X, self.queries, job.k, job.metric, job.p, "numpy")

    def compute_wrong_share(self, indices: Sequence[np.ndarray]) -> float:
        """Apply `Oracle` to each query's expected and returned rows alone."""
        shares = []
        for query, expected, actual in zip(self.queries, self.indices, indices, strict=True):
            if np.array_equal(np.sort(expected), np.sort(actual)):
                continue
            is_valid = (actual >= 0) & (actual < len(self.X))
            rows = np.union1d(expected, actual[is_valid])
            oracle = Oracle(self.X[rows], query[None], np.arange(1), self.job)
            shares.append(oracle.compute_wrong_share([np.where(is_valid, rows.searchsorted(actual), -1)]))
        return sum(shares) / len(self.queries)

    def find_fault(self, distances: Any, indices: Any) -> str | None:
        """Compare bit for bit. Without distances, `indices` holds the predictions of `Classifier`."""
        if distances is None:
            labels = [[np.bincount(row % CLASS_COUNT).argmax()] for row in self.indices]
            return None if np.array_equal(indices, labels) else "predictions differ from the CPU's"
        if mismatch_count := np.not_equal(indices, self.indices).any(axis=1).sum():
            return f"indices differ from the CPU's in {mismatch_count} of {len(indices)} checked queries"
        if np.array(distances).tobytes() != self.distances.tobytes():
            return "distances differ from the CPU's"
        return None


def _iterate_distances(X: np.ndarray, points: np.ndarray, job: Job) -> Iterator[np.ndarray]:
    for batch in split_range(len(points), (1 << 24) // len(X)):
        blocks = (X[block].astype(np.float64) for block in split_range(len(X), (1 << 16) // X.shape[1]))
        yield from np.hstack([_compute_distances(points[batch], block, job) for block in blocks])


def _compute_distances(points: np.ndarray, rows: np.ndarray, job: Job) -> np.ndarray:
    from scipy.spatial.distance import cdist

    if job.metric == "inner_product":
        return -np.einsum("qd,rd->qr", points, rows)
    with np.errstate(invalid="ignore"):
        if job.metric == "cosine":
            a, b = (each / np.abs(each).max(axis=1, keepdims=True) for each in (points, rows))
            a, b = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (a, b))
            return np.nan_to_num(cdist(a, b, "sqeuclidean") / 2, nan=1.0)
        if job.metric == "minkowski":  # scaled by the largest difference, since high powers overflow
            scales = cdist(points, rows, "chebyshev")
            ratios = ((rows - point) / scale[:, None] for point, scale in zip(points, scales, strict=True))
            return np.nan_to_num(scales * [np.linalg.norm(each, job.p, axis=1) for each in ratios])
    return cdist(points, rows, "cityblock" if job.metric == "manhattan" else job.metric)

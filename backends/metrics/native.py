"""The seven metrics that the kernels compute, and the arithmetic that defines them to the last bit.

`compute_distances` is the definition: every backend reproduces its operations in its order.
"""

import math
from enum import IntEnum
from numbers import Real

import numpy as np

from .base import BaseMetric, Matrix, compute_relative_powers, divide_rows, is_sparse

PARTIAL_SUMS = 8
# A sum of squares below TINY_SUM may have lost terms to underflow, so it is redone with magnified terms.
TINY_SUM = 2.0**-900
MAGNIFIER = 2.0**600
ZERO_VECTOR_DISTANCE = 1.0
"""The cosine distance from a zero vector to every vector."""


class MetricType(IntEnum):
    """The kernels' code for a native metric."""

    EUCLIDEAN = 0
    SQEUCLIDEAN = 1
    COSINE = 2
    INNER_PRODUCT = 3
    MANHATTAN = 4
    CHEBYSHEV = 5
    MINKOWSKI = 6


class Metric(BaseMetric):
    """A metric that the kernels compute.

    Parameters
    ----------
    metric_type : MetricType
    p : float, default=2
        The order of the norm that the metric is built on.
    """

    is_native = True

    def __init__(self, metric_type: MetricType, p: float = 2.0) -> None:
        self.metric_type, self.p = metric_type, p
        super().__init__(metric_type.name.lower(), {"p": p} if metric_type == MetricType.MINKOWSKI else {})
        self.is_quadratic = metric_type <= MetricType.INNER_PRODUCT
        """Whether a matrix product can rank the rows."""
        self.is_similarity = metric_type == MetricType.INNER_PRODUCT
        self.is_angular = metric_type == MetricType.COSINE

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Metric) and (self.metric_type, self.p) == (other.metric_type, other.p)

    def __hash__(self) -> int:
        return hash((self.metric_type, self.p))

    def compute_distances(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return compute_distances(self, a, b)

    def compute_feature_terms(self, a: Matrix, b: Matrix) -> Matrix:
        if self.is_similarity:
            return a.multiply(b) if is_sparse(a) else a * b
        if self.is_angular:
            a, b = _normalize_rows(a), _normalize_rows(b)
        return compute_relative_powers(a - b, self.p)

    def _to_columns(self, rows: np.ndarray) -> np.ndarray:
        return to_column_major(self, rows)


def _normalize_rows(rows: Matrix) -> Matrix:
    scaled = divide_rows(rows, abs(rows).max(axis=1))
    return divide_rows(scaled, np.sqrt(compute_relative_powers(scaled, 2).sum(axis=1)))


EUCLIDEAN = Metric(MetricType.EUCLIDEAN)
_MANHATTAN = Metric(MetricType.MANHATTAN, 1.0)
_CHEBYSHEV = Metric(MetricType.CHEBYSHEV, math.inf)
_METRICS_BY_NAME = {
    **dict.fromkeys(["euclidean", "l2"], EUCLIDEAN),
    "sqeuclidean": Metric(MetricType.SQEUCLIDEAN),
    "cosine": Metric(MetricType.COSINE),
    **dict.fromkeys(["inner_product", "ip", "dot"], Metric(MetricType.INNER_PRODUCT)),
    **dict.fromkeys(["manhattan", "cityblock", "l1"], _MANHATTAN),
    **dict.fromkeys(["chebyshev", "infinity"], _CHEBYSHEV),
}
NAMES = (*_METRICS_BY_NAME, "minkowski", "p")


def resolve_metric(name: str, p: float = 2) -> Metric:
    """Look up a native metric.

    Parameters
    ----------
    name : str
        One of `NAMES`.
    p : float, default=2
        The order of "minkowski". Other metrics ignore it.

    Returns
    -------
    Metric
    """
    if not isinstance(name, str):
        raise TypeError(f"metric must be a name, not {type(name).__name__}")
    if name not in NAMES:
        raise ValueError(f"unknown metric {name!r}; choose from {', '.join(NAMES)}")
    if name in _METRICS_BY_NAME:
        return _METRICS_BY_NAME[name]
    if not isinstance(p, Real):
        raise TypeError(f"p must be a number, not {type(p).__name__}")
    if not p > 0:
        raise ValueError(f"p must be above 0, got {p}")
    special = {1.0: _MANHATTAN, 2.0: EUCLIDEAN, math.inf: _CHEBYSHEV}
    return special.get(float(p), Metric(MetricType.MINKOWSKI, float(p)))


def to_column_major(metric: Metric, rows: np.ndarray) -> np.ndarray:
    """Convert rows to the operands of `compute_distances`.

    Parameters
    ----------
    metric : Metric
    rows : ndarray of shape (n_rows, n_columns)

    Returns
    -------
    ndarray of float64, of shape (n_columns, n_rows)
        Normalized under cosine.
    """
    columns = rows.T.astype(np.float64, order="C")
    if metric.metric_type == MetricType.COSINE:
        columns /= compute_norms(EUCLIDEAN, columns)
    return columns


def compute_norms(metric: Metric, vectors: np.ndarray) -> np.ndarray:
    """Compute distances from the origin.

    Parameters
    ----------
    metric : Metric
    vectors : ndarray of float64
        Coordinates run along axis 0.

    Returns
    -------
    ndarray of float64
    """
    return compute_distances(metric, vectors, np.zeros((1,) * vectors.ndim))


def compute_distances(metric: Metric, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Compute the distances that define a native metric.

    Parameters
    ----------
    metric : Metric
    a, b : ndarray of float64
        Points whose coordinates run along axis 0. The other axes broadcast.

    Returns
    -------
    ndarray of float64
        Inner products are negated, so that smaller is nearer for every metric.
    """
    metric_type = metric.metric_type
    if metric_type == MetricType.INNER_PRODUCT:
        return 0.0 - _sum_in_order(a * b)
    differences = a - b
    if metric.is_quadratic:
        total = _sum_in_order(np.square(differences, out=differences))
        if metric_type != MetricType.EUCLIDEAN:
            return total * 0.5 if metric_type == MetricType.COSINE else total
        result = np.sqrt(total)
        if total.min(initial=1.0) < TINY_SUM:
            is_tiny = total < TINY_SUM
            a, b = np.broadcast_arrays(a, b)
            magnified = (a[:, is_tiny] - b[:, is_tiny]) * MAGNIFIER
            result[is_tiny] = np.sqrt(_sum_in_order(np.square(magnified))) / MAGNIFIER
        return result
    np.abs(differences, out=differences)
    if metric_type == MetricType.MANHATTAN:
        return _sum_in_order(differences)
    largest = differences.max(axis=0)
    if metric_type == MetricType.CHEBYSHEV:
        return largest
    differences /= np.where(largest > 0, largest, 1.0)  # no power of a ratio up to 1 can overflow
    return largest * _sum_in_order(np.power(differences, metric.p, out=differences)) ** (1.0 / metric.p)


def _sum_in_order(terms: np.ndarray) -> np.ndarray:
    """Add term c into partial sum c mod 8, then fold the sums in halves. Overwrites `terms`."""
    count = len(terms)
    for first in range(PARTIAL_SUMS, count, PARTIAL_SUMS):
        step = terms[first : first + PARTIAL_SUMS]
        terms[: len(step)] += step
    for half in (4, 2, 1):
        if count > half:
            upper = terms[half : min(2 * half, count)]
            terms[: len(upper)] += upper
    return terms[0]

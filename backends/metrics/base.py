"""What every metric provides."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ..runtime.threads import split_range

if TYPE_CHECKING:
    from .native import Metric

Matrix = Any
"""A 2-D NumPy array, or a SciPy CSR matrix."""
MAX_MAGNITUDE = 1e150  # sums of squares stay finite in float64
CACHED_VALUES = 1 << 16  # float64 temporaries of this size stay in the processor's cache
METRIC_CLASSES: dict[str, type["BaseMetric"]] = {}
MetricClass = TypeVar("MetricClass", bound=type["BaseMetric"])


class BaseMetric:
    """A distance between rows. Without a `native_metric`, a search computes it for every pair.

    Parameters
    ----------
    name : str
        The name that the metric was requested by.
    params : dict
        The `metric_params`.
    """

    name: str
    params: dict[str, Any]
    param_names: frozenset[str] = frozenset()
    """The keys of `params` that the class accepts."""
    is_native = False
    """Whether the backends' kernels compute it."""
    native_metric: "Metric | None" = None
    """The metric by which the backends search transformed rows. See `TransformedMetric`."""
    is_similarity = False
    """Whether larger is nearer. Searchers then work on negated values."""
    is_angular = False
    """Whether it normalizes the rows, so that zero vectors need separate handling."""
    is_precomputed = False
    is_thread_safe = True
    allows_nan = False
    allows_sparse = False
    has_learned_params = False
    """Whether `fit` learns some of `params` from the rows."""

    def __init__(self, name: str, params: dict[str, Any]) -> None:
        self.name, self.params = name, params

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    def fit(self, rows: Matrix) -> "BaseMetric":
        """Check the parameters against the indexed rows, and learn those that are missing.

        Parameters
        ----------
        rows : matrix of shape (n_rows, n_columns)

        Returns
        -------
        BaseMetric
            A metric that can compute distances. This one is unchanged.
        """
        return self

    def compute_distances(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Compute the distances that define the metric, to the last bit.

        Parameters
        ----------
        a, b : ndarray of float64
            Points whose coordinates run along axis 0. The other axes broadcast.

        Returns
        -------
        ndarray of float64
        """
        raise NotImplementedError

    def compute_pairwise(self, queries: Matrix, rows: Matrix) -> np.ndarray:
        """Compute the distance matrix, in blocks that fit the processor's cache.

        Parameters
        ----------
        queries : matrix of shape (n_queries, n_columns)
        rows : matrix of shape (n_rows, n_columns)

        Returns
        -------
        ndarray of shape (n_queries, n_rows)
        """
        result = np.empty((len(queries), len(rows)))
        pair_count = max(64, CACHED_VALUES // rows.shape[1])
        query_columns = self._to_columns(queries)[:, :, None]
        for block in split_range(len(rows), max(pair_count, 1024)):
            columns = self._to_columns(rows[block])[:, None, :]
            for batch in split_range(len(queries), pair_count // columns.shape[2]):
                result[batch, block] = self.compute_distances(query_columns[:, batch], columns)
        return result

    def compute_paired(
        self, queries: np.ndarray, rows: np.ndarray, query_indices: np.ndarray, row_indices: np.ndarray
    ) -> np.ndarray:
        """Compute the distances of selected pairs.

        Parameters
        ----------
        queries : ndarray of shape (n_queries, n_columns)
        rows : ndarray of shape (n_rows, n_columns)
        query_indices, row_indices : ndarray of shape (n_pairs,)

        Returns
        -------
        ndarray of shape (n_pairs,)
        """
        result = np.empty(len(row_indices))
        for block in split_range(len(result), max(64, CACHED_VALUES // rows.shape[1])):
            a, b = queries.take(query_indices[block], axis=0), rows.take(row_indices[block], axis=0)
            result[block] = self.compute_distances(self._to_columns(a), self._to_columns(b))
        return result

    def compute_feature_terms(self, a: Matrix, b: Matrix) -> Matrix | None:
        """Compute each feature's term in the sum behind the distance from `a[i]` to `b[i]`.

        Parameters
        ----------
        a, b : float64 matrix of shape (n_pairs, n_columns)

        Returns
        -------
        matrix of shape (n_pairs, n_columns), or None
            The terms, up to a factor per pair. None if the metric is not a sum over features.
        """
        return None

    def _to_columns(self, rows: np.ndarray) -> np.ndarray:
        return rows.T.astype(np.float64, order="C")

    def _get_array_param(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        values = np.ma.filled(np.ma.array(self.params[name], np.float64, copy=True), np.nan)
        if values.shape != shape or not np.isfinite(values).all():
            raise ValueError(
                f"{name} in metric_params must be finite with shape {shape}, got shape {values.shape}"
            )
        return np.asarray(values)


def register_metric(*names: str) -> Callable[[MetricClass], MetricClass]:
    """Make a metric class available wherever a metric's name is accepted.

    Parameters
    ----------
    *names : str

    Returns
    -------
    callable
        A class decorator.
    """

    def register(metric_class: MetricClass) -> MetricClass:
        METRIC_CLASSES.update(dict.fromkeys(names, metric_class))
        return metric_class

    return register


def is_sparse(values: Any) -> bool:
    """Test for a SciPy sparse matrix without importing SciPy.

    Parameters
    ----------
    values : object

    Returns
    -------
    bool
    """
    return hasattr(type(values), "tocsr")


def compute_feature_contributions(metric: BaseMetric, a: Matrix, b: Matrix) -> Matrix | None:
    """Compute each feature's fraction of the distance from `a[i]` to `b[i]`.

    Parameters
    ----------
    metric : BaseMetric
        A fitted metric.
    a, b : matrix of shape (n_pairs, n_columns)
        Both dense or both sparse.

    Returns
    -------
    matrix of shape (n_pairs, n_columns), or None
        Each row sums to 1, or is all 0 at a distance of 0. None if the metric is not a sum over features.
    """
    terms = metric.compute_feature_terms(a.astype(np.float64), b.astype(np.float64))
    return None if terms is None else divide_rows(terms, terms.sum(axis=1))


def divide_rows(values: Matrix, divisors: Matrix) -> Matrix:
    """Divide each row by its divisor, unless that is 0.

    Parameters
    ----------
    values : matrix of shape (n_rows, n_columns)
    divisors : array of n_rows values

    Returns
    -------
    matrix of shape (n_rows, n_columns)
    """
    divisors = (divisors.toarray() if is_sparse(divisors) else np.asarray(divisors)).ravel()
    divisors = np.where(divisors == 0, 1.0, divisors)
    if not is_sparse(values):
        return values / divisors[:, None]
    values = values.tocsr(copy=True)
    values.data /= divisors.repeat(np.diff(values.indptr))
    return values


def compute_relative_powers(values: Matrix, p: float) -> Matrix:
    """Raise magnitudes to a power, relative to each row's largest so that none overflows.

    Parameters
    ----------
    values : matrix of shape (n_rows, n_columns)
    p : float
        Infinity leaves only the largest of each row.

    Returns
    -------
    matrix of shape (n_rows, n_columns)
    """
    ratios = divide_rows(abs(values), abs(values).max(axis=1))
    return ratios.power(p) if is_sparse(ratios) else ratios**p

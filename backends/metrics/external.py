"""Metrics with no filter: SciPy's, scikit-learn's, functions and precomputed distances.

SciPy and scikit-learn are imported on first use.
"""

from functools import partial
from typing import Any, Self

import numpy as np

from .base import BaseMetric, Matrix, compute_relative_powers, register_metric
from .native import EUCLIDEAN, compute_norms

_BOOLEAN_NAMES = ("dice", "jaccard", "rogerstanimoto", "russellrao", "sokalmichener", "sokalsneath", "yule")
_SCIPY_NAMES = {
    "l1": "cityblock",
    "manhattan": "cityblock",
    "l2": "euclidean",
    "infinity": "chebyshev",
    "p": "minkowski",
    "sokalmichener": "rogerstanimoto",  # the same formula, and SciPy has dropped the name
}


@register_metric("canberra", "hamming", *_BOOLEAN_NAMES)
class ScipyMetric(BaseMetric):
    """A metric that `scipy.spatial.distance.cdist` computes."""

    def fit(self, rows: np.ndarray) -> Self:
        try:
            self.compute_pairwise(rows[:1], rows[:1])
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"metric={self.name!r} does not accept metric_params with keys {sorted(self.params)}: "
                + str(error).partition("\n")[0]
            ) from error
        return self

    def compute_pairwise(self, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        from scipy.spatial.distance import cdist

        dtype = bool if self.name in _BOOLEAN_NAMES else np.float64
        queries, rows = queries.astype(dtype, copy=False), rows.astype(dtype, copy=False)
        return cdist(queries, rows, _SCIPY_NAMES.get(self.name, self.name), **self.params)

    def compute_feature_terms(self, a: np.ndarray, b: np.ndarray) -> np.ndarray | None:
        if self.params or self.name not in ("hamming", "canberra"):
            return None
        if self.name == "hamming":
            return (a != b).astype(np.float64)
        return abs(a - b) / np.where(a == b, 1.0, abs(a) + abs(b))


@register_metric("braycurtis")
class BrayCurtis(BaseMetric):
    """scikit-learn's formula, which differs from SciPy's on negative values."""

    def compute_pairwise(self, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        from sklearn.metrics import DistanceMetric

        return DistanceMetric.get_metric(self.name).pairwise(queries, rows)

    def compute_feature_terms(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return abs(a - b)


class FunctionMetric(BaseMetric):
    """A function of two rows, or an object with a `pairwise` method such as scikit-learn's `DistanceMetric`.

    Parameters
    ----------
    function : callable or DistanceMetric
    params : dict
        Keyword arguments of the function.
    """

    allows_sparse = True

    def __init__(self, function: Any, params: dict[str, Any]) -> None:
        super().__init__(getattr(function, "__name__", type(function).__name__), params)
        self.function, self.is_thread_safe = function, not callable(function)

    def compute_pairwise(self, queries: Matrix, rows: Matrix) -> np.ndarray:
        if not callable(self.function):
            return self.function.pairwise(queries, rows)
        from sklearn.metrics import pairwise_distances

        # scikit-learn would store the results of float32 rows in float32.
        return pairwise_distances(queries.astype(np.float64), rows, partial(self.function, **self.params))


@register_metric("nan_euclidean")
class NanEuclidean(BaseMetric):
    """Euclidean over the columns that both rows have, scaled up to all the columns."""

    allows_nan = True

    def compute_distances(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        differences = a - b
        is_missing = np.isnan(differences)
        differences[is_missing] = 0.0
        present_counts = len(differences) - is_missing.sum(axis=0)
        factors = np.sqrt(len(differences) / np.where(present_counts > 0, present_counts, np.nan))
        return compute_norms(EUCLIDEAN, differences) * factors

    def compute_feature_terms(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return compute_relative_powers(np.nan_to_num(a - b), 2)


@register_metric("precomputed")
class Precomputed(BaseMetric):
    """Each query holds its distances to the rows. In a sparse one, only the stored entries are neighbours."""

    is_precomputed = allows_sparse = True

    def fit(self, rows: Matrix) -> Self:
        if rows.shape[0] != rows.shape[1]:
            shape = "x".join(map(str, rows.shape))
            raise ValueError(f"Precomputed matrix must be square. Input is a {shape} matrix.")
        return self

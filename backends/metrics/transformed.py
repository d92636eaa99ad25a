"""Metrics that a native metric bounds after a change of coordinates. The proofs are in docs/exactness.md."""

import math
import warnings
from copy import copy
from typing import Any, Self

import numpy as np

from .base import BaseMetric, compute_relative_powers, register_metric
from .native import EUCLIDEAN, Metric, compute_norms, resolve_metric

ROUNDOFF = 2.0**-53
_POWER_ERROR = 1e-11  # Minkowski distances are accurate to 1e-12
_UNDERFLOW_ERROR = 1e-140


class TransformedMetric(BaseMetric):
    """A metric that every backend searches, by `native_metric` on transformed rows.

    A subclass implements `transform`. If that only approximates the metric, it also implements
    `compute_distances` and `bound_radii`, and the backend's results become candidates to refine.
    `register_metric` gives it a name.

    Parameters
    ----------
    name : str
    params : dict
    """

    native_metric: Metric | None = EUCLIDEAN
    needs_refinement = True
    """False if the metric is defined as `native_metric` of the transformed rows."""

    def summarize_rows(self, rows: np.ndarray) -> Any:
        """Compute what `transform` and `bound_radii` need to know about the searched rows.

        Parameters
        ----------
        rows : ndarray of shape (n_rows, n_columns)

        Returns
        -------
        object
            Passed on as `summary`. It must not affect the reported distances.
        """
        return None

    def transform(self, rows: np.ndarray, summary: Any) -> np.ndarray:
        """Map rows or queries to the coordinates that `native_metric` measures.

        Parameters
        ----------
        rows : ndarray of shape (n_rows, n_columns)
        summary : object
            From `summarize_rows`.

        Returns
        -------
        ndarray of float64, with n_rows rows
        """
        raise NotImplementedError

    def bound_radii(
        self, queries: np.ndarray, transformed: np.ndarray, radii: np.ndarray, summary: Any
    ) -> np.ndarray:
        """Bound the native distance of every row within a true radius, rounding errors included.

        Parameters
        ----------
        queries, transformed : ndarray
            The queries, before and after `transform`.
        radii : ndarray of shape (n_queries,)
        summary : object
            From `summarize_rows`.

        Returns
        -------
        ndarray of shape (n_queries,)
        """
        raise NotImplementedError


def center_rows(rows: np.ndarray) -> np.ndarray:
    """Subtract each row's mean.

    Parameters
    ----------
    rows : ndarray of shape (n_rows, n_columns)

    Returns
    -------
    ndarray of float64
        A constant row is exactly 0, because its first value is subtracted beforehand.
    """
    shifted = np.subtract(rows, rows[:, :1], dtype=np.float64, order="C")
    shifted -= shifted.mean(axis=1, keepdims=True)
    return shifted


@register_metric("correlation")
class Correlation(TransformedMetric):
    """The cosine distance of the centered rows."""

    native_metric: Metric = resolve_metric("cosine")
    needs_refinement = False

    def transform(self, rows: np.ndarray, summary: None) -> np.ndarray:
        return center_rows(rows)

    def compute_feature_terms(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return self.native_metric.compute_feature_terms(center_rows(a), center_rows(b))


class LinearMetric(TransformedMetric):
    """A norm of a linear map of the difference."""

    distance_error: float
    """The relative error of a distance, true or native."""
    position_error: float
    """The error of a transformed row, relative to its norm."""

    def summarize_rows(self, rows: np.ndarray) -> np.ndarray:
        # Centering shrinks the transformed rows, and their rounding errors with them.
        return np.median(rows[:: len(rows) // 63 + 1].astype(np.float64), axis=0)

    def bound_radii(
        self, queries: np.ndarray, transformed: np.ndarray, radii: np.ndarray, summary: np.ndarray
    ) -> np.ndarray:
        factor = 1 + self.distance_error + self.position_error + _POWER_ERROR
        return radii * factor + self.position_error * np.abs(transformed).sum(axis=1) + _UNDERFLOW_ERROR

    def _copy_for_columns(self, column_count: int) -> Self:
        fitted = copy(self)
        fitted.params = dict(self.params)
        fitted.distance_error = fitted.position_error = 8 * (column_count + 8) * ROUNDOFF
        return fitted

    def _prepare_learning(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows in C order, which fixes the order of summation, and which columns are constant."""
        if len(rows) < 2:
            raise ValueError(f"{self.name} needs V in metric_params, or more than 1 sample to learn it from")
        # A rounded mean would leave a constant column a tiny variance.
        return np.ascontiguousarray(rows), rows.min(axis=0) == rows.max(axis=0)


class ScaledMinkowski(LinearMetric):
    """A Minkowski distance with a factor per column."""

    norm: Metric
    factors: np.ndarray

    def compute_distances(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return compute_norms(self.norm, ((a - b).T * self.factors).T)

    def transform(self, rows: np.ndarray, summary: np.ndarray) -> np.ndarray:
        return (rows - summary) * self.factors

    def compute_feature_terms(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return compute_relative_powers((a - b) * self.factors, self.norm.p)


@register_metric("minkowski", "p")
class WeightedMinkowski(ScaledMinkowski):
    """Minkowski with a weight `w` per column."""

    param_names = frozenset({"p", "w"})

    def __init__(self, name: str, params: dict[str, Any]) -> None:
        super().__init__(name, params)
        self.norm = resolve_metric(name, params["p"])
        self.native_metric = (
            self.norm if self.norm.p >= 1 else None
        )  # the bound needs the triangle inequality

    def fit(self, rows: np.ndarray) -> Self:
        fitted = self._copy_for_columns(rows.shape[1])
        fitted.params["w"] = weights = self._get_array_param("w", rows.shape[1:])
        if (weights < 0).any():
            raise ValueError("w cannot contain negative weights")
        fitted.factors = np.where(weights > 0, weights ** (1 / self.norm.p), 0.0)
        return fitted


@register_metric("seuclidean")
class StandardizedEuclidean(ScaledMinkowski):
    """Euclidean with a variance `V` per column."""

    param_names = frozenset({"V"})
    norm = EUCLIDEAN

    def __init__(self, name: str, params: dict[str, Any]) -> None:
        super().__init__(name, params)
        self.has_learned_params = not params

    def fit(self, rows: np.ndarray) -> Self:
        fitted = self._copy_for_columns(rows.shape[1])
        if not self.params:
            rows, is_constant = self._prepare_learning(rows)
            fitted.params["V"] = np.where(is_constant, 1.0, rows.var(axis=0, ddof=1, dtype=np.float64))
        fitted.params["V"] = variances = fitted._get_array_param("V", rows.shape[1:])
        if (variances <= 0).any():
            raise ValueError(f"V must be above 0, but column {variances.argmin()} has {variances.min()}")
        fitted.factors = 1 / np.sqrt(variances)
        return fitted


@register_metric("haversine")
class Haversine(TransformedMetric):
    """The angle between two points of a sphere, which grows with the chord between them."""

    def fit(self, rows: np.ndarray) -> Self:
        if rows.shape[1] != 2:
            raise ValueError("Haversine distance only valid in 2 dimensions")
        if self.summarize_rows(rows)[0] > math.pi / 2 + 1e-6:
            message = "haversine takes (latitude, longitude) in radians, but a latitude is beyond pi / 2"
            warnings.warn(f"{message}; numpy.radians converts degrees", stacklevel=4)
        return self

    def compute_distances(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        north, east = np.square(np.sin((a - b) / 2))
        return 2 * np.arcsin(np.sqrt(np.clip(north + np.cos(a[0]) * np.cos(b[0]) * east, 0.0, 1.0)))

    def summarize_rows(self, rows: np.ndarray) -> np.ndarray:
        return np.array([max(float(column.max()), -float(column.min())) for column in rows.T])

    def transform(self, rows: np.ndarray, summary: np.ndarray) -> np.ndarray:
        latitude, longitude = self._to_columns(rows)
        cosine = np.cos(latitude)
        return np.column_stack([cosine * np.cos(longitude), cosine * np.sin(longitude), np.sin(latitude)])

    def bound_radii(
        self, queries: np.ndarray, transformed: np.ndarray, radii: np.ndarray, summary: np.ndarray
    ) -> np.ndarray:
        largest = np.maximum(np.abs(queries, dtype=np.float64), summary)
        margin = 256 * ROUNDOFF * (1 + largest.max(axis=1))
        # Past a pole the formula's two terms can cancel, and the square root magnifies what is left.
        margin = np.where(largest[:, 0] > math.pi / 2, margin + 2 * np.sqrt(margin), margin)
        return 2 * np.sin(np.minimum(radii, math.pi) / 2) + margin

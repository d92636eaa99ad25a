"""The Mahalanobis distance, for any positive semi-definite matrix."""

import math
from typing import Any, Self

import numpy as np

from .base import register_metric
from .native import EUCLIDEAN, compute_distances, compute_norms, resolve_metric
from .transformed import LinearMetric

_RANK_TOLERANCE = 1e-12  # relative to the largest eigenvalue; rounding a covariance leaves about 1e-16
_INDEFINITE_TOLERANCE = 1e-6
_MAX_DISTANCE_ERROR = 0.01


@register_metric("mahalanobis")
class Mahalanobis(LinearMetric):
    """The distance under a covariance `V`, or under its inverse `VI`."""

    param_names = frozenset({"V", "VI"})
    whitening: np.ndarray | None = None
    """A factor of the pseudo-inverse of a singular `V`, whose quadratic form would cancel."""

    def __init__(self, name: str, params: dict[str, Any]) -> None:
        super().__init__(name, params)
        self.has_learned_params = not params

    def fit(self, rows: np.ndarray) -> Self:
        fitted, shape = self._copy_for_columns(rows.shape[1]), (rows.shape[1],) * 2
        if not self.params:
            rows, is_constant = self._prepare_learning(rows)
            fitted.params["V"] = np.where(is_constant | is_constant[:, None], 0.0, np.cov(rows, rowvar=False))
        name = "VI" if "VI" in self.params else "V"
        fitted.params[name] = matrix = fitted._get_array_param(name, shape)
        if name == "VI":
            fitted._set_precision(matrix)
        elif (whitening := _factor_pseudo_inverse(matrix)) is None:
            fitted._set_precision(np.linalg.inv(matrix))
        else:
            fitted.whitening, fitted.precision, fitted.native_metric = (
                whitening,
                whitening @ whitening.T,
                None,
            )
        return fitted

    def _set_precision(self, precision: np.ndarray) -> None:
        self.precision, column_count = precision, len(precision)
        symmetric = (precision + precision.T) / 2
        diagonal = np.diag(symmetric)
        units = np.sqrt(np.where(diagonal > 0, diagonal, 1.0))
        unit_products = np.outer(units, units)
        min_eigenvalue = np.linalg.eigvalsh(symmetric / unit_products)[0]
        if min_eigenvalue < -_INDEFINITE_TOLERANCE:
            raise ValueError("the matrix of the Mahalanobis metric is not positive semi-definite")
        error = 2 * self.distance_error * column_count * max(1.0, np.abs(precision / unit_products).max())
        if error < min_eigenvalue * _MAX_DISTANCE_ERROR:
            self.factor = np.linalg.cholesky(symmetric)
            self.distance_error = error / min_eigenvalue
            self.position_error *= math.sqrt(column_count / min_eigenvalue)
        else:
            self.native_metric = None

    def compute_distances(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        differences = a - b
        if self.whitening is not None:
            return compute_norms(EUCLIDEAN, _multiply_in_order(self.whitening, differences))
        exponents = np.frexp(np.abs(differences).max(axis=0))[1]  # in such units no square underflows
        differences = np.ldexp(differences, -exponents)
        mapped = _multiply_in_order(self.precision, differences)
        negated = compute_distances(resolve_metric("inner_product"), mapped, differences)
        return np.ldexp(np.sqrt(np.maximum(0.0 - negated, 0.0)), exponents)

    def transform(self, rows: np.ndarray, summary: np.ndarray) -> np.ndarray:
        return (rows - summary) @ self.factor

    def compute_feature_terms(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return (a - b) * ((a - b) @ self.precision)


def _multiply_in_order(matrix: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return `matrix.T @ vectors` along axis 0. BLAS's order of summation would vary with the shape."""
    product = np.zeros((matrix.shape[1], *vectors.shape[1:]))
    term = np.empty_like(product)
    for row, coordinate in zip(matrix, vectors, strict=True):
        product += np.multiply.outer(row, coordinate, out=term)
    return product


def _factor_pseudo_inverse(covariance: np.ndarray) -> np.ndarray | None:
    """Return W such that W @ W.T is the pseudo-inverse of `covariance`, or None if it has full rank.

    The rank is that of the correlation matrix, so it does not depend on the units of the columns.
    """
    variances = np.diag(covariance)
    is_varying = variances > 0
    block = np.ix_(is_varying, is_varying)
    deviations = np.sqrt(variances[is_varying])[:, None]
    correlation = (covariance + covariance.T)[block] / 2 / deviations / deviations.T
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    if covariance[~is_varying].any() or eigenvalues.min(initial=0) < -_INDEFINITE_TOLERANCE:
        raise ValueError("V in metric_params is not positive semi-definite, so it is not a covariance matrix")
    is_null = eigenvalues <= _RANK_TOLERANCE * eigenvalues.max(initial=0)
    if is_varying.all() and not is_null.any():
        return None
    # factor @ factor.T is a generalized inverse. Projecting out the null space makes it Moore-Penrose.
    factor = eigenvectors[:, ~is_null] / np.sqrt(eigenvalues[~is_null]) / deviations
    null_vectors = eigenvectors[:, is_null]
    # A column outside every dependence has only rounding noise here, which a small deviation would amplify.
    null_vectors[np.linalg.norm(null_vectors, axis=1) < _RANK_TOLERANCE] = 0.0
    null_basis = np.linalg.qr(null_vectors / deviations)[0]
    null_basis[~null_vectors.any(axis=1)] = 0.0
    whitening = np.zeros((len(covariance), max(1, factor.shape[1])))
    whitening[is_varying, : factor.shape[1]] = factor - null_basis @ (null_basis.T @ factor)
    return whitening

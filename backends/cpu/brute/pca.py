"""A lower bound in few columns: the leading principal components, and the residual's norm as one more."""

import math

import numpy as np

from ...runtime import threads
from .. import refine
from ..costs import estimate_int8_scan
from .bounds import MIN_ERROR, QuantizerParams
from .gemm import MatrixMultiplier
from .sample import EPSILON, HELD_OUT_COUNT, compute_held_out_distances

_RANKS = (15, 31, 63, 95, 127, 191, 255)  # with the residual, a multiple of 16 columns
_MIN_RESIDUAL_FRACTION = 0.15  # of the typical norm: near zero, a square root magnifies the rounding error
_FLOAT32_ROUNDOFF = 2.0**-24
_ERROR_MARGIN = 1.01
_MULTIPLY_ADD_NANOSECONDS = 0.011
_SUBSPACE_ITERATIONS = 2
_SAMPLE_K = 4
_THRESHOLD_MARGIN = 1.04  # on squared distances, for the quantization error
_MAX_RELATIVE_COST = 0.7  # a projection must beat the plain int8 filter by this factor


class Projection:
    """A non-expansive map of points to `width` columns, up to the error bounds that it returns."""

    def __init__(self, params: QuantizerParams, basis: np.ndarray, typical_norm: float) -> None:
        basis = basis.astype(np.float32)
        rank, n_columns = basis.shape
        self.params, self.width, self._min_residual = params, rank + 1, _MIN_RESIDUAL_FRACTION * typical_norm
        basis64 = basis.astype(np.float64)
        orthogonality_error = float(np.linalg.norm(basis64 @ basis64.T - np.eye(rank)))
        product_error = _ERROR_MARGIN * (math.sqrt(rank) + 1) * (n_columns + 8) * _FLOAT32_ROUNDOFF
        self._relative_error = product_error + _ERROR_MARGIN * orthogonality_error
        self._multiplier = MatrixMultiplier(params, basis)

    def project_rows(
        self, source: refine.RowSource, row_indices: np.ndarray, n_threads: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the projected rows, in the units of `params`, and a bound on the error of each."""
        points = np.empty((len(row_indices), self.width), np.float32)
        errors = np.empty(len(row_indices), np.float32)

        def project_batch(batch: slice) -> None:
            components, norms = self._multiplier.multiply_rows(source, row_indices[batch])
            error = self._relative_error * norms + MIN_ERROR
            squared_residual = norms * norms - np.einsum("ij,ij->i", components, components)
            squared_error = 3 * error * (norms + error)
            low, high = (
                np.sqrt(np.maximum(squared_residual + offset, self._min_residual**2))
                for offset in (-squared_error, squared_error)
            )
            points[batch, :-1], points[batch, -1] = components, (low + high) / 2
            errors[batch] = _ERROR_MARGIN * (error + (high - low) / 2) + 2 * _FLOAT32_ROUNDOFF * high

        threads.run_tasks(project_batch, self._multiplier.split_rows(len(row_indices)), n_threads)
        return points, errors


def get_max_rank(n_columns: int) -> int:
    """Return the largest rank worth trying, or 0 if the rows are too narrow for any."""
    limit = max(n_columns // 6, min(n_columns // 3, 63))
    return max((rank for rank in _RANKS if rank <= limit), default=0)


def estimate_projection_cost(n_columns: int, rank: int) -> float:
    """Estimate the nanoseconds to project one row."""
    return n_columns * (rank * _MULTIPLY_ADD_NANOSECONDS + 0.3)


def fit_basis(sample: np.ndarray, max_rank: int, n_rows: int, n_queries: int, k: int) -> np.ndarray | None:
    """Return the principal axes at the rank that makes a search cheapest, or None if no rank pays."""
    n_columns, rng = sample.shape[1], np.random.default_rng(0)
    axes = _compute_principal_axes(sample, max_rank + 1, rng)
    thresholds = np.partition(compute_held_out_distances(sample), _SAMPLE_K - 1, axis=1)[
        :, _SAMPLE_K - 1, None
    ]
    components, squared_norms = sample @ axes, np.vecdot(sample, sample)
    costs = {0: _MAX_RELATIVE_COST * estimate_int8_scan(n_rows, n_columns)}
    for rank in (rank for rank in _RANKS if rank <= max_rank):
        leading = components[:, :rank]
        residuals = np.sqrt(np.maximum(squared_norms - np.vecdot(leading, leading), 0))
        lower_bounds = compute_held_out_distances(np.column_stack([leading, residuals]))
        candidates_per_neighbor = (lower_bounds <= _THRESHOLD_MARGIN * thresholds).sum(
            axis=1
        ).mean() / _SAMPLE_K
        # The ratio grows as the neighbours get nearer than the sample can show.
        candidate_count = min(n_rows, max(k, 7 * k**0.4, 7) * candidates_per_neighbor**1.4)
        prefilter_cost, refine_cost = (
            candidate_count * (25 + 0.05 * n_columns),
            3 * k * (80 + 0.12 * n_columns),
        )
        projection_cost = (n_rows / n_queries + 1) * estimate_projection_cost(n_columns, rank)
        costs[rank] = estimate_int8_scan(n_rows, rank + 1) + prefilter_cost + refine_cost + projection_cost
    rank = min(costs, key=costs.__getitem__)
    if not rank:
        return None
    # A random rotation equalizes the columns' variances, which int8 codes then resolve better.
    return _orthonormalize_columns(axes[:, :rank] @ np.linalg.qr(rng.standard_normal((rank, rank)))[0]).T


def _compute_principal_axes(sample: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` axes as columns, by subspace iteration. The rows are a good starting point."""
    rows = sample[HELD_OUT_COUNT:]
    axes = rows[:count].T + 1e-3 * sample.std() * rng.standard_normal((rows.shape[1], count), np.float32)
    for _ in range(_SUBSPACE_ITERATIONS):
        axes = _orthonormalize_columns(rows.T @ (rows @ axes) + 1e-5 * np.vdot(rows, rows) * axes)
    components = rows @ axes
    return axes @ np.linalg.eigh(components.T @ components)[1][:, ::-1]


def _orthonormalize_columns(columns: np.ndarray) -> np.ndarray:
    """Use Cholesky QR, which is several times faster than Householder QR."""
    columns = columns.astype(np.float64)
    gram = columns.T @ columns
    lower = np.linalg.cholesky(gram + (1e-13 * gram.trace() + EPSILON) * np.eye(len(gram)))
    return (columns @ np.linalg.inv(lower).T).astype(np.float32)

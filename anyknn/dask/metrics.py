"""Fitting a metric to all the rows, so that every shard computes the same distances."""

import operator
from typing import Any

import dask
import dask.array as da
import numpy as np

from ..backends.metrics import BaseMetric, make_metric
from ..index import Index
from . import scaling
from .inputs import fold_chunks, has_sparse_rows, make_zero_rows

MAX_GATHERED_VALUES = 1 << 25


def fit_metric(rows: da.Array, metric: Any, p: float, params: dict[str, Any] | None) -> BaseMetric:
    """Return the fitted metric, or raise what `anyknn.Index` would for these arguments and this shape."""
    unfitted = make_metric(metric, p, params)
    if unfitted.is_precomputed:
        return unfitted.fit(rows)  # reads only the shape
    if unfitted.has_learned_params and not has_sparse_rows(rows):
        reducer = scaling.DaskColumnReducer(rows, unfitted)
        if rows.size <= MAX_GATHERED_VALUES or unfitted.name not in ("seuclidean", "mahalanobis"):
            return dask.delayed(unfitted.fit)(reducer.rows).compute()
        params = {"V": _compute_variance(reducer, is_diagonal=unfitted.name == "seuclidean")}
        metric = unfitted.name
    return Index(make_zero_rows(rows, 1), metric, p, metric_params=params).metric


def _compute_variance(reducer: scaling.DaskColumnReducer, is_diagonal: bool) -> np.ndarray:
    """Return the column variances or the covariance matrix, with bits independent of the chunk layout."""
    row_count, column_count = reducer.rows.shape
    rows = reducer.rows.rechunk({0: max(1, scaling.CHUNK_VALUES // column_count)})
    is_constant = reducer.compute_min_and_range()[1] == 0  # a rounded mean leaves these a tiny variance
    deviations = rows - _sum_in_row_order(rows) / row_count
    if is_diagonal:
        return np.where(is_constant, 1.0, _sum_in_row_order(deviations * deviations) / (row_count - 1))
    products = fold_chunks(lambda chunk: chunk.T @ chunk, operator.add, 0, deviations)
    return np.where(is_constant | is_constant[:, None], 0.0, products / (row_count - 1))


def _sum_in_row_order(rows: da.Array) -> np.ndarray:
    """Sum as NumPy does over axis 0 of a C-contiguous array with several columns."""
    initial = np.zeros(rows.shape[1])
    return fold_chunks(np.asarray, lambda total, chunk: np.vstack([total, chunk]).sum(axis=0), initial, rows)

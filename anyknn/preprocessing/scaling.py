"""Feature scaling and feature weights: (x - offset) / spread * weight, in float64."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse

from ..backends.runtime.float_environment import use_default_float_environment
from ..core.arrays import Array, convert_like, to_numpy, to_unmasked_numpy
from ..core.mappings import spill_to_disk
from . import columns

SCALES = ("minmax", "standard", "robust")


class Scaling(NamedTuple):
    """Three float64 arrays with a value per column. A model file stores them in this order."""

    offset: np.ndarray
    spread: np.ndarray
    weights: np.ndarray

    @use_default_float_environment
    def apply(self, rows: Array, memory_limit: int | None = None) -> Array:
        """Scale rows.

        Parameters
        ----------
        rows : array or sparse matrix of shape (n_rows, n_features)
            The unscaled rows.
        memory_limit : int, optional
            Bytes. A result above half of this is written to a temporary file.

        Returns
        -------
        array or sparse matrix
            The scaled rows in float64, in the array type of `rows`. Nonzero offsets make sparse rows dense.
        """
        if issparse(rows):
            if self.offset.any():
                return self.apply(rows.toarray(), memory_limit)
            scaled = rows.tocsr().astype(np.float64)
            scaled.data = scaled.data / self.spread[scaled.indices] * self.weights[scaled.indices]
            return scaled
        if not isinstance(rows, np.ndarray):
            offset, spread, weights = (convert_like(values, rows) for values in self)
            return columns.divide_columns(columns.to_float64(rows) - offset, spread) * weights
        row_slices = columns.split_rows(rows)
        if memory_limit and 8 * rows.size > memory_limit // 2:
            return spill_to_disk((self._scale_block(rows[row_slice]) for row_slice in row_slices), rows.shape)
        scaled = np.empty(rows.shape)
        for row_slice in row_slices:
            self._scale_block(rows[row_slice], scaled[row_slice])
        return scaled

    def _scale_block(self, rows: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        with np.errstate(invalid="ignore", over="ignore"):  # the index reports the non-finite value
            block = np.subtract(rows, self.offset, out=np.empty(rows.shape) if out is None else out)
            block /= self.spread
            if (self.weights != 1).any():
                block *= self.weights
        return block


@use_default_float_environment
def learn_scaling(
    rows: Array,
    scale: str | None,
    weights: np.ndarray | None = None,
    make_reducer: Callable[[Array], columns.ColumnReducer] = columns.ColumnReducer,
) -> Scaling | None:
    """Return the scaling of these training rows, or None if it is the identity. A spread of 0 becomes 1."""
    if scale is not None and scale not in SCALES:
        raise ValueError(f"scale must be None or one of {', '.join(SCALES)}, got {scale!r}")
    if scale is None and weights is None:
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        statistics = _compute_statistics(make_reducer(rows), scale)
    offset, spread = (np.array(to_numpy(values), np.float64).ravel() for values in statistics)
    weights = np.ones(len(offset)) if weights is None else np.array(weights, np.float64)
    offset += 0.0  # whether the minimum of 0.0 and -0.0 is negative depends on the order of comparison
    return Scaling(offset, np.where(spread == 0, 1.0, spread), weights)


def _compute_statistics(reducer: columns.ColumnReducer, scale: str | None) -> columns.Statistics:
    rows = reducer.rows
    if scale is None:
        return np.zeros(rows.shape[1]), np.ones(rows.shape[1])
    if issparse(getattr(rows, "_meta", rows)):  # a Dask array's `_meta` has the type of its chunks
        return reducer.map_columns(partial(columns.compute_sparse_statistics, scale=scale))
    if scale == "robust":
        return reducer.map_columns(columns.compute_median_and_iqr)
    return reducer.compute_min_and_range() if scale == "minmax" else reducer.compute_mean_and_std()


def resolve_feature_weights(
    feature_weights: Any, column_count: int, names: Sequence[str] | np.ndarray | None = None
) -> np.ndarray | None:
    """Return a weight per column, from a sequence or from a mapping by name or index (default 1)."""
    if feature_weights is None:
        return None
    if hasattr(feature_weights, "to_dict"):  # a pandas Series is matched by label, not by position
        feature_weights = feature_weights.to_dict()
    if isinstance(feature_weights, Mapping):
        indices: dict[Any, int] = {name: i for i, name in enumerate(() if names is None else names)}
        weights = np.ones(column_count)
        for key, weight in feature_weights.items():
            index = indices.get(key, key)
            if not isinstance(index, int | np.integer) or not 0 <= index < column_count:
                hint = f"the columns are {list(indices)}" if indices else "X has no column names"
                raise ValueError(
                    f"feature_weights has key {key!r}, which is neither a column name nor an index below "
                    f"{column_count}; {hint}"
                )
            weights[index] = weight
    else:
        weights = np.array(to_unmasked_numpy(feature_weights, "feature_weights"), np.float64)
    if weights.shape != (column_count,):
        raise ValueError(f"feature_weights has shape {weights.shape}, but X has {column_count} columns")
    if not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
        raise ValueError(f"feature_weights must be finite, non-negative and not all 0, got {weights}")
    return weights

"""Checks on the caller's input, each made once and before any search."""

import math
import os
import warnings
from numbers import Integral
from typing import Any

import numpy as np

from ..backends.base import STORED_DTYPES
from ..backends.metrics import MAX_MAGNITUDE, BaseMetric, Metric, MetricType, is_sparse
from ..backends.runtime.threads import run_tasks, split_range
from .arrays import Array, to_numpy
from .errors import InvalidValueError
from .input_checks import EXACT_INTEGER_BOUND, check_exact_integers, check_no_temporal_columns
from .mappings import map_npy_file
from .table import Table

MIN_MAGNITUDE = 1e-140
MAX_COLUMNS = 1 << 24
_BLOCK_BYTES = 1 << 19  # the second pass over a block finds it in the cache


def check_table(
    data: Array, name: str, n_threads: int, n_columns: int | None = None, allow_nan: bool = False
) -> Table:
    """Validate a matrix of finite real numbers.

    Parameters
    ----------
    data : array-like, sparse matrix, device array, or path of a .npy file
    name : str
        The argument, for error messages.
    n_threads : int
    n_columns : int, optional
        The required number of columns.
    allow_nan : bool, default=False

    Returns
    -------
    Table
    """
    on_device = has_sparse_source = False
    if type(data) is not np.ndarray:
        on_device, has_sparse_source = hasattr(type(data), "compute_value_range"), is_sparse(data)
    source = data if on_device or has_sparse_source else _to_numeric(data, name)
    if source.shape == (0,) and n_columns is not None:
        source = source.reshape(0, n_columns)
    if source.ndim != 2:
        hint = "; use reshape(1, -1) for one row or reshape(-1, 1) for one column" if source.ndim == 1 else ""
        raise ValueError(f"{name} must be 2-D (rows, columns), got shape {source.shape}{hint}")
    column_count = source.shape[1]
    if n_columns is not None and column_count != n_columns:
        raise ValueError(f"{name} has {column_count} columns, but the indexed rows have {n_columns}")
    if not column_count or (column_count > MAX_COLUMNS and not has_sparse_source):
        raise ValueError(f"{name} has {column_count} columns; it needs from 1 to {MAX_COLUMNS}")
    if has_sparse_source:
        return _check_sparse_values(sum_duplicates(data.tocsr()), name, n_threads, allow_nan)
    low, high = (
        data.compute_value_range() if on_device else _compute_value_range(source, n_threads, allow_nan)
    )
    if not -MAX_MAGNITUDE <= low <= high <= MAX_MAGNITUDE:
        raise _find_invalid_value(np.asarray(source), name, allow_nan)
    magnitude = max(-low, high)
    if magnitude >= EXACT_INTEGER_BOUND and not on_device:
        check_exact_integers(data, source, name)
    dtype = source.dtype if source.dtype in STORED_DTYPES else _select_stored_dtype(source.dtype, low, high)
    return Table(source, dtype, magnitude)


def sum_duplicates(rows: Array) -> Array:
    """Sum the repeated entries of a CSR matrix in its own dtype, as `toarray` does.

    Parameters
    ----------
    rows : CSR matrix

    Returns
    -------
    CSR matrix
        `rows` itself if it has no duplicates: a precomputed graph is sorted by value, not by column.
    """
    if rows.has_canonical_format:
        return rows
    summed = rows.copy()
    summed.sum_duplicates()
    return summed if summed.nnz < rows.nnz else rows


def check_precomputed(table: Table, name: str) -> None:
    """Reject negative precomputed distances, and warn as scikit-learn does if a graph is not sorted.

    Parameters
    ----------
    table : Table
    name : str
    """
    source = table.source
    values = source.data[:, None] if table.is_sparse else source
    if values.min(initial=0) < 0:
        row, column = np.unravel_index(values.argmin(), values.shape)
        row, column = _locate_entry(source, int(row)) if table.is_sparse else (row, column)
        detail = f". Negative values in data passed to {name} cannot be precomputed distances"
        raise InvalidValueError(name, int(row), int(column), f"has {values.min()}", detail)
    if table.is_sparse and not np.isin(np.flatnonzero(values[1:] < values[:-1]) + 1, source.indptr).all():
        from sklearn.exceptions import EfficiencyWarning

        message = "Precomputed sparse input was not sorted by row values."
        warnings.warn(
            f"{message} sklearn.neighbors.sort_graph_by_row_values sorts it.", EfficiencyWarning, stacklevel=2
        )


def check_fits_metric(table: Table, metric: BaseMetric) -> None:
    """Reject indexed rows whose distances float64 cannot represent.

    Parameters
    ----------
    table : Table
    metric : BaseMetric
    """
    if not isinstance(metric, Metric):
        return
    if 0 < table.magnitude < MIN_MAGNITUDE and (
        metric.is_similarity or metric.metric_type == MetricType.SQEUCLIDEAN
    ):
        raise ValueError(
            f"every value of X is below {MIN_MAGNITUDE:g}, so {metric.name} would underflow; rescale the data"
        )
    if metric.p < 1 and math.log10(table.source.shape[1]) / metric.p > 150:
        raise ValueError(f"p={metric.p} is too small for {table.source.shape[1]} columns: distances overflow")


def check_k(k: int, n_rows: int, exclude_self: bool = False) -> int:
    """Validate the number of neighbours.

    Parameters
    ----------
    k, n_rows : int
    leave_self_out : bool, default=False
        Whether the queries are the indexed rows.

    Returns
    -------
    int
    """
    if type(k) is not int and (not isinstance(k, Integral) or isinstance(k, bool)):
        raise TypeError(f"k must be an integer, not {type(k).__name__}")
    if k < 1:
        raise ValueError(f"k must be at least 1, got {k}")
    if k > n_rows - exclude_self:
        bound = f"less than n_rows={n_rows} in a self-query" if exclude_self else f"at most n_rows={n_rows}"
        raise ValueError(f"k must be {bound}, got k={k}")
    return int(k)


def check_radii(radius: Array, n_queries: int, metric: BaseMetric) -> np.ndarray:
    """Validate the `radius` argument.

    Parameters
    ----------
    radius : float, or array-like of shape (n_queries,)
    n_queries : int
    metric : BaseMetric

    Returns
    -------
    ndarray of float64, of shape (n_queries,)
        Negated for a similarity, as searchers take it.
    """
    radii = _to_numeric(radius, "radius").astype(np.float64)
    if radii.shape not in ((), (n_queries,)):
        raise ValueError(f"radius must be one number or one per query ({n_queries}), got shape {radii.shape}")
    if np.isnan(radii).any():
        raise ValueError("radius is NaN")
    if metric.is_similarity:
        radii = -radii
    elif (radii < 0).any():
        raise ValueError(f"radius cannot be negative, got {radii.min()}")
    return np.full(n_queries, radii)


def _to_numeric(data: Array, name: str) -> np.ndarray:
    if type(data) is not np.ndarray:
        check_no_temporal_columns(data, name)
        try:
            data = map_npy_file(data) if isinstance(data, str | os.PathLike) else data
            data = to_numpy(data)
        except ValueError as error:
            raise ValueError(f"{name} is not a rectangular array of numbers: {error}") from error
        if np.ma.is_masked(data):
            data = np.ma.filled(data.astype(np.float64), np.nan)
        if not isinstance(data, np.memmap):
            data = np.asarray(data)
    if data.dtype.kind == "O":
        return _convert_objects(data, name)
    if data.dtype.kind not in "buif":
        raise TypeError(f"{name} must hold real numbers, not {data.dtype}")
    return data


def _convert_objects(values: np.ndarray, name: str) -> np.ndarray:
    check_no_temporal_columns(values, name)
    try:
        return values.astype(np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        for (row, column), value in np.ndenumerate(values if values.ndim == 2 else values.reshape(-1, 1)):
            try:
                float(value)
            except (TypeError, ValueError, OverflowError):
                raise InvalidValueError(name, row, column, f"has {value!r}", ": not a number") from None
        raise TypeError(f"{name} must hold real numbers: {error}") from error


def _check_sparse_values(rows: Any, name: str, n_threads: int, allow_nan: bool) -> Table:
    try:
        values = check_table(rows.data[:, None], name, n_threads, None, allow_nan)
    except InvalidValueError as error:
        raise InvalidValueError(name, *_locate_entry(rows, error.row), error.problem, error.detail) from None
    return Table(rows, values.dtype, values.magnitude, is_sparse=True)


def _locate_entry(rows: Any, position: int) -> tuple[Any, Any]:
    return np.searchsorted(rows.indptr, position, "right") - 1, rows.indices[position]


def _compute_value_range(source: np.ndarray, n_threads: int, allow_nan: bool) -> tuple[float, float]:
    """Return the minimum and the maximum. A NaN propagates unless it is allowed."""
    if source.size == 0:
        return 0.0, 0.0
    if source.nbytes <= _BLOCK_BYTES and not allow_nan:
        return float(np.minimum.reduce(source, None)), float(np.maximum.reduce(source, None))
    if source.flags.f_contiguous:
        source = source.T
    if source.flags.c_contiguous:
        source = source.reshape(-1, 1)

    def compute_block_range(span: slice) -> tuple[float, float]:
        block = source[span]
        if block.dtype == np.float16:  # NumPy compares half floats one at a time
            block = block.astype(np.float32)
        if allow_nan:
            block = np.where(np.isnan(block), 0, block)
        return float(block.min()), float(block.max())

    blocks = split_range(len(source), _BLOCK_BYTES // source[0].nbytes)
    ranges = np.array(run_tasks(compute_block_range, blocks, n_threads if len(blocks) > 8 else 1))
    return float(ranges.min()), float(ranges.max())


def _find_invalid_value(source: np.ndarray, name: str, allow_nan: bool) -> InvalidValueError:
    for span in split_range(len(source), _BLOCK_BYTES // source[0].nbytes):
        magnitudes, limit = np.abs(source[span]), np.float64(MAX_MAGNITUDE)
        positions = np.argwhere(magnitudes > limit if allow_nan else ~(magnitudes <= limit))
        if len(positions):
            row, column = span.start + positions[0, 0], positions[0, 1]
            break
    value = source[row, column]
    if np.isfinite(value):
        detail = f"; beyond {MAX_MAGNITUDE:g} distances overflow, so rescale the data"
        return InvalidValueError(name, row, column, f"has {value}", detail)
    return InvalidValueError(name, row, column, "contains NaN" if np.isnan(value) else "contains infinity")


def _select_stored_dtype(dtype: np.dtype, low: float, high: float) -> np.dtype:
    """Floats keep their width. Wide integers take the smallest type that holds them exactly."""
    if dtype.kind == "f":
        return np.dtype(f"f{min(dtype.itemsize, 8)}")
    for candidate in STORED_DTYPES[:4]:
        if np.iinfo(candidate).min <= low and high <= np.iinfo(candidate).max:
            return candidate
    return np.dtype(np.float32 if max(-low, high) <= 1 << 24 else np.float64)

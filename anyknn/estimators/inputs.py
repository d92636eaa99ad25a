"""scikit-learn's checks on X and y, with a fast path for plain arrays. The index checks the values."""

import os
import warnings
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.exceptions import DataConversionWarning
from sklearn.utils.validation import check_array, validate_data

from ..backends.runtime import threads
from ..backends.runtime.float_environment import use_default_float_environment
from ..backends.runtime.resources import get_available_memory
from ..core.arrays import Array, check_unmasked, get_namespace, make_exportable, to_numpy, to_unmasked_numpy
from ..core.input_checks import EXACT_INTEGER_BOUND, check_exact_integers, check_no_temporal_columns
from ..core.mappings import find_guards, map_npy_file
from ..core.segments import is_mapped
from ..core.validation import sum_duplicates
from ..preprocessing.arrays import has_array_namespace

_COPY_BLOCK_BYTES = 4 << 20


def check_rows(estimator: Any, X: Array, reset: bool) -> Array:
    """Return X as a 2-D array in its own dtype and library. Set or check the feature names and count."""
    is_plain = type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind in "biuf"
    if is_plain and not hasattr(estimator, "feature_names_in_"):
        if reset:
            estimator.n_features_in_ = X.shape[1]
        if X.shape[1] == estimator.n_features_in_:
            return X if X.dtype.kind == "f" else _check_integers(X, X)
    return _convert_rows(estimator, X, reset)


@use_default_float_environment
def _convert_rows(estimator: Any, X: Array, reset: bool) -> Array:
    if isinstance(X, os.PathLike) or (isinstance(X, str) and X.endswith(".npy")):
        X = map_npy_file(X)
    check_no_temporal_columns(X, "X")
    if isinstance(X, np.ma.MaskedArray) and np.ma.is_masked(X):
        if X.ndim == 2:
            _check_integers(X.filled(0), X.filled(0))
        X = np.ma.filled(X.astype(np.float64), np.nan)
    if has_array_namespace(X):
        if X.ndim != 2 or not X.shape[1] or (reset and not X.shape[0]):
            raise ValueError(f"Expected a 2D array with rows and columns, got shape {tuple(X.shape)}")
        X = make_exportable(X)
        return _check_integers(X, validate_data(estimator, X, reset=reset, skip_check_array=True))
    is_precomputed = estimator.metric == "precomputed"  # for which scikit-learn checks values before shape
    if issparse(X) and is_precomputed and X.format not in ("csr", "csc", "coo", "lil"):
        raise TypeError(
            f"Sparse matrix in {X.format!r} format is not supported due to its handling of explicit zeros"
        )
    rows = validate_data(
        estimator,
        X,
        reset=reset,
        accept_sparse="csr",
        ensure_all_finite=is_precomputed,
        ensure_min_samples=int(reset),
    )
    if issparse(rows):
        rows = sum_duplicates(rows)
        _check_integers(rows.data[:, None], rows.data[:, None], "X.data")
        return rows
    if rows.dtype.kind in "mM":
        raise TypeError(f"X has dtype {rows.dtype}; convert dates and durations to numbers in one unit")
    check_no_temporal_columns(rows, "X")
    return _check_integers(X, rows.astype(np.float64) if rows.dtype.kind == "O" else rows)


def _check_integers(original: Array, rows: Array, name: str = "X") -> Array:
    """Return `rows`, unless `original` has an integer that float64 would round.

    The index checks this too, but it receives only floats after scikit-learn's conversion or after scaling.
    """
    if not isinstance(rows, np.ndarray):
        xp = get_namespace(rows)
        if "int64" in str(rows.dtype) and xp.any(xp.abs(xp.astype(rows, xp.float64)) >= EXACT_INTEGER_BOUND):
            _check_integers(None, to_numpy(rows), name)
    elif rows.itemsize >= 8 and (
        rows.dtype.kind == "f"
        or (
            rows.dtype.kind in "iu"
            and max(-int(rows.min(initial=0)), int(rows.max(initial=0))) > EXACT_INTEGER_BOUND
        )
    ):
        check_exact_integers(original, rows, name)
    return rows


def copy_training_rows(rows: Array, memory_limit: int | None, n_jobs: int | None) -> Array:
    """Return rows that the caller cannot modify. A read-only or oversized memory map is not copied."""
    if issparse(rows):
        return rows.copy()
    if not isinstance(rows, np.ndarray):
        return get_namespace(rows).asarray(rows, copy=True)
    if find_guards([rows]):
        return rows
    if is_mapped(rows, read_only=False) and is_mapped(
        rows, read_only=rows.nbytes <= (memory_limit or get_available_memory()) * 3 // 4
    ):
        return rows
    copy = np.empty(rows.shape, rows.dtype.newbyteorder("="))
    blocks = threads.split_range(len(rows), _COPY_BLOCK_BYTES // rows[0].nbytes)
    thread_count = threads.resolve_thread_count(n_jobs) if len(blocks) > 1 else 1
    threads.run_tasks(lambda block: np.copyto(copy[block], rows[block]), blocks, thread_count)
    return copy


def check_targets(estimator: Any, y: Array, row_count: int, flatten_column: bool) -> np.ndarray:
    """Return y as a NumPy array of one or two dimensions."""
    if y is None:
        name = type(estimator).__name__
        raise ValueError(f"This {name} estimator requires y to be passed, but the target y is None.")
    check_unmasked(y, "y")
    if has_array_namespace(y):
        y = to_numpy(y)
    elif issparse(y):
        y = y.toarray()
    elif hasattr(y, "iloc") and y.ndim == 1:  # check_array would turn pandas' nullable integers into floats
        y = np.asarray(y)
    is_plain = type(y) is np.ndarray and y.ndim == 1
    if not (is_plain and (y.dtype.kind in "biuUS" or (y.dtype.kind == "f" and np.isfinite(y).all()))):
        y = check_array(y, ensure_2d=False, dtype=None, input_name="y", estimator=estimator)
    if not y.ndim or len(y) != row_count:
        counts = [row_count, len(y) if y.ndim else 1]
        raise ValueError(f"Found input variables with inconsistent numbers of samples: {counts}")
    if flatten_column and y.shape[1:] == (1,):
        message = (
            "A column-vector y was passed when a 1d array was expected. Please change the shape of y to "
            "(n_samples,), for example using ravel()."
        )
        warnings.warn(message, DataConversionWarning, stacklevel=4)
        return y[:, 0]
    return y


def check_score_targets(y: Array, sample_weight: Array | None) -> list[Any]:
    """Return the y and sample_weight of a `score` call, on the host."""
    check_unmasked(y, "y")
    check_unmasked(sample_weight, "sample_weight")
    return [to_numpy(values) if has_array_namespace(values) else values for values in (y, sample_weight)]


def check_sample_weight(fit_params: dict[str, Any], row_count: int) -> np.ndarray | None:
    if unknown := set(fit_params) - {"sample_weight"}:
        raise TypeError(f"fit got an unexpected keyword argument {min(unknown)!r}")
    if fit_params.get("sample_weight") is None:
        return None
    weights = np.array(to_unmasked_numpy(fit_params["sample_weight"], "sample_weight"), np.float64)
    if weights.shape not in ((), (row_count,)):
        raise ValueError(f"sample_weight.shape == {weights.shape}, expected {(row_count,)}!")
    weights = np.full(row_count, weights)
    if len(invalid := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise ValueError(
            f"sample_weight must be finite and non-negative, but row {invalid[0]} has {weights[invalid[0]]}"
        )
    return weights

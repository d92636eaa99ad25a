"""Labels, targets and sample weights, checked and encoded on the workers."""

from functools import partial

import dask
import dask.array as da
import numpy as np
import pandas as pd

from ..core.arrays import Array, to_numpy
from ..preprocessing.labels import encode_labels
from .inputs import chunk_rows, fold_chunks, map_chunks, resolve_chunk_sizes


def align_values(values: Array, row_counts: tuple[int, ...], name: str) -> da.Array:
    """Return one value or row of values per row of X, in chunks of `row_counts`. None may be missing."""
    if values is None:
        raise ValueError(f"{name} is required, got None")
    values = resolve_chunk_sizes(values) if dask.is_dask_collection(values) else to_numpy(values)
    if values.ndim not in (1, 2) or len(values) != sum(row_counts):
        raise ValueError(f"X has {sum(row_counts)} rows, but {name} has shape {values.shape}")
    values = chunk_rows(values, max(row_counts)).rechunk({0: row_counts})
    return map_chunks(partial(_check_not_missing, name), values, values.dtype)


def _check_not_missing(name: str, chunk: np.ndarray, first_row: int) -> np.ndarray:
    values = np.ma.getdata(chunk)
    is_invalid = (~np.isfinite(values) if values.dtype.kind == "f" else pd.isna(values)) | np.ma.getmask(
        chunk
    )
    if is_invalid.any():
        raise ValueError(
            f"{name} is missing, masked, NaN or infinite at row {first_row + np.argwhere(is_invalid)[0, 0]}"
        )
    return values


def align_sample_weights(values: Array, row_counts: tuple[int, ...]) -> da.Array:
    weights = align_values(values, row_counts, "sample_weight")
    if weights.ndim != 1:
        raise ValueError(f"sample_weight must be 1-D, got shape {weights.shape}")
    return map_chunks(_check_not_negative, weights.astype(np.float64), np.float64)


def _check_not_negative(chunk: np.ndarray, first_row: int) -> np.ndarray:
    if len(invalid := np.flatnonzero(chunk < 0)):
        raise ValueError(
            f"sample_weight cannot be negative, but row {first_row + invalid[0]} has {chunk[invalid[0]]}"
        )
    return chunk


def find_classes(labels: da.Array) -> np.ndarray:
    return fold_chunks(_find_unique, _merge_unique, np.empty(0), labels)


def _find_unique(labels: np.ndarray) -> np.ndarray:
    # Repeated to suppress the warning about mostly distinct labels, which is meaningless for one chunk.
    distinct = np.unique(labels) if labels.dtype.kind != "O" else pd.unique(labels)
    return encode_labels(np.repeat(distinct, 2))[0] if len(labels) else distinct


def _merge_unique(accumulated: np.ndarray, current: np.ndarray) -> np.ndarray:
    return (
        np.union1d(accumulated, current)
        if len(accumulated) and len(current)
        else max(accumulated, current, key=len)
    )


def encode_by_classes(labels: da.Array, classes: np.ndarray) -> da.Array:
    return map_chunks(partial(_encode_chunk, classes), labels, np.int32)


def _encode_chunk(classes: np.ndarray, chunk: np.ndarray, first_row: int) -> np.ndarray:
    result = (
        pd.Index(classes).get_indexer(chunk) if classes.dtype.kind == "O" else classes.searchsorted(chunk)
    )
    return result.astype(np.int32)


def sum_by_class(codes: da.Array, weights: da.Array | None, class_count: int) -> np.ndarray:
    """Return each class's row count or weight total. Weights are summed in row order, as on one machine."""
    if weights is None:
        return da.bincount(codes, minlength=class_count).compute().astype(np.float64)
    return fold_chunks(lambda *chunks: chunks, _add_weights, np.zeros(class_count), codes, weights)


def _add_weights(totals: np.ndarray, chunk: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    return np.bincount(np.r_[np.arange(len(totals)), chunk[0]], np.r_[totals, chunk[1]])


def pack_records(values: da.Array, weights: da.Array | None) -> da.Array:
    """Return one record per row, with the field "value" and, if there are weights, "weight"."""
    fields = {"value": values} if weights is None else {"value": values, "weight": weights}
    dtype = np.dtype([(name, array.dtype, array.shape[1:]) for name, array in fields.items()])

    def pack_chunks(*chunks: np.ndarray) -> np.ndarray:
        records = np.empty(len(chunks[0]), dtype)
        for name, chunk in zip(dtype.names or (), chunks, strict=True):
            records[name] = chunk
        return records

    pairs = [item for array in fields.values() for item in (array, "ij"[: array.ndim])]
    return da.blockwise(
        pack_chunks, "i", *pairs, concatenate=True, align_arrays=False, meta=np.empty(0, dtype)
    )

"""The worker tasks of a search: searching one shard, and merging the results of several.

Neighbours are (queries, k) arrays of records, so that each one's target stays with it through the merges and
no worker needs all the targets.
"""

import threading
from contextlib import suppress
from copy import copy
from typing import Any, NamedTuple

import numpy as np
from distributed import get_worker

from ..backends.base import KnnResult
from ..backends.merge import exclude_self_from_knn
from ..backends.metrics import BaseMetric, is_sparse
from ..backends.runtime.float_environment import use_default_float_environment
from ..core.arrays import Array
from ..core.errors import InvalidValueError
from ..core.validation import check_precomputed, check_table
from ..index import Index
from ..preprocessing.arrays import concatenate_rows


class IndexOptions(NamedTuple):
    metric: BaseMetric
    """Already fitted, so that no shard learns parameters from its own rows."""
    backend: str
    n_jobs: int


def get_record_dtype(targets: Array | None) -> np.dtype:
    fields: list[Any] = [("distance", np.float64), ("index", np.int64)]
    return np.dtype(fields if targets is None else [*fields, ("target", targets.dtype, targets.shape[1:])])


def get_worker_memory_limit() -> int | None:
    """Return this worker's memory limit, if it has one."""
    with suppress(ValueError):  # Dask's local schedulers have no workers
        return get_worker().memory_manager.memory_limit
    return None


@use_default_float_environment
def check_chunk(chunk: Array, name: str, first_row: int, metric: BaseMetric) -> Array:
    """Return `chunk` as a numeric array or CSR matrix. An error has the global row index."""
    try:
        table = check_table(chunk, name, 1, allow_nan=metric.allows_nan)
        if metric.is_precomputed:
            check_precomputed(table, name)
    except InvalidValueError as error:
        raise error.shift_rows(first_row) from None
    return table.source


class Shard:
    """Consecutive training rows. The worker that holds them builds their index once, for its own hardware."""

    def __init__(
        self, rows: Array, targets: np.ndarray | None, first_row: int, options: IndexOptions
    ) -> None:
        self.rows, self.targets, self.first_row, self.options = rows, targets, first_row, options
        self._index: Index | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        rows = self.rows if is_sparse(self.rows) else np.asarray(self.rows)
        return Shard, (rows, self.targets, self.first_row, self.options)

    def __sizeof__(self) -> int:
        """Dask uses this when it schedules tasks, and so sends queries to a shard, not the reverse."""
        rows = self.rows
        row_bytes = (
            rows.data.nbytes + rows.indices.nbytes + rows.indptr.nbytes if is_sparse(rows) else rows.nbytes
        )
        return row_bytes + (0 if self.targets is None else self.targets.nbytes)

    def search_knn(self, queries: Array, k: int) -> np.ndarray:
        with self._lock:
            if self._index is None:
                limit = get_worker_memory_limit()
                self._index = Index(self.rows, **self.options._asdict(), memory_limit=limit, copy=False)
        distances, indices = self._index.query(queries, min(k, self._index.n_rows))
        records = np.empty(indices.shape, get_record_dtype(self.targets))
        records["distance"], records["index"] = distances, indices + self.first_row
        if self.targets is not None:
            records["target"] = self.targets[indices]
        return records


@use_default_float_environment
def make_shard(
    chunks: list[Array], targets: list[np.ndarray], *, first_rows: list[int], options: IndexOptions
) -> list[Shard]:
    """Return one partition of a bag of shards."""
    for chunk, first_row in zip(targets, first_rows, strict=False):
        if isinstance(chunk, np.ma.MaskedArray) and np.ma.is_masked(chunk):
            row = first_row + np.argwhere(chunk.mask)[0, 0]
            raise ValueError(f"targets is masked at row {row}; drop or fill the masked rows")
    pairs = zip(chunks, first_rows, strict=True)
    rows = concatenate_rows(
        [check_chunk(chunk, "X", first_row, options.metric) for chunk, first_row in pairs]
    )
    return [Shard(rows, concatenate_rows(targets) if targets else None, first_rows[0], options)]


def replicate_shard(partition: list[Shard]) -> list[Shard]:
    """Return the same rows under a separate key, which Dask does not drop as a redundant replica."""
    return [copy(partition[0])]


def slice_shard(partition: list[Shard], start: int, stop: int) -> Array:
    return partition[0].rows[start:stop]


def slice_queries(chunk: Array, *, row_slice: slice, first_row: int, metric: BaseMetric) -> Array:
    rows = (chunk.tocsr() if is_sparse(chunk) else chunk)[row_slice]
    return check_chunk(rows, "queries", first_row, metric)


def search_shard(partition: list[Shard], queries: Array, *, k: int) -> np.ndarray:
    return partition[0].search_knn(queries, k)


@use_default_float_environment
def merge_shards(results: list[np.ndarray], *, k: int, largest_first: bool) -> np.ndarray:
    """Return the k nearest of the results of consecutive shards. NaN distances come last."""
    records = np.concatenate(results, axis=1)
    keys = -records["distance"] if largest_first else records["distance"]
    # Records with equal distances are already in index order, which a stable sort keeps.
    return np.take_along_axis(records, keys.argsort(axis=1, kind="stable")[:, :k], axis=1)


def exclude_self(records: np.ndarray, *, first_row: int) -> np.ndarray:
    is_self = records["index"] == first_row + np.arange(len(records))[:, None]
    self_ranks = np.where(is_self.any(axis=1), is_self.argmax(axis=1), -1)
    ranks = KnnResult(records["distance"].copy(), np.tile(np.arange(records.shape[1]), (len(records), 1)))
    return np.take_along_axis(records, exclude_self_from_knn(ranks, self_ranks).indices, axis=1)

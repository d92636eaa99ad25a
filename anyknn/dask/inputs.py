"""Converting input to Dask arrays whose chunks have whole rows and known lengths."""

import os
import platform
from collections.abc import Callable
from copy import copy
from functools import partial
from itertools import accumulate
from typing import Any
from uuid import uuid4

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from scipy.sparse import csr_array

from ..backends.metrics import BaseMetric, is_sparse
from ..core.arrays import Array
from ..core.input_checks import EXACT_INTEGER_BOUND, check_no_temporal_columns
from ..core.validation import check_table

_INDEX_BYTES = 4  # of one column index or row pointer in a CSR matrix


def get_file_signature(path: str | os.PathLike) -> tuple[int, ...]:
    """Return a value that changes when the file is replaced or written. Comparable on one host only."""
    status = os.stat(path)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class _NpyFile:
    """A proxy for a file in the task graph, so that workers map their own rows of it."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = os.path.abspath(path)
        self._host, self._signature = platform.node(), get_file_signature(self.path)
        mapped = np.load(self.path, mmap_mode="r")
        self.shape, self.ndim, self.dtype = mapped.shape, mapped.ndim, mapped.dtype

    def __getitem__(self, selection: Any) -> np.ndarray:
        mapped = np.load(self.path, mmap_mode="r")
        # Another host may hold a copy, which has its own signature.
        is_changed = platform.node() == self._host and get_file_signature(self.path) != self._signature
        if is_changed or (mapped.shape, mapped.dtype) != (self.shape, self.dtype):
            raise ValueError(
                f"{self.path} changed after it was opened, or differs between hosts; "
                "repeat the call that received this path"
            )
        return mapped[selection]


def is_dask_frame(data: Array) -> bool:
    """Whether `data` is a Dask DataFrame or Series."""
    return hasattr(data, "to_dask_array")


def convert_partition(partition: Any) -> np.ndarray:
    """Dask's own conversion leaves pandas' nullable and text columns as pandas arrays."""
    values = partition.to_numpy()
    is_promoted = (
        values.ndim == 2 and values.dtype.kind == "f" and any(t.kind in "iu" for t in partition.dtypes)
    )
    if is_promoted and (np.abs(values) >= np.float64(EXACT_INTEGER_BOUND)).any():
        return partition.astype(object).to_numpy()  # keeps the integers, for `check_table` to compare
    return values


def resolve_chunk_sizes(data: Array) -> da.Array:
    """Return a Dask array or DataFrame as an array. Unknown chunk sizes are computed now, on the workers."""
    if not isinstance(data, da.Array):
        template = convert_partition(data._meta)
        data = data.map_partitions(convert_partition, meta=template)
    return data.copy().compute_chunk_sizes() if np.isnan(data.shape).any() else data


def check_rows(data: Array, name: str, metric: BaseMetric, n_columns: int | None = None) -> Array:
    """Return `data` with a known shape and dtype. Values outside this process are checked when they load."""
    if isinstance(data, str | os.PathLike):
        data = _NpyFile(data)
    elif dask.is_dask_collection(data):
        check_no_temporal_columns(data, name)
        data = resolve_chunk_sizes(data)
    else:
        return check_table(data, name, 1, n_columns, metric.allows_nan).source
    if data.ndim != 2:
        raise ValueError(f"{name} must be 2-D (rows, columns), got shape {data.shape}")
    check_table(make_zero_rows(data, 0), name, 1, n_columns)
    return data


def has_sparse_rows(data: Array) -> bool:
    return is_sparse(getattr(data, "_meta", data))


def make_zero_rows(data: Array, row_count: int) -> Array:
    """Return local rows of zeros with the column count, dtype and sparsity of `data`."""
    shape = (row_count, data.shape[1])
    return csr_array(shape, dtype=data.dtype) if has_sparse_rows(data) else np.zeros(shape, data.dtype)


def chunk_rows(data: Array, row_count: int) -> da.Array:
    """A Dask array keeps its own chunks of rows; anything else is split into chunks of `row_count`."""
    others = dict.fromkeys(range(1, data.ndim), -1)
    if isinstance(data, da.Array):
        return data.rechunk(others)
    chunks = {0: max(1, row_count), **others}
    if is_sparse(data):  # Dask copies a NumPy array itself
        return da.from_array(data.copy(), chunks, name=False, asarray=False, meta=data[:0, :0])
    return da.from_array(data, chunks, name=False, meta=np.empty((0,) * data.ndim, data.dtype))


def map_chunks(
    function: Callable[[Array, int], Array], array: da.Array, dtype: Any, is_sparse_result: bool = False
) -> da.Array:
    """Apply `function(chunk, index of its first row)`, which keeps the shape, to each chunk."""
    first_rows = da.from_array(np.array([0, *accumulate(array.chunks[0])][:-1]), 1)
    axes = "ij"[: array.ndim]
    return da.blockwise(
        lambda chunk, first_row: function(chunk, int(first_row[0])),
        axes,
        *(array, axes, first_rows, "i"),
        align_arrays=False,
        adjust_chunks={"i": array.chunks[0]},
        meta=csr_array((0, 0), dtype=dtype) if is_sparse_result else np.empty((0,) * array.ndim, dtype),
    )


def fold_chunks(
    summarize: Callable[..., Any], combine: Callable[[Any, Any], Any], initial: Any, *arrays: da.Array
) -> Any:
    """Summarize the chunks in parallel, then combine the summaries strictly in order, all on the workers."""
    summary, total = make_task_name("summary"), make_task_name("total")
    count = arrays[0].numblocks[0]
    graph: dict[Any, Any] = {(total, 0): (partial(copy, initial),)}
    for chunk in range(count):
        graph[summary, chunk] = (summarize, *(get_chunk_key(array, chunk) for array in arrays))
        graph[total, chunk + 1] = (combine, (total, chunk), (summary, chunk))
    return Delayed(
        (total, count), HighLevelGraph.from_collections(total, graph, arrays), layer=total
    ).compute()


def get_chunk_key(array: da.Array, chunk: int) -> tuple:
    return (array.name, chunk) + (0,) * (array.ndim - 1)


def make_task_name(step: str) -> str:
    return f"anyknn_{step}-{uuid4().hex}"


def get_row_bytes(data: Array) -> int:
    """Return the mean size of a row. That of a sparse Dask array is estimated from its largest chunk."""
    if not has_sparse_rows(data):
        return data.shape[1] * data.dtype.itemsize
    if not isinstance(data, da.Array):
        return _INDEX_BYTES + data.nnz * (data.dtype.itemsize + _INDEX_BYTES) // max(1, data.shape[0])
    chunks = chunk_rows(data, 0).to_delayed().ravel()
    return dask.delayed(get_row_bytes)(chunks[np.argmax(data.chunks[0])]).compute()

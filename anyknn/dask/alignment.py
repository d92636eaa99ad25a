"""Pair X, y and sample_weight row by row, although a shuffle's row order differs between evaluations.

Dask optimizes each collection separately. Its disk shuffle keeps rows in arrival order, and the selected
columns decide how Parquet files are fused into partitions and hence which join algorithm runs.
"""

import re
from typing import Any

import dask
import dask.array as da
import numpy as np

from ..core.arrays import Array
from .inputs import convert_partition, is_dask_frame

# Intermediate tasks only, which a persisted collection no longer has. Unlike a DataFrame's expression,
# task keys survive conversion to an array or to delayed objects.
_SHUFFLE_TASK = re.compile(r"zpartd-|(shuffle|hash-join)-transfer-|inter-broadcastjoin-|split-.*shuffle-")
PERSIST_REMEDY = "call `frame = frame.persist()` after the merge, sort or shuffle, and then select columns"


def is_shuffled(data: Array) -> bool:
    """Whether every evaluation of `data` runs a shuffle or a join, so that its row order is undefined."""
    if not dask.is_dask_collection(data):
        return False
    names = {key[0] if isinstance(key, tuple) else key for key in data.__dask_graph__()}
    return any(_SHUFFLE_TASK.search(str(name)) for name in names)


def check_row_order(data: Array, name: str, purpose: str) -> None:
    """Refuse `data` if its row order, which is needed for `purpose`, is undefined."""
    if is_shuffled(data):
        raise ValueError(
            f"{name} comes from a Dask shuffle or join, whose row order differs between evaluations, "
            f"so {purpose}; {PERSIST_REMEDY}"
        )


def align_rows(**inputs: Array | None) -> list[Array | None]:
    """Return the inputs in a form that is safe to pair by position, in the order given.

    Columns of one Dask DataFrame are evaluated once, together, and returned as arrays over the persisted
    result. Any other combination is returned unchanged, and each member must have a defined row order.
    """
    given = {name: data for name, data in inputs.items() if data is not None}
    if len(given) > 1 and _share_partitions(list(given.values())):
        arrays = dict(zip(given, _persist_together(list(given.values())), strict=True))
        return [arrays.get(name) for name in inputs]
    for name, data in given.items():
        if others := " and ".join(other for other in given if other != name):
            purpose = f"it can be paired with {others} only if all are columns of the same Dask DataFrame"
            check_row_order(data, name, purpose)
    return list(inputs.values())


def _share_partitions(inputs: list[Array]) -> bool:
    if not all(map(is_dask_frame, inputs)):
        return False
    from dask.dataframe.dask_expr._expr import are_co_aligned  # a search of arrays does not import pandas

    return len({frame.npartitions for frame in inputs}) == 1 and are_co_aligned(
        *(frame.expr for frame in inputs)
    )


def _persist_together(frames: list[Any]) -> list[da.Array]:
    meta = np.empty(0, object)
    bundles = (
        frames[0]
        .map_partitions(
            _bundle_partitions, *frames[1:], meta=meta, enforce_metadata=False, align_dataframes=False
        )
        .persist()
    )
    row_counts = bundles.map_blocks(_count_rows, meta=np.empty(0, np.int64)).compute()
    arrays = []
    for position, frame in enumerate(frames):
        template = convert_partition(frame._meta)
        axes = "ij"[: template.ndim]
        arrays.append(
            da.blockwise(
                _unbundle_partition,
                axes,
                *(bundles, "i", position, None),
                new_axes=dict(zip(axes[1:], template.shape[1:], strict=True)),
                adjust_chunks={"i": tuple(row_counts[position :: len(frames)].tolist())},
                meta=template,
            )
        )
    return arrays


def _bundle_partitions(*partitions: Any) -> np.ndarray:
    return np.fromiter(map(convert_partition, partitions), object, len(partitions))


def _count_rows(bundle: np.ndarray) -> np.ndarray:
    return np.array([len(values) for values in bundle], np.int64)


def _unbundle_partition(bundle: np.ndarray, position: int) -> np.ndarray:
    return bundle[position]

"""Column statistics computed on the workers, with the same bits as on one machine.

The last bit matters: on data with ties it decides which neighbour is nearer.
"""

from collections.abc import Callable
from functools import partial

import dask
import dask.array as da
import numpy as np

from ..backends.metrics import BaseMetric, is_sparse
from ..core.arrays import Array
from ..preprocessing.columns import RUN_LENGTH, ColumnReducer, Statistics, sum_runs
from ..preprocessing.scaling import Scaling
from .inputs import fold_chunks, get_row_bytes, has_sparse_rows, map_chunks
from .tasks import check_chunk

CHUNK_VALUES = 1 << 23


class DaskColumnReducer(ColumnReducer):
    def __init__(self, rows: da.Array, metric: BaseMetric) -> None:
        convert = partial(_convert_to_float64, metric)
        super().__init__(map_chunks(convert, rows, np.float64, has_sparse_rows(rows)))

    def compute_min_and_range(self) -> Statistics:
        low, high = fold_chunks(_find_extremes, _merge_extremes, [], self.rows)
        return low, high - low

    def sum_columns(self, term: Callable[..., Array], *parameters: np.ndarray) -> np.ndarray:
        """Sum the runs in parallel, and then the run sums in order."""
        row_count = RUN_LENGTH * max(1, CHUNK_VALUES // (RUN_LENGTH * self.rows.shape[1]))
        return fold_chunks(
            lambda chunk: sum_runs(term(chunk, *parameters)),
            lambda total, run_sums: sum(run_sums, total),
            0,
            self.rows.rechunk({0: row_count}),
        )

    def map_columns(self, function: Callable[[Array], Statistics]) -> Statistics:
        column_bytes = get_row_bytes(self.rows) * len(self.rows) / self.rows.shape[1]
        column_count = max(1, int(8 * CHUNK_VALUES / column_bytes))
        blocks = self.rows.rechunk((-1, column_count)).to_delayed().ravel()
        offsets, spreads = zip(*dask.compute(*map(dask.delayed(function), blocks)), strict=True)
        return np.concatenate(offsets), np.concatenate(spreads)


def scale_rows(scaling: Scaling, rows: da.Array, name: str, metric: BaseMetric) -> da.Array:
    def scale_chunk(chunk: Array, first_row: int) -> Array:
        return scaling.apply(check_chunk(chunk, name, first_row, metric))

    return map_chunks(scale_chunk, rows, np.float64, has_sparse_rows(rows) and not scaling.offset.any())


def _convert_to_float64(metric: BaseMetric, chunk: Array, first_row: int) -> Array:
    rows = check_chunk(chunk, "X", first_row, metric)
    return rows.astype(np.float64) if is_sparse(rows) else np.ascontiguousarray(rows, np.float64)


def _find_extremes(rows: np.ndarray) -> list[np.ndarray]:
    return [rows.min(axis=0), rows.max(axis=0)] if len(rows) else []


def _merge_extremes(accumulated: list[np.ndarray], current: list[np.ndarray]) -> list[np.ndarray]:
    return _find_extremes(np.array(accumulated + current))

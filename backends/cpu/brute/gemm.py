"""Float32 products of many rows with a small matrix, on the filters' own register tile.

Unlike BLAS, this reads any dtype in place, centers as it reads, and leaves no threads spinning afterwards.
"""

import numpy as np

from ...runtime import threads
from ...runtime.batching import ceil_div
from .. import refine, workspace
from ..filters import QUERY_TERM_COUNT, ROW_TERM_COUNT, THRESHOLD, FilterType
from ..jit import compile_kernel
from ..simd import vectors as vec
from ..simd.memory import advance, allocate, cast_pointer, to_pointers
from ..simd.tile import run_tile
from . import bounds
from .bounds import QuantizerParams
from .pack import PANEL_ROWS
from .scan_state import TILE_QUERIES

_FLOAT_DOT = int(FilterType.FLOAT_DOT)
_PRODUCTS_PER_TASK = 1 << 25
_MIN_TASK_ROWS, _MAX_TASK_ROWS = 4 * TILE_QUERIES, 2048


class MatrixMultiplier:
    """Multiplies rows, transformed by `params`, by the transpose of `matrix`."""

    def __init__(self, params: QuantizerParams, matrix: np.ndarray) -> None:
        self.params, (self._n_outputs, n_columns) = params, matrix.shape
        n_panels = ceil_div(self._n_outputs, PANEL_ROWS)
        padded = np.zeros((n_panels * PANEL_ROWS, n_columns + ROW_TERM_COUNT), np.float32)
        padded[: self._n_outputs, :n_columns] = matrix
        self._panels = workspace.allocate_aligned(padded.size, np.float32).reshape(n_panels, -1, PANEL_ROWS)
        self._panels[:] = padded.reshape(n_panels, PANEL_ROWS, -1).transpose(0, 2, 1)

    def split_rows(self, n_rows: int) -> list[slice]:
        task_rows = max(_MIN_TASK_ROWS, min(_PRODUCTS_PER_TASK // self._panels.size, _MAX_TASK_ROWS))
        return threads.split_range(n_rows, task_rows)

    def multiply_rows(
        self, source: refine.RowSource, row_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (rows, len(matrix)) products, and the norm of each transformed row."""
        products = np.empty((len(row_indices), len(self._panels) * PANEL_ROWS), np.float32)
        norms = np.empty(len(row_indices))
        workspace.run_kernel(_multiply_rows, source, row_indices, self.params, self._panels, products, norms)
        return products[:, : self._n_outputs], norms


@compile_kernel
def _multiply_rows(
    arena: np.ndarray,
    source: refine.RowSource,
    row_indices: np.ndarray,
    params_arrays: QuantizerParams,
    panels_array: np.ndarray,
    products: np.ndarray,
    norms: np.ndarray,
) -> int:
    (params, panels, out), n_columns = to_pointers((params_arrays, panels_array, products)), source.n_columns
    point, cursor = workspace.allocate_point(workspace.get_base_address(arena), n_columns, np.float64)
    transformed, cursor = workspace.allocate_point(cursor, n_columns, np.float32)
    tile, cursor = allocate(cursor, (n_columns + QUERY_TERM_COUNT) * TILE_QUERIES, np.float32)
    log_sums, cursor = allocate(cursor, (TILE_QUERIES + 1) * PANEL_ROWS, np.float32)
    log_headers, cursor = allocate(cursor, (TILE_QUERIES + 1) * 2, np.int64)
    if workspace.get_resize_request(arena, cursor):
        return workspace.get_resize_request(arena, cursor)
    workspace.clear_padding(point, n_columns)
    for i in range((n_columns + QUERY_TERM_COUNT) * TILE_QUERIES):
        tile[i] = -np.inf if i // TILE_QUERIES == n_columns + THRESHOLD else 0  # so that every sum is logged
    for start in range(0, len(row_indices), TILE_QUERIES):
        count = min(TILE_QUERIES, len(row_indices) - start)
        for i in range(count):
            refine.read_point(source, row_indices[start + i], point)
            refine.prefetch_row(source, row_indices[min(start + i + TILE_QUERIES, len(row_indices) - 1)])
            norms[start + i] = bounds.transform_point(params, 0, point, bounds.MAX_COORDINATE, transformed)[1]
            for column in range(n_columns):
                tile[column * TILE_QUERIES + i] = transformed[column]
        for panel_index in range(len(panels_array)):
            panel = cast_pointer(
                advance(panels, panel_index * (n_columns + ROW_TERM_COUNT) * PANEL_ROWS), np.int32
            )
            run_tile(_FLOAT_DOT, panel, tile, n_columns, 2.0, log_sums, log_headers, 0, 0)
            for i in range(count):
                sums = vec.load(log_sums, i * PANEL_ROWS, PANEL_ROWS)
                vec.store(out, (start + i) * products.shape[1] + panel_index * PANEL_ROWS, sums)
    return 0

"""The last stage of the cascade: every pair in float64. It packs nothing, so it suits few queries."""

from typing import NamedTuple

import numpy as np

from ...metrics import MetricType
from .. import costs, refine, topk, workspace
from ..jit import Pointer, compile_inline, compile_kernel
from ..simd import vectors as vec
from ..simd.memory import advance, allocate, to_pointers

_MAX_CHUNK_ROWS = 512
_MAX_CHUNK_VALUES = 1 << 15  # of rows: they stay in the cache while every query passes over them
_COLUMN_STRIDE = _MAX_CHUNK_ROWS + 8  # not a power of two, which would map every column to one cache set
_STRIP_ROWS = 32
_MIN_REFINE_COUNT = 8

_should_prefilter = compile_inline(costs.should_prefilter)


class DirectTask(NamedTuple):
    metric_type: int
    row_start: int
    row_stop: int
    resume: bool


@compile_inline
def _get_chunk_rows(n_columns: int) -> int:
    return max(_STRIP_ROWS, min(_MAX_CHUNK_ROWS, _MAX_CHUNK_VALUES // n_columns // _STRIP_ROWS * _STRIP_ROWS))


@compile_inline
def _prefilter_strip(
    metric_type: int, columns: Pointer, point: Pointer, n_columns: int, threshold: float
) -> int:
    """Return the bitmask of the rows in a transposed strip that may be within `threshold`.

    A narrow row would leave most lanes idle. This is the exact arithmetic in another order, and the pruning
    radius allows for far more error than that causes.
    """
    sums, radius = vec.splat(0.0, _STRIP_ROWS), refine.get_pruning_radius(metric_type, threshold)
    if metric_type == MetricType.MANHATTAN:
        for column in range(n_columns):
            sums += vec.absolute(vec.load(columns, column * _COLUMN_STRIDE, _STRIP_ROWS) - point[column])
    elif metric_type == MetricType.CHEBYSHEV:
        for column in range(n_columns):
            differences = vec.load(columns, column * _COLUMN_STRIDE, _STRIP_ROWS) - point[column]
            sums = vec.maximum(sums, vec.absolute(differences))
    else:
        for column in range(n_columns):
            differences = vec.load(columns, column * _COLUMN_STRIDE, _STRIP_ROWS) - point[column]
            sums = vec.multiply_add(differences, differences, sums)
        radius = radius * radius + refine.UNDERFLOW_ERROR
    return vec.to_bitmask(sums <= radius)


@compile_kernel
def scan_rows(
    arena: np.ndarray,
    rows: refine.RowSource,
    queries: refine.RowSource,
    query_indices: np.ndarray,
    task: DirectTask,
    out_arrays: topk.ResultBuffers,
) -> int:
    out, n_columns, metric_type = to_pointers(out_arrays), rows.n_columns, task.metric_type
    use_prefilter = _should_prefilter(metric_type, n_columns, len(query_indices))
    slots, cursor = topk.allocate_slots(workspace.get_base_address(arena), out.k, len(query_indices))
    point, cursor = workspace.allocate_point(cursor, n_columns, np.float64)
    candidates, cursor = allocate(cursor, _MAX_CHUNK_ROWS + _STRIP_ROWS, np.int32)
    distances, cursor = allocate(cursor, _MAX_CHUNK_ROWS, np.float64)
    # A product rather than a second conditional, for which LLVM generates longer code.
    columns, cursor = allocate(cursor, n_columns * _COLUMN_STRIDE * use_prefilter, np.float64)
    strip_size = n_columns * _STRIP_ROWS + refine.LANES if use_prefilter else 0
    strip_points, cursor = workspace.allocate_point(cursor, strip_size, np.float64)
    if workspace.get_resize_request(arena, cursor):
        return workspace.get_resize_request(arena, cursor)
    for slot, query in enumerate(query_indices):
        topk.begin_query(topk.get_slot(slots, slot, out.k), out, query, task.resume)
    for start in range(task.row_start, task.row_stop, _get_chunk_rows(n_columns)):
        row_count = min(_get_chunk_rows(n_columns), task.row_stop - start)
        for strip in range(0, row_count if use_prefilter else 0, _STRIP_ROWS):
            refine.read_points(
                rows,
                start + strip,
                min(_STRIP_ROWS, row_count - strip),
                metric_type == MetricType.COSINE,
                strip_points,
            )
            for column in range(n_columns):
                for i in range(_STRIP_ROWS):
                    columns[column * _COLUMN_STRIDE + strip + i] = strip_points[i * n_columns + column]
        for slot, query in enumerate(query_indices):
            top = topk.get_slot(slots, slot, out.k)
            refine.read_point(queries, query, point)
            count = 0
            for strip in range(0, row_count, _STRIP_ROWS):
                mask = (1 << min(_STRIP_ROWS, row_count - strip)) - 1
                if use_prefilter:
                    mask &= _prefilter_strip(
                        metric_type, advance(columns, strip), point, n_columns, top.distances[0]
                    )
                if mask:
                    row_indices = vec.iota(np.int32, _STRIP_ROWS) + (start + strip)
                    count = vec.compress_store(candidates, count, row_indices, mask)
                if count and (
                    (use_prefilter and count >= _MIN_REFINE_COUNT) or strip + _STRIP_ROWS >= row_count
                ):
                    refine.compute_distances(rows, point, candidates, count, distances)
                    for i in range(count):
                        if distances[i] <= top.distances[0]:
                            topk.add_result(top, out, query, distances[i], np.int64(candidates[i]))
                    count = 0
    for slot, query in enumerate(query_indices):
        topk.end_query(topk.get_slot(slots, slot, out.k), out, query)
    return 0


@compile_kernel
def fill_distance_tile(
    arena: np.ndarray,
    rows: refine.RowSource,
    queries: refine.RowSource,
    tile: tuple[int, ...],
    matrix: np.ndarray,
) -> int:
    """Write one tile of the distance matrix, given as (query start, query stop, row start, row stop)."""
    (out,), chunk_rows = to_pointers((matrix,)), _get_chunk_rows(rows.n_columns)
    point, cursor = workspace.allocate_point(workspace.get_base_address(arena), rows.n_columns, np.float64)
    row_indices, cursor = allocate(cursor, _MAX_CHUNK_ROWS, np.int32)
    if workspace.get_resize_request(arena, cursor):
        return workspace.get_resize_request(arena, cursor)
    for start in range(tile[2], tile[3], chunk_rows):
        count = min(chunk_rows, tile[3] - start)
        for i in range(count):
            row_indices[i] = start + i
        for query in range(tile[0], tile[1]):
            refine.read_point(queries, query, point)
            refine.compute_distances(
                rows, point, row_indices, count, advance(out, query * matrix.shape[1] + start)
            )
    return 0

"""The state of one scan task: a batch of queries, each in a slot, and the tiles that encode them."""

from typing import NamedTuple

import numpy as np

from .. import arch, refine, topk, workspace
from ..filters import QUERY_TERM_COUNT
from ..jit import Pointer, compile_inline
from ..simd.memory import advance, allocate, cast_pointer
from .bounds import CodeTerms, QuantizerParams
from .pack import PANEL_ROWS, FilterInput, PackedBlock
from .sq8 import SQ8Codes

TILE_QUERIES = arch.get_host_arch().tile_queries
LOG_FLUSH_LENGTH = 12
CODE_TERM_COUNT = len(CodeTerms._fields)
ABORTED = -1
# The threshold modes, from the safest. See reservoir.py.
EXACT_THRESHOLD, ESTIMATED_THRESHOLD, EXTRAPOLATED_THRESHOLD = range(3)


class QueryBatch(NamedTuple):
    """The arrays are indexed by slot."""

    query_indices: np.ndarray
    input_indices: np.ndarray
    """The query's row in `ScanTask.filter_input`."""
    assigned_clusters: np.ndarray
    """The cluster to search first."""
    false_positive_counts: np.ndarray
    """Output: the candidates that refinement rejected, or ABORTED if they exceed `max_false_positives`."""
    size: int
    max_false_positives: int
    threshold_mode: int
    partition: int
    partition_count: int
    """This task scans one of `partition_count` equal partitions of every cluster."""
    resume: bool


class ScanTask(NamedTuple):
    rows: refine.RowSource
    queries: refine.RowSource
    filter_input: FilterInput
    """The queries as the filter reads them."""
    params: QuantizerParams
    block: PackedBlock
    sq8_codes: SQ8Codes
    batch: QueryBatch
    out: topk.ResultBuffers


class QuerySlots(NamedTuple):
    """The pointers are indexed by slot."""

    top: topk.TopK
    is_active: Pointer
    reservoir_sizes: Pointer
    shrink_sizes: Pointer
    """The size at which the reservoir next shrinks."""
    estimated_thresholds: Pointer
    error_bounds: Pointer
    """A decaying maximum of the error bounds of recent candidates."""
    capacity: int
    lower_bounds: Pointer
    candidates: Pointer
    """With `lower_bounds`: the reservoirs, at a stride of `capacity`."""


class ScanBuffers(NamedTuple):
    slots: QuerySlots
    tiles: Pointer
    tile_slots: Pointer
    code_terms: Pointer
    """With `tile_slots`: the slot and `CodeTerms` of each encoded query, by its position in the tiles."""
    selected_rows: Pointer
    distances: Pointer
    log_sums: Pointer
    log_headers: Pointer
    query_point: Pointer
    input_point: Pointer
    transformed_point: Pointer
    sq8_point: Pointer


def get_reservoir_capacity(k: int) -> int:
    """Return an odd number of cache lines of float32, so that the reservoirs spread over the cache's sets."""
    return (1024 + 6 * k) // 32 * 32 + 16


_get_reservoir_capacity = compile_inline(get_reservoir_capacity)


@compile_inline
def allocate_buffers(cursor: int, task: ScanTask) -> tuple[ScanBuffers, int]:
    slot_count, capacity = task.batch.size, _get_reservoir_capacity(task.out.k)
    position_count = task.batch.size + TILE_QUERIES
    top, cursor = topk.allocate_slots(cursor, task.out.k, slot_count)
    is_active, cursor = allocate(cursor, slot_count, np.uint8)
    sizes, cursor = allocate(cursor, 2 * slot_count, np.int64)
    thresholds, cursor = allocate(cursor, 2 * slot_count, np.float32)
    lower_bounds, cursor = allocate(cursor, slot_count * capacity, np.float32)
    candidates, cursor = allocate(cursor, slot_count * capacity, np.int32)
    tiles, cursor = allocate(cursor, position_count * (task.params.word_count + QUERY_TERM_COUNT), np.int32)
    tile_slots, cursor = allocate(cursor, position_count, np.int64)
    code_terms, cursor = allocate(cursor, CODE_TERM_COUNT * position_count, np.float64)
    selected_rows, cursor = allocate(cursor, capacity, np.int32)
    distances, cursor = allocate(cursor, capacity, np.float64)
    log_sums, cursor = allocate(cursor, (LOG_FLUSH_LENGTH + TILE_QUERIES) * PANEL_ROWS, np.float32)
    log_headers, cursor = allocate(cursor, (LOG_FLUSH_LENGTH + TILE_QUERIES) * 2, np.int64)
    query_point, cursor = workspace.allocate_point(cursor, task.rows.n_columns, np.float64)
    input_point, cursor = workspace.allocate_point(cursor, task.params.n_columns, np.float64)
    transformed_point, cursor = workspace.allocate_point(cursor, task.params.n_columns, np.float32)
    sq8_point, cursor = workspace.allocate_point(cursor, task.sq8_codes.params.n_columns, np.float32)
    shrink_sizes, error_bounds = advance(sizes, slot_count), advance(thresholds, slot_count)
    slots = QuerySlots(
        top, is_active, sizes, shrink_sizes, thresholds, error_bounds, capacity, lower_bounds, candidates
    )
    buffers = ScanBuffers(
        slots,
        tiles,
        tile_slots,
        code_terms,
        selected_rows,
        distances,
        log_sums,
        log_headers,
        query_point,
        input_point,
        transformed_point,
        sq8_point,
    )
    return buffers, cursor


@compile_inline
def get_query_words(buffers: ScanBuffers, word_count: int, position: int) -> Pointer:
    """Return the first word of the query at `position`. The rest follow at a stride of TILE_QUERIES."""
    tile, lane = divmod(np.uint32(position), np.uint32(TILE_QUERIES))
    return advance(
        buffers.tiles, np.int64(tile) * (word_count + QUERY_TERM_COUNT) * TILE_QUERIES + np.int64(lane)
    )


@compile_inline
def get_query_terms(buffers: ScanBuffers, word_count: int, position: int) -> Pointer:
    words = get_query_words(buffers, word_count, position)
    return cast_pointer(advance(words, word_count * TILE_QUERIES), np.float32)


@compile_inline
def get_code_terms(buffers: ScanBuffers, position: int) -> CodeTerms:
    terms = advance(buffers.code_terms, CODE_TERM_COUNT * position)
    return CodeTerms(terms[0], terms[1], terms[2], np.int64(terms[3]))

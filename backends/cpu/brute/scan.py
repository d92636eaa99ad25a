"""The filter kernel: a batch of queries against a packed block, fused with selection."""

from functools import cache

import numpy as np

from ...metrics import MetricType
from .. import refine, topk, workspace
from ..filters import ROW_TERM_COUNT, THRESHOLD, FilterType
from ..jit import Compiled, compile_inline, compile_kernel, compile_subroutine, name_variant
from ..simd import vectors as vec
from ..simd.memory import advance, cast_pointer, to_pointers
from ..simd.tile import run_tile
from . import bounds, reservoir
from .bounds import QuantizerParams
from .pack import PANEL_ROWS, FilterInput, PackedBlock
from .scan_state import (
    ABORTED,
    CODE_TERM_COUNT,
    EXACT_THRESHOLD,
    EXTRAPOLATED_THRESHOLD,
    LOG_FLUSH_LENGTH,
    TILE_QUERIES,
    QueryBatch,
    ScanBuffers,
    ScanTask,
    allocate_buffers,
    get_code_terms,
    get_query_terms,
    get_query_words,
)
from .sq8 import SQ8Codes

_CHUNK_BYTES = 256 << 10  # of panels: they stay in the L2 cache while every tile passes over them
_NORM_ERROR = 2.0**-9
_TAG_QUERY_BITS = 3  # a log entry's tag is the panel index, then the query's index in its tile
_TAG_QUERY_MASK = (1 << _TAG_QUERY_BITS) - 1


@cache
def compile_scan_kernel(filter_type: FilterType) -> Compiled:
    encode_point, _, write_query_terms, estimate_distance = bounds.compile_filter_functions(filter_type)
    filter_id, is_dot_product = int(filter_type), filter_type.is_dot_product
    max_coordinate, name_function = bounds.get_max_coordinate(filter_type), name_variant(filter_type.name)

    @compile_inline
    @name_function
    def encode_queries(task: ScanTask, buffers: ScanBuffers, cluster: int, is_assigned: bool) -> int:
        """Encode the queries that must scan `cluster` into tiles, about its center. Return their count.

        `is_assigned` selects the queries assigned to this cluster, or else all the others.
        """
        batch, params, queries, count = task.batch, task.params, task.filter_input, 0
        word_count = task.params.word_count
        for slot in range(batch.size):
            if not buffers.slots.is_active[slot] or (batch.assigned_clusters[slot] == cluster) != is_assigned:
                continue
            refine.read_point(queries.points, batch.input_indices[slot], buffers.input_point)
            max_abs, norm = bounds.transform_point(
                params, cluster, buffers.input_point, max_coordinate, buffers.transformed_point
            )
            input_error = (
                queries.errors[batch.input_indices[slot]] * params.scale if queries.has_errors else 0.0
            )
            radius = reservoir.get_pruning_radius(task, buffers, slot)
            if is_dot_product and params.metric_type == MetricType.INNER_PRODUCT:
                if max_abs >= max_coordinate:  # clamped points give no bound on a product
                    batch.false_positive_counts[slot], buffers.slots.is_active[slot] = ABORTED, False
                    continue
            elif is_dot_product and (
                norm / (1 + _NORM_ERROR)
                > task.block.cluster_radii[cluster] + input_error + radius + bounds.MIN_ERROR
            ):
                continue
            step, norm_term, error, initial_sum = encode_point(
                params, buffers.transformed_point, max_abs, norm, False
            )
            code = advance(buffers.code_terms, CODE_TERM_COUNT * count)
            words = get_query_words(buffers, word_count, count)
            code[0], code[1], code[2], code[3] = step, norm_term, error + input_error, initial_sum
            for word in range(word_count):
                words[word * TILE_QUERIES] = cast_pointer(buffers.transformed_point, np.int32)[word]
            write_query_terms(
                params,
                get_code_terms(buffers, count),
                radius,
                get_query_terms(buffers, word_count, count),
                TILE_QUERIES,
            )
            buffers.tile_slots[count] = slot
            count += 1
        for position in range(count, workspace.round_up(count, TILE_QUERIES)):  # padding passes no row
            for word in range(word_count + THRESHOLD):
                get_query_words(buffers, word_count, position)[word * TILE_QUERIES] = 0
            get_query_terms(buffers, word_count, position)[THRESHOLD * TILE_QUERIES] = np.nan
        return count

    @compile_inline
    @name_function
    def flush_log(
        task: ScanTask, buffers: ScanBuffers, log_length: int, tile_position: int, scanned_fraction: float
    ) -> None:
        """Move the logged candidates into their queries' reservoirs."""
        slots, params, block, word_count = buffers.slots, task.params, task.block, task.params.word_count
        for entry in range(log_length):
            mask, tag = buffers.log_headers[2 * entry], buffers.log_headers[2 * entry + 1]
            panel, position = tag >> _TAG_QUERY_BITS, tile_position + (tag & _TAG_QUERY_MASK)
            slot, code = buffers.tile_slots[position], get_code_terms(buffers, position)
            if not slots.is_active[slot]:
                continue
            row_terms = cast_pointer(
                advance(block.panels, (panel * (word_count + ROW_TERM_COUNT) + word_count) * PANEL_ROWS),
                np.float32,
            )
            end, error_bound = slot * slots.capacity + slots.reservoir_sizes[slot], 0.0
            while mask:
                lane = vec.count_trailing_zeros(mask)
                mask &= mask - 1
                tile_sum = np.float64(buffers.log_sums[entry * PANEL_ROWS + lane])
                estimate, error_bound = estimate_distance(
                    params, code, tile_sum, advance(row_terms, lane), PANEL_ROWS
                )
                slots.lower_bounds[end] = estimate - error_bound
                slots.candidates[end] = block.row_indices[panel * PANEL_ROWS + lane]
                end += 1
            slots.reservoir_sizes[slot] = end - slot * slots.capacity
            slots.error_bounds[slot] = max(error_bound, 0.9 * slots.error_bounds[slot] + 0.1 * error_bound)
            if slots.reservoir_sizes[slot] >= slots.shrink_sizes[slot]:
                reservoir.shrink_reservoir(task, buffers, slot, slots.capacity >> 1, scanned_fraction)
                radius = reservoir.get_pruning_radius(task, buffers, slot)
                write_query_terms(
                    params, code, radius, get_query_terms(buffers, word_count, position), TILE_QUERIES
                )
                if not slots.is_active[slot]:
                    get_query_terms(buffers, word_count, position)[THRESHOLD * TILE_QUERIES] = np.nan

    @compile_subroutine
    @name_function
    def scan_panels(
        task: ScanTask, buffers: ScanBuffers, start: int, stop: int, query_count: int, threshold_mode: int
    ) -> None:
        """Test the `query_count` encoded queries against the panels start:stop."""
        word_count, p = task.params.word_count, np.float32(task.params.p)
        log_sums, log_headers = buffers.log_sums, buffers.log_headers
        panel_size = (word_count + ROW_TERM_COUNT) * PANEL_ROWS
        chunk_size = max(1, _CHUNK_BYTES // (4 * panel_size))
        for chunk_start in range(start, stop, chunk_size):
            chunk_stop = min(chunk_start + chunk_size, stop)
            for position in range(0, query_count, TILE_QUERIES):
                tile, panel_index = get_query_words(buffers, word_count, position), chunk_start
                while panel_index < chunk_stop:
                    # Thresholds fall fast at first, so the log is flushed sooner then.
                    log_length, flush_length = 0, min(LOG_FLUSH_LENGTH, 1 + 2 * (panel_index - start))
                    while panel_index < chunk_stop and log_length < flush_length:
                        panel = advance(task.block.panels, panel_index * panel_size)
                        tag = panel_index << _TAG_QUERY_BITS
                        log_length = run_tile(
                            filter_id, panel, tile, word_count, p, log_sums, log_headers, log_length, tag
                        )
                        panel_index += 1
                    # The other modes equal their fractions: 0 never estimates, and 1 never extrapolates.
                    scanned_fraction = (
                        (panel_index - start) / (stop - start)
                        if threshold_mode == EXTRAPOLATED_THRESHOLD
                        else threshold_mode
                    )
                    flush_log(task, buffers, log_length, position, scanned_fraction)

    @compile_kernel
    @name_function
    def scan_block(
        arena: np.ndarray,
        rows: refine.RowSource,
        queries: refine.RowSource,
        filter_input: FilterInput,
        params: QuantizerParams,
        block: PackedBlock,
        sq8_codes: SQ8Codes,
        batch_arrays: QueryBatch,
        out: topk.ResultBuffers,
    ) -> int:
        """Return the number of queries that were rescanned because their estimated threshold was too low."""
        task = to_pointers(ScanTask(rows, queries, filter_input, params, block, sq8_codes, batch_arrays, out))
        buffers, cursor = allocate_buffers(workspace.get_base_address(arena), task)
        if workspace.get_resize_request(arena, cursor):
            return workspace.get_resize_request(arena, cursor)
        batch, slots, cluster_starts, k = task.batch, buffers.slots, task.block.cluster_starts, task.out.k
        n_clusters, threshold_mode, rescan_count = len(block.cluster_radii), batch.threshold_mode, 0
        workspace.clear_padding(buffers.input_point, task.params.n_columns)
        workspace.clear_padding(buffers.query_point, task.rows.n_columns)
        for slot in range(batch.size):
            slots.is_active[slot] = True
        while True:
            for slot in range(batch.size):
                if slots.is_active[slot]:
                    top = topk.get_slot(slots.top, slot, k)
                    topk.begin_query(top, task.out, batch.query_indices[slot], batch.resume)
                    slots.shrink_sizes[slot] = reservoir.INITIAL_SHRINK_SIZE + (
                        3 * k if threshold_mode != EXTRAPOLATED_THRESHOLD else 0
                    )
                    batch.false_positive_counts[slot], slots.reservoir_sizes[slot] = 0, 0
                    slots.estimated_thresholds[slot], slots.error_bounds[slot] = np.inf, 0
            # Assigned clusters go first: the thresholds that they set prune most other clusters.
            for scan_pass in range(min(n_clusters, 2)):
                for cluster in range(n_clusters):
                    panel_count = cluster_starts[cluster + 1] - cluster_starts[cluster]
                    start = cluster_starts[cluster] + panel_count * batch.partition // batch.partition_count
                    stop = (
                        cluster_starts[cluster] + panel_count * (batch.partition + 1) // batch.partition_count
                    )
                    if start < stop:
                        query_count = encode_queries(task, buffers, cluster, scan_pass == 0)
                        scan_panels(task, buffers, start, stop, query_count, threshold_mode)
                for slot in range(batch.size):
                    if slots.is_active[slot]:
                        max_size = 0 if scan_pass == 1 or n_clusters == 1 else slots.capacity >> 1
                        reservoir.shrink_reservoir(task, buffers, slot, max_size, 0.0)
            for slot in range(batch.size):
                if (
                    slots.is_active[slot]
                    and reservoir.get_exact_radius(task, buffers, slot) <= slots.estimated_thresholds[slot]
                ):
                    topk.end_query(topk.get_slot(slots.top, slot, k), task.out, batch.query_indices[slot])
                    slots.is_active[slot] = False
                rescan_count += slots.is_active[slot]
            if not rescan_count or threshold_mode == EXACT_THRESHOLD:
                return rescan_count
            threshold_mode = EXACT_THRESHOLD

    return scan_block

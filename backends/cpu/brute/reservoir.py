"""A query's reservoir: the candidates, with their lower bounds, that await refinement.

The threshold has to fall as the scan proceeds, and there are two ways to lower it. Refining the k candidates
with the smallest bounds gives an exact threshold. It is cheaper to estimate it from the lower bounds alone,
and since panels are shuffled, a fraction of the rows even extrapolates to the k-th distance among them all.
An estimate is verified at the end against the k-th exact distance, and a query whose estimate was too low is
scanned again with exact thresholds.
"""

import math

import numpy as np

from .. import refine, topk
from ..jit import Pointer, compile_inline
from ..simd import vectors as vec
from ..simd.memory import advance
from . import bounds, sq8
from .pack import PANEL_ROWS
from .scan_state import ABORTED, ScanBuffers, ScanTask

LANES = 16
INITIAL_SHRINK_SIZE = 48
_MAX_BISECTIONS = 24
_RANK_STANDARD_DEVIATIONS = 3.5
_RANK_OFFSET = 2.5
_MAX_ERROR_MULTIPLE = 2  # a true distance is at most twice the error bound above its lower bound


@compile_inline
def get_exact_radius(task: ScanTask, buffers: ScanBuffers, slot: int) -> float:
    return bounds.get_scaled_radius(
        task.params, topk.get_slot(buffers.slots.top, slot, task.out.k).distances[0]
    )


@compile_inline
def get_pruning_radius(task: ScanTask, buffers: ScanBuffers, slot: int) -> float:
    return min(get_exact_radius(task, buffers, slot), np.float64(buffers.slots.estimated_thresholds[slot]))


@compile_inline
def _find_cutoff(lower_bounds: Pointer, count: int, rank: int) -> np.float32:
    """Return a value that covers at least `rank` bounds, and at most a quarter more unless they tie."""
    vec.store(lower_bounds, count, vec.splat(np.float32(np.nan), LANES))
    if count <= rank + (rank >> 2) + 1:
        return np.float32(np.inf)
    minima = maxima = vec.splat(lower_bounds[0], LANES)
    for offset in range(0, count, LANES):
        values = vec.load(lower_bounds, offset, LANES)
        minima, maxima = vec.minimum(values, minima), vec.maximum(values, maxima)
    low, high = vec.reduce_min(minima), vec.reduce_max(maxima)
    for _ in range(_MAX_BISECTIONS):
        middle, count_below = np.float32(0.5) * (low + high), 0
        for offset in range(0, count, LANES):
            count_below += vec.popcount(vec.to_bitmask(vec.load(lower_bounds, offset, LANES) <= middle))
        if rank <= count_below <= rank + (rank >> 2) + 1:
            return middle
        low, high = (middle, high) if count_below < rank else (low, middle)
    return high


@compile_inline
def _refine_candidates(task: ScanTask, buffers: ScanBuffers, slot: int, cutoff: float) -> None:
    """Refine the candidates whose lower bound is at most `cutoff`."""
    slots, query, count = buffers.slots, task.batch.query_indices[slot], 0
    for offset in range(slot * slots.capacity, slot * slots.capacity + slots.reservoir_sizes[slot], LANES):
        mask = vec.to_bitmask(vec.load(slots.lower_bounds, offset, LANES) <= cutoff)
        count = vec.compress_store(
            buffers.selected_rows, count, vec.load(slots.candidates, offset, LANES), mask
        )
    refine.read_point(task.queries, query, buffers.query_point)
    top = topk.get_slot(slots.top, slot, task.out.k)
    if task.sq8_codes.record_bytes and top.distances[0] < np.inf:
        kept_count = sq8.prefilter_candidates(
            task.sq8_codes,
            buffers.query_point,
            top.distances[0],
            buffers.selected_rows,
            count,
            buffers.sq8_point,
        )
        task.batch.false_positive_counts[slot] += count - kept_count
        count = kept_count
    refine.compute_distances(task.rows, buffers.query_point, buffers.selected_rows, count, buffers.distances)
    for i in range(count):
        if buffers.distances[i] <= top.distances[0]:
            topk.add_result(top, task.out, query, buffers.distances[i], np.int64(buffers.selected_rows[i]))
        else:
            task.batch.false_positive_counts[slot] += 1
    topk.update_threshold(top, task.out.k)


@compile_inline
def shrink_reservoir(
    task: ScanTask, buffers: ScanBuffers, slot: int, max_size: int, scanned_fraction: float
) -> None:
    """Lower the threshold until at most `max_size` candidates remain.

    If `scanned_fraction` is above 0, try an estimated threshold first.
    """
    slots, k = buffers.slots, task.out.k
    lower_bounds = advance(slots.lower_bounds, slot * slots.capacity)
    candidates = advance(slots.candidates, slot * slots.capacity)
    use_estimate, refine_count = scanned_fraction > 0, k or slots.capacity
    while slots.reservoir_sizes[slot]:
        # An upper confidence limit on how many of the final k are among the rows scanned.
        rank = min(
            k,
            int(
                k * scanned_fraction
                + _RANK_STANDARD_DEVIATIONS * math.sqrt(k * scanned_fraction)
                + _RANK_OFFSET
            ),
        )
        count, kept_count = slots.reservoir_sizes[slot], 0
        cutoff = _find_cutoff(lower_bounds, count, rank if use_estimate else refine_count)
        if use_estimate:
            # Up to p = 2, the errors of many columns average out.
            margin = slots.error_bounds[slot] * (
                _MAX_ERROR_MULTIPLE
                if task.params.p > 2
                else min(_MAX_ERROR_MULTIPLE, 1.15 + 3 / math.sqrt(task.params.n_columns))
            )
            slots.estimated_thresholds[slot] = min(slots.estimated_thresholds[slot], cutoff + margin)
            cutoff = np.float32(np.nan)  # no candidate was refined
        else:
            _refine_candidates(task, buffers, slot, cutoff)
            refine_count = 2 * refine_count + 8
        threshold = np.float32(get_pruning_radius(task, buffers, slot))
        for offset in range(0, count, LANES):
            values = vec.load(lower_bounds, offset, LANES)
            mask = vec.to_bitmask(values <= threshold) & ~vec.to_bitmask(values <= cutoff)
            vec.compress_store(candidates, kept_count, vec.load(candidates, offset, LANES), mask)
            kept_count = vec.compress_store(lower_bounds, kept_count, values, mask)
        slots.reservoir_sizes[slot] = kept_count
        slots.shrink_sizes[slot] = min(
            2 * kept_count + 24 if use_estimate else 3 * (kept_count + k) + 32,
            slots.capacity - PANEL_ROWS - LANES,
        )
        if kept_count <= max_size:
            break
        use_estimate = False
    if max_size and task.batch.false_positive_counts[slot] > task.batch.max_false_positives:
        task.batch.false_positive_counts[slot], slots.is_active[slot] = ABORTED, False

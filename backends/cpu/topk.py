"""Collecting refined rows: the k nearest, or all within a radius. Shared by brute force and the kd-tree.

Entry 0 of a query's `TopK` is always its threshold: the pair that a new result must precede.

    k <= MAX_SORTED_K   the k nearest, farthest first, kept sorted by branch-free vector moves
    larger k            header | an unsorted buffer, shrunk to k when it fills | temporary space for that
    radius (k = 0)      the radius; matches are appended to the `ResultBuffers`
"""

from typing import NamedTuple

import numpy as np

from . import sorting
from .jit import compile_inline
from .simd import vectors as vec
from .simd.memory import advance, allocate
from .sorting import LANES, SMALL_SORT_SIZE, advance_pairs, is_before
from .sorting import Pairs as TopK
from .workspace import round_up

MAX_SORTED_K = 24
NO_ROW = np.iinfo(np.int64).max
_SIZE, _SHRINK_SIZE = 1, 2  # in the header's indices: the buffer's size, and the size at which it shrinks
_HEADER_SIZE = LANES + sorting.STACK_SIZE


class ResultBuffers(NamedTuple):
    k: int
    distances: np.ndarray
    indices: np.ndarray
    """With `distances`: (queries, k), or a range search's matches in the order found, as one row."""
    radii: np.ndarray
    query_indices: np.ndarray
    """The query of each match."""
    match_counter: np.ndarray
    """[match count, capacity]. Matches beyond the capacity are counted but not stored."""


@compile_inline
def _get_buffer_capacity(k: int) -> int:
    return round_up(k + (k >> 1) + SMALL_SORT_SIZE, LANES)


@compile_inline
def _get_stride(k: int) -> int:
    return round_up(k, LANES) + LANES if k <= MAX_SORTED_K else _HEADER_SIZE + 2 * _get_buffer_capacity(k)


@compile_inline
def allocate_slots(cursor: int, k: int, slot_count: int) -> tuple[TopK, int]:
    distances, cursor = allocate(cursor, slot_count * _get_stride(k), np.float64)
    indices, cursor = allocate(cursor, slot_count * _get_stride(k), np.int64)
    return TopK(distances, indices), cursor


@compile_inline
def get_slot(slots: TopK, slot: int, k: int) -> TopK:
    return advance_pairs(slots, slot * _get_stride(k))


@compile_inline
def begin_query(top: TopK, out: ResultBuffers, query: int, resume: bool) -> None:
    """Initialize `top`: empty, or with `resume` from what an earlier `end_query` wrote."""
    k, previous = out.k, advance_pairs(TopK(out.distances, out.indices), query * out.k)
    if k > MAX_SORTED_K:
        count = 0
        while resume and count < k and previous.indices[count] != NO_ROW:
            top.distances[_HEADER_SIZE + count] = previous.distances[count]
            top.indices[_HEADER_SIZE + count] = previous.indices[count]
            count += 1
        top.distances[0] = previous.distances[k - 1] if resume else np.inf
        top.indices[0] = previous.indices[k - 1] if resume else NO_ROW
        top.indices[_SIZE], top.indices[_SHRINK_SIZE] = count, k if count < k else k + (k >> 1)
        return
    for offset in range(0, _get_stride(k), LANES):
        is_used = vec.iota(np.int64, LANES) < k - offset
        vec.store(top.distances, offset, vec.where(is_used, vec.splat(np.inf, LANES), -np.inf))
        vec.store(top.indices, offset, vec.splat(NO_ROW, LANES))
    if k == 0:
        top.distances[0] = out.radii[query]
    for i in range(k if resume else 0):
        top.distances[k - 1 - i], top.indices[k - 1 - i] = previous.distances[i], previous.indices[i]


@compile_inline
def _insert_sorted(top: TopK, k: int, distance: float, index: int) -> None:
    distances, indices = vec.load(top.distances, 0, LANES), vec.load(top.indices, 0, LANES)
    for offset in range(0, k, LANES):
        following_distances = vec.load(top.distances, offset + LANES, LANES)
        following_indices = vec.load(top.indices, offset + LANES, LANES)
        next_distances = vec.shift_lanes_down(distances, following_distances)
        next_indices = vec.shift_lanes_down(indices, following_indices)
        before_this = is_before(distance, index, distances, indices)
        before_next = is_before(distance, index, next_distances, next_indices)
        vec.store(
            top.distances,
            offset,
            vec.where(before_next, next_distances, vec.where(before_this, distance, distances)),
        )
        vec.store(
            top.indices, offset, vec.where(before_next, next_indices, vec.where(before_this, index, indices))
        )
        distances, indices = following_distances, following_indices


@compile_inline
def is_below_threshold(top: TopK, distance: float, index: int) -> bool:
    return is_before(distance, index, top.distances[0], top.indices[0])


@compile_inline
def update_threshold(top: TopK, k: int) -> None:
    """Make entry 0 the k-th nearest so far. With an unsorted buffer it may lag behind."""
    if k > MAX_SORTED_K and top.indices[_SIZE] >= min(k + 1, top.indices[_SHRINK_SIZE]):
        buffer = advance_pairs(top, _HEADER_SIZE)
        sorting.select_smallest(buffer, top.indices[_SIZE], k, advance_pairs(buffer, _get_buffer_capacity(k)))
        top.distances[0], top.indices[0] = buffer.distances[k - 1], buffer.indices[k - 1]
        top.indices[_SIZE], top.indices[_SHRINK_SIZE] = k, k + (k >> 1)


@compile_inline
def add_result(top: TopK, out: ResultBuffers, query: int, distance: float, index: int) -> None:
    if out.k > MAX_SORTED_K:
        count = top.indices[_SIZE]
        top.distances[_HEADER_SIZE + count], top.indices[_HEADER_SIZE + count] = distance, index
        top.indices[_SIZE] = count = count + is_below_threshold(top, distance, index)
        if count == top.indices[_SHRINK_SIZE]:
            update_threshold(top, out.k)
    elif out.k:
        _insert_sorted(top, out.k, distance, index)
    elif distance <= top.distances[0]:
        count = out.match_counter[0]
        out.match_counter[0] = count + 1
        if count < out.match_counter[1]:
            out.distances[count], out.indices[count], out.query_indices[count] = distance, index, query


@compile_inline
def end_query(top: TopK, out: ResultBuffers, query: int) -> None:
    """Write a query's k nearest, nearest first, padded with NO_ROW if it has fewer."""
    k, result = out.k, advance_pairs(TopK(out.distances, out.indices), query * out.k)
    if k <= MAX_SORTED_K:
        for i in range(k):
            result.distances[i], result.indices[i] = top.distances[k - 1 - i], top.indices[k - 1 - i]
        return
    buffer, count = advance_pairs(top, _HEADER_SIZE), top.indices[_SIZE]
    temporary, stack = advance_pairs(buffer, _get_buffer_capacity(k)), advance(top.indices, LANES)
    sorting.write_sorted(buffer, count, k, temporary, stack, result)
    for i in range(count, k):
        result.distances[i], result.indices[i] = np.inf, NO_ROW

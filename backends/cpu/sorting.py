"""Quicksort and quickselect of (distance, index) pairs by vector compression. No two pairs may be equal."""

from typing import NamedTuple

import numpy as np

from .jit import Pointer, compile_inline, compile_subroutine
from .simd import vectors as vec
from .simd.memory import advance
from .simd.vectors import Vector

LANES = 8
SMALL_SORT_SIZE = 16
STACK_SIZE = 64
FIBONACCI_HASH_MULTIPLIER = 0x9E3779B97F4A7C15


class Pairs(NamedTuple):
    """Parallel arrays, readable and writable for SMALL_SORT_SIZE entries past the last pair."""

    distances: Pointer
    indices: Pointer


@compile_inline
def advance_pairs(pairs: Pairs, offset: int) -> Pairs:
    return Pairs(advance(pairs.distances, offset), advance(pairs.indices, offset))


@compile_inline
def is_before(distance: Vector, index: Vector, other_distance: Vector, other_index: Vector) -> Vector:
    """Compare by (distance, index). Takes scalars and vectors alike."""
    return (distance < other_distance) | ((distance == other_distance) & (index < other_index))


@compile_inline
def write_sorted_small(distances: Pointer, indices: Pointer, count: int, k: int, out: Pairs) -> None:
    """Write the k smallest of at most SMALL_SORT_SIZE pairs in order, by computing each pair's rank."""
    all_distances, all_indices = (
        vec.load(distances, 0, SMALL_SORT_SIZE),
        vec.load(indices, 0, SMALL_SORT_SIZE),
    )
    valid_mask = (1 << count) - 1
    for i in range(count):
        rank = vec.popcount(
            vec.to_bitmask(is_before(all_distances, all_indices, distances[i], indices[i])) & valid_mask
        )
        if rank < k:
            out.distances[rank], out.indices[rank] = distances[i], indices[i]


@compile_subroutine
def _partition(pairs: Pairs, start: int, stop: int, temporary: Pairs) -> int:
    """Partition three or more pairs about a median of three. Return the index of the first larger pair."""
    distances, indices = pairs
    third, hashed = (stop - start) // 3, np.uint64(start + 31 * stop) * np.uint64(FIBONACCI_HASH_MULTIPLIER)
    a = start + np.int64(((hashed >> np.uint64(32)) * np.uint64(third)) >> np.uint64(32))
    b, c = a + third, a + 2 * third
    ab = is_before(distances[a], indices[a], distances[b], indices[b])
    bc = is_before(distances[b], indices[b], distances[c], indices[c])
    ac = is_before(distances[a], indices[a], distances[c], indices[c])
    pivot = b + third * (ab != bc) * (1 - 2 * (ab != ac))  # the median, without an unpredictable branch
    pivot_distance, pivot_index = distances[pivot], indices[pivot]
    following = vec.load(distances, stop, LANES), vec.load(indices, stop, LANES)  # the stores overwrite these
    lower_stop, upper_count = start, 0
    for offset in range(start, stop, LANES):
        lane_distances, lane_indices = vec.load(distances, offset, LANES), vec.load(indices, offset, LANES)
        valid_mask = (1 << min(stop - offset, LANES)) - 1
        upper_mask = (
            vec.to_bitmask(is_before(pivot_distance, pivot_index, lane_distances, lane_indices)) & valid_mask
        )
        vec.compress_store(indices, lower_stop, lane_indices, valid_mask ^ upper_mask)
        vec.compress_store(temporary.indices, upper_count, lane_indices, upper_mask)
        lower_stop = vec.compress_store(distances, lower_stop, lane_distances, valid_mask ^ upper_mask)
        upper_count = vec.compress_store(temporary.distances, upper_count, lane_distances, upper_mask)
    for offset in range(0, upper_count, LANES):
        vec.store(distances, lower_stop + offset, vec.load(temporary.distances, offset, LANES))
        vec.store(indices, lower_stop + offset, vec.load(temporary.indices, offset, LANES))
    vec.store(distances, stop, following[0])
    vec.store(indices, stop, following[1])
    return lower_stop


@compile_subroutine
def select_smallest(pairs: Pairs, count: int, k: int, temporary: Pairs) -> None:
    """Move the k smallest pairs to the front, with the k-th at index k - 1."""
    start, stop = 0, count
    while stop - start > SMALL_SORT_SIZE:
        split = _partition(pairs, start, stop, temporary)
        start, stop = (split, stop) if split < k else (start, split)
    write_sorted_small(
        advance(pairs.distances, start),
        advance(pairs.indices, start),
        stop - start,
        SMALL_SORT_SIZE,
        temporary,
    )
    vec.store(pairs.distances, start, vec.load(temporary.distances, 0, SMALL_SORT_SIZE))
    vec.store(pairs.indices, start, vec.load(temporary.indices, 0, SMALL_SORT_SIZE))


@compile_subroutine
def write_sorted(pairs: Pairs, count: int, k: int, temporary: Pairs, stack: Pointer, out: Pairs) -> None:
    """Write the k smallest pairs in order. `stack` has capacity for STACK_SIZE entries."""
    start, depth, stack[0] = 0, 0, count
    while start < min(k, count):
        stop = stack[depth]
        if stop - start > SMALL_SORT_SIZE:
            depth = min(depth + 1, STACK_SIZE - 1)  # an overwritten split is only computed again
            stack[depth] = _partition(pairs, start, stop, temporary)
        else:
            write_sorted_small(
                advance(pairs.distances, start),
                advance(pairs.indices, start),
                stop - start,
                k - start,
                advance_pairs(out, start),
            )
            start, depth = stop, depth - 1

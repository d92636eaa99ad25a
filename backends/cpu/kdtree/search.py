"""Searching the tree outwards from the query's start leaf. Boxes and leaves are only filters.

For k up to MAX_DEFERRED_K, the k smallest filter values are kept in one register and set the threshold, so
refinement is deferred to the end and sees hardly more than k rows. With a larger k, or a radius, each leaf's
candidates are refined at once.
"""

import math
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import numpy as np

from .. import refine, sorting, topk, workspace
from ..costs import LEAF_SIZE, MAX_DEFERRED_K
from ..jit import Compiled, Pointer, compile_inline, compile_kernel, name_variant
from ..simd import vectors as vec
from ..simd.memory import advance, allocate, prefetch, to_pointers
from ..simd.vectors import Vector
from .layout import FANOUT, FANOUT_BITS, NO_DUPLICATE, Tree
from .start_leaves import descend_split

UNKNOWN_LEAF = -1
LANES = 16
_MAX_PENDING_CANDIDATES = 256
_CANDIDATE_CAPACITY = _MAX_PENDING_CANDIDATES + 2 * LEAF_SIZE
_MAX_SINGLE_INSERTIONS = 8  # beyond this, a sorting network is faster
_MAX_LEVELS = 8
_PREFETCH_DISTANCE = 2  # queries
_VISITED = np.iinfo(np.int32).max


class FilterNorm(IntEnum):
    L1 = 1
    L2 = 2
    LINF = 3


class ErrorBounds(NamedTuple):
    """How the filter's norm relates to the exact distance. docs/exactness.md has the proof."""

    metric_type: int
    radius_factor: float
    """A pair's computed norm is at most this times (its pruning radius + the errors)."""
    order_factor: float
    """The largest ratio of a computed norm to that of a pair which is truly farther."""
    row_error: float
    underflow_error: float


class SearchBuffers(NamedTuple):
    point: Pointer
    scaled_point: Pointer
    keys: Pointer
    """By level: the box distances of the children not yet visited."""
    path: Pointer
    filter_values: Pointer
    candidates: Pointer
    """With `filter_values`: the candidates not yet refined."""
    distances: Pointer
    top: topk.TopK


@compile_inline
def _allocate_buffers(cursor: int, n_columns: int, k: int, dtype: type) -> tuple[SearchBuffers, int]:
    point, cursor = workspace.allocate_point(cursor, n_columns, np.float64)
    scaled_point, cursor = allocate(cursor, n_columns, dtype)
    keys, cursor = allocate(cursor, _MAX_LEVELS * FANOUT, np.int32)
    path, cursor = allocate(cursor, _MAX_LEVELS, np.int64)
    filter_values, cursor = allocate(cursor, _CANDIDATE_CAPACITY, np.float32)
    candidates, cursor = allocate(cursor, _CANDIDATE_CAPACITY, np.int32)
    distances, cursor = allocate(cursor, _CANDIDATE_CAPACITY, np.float64)
    top, cursor = topk.allocate_slots(cursor, k, 1)
    return SearchBuffers(point, scaled_point, keys, path, filter_values, candidates, distances, top), cursor


@compile_inline
def _insert_value(smallest: Vector, value: float) -> Vector:
    return vec.minimum(smallest, vec.maximum(vec.shift_lanes_up(smallest, -np.inf), value))


@compile_inline
def _insert_leaf(smallest: Vector, sums: Vector, candidate_sums: Pointer, count: int) -> Vector:
    """Merge a leaf into the sorted `smallest`: its `count` candidates one by one, or all by a network."""
    if count > _MAX_SINGLE_INSERTIONS:
        leaf_smallest = vec.extract_low_half(vec.sort(vec.minimum(sums, np.inf)))
        return vec.sort_bitonic(vec.minimum(smallest, vec.reverse(leaf_smallest)))
    for i in range(count):
        smallest = _insert_value(smallest, candidate_sums[i])
    return smallest


@compile_inline
def _insert_duplicates(smallest: Vector, sums: Vector, tree: Tree, leaf: int, k: int) -> Vector:
    """Insert the duplicates of the leaf's nearest point too. They are often all of the k nearest."""
    nearest = vec.reduce_min(vec.minimum(sums, np.inf))
    row = tree.row_indices[leaf * LEAF_SIZE + vec.count_trailing_zeros(vec.to_bitmask(sums == nearest))]
    for _ in range(k - 1):
        row = tree.next_duplicate[row]
        if row == NO_DUPLICATE:
            break
        smallest = _insert_value(smallest, nearest)
    return smallest


@compile_inline
def _refine_candidates(rows: refine.RowSource, buffers: SearchBuffers, count: int, threshold: float) -> int:
    """Compute the distances of the candidates still within `threshold`, and return their count."""
    kept_count = 0
    for offset in range(0, count, LANES):
        mask = vec.to_bitmask(vec.load(buffers.filter_values, offset, LANES) <= threshold)
        mask &= (1 << min(count - offset, LANES)) - 1
        kept_count = vec.compress_store(
            buffers.candidates, kept_count, vec.load(buffers.candidates, offset, LANES), mask
        )
    refine.compute_distances(rows, buffers.point, buffers.candidates, kept_count, buffers.distances)
    return kept_count


@compile_inline
def _add_results(tree: Tree, out: topk.ResultBuffers, query: int, buffers: SearchBuffers, count: int) -> None:
    """Add the first `count` refined candidates and their duplicates."""
    for i in range(count):
        row, distance = int(buffers.candidates[i]), buffers.distances[i]
        while True:
            topk.add_result(buffers.top, out, query, distance, row)
            row = int(tree.next_duplicate[row]) if tree.has_duplicates else NO_DUPLICATE
            if row == NO_DUPLICATE or not topk.is_below_threshold(buffers.top, distance, row):
                break


@cache
def compile_search_kernel(norm: FilterNorm, dtype: type) -> Compiled:
    is_l2, is_l1 = norm == FilterNorm.L2, norm == FilterNorm.L1
    name_function = name_variant(norm.name, dtype.__name__)

    @compile_inline
    @name_function
    def accumulate_column(sums: Vector, differences: Vector) -> Vector:
        if is_l2:
            return vec.multiply_add(differences, differences, sums)
        return sums + vec.absolute(differences) if is_l1 else vec.maximum(sums, vec.absolute(differences))

    @compile_inline
    @name_function
    def compute_box_keys(tree: Tree, level: int, node: int, point: Pointer, n_columns: int) -> Vector:
        """Return the box distances as order-preserving integers, with each child's index in the low bits."""
        boxes = advance(tree.boxes, (tree.level_starts[level] + node) * n_columns * 2 * FANOUT)
        sums = vec.splat(dtype(0), FANOUT)
        for column in range(n_columns):
            minima = vec.load(boxes, column * 2 * FANOUT, FANOUT)
            maxima = vec.load(boxes, column * 2 * FANOUT + FANOUT, FANOUT)
            sums = accumulate_column(
                sums, vec.minimum(vec.maximum(point[column], minima), maxima) - point[column]
            )
        keys = vec.reinterpret(vec.convert(sums, np.float32), np.int32)
        return (keys & (_VISITED - FANOUT + 1)) | vec.iota(np.int32, FANOUT)

    @compile_inline
    @name_function
    def compute_leaf_sums(tree: Tree, leaf: int, point: Pointer, n_columns: int) -> Vector:
        sums = vec.splat(dtype(0), LEAF_SIZE)
        for column in range(n_columns):
            values = vec.load(tree.leaves, (leaf * n_columns + column) * LEAF_SIZE, LEAF_SIZE)
            sums = accumulate_column(sums, values - point[column])
        return vec.convert(sums, np.float32)

    @compile_inline
    @name_function
    def get_exact_threshold(tree: Tree, distance: float, error: float, bounds: ErrorBounds) -> np.float32:
        """Return the threshold on filter values that follows from an exact distance."""
        radius = (
            refine.get_pruning_radius(bounds.metric_type, distance) * tree.scale + error
        ) * bounds.radius_factor
        return np.float32((radius * radius if is_l2 else radius) + bounds.underflow_error)

    @compile_inline
    @name_function
    def get_deferred_threshold(kth_sum: float, error: float, bounds: ErrorBounds) -> np.float32:
        """Return the threshold that follows from the k-th smallest filter value."""
        kth_norm = math.sqrt(kth_sum + bounds.underflow_error) if is_l2 else kth_sum + bounds.underflow_error
        radius = (kth_norm + 2 * error) * bounds.order_factor
        return np.float32((radius * radius if is_l2 else radius) + bounds.underflow_error)

    @compile_inline
    @name_function
    def search_query(
        tree: Tree,
        rows: refine.RowSource,
        bounds: ErrorBounds,
        buffers: SearchBuffers,
        out: topk.ResultBuffers,
        query: int,
        start_leaf: int,
    ) -> int:
        n_columns, k, error = rows.n_columns, out.k, bounds.row_error
        for column in range(n_columns):
            scaled = buffers.point[column] * tree.scale
            buffers.scaled_point[column] = scaled
            error += abs(scaled - buffers.scaled_point[column])
        for level in range(tree.n_levels):
            child = start_leaf >> (level * FANOUT_BITS)
            keys = compute_box_keys(tree, level, child >> FANOUT_BITS, buffers.scaled_point, n_columns)
            is_on_path = vec.iota(np.int32, FANOUT) == child % FANOUT
            vec.store(buffers.keys, level * FANOUT, vec.where(is_on_path, _VISITED, keys))
            buffers.path[level] = child >> FANOUT_BITS
        topk.begin_query(buffers.top, out, query, False)
        threshold = (
            np.float32(np.inf) if k else get_exact_threshold(tree, buffers.top.distances[0], error, bounds)
        )
        # The lanes that k does not need hold -inf, so that the k-th smallest is always the last.
        is_unused = vec.iota(np.int32, MAX_DEFERRED_K) < MAX_DEFERRED_K - k
        smallest = vec.where(is_unused, -np.inf, vec.splat(np.float32(np.inf), MAX_DEFERRED_K))
        is_deferred, is_top_empty, count = 0 < k <= MAX_DEFERRED_K, True, 0
        level, node, visited_count = 0, start_leaf, tree.n_levels
        while True:
            visited_count += 1
            if level:
                level -= 1
                buffers.path[level] = node
                pending_keys = compute_box_keys(tree, level, node, buffers.scaled_point, n_columns)
            else:
                sums = compute_leaf_sums(tree, node, buffers.scaled_point, n_columns)
                mask = vec.to_bitmask(sums <= threshold)
                if mask:
                    row_indices = vec.load(tree.row_indices, node * LEAF_SIZE, LEAF_SIZE)
                    vec.compress_store(buffers.candidates, count, row_indices, mask)
                    added_count = vec.compress_store(buffers.filter_values, count, sums, mask) - count
                    if is_deferred:
                        smallest = _insert_leaf(
                            smallest, sums, advance(buffers.filter_values, count), added_count
                        )
                        if tree.has_duplicates:
                            smallest = _insert_duplicates(smallest, sums, tree, node, k)
                        threshold = min(
                            threshold, get_deferred_threshold(vec.extract_last(smallest), error, bounds)
                        )
                    count += added_count
                    if count > _MAX_PENDING_CANDIDATES or not is_deferred:
                        _add_results(
                            tree, out, query, buffers, _refine_candidates(rows, buffers, count, threshold)
                        )
                        threshold = min(
                            threshold, get_exact_threshold(tree, buffers.top.distances[0], error, bounds)
                        )
                        is_top_empty, count = False, 0
                pending_keys = vec.load(buffers.keys, 0, FANOUT)
            max_key = vec.reinterpret(vec.splat(threshold, FANOUT), np.int32) | (FANOUT - 1)
            while level < tree.n_levels and not vec.to_bitmask(pending_keys <= max_key):
                level += 1
                pending_keys = vec.load(buffers.keys, level * FANOUT, FANOUT)
            if level == tree.n_levels:
                break
            nearest_key = vec.reduce_min(pending_keys)
            vec.store(
                buffers.keys, level * FANOUT, vec.where(pending_keys == nearest_key, _VISITED, pending_keys)
            )
            node = buffers.path[level] * FANOUT + (nearest_key & (FANOUT - 1))
        count = _refine_candidates(rows, buffers, count, threshold)
        if is_top_empty and is_deferred and count <= sorting.SMALL_SORT_SIZE and not tree.has_duplicates:
            result = sorting.advance_pairs(sorting.Pairs(out.distances, out.indices), query * k)
            sorting.write_sorted_small(buffers.distances, buffers.candidates, count, k, result)
        else:
            _add_results(tree, out, query, buffers, count)
            topk.end_query(buffers.top, out, query)
        return visited_count

    @compile_kernel
    @name_function
    def search_tree(
        arena: np.ndarray,
        tree_arrays: Tree,
        rows: refine.RowSource,
        bounds: ErrorBounds,
        queries: refine.RowSource,
        pairs_array: np.ndarray,
        out_arrays: topk.ResultBuffers,
    ) -> int:
        """Search for the (query, start leaf) pairs. Return the number of leaves and inner nodes visited."""
        (tree, pairs, out), visited_count = to_pointers((tree_arrays, pairs_array, out_arrays)), 0
        buffers, cursor = _allocate_buffers(workspace.get_base_address(arena), rows.n_columns, out.k, dtype)
        if workspace.get_resize_request(arena, cursor):
            return workspace.get_resize_request(arena, cursor)
        for i in range(len(pairs_array)):
            ahead = pairs[2 * min(i + _PREFETCH_DISTANCE, len(pairs_array) - 1)]
            refine.prefetch_row(queries, ahead)
            for offset in (0, out.k - 1):
                prefetch(out.distances, ahead * out.k + offset)
                prefetch(out.indices, ahead * out.k + offset)
            query, leaf = pairs[2 * i], pairs[2 * i + 1]
            refine.read_point(queries, query, buffers.point)
            if leaf == UNKNOWN_LEAF:
                leaf, half_width = 0, tree.root_split
                while half_width:
                    leaf, half_width = descend_split(tree, buffers.point, leaf, half_width), half_width >> 1
            visited_count += search_query(tree, rows, bounds, buffers, out, query, leaf)
        return visited_count

    return search_tree

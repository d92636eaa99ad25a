"""Building the tree: median splits on the column of largest variance, by vector compression.

A range of leaves splits at the largest power of two inside it. That is the median everywhere but along the
tree's right edge, keeps every leaf full, and bounds the depth for any data.
"""

from typing import NamedTuple

import numpy as np

from ...runtime import threads
from ...runtime.batching import ceil_div
from .. import refine
from ..costs import LEAF_SIZE
from ..jit import Pointer, compile_inline, compile_kernel
from ..simd import vectors as vec
from ..simd.memory import advance, cast_pointer, to_pointers
from ..simd.vectors import Vector
from ..workspace import allocate_aligned
from .duplicates import find_distinct_rows
from .layout import FANOUT, Tree

LANE_BITS = 4
LANES = 1 << LANE_BITS
_SMALL_SAMPLE_VECTORS, _LARGE_SAMPLE_VECTORS = 8, 64
_MIN_VECTORS_FOR_LARGE_SAMPLE = 256
_MIN_VALUES_PER_TASK = 1 << 16
_MAX_VALUES_PER_SUBTREE = LEAF_SIZE << 17
_SUBTREES_PER_THREAD = 4
_LCG_MULTIPLIER, _LCG_INCREMENT = 6364136223846793005, 1442695040888963407


class PointColumns(NamedTuple):
    values: np.ndarray
    """(n_columns, stride): the points, reordered by each split. Padding is infinite, so it stays last."""
    n_columns: int
    stride: int
    n_points: int


class PartitionBuffers(NamedTuple):
    lower: np.ndarray
    upper: np.ndarray
    masks: np.ndarray


def _allocate_tree(
    row_indices: np.ndarray, next_duplicate: np.ndarray, n_columns: int, scale: float, dtype: type
) -> Tree:
    n_leaves = ceil_div(len(row_indices), LEAF_SIZE)
    level_sizes = [ceil_div(n_leaves, FANOUT)]
    while level_sizes[-1] > 1:
        level_sizes.append(ceil_div(level_sizes[-1], FANOUT))
    level_starts, width = np.cumsum([0, *level_sizes]), 1 << (n_leaves - 1).bit_length()
    tree = Tree(
        n_leaves=n_leaves,
        n_levels=len(level_sizes),
        root_split=width // 2,
        scale=scale,
        leaves=allocate_aligned(n_leaves * LEAF_SIZE * n_columns, dtype),
        row_indices=allocate_aligned(n_leaves * LEAF_SIZE, np.int32),
        boxes=allocate_aligned(level_starts[-1] * n_columns * 2 * FANOUT, dtype),
        level_starts=level_starts,
        split_axes=np.zeros(width, np.int32),
        split_values=np.full(width, np.inf),
        next_duplicate=next_duplicate,
        has_duplicates=len(next_duplicate) > 0,
    )
    tree.boxes.fill(np.nan)
    tree.row_indices[: len(row_indices)] = row_indices
    return tree


def build_tree(source: refine.RowSource, n_rows: int, scale: float, dtype: type, n_threads: int) -> Tree:
    (row_indices, next_duplicate), n_columns = find_distinct_rows(source, n_rows), source.n_columns
    tree = _allocate_tree(row_indices, next_duplicate, n_columns, scale, dtype)
    stride = tree.n_leaves * LEAF_SIZE + LANES  # not a power of two, which would map all to one cache set
    points = PointColumns(allocate_aligned(n_columns * stride, dtype), n_columns, stride, len(row_indices))

    def load_range(task: slice) -> None:
        buffer = allocate_aligned(n_columns + refine.LANES, np.float64)
        _load_points(source, tree, points, task.start, task.stop, buffer)

    def split_subtrees(width: int, single_split: int) -> None:
        def split_subtree(leaves: slice) -> None:
            size = (leaves.stop - leaves.start + 2) * LEAF_SIZE
            buffers = PartitionBuffers(
                np.empty(size, dtype), np.empty(size, dtype), np.empty(size // LANES, np.uint16)
            )
            _split_leaves(tree, points, leaves.start, leaves.stop, single_split, buffers)

        threads.run_tasks(split_subtree, threads.split_range(tree.n_leaves, width), n_threads)

    load_tasks = threads.split_range(tree.n_leaves * LEAF_SIZE, 2 * _MIN_VALUES_PER_TASK // n_columns)
    threads.run_tasks(load_range, load_tasks, n_threads)
    # The top levels are split one at a time, until the subtrees are short and enough for the threads.
    width = len(tree.split_axes)
    while width > 1 and (subtree_values := width * LEAF_SIZE * n_columns) > _MIN_VALUES_PER_TASK:
        if (
            tree.n_leaves >= _SUBTREES_PER_THREAD * n_threads * width
            and subtree_values <= _MAX_VALUES_PER_SUBTREE
        ):
            break
        split_subtrees(width, width // 2)
        width //= 2
    split_subtrees(width, 0)
    _compute_upper_boxes(tree, n_columns)
    return tree


@compile_kernel
def _load_points(
    source: refine.RowSource,
    tree_arrays: Tree,
    point_arrays: PointColumns,
    start: int,
    stop: int,
    buffer: np.ndarray,
) -> None:
    tree, points, point = to_pointers((tree_arrays, point_arrays, buffer))
    for index in range(start, stop):
        if index < points.n_points:
            refine.read_point(source, tree.row_indices[index], point)
        for column in range(points.n_columns):
            points.values[column * points.stride + index] = (
                point[column] * tree.scale if index < points.n_points else np.inf
            )


@compile_inline
def _select_split_axis(points: PointColumns, start: int, stop: int) -> int:
    """Return the column with the largest variance in a sample of the points start:stop."""
    vector_count = (min(stop, points.n_points) - start) // LANES
    sampled_vectors = (
        _SMALL_SAMPLE_VECTORS if vector_count < _MIN_VECTORS_FOR_LARGE_SAMPLE else _LARGE_SAMPLE_VECTORS
    )
    step = LANES * max(1, vector_count // sampled_vectors)
    sample_size = (vector_count * LANES + step - 1) // step * LANES
    axis, max_variance = 0, -1.0
    for column in range(points.n_columns):
        values = advance(points.values, column * points.stride + start)
        sums = squares = vec.load(values, 0, LANES) * 0
        for offset in range(0, vector_count * LANES, step):
            deviations = vec.load(values, offset, LANES) - values[0]
            sums, squares = sums + deviations, vec.multiply_add(deviations, deviations, squares)
        variance = np.float64(vec.reduce_add(squares)) * sample_size - np.float64(vec.reduce_add(sums)) ** 2
        axis, max_variance = (column, variance) if variance > max_variance else (axis, max_variance)
    return axis


@compile_inline
def _select_from_leaf(values: Vector, keys: Pointer, rank: int) -> float:
    """Return the rank-th smallest (from 1) of LEAF_SIZE `keys`, also loaded as `values`. NaNs are ignored."""
    ranks = vec.where(values <= np.inf, vec.splat(np.int32(0), LEAF_SIZE), LEAF_SIZE)
    for i in range(LEAF_SIZE):
        ranks = vec.where(values > keys[i], ranks + 1, ranks)
    return vec.reduce_max(vec.where(ranks < rank, values, -np.inf))


@compile_inline
def _quickselect(keys: Pointer, count: int, rank: int, buffers: PartitionBuffers) -> tuple[float, int]:
    """Return the rank-th smallest key (from 1), and how many of the `rank` smallest equal it."""
    padding, random_state = vec.load(keys, 0, LEAF_SIZE) * np.nan, np.uint64(count + rank)
    while count > LEAF_SIZE:
        random_state = random_state * np.uint64(_LCG_MULTIPLIER) + np.uint64(_LCG_INCREMENT)
        index = np.int64(((random_state >> np.uint64(32)) * np.uint64(count // 3)) >> np.uint64(32))
        a, b, c = keys[index], keys[index + count // 3], keys[index + 2 * (count // 3)]
        pivot, lower_count, upper_count = max(min(a, b), min(max(a, b), c)), 0, 0
        for offset in range(0, count, LANES):
            values = vec.load(keys, offset, LANES)
            lower_count = vec.compress_store(
                buffers.lower, lower_count, values, vec.to_bitmask(values < pivot)
            )
            upper_count = vec.compress_store(
                buffers.upper, upper_count, values, vec.to_bitmask(values > pivot)
            )
        if lower_count < rank <= count - upper_count:
            return pivot, rank - lower_count
        keys, count, rank = (
            (buffers.lower, lower_count, rank)
            if rank <= lower_count
            else (buffers.upper, upper_count, rank - count + upper_count)
        )
        vec.store(keys, count, padding)
    remaining = vec.load(keys, 0, LEAF_SIZE)
    key = _select_from_leaf(remaining, keys, rank)
    return key, rank - vec.popcount(vec.to_bitmask(remaining < key))


@compile_inline
def _partition_values(values: Pointer, count: int, masks: Pointer, temporary: Pointer) -> None:
    """Stably move the values whose bit is set in `masks` before the others."""
    lower_count = upper_count = 0
    for offset in range(0, count, LANES):
        vector, mask = vec.load(values, offset, LANES), np.int64(masks[offset >> LANE_BITS])
        lower_count = vec.compress_store(values, lower_count, vector, mask)
        upper_count = vec.compress_store(temporary, upper_count, vector, ~mask)
    for offset in range(0, upper_count, LANES):
        vec.store(values, lower_count + offset, vec.load(temporary, offset, LANES))


@compile_inline
def _split_range(
    tree: Tree,
    points: PointColumns,
    start_leaf: int,
    middle_leaf: int,
    stop_leaf: int,
    buffers: PartitionBuffers,
) -> None:
    start, count = start_leaf * LEAF_SIZE, (stop_leaf - start_leaf) * LEAF_SIZE
    axis = _select_split_axis(points, start, start + count)
    keys = advance(points.values, axis * points.stride + start)
    median, tie_count = _quickselect(keys, count, (middle_leaf - start_leaf) * LEAF_SIZE, buffers)
    tree.split_axes[middle_leaf], tree.split_values[middle_leaf] = axis, median
    for offset in range(0, count, LANES):
        values = vec.load(keys, offset, LANES)
        tie_mask = vec.to_bitmask(values == median) if tie_count else 0
        while vec.popcount(tie_mask) > tie_count:
            tie_mask &= tie_mask - 1
        tie_count -= vec.popcount(tie_mask)
        buffers.masks[offset >> LANE_BITS] = vec.to_bitmask(values < median) | tie_mask
    for column in range(points.n_columns):
        _partition_values(
            advance(points.values, column * points.stride + start), count, buffers.masks, buffers.upper
        )
    _partition_values(
        advance(tree.row_indices, start), count, buffers.masks, cast_pointer(buffers.upper, np.int32)
    )


@compile_inline
def _write_leaf(tree: Tree, points: PointColumns, leaf: int) -> None:
    """Write the leaf's coordinates, and its bounding box in its parent."""
    for column in range(points.n_columns):
        values = vec.load(points.values, column * points.stride + leaf * LEAF_SIZE, LEAF_SIZE)
        is_valid = values < np.inf
        vec.store(
            tree.leaves, (leaf * points.n_columns + column) * LEAF_SIZE, vec.where(is_valid, values, np.nan)
        )
        box = advance(tree.boxes, (leaf // FANOUT * points.n_columns + column) * 2 * FANOUT + leaf % FANOUT)
        box[0], box[FANOUT] = vec.reduce_min(values), vec.reduce_max(vec.where(is_valid, values, -np.inf))


@compile_kernel
def _split_leaves(
    tree_arrays: Tree,
    point_arrays: PointColumns,
    start: int,
    stop: int,
    single_split: int,
    buffer_arrays: PartitionBuffers,
) -> None:
    """Split the leaves start:stop once, after `single_split` leaves, or recursively if that is 0."""
    tree, points, buffers = to_pointers((tree_arrays, point_arrays, buffer_arrays))
    root_split = 1
    while 2 * root_split < stop - start:
        root_split *= 2
    for leaf in range(start, start + 1 if single_split else stop):
        # Depth first: the ranges that start at this leaf are as wide as its lowest set bit allows.
        half_width = single_split or (root_split if leaf == start else ((leaf - start) & (start - leaf)) >> 1)
        while half_width >= max(single_split, 1):
            if leaf + half_width < stop:
                _split_range(tree, points, leaf, leaf + half_width, min(leaf + 2 * half_width, stop), buffers)
            half_width >>= 1
        if not single_split:
            _write_leaf(tree, points, leaf)


def _compute_upper_boxes(tree: Tree, n_columns: int) -> None:
    """Fill the bounding boxes of each upper level from the level below."""
    boxes, starts = tree.boxes.reshape(-1, n_columns, 2, FANOUT), tree.level_starts
    for level in range(1, tree.n_levels):
        children = boxes[starts[level - 1] : starts[level]]
        node, child = np.divmod(np.arange(len(children)), FANOUT)
        boxes[starts[level] + node, :, 0, child] = np.fmin.reduce(children[:, :, 0], axis=2)
        boxes[starts[level] + node, :, 1, child] = np.fmax.reduce(children[:, :, 1], axis=2)

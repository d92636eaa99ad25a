"""Each query's start leaf: the one whose region contains it. Queries are searched in the order of these."""

import numpy as np

from .. import refine
from ..jit import Pointer, compile_inline, compile_kernel
from ..simd.memory import advance, to_pointers
from .layout import Tree

BATCH_SIZE = 32


@compile_inline
def descend_split(tree: Tree, point: Pointer, leaf: int, half_width: int) -> int:
    """Return `leaf` or `leaf + half_width`. By the sign bit: LLVM would make a comparison a branch."""
    difference = tree.split_values[leaf + half_width] - point[tree.split_axes[leaf + half_width]] * tree.scale
    return leaf + (half_width & int(np.float64(difference).view(np.int64) >> 63))


@compile_kernel
def find_leaves(
    queries: refine.RowSource, start: int, stop: int, arrays: tuple[Tree, np.ndarray, np.ndarray]
) -> None:
    """Write the start leaves of the queries start:stop. A batch descends together, to hide the latency."""
    tree, points, leaves = to_pointers(arrays)
    stride = len(arrays[1]) // BATCH_SIZE
    for batch_start in range(start, stop, BATCH_SIZE):
        count, half_width = min(BATCH_SIZE, stop - batch_start), tree.root_split
        for i in range(count):
            refine.read_point(queries, batch_start + i, advance(points, i * stride))
            leaves[batch_start + i] = 0
        while half_width:
            for i in range(count):
                leaves[batch_start + i] = descend_split(
                    tree, advance(points, i * stride), leaves[batch_start + i], half_width
                )
            half_width >>= 1


@compile_kernel
def sort_by_leaf(leaves: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    """Counting-sort (query, start leaf) pairs into `out`. `offsets` is n_leaves + 1 zeros on entry."""
    for leaf in leaves:
        offsets[leaf + 1] += 1
    for i in range(1, len(offsets)):
        offsets[i] += offsets[i - 1]
    for query, leaf in enumerate(leaves):
        out[offsets[leaf], 0], out[offsets[leaf], 1] = query, leaf
        offsets[leaf] += 1

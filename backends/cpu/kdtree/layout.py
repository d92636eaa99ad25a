"""The tree in memory.

It is built by binary splits but searched four levels at a time: a node holds the bounding boxes of 16
children. Node j of a level has the children 16 j ... 16 j + 15 of the level below, so there are no pointers.

    leaf    column 0 of 32 points | column 1 of 32 points | ...
    node    column 0: 16 minima, 16 maxima | column 1: 16 minima, 16 maxima | ...

Missing points and children are NaN, which fails every comparison.
"""

from typing import NamedTuple

import numpy as np

FANOUT_BITS = 4
FANOUT = 1 << FANOUT_BITS
NO_DUPLICATE = -1


class Tree(NamedTuple):
    n_leaves: int
    n_levels: int
    root_split: int
    """The number of leaves on the low side of the first split."""
    scale: float
    """Stored coordinates are those of the rows times this power of two."""
    leaves: np.ndarray
    row_indices: np.ndarray
    """The row in each lane of each leaf."""
    boxes: np.ndarray
    level_starts: np.ndarray
    """The first node of each level. Level 0 is just above the leaves."""
    split_axes: np.ndarray
    split_values: np.ndarray
    """The binary splits, each indexed by the first leaf on its high side. Infinite where there is none."""
    next_duplicate: np.ndarray
    """By row: the next identical row, or NO_DUPLICATE. Only the first of a chain is in a leaf."""
    has_duplicates: bool

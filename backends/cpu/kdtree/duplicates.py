"""Collapsing identical rows. Duplicates tie with each other, so no bounding box could prune any of them."""

import numpy as np

from .. import refine
from ..jit import compile_kernel
from ..simd.memory import cast_pointer, to_pointers
from ..sorting import FIBONACCI_HASH_MULTIPLIER
from ..workspace import allocate_aligned
from .layout import NO_DUPLICATE

_HASH_MULTIPLIER = np.uint64(FIBONACCI_HASH_MULTIPLIER)
_MIN_SAMPLE_SIZE = 1024
_MAX_SAMPLE_STRIDE = 31


def find_distinct_rows(source: refine.RowSource, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows to store in the tree, and `next_duplicate`.

    Unless a sample holds some row three times, return every row and an empty array.
    """
    rows = np.arange(n_rows, dtype=np.int32)
    sample = rows[:: max(1, min(_MAX_SAMPLE_STRIDE, n_rows // _MIN_SAMPLE_SIZE))].copy()
    next_duplicate = _link_duplicates(source, sample)
    if not (next_duplicate[next_duplicate[next_duplicate != NO_DUPLICATE]] != NO_DUPLICATE).any():
        return rows, np.empty(0, np.int32)
    next_duplicate = _link_duplicates(source, rows)
    is_first = np.ones(n_rows + 1, bool)
    is_first[next_duplicate] = False  # NO_DUPLICATE indexes the extra last entry
    return np.flatnonzero(is_first[:-1]).astype(np.int32), next_duplicate


def _link_duplicates(source: refine.RowSource, rows: np.ndarray) -> np.ndarray:
    table_bits = (2 * len(rows)).bit_length()
    table, next_duplicate = np.full(1 << table_bits, NO_DUPLICATE, np.int32), np.empty(len(rows), np.int32)
    points = [allocate_aligned(source.n_columns + refine.LANES, np.float64) for _ in range(2)]
    _build_chains(source, rows, table_bits, (table, next_duplicate, np.empty(len(rows), np.uint64), *points))
    return next_duplicate


@compile_kernel
def _build_chains(
    source: refine.RowSource, rows: np.ndarray, table_bits: int, arrays: tuple[np.ndarray, ...]
) -> None:
    """Chain equal rows through a hash table, from the last row to the first so that chains ascend."""
    table, next_duplicate, hashes, point, other_point = to_pointers(arrays)
    for i in range(len(rows)):
        refine.read_point(source, rows[i], point)
        row_hash = np.uint64(0)
        for column in range(source.n_columns):
            word = cast_pointer(point, np.uint64)[column]
            row_hash = (row_hash ^ word ^ ((row_hash ^ word) >> np.uint64(32))) * _HASH_MULTIPLIER
        hashes[i] = row_hash
    for i in range(len(rows) - 1, -1, -1):
        bucket = np.int64(hashes[i] >> np.uint64(64 - table_bits))
        while table[bucket] != NO_DUPLICATE:
            if hashes[table[bucket]] == hashes[i]:
                refine.read_point(source, rows[i], point)
                refine.read_point(source, rows[table[bucket]], other_point)
                column = 0
                while column < source.n_columns and point[column] == other_point[column]:
                    column += 1
                if column == source.n_columns:
                    break
            bucket = (bucket + 1) & ((1 << table_bits) - 1)
        next_duplicate[i], table[bucket] = table[bucket], i

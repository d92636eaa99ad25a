"""How a search is split into tasks: short enough for Ctrl-C, and long enough to repay waking a thread.

Tasks divide the queries. Only when those are too few for the threads do they partition the rows as well.
"""

from typing import NamedTuple

from ..metrics import MetricType
from ..runtime.batching import ceil_div, round_up
from ..runtime.threads import split_range
from .costs import LEAF_SIZE

MIN_SCAN_BYTES_PER_THREAD = 2 << 20
_MIN_TILES_PER_THREAD = 4
_MAX_TILES_PER_TASK = 32
_MAX_RESERVOIR_BYTES_PER_TASK = 4 << 20

# Exact work is counted in values read, with a pair's fixed cost as extra columns.
_PAIR_OVERHEAD_COLUMNS = 16
_MINKOWSKI_SLOWDOWN = 32
_MIN_DIRECT_VALUES_PER_THREAD = 1 << 19
_MAX_DIRECT_VALUES_PER_TASK = 1 << 26
_MAX_DIRECT_RESULTS_PER_TASK = 1 << 18
_MIN_DIRECT_BATCH_SIZE = 16
_MIN_ROWS_PER_NEIGHBOR = 4  # in one pass, which starts by reloading the k results so far

_PAIRWISE_ROW_VALUES = 1 << 16
_PAIRWISE_VALUES_PER_TASK = 1 << 23
_MIN_PAIRWISE_ROWS, _MIN_PAIRWISE_QUERIES = 16, 32

_TREE_ROW_OVERHEAD_COLUMNS = 32
_MAX_TREE_VALUES_PER_TASK = 1 << 24  # a few milliseconds
_MAX_TREE_TASK_SUBDIVISION = 8
_TREE_TASKS_PER_THREAD = 4


class TaskShape(NamedTuple):
    batch_size: int
    """Queries per task."""
    partition_count: int
    """The number of tasks among which one batch's rows are divided."""


class DirectSchedule(NamedTuple):
    shape: TaskShape
    rows_per_pass: int
    """All tasks finish one range of this many rows before the next starts."""
    n_threads: int


def plan_filter_scan(
    n_queries: int,
    block_bytes: int,
    reservoir_bytes: int,
    tile_queries: int,
    can_partition: bool,
    n_threads: int,
) -> TaskShape:
    """Plan the scan of a packed block of `block_bytes`, with `reservoir_bytes` of state per query."""
    max_batch_size = max(
        1, min(_MAX_TILES_PER_TASK * tile_queries, _MAX_RESERVOIR_BYTES_PER_TASK // reservoir_bytes)
    )
    min_batch_count = ceil_div(n_queries, max_batch_size)
    n_threads = min(
        n_threads, 1 + block_bytes * ceil_div(n_queries, tile_queries) // MIN_SCAN_BYTES_PER_THREAD
    )
    has_few_queries = n_queries < _MIN_TILES_PER_THREAD * tile_queries * n_threads
    if has_few_queries and can_partition and block_bytes >= MIN_SCAN_BYTES_PER_THREAD:
        return TaskShape(max_batch_size, max(1, n_threads // min_batch_count))
    batch_size = ceil_div(n_queries, round_up(min_batch_count, n_threads))
    return TaskShape(min(max_batch_size, round_up(batch_size, tile_queries)), 1)


def plan_direct_scan(
    n_rows: int, n_columns: int, n_queries: int, k: int, metric_type: MetricType, n_threads: int
) -> DirectSchedule:
    slowdown = _MINKOWSKI_SLOWDOWN if metric_type == MetricType.MINKOWSKI else 1
    values_per_pair = (n_columns + _PAIR_OVERHEAD_COLUMNS) * slowdown
    values_per_query = n_rows * values_per_pair
    n_threads = min(n_threads, 1 + n_queries * values_per_query // _MIN_DIRECT_VALUES_PER_THREAD)
    batch_size = max(_MIN_DIRECT_BATCH_SIZE, _MIN_DIRECT_VALUES_PER_THREAD // values_per_query)
    batch_size = max(1, min(batch_size, n_queries // n_threads, _MAX_DIRECT_RESULTS_PER_TASK // (k + 1)))
    partition_count = max(1, n_threads // n_queries)
    rows_per_pass = partition_count * _MAX_DIRECT_VALUES_PER_TASK // (batch_size * values_per_pair)
    shape = TaskShape(batch_size, partition_count)
    return DirectSchedule(shape, max(rows_per_pass, _MIN_ROWS_PER_NEIGHBOR * k), n_threads)


def plan_pairwise_tiles(n_rows: int, n_columns: int, n_queries: int) -> list[tuple[int, int, int, int]]:
    """Return the tiles of a distance matrix as (query start, query stop, row start, row stop)."""
    values_per_pair = n_columns + _PAIR_OVERHEAD_COLUMNS
    row_count = max(_MIN_PAIRWISE_ROWS, _PAIRWISE_ROW_VALUES // values_per_pair * 4)
    batch_size = _PAIRWISE_VALUES_PER_TASK // (min(n_rows, row_count) * values_per_pair)
    return [
        (batch.start, batch.stop, rows.start, rows.stop)
        for batch in split_range(n_queries, max(_MIN_PAIRWISE_QUERIES, batch_size))
        for rows in split_range(n_rows, row_count)
    ]


def plan_tree_batch_size(n_queries: int, n_columns: int, nodes_per_query: float, n_threads: int) -> int:
    values_per_query = nodes_per_query * LEAF_SIZE * (n_columns + _TREE_ROW_OVERHEAD_COLUMNS)
    max_batch_size = _MAX_TREE_VALUES_PER_TASK / values_per_query
    balanced_batch_size = n_queries / (_TREE_TASKS_PER_THREAD * n_threads)
    return int(max(min(max_batch_size, balanced_batch_size), max_batch_size / _MAX_TREE_TASK_SUBDIVISION))

"""An index's rows, as segments: one per `add` until they merge, and split into blocks if memory is short."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from ..backends.adapters import PlannedSearcher, RefiningSearcher, TransformingSearcher, ZeroVectorSearcher
from ..backends.base import MAX_ROWS, Dataset
from ..backends.metrics import BaseMetric, TransformedMetric
from ..backends.runtime.threads import split_range
from .arrays import hide_memmap
from .context import SearchContext
from .dispatcher import Dispatcher
from .table import Table

Chunk = TypeVar("Chunk")


def make_searcher(
    rows: Dataset, metric: BaseMetric, context: SearchContext, is_pairwise: bool = False
) -> PlannedSearcher:
    """Create a dispatcher, inside the adapters that the metric needs.

    Parameters
    ----------
    rows : Dataset
    metric : BaseMetric
    context : SearchContext
    is_pairwise : bool, default=False

    Returns
    -------
    PlannedSearcher
    """
    if (backend_metric := get_backend_metric(metric, is_pairwise)) is not metric:
        metric = cast(TransformedMetric, metric)
        make_inner = partial(make_searcher, metric=backend_metric, context=context, is_pairwise=is_pairwise)
        if metric.needs_refinement:
            return RefiningSearcher(rows, metric, make_inner, context.memory.limit)
        return TransformingSearcher(rows, metric, make_inner)
    if metric.is_angular and not context.is_sparse:
        return ZeroVectorSearcher(rows, lambda nonzero: Dispatcher(nonzero, metric, context, is_pairwise))
    return Dispatcher(rows, metric, context, is_pairwise)


def get_backend_metric(metric: BaseMetric, is_pairwise: bool = False) -> BaseMetric:
    """Return the metric that the backends compute in a search by `metric`.

    Parameters
    ----------
    metric : BaseMetric
    is_pairwise : bool, default=False
        A distance matrix has no use for a filter.

    Returns
    -------
    BaseMetric
    """
    if metric.native_metric is None or (is_pairwise and cast(TransformedMetric, metric).needs_refinement):
        return metric
    return metric.native_metric


class Segment:
    """Consecutive rows of an index, and their searcher, which numbers them from 0.

    Parameters
    ----------
    first_row : int
    table : Table
    context : SearchContext
    """

    def __init__(self, first_row: int, table: Table, context: SearchContext) -> None:
        # Once, not in `__reduce__`: joblib writes a large array out once per array object.
        if (source := hide_memmap(table.source)) is not table.source:
            table = table._replace(source=source)
        self.first_row, self.table, self.context = first_row, table, context
        self.row_count: int = table.source.shape[0]
        self.searcher: PlannedSearcher | None = None
        self.sample: Segment | None = None
        """A random sample of the rows, once a radius search has needed one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Segment, (self.first_row, self.table, self.context)  # searchers suit one process and processor

    def get_searcher(self) -> PlannedSearcher:
        """Return the searcher, which is created on first use.

        Returns
        -------
        PlannedSearcher
        """
        searcher = self.searcher = self.searcher or self.make_searcher()
        return searcher

    def make_searcher(self, is_pairwise: bool = False) -> PlannedSearcher:
        """Create a searcher that the segment does not keep.

        Parameters
        ----------
        is_pairwise : bool, default=False

        Returns
        -------
        PlannedSearcher
        """
        metric, table = self.context.metric, self.table
        # A precomputed matrix is read only as queries, a batch at a time.
        rows = Dataset(table.source, table.magnitude) if metric.is_precomputed else table.to_dataset()
        return make_searcher(rows, metric, self.context, is_pairwise)


class Block(NamedTuple):
    """The rows that are searched at one time."""

    segment: Segment
    span: slice | None = None
    """None for the whole segment."""


def open_blocks(blocks: list[Block]) -> Iterator[Segment]:
    """Iterate over blocks. A whole segment keeps its searcher, while a part's is freed after use.

    Parameters
    ----------
    blocks : list of Block

    Yields
    ------
    Segment
    """
    for segment, span in blocks:
        if span is None:
            yield segment
        else:
            yield Segment(segment.first_row + span.start, segment.table.take(span), segment.context)


def estimate_row_footprint(table: Table, metric: BaseMetric) -> int:
    """Return an upper bound on the bytes per row of a search: a converted copy, and the structures.

    Parameters
    ----------
    table : Table
    metric : BaseMetric

    Returns
    -------
    int
    """
    if table.on_device or metric.is_precomputed:
        return 1  # a GPU backend fits its own structures to the device
    row_bytes, column_count = table.row_bytes, table.source.shape[1]
    if table.is_sparse:
        return 5 * row_bytes + 128
    if metric.native_metric is not None:  # the structures hold float64 transformed rows
        return row_bytes + 3 * 8 * (column_count + 1) + 32
    return row_bytes + 2 * max(row_bytes, 4 * column_count) + 32


def is_mapped(array: np.ndarray, read_only: bool) -> bool:
    """Test whether an array is a view of a memory-mapped file.

    Parameters
    ----------
    array : ndarray
    read_only : bool
        Whether the mapping must also be read-only.

    Returns
    -------
    bool
    """
    while isinstance(getattr(array, "base", None), np.ndarray):
        array = cast(np.ndarray, array.base)
    # A copy of a memory map keeps the class, but has no file and no mode.
    return isinstance(array, np.memmap) and array.mode is not None and (array.mode == "r" or not read_only)


def append_geometric(
    chunks: Sequence[Chunk],
    chunk: Chunk,
    count_rows: Callable[[Chunk], int],
    merge: Callable[[Chunk, Chunk], Chunk | None],
) -> list[Chunk]:
    """Append a chunk, and merge it into its predecessor for as long as it is at least half that size.

    So there are about log2(n) chunks, and a row is copied about log2(n) times in all.

    Parameters
    ----------
    chunks : sequence
        It is not modified.
    chunk : object
    count_rows : callable
    merge : callable
        Joins an older and a newer chunk, or returns None to keep them apart.

    Returns
    -------
    list
    """
    older = list(chunks)
    while older and 2 * count_rows(chunk) >= count_rows(older[-1]):
        if (merged := merge(older[-1], chunk)) is None:
            break
        chunk = merged
        older.pop()
    return [*older, chunk]


def append_rows(
    segments: list[Segment], table: Table, copy: bool, context: SearchContext
) -> tuple[list[Segment], list[Block]]:
    """Append rows, leaving `segments` unchanged for the shallow copies that share it.

    Parameters
    ----------
    segments : list of Segment
    table : Table
    copy : bool
        Whether the caller may modify the rows afterwards.
    context : SearchContext

    Returns
    -------
    segments : list of Segment
    blocks : list of Block
    """
    if copy:
        size = table.source.shape[0] * table.row_bytes
        if table.is_sparse or not is_mapped(table.source, size <= context.memory.get_row_budget(size)):
            table = table._replace(source=table.to_dataset(copy=True).values)
    first_row = segments[-1].first_row + segments[-1].row_count if segments else 0

    def merge_segments(older: Segment, newer: Segment) -> Segment | None:
        footprint = max(estimate_row_footprint(each.table, context.metric) for each in (older, newer))
        size = (older.row_count + newer.row_count) * footprint
        if size > context.memory.get_row_budget(size):
            return None
        return Segment(older.first_row, older.table.concatenate(newer.table), context)

    segment = Segment(first_row, table, context)
    segments = append_geometric(segments, segment, lambda each: each.row_count, merge_segments)
    return segments, split_blocks(segments, context)


def split_blocks(segments: list[Segment], context: SearchContext) -> list[Block]:
    """Keep the segments that fit in memory together whole, and split the others.

    Parameters
    ----------
    segments : list of Segment
    context : SearchContext

    Returns
    -------
    list of Block
    """
    blocks, required_bytes = [], 0
    for segment in segments:
        footprint = estimate_row_footprint(segment.table, context.metric)
        used_bytes, required_bytes = required_bytes, required_bytes + segment.row_count * footprint
        budget = context.memory.get_row_budget(required_bytes)
        if (required_bytes <= budget or context.metric.is_precomputed) and segment.row_count <= MAX_ROWS:
            blocks.append(Block(segment))
            continue
        segment.searcher = segment.sample = None
        block_size = min(MAX_ROWS, max(budget - used_bytes, budget // 4) // footprint)
        blocks += [Block(segment, span) for span in split_range(segment.row_count, block_size)]
        required_bytes = max(required_bytes, budget)
    return blocks

"""A radius search within the memory limit, although the number of matches is unknown in advance."""

import math
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from ..backends import merge
from ..backends.base import NEIGHBOR_BYTES, Dataset, RangeResult
from ..backends.metrics import is_sparse
from ..backends.runtime.float_environment import use_default_float_environment
from ..backends.runtime.threads import split_range
from .context import SearchContext
from .memory import check_result_fits
from .segments import Block, Segment, open_blocks
from .table import Table

WORKING_BYTES_PER_MATCH = 64
"""The peak while a radius search collects, sorts and merges a match."""
ROWS_PER_SAMPLE = 32
SAMPLE_SLACK = 8
"""A random sample misses a set that it should hit this many times with probability e**-8."""
_ESTIMATE_QUERY_COUNT = 32
_ESTIMATE_ROW_BYTES = 1 << 18


@use_default_float_environment
def estimate_match_counts(
    segment: Segment, queries: Table, radii: np.ndarray, n_rows: int
) -> tuple[int, float]:
    """Estimate the matches per query from a sample of the queries and of the rows.

    Parameters
    ----------
    segment : Segment
        The rows to sample.
    queries : Table
    radii : ndarray of shape (n_queries,)
    n_rows : int
        The rows of the whole index.

    Returns
    -------
    expected : int
    lower_estimate : float
        Neither a few wide queries nor queries that match themselves raise it.
    """
    selection = slice(0, len(radii), len(radii) // _ESTIMATE_QUERY_COUNT + 1)
    stride = max(16, segment.row_count * segment.table.row_bytes // _ESTIMATE_ROW_BYTES)
    sample = Segment(0, segment.table.take(slice(0, None, stride)), segment.context)
    counts = np.diff(
        sample.get_searcher().search_range(queries.take(selection).to_dataset(), radii[selection]).offsets
    )
    scale = n_rows / sample.row_count
    return 1 + int(counts.mean() * scale), max(0.0, float(np.median(counts)) - 1) * scale


def search_range(
    blocks: list[Block],
    queries: Table,
    first_self_index: int | None,
    radii: np.ndarray,
    expected_count: int,
    context: SearchContext,
) -> Iterator[RangeResult]:
    """Find the rows within each query's radius, in as many parts as the memory limit requires.

    Parameters
    ----------
    blocks : list of Block
    queries : Table
    first_self_index : int or None
        If set, query i excludes row `first_self_index + i`.
    radii : ndarray of shape (n_queries,)
    expected_count : int
        An estimate of the matches per query, for planning.
    context : SearchContext

    Yields
    ------
    RangeResult
        The matches of consecutive queries. Similarities are negated.
    """
    start, size = 0, len(radii)
    while start < len(radii):
        span = slice(start, start + size)
        result = _search_prefix(blocks, queries.take(span), radii[span], expected_count, context)
        query_count = len(result.offsets) - 1
        if first_self_index is not None:
            result = merge.exclude_self_from_range(result, first_self_index + start + np.arange(query_count))
        start, size = start + query_count, 2 * query_count
        yield result


@use_default_float_environment
def _search_prefix(
    blocks: list[Block], table: Table, radii: np.ndarray, expected_count: int, context: SearchContext
) -> RangeResult:
    """Search as many leading queries as a quarter of the memory limit allows, and at least one."""
    max_matches = context.memory.total_bytes // 4 // WORKING_BYTES_PER_MATCH
    queries, query_count = table.to_dataset(), len(radii)
    parts: list[RangeResult] = []
    for segment in open_blocks(blocks):
        if query_count < len(radii):
            queries, radii = queries.take(slice(query_count)), radii[:query_count]
        parts.append(_search_segment_prefix(segment, queries, radii, expected_count, max_matches))
        query_count = len(parts[-1].offsets) - 1
        if segment.first_row:
            np.add(parts[-1].indices, segment.first_row, out=parts[-1].indices)
            offsets = np.sum([part.offsets[: query_count + 1] for part in parts], axis=0)
            query_count = max(1, int(offsets.searchsorted(max_matches, "right")) - 1)
            parts = [merge.truncate_range_result(part, query_count) for part in parts]
        if query_count == 1:
            size = sum(len(part.indices) for part in parts) * NEIGHBOR_BYTES
            check_result_fits(size, context.memory.limit, "lower radius: these are the matches of one query")
    return merge.merge_range_results(parts)


def _search_segment_prefix(
    segment: Segment, queries: Dataset, radii: np.ndarray, expected_count: int, max_matches: int
) -> RangeResult:
    """Search the leading queries, at least one, and stop before their matches exceed `max_matches`.

    A backend call cannot be stopped once it has started. So each call is bounded beforehand to half of
    `max_matches`, and none starts once the actual count has reached the other half.
    """
    searcher = segment.get_searcher()
    if len(radii) == 1 or len(radii) * segment.row_count <= max_matches:
        return searcher.search_range(queries, radii, expected_count)
    call_limit = max_matches // 2
    bounds = np.cumsum(_bound_candidate_counts(segment, queries, radii, call_limit))
    parts, start, match_count = [], 0, 0
    while start < len(radii) and match_count <= call_limit:
        limit = call_limit + (bounds[start - 1] if start else 0)
        span = slice(start, start := max(start + 1, int(bounds.searchsorted(limit, "right"))))
        parts.append(searcher.search_range(queries.take(span), radii[span], expected_count))
        match_count += len(parts[-1].indices)
    return merge.concatenate_range_results(parts)


def _bound_candidate_counts(
    segment: Segment, queries: Dataset, radii: np.ndarray, call_limit: int
) -> np.ndarray:
    """Return a value per query, whose sum over any batch near `call_limit` bounds that batch's candidates.

    The values are counts among a random sample of the rows, plus slack for the rows it misses. Queries
    are sampled only if even one that matches every row is a small fraction of `call_limit`. The
    probability of exceeding the bound falls exponentially with the excess, on any data.
    """
    query_count, rng, is_precomputed = (
        len(radii),
        np.random.default_rng(0),
        segment.context.metric.is_precomputed,
    )
    if is_precomputed and is_sparse(queries.values):
        return np.diff(cast(Any, queries.values).indptr)
    if is_precomputed or segment.row_count <= SAMPLE_SLACK * ROWS_PER_SAMPLE:
        return np.full(query_count, segment.row_count)
    sample = segment.sample = segment.sample or _sample_rows(segment, rng)
    sampled_count = min(query_count, math.ceil(query_count * SAMPLE_SLACK * segment.row_count / call_limit))
    query_indices = np.sort(rng.choice(query_count, sampled_count, replace=False, shuffle=False))
    if queries.on_device:
        queries = Dataset(np.asarray(queries.values), queries.magnitude)
    counts = np.zeros(query_count)
    for span in split_range(sampled_count, call_limit // sample.row_count):  # fits if every pair matches
        batch = query_indices[span]
        counts[batch] = sample.get_searcher().count_candidates(queries.take(batch), radii[batch])
    return (counts * (query_count / sampled_count) + SAMPLE_SLACK) * ROWS_PER_SAMPLE


def _sample_rows(segment: Segment, rng: "np.random.Generator") -> Segment:
    table = segment.table
    if table.on_device:  # a device array supports only slices
        return Segment(0, table._replace(source=np.asarray(table.source[::ROWS_PER_SAMPLE])), segment.context)
    starts = np.arange(0, segment.row_count, ROWS_PER_SAMPLE)
    row_indices = rng.integers(starts, np.minimum(starts + ROWS_PER_SAMPLE, segment.row_count))
    return Segment(0, table.take(row_indices), segment.context)

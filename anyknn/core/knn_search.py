"""A k-nearest search within the memory limit: block by block, in batches of queries."""

import numpy as np

from ..backends import merge
from ..backends.base import NEIGHBOR_BYTES, KnnResult
from ..backends.runtime.batching import get_batch_size
from ..backends.runtime.threads import run_tasks, split_range
from .context import SearchContext
from .progress import Progress, limit_batch_size
from .segments import Block, open_blocks
from .table import Table

_VALUES_PER_COPY_TASK = 1 << 17


def search_knn(
    blocks: list[Block],
    queries: Table,
    first_self_index: int | None,
    k: int,
    context: SearchContext,
    progress: Progress | None = None,
) -> KnnResult:
    """Find the k nearest rows of each query among all the blocks.

    Parameters
    ----------
    blocks : list of Block
    queries : Table
    first_self_index : int or None
        If set, query i excludes row `first_self_index + i`.
    k : int
    context : SearchContext
    progress : callable, optional

    Returns
    -------
    KnnResult
        Similarities are negated.
    """
    query_count, metric = queries.source.shape[0], context.metric
    width = k if first_self_index is None else k + 1
    result_bytes, query_bytes = 4 * width * NEIGHBOR_BYTES, 32
    is_copied = metric.is_angular or not metric.is_native or not queries.is_ready
    if is_copied:
        query_bytes += estimate_query_bytes(queries, context)
    is_one_call = first_self_index is None and len(blocks) == 1 and blocks[0].span is None and not progress
    call_bytes = query_count * (query_bytes + (result_bytes if is_copied else 0))
    if is_one_call and query_count and context.memory.fits_one_batch(call_bytes):
        return blocks[0].segment.get_searcher().search_knn(queries.to_dataset(), k)

    batch_size = get_batch_size(query_bytes + result_bytes, context.memory.total_bytes)
    batches = split_range(query_count, limit_batch_size(batch_size, query_count, progress))
    result = KnnResult(np.empty((query_count, k)), np.empty((query_count, k), np.int64))
    # A self-query carries one more neighbour than the result holds, until the last block is merged.
    overflow = KnnResult(np.empty((query_count, width - k)), np.empty((query_count, width - k), np.int64))
    # Rows are the outer loop, so that a block of a file is read and prepared only once.
    for block_number, segment in enumerate(open_blocks(blocks), 1):
        for batch in batches:
            nearest = segment.get_searcher().search_knn(
                queries.take(batch).to_dataset(), min(width, segment.row_count)
            )
            if first_row := segment.first_row:
                np.add(nearest.indices, first_row, out=nearest.indices)
                previous = [
                    KnnResult(*(array[batch, :first_row] for array in result)),
                    KnnResult(*(array[batch, : max(0, first_row - k)] for array in overflow)),
                ]
                nearest = merge.merge_knn_results([*previous, nearest], width)
            if first_self_index is not None and block_number == len(blocks):
                self_indices = first_self_index + np.arange(batch.start, batch.stop)
                nearest = merge.exclude_self_from_knn(nearest, self_indices)
            for source, target, overflow_target in zip(nearest, result, overflow, strict=True):
                _copy_columns(source[:, :k], target[batch], context.thread_count)
                _copy_columns(source[:, k:], overflow_target[batch], context.thread_count)
            if progress:
                progress((block_number - 1 + batch.stop / query_count) / len(blocks))
    return result


def estimate_query_bytes(queries: Table, context: SearchContext) -> int:
    """Return the memory of one query's converted copies.

    Parameters
    ----------
    queries : Table
    context : SearchContext

    Returns
    -------
    int
    """
    if queries.is_sparse:
        return 4 * queries.row_bytes
    is_widened = not (context.metric.is_native or context.metric.is_precomputed)
    return queries.row_bytes + (2 * 8 * queries.source.shape[1] if is_widened else 0)


def _copy_columns(source: np.ndarray, target: np.ndarray, thread_count: int) -> None:
    def copy_rows(span: slice) -> None:
        target[span, : source.shape[1]] = source[span]

    if source.size:
        run_tasks(copy_rows, split_range(len(source), _VALUES_PER_COPY_TASK // source.shape[1]), thread_count)

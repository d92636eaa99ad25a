"""The neighbour search pipeline, from query files to an output file."""

from collections.abc import Iterator, Sequence
from functools import cache, partial

import numpy as np
import pyarrow as pa

from ..core.validation import check_k
from ..index import Index
from . import cells
from .atomic import PathLike
from .batches import Batch
from .predict import (
    BatchResult,
    Progress,
    build_neighbor_columns,
    compute_batch_size,
    search_batches,
    write_results,
)
from .reader import Reader
from .training import TrainingTable, compute_column_medians
from .writer import TableWriter

UNFILTERED_COST_FACTOR = 1000  # the order of magnitude by which SciPy's metrics are slower per value


def search_file(
    index: Index,
    base: TrainingTable,
    queries: Sequence[PathLike] | None,
    writer: TableWriter,
    k: int,
    *,
    id: str | None = None,
    progress: Progress | None = None,
) -> Reader:
    """Write each query's k nearest rows in `index`, built from `base`. Without `queries`, self-query."""
    check_k(k, len(index), exclude_self=not queries)
    ids = None if base.ids is None else cells.to_arrow(base.ids)
    has_filter = index.metric.is_native or index.metric.native_metric is not None
    cost = base.rows.size * (1 if has_filter else UNFILTERED_COST_FACTOR)
    batch_size = compute_batch_size(cost, 32 * k, index.memory_limit)
    if queries:
        medians = cache(partial(compute_column_medians, base.rows))
        reader = Reader(queries, base.schema, base.reader.options, id=id, medians=medians, keeps_sparse=True)
        results = search_batches(reader, partial(index.query, k=k), k, batch_size, progress)
    else:
        reader, results = base.reader, _search_self(index, ids, k, batch_size, progress)
    write_results(results, partial(build_neighbor_columns, ids=ids), reader, writer)
    return reader


def _search_self(
    index: Index, ids: pa.Array | None, k: int, batch_size: int, progress: Progress | None
) -> Iterator[BatchResult]:
    start = 0
    for distances, indices in index.query_batches(None, k, batch_size=batch_size):
        stop = start + len(indices)
        query_ids = None if ids is None else ids[start:stop]
        yield BatchResult(
            Batch(np.empty((len(indices), 0)), None, query_ids, None, start, 0.0), distances, indices
        )
        start = stop
        if progress:
            progress(stop, stop / len(index))

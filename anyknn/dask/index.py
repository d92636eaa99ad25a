"""The task graph of a search: each shard is searched for each query batch, and the results merge in a tree.

A small training set is simply one shard, replicated on each worker; replicas take batches round-robin.
"""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, Self
from uuid import uuid4

import dask.array as da
import dask.bag as db
import numpy as np
from dask.base import get_scheduler, is_dask_collection
from dask.highlevelgraph import HighLevelGraph
from distributed import futures_of
from scipy.sparse import csr_array

from ..backends.metrics import BaseMetric, make_metric
from ..backends.registry import NAMES
from ..backends.runtime.batching import ceil_div
from ..backends.runtime.threads import resolve_thread_count, split_range
from ..core.arrays import Array, to_numpy
from ..core.input_checks import check_column_names, get_column_names
from ..core.memory import parse_size
from ..core.validation import check_k
from . import placement, tasks
from .alignment import check_row_order
from .inputs import check_rows, chunk_rows, get_chunk_key, get_row_bytes, make_task_name, resolve_chunk_sizes
from .metrics import fit_metric
from .placement import PlacedArray, Replica

SHARD_SIZE = "256MB"
MERGE_FAN_IN = 8
TASK_BYTES = 128 << 20  # for a batch of queries and the results that one merge reads
TASKS_PER_THREAD = 4  # enough to even out the load, with batches still large enough to search efficiently
MIN_BATCH_SIZE = 256
Graph = dict[Any, Any]


class SearchPlan(NamedTuple):
    """The parameters of the tasks that search all shards for one batch of queries."""

    shards_name: str
    replica_schedule: list[list[int]]
    k: int
    metric: BaseMetric

    def add_tasks(self, graph: Graph, token: str, batch: int, queries_key: Any) -> tuple[Any, dict[Any, int]]:
        """Add the search and merge tasks. Return the result's key, and each search task's replica."""
        search = partial(tasks.search_shard, k=self.k)
        merge = partial(tasks.merge_shards, k=self.k, largest_first=self.metric.is_similarity)
        replicas = {
            (f"anyknn_search-{token}", batch, shard): schedule[batch % len(schedule)]
            for shard, schedule in enumerate(self.replica_schedule)
        }
        for key, replica in replicas.items():
            graph[key] = (search, (self.shards_name, replica), queries_key)
        return _add_merge_tree(graph, (f"anyknn_merge-{token}", batch), merge, list(replicas)), replicas


class Index:
    """Rows on a Dask cluster, to search for exact nearest neighbours. Lazy until `persist` or a `compute`.

    Parameters
    ----------
    X : Dask array or DataFrame, local array, sparse matrix or .npy path of shape (n_rows, n_columns)
        The rows. A Dask array may have SciPy sparse chunks. Every worker must be able to read a path.
    metric : str, callable or DistanceMetric, default='euclidean'
        As in `anyknn.Index`.
    p : float, default=2
        The order of the Minkowski metric.
    backend : str, default='auto'
        As in `anyknn.Index`. With 'auto', each worker selects its own.
    n_jobs : int, optional
        Threads per task. None is 1, since Dask runs a task on each of a worker's threads.
    metric_params : dict, optional
        As in `anyknn.Index`. A missing `V` is learned now, from all the rows.
    shard_size : int or str, default='256MB'
        Bytes, or a size such as '1GB'. Consecutive chunks are joined into shards of up to this size.
    targets : Dask or local array of length n_rows, optional
        Values that `neighbors` returns with each neighbour.

    Attributes
    ----------
    n_rows, n_columns, n_shards : int
        The shape of X, and the number of shards that it is split into.
    metric : BaseMetric
        The fitted metric, whose `params` include the learned ones.

    Examples
    --------
    >>> import dask.array as da
    >>> from anyknn.dask import Index
    >>> index = Index(da.from_array([[0], [3], [10], [5]], chunks=2)).persist()
    >>> distances, indices = index.query([[4]], 2)
    >>> indices.compute().tolist()
    [[1, 3]]
    """

    def __init__(
        self,
        X: Array,
        metric: Any = "euclidean",
        p: float = 2,
        backend: str = "auto",
        n_jobs: int | None = None,
        *,
        metric_params: dict[str, Any] | None = None,
        shard_size: int | str = SHARD_SIZE,
        targets: Array | None = None,
    ) -> None:
        resolve_thread_count(n_jobs)
        if backend not in ("auto", *NAMES):  # the workers check that it is available
            raise ValueError(f"unknown backend {backend!r}; choose from auto, {', '.join(NAMES)}")
        check_row_order(X, "X", "row indices would not identify its rows")
        check_row_order(targets, "targets", "it cannot be paired with X")
        self._column_names = get_column_names(X)
        X = check_rows(X, "X", make_metric(metric, p, metric_params))
        self.n_rows, self.n_columns = X.shape
        if not self.n_rows:
            raise ValueError("X has no rows")
        row_count = get_rows_per_shard(X, shard_size)
        self._rows = rows = chunk_rows(X, row_count)
        self.metric = fit_metric(rows, metric, p, metric_params)
        if self.metric.is_precomputed:  # the queries hold the distances, so one shard without values suffices
            rows, row_count = chunk_rows(csr_array(X.shape), self.n_rows), self.n_rows
        if targets is not None:
            targets = resolve_chunk_sizes(targets) if is_dask_collection(targets) else to_numpy(targets)
            if len(targets) != self.n_rows:
                raise ValueError(f"X has {self.n_rows} rows, but there are {len(targets)} targets")
            targets = chunk_rows(targets, row_count).rechunk({0: rows.chunks[0]})
        self._record_dtype = tasks.get_record_dtype(targets)
        counts, chunk_workers = rows.chunks[0], placement.get_chunk_workers(rows)
        self._groups = groups = _group_chunks(counts, row_count)
        self.n_shards = len(groups)
        self._replicas = placement.assign_replicas(
            [sum(counts[chunk] for chunk in group) for group in groups],
            [chunk_workers.get(get_chunk_key(rows, group[0]), []) for group in groups],
            placement.get_worker_threads(),
        )
        self._replica_schedule = placement.build_schedule(self._replicas)
        if not isinstance(X, da.Array):  # then each chunk is a shard, and can be read where it will stay
            assigned_workers = {
                get_chunk_key(rows, replica.shard): replica.worker
                for replica in self._replicas[: self.n_shards]
            }
            placement.set_preferred_workers(rows, assigned_workers)
        options = tasks.IndexOptions(self.metric, backend, n_jobs or 1)
        self._shards = _build_shards(rows, targets, groups, self._replicas, options)

    def __len__(self) -> int:
        return self.n_rows

    def __repr__(self) -> str:
        return f"<Dask Index of {self.n_rows} rows x {self.n_columns} columns in {self.n_shards} shards>"

    def persist(self) -> Self:
        """Load the shards into the workers' memory, so that later queries reuse them and their indexes.

        Waits until they are loaded, and raises if they hold an invalid value.

        Returns
        -------
        self
        """
        scheduler = get_scheduler() or "threads"  # by default, a bag would start a process pool
        shards = self._shards.persist(scheduler=scheduler, optimize_graph=False)  # keeps the annotations
        for future in futures_of(shards):
            if error := future.exception():  # waits, and unlike `result` fetches no rows
                raise error
        self._shards = shards
        if not self.metric.is_precomputed:
            self._rows = _view_shard_rows(shards, self._rows, self._groups)
        return self

    def query(self, queries: Array | None, k: int) -> tuple[da.Array, da.Array]:
        """Find the k nearest rows of each query lazily, with the result of `anyknn.Index.query`.

        Parameters
        ----------
        queries : any type that X may have, of shape (n_queries, n_columns), or None
            None queries each row against the others.
        k : int
            The number of neighbours.

        Returns
        -------
        distances, indices : Dask arrays of shape (n_queries, k)
            The indices are global. Compute both in one `dask.compute`, or the search runs twice.
        """
        result = self.neighbors(queries, k)
        return _select_field(result, "distance"), _select_field(result, "index")

    def neighbors(self, queries: Array | None, k: int) -> da.Array:
        """Find the k nearest rows of each query lazily, as records that include their targets.

        Parameters
        ----------
        queries, k
            As in `query`.

        Returns
        -------
        structured Dask array of shape (n_queries, k)
            It has the fields "distance", "index" and, if the index has `targets`, "target".
        """
        is_self_query = queries is None
        plan = self._plan_search(k, is_self_query)
        check_column_names(queries, "queries", self._column_names)
        check_row_order(queries, "queries", "the result arrays cannot be paired with its rows")
        queries = (
            self._rows if queries is None else check_rows(queries, "queries", self.metric, self.n_columns)
        )
        row_count = self._get_batch_size(queries, int(k))
        queries = chunk_rows(queries, row_count)
        token, names = uuid4().hex, {step: make_task_name(step) for step in ("queries", "neighbors")}
        graph: Graph = {}
        row_counts, assigned_workers = [], {}
        for batch, (chunk, row_slice, first_row) in enumerate(_iter_batches(queries.chunks[0], row_count)):
            slice_batch = partial(
                tasks.slice_queries, row_slice=row_slice, first_row=first_row, metric=self.metric
            )
            graph[names["queries"], batch] = (slice_batch, get_chunk_key(queries, chunk))
            merged, replicas = plan.add_tasks(graph, token, batch, (names["queries"], batch))
            assigned_workers.update(
                {key: self._replicas[replica].worker for key, replica in replicas.items()}
            )
            finish = partial(tasks.exclude_self, first_row=first_row) if is_self_query else np.asarray
            graph[names["neighbors"], batch, 0] = (finish, merged)
            row_counts.append(row_slice.stop - row_slice.start)
        layers = HighLevelGraph.from_collections(names["neighbors"], graph, [queries, self._shards])
        chunks = (tuple(row_counts), (int(k),))
        result = PlacedArray(layers, names["neighbors"], chunks, meta=np.empty((0, 0), self._record_dtype))
        placement.set_preferred_workers(result, assigned_workers)
        return result

    def _plan_search(self, k: int, is_self_query: bool = False) -> SearchPlan:
        """A self-query searches for one more neighbour, to be dropped after the merge."""
        k = check_k(k, self.n_rows, is_self_query) + is_self_query
        return SearchPlan(self._shards.name, self._replica_schedule, k, self.metric)

    def _get_batch_size(self, queries: Array, k: int) -> int:
        """Return a batch size that bounds a task's memory and keeps every worker thread busy."""
        query_bytes = (
            get_row_bytes(queries) + min(self.n_shards, MERGE_FAN_IN) * k * self._record_dtype.itemsize
        )
        batch_count = ceil_div(TASKS_PER_THREAD * sum(placement.get_worker_threads().values()), self.n_shards)
        balanced_size = max(MIN_BATCH_SIZE, ceil_div(queries.shape[0], batch_count))
        return max(1, min(balanced_size, TASK_BYTES // query_bytes))


def search(
    X: Array,
    queries: Array | None,
    k: int,
    metric: Any = "euclidean",
    p: float = 2,
    backend: str = "auto",
    n_jobs: int | None = None,
    *,
    metric_params: dict[str, Any] | None = None,
    shard_size: int | str = SHARD_SIZE,
) -> tuple[da.Array, da.Array]:
    """Find the k nearest rows of X to each query, lazily.

    Parameters
    ----------
    X, metric, p, backend, n_jobs, metric_params, shard_size
        As in `anyknn.dask.Index`.
    queries, k
        As in `anyknn.dask.Index.query`.

    Returns
    -------
    distances, indices : Dask arrays of shape (n_queries, k)
        The indices are global. Compute both in one `dask.compute`, or the search runs twice.

    Examples
    --------
    >>> import dask
    >>> import dask.array as da
    >>> from anyknn.dask import search
    >>> distances, indices = dask.compute(*search(da.from_array([[0], [3], [10]], chunks=2), [[4]], 2))
    >>> distances.tolist(), indices.tolist()
    ([[1.0, 4.0]], [[1, 0]])
    """
    index = Index(X, metric, p, backend, n_jobs, metric_params=metric_params, shard_size=shard_size)
    return index.query(queries, k)


def get_rows_per_shard(X: Array, shard_size: int | str) -> int:
    return max(1, parse_size(shard_size, "shard_size") // get_row_bytes(X))


def _select_field(result: da.Array, name: str) -> da.Array:
    meta = np.empty((0, 0), result.dtype[name])
    return PlacedArray.from_array(
        result.map_blocks(lambda chunk: np.ascontiguousarray(chunk[name]), meta=meta)
    )


def _group_chunks(counts: tuple[int, ...], row_count: int) -> list[list[int]]:
    """Return the chunk indices of each shard, without the empty chunks."""
    groups: list[list[int]] = []
    capacity = 0
    for chunk, count in enumerate(counts):
        if count > max(capacity, 0):
            groups.append([])
            capacity = row_count
        if count:
            groups[-1].append(chunk)
            capacity -= count
    return groups


def _build_shards(
    rows: da.Array,
    targets: da.Array | None,
    groups: list[list[int]],
    replicas: list[Replica],
    options: tasks.IndexOptions,
) -> db.Bag:
    """Return a bag with a partition for each replica of a shard."""
    loaded, name = make_task_name("load"), make_task_name("shard")
    first_rows = [0, *accumulate(rows.chunks[0])]
    graph: Graph = {}
    assigned_workers: dict[Any, str | None] = {}
    for replica_index, replica in enumerate(replicas):
        graph[name, replica_index] = (tasks.replicate_shard, (loaded, replica.shard))
        assigned_workers[name, replica_index] = replica.worker
    for shard, group in enumerate(groups):
        assigned_workers[loaded, shard] = replicas[shard].worker
        graph[loaded, shard] = (
            partial(tasks.make_shard, first_rows=[first_rows[chunk] for chunk in group], options=options),
            [get_chunk_key(rows, chunk) for chunk in group],
            [] if targets is None else [get_chunk_key(targets, chunk) for chunk in group],
        )
    sources = [rows] if targets is None else [rows, targets]
    shards = db.Bag(HighLevelGraph.from_collections(name, graph, sources), name, len(replicas))
    placement.set_preferred_workers(shards, assigned_workers)
    return shards


def _view_shard_rows(shards: db.Bag, rows: da.Array, groups: list[list[int]]) -> da.Array:
    """Return `rows` read back from the shards, so that its source is neither retained nor evaluated again."""
    name, counts = make_task_name("rows"), rows.chunks[0]
    locations = dict.fromkeys(range(len(counts)), (0, 0))  # shard and offset; empty chunks are in no group
    for shard, group in enumerate(groups):
        offsets = accumulate((counts[chunk] for chunk in group), initial=0)
        locations |= {chunk: (shard, offset) for chunk, offset in zip(group, offsets, strict=False)}
    graph: Graph = {
        (name, chunk, 0): (tasks.slice_shard, (shards.name, shard), offset, offset + counts[chunk])
        for chunk, (shard, offset) in locations.items()
    }
    return da.Array(
        HighLevelGraph.from_collections(name, graph, [shards]), name, rows.chunks, meta=rows._meta
    )


def _iter_batches(counts: tuple[int, ...], row_count: int) -> Iterator[tuple[int, slice, int]]:
    """Split each chunk into equal batches, and yield each one's chunk, slice and global first row."""
    if not any(counts):
        yield 0, slice(0, 0), 0
    first_row = 0
    for chunk, count in enumerate(counts):
        for row_slice in split_range(count, ceil_div(count, max(1, ceil_div(count, row_count)))):
            yield chunk, row_slice, first_row + row_slice.start
        first_row += count


def _add_merge_tree(graph: Graph, prefix: tuple, merge: Any, parts: list[Any]) -> Any:
    """Add tasks that merge adjacent parts until one is left, and return its key."""
    level = 0
    while len(parts) > 1:
        groups = split_range(len(parts), MERGE_FAN_IN)
        graph.update({(*prefix, level, group.start): (merge, parts[group]) for group in groups})
        parts = [(*prefix, level, group.start) for group in groups]
        level += 1
    return parts[0]

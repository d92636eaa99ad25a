"""The public search interface: `Index`, `search` and `pairwise_distances`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from .backends import merge
from .backends.base import NEIGHBOR_BYTES, Dataset, Plan, PreparedQuery, RangeResult
from .backends.metrics import BaseMetric, is_sparse, make_metric
from .backends.runtime.batching import get_batch_size
from .backends.runtime.float_environment import use_default_float_environment
from .backends.runtime.threads import split_range
from .core.arrays import Array, convert_all_like, convert_like, make_template, to_ragged, to_unmasked_numpy
from .core.context import SearchContext
from .core.devices import Device, adopt_device_array, parse_devices
from .core.dispatcher import TYPICAL_MATCH_COUNT, start_backend
from .core.input_checks import ColumnNames, check_column_names, get_column_names
from .core.knn_search import estimate_query_bytes, search_knn
from .core.mappings import FileGuard, find_guards
from .core.memory import check_result_fits, parse_limit
from .core.prepared_query import PreparedQueryCache
from .core.progress import Progress, limit_batch_size, open_progress_reporter
from .core.range_search import estimate_match_counts, search_range
from .core.segments import Segment, append_rows, get_backend_metric, open_blocks, split_blocks
from .core.table import Table
from .core.validation import check_fits_metric, check_k, check_precomputed, check_radii, check_table

_STREAM_INSTEAD = "ask for less, or stream the results with Index.query_batches"
_RAGGED_BYTES_PER_QUERY = 256  # two array objects
QueryTables = list[tuple[Table, int | None]]
"""Consecutive queries. A table of the index's own rows comes with the index of its first row."""


class Index:
    """Rows to search for exact nearest neighbours.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_rows, n_columns), or path of a .npy file
        The rows. With `metric="precomputed"`, their square distance matrix.
    metric : str, callable or DistanceMetric, default="euclidean"
        Any metric of scikit-learn's neighbour estimators, or "inner_product".
    p : float, default=2
        The order of "minkowski", above 0.
    backend : str, default="auto"
        "auto", or a name from `available_backends()`. It never changes the result.
    n_jobs : int, optional
        The number of threads. By default, every core that the process may use.
    metric_params : dict, optional
        The metric's parameters, such as `w`, `V` or `VI`, or a function's keyword arguments.
    memory_limit : int or str, optional
        Bytes, or text such as "2GB". Rows that need more are searched in blocks.
    copy : bool, default=True
        False saves the copy of X, which the caller must then not modify.
    device : int, str or list, optional
        The GPU to search on, by index or as "cuda:1", or several GPUs that share the rows.

    Attributes
    ----------
    n_rows, n_columns : int

    Examples
    --------
    >>> import anyknn
    >>> index = anyknn.Index([[0, 0], [3, 4], [6, 8]])
    >>> index.query([[3, 0]], k=2)
    (array([[3., 4.]]), array([[0, 1]]))
    """

    _file_guards: frozenset[FileGuard] = frozenset()
    _is_template_bound = False

    @use_default_float_environment
    def __init__(
        self,
        X: Array,
        metric: Any = "euclidean",
        p: float = 2,
        backend: str = "auto",
        n_jobs: int | None = None,
        *,
        metric_params: Mapping[str, Any] | None = None,
        memory_limit: int | str | None = None,
        copy: bool = True,
        device: Device = None,
    ) -> None:
        if metric_params and isinstance(metric, str) and isinstance(metric_params, Mapping):
            metric_params = {name: _copy_param(value, name) for name, value in metric_params.items()}
        self.backend, self.n_jobs, self.memory_limit = backend, n_jobs, parse_limit(memory_limit)
        is_plain, device_indices = type(X) is np.ndarray, None if device is None else parse_devices(device)
        metric, has_sparse_rows = make_metric(metric, p, metric_params), not is_plain and is_sparse(X)
        self._context = context = SearchContext(
            metric, backend, n_jobs, self.memory_limit, device_indices, has_sparse_rows
        )
        if has_sparse_rows:  # a transform would make them dense
            context.get_candidates(metric)
        elif metric.is_native:  # otherwise the backends depend on what `fit` finds
            self._check_backends()
        self._column_names: ColumnNames | None = None if is_plain else get_column_names(X)
        table = self._check_input(X, "X", None)
        self.n_rows, self.n_columns = table.source.shape
        if not self.n_rows:
            raise ValueError("X has no rows")
        if metric.is_native:
            check_fits_metric(table, metric)
        else:
            context.metric = metric.fit(table.source)
            self._check_backends()
        self._template = None if is_plain else make_template(X)
        self._segments: list[Segment] = []
        self._append(table, copy)

    def __len__(self) -> int:
        return self.n_rows

    def __repr__(self) -> str:
        shape = f"{self.n_rows} rows x {self.n_columns} columns"
        return f"<Index of {shape}, metric={self.metric.name!r}, backend={self.backend!r}>"

    def __copy__(self) -> "Index":
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))  # not the pickled state, which omits X's library
        return duplicate

    def __getstate__(self) -> dict[str, Any]:
        self._check_mapped_files()
        # Another process may lack X's library or device, and another machine may have less memory.
        return {**vars(self), "_template": None, "_blocks": None, "_file_guards": frozenset()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._blocks = split_blocks(self._segments, self._context)

    @property
    def metric(self) -> BaseMetric:
        """The metric object, fitted to X."""
        return self._context.metric

    @property
    def metric_params(self) -> dict[str, Any]:
        """The metric's parameters, with those that were learned from X."""
        return dict(self._context.metric.params)

    @property
    def last_plan(self) -> Plan | None:
        """The plan of the latest call to a backend, or None before the first search."""
        decision = self._context.last_decision
        return decision.make_plan() if decision else None

    @use_default_float_environment
    def add(self, X: Array) -> None:
        """Append rows, numbered after the present ones, without rebuilding the whole index.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_added, n_columns), or path of a .npy file
            Always copied, unless it is memory-mapped. It does not change learned `metric_params`.

        Examples
        --------
        >>> import anyknn
        >>> index = anyknn.Index([[0.0], [1.0]])
        >>> index.add([[5.0]])
        >>> index.query([[4.0]], k=1)[1]
        array([[2]])
        """
        if self._context.metric.is_precomputed:
            raise ValueError("add cannot extend a precomputed matrix; build an Index of the whole matrix")
        self._check_mapped_files()
        table = self._check_input(X, "X", self.n_columns)
        if added_count := table.source.shape[0]:
            self._append(table, copy=True)
            self.n_rows += added_count
            self._column_names = self._column_names or get_column_names(X)

    @use_default_float_environment
    def plan(self, n_queries: int, k: int) -> Plan:
        """Select the backend that a query would use now, without running it.

        Parameters
        ----------
        n_queries : int
        k : int

        Returns
        -------
        Plan
            The backend, the reason, and each backend's estimated seconds.
        """
        if n_queries < 0:
            raise ValueError(f"n_queries cannot be negative, got {n_queries}")
        k = check_k(k, self.n_rows)
        self._check_mapped_files()
        segment = next(open_blocks(self._blocks))
        return segment.get_searcher().plan(n_queries, min(k, segment.row_count))

    def query(
        self, queries: Array | None, k: int, *, progress: Progress | bool | None = None
    ) -> tuple[Array, Array]:
        """Find the k nearest rows of each query.

        Parameters
        ----------
        queries : array-like or sparse matrix of shape (n_queries, n_columns), or None
            None searches for the indexed rows, and excludes each from its own result.
        k : int
        progress : bool or callable, optional
            True for a progress bar, or a function to call with the fraction done.

        Returns
        -------
        distances : array of float64, of shape (n_queries, k)
            Ascending, with ties ordered by row index. Inner products come largest first.
        indices : array of int64, of shape (n_queries, k)
            Both are in the queries' array library, on their device.

        Examples
        --------
        >>> import anyknn
        >>> anyknn.Index([[0], [1], [3]]).query(None, k=1)[1].ravel()
        array([1, 0, 1])
        """
        if self._file_guards:
            self._check_mapped_files()
        if progress:
            with open_progress_reporter(progress) as report:
                return self._query(queries, k, report)
        return self._prepared.search(queries, k, self._prepare_query) or self._query(queries, k, None)

    def query_radius(
        self, queries: Array | None, radius: Array, *, progress: Progress | bool | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Find the rows within a radius of each query, boundary included.

        Parameters
        ----------
        queries : array-like or sparse matrix of shape (n_queries, n_columns), or None
            None searches for the indexed rows, and excludes each from its own result.
        radius : float, or array-like of shape (n_queries,)
            For inner products, the least product to report.
        progress : bool or callable, optional
            True for a progress bar, or a function to call with the fraction done.

        Returns
        -------
        distances, indices : ndarray of object, of shape (n_queries,)
            One array per query, nearest first, in the queries' array library and on their device.

        Examples
        --------
        >>> import anyknn
        >>> distances, indices = anyknn.Index([[0], [1], [3]]).query_radius([[1]], radius=1)
        >>> indices[0]
        array([1, 0])
        """
        tables, radii = self._check_range_queries(queries, radius)
        result = None
        if segment := None if progress else self._get_device_segment(tables):
            ((table, first_self_index),) = tables
            result = segment.get_searcher().search_range_on_device(
                table.to_dataset(), radii, first_self_index
            )
        if result is None:
            result = self._collect_range(tables, radii, progress)
        elif self.memory_limit:
            check_result_fits(result.offsets[-1] * NEIGHBOR_BYTES, self.memory_limit, _STREAM_INSTEAD)
        return to_ragged(result, self._get_template(queries))

    def query_radius_flat(
        self, queries: Array | None, radius: Array, *, progress: Progress | bool | None = None
    ) -> RangeResult:
        """Run `query_radius` with a flat result, which is faster for many queries.

        Parameters
        ----------
        queries, radius, progress
            As for `query_radius`.

        Returns
        -------
        RangeResult
            NumPy arrays `distances`, `indices` and `offsets`. Query i owns `offsets[i]:offsets[i + 1]`.
        """
        return self._collect_range(*self._check_range_queries(queries, radius), progress)

    def query_batches(
        self,
        queries: Array | None,
        k: int | None = None,
        *,
        radius: Array | None = None,
        batch_size: int | None = None,
    ) -> Iterator[tuple[Array, Array]]:
        """Run `query` or `query_radius` on consecutive batches, so that no more than one is in memory.

        Parameters
        ----------
        queries : array-like or sparse matrix of shape (n_queries, n_columns), or None
        k : int, optional
        radius : float, or array-like of shape (n_queries,), optional
            Exactly one of `k` and `radius` is required.
        batch_size : int, optional
            Queries per batch. By default, as many as the memory limit allows.

        Returns
        -------
        iterator of (distances, indices)

        Examples
        --------
        >>> import anyknn
        >>> index = anyknn.Index([[0], [1], [3]])
        >>> [indices.tolist() for _, indices in index.query_batches(None, k=1, batch_size=2)]
        [[[1], [0]], [[1]]]
        """
        if (k is None) == (radius is None):
            raise ValueError("give either k or radius")
        if batch_size is not None and batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}")
        template = self._get_template(queries)
        if k is None:
            tables, radii = self._check_range_queries(queries, radius)
            results = self._iterate_range(tables, radii, batch_size, is_streamed=True)
            return self._guard_batches(to_ragged(result, template) for result in results)
        k = check_k(k, self.n_rows, queries is None)
        tables = self._check_queries(queries)
        batch_size = batch_size or get_batch_size(k * NEIGHBOR_BYTES, self._context.memory.total_bytes)
        largest = min(batch_size, max(table.source.shape[0] for table, _ in tables))
        check_result_fits(largest * k * NEIGHBOR_BYTES, self.memory_limit, "lower k or batch_size")
        search_batch = use_default_float_environment(self._search_knn)
        return self._guard_batches(
            search_batch([batch], k, template) for batch in _split_tables(tables, batch_size)
        )

    def _check_backends(self) -> None:
        context = self._context
        metric = get_backend_metric(context.metric)
        candidates = context.get_candidates(metric)
        if context.device_indices:
            start_backend(next(iter(candidates.values())).configure(context.device_indices), metric, True)

    def _check_input(self, data: Array, name: str, n_columns: int | None) -> Table:
        context = self._context
        if type(data) is not np.ndarray:
            check_column_names(data, name, self._column_names)
            data = adopt_device_array(data, context)
        table = check_table(data, name, context.thread_count, n_columns, context.metric.allows_nan)
        if context.metric.is_precomputed:
            check_precomputed(table, name)
        elif table.is_sparse != context.is_sparse:
            return table._replace(is_sparse=context.is_sparse)
        return table

    def _check_queries(self, queries: Array | None) -> QueryTables:
        if queries is None:
            return [(segment.table, segment.first_row) for segment in self._segments]
        return [(self._check_input(queries, "queries", self.n_columns), None)]

    @use_default_float_environment
    def _check_range_queries(self, queries: Array | None, radius: Array) -> tuple[QueryTables, np.ndarray]:
        self._check_mapped_files()
        tables = self._check_queries(queries)
        query_count = self.n_rows if queries is None else tables[0][0].source.shape[0]
        return tables, check_radii(radius, query_count, self._context.metric)

    def _check_mapped_files(self) -> None:
        for guard in self._file_guards:
            guard.check_unchanged()

    def _guard_batches(self, batches: Iterable[tuple[Array, Array]]) -> Iterator[tuple[Array, Array]]:
        self._check_mapped_files()
        for batch in batches:
            yield batch
            self._check_mapped_files()  # any time may have passed while the generator was suspended

    def _append(self, table: Table, copy: bool) -> None:
        self._segments, self._blocks = append_rows(self._segments, table, copy, self._context)
        self._prepared = PreparedQueryCache(self.n_columns, self._context)
        if self._file_guards or type(table.source) is np.memmap:
            self._file_guards = find_guards(segment.table.source for segment in self._segments)

    def _get_template(self, queries: Array | None) -> Array:
        return self._template if queries is None or self._is_template_bound else queries

    def _get_sole_segment(self) -> Segment | None:
        return self._segments[0] if len(self._blocks) == 1 and self._blocks[0].span is None else None

    def _get_device_segment(self, tables: QueryTables) -> Segment | None:
        """Return the only segment if the queries are on a device, where the result can then stay."""
        return self._get_sole_segment() if tables[0][0].on_device else None

    def _prepare_query(self, query: Dataset, k: int) -> PreparedQuery | None:
        segment = self._get_sole_segment()
        return segment.get_searcher().prepare_query(query, k) if segment and 1 <= k <= self.n_rows else None

    def _restore_sign(self, distances: np.ndarray) -> None:
        if self._context.metric.is_similarity:
            np.subtract(0.0, distances, out=distances)

    @use_default_float_environment
    def _query(self, queries: Array | None, k: int, progress: Progress | None) -> tuple[Array, Array]:
        k = check_k(k, self.n_rows, queries is None)
        tables = self._check_queries(queries)
        query_count = self.n_rows if queries is None else tables[0][0].source.shape[0]
        check_result_fits(query_count * k * NEIGHBOR_BYTES, self.memory_limit, _STREAM_INSTEAD)
        return self._search_knn(tables, k, self._get_template(queries), progress)

    def _search_knn(
        self, tables: QueryTables, k: int, template: Array, progress: Progress | None = None
    ) -> tuple[Array, Array]:
        table, first_self_index = tables[0]
        is_numpy = template is None or type(template) is np.ndarray
        segment = None if is_numpy or progress else self._get_device_segment(tables)
        if segment and (
            result := segment.get_searcher().search_knn_on_device(table.to_dataset(), k, first_self_index)
        ):
            distances, indices = convert_all_like(result, template)
            return distances, indices
        if len(tables) == 1:
            distances, indices = search_knn(self._blocks, table, first_self_index, k, self._context, progress)
        else:
            distances, indices = np.empty((self.n_rows, k)), np.empty((self.n_rows, k), np.int64)
            for table, first in tables:
                span = slice(first, (first or 0) + table.source.shape[0])
                distances[span], indices[span] = search_knn(self._blocks, table, first, k, self._context)
                if progress:
                    progress(span.stop / self.n_rows)
        self._restore_sign(distances)
        if not is_numpy:
            distances, indices = convert_all_like((distances, indices), template)
        return distances, indices

    @use_default_float_environment
    def _collect_range(
        self, tables: QueryTables, radii: np.ndarray, progress: Progress | bool | None
    ) -> RangeResult:
        table, first_self_index = tables[0]
        if (
            len(radii) == 1
            and first_self_index is None
            and not progress
            and (segment := self._get_sole_segment())
        ):
            result = segment.get_searcher().search_range(table.to_dataset(), radii, TYPICAL_MATCH_COUNT)
            check_result_fits(len(result.indices) * NEIGHBOR_BYTES, self.memory_limit, "lower radius")
            self._restore_sign(result.distances)
            return result
        batches: list[RangeResult] = []
        match_counts, size, has_all_batches = [], 0, True
        with open_progress_reporter(progress) as report:
            for batch in self._iterate_range(tables, radii, None, is_streamed=False, progress=report):
                size += len(batch.indices) * NEIGHBOR_BYTES
                check_result_fits(size, self.memory_limit, _STREAM_INSTEAD)
                batches.append(batch)
                match_counts.append(batch.offsets[1:] - batch.offsets[:-1])
                # Concatenation doubles the size. Past half the limit, only count, and then search again.
                if 2 * size > self._context.memory.total_bytes:
                    batches, has_all_batches = [], False
        if has_all_batches:
            return merge.concatenate_range_results(batches)
        offsets, start = merge.counts_to_offsets(np.concatenate(match_counts)), 0
        result = RangeResult(np.empty(offsets[-1]), np.empty(offsets[-1], np.int64), offsets)
        for batch in self._iterate_range(tables, radii, None, is_streamed=True):
            span = slice(start, start := start + len(batch.indices))
            result.distances[span], result.indices[span] = batch.distances, batch.indices
        return result

    def _iterate_range(
        self,
        tables: QueryTables,
        radii: np.ndarray,
        batch_size: int | None,
        is_streamed: bool,
        progress: Progress | None = None,
    ) -> Iterator[RangeResult]:
        context, query_count, first_table = self._context, len(radii), tables[0][0]
        expected_count = min(self.n_rows, TYPICAL_MATCH_COUNT)
        is_small = context.memory.fits_one_batch(query_count * self.n_rows * NEIGHBOR_BYTES)
        if not is_small and not context.metric.is_precomputed:
            first_radii = radii[: first_table.source.shape[0]]
            expected_count, min_count = estimate_match_counts(
                self._segments[0], first_table, first_radii, self.n_rows
            )
            if not is_streamed:
                check_result_fits(
                    query_count * min_count * NEIGHBOR_BYTES, self.memory_limit, _STREAM_INSTEAD
                )
        query_bytes = estimate_query_bytes(first_table, context) + 2 * expected_count * NEIGHBOR_BYTES
        query_bytes += _RAGGED_BYTES_PER_QUERY if is_streamed else 0
        size = batch_size or get_batch_size(query_bytes, context.memory.total_bytes)
        done_count = 0
        for table, first in _split_tables(tables, limit_batch_size(size, query_count, progress)):
            batch_radii = radii[done_count : done_count + table.source.shape[0]]
            parts = search_range(self._blocks, table, first, batch_radii, expected_count, context)
            for part in [self._join_parts(parts)] if batch_size else parts:
                self._restore_sign(part.distances)
                done_count += len(part.offsets) - 1
                if progress:
                    progress(done_count / query_count)
                yield part

    def _join_parts(self, parts: Iterator[RangeResult]) -> RangeResult:
        collected, size = [], 0
        for part in parts:
            size += len(part.indices) * NEIGHBOR_BYTES
            check_result_fits(size, self.memory_limit, "lower radius or batch_size")
            collected.append(part)
        return merge.concatenate_range_results(collected)

    @use_default_float_environment
    def _compute_pairwise(self, queries: Array, progress: Progress | None) -> Array:
        context, table = self._context, self._check_input(queries, "X", self.n_columns)
        query_count = table.source.shape[0]
        check_result_fits(query_count * self.n_rows * 8, self.memory_limit, "pass fewer rows at a time")
        if not progress and (segment := self._get_device_segment([(table, None)])):
            matrix = segment.make_searcher(is_pairwise=True).compute_pairwise_on_device(table.to_dataset())
            if matrix is not None:
                return convert_like(matrix, queries)
        query_bytes = estimate_query_bytes(table, context)
        is_one_call = not progress and context.memory.fits_one_batch(query_count * query_bytes)
        if is_one_call and query_count and not self.memory_limit and (segment := self._get_sole_segment()):
            matrix = segment.make_searcher(is_pairwise=True).compute_pairwise(table.to_dataset())
        else:
            matrix = np.empty((query_count, self.n_rows))
            size = get_batch_size(query_bytes + 8 * self.n_rows, context.memory.total_bytes)
            for segment in open_blocks(self._blocks):
                searcher, start = segment.make_searcher(is_pairwise=True), segment.first_row
                for batch in split_range(query_count, limit_batch_size(size, query_count, progress)):
                    matrix[batch, start : start + segment.row_count] = searcher.compute_pairwise(
                        table.take(batch).to_dataset()
                    )
                    if progress:
                        progress((start + segment.row_count * batch.stop / query_count) / self.n_rows)
        self._restore_sign(matrix)
        return convert_like(matrix, queries)


def bind_template(index: Index, template: Array) -> Index:
    """Choose the array library and device of the results, for queries that are a backend's device arrays.

    Parameters
    ----------
    index : Index
    template : array

    Returns
    -------
    Index
        A shallow copy, whose results are converted like `template`.
    """
    duplicate = index.__copy__()
    duplicate._template, duplicate._is_template_bound = template, True
    return duplicate


def _copy_param(value: Any, name: str) -> Any:
    return (
        to_unmasked_numpy(value, name).copy() if getattr(value, "ndim", 0) or type(value) is list else value
    )


def _split_tables(tables: QueryTables, size: int) -> Iterator[tuple[Table, int | None]]:
    for table, first in tables:
        for span in split_range(table.source.shape[0], size):
            yield table.take(span), None if first is None else first + span.start


def search(
    X: Array,
    queries: Array | None,
    k: int,
    metric: Any = "euclidean",
    p: float = 2,
    backend: str = "auto",
    n_jobs: int | None = None,
    *,
    metric_params: Mapping[str, Any] | None = None,
    memory_limit: int | str | None = None,
    progress: Progress | bool | None = None,
    device: Device = None,
) -> tuple[Array, Array]:
    """Find the k nearest rows of X to each query, without copying X.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_rows, n_columns), or path of a .npy file
    queries : array-like or sparse matrix of shape (n_queries, n_columns), or None
        None searches for the rows of X, and excludes each from its own result.
    k : int
    metric, p, backend, n_jobs, metric_params, memory_limit, device
        As for `Index`.
    progress : bool or callable, optional
        True for a progress bar, or a function to call with the fraction done.

    Returns
    -------
    distances : array of float64, of shape (n_queries, k)
        Ascending, with ties ordered by row index. Inner products come largest first.
    indices : array of int64, of shape (n_queries, k)

    Examples
    --------
    >>> import anyknn
    >>> anyknn.search([[0, 0], [3, 4], [6, 8]], [[3, 3]], k=2, metric="manhattan")
    (array([[1., 6.]]), array([[1, 0]]))
    """
    options: dict[str, Any] = {"metric_params": metric_params, "memory_limit": memory_limit, "device": device}
    return Index(X, metric, p, backend, n_jobs, copy=False, **options).query(queries, k, progress=progress)


def pairwise_distances(
    X: Array,
    Y: Array | None = None,
    metric: Any = "euclidean",
    p: float = 2,
    backend: str = "auto",
    n_jobs: int | None = None,
    *,
    metric_params: Mapping[str, Any] | None = None,
    memory_limit: int | str | None = None,
    progress: Progress | bool | None = None,
    device: Device = None,
) -> Array:
    """Compute the distance from each row of X to each row of Y, with the bits that a search gives.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_x, n_columns)
    Y : array-like or sparse matrix of shape (n_y, n_columns), optional
        X by default. Missing `metric_params` are learned from it.
    metric, p, backend, n_jobs, metric_params, memory_limit, device
        As for `Index`.
    progress : bool or callable, optional
        True for a progress bar, or a function to call with the fraction done.

    Returns
    -------
    array of float64, of shape (n_x, n_y)
        In X's array library, on its device.

    Examples
    --------
    >>> import anyknn
    >>> anyknn.pairwise_distances([[0, 0]], [[3, 4], [6, 8]])
    array([[ 5., 10.]])
    """
    options: dict[str, Any] = {"metric_params": metric_params, "memory_limit": memory_limit, "device": device}
    index = Index(X if Y is None else Y, metric, p, backend, n_jobs, copy=False, **options)
    if not progress:
        return index._compute_pairwise(X, None)
    with open_progress_reporter(progress) as report:
        return index._compute_pairwise(X, report)

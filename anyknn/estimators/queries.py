"""The neighbour queries and graphs of scikit-learn's estimators, and blockwise reduction of their results."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn import get_config

from ..backends import merge
from ..backends.base import Plan, RangeResult
from ..backends.ops import DeviceOps
from ..backends.runtime import threads
from ..backends.runtime.float_environment import use_default_float_environment
from ..core.arrays import (
    Array,
    check_unmasked,
    convert_all_like,
    get_namespace,
    lacks_float64,
    to_numpy,
    to_ragged,
    to_unmasked_numpy,
)
from ..core.devices import move_to_float64_device
from ..core.memory import MIN_LIMIT, check_result_fits, parse_limit
from ..index import Index
from ..preprocessing.arrays import concatenate_rows, has_array_namespace
from .base import NeighborsBase
from .parameters import KnnParameters

Reducer = Callable[[Array, Array, Array | None], list[Array]]
"""Maps (distances, indices, the queries' row indices in a self-query) to arrays with a row per query."""
DeviceReducer = Callable[[DeviceOps, Array, Array], list[Array]]
"""Maps (operations, distances, indices) to the same values, as buffers of the operations."""
_BLOCK_NEIGHBORS = 1 << 16
_BLOCK_BYTES, _DEVICE_BLOCK_BYTES = 2 << 20, 128 << 20
_RESULT_SIZE_REMEDY = "pass fewer queries at a time"


@dataclass(eq=False, repr=False)
class KNeighborsMixin(KnnParameters, NeighborsBase):
    def kneighbors(
        self, X: Array | None = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Find the k nearest training rows of each query, ordered by (distance, index).

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), optional
            The queries. None queries each training row against the others.
        n_neighbors : int, optional
            k. Defaults to the estimator's `n_neighbors`.
        return_distance : bool, default=True
            If False, return only the indices.

        Returns
        -------
        distances : array of shape (n_queries, k)
            float64 distances. Omitted unless `return_distance`.
        indices : array of shape (n_queries, k)
            int64 indices of training rows.
        """
        queries = self._check_queries(X)
        result = self._convert_results(X, *self._search_knn(queries, self._check_k(n_neighbors, queries)))
        return result if return_distance else result[1]

    def kneighbors_batches(
        self, X: Array | None = None, n_neighbors: int | None = None
    ) -> Iterator[tuple[Array, ...]]:
        """Run `kneighbors` on consecutive batches of queries, so that the whole result is never in memory.

        Parameters
        ----------
        X, n_neighbors
            As in `kneighbors`.

        Returns
        -------
        iterator of (distances, indices)
            The result for each batch, in query order.
        """
        queries = self._check_queries(X)
        batches = self._iter_knn_batches(queries, self._check_k(n_neighbors, queries))
        return (self._convert_results(X, *result) for result in batches)

    def kneighbors_graph(
        self, X: Array | None = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> Any:
        """Build the graph of each query's k nearest training rows.

        Parameters
        ----------
        X, n_neighbors
            As in `kneighbors`.
        mode : {'connectivity', 'distance'}, default='connectivity'
            Whether the graph stores ones or distances.

        Returns
        -------
        CSR matrix of shape (n_queries, n_samples_fit_)
            Each row's entries are stored nearest first.
        """
        _check_mode(mode)
        queries = self._check_queries(X)
        distances, indices = map(to_numpy, self._search_knn(queries, self._check_k(n_neighbors, queries)))
        offsets = np.arange(0, indices.size + 1, indices.shape[1])
        return _make_graph(
            RangeResult(distances.ravel(), indices.ravel(), offsets), mode, self.n_samples_fit_
        )

    def plan(self, n_queries: int) -> Plan:
        """Report the backend that a search would use now.

        Parameters
        ----------
        n_queries : int
            The number of queries in the search.

        Returns
        -------
        Plan
            The backend, the reason for it, and each backend's estimated cost.
        """
        self._check_fitted()
        return self._get_index().plan(n_queries, self.n_neighbors)

    def _check_k(self, n_neighbors: int | None, queries: Array | None) -> int:
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        if type(k) is not int and not isinstance(k, Integral):
            raise TypeError(f"n_neighbors does not take {type(k)} value, enter integer value")
        if k <= 0:
            raise ValueError(f"Expected n_neighbors > 0. Got {k}")
        if k > self.n_samples_fit_ - (queries is None):
            raise ValueError(
                f"Expected n_neighbors {'<' if queries is None else '<='} n_samples_fit, but n_neighbors = "
                f"{k}, n_samples_fit = {self.n_samples_fit_}, n_samples = {self._count_queries(queries)}"
            )
        return int(k)

    def _search_knn(
        self, queries: Array | None, k: int, voting_ops: DeviceOps | None = None
    ) -> tuple[Array, Array]:
        index, batches = self._prepare_search(queries, voting_ops)
        results = [index.query(batch, k) for batch in batches]
        if len(results) == 1:
            return results[0]
        distances, indices = zip(*results, strict=True)
        return concatenate_rows(distances), concatenate_rows(indices)

    def _iter_knn_batches(
        self, queries: Array | None, k: int, voting_ops: DeviceOps | None = None
    ) -> Iterator[tuple[Array, Array]]:
        self._check_mapped_files()
        index, batches = self._prepare_search(queries, voting_ops)
        for batch in batches:
            self._check_mapped_files()
            for result in index.query_batches(batch, k):
                yield result
                self._check_mapped_files()  # the file may have changed while the generator was suspended

    @use_default_float_environment
    def _check_neighbors(self, distances: Array, indices: Array) -> tuple[Array, Array, None]:
        """Return a caller's result of `kneighbors` as the arguments of a `Reducer`."""
        self._check_fitted()
        check_unmasked(distances, "distances")
        check_unmasked(indices, "indices")
        distances, indices = (move_to_float64_device(array, self.backend) for array in (distances, indices))
        xp = get_namespace(distances)
        return xp.asarray(distances, dtype=xp.float64), xp.asarray(indices, dtype=xp.int64), None

    def _with_cached_neighbors(
        self, X: Array, neighbors: tuple[Array, Array], self_indices: Array | None, **params: Any
    ) -> Self:
        """Return a copy with other voting `params` that predicts the object X from `neighbors`.

        A scorer calls `predict(X)` on it without a search, and gets the predictions on the host.
        """
        model, k = copy(self), params.get("n_neighbors", self.n_neighbors)
        cached = (X, neighbors[0][:, :k], neighbors[1][:, :k], self_indices)
        model.__dict__.update(params, _cached_neighbors=cached)
        return model

    def _convert_results(self, X: Array | None, *results: Array) -> tuple[Array, ...]:
        return results if "_cached_neighbors" in vars(self) else super()._convert_results(X, *results)

    @use_default_float_environment
    def _search_and_reduce(
        self,
        X: Array | None,
        reducer: Reducer,
        is_thread_safe: bool,
        row_bytes: int = 0,
        device_reducer: DeviceReducer | None = None,
        decode: Callable[[list[Array]], list[Array]] = list,
    ) -> list[Array]:
        """Apply `reducer` to the queries' neighbours, blockwise, and then `decode` to its whole result.

        That result has `row_bytes` per query. `device_reducer` serves instead where a GPU can run it.
        """
        if (cached := vars(self).get("_cached_neighbors")) and X is cached[0]:
            return decode(list(map(to_numpy, self._reduce_neighbors(cached[1:], reducer, row_bytes))))
        queries = self._check_queries(X)
        k = self._check_k(None, queries)
        self._get_index()
        if device_reducer and (ops := self._placement.select_ops(queries)):
            template = self._rows.first_chunk if queries is None else queries

            def reduce_on_device(distances: Array, indices: Array, _: Array | None) -> list[Array]:
                results = device_reducer(ops, distances, indices)
                if has_array_namespace(template):
                    return results
                return [ops.download(each, self._placement.context.thread_count) for each in results]

            with suppress(MemoryError), ops.activate():
                results = self._reduce_search(queries, k, reduce_on_device, False, row_bytes, ops)
                return convert_all_like(decode(results), template)
        return decode(self._reduce_search(queries, k, reducer, is_thread_safe, row_bytes, None))

    def _reduce_search(
        self,
        queries: Array | None,
        k: int,
        reducer: Reducer,
        is_thread_safe: bool,
        row_bytes: int,
        voting_ops: DeviceOps | None,
    ) -> list[Array]:
        query_count = self._count_queries(queries)
        self_indices = np.arange(query_count) if queries is None else None
        is_one_block = query_count * k <= _BLOCK_NEIGHBORS and query_count * row_bytes <= _BLOCK_BYTES
        if is_one_block and not (query_count and self.memory_limit):
            return reducer(*self._search_knn(queries, k, voting_ops), self_indices)
        thread_count = threads.resolve_thread_count(self.n_jobs) if is_thread_safe else 1
        batches = self._iter_knn_batches(queries, k, voting_ops)
        return self._reduce_batches(batches, query_count, self_indices, reducer, row_bytes, thread_count)

    @use_default_float_environment
    def _reduce_neighbors(
        self, neighbors: tuple[Array, Array, Array | None], reducer: Reducer, row_bytes: int
    ) -> list[Array]:
        distances, indices, self_indices = neighbors
        if (query_count := indices.shape[0]) * row_bytes <= MIN_LIMIT:
            return reducer(*neighbors)
        return self._reduce_batches([(distances, indices)], query_count, self_indices, reducer, row_bytes, 1)

    def _reduce_batches(
        self,
        batches: Iterable[tuple[Array, Array]],
        query_count: int,
        self_indices: Array | None,
        reducer: Reducer,
        row_bytes: int,
        thread_count: int,
    ) -> list[Array]:
        memory_limit = parse_limit(self.memory_limit)
        check_result_fits(query_count * row_bytes, memory_limit, _RESULT_SIZE_REMEDY)
        output, batch_start = _OutputBuffer(query_count), 0

        def reduce_block(distances: Array, indices: Array, batch_start: int, block: slice) -> None:
            rows = slice(batch_start + block.start, batch_start + block.stop)
            block_self_indices = None if self_indices is None else self_indices[rows]
            output.write_block(rows, reducer(distances[block, :], indices[block, :], block_self_indices))

        for distances, indices in batches:
            batch_size, k = indices.shape
            work_bytes = row_bytes + k * self._neighbor_bytes
            if is_on_host := isinstance(indices, np.ndarray):
                block_size = min(
                    _BLOCK_NEIGHBORS // k, _get_block_size(work_bytes, memory_limit, thread_count)
                )
            else:
                block_size = _get_block_size(work_bytes, memory_limit, 1, _DEVICE_BLOCK_BYTES)
            task = partial(reduce_block, distances, indices, batch_start)
            threads.run_tasks(
                task, threads.split_range(batch_size, block_size), thread_count if is_on_host else 1
            )
            batch_start += batch_size
        return output.get_arrays()


def _get_block_size(
    row_bytes: int, memory_limit: int | None, thread_count: int, block_bytes: int = _BLOCK_BYTES
) -> int:
    """Return how many queries to vote on at once. Voting needs a few temporaries the size of its result."""
    budget = min(block_bytes, memory_limit // (32 * thread_count)) if memory_limit else block_bytes
    return max(1, budget // max(1, row_bytes))


class _OutputBuffer:
    """Arrays with `row_count` rows, filled block by block from any thread without concatenating the blocks.

    The blocks of an immutable array type, such as JAX's, must come in order and are concatenated.
    """

    def __init__(self, row_count: int) -> None:
        self._row_count, self._lock = row_count, threading.Lock()
        self._arrays: list[Array] = []
        self._blocks: list[list[Array]] = []

    def write_block(self, rows: slice, block: list[Array]) -> None:
        """Store `rows` of each array. The first block determines their types and trailing dimensions."""
        if rows == slice(0, self._row_count) or not _is_mutable(block[0]):
            self._blocks.append(block)
            return
        with self._lock:
            self._arrays = self._arrays or [
                get_namespace(part).empty(
                    (self._row_count, *part.shape[1:]), dtype=part.dtype, device=part.device
                )
                for part in block
            ]
        for array, part in zip(self._arrays, block, strict=True):
            array[rows, ...] = part

    def get_arrays(self) -> list[Array]:
        return self._arrays or [concatenate_rows(parts) for parts in zip(*self._blocks, strict=True)]


def _is_mutable(array: Array) -> bool:
    if isinstance(array, np.ndarray):
        return True
    import array_api_compat

    return array_api_compat.is_writeable_array(array)


@dataclass(eq=False, repr=False)
class RadiusNeighborsMixin(NeighborsBase):
    radius: float = 1.0

    def radius_neighbors(
        self,
        X: Array | None = None,
        radius: Array | None = None,
        return_distance: bool = True,
        sort_results: bool = False,
    ) -> Any:
        """Find the training rows within a radius of each query, boundary included.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), optional
            The queries. None queries each training row against the others.
        radius : float or array-like of shape (n_queries,), optional
            Defaults to the estimator's `radius`.
        return_distance : bool, default=True
            If False, return only the indices.
        sort_results : bool, default=False
            Accepted as in scikit-learn. Results are always ordered by (distance, index).

        Returns
        -------
        distances : object array of shape (n_queries,)
            An array of distances per query. Omitted unless `return_distance`.
        indices : object array of shape (n_queries,)
            An array of training row indices per query.
        """
        if sort_results and not return_distance:
            raise ValueError("return_distance must be True if sort_results is True.")
        if has_array_namespace(X) and not lacks_float64(X):  # then the result stays on the device
            batches = self._iter_range_batches(Index.query_radius, X, radius)
            result = tuple(map(concatenate_rows, zip(*batches, strict=True)))
        else:
            result = to_ragged(self._search_range(X, radius), X)
        return result if return_distance else result[1]

    def radius_neighbors_graph(
        self,
        X: Array | None = None,
        radius: Array | None = None,
        mode: str = "connectivity",
        sort_results: bool = False,
    ) -> Any:
        """Build the graph of the training rows within a radius of each query.

        Parameters
        ----------
        X, radius, sort_results
            As in `radius_neighbors`.
        mode : {'connectivity', 'distance'}, default='connectivity'
            Whether the graph stores ones or distances.

        Returns
        -------
        CSR matrix of shape (n_queries, n_samples_fit_)
            Each row's entries are stored nearest first.
        """
        _check_mode(mode)
        return _make_graph(self._search_range(X, radius), mode, self.n_samples_fit_)

    def _search_range(self, X: Array | None, radius: Array | None) -> RangeResult:
        batches = self._iter_range_batches(Index.query_radius_flat, X, radius)
        return merge.concatenate_range_results(list(batches))

    def _iter_range_batches(
        self, search: Callable[..., Any], X: Array | None, radius: Array | None
    ) -> Iterator[Any]:
        """Yield the result of `search`, a radius method of `Index`, for each batch of queries."""
        queries = self._check_queries(X)
        radii = to_unmasked_numpy(self.radius if radius is None else radius, "radius")
        if radii.shape not in ((), (query_count := self._count_queries(queries),)):
            raise ValueError(
                f"radius must be one number or one per query ({query_count}), got shape {radii.shape}"
            )
        start, (index, batches) = 0, self._prepare_search(queries)
        for batch in batches:
            rows = slice(start, start := start + self._count_queries(batch))
            yield search(index, batch, radii[rows] if radii.ndim else radii)

    @use_default_float_environment
    def _search_and_reduce_range(
        self, X: Array | None, reducer: Reducer, fill_values: list[np.ndarray], row_bytes: int = 0
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Return `reducer` of each query's neighbours, and the outliers: queries that get `fill_values`."""
        queries = self._check_queries(X)
        query_count, memory_limit = self._count_queries(queries), parse_limit(self.memory_limit)
        check_result_fits(query_count * row_bytes, memory_limit, _RESULT_SIZE_REMEDY)
        outputs = [np.full((query_count, *value.shape), value) for value in fill_values]
        is_outlier, batch_start = np.ones(query_count, bool), 0
        index, batches = self._prepare_search(queries)
        for batch in batches:
            for result in index.query_batches(batch, radius=self.radius):
                counts = np.fromiter((indices.shape[0] for indices in result[1]), np.int64)
                distances, indices = (to_numpy(concatenate_rows(list(arrays))) for arrays in result)
                offsets = merge.counts_to_offsets(counts)
                for block in self._group_by_count(counts, row_bytes, memory_limit):
                    entries, rows = offsets[block, None] + np.arange(counts[block[0]]), batch_start + block
                    reduced = reducer(distances[entries], indices[entries], rows if queries is None else None)
                    for output, values in zip(outputs, reduced, strict=True):
                        output[rows] = values
                    is_outlier[rows] = False
                batch_start += len(counts)
        return outputs, np.flatnonzero(is_outlier)

    def _group_by_count(
        self, counts: np.ndarray, row_bytes: int, memory_limit: int | None
    ) -> Iterator[np.ndarray]:
        """Yield blocks of queries with equal, nonzero neighbour counts: voting takes rectangular arrays."""
        order = counts.argsort()
        for group in np.split(order, np.flatnonzero(np.diff(counts[order])) + 1):
            if len(group) and (count := counts[group[0]]):
                block_size = _get_block_size(row_bytes + count * self._neighbor_bytes, memory_limit, 1)
                yield from (group[block] for block in threads.split_range(len(group), block_size))


def _check_mode(mode: str) -> None:
    if mode not in ("connectivity", "distance"):
        raise ValueError(
            f'Unsupported mode, must be one of "connectivity", or "distance" but got "{mode}" instead'
        )


def _make_graph(result: RangeResult, mode: str, row_count: int) -> Any:
    values = result.distances if mode == "distance" else np.ones(len(result.indices))
    csr_class = sparse.csr_array if get_config().get("sparse_interface") == "sparray" else sparse.csr_matrix
    return csr_class((values, result.indices, result.offsets), shape=(len(result.offsets) - 1, row_count))

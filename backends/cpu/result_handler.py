"""Where kernels write: into the result of a kNN search, or into growing buffers for a range search."""

from typing import Any

import numpy as np

from ..base import KnnResult, RangeResult
from ..merge import counts_to_offsets, merge_knn_results
from ..runtime import threads
from . import sorting, topk, workspace
from .jit import Compiled, Pointer, compile_inline, compile_kernel
from .simd.memory import allocate, prefetch, to_pointers
from .sorting import Pairs, advance_pairs
from .topk import ResultBuffers

_MATCHES_PER_TASK = 1 << 16
_MIN_MATCH_CAPACITY = 1024
_INITIAL_MATCHES_PER_QUERY = 16.0
_MATCH_ESTIMATE_DECAY = 0.9
_SCATTER_PREFETCH_DISTANCE = 48
_RANK_SHIFT = 32
_QUERY_MASK = (1 << _RANK_SHIFT) - 1
_EMPTY_RANGE_FIELDS = np.empty(0), np.empty(0, np.int64), np.empty(0, np.int64)


class KnnResultHandler:
    """The k nearest. Tasks that search different partitions of the rows each fill their own result."""

    def __init__(self, n_queries: int, k: int) -> None:
        self.n_queries, self.k = n_queries, k
        self._results = [KnnResult(np.empty((n_queries, k)), np.empty((n_queries, k), np.int64))]

    def reset_queries(self, query_indices: np.ndarray, partition_count: int) -> None:
        """Discard these queries' results, and prepare for a search in `partition_count` partitions."""
        while len(self._results) < partition_count:
            shape = (self.n_queries, self.k)
            self._results.append(KnnResult(np.full(shape, np.inf), np.full(shape, topk.NO_ROW)))
        for result in self._results[partition_count:]:
            result.distances[query_indices], result.indices[query_indices] = np.inf, topk.NO_ROW

    def run_kernel(
        self, kernel: Compiled, arguments: tuple[Any, ...], n_queries: int, partition: int = 0
    ) -> int:
        """Return `kernel(arena, *arguments, result_buffers)`."""
        return workspace.run_kernel(kernel, *arguments, self.get_buffers(partition))

    def get_buffers(self, partition: int) -> ResultBuffers:
        return ResultBuffers(self.k, *self._results[partition], *_EMPTY_RANGE_FIELDS)

    def get_result(self) -> KnnResult:
        return self._results[0] if len(self._results) == 1 else merge_knn_results(self._results, self.k)


class RangeResultHandler:
    """The rows within a radius, with the methods of `KnnResultHandler`. Each kernel call adds one chunk."""

    k = 0

    def __init__(self, radii: np.ndarray, n_threads: int) -> None:
        self.n_queries, self._radii, self._n_threads = len(radii), np.array(radii), n_threads
        self._chunks: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._matches_per_query = _INITIAL_MATCHES_PER_QUERY

    def reset_queries(self, query_indices: np.ndarray, partition_count: int) -> None:
        is_kept = np.ones(self.n_queries, bool)
        is_kept[query_indices] = False
        for chunk_index, (distances, indices, match_queries) in enumerate(self._chunks):
            if not (mask := is_kept[match_queries]).all():
                self._chunks[chunk_index] = distances[mask], indices[mask], match_queries[mask]

    def run_kernel(
        self, kernel: Compiled, arguments: tuple[Any, ...], n_queries: int, partition: int = 0
    ) -> int:
        capacity = _MIN_MATCH_CAPACITY + int(2 * self._matches_per_query * n_queries)
        while True:
            distances, indices = np.empty((1, capacity)), np.empty((1, capacity), np.int64)
            match_queries, counter = np.empty(capacity, np.int64), np.array([0, capacity])
            buffers = ResultBuffers(0, distances, indices, self._radii, match_queries, counter)
            return_value = workspace.run_kernel(kernel, *arguments, buffers)
            count = int(counter[0])
            if count <= capacity:
                break
            capacity = count
        self._matches_per_query = max(count / n_queries, _MATCH_ESTIMATE_DECAY * self._matches_per_query)
        for array in (distances, indices, match_queries):
            array.resize(count, refcheck=False)
        self._chunks.append((distances, indices, match_queries))
        return return_value

    def get_result(self) -> RangeResult:
        counts = np.zeros(self.n_queries, np.int64)
        for _, _, match_queries in self._chunks:
            _rank_matches(match_queries, counts)
        offsets = counts_to_offsets(counts)
        match_count = offsets[-1]
        result = RangeResult(np.empty(match_count), np.empty(match_count, np.int64), offsets)

        def scatter_chunk(_: int) -> None:
            _scatter_matches(*self._chunks.pop(), result)

        def sort_batch(batch: slice) -> None:
            workspace.run_kernel(_sort_matches, result, batch.start, batch.stop, int(counts[batch].max()))

        scatter_threads = self._n_threads if match_count > _MATCHES_PER_TASK else 1
        threads.run_tasks(scatter_chunk, range(len(self._chunks)), scatter_threads)
        batches = threads.split_range(self.n_queries, _MATCHES_PER_TASK * self.n_queries // (match_count + 1))
        threads.run_tasks(sort_batch, batches, self._n_threads)
        return result


ResultHandler = KnnResultHandler | RangeResultHandler


@compile_kernel
def _rank_matches(match_queries: np.ndarray, counts: np.ndarray) -> None:
    """Count each query's matches, and store a match's rank among them in the high bits of its query index."""
    for i, query in enumerate(match_queries):
        match_queries[i] += counts[query] << _RANK_SHIFT
        counts[query] += 1


@compile_inline
def _get_destination(ranked_query: int, offsets: Pointer) -> int:
    return offsets[ranked_query & _QUERY_MASK] + (ranked_query >> _RANK_SHIFT)


@compile_kernel
def _scatter_matches(
    distances: np.ndarray, indices: np.ndarray, ranked_queries: np.ndarray, result: RangeResult
) -> None:
    out = to_pointers(result)
    for i, ranked_query in enumerate(ranked_queries):
        ahead = _get_destination(
            ranked_queries[min(i + _SCATTER_PREFETCH_DISTANCE, len(ranked_queries) - 1)], out.offsets
        )
        prefetch(out.distances, ahead)
        prefetch(out.indices, ahead)
        destination = _get_destination(ranked_query, out.offsets)
        out.distances[destination], out.indices[destination] = distances[i], indices[i]


@compile_kernel
def _sort_matches(arena: np.ndarray, result: RangeResult, start: int, stop: int, max_match_count: int) -> int:
    """Sort the matches of each query in start:stop."""
    out, capacity = to_pointers(result), max_match_count + sorting.SMALL_SORT_SIZE
    distances, cursor = allocate(workspace.get_base_address(arena), 2 * capacity, np.float64)
    indices, cursor = allocate(cursor, 2 * capacity, np.int64)
    stack, cursor = allocate(cursor, sorting.STACK_SIZE, np.int64)
    if workspace.get_resize_request(arena, cursor):
        return workspace.get_resize_request(arena, cursor)
    buffer = Pairs(distances, indices)
    for query in range(start, stop):
        count = out.offsets[query + 1] - out.offsets[query]
        matches = advance_pairs(Pairs(out.distances, out.indices), out.offsets[query])
        for i in range(count):
            distances[i], indices[i] = matches.distances[i], matches.indices[i]
        sorting.write_sorted(buffer, count, count, advance_pairs(buffer, capacity), stack, matches)
    return 0

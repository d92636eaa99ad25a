"""Fitting a search to the hardware: a shard of rows per device, blocks of rows, and batches of queries."""

import threading
from collections.abc import Callable, Iterator
from functools import reduce
from typing import NamedTuple, TypeVar

import numpy as np

from .. import merge
from ..base import Dataset, KnnResult, RangeResult, Searcher
from ..metrics import Metric, MetricType
from ..runtime import threads
from ..runtime.batching import ceil_div
from .block import Output, RowBlock
from .device import Buffer, Device
from .device_array import MemoryOwner, copy_to_device, is_on_device

WORKSPACE_BYTES = 1 << 30
MIN_BLOCK_BYTES = 8 << 20  # another allocator may hold free memory that the driver does not report
Result = TypeVar("Result")


class BlockBuilder(NamedTuple):
    """How one device makes its rows searchable."""

    device: Device
    row_bytes: int
    """The memory of a block, per row, besides the rows themselves."""
    build: Callable[[Dataset], RowBlock]


def map_halving_slices(
    work: Callable[[slice], Result], count: int, size: int, min_size: int = 1
) -> Iterator[Result]:
    """Apply `work` to consecutive slices of range(count), which halve whenever memory runs out."""
    start = 0
    while start < count:
        part = slice(start, min(count, start + max(1, size)))
        try:
            result = work(part)
        except MemoryError:
            if part.stop - start <= min_size:
                raise
            size = ceil_div(part.stop - start, 2)
            continue
        start = part.stop
        yield result


class DeviceShard(MemoryOwner):
    """One device's rows. They stay on it if they fit, and otherwise stream through it in every search."""

    def __init__(self, builder: BlockBuilder, rows: Dataset, first_row: int) -> None:
        self.device, self._builder, self._rows, self._first_row = builder.device, builder, rows, first_row
        self.row_count = len(rows.values)
        self._resident_block: RowBlock | None = None
        self._lock = threading.Lock()  # concurrent searches would only compete for memory

    def search_blocks(
        self, work: Callable[[RowBlock, int], Result], combine: Callable[[Result, Result], Result]
    ) -> Result:
        """Combine `work(block, index of its first row)` over the blocks."""

        def search_block(part: slice) -> Result:
            return work(self._get_block(part), self._first_row + part.start)

        with self._lock, self.device.activate():
            return reduce(combine, map_halving_slices(search_block, self.row_count, self._get_block_size()))

    def search_resident(self, work: Callable[[RowBlock], Result]) -> Result | None:
        """Apply `work` to one block of all the rows, or return None if memory does not allow it."""
        with self._lock, self.device.activate():
            try:
                fits = self._get_block_size() >= self.row_count
                return work(self._get_block(slice(0, self.row_count))) if fits else None
            except MemoryError:
                return None

    def _get_block_size(self) -> int:
        values, row_bytes = self._rows.values, self._builder.row_bytes + 8
        if not is_on_device(values, self.device):
            row_bytes += values.shape[1] * values.itemsize
        if self._resident_block is not None or row_bytes * self.row_count <= MIN_BLOCK_BYTES:
            return self.row_count
        free_bytes = self.device.get_free_bytes()
        return max(free_bytes - WORKSPACE_BYTES, free_bytes * 3 // 4, MIN_BLOCK_BYTES) // row_bytes

    def _get_block(self, part: slice) -> RowBlock:
        if part.stop - part.start < self.row_count:
            self._resident_block = None
            return self._builder.build(self._rows._replace(values=self._rows.values[part]))
        self._resident_block = self._resident_block or self._builder.build(self._rows)
        return self._resident_block


class GpuSearcher(Searcher):
    def __init__(
        self, rows: Dataset, metric: Metric, thread_count: int, builders: list[BlockBuilder]
    ) -> None:
        self._negate, self._thread_count = metric.metric_type == MetricType.INNER_PRODUCT, thread_count
        parts = threads.split_range(len(rows.values), ceil_div(len(rows.values), len(builders)))
        self._shards = [
            DeviceShard(builder, rows._replace(values=rows.values[part]), part.start)
            for builder, part in zip(builders, parts, strict=False)
        ]

    def search_knn(self, queries: Dataset, k: int) -> KnnResult:
        def search_block(block: RowBlock, first_row: int) -> KnnResult:
            block_k = min(k, block.row_count)

            def search_batch(batch: Buffer, _: slice) -> list[np.ndarray]:
                result = _allocate_result(block.device, batch.shape[0], block_k)
                block.search_knn(batch, Output(*result))
                return [block.device.download(buffer, self._thread_count) for buffer in result]

            parts = self._map_batches(search_batch, block, queries, block_k)
            distances, indices = (
                parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
            )
            return KnnResult(distances, np.add(indices, first_row, out=indices) if first_row else indices)

        return self._search_shards(search_block, lambda a, b: merge.merge_knn_results([a, b], k))

    def search_range(self, queries: Dataset, radii: np.ndarray) -> RangeResult:
        def search_block(block: RowBlock, first_row: int) -> RangeResult:
            def search_batch(batch: Buffer, part: slice) -> RangeResult:
                *buffers, offsets = block.search_range(batch, radii[part], Output())
                distances, indices = (block.device.download(each, self._thread_count) for each in buffers)
                return RangeResult(distances, np.add(indices, first_row, out=indices), offsets)

            return merge.concatenate_range_results(self._map_batches(search_batch, block, queries, 0))

        return self._search_shards(search_block, lambda a, b: merge.merge_range_results([a, b]))

    def compute_pairwise(self, queries: Dataset) -> np.ndarray:
        result = np.empty((len(queries.values), sum(shard.row_count for shard in self._shards)))

        def search_block(block: RowBlock, first_row: int) -> None:
            def search_batch(batch: Buffer, part: slice) -> None:
                matrix = block.device.allocate((batch.shape[0], block.row_count), np.float64)
                block.compute_pairwise(batch, matrix, False)
                columns = slice(first_row, first_row + block.row_count)
                result[part, columns] = block.device.download(matrix, self._thread_count)

            self._map_batches(search_batch, block, queries, None)

        self._search_shards(search_block, lambda a, b: None)
        return result

    def search_knn_on_device(
        self, queries: Dataset, k: int, first_self_index: int | None
    ) -> KnnResult | None:
        def search_block(block: RowBlock) -> KnnResult:
            result = _allocate_result(block.device, len(queries.values), k)

            def search_batch(batch: Buffer, part: slice) -> None:
                output = self._describe_output(first_self_index, part)
                block.search_knn(batch, output._replace(distances=result[0][part], indices=result[1][part]))

            self._map_batches(search_batch, block, queries, k)
            return result

        return self._search_resident(queries, search_block)

    def search_range_on_device(
        self, queries: Dataset, radii: np.ndarray, first_self_index: int | None
    ) -> RangeResult | None:
        def search_block(block: RowBlock) -> RangeResult:
            def search_batch(batch: Buffer, part: slice) -> RangeResult:
                return block.search_range(batch, radii[part], self._describe_output(first_self_index, part))

            parts = self._map_batches(search_batch, block, queries, 0)
            if len(parts) == 1:
                return parts[0]
            distances, indices, offsets = map(list, zip(*parts, strict=True))
            counts = np.concatenate([np.diff(each) for each in offsets])
            concatenate = block.device.concatenate
            return RangeResult(concatenate(distances), concatenate(indices), merge.counts_to_offsets(counts))

        return self._search_resident(queries, search_block)

    def compute_pairwise_on_device(self, queries: Dataset) -> Buffer | None:
        def search_block(block: RowBlock) -> Buffer:
            def search_batch(batch: Buffer, part: slice) -> None:
                block.compute_pairwise(batch, matrix[part], self._negate)

            matrix = block.device.allocate((len(queries.values), block.row_count), np.float64)
            self._map_batches(search_batch, block, queries, None)
            return matrix

        return self._search_resident(queries, search_block)

    def _describe_output(self, first_self_index: int | None, part: slice) -> Output:
        return Output(
            None, None, None if first_self_index is None else first_self_index + part.start, self._negate
        )

    def _map_batches(
        self, work: Callable[[Buffer, slice], Result], block: RowBlock, queries: Dataset, k: int | None
    ) -> list[Result]:
        """`k` is 0 for a range search, and None for a distance matrix."""

        def run_batch(part: slice) -> Result:
            return work(copy_to_device(queries.values[part], block.device, self._thread_count), part)

        if k is None:
            size = WORKSPACE_BYTES // (8 * block.row_count + 16 * block.column_count)
        else:
            size = block.get_max_batch_size(k, WORKSPACE_BYTES)
        query_count = len(queries.values)
        size = ceil_div(query_count, ceil_div(query_count, max(1, size)))  # no small last batch
        # Rather than search a large block a few queries at a time, let the block shrink.
        return list(map_halving_slices(run_batch, query_count, size, min(64, block.row_count // 1024 + 1)))

    def _search_resident(self, queries: Dataset, work: Callable[[RowBlock], Result]) -> Result | None:
        shard, *others = self._shards
        return (
            shard.search_resident(work) if not others and is_on_device(queries.values, shard.device) else None
        )

    def _search_shards(
        self, work: Callable[[RowBlock, int], Result], combine: Callable[[Result, Result], Result]
    ) -> Result:
        def search_shard(shard: DeviceShard) -> Result:
            return shard.search_blocks(work, combine)

        return reduce(combine, threads.run_tasks(search_shard, self._shards, len(self._shards)))


def _allocate_result(device: Device, query_count: int, k: int) -> KnnResult:
    return KnnResult(
        device.allocate((query_count, k), np.float64), device.allocate((query_count, k), np.int64)
    )

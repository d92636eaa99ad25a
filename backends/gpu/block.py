"""Rows on one device, and what brute force and the tree share. The device must be active."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from ..base import Dataset, RangeResult
from ..merge import counts_to_offsets
from ..metrics import PARTIAL_SUMS, Metric, MetricType, to_column_major
from ..runtime.batching import ceil_div
from .compile import MIN_FREE_SLOTS, THREADS, Module
from .device import Buffer, Device, Struct
from .device_array import copy_to_device, describe_matrix

RESERVOIR_SLOT_BYTES = 12
MAX_SHARED_RESERVOIR_BYTES = 48 << 10


def get_group_grid(count: int) -> tuple[int]:
    """Return the grid that gives each of `count` vectors a lane group."""
    return (ceil_div(count * PARTIAL_SUMS, THREADS),)


def sample_rows(values: Any, metric: Metric, count: int) -> np.ndarray:
    """Return at most `count` evenly spaced rows as float64 on the host, normalized under cosine."""
    sample = np.asarray(values[:: len(values) // count + 1])
    if metric.metric_type == MetricType.COSINE:
        sample = sample[sample.any(axis=1)]
    return to_column_major(metric, sample).T if len(sample) else np.zeros((1, values.shape[1]))


def get_reservoir_capacity(k: int) -> int:
    """A power of two, since sorting any smaller size takes as many steps."""
    return 1 << (k + max(k // 2, MIN_FREE_SLOTS) - 1).bit_length()


class Output(NamedTuple):
    """Where results go, and in which form."""

    distances: Buffer | None = None
    indices: Buffer | None = None
    first_self_index: int | None = None
    """If given, query i excludes the row of this index plus i."""
    negate: bool = False

    def describe(self) -> Struct:
        first_self_index = -1 if self.first_self_index is None else int(self.first_self_index)
        return Struct(self.distances, self.indices, first_self_index, self.negate)


class ReservoirStorage:
    """Each query's results so far: the k nearest, or with `k = 0` all within its radius."""

    def __init__(
        self, device: Device, query_count: int, k: int, capacities: np.ndarray | None = None
    ) -> None:
        """Without `capacities`, a range search only counts its results."""
        capacity = get_reservoir_capacity(k) if k else 0
        shared_slots = capacity if capacity * RESERVOIR_SLOT_BYTES <= MAX_SHARED_RESERVOIR_BYTES else 0
        stored_capacity, offsets = k if shared_slots else capacity, None
        size = query_count * stored_capacity
        if capacities is not None:
            offsets, size = device.upload(counts_to_offsets(capacities)), int(capacities.sum())
        self.shared_bytes = shared_slots * RESERVOIR_SLOT_BYTES
        self.counts = device.allocate(query_count, np.int32)
        lists = device.allocate(size, np.float64), device.allocate(size, np.int32), self.counts
        self.struct = Struct(*lists, Struct(offsets, stored_capacity), k, shared_slots)


class RowBlock(ABC):
    """A searchable structure over rows that fit on the device together."""

    module: Module
    """Includes distance.cu and reservoir.cu for the metric."""

    def __init__(self, device: Device, rows: Dataset, metric: Metric, thread_count: int) -> None:
        self.device, self.metric = device, metric
        self.row_count, self.column_count = rows.values.shape
        self.values = copy_to_device(rows.values, device, thread_count)
        self.matrix = describe_matrix(self.values)
        if metric.metric_type == MetricType.COSINE:
            lengths = device.allocate(self.row_count, np.float64)
            self.launch("compute_row_lengths", get_group_grid(self.row_count), self.matrix, lengths)
            self.matrix = describe_matrix(self.values, lengths)

    @abstractmethod
    def get_max_batch_size(self, k: int, workspace_bytes: int) -> int:
        """Return the most queries to search at once. `k` is 0 for a range search."""

    @abstractmethod
    def search_knn(self, queries: Buffer, output: Output) -> None:
        """Fill the (queries, k) arrays of `output`."""

    @abstractmethod
    def collect_range(self, queries: Buffer, radii: np.ndarray, output: Output) -> ReservoirStorage:
        """Return each query's sorted rows within its radius."""

    def search_range(self, queries: Buffer, radii: np.ndarray, output: Output) -> RangeResult:
        """Return distances and indices on the device, and offsets on the host."""
        device, storage = self.device, self.collect_range(queries, radii, output)
        offsets = counts_to_offsets(device.download(storage.counts))
        size = int(offsets[-1])
        distances, indices = device.allocate(size, np.float64), device.allocate(size, np.int64)
        target = output._replace(distances=distances, indices=indices).describe()
        self.launch("compact_ranges", (len(radii),), storage.struct, device.upload(offsets), target)
        return RangeResult(distances, indices, offsets)

    def compute_pairwise(self, queries: Buffer, matrix: Buffer, negate: bool) -> None:
        raise NotImplementedError

    def launch(self, name: str, grid: tuple[int, ...], *arguments: Any, **options: int) -> None:
        self.device.launch(self.module, name, grid, *arguments, **options)

    def gather_queries(self, queries: Buffer, sources: np.ndarray | None = None) -> Struct:
        """Return the kernels' `QueryMatrix` of all `queries`, or of those at the indices `sources`."""
        device, count = self.device, queries.shape[0] if sources is None else len(sources)
        values, lengths = (
            device.allocate(shape, np.float64) for shape in ((count, self.column_count), count)
        )
        uploaded_sources = None if sources is None else device.upload(sources.astype(np.int32))
        gathered = Struct(values, lengths, uploaded_sources, count)
        self.launch("gather_queries", get_group_grid(count), describe_matrix(queries), gathered)
        return gathered

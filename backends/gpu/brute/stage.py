"""What the filter stages share: a batch of queries, its hit lists, and the refinement of hits."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from ...merge import counts_to_offsets
from ...metrics import Metric, MetricType
from ...runtime.batching import ceil_div
from ..block import Output, ReservoirStorage, RowBlock
from ..compile import GROUP_ROWS, MAX_REFINE_THREADS, THREADS, Module
from ..device import Buffer, Device, Struct

HIT_BYTES = 8
NO_HIT_LISTS = Struct(None, None, Struct(None, 0), 0)
NO_INT8_QUERIES = Struct(None, None, None, 0.0)


@cache
def get_metric_module(metric_type: MetricType) -> Module:
    """Return the module of every brute-force kernel that depends on the metric."""
    files = "distance pairwise reservoir hits quantization select pack_float filter_float32 pack_int8 refine"
    defines = ("METRIC", int(metric_type)), ("IS_QUADRATIC", int(Metric(metric_type).is_quadratic))
    return Module(tuple(files.split()), defines)


class SearchState(NamedTuple):
    """What a query carries from one stage to the next."""

    radii: Buffer
    status: Buffer


class HitLists:
    def __init__(
        self, device: Device, query_count: int, lists_per_query: int, capacity: int | np.ndarray
    ) -> None:
        """`capacity` is that of every list, or one per list."""
        self.counts = device.allocate((query_count, lists_per_query), np.int32)
        if isinstance(capacity, np.ndarray):
            layout, size = Struct(device.upload(counts_to_offsets(capacity.ravel())), 0), int(capacity.sum())
        else:
            layout, size = Struct(None, capacity), query_count * lists_per_query * capacity
        hits = device.allocate(max(1, size), np.int64)
        self.struct = Struct(hits, self.counts, layout, lists_per_query)


class QueryBatch:
    """All of `queries`, or those at the indices `sources`, for one attempt in one stage."""

    def __init__(
        self, block: RowBlock, queries: Buffer, sources: np.ndarray | None, state: SearchState, k: int
    ) -> None:
        """The radii in `state` hold, except in a kNN search's first attempt, which has no `sources`."""
        self.block, self.k, self.has_radii = block, k, sources is not None or not k
        self.count = queries.shape[0] if sources is None else len(sources)
        self.matrix, self.state = block.gather_queries(queries, sources), Struct(*state)
        self.reset(ReservoirStorage(block.device, self.count, k))

    def reset(self, storage: ReservoirStorage) -> None:
        self.storage, grid = storage, (ceil_div(self.count, THREADS),)
        self.block.launch("reset_search", grid, self.matrix, self.state, self.has_radii, storage.counts)

    def refine(
        self, quantizer: Struct, lists: Struct, positions: Struct, int8_queries: Struct, output: Output
    ) -> None:
        block = self.block
        # Small blocks waste fewer threads on short lists, but only many of them fill the device.
        is_small = self.k <= 32 and self.count >= 8 * block.device.multiprocessor_count
        block_size = 64 if is_small else MAX_REFINE_THREADS
        rows = block.matrix, block.metric.p, quantizer
        arguments = self.matrix, self.state, *rows, lists, positions, int8_queries, self.storage.struct
        shared_bytes = 4 * (GROUP_ROWS + 2) * block_size + self.storage.shared_bytes
        options = {"block_size": block_size, "shared_bytes": shared_bytes}
        block.launch("refine_hits", (self.count,), *arguments, output.describe(), **options)


class RangePass(NamedTuple):
    """A stage's filter over all rows, for one batch with fixed radii."""

    lists_per_query: int
    capacity: int
    """Of each list, in a first attempt."""
    run_filter: Callable[[HitLists], None]
    refine: Callable[[HitLists, Output], None]


class FilterStage(ABC):
    """One filter's copy of the rows. A query with too many hits moves to the next stage."""

    @abstractmethod
    def search_knn(self, batch: QueryBatch, output: Output) -> None:
        """Set each query's status, and write the results of those that are complete."""

    @abstractmethod
    def prepare_range_pass(self, batch: QueryBatch) -> RangePass: ...


class FilterType(ABC):
    """A filter that a device can run for a metric and a column count."""

    name: str
    terms_per_second: float
    """A low estimate of the coordinates that it compares a second, to keep batches short."""

    @abstractmethod
    def get_row_bytes(self, column_count: int) -> int: ...

    @abstractmethod
    def get_hit_capacity(self, row_count: int, column_count: int, k: int) -> int:
        """Return about how many hits the lists of one query hold."""

    @abstractmethod
    def build_stage(self, block: RowBlock, sample: np.ndarray, magnitude: float) -> FilterStage:
        """`sample` holds some of the rows, and no absolute value exceeds `magnitude`."""

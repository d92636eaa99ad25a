"""The filter cascade: each query is answered by the cheapest filter that leaves it few enough hits."""

from collections.abc import Callable

import numpy as np

from ...base import Dataset
from ...metrics import Metric
from ...runtime.batching import ceil_div
from ...runtime.threads import split_range
from ..block import (
    RESERVOIR_SLOT_BYTES,
    Output,
    ReservoirStorage,
    RowBlock,
    get_group_grid,
    get_reservoir_capacity,
    sample_rows,
)
from ..compile import Status
from ..costs import MIN_TENSOR_COLUMNS
from ..device import Buffer, Device
from . import bounds
from .float_filters import FLOAT16, FLOAT16_SHARED_BYTES, FLOAT32, SCAN, ScanStage
from .int8_filter import Int8Filter
from .int8_kernels import MMA, WGMMA
from .stage import HIT_BYTES, FilterStage, FilterType, HitLists, QueryBatch, SearchState, get_metric_module

INT8_MMA, INT8_WGMMA = Int8Filter("int8_mma", MMA), Int8Filter("int8_wgmma", WGMMA)
MAX_TENSOR_COLUMNS = 1 << 16
MAX_FLOAT32_COLUMNS = 1 << 20
MAX_BATCH_SECONDS = 1.0
"""Ctrl-C waits for the batch in flight."""
MIN_BATCH_SIZE = 256
MAX_RANGE_HIT_FRACTION = 1 / 32
"""A range search with more hits than this fraction of the rows tries the next filter."""
IS_WGMMA_ENABLED = False
"""The wgmma kernel spins on barriers, so a fault could hang its self-test. It has not run on a GPU."""


def select_filters(
    device: Device, metric: Metric, column_count: int, is_working: Callable[[FilterType], bool]
) -> list[FilterType]:
    """Return the cascade, cheapest first. `is_working` tests a tensor-core filter."""
    filters: list[FilterType] = []
    has_tensor_cores = device.major_version >= 8 and device.max_shared_bytes >= FLOAT16_SHARED_BYTES
    if has_tensor_cores and metric.is_quadratic and MIN_TENSOR_COLUMNS <= column_count <= MAX_TENSOR_COLUMNS:
        has_wgmma = IS_WGMMA_ENABLED and device.major_version == 9
        int8_filters = [INT8_WGMMA, INT8_MMA] if has_wgmma else [INT8_MMA]
        for alternatives in (int8_filters, [FLOAT16]):
            if working := next(filter(is_working, alternatives), None):
                filters.append(working)
    if column_count <= MAX_FLOAT32_COLUMNS:
        filters.append(FLOAT32)
    return [*filters, SCAN]


class BruteBlock(RowBlock):
    def __init__(
        self, device: Device, rows: Dataset, metric: Metric, thread_count: int, filters: list[FilterType]
    ) -> None:
        self.module = get_metric_module(metric.metric_type)
        super().__init__(device, rows, metric, thread_count)
        self._filters, self._magnitude = filters, rows.magnitude
        self._sample = sample_rows(rows.values, metric, bounds.SAMPLE_ROWS)
        self._stages: dict[FilterType, FilterStage] = {}

    def get_max_batch_size(self, k: int, workspace_bytes: int) -> int:
        hit_count = self._filters[0].get_hit_capacity(self.row_count, self.column_count, k)
        results = 2 * RESERVOIR_SLOT_BYTES * get_reservoir_capacity(k)
        query_bytes = 20 * self.column_count + HIT_BYTES * hit_count + results
        return min(workspace_bytes // query_bytes, self._get_max_timely_batch_size(self._filters[0]))

    def search_knn(self, queries: Buffer, output: Output) -> None:
        assert output.distances is not None
        device, (query_count, k) = self.device, output.distances.shape
        state = SearchState(device.allocate(query_count, np.float64), device.allocate(query_count, np.uint8))
        self._get_stage(self._filters[0]).search_knn(QueryBatch(self, queries, None, state, k), output)
        status = device.download(state.status)
        # The first stage repeats with the radii that it found. Later stages start from them too.
        sources = np.flatnonzero(status == Status.UNDERESTIMATED)
        for filter_type in self._filters:
            for part in split_range(len(sources), self._get_max_timely_batch_size(filter_type)):
                stage = self._get_stage(filter_type)
                stage.search_knn(QueryBatch(self, queries, sources[part], state, k), output)
                status = device.download(state.status)
            if not len(sources := np.flatnonzero(status != Status.COMPLETE)):
                return
        raise RuntimeError("the hit lists overflowed in every filter stage")

    def collect_range(self, queries: Buffer, radii: np.ndarray, output: Output) -> ReservoirStorage:
        device, query_count = self.device, len(radii)
        state = SearchState(
            device.upload(np.ascontiguousarray(radii)), device.allocate(query_count, np.uint8)
        )
        batch = QueryBatch(self, queries, None, state, 0)
        filters = [filter_type for filter_type in self._filters if filter_type is not SCAN]
        if not filters:
            batch.reset(ReservoirStorage(device, query_count, 0, np.full(query_count, self.row_count)))
            ScanStage().search_knn(batch, output)
            return batch.storage
        for filter_type in filters:
            range_pass = self._get_stage(filter_type).prepare_range_pass(batch)
            lists = HitLists(device, query_count, range_pass.lists_per_query, range_pass.capacity)
            range_pass.run_filter(lists)
            hit_counts = device.download(lists.counts)
            is_overflowed = hit_counts.max() > range_pass.capacity
            if not is_overflowed or hit_counts.sum() <= MAX_RANGE_HIT_FRACTION * query_count * self.row_count:
                break
        if is_overflowed:  # a full list still counts, so a second pass has exactly enough room
            del lists
            lists = HitLists(device, query_count, range_pass.lists_per_query, hit_counts)
            range_pass.run_filter(lists)
        candidate_counts = device.allocate(query_count, np.int32)
        self.launch("count_candidates", (query_count,), lists.struct, candidate_counts)
        batch.reset(ReservoirStorage(device, query_count, 0, device.download(candidate_counts)))
        range_pass.refine(lists, output)
        return batch.storage

    def compute_pairwise(self, queries: Buffer, matrix: Buffer, negate: bool) -> None:
        # With few queries, each one's rows are split over several blocks.
        query_count = queries.shape[0]
        split_count = ceil_div(16 * self.device.multiprocessor_count, query_count)
        grid = query_count, min(split_count, *get_group_grid(self.row_count))
        arguments = self.gather_queries(queries), self.matrix, self.metric.p, negate, matrix
        self.launch("compute_pairwise", grid, *arguments)

    def _get_max_timely_batch_size(self, filter_type: FilterType) -> int:
        term_count = self.row_count * self.column_count
        return max(MIN_BATCH_SIZE, int(MAX_BATCH_SECONDS * filter_type.terms_per_second / term_count))

    def _get_stage(self, filter_type: FilterType) -> FilterStage:
        """A stage's copy of the rows is made when it is first needed."""
        if filter_type not in self._stages:
            self._stages[filter_type] = filter_type.build_stage(self, self._sample, self._magnitude)
        return self._stages[filter_type]

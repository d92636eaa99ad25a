"""Building and searching the tree of kernels/tree_build.cu."""

from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ...base import Dataset
from ...metrics import Metric, MetricType
from ...quantization import compute_power_of_two_scale
from ...runtime.batching import ceil_div
from ..block import (
    RESERVOIR_SLOT_BYTES,
    Output,
    ReservoirStorage,
    RowBlock,
    get_reservoir_capacity,
    sample_rows,
)
from ..compile import MAX_KEY_COLUMNS, MAX_LEVELS, MAX_TREE_COORDINATE, THREADS, TREE_THREADS, Module
from ..device import Buffer, Device, Struct

WARP_SIZE = 32
"""The rows of a leaf, the children of a node, and the largest k that registers hold."""
SAMPLE_ROWS = 256
UNROLLED_COLUMN_COUNTS = (3, 8)
MIN_FLOAT32_EXTENT = 2.0**-30
MAX_BATCH_TERMS = 5e12
"""Ctrl-C waits for the batch in flight, which in the worst case reads every row for every query."""


class TreeMargins(NamedTuple):
    stretch: float
    """The most that the pruning norm exceeds the metric's norm by."""
    slack: float
    """The relative error of a float32 bound."""
    floor: float
    """Covers underflow."""
    query_error_factor: float
    """Covers the rounding of a query's measured rounding error."""


def compute_margins(metric: Metric, column_count: int) -> TreeMargins:
    """General Minkowski metrics prune in the Euclidean norm."""
    is_minkowski = metric.metric_type == MetricType.MINKOWSKI
    stretch = max(1.0, column_count ** (0.5 - 1 / metric.p)) if is_minkowski else 1.0
    return TreeMargins(stretch, (column_count + 16) * 2.0**-22, 2.0**-60, 1.001 + column_count * 2.0**-22)


@cache
def get_tree_module(metric_type: MetricType, is_float32: bool, max_columns: int) -> Module:
    """`max_columns` is one of UNROLLED_COLUMN_COUNTS, or 0 for any."""
    coordinate_type = "float" if is_float32 else "double"
    defines = ("METRIC", int(metric_type)), ("COORDINATE_TYPE", coordinate_type), ("MAX_COLUMNS", max_columns)
    return Module(("distance", "reservoir", "tree_build", "tree_search"), defines)


def get_row_bytes(column_count: int) -> int:
    return 9 * column_count + 48  # float64 leaves with their boxes, and the sort


def _measure_extents(sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's median, and a half-width around it that holds nearly all rows but outliers."""
    ordered, tail = np.sort(sample, axis=0), len(sample) // 10
    center = ordered[len(ordered) // 2]
    extents = 2.5 * np.maximum(center - ordered[tail], ordered[-1 - tail] - center)
    return center, extents if extents.any() else np.maximum(center - ordered[0], ordered[-1] - center)


class TreeBlock(RowBlock):
    def __init__(self, device: Device, rows: Dataset, metric: Metric, thread_count: int) -> None:
        column_count = rows.values.shape[1]
        center, extents = _measure_extents(sample_rows(rows.values, metric, SAMPLE_ROWS))
        extent = max(float(extents.max()), 2.0**-1000) if extents.any() else 1.0
        is_float32 = (
            rows.values.dtype != np.float64
            and metric.metric_type != MetricType.COSINE
            and extent >= MIN_FLOAT32_EXTENT
            and rows.magnitude <= MAX_TREE_COORDINATE
        )
        max_columns = next((count for count in UNROLLED_COLUMN_COUNTS if column_count <= count), 0)
        self.module = get_tree_module(metric.metric_type, is_float32, max_columns)
        super().__init__(device, rows, metric, thread_count)
        stretch, slack, floor, query_error_factor = compute_margins(metric, column_count)
        self._bounds = Struct(
            metric.p, compute_power_of_two_scale(extent, 0), stretch * (1 + slack), floor, query_error_factor
        )
        self._tree = self._build(
            self._sort_rows(center, extents, extent), np.float32 if is_float32 else np.float64
        )
        del self.values, self.matrix  # the leaves hold every row exactly

    def get_max_batch_size(self, k: int, workspace_bytes: int) -> int:
        result_bytes = 16 * k + (RESERVOIR_SLOT_BYTES * get_reservoir_capacity(k) if k > WARP_SIZE else 0)
        query_bytes = 16 * self.column_count + 32 + result_bytes
        return min(
            workspace_bytes // query_bytes,
            max(256, int(MAX_BATCH_TERMS / self.row_count / self.column_count)),
        )

    def search_knn(self, queries: Buffer, output: Output) -> None:
        assert output.distances is not None
        gathered, (query_count, k) = self.gather_queries(queries), output.distances.shape
        if k > WARP_SIZE:
            self._fill_reservoirs(gathered, None, ReservoirStorage(self.device, query_count, k), output)
            return
        grid = (ceil_div(query_count * WARP_SIZE, TREE_THREADS),)
        arguments = self._tree, self._bounds, gathered, k, output.describe()
        self.launch("search_tree", grid, *arguments, block_size=TREE_THREADS)

    def collect_range(self, queries: Buffer, radii: np.ndarray, output: Output) -> ReservoirStorage:
        device, gathered = self.device, self.gather_queries(queries)
        uploaded_radii, counter = (
            device.upload(np.ascontiguousarray(radii)),
            ReservoirStorage(device, len(radii), 0),
        )
        self._fill_reservoirs(gathered, uploaded_radii, counter, output)
        storage = ReservoirStorage(device, len(radii), 0, device.download(counter.counts))
        self._fill_reservoirs(gathered, uploaded_radii, storage, output)
        return storage

    def _fill_reservoirs(
        self, queries: Struct, radii: Buffer | None, storage: ReservoirStorage, output: Output
    ) -> None:
        arguments = self._tree, self._bounds, queries, radii, storage.struct, output.describe()
        options = {"block_size": WARP_SIZE, "shared_bytes": storage.shared_bytes}
        self.launch("search_tree_reservoir", storage.counts.shape, *arguments, **options)

    def _sort_rows(self, center: np.ndarray, extents: np.ndarray, extent: float) -> Buffer:
        """Return the rows' order along a curve through the columns of largest extent."""
        device, key_columns = self.device, np.argsort(-extents, kind="stable")[:MAX_KEY_COLUMNS]
        keys = device.allocate(self.row_count, np.uint64)
        curve = (
            device.upload(key_columns.astype(np.int32)),
            len(key_columns),
            device.upload(center),
            1 / extent,
        )
        self.launch("compute_curve_keys", (ceil_div(self.row_count, THREADS),), self.matrix, *curve, keys)
        return keys.argsort()

    def _build(self, order: Buffer, dtype: type) -> Struct:
        device, node_counts = self.device, [ceil_div(self.row_count, WARP_SIZE**2)]
        while node_counts[-1] > 1:
            node_counts.append(ceil_div(node_counts[-1], WARP_SIZE))
        slot_count, child_count = node_counts[0] * WARP_SIZE**2, sum(node_counts) * WARP_SIZE
        leaves = (
            device.allocate((slot_count, self.column_count), dtype),
            device.allocate(slot_count, np.int32),
        )
        nodes = (
            device.allocate((child_count, 2 * self.column_count), dtype),
            device.allocate(child_count, np.int32),
        )
        first_nodes = [*accumulate([0, *node_counts, *[0] * MAX_LEVELS])][:MAX_LEVELS]
        tree = Struct(*leaves, *nodes, self.row_count, self.column_count, len(node_counts), *first_nodes)
        self.launch("pack_leaves", (slot_count // THREADS,), self.matrix, order, tree)
        for level in range(1, len(node_counts)):
            self.launch("merge_boxes", (node_counts[level] * WARP_SIZE**2 // THREADS,), tree, level)
        return tree

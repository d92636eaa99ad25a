"""One stage of the filter cascade: a filter, its quantizer parameters and its packed rows."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ...base import Dataset
from ...metrics import EUCLIDEAN, Metric, MetricType
from ...quantization import make_low_discrepancy_sequence
from ...runtime import threads
from ...runtime.batching import ceil_div, round_up
from .. import refine, schedule, workspace
from ..filters import ROW_TERM_COUNT, FilterType
from ..result_handler import ResultHandler
from . import quantizer, sq8
from .clusters import Clustering
from .pack import PADDING_ROW, PANEL_ROWS, FilterInput, PackedBlock, compile_pack_kernel
from .preprocessing import Preprocessing
from .scan import compile_scan_kernel
from .scan_state import (
    ABORTED,
    ESTIMATED_THRESHOLD,
    EXACT_THRESHOLD,
    EXTRAPOLATED_THRESHOLD,
    TILE_QUERIES,
    QueryBatch,
    get_reservoir_capacity,
)

MAX_BLOCK_BYTES = 48 << 20
_PACKED_BYTES_PER_TASK = 1 << 19
_RESERVOIR_ENTRY_BYTES = 8
_QUERIES_PER_ALLOWED_RESCAN = 8
_SQ8_PAYOFF_RATIO = 3  # false positives per row; encoding a row costs about as much as refining it
_NO_ERRORS = np.empty(0, np.float32)


def get_max_false_positives(max_false_positive_ratio: float, n_rows: int, k: int) -> int:
    return int(max_false_positive_ratio * n_rows) + 2 * k + 32


class FilterStage:
    def __init__(
        self,
        filter_type: FilterType,
        rows: Dataset,
        metric: Metric,
        n_threads: int,
        preprocessing: Preprocessing | None = None,
    ) -> None:
        self.filter_type, self.metric, self.n_rows, self.n_threads = (
            filter_type,
            metric,
            len(rows.values),
            n_threads,
        )
        self.source = refine.make_row_source(rows.values, metric, with_distances=True)
        self.projection, seed_rows = preprocessing or Preprocessing(None, None)
        self._filter_input, input_rows, input_metric = (
            FilterInput(self.source, _NO_ERRORS, False),
            rows,
            metric,
        )
        if self.projection:
            points, errors = self.projection.project_rows(self.source, np.arange(self.n_rows), n_threads)
            self._filter_input = FilterInput(refine.make_row_source(points, EUCLIDEAN), errors, True)
            input_rows, input_metric = Dataset(points, 1.0), EUCLIDEAN
        self.params = quantizer.fit_params(filter_type, input_rows, input_metric)
        if self.projection:
            distance_scale = self.params.scale * self.projection.params.scale
            self.params = self.params._replace(
                metric_type=int(metric.metric_type), distance_scale=distance_scale
            )
        self._clustering: Clustering | None = None
        if seed_rows is not None:
            self._clustering = Clustering(input_rows, input_metric, self.params, seed_rows, n_threads)
            self.params = self.params._replace(centers=quantizer.pad_centers(self._clustering.centers))
        self._row_bytes = 4 * (self.params.word_count + ROW_TERM_COUNT + 1)  # the last word is the row index
        self._cached_blocks: dict[int, PackedBlock] = {}
        self.sq8_codes, self._mean_false_positives, self._query_count = sq8.NO_CODES, 0.0, 0
        self.threshold_mode = self._select_threshold_mode()

    @property
    def cached_bytes(self) -> int:
        return self._row_bytes * sum(len(block.row_indices) for block in list(self._cached_blocks.values()))

    def _select_threshold_mode(self) -> int:
        """A threshold can be estimated only from lower bounds that lie a known amount below the truth."""
        has_byte_codes = self.filter_type.columns_per_word == 4
        if not has_byte_codes or self.projection or self.metric.metric_type == MetricType.MINKOWSKI:
            return EXACT_THRESHOLD
        return ESTIMATED_THRESHOLD if self._clustering else EXTRAPOLATED_THRESHOLD

    def search(
        self,
        queries: Dataset,
        query_indices: np.ndarray,
        handler: ResultHandler,
        max_false_positive_ratio: float,
        max_cached_bytes: int,
    ) -> np.ndarray:
        """Search for the queries in `query_indices`. Return each one's false-positive count, or ABORTED.

        A query is aborted once its false positives exceed `max_false_positive_ratio` of the rows. Up to
        `max_cached_bytes` of packed blocks are kept for the next call.
        """
        source, k, n_queries = (
            refine.make_row_source(queries.values, self.metric),
            handler.k,
            len(query_indices),
        )
        filter_input, input_indices = FilterInput(source, _NO_ERRORS, False), query_indices
        if self.projection:
            self._encode_sq8_if_profitable(n_queries)
            points, errors = self.projection.project_rows(source, query_indices, self.n_threads)
            filter_input = FilterInput(refine.make_row_source(points, EUCLIDEAN), errors, True)
            input_indices = np.arange(n_queries)
        clusters, active = np.zeros(n_queries, np.uint8), np.arange(n_queries)
        if self._clustering:
            clusters = self._clustering.assign_points(filter_input.points, input_indices)
            active = clusters.argsort(kind="stable")
        batch_size, partition_count = self._plan_tasks(n_queries, k)
        handler.reset_queries(query_indices, partition_count)
        kernel = compile_scan_kernel(self.filter_type)

        def scan_batch(block: PackedBlock, resume: bool, task: tuple[np.ndarray, int]) -> np.ndarray:
            (members, partition), size = task, len(task[0])
            mode = self.threshold_mode if k else EXACT_THRESHOLD
            limit = get_max_false_positives(
                max_false_positive_ratio, len(block.row_indices) // partition_count, k
            )
            slot_arrays = (
                query_indices[members],
                input_indices[members],
                clusters[members],
                np.empty(size, np.int64),
            )
            batch = QueryBatch(*slot_arrays, size, limit, mode, partition, partition_count, resume)
            arguments = (self.source, source, filter_input, self.params, block, self.sq8_codes, batch)
            rescan_count = handler.run_kernel(kernel, arguments, size, partition)
            if rescan_count > 1 + size // _QUERIES_PER_ALLOWED_RESCAN:
                self.threshold_mode = min(self.threshold_mode, mode - 1)
            return batch.false_positive_counts

        totals = np.zeros(n_queries, np.int64)
        for block_index, block in enumerate(self._iter_blocks(max_cached_bytes)):
            tasks = [
                (active[batch], partition)
                for batch in threads.split_range(len(active), batch_size)
                for partition in range(partition_count)
            ]
            task_counts = threads.run_tasks(
                partial(scan_batch, block, block_index > 0), tasks, self.n_threads
            )
            for (members, _), counts in zip(tasks, task_counts, strict=True):
                is_aborted = np.minimum(counts, totals[members]) == ABORTED
                totals[members] = np.where(is_aborted, ABORTED, totals[members] + counts)
            active = active[totals[active] != ABORTED]
            if not len(active):
                break
        if self.projection and len(active):
            self._mean_false_positives = float(totals[active].mean())
        return totals

    def _encode_sq8_if_profitable(self, n_queries: int) -> None:
        assert self.projection
        self._query_count += n_queries
        false_positive_count = self._mean_false_positives * self._query_count
        if self.sq8_codes is sq8.NO_CODES and false_positive_count > _SQ8_PAYOFF_RATIO * self.n_rows:
            self.sq8_codes = sq8.encode_rows(self.source, self.n_rows, self.projection.params, self.n_threads)

    def _plan_tasks(self, n_queries: int, k: int) -> schedule.TaskShape:
        return schedule.plan_filter_scan(
            n_queries,
            block_bytes=min(MAX_BLOCK_BYTES, self.n_rows * self._row_bytes),
            reservoir_bytes=_RESERVOIR_ENTRY_BYTES * get_reservoir_capacity(k),
            tile_queries=TILE_QUERIES,
            can_partition=self._clustering is None,
            n_threads=self.n_threads,
        )

    def _iter_blocks(self, max_cached_bytes: int) -> Iterator[PackedBlock]:
        block_count = ceil_div(self.n_rows * self._row_bytes, MAX_BLOCK_BYTES)
        for row_range in threads.split_range(
            self.n_rows, round_up(ceil_div(self.n_rows, block_count), PANEL_ROWS)
        ):
            block = self._cached_blocks.get(row_range.start) or self._pack_block(row_range)
            if row_range.stop * self._row_bytes <= max_cached_bytes:
                self._cached_blocks[row_range.start] = block
            yield block

    def _pack_block(self, row_range: slice) -> PackedBlock:
        row_indices, cluster_starts = self._assign_panels(row_range)
        n_panels = len(row_indices)
        panel_size = (self.params.word_count + ROW_TERM_COUNT) * PANEL_ROWS
        panels, panel_radii = workspace.allocate_aligned(n_panels * panel_size, np.int32), np.empty(n_panels)
        block = PackedBlock(
            panels, row_indices.reshape(-1), cluster_starts, np.zeros(len(cluster_starts) - 1)
        )
        kernel = compile_pack_kernel(self.filter_type)

        def pack_range(task: slice) -> None:
            workspace.run_kernel(
                kernel, self._filter_input, self.params, block, task.start, task.stop, panel_radii
            )

        tasks = threads.split_range(n_panels, _PACKED_BYTES_PER_TASK // (self._row_bytes * PANEL_ROWS))
        threads.run_tasks(pack_range, tasks, self.n_threads)
        is_nonempty = np.diff(cluster_starts) > 0
        block.cluster_radii[is_nonempty] = np.maximum.reduceat(panel_radii, cluster_starts[:-1][is_nonempty])
        return block

    def _assign_panels(self, row_range: slice) -> tuple[np.ndarray, np.ndarray]:
        """Return the row indices of each panel, and each cluster's first panel.

        The panels of a cluster are shuffled, so that sorted rows are no slower.
        """
        if self._clustering is None:
            members = [np.arange(row_range.start, row_range.stop, dtype=np.int32)]
        else:
            clusters = self._clustering.assignments[row_range]
            stops = np.bincount(clusters, minlength=len(self.params.centers)).cumsum()
            sorted_rows = (np.argsort(clusters, kind="stable") + row_range.start).astype(np.int32)
            members = np.split(sorted_rows, stops[:-1])
        panel_counts = np.array([0] + [ceil_div(len(rows), PANEL_ROWS) for rows in members])
        starts = panel_counts.cumsum()
        row_indices = np.full((starts[-1], PANEL_ROWS), PADDING_ROW, np.int32)
        for start, rows in zip(starts, members, strict=False):
            row_indices.reshape(-1)[start * PANEL_ROWS :][: len(rows)] = rows
        sort_keys = np.repeat(starts, panel_counts) + make_low_discrepancy_sequence(starts[-1])
        return row_indices[np.argsort(sort_keys)], starts

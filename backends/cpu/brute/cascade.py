"""The filter cascade: each query is answered by the cheapest filter that leaves it few candidates."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ...base import Dataset, KnnResult, PreparedQuery, Problem, RangeResult, Searcher
from ...metrics import Metric, MetricType
from ...runtime import threads
from ...runtime.float_environment import use_default_float_environment
from .. import arch, costs, refine, schedule, workspace
from ..filters import FilterType
from ..prepared_query import record_search
from ..result_handler import KnnResultHandler, RangeResultHandler, ResultHandler
from . import bounds, direct, preprocessing
from .scan_state import ABORTED, TILE_QUERIES
from .stage import FilterStage, get_max_false_positives

_QUERIES_PER_CASCADE = 1 << 15
_CALIBRATION_QUERIES_PER_THREAD = 2 * TILE_QUERIES
_MIN_QUERIES_PER_CALIBRATION_QUERY = 16
_MIN_CACHE_BYTES = 96 << 20
# The false positives that a query may have, as a fraction of the rows.
_FALSE_POSITIVE_RATIO = 1 / 40
_LAST_FILTER_FALSE_POSITIVE_RATIO = 1 / 3
_PROJECTION_FALSE_POSITIVE_RATIO = 1 / 8  # their distribution has a long tail, and SQ8 codes make them cheap
_CALIBRATION_TOLERANCE = 1.5
_MAX_FAILED_CALIBRATION_FRACTION = 1 / 3
_PREPROCESSING_WEIGHTS = (1, 7)  # by stage: the finer the filter needed, the more preprocessing can save
_PREPROCESSING_RETRY_GROWTH = 6


class StageKey(NamedTuple):
    filter_type: FilterType
    is_preprocessed: bool


def select_filters(metric: Metric, n_columns: int) -> list[FilterType]:
    """Return the filters for this metric on this processor, cheapest first."""
    host = arch.get_host_arch()
    if n_columns > bounds.MAX_COLUMNS:
        return []
    if metric.is_quadratic:
        has_int16 = host.supports_filter(FilterType.INT16_DOT)
        filters = [FilterType.INT8_DOT, FilterType.INT16_DOT if has_int16 else FilterType.FLOAT_DOT]
        if metric.metric_type != MetricType.INNER_PRODUCT:
            filters.append(FilterType.FLOAT_L2)
    elif metric.metric_type == MetricType.MANHATTAN:
        filters = [FilterType.BYTE_L1, FilterType.FLOAT_L1]
    elif metric.p > bounds.MAX_POWER:  # the largest difference is a tight lower bound
        filters = [FilterType.BYTE_LINF, FilterType.FLOAT_LINF]
    else:
        filters = [FilterType.FLOAT_LP]
    return [filter_type for filter_type in filters if host.supports_filter(filter_type)]


class BruteSearcher(Searcher):
    def __init__(self, rows: Dataset, metric: Metric, n_threads: int) -> None:
        self.rows, self.metric, self.n_threads = rows, metric, n_threads
        self._source = refine.make_row_source(rows.values, metric, with_distances=True)
        self._filters = select_filters(metric, rows.values.shape[1])
        self._stages: dict[StageKey, FilterStage] = {}
        self._stage_enabled: dict[tuple[StageKey, int], bool] = {}  # by stage and k, once calibrated
        self._preprocessing: preprocessing.Preprocessing | None = None
        self._query_count = self._preprocessing_retry_count = 0
        self._accumulated_savings: defaultdict[StageKey | None, float] = defaultdict(float)
        self._max_cached_bytes = max(rows.values.size * 3 // 2, _MIN_CACHE_BYTES)

    @use_default_float_environment
    def search_knn(self, queries: Dataset, k: int) -> KnnResult:
        handler = KnnResultHandler(len(queries.values), k)
        self._search(queries, handler)
        return handler.get_result()

    @use_default_float_environment
    def search_range(self, queries: Dataset, radii: np.ndarray) -> RangeResult:
        handler = RangeResultHandler(radii, self.n_threads)
        self._search(queries, handler)
        return handler.get_result()

    @use_default_float_environment
    def prepare_query(self, query: Dataset, k: int) -> PreparedQuery | None:
        self._accumulated_savings[None] = math.inf  # a stream of queries repays packing
        prepared_query = record_search(self._search, query, k)
        return None if self._preprocessing else prepared_query  # preprocessing runs outside the kernel

    def compute_pairwise(self, queries: Dataset) -> np.ndarray:
        (n_rows, n_columns), n_queries = self.rows.values.shape, len(queries.values)
        matrix, source = np.empty((n_queries, n_rows)), refine.make_row_source(queries.values, self.metric)

        def fill_tile(tile: tuple[int, ...]) -> None:
            workspace.run_kernel(direct.fill_distance_tile, self._source, source, tile, matrix)

        threads.run_tasks(
            fill_tile, schedule.plan_pairwise_tiles(n_rows, n_columns, n_queries), self.n_threads
        )
        return matrix

    def _search(self, queries: Dataset, handler: ResultHandler) -> None:
        k = handler.k
        self._query_count += handler.n_queries
        use_filters = self._should_filter(handler.n_queries, k)
        for batch in threads.split_range(handler.n_queries, _QUERIES_PER_CASCADE):
            pending = np.arange(batch.start, batch.stop)
            for key in self._iter_stages(k) if use_filters else ():
                is_remainder = key not in self._stages and len(pending) < batch.stop - batch.start
                if is_remainder and not self._should_filter(len(pending), k, key):
                    continue
                pending = self._run_stage(key, queries, pending, handler)
                if not len(pending):
                    break
            else:
                self._run_direct_scan(queries, pending, handler)

    def _should_filter(self, n_queries: int, k: int, key: StageKey | None = None) -> bool:
        """Return whether the time lost to direct scans so far exceeds the cost of packing the rows.

        With `key`, keep a separate total for the few queries that an earlier stage aborted.
        """
        (n_rows, n_columns), itemsize = self.rows.values.shape, self.rows.values.itemsize
        problem = Problem(n_rows, n_columns, n_queries, max(k, 1), self.metric, itemsize, self.n_threads)
        saving = costs.estimate_direct_search(problem) - costs.estimate_filtered_search(problem)
        self._accumulated_savings[key] += max(saving, 0.0)
        return saving > 0 and self._accumulated_savings[key] > costs.estimate_packing(problem)

    def _iter_stages(self, k: int) -> Iterator[StageKey]:
        """Yield the stages that calibration has not disabled for this k, cheapest first."""
        for level, filter_type in enumerate(self._filters):
            keys = [StageKey(filter_type, False)]
            if level < len(_PREPROCESSING_WEIGHTS) and self._try_preprocessing(
                k, _PREPROCESSING_WEIGHTS[level]
            ):
                keys.insert(0, StageKey(filter_type, True))
            yield from (key for key in keys if self._stage_enabled.get((key, k), True))

    def _try_preprocessing(self, k: int, weight: int) -> bool:
        """Fit preprocessing once the queries so far justify it, with backoff. Return whether there is any."""
        weighted_count = self._query_count * weight
        if (
            self._preprocessing is None
            and weighted_count >= self._preprocessing_retry_count
            and weighted_count >= preprocessing.get_min_query_count(self.rows, self.metric, self.n_threads)
        ):
            self._preprocessing_retry_count = _PREPROCESSING_RETRY_GROWTH * weighted_count
            fitted = preprocessing.fit_preprocessing(
                self.rows, self.metric, weighted_count, k, self.n_threads
            )
            self._preprocessing = self._preprocessing or fitted  # another thread may have fitted it meanwhile
        return self._preprocessing is not None

    def _run_stage(
        self, key: StageKey, queries: Dataset, pending: np.ndarray, handler: ResultHandler
    ) -> np.ndarray:
        """Run a stage, on calibration queries first if it is new. Return the queries still unanswered."""
        if not (stage := self._stages.get(key)):
            fitted = self._preprocessing if key.is_preprocessed else None
            stage = self._stages[key] = FilterStage(
                key.filter_type, self.rows, self.metric, self.n_threads, fitted
            )
        is_last = key.filter_type == self._filters[-1]
        target_ratio = _LAST_FILTER_FALSE_POSITIVE_RATIO if is_last else _FALSE_POSITIVE_RATIO
        max_ratio = max(target_ratio, _PROJECTION_FALSE_POSITIVE_RATIO) if stage.projection else target_ratio
        k, calibration_count = handler.k, _CALIBRATION_QUERIES_PER_THREAD * self.n_threads
        batches = [pending]
        if (
            len(pending) > _MIN_QUERIES_PER_CALIBRATION_QUERY * calibration_count
            and (key, k) not in self._stage_enabled
        ):
            is_calibration = np.arange(len(pending)) % (len(pending) // calibration_count + 1) == 0
            batches = [pending[is_calibration], pending[~is_calibration]]
        aborted = []
        for batch in batches:
            # The stages share one budget for packed rows, in the order of their first use.
            other_bytes = sum(
                other.cached_bytes for other in list(self._stages.values()) if other is not stage
            )
            counts = stage.search(queries, batch, handler, max_ratio, self._max_cached_bytes - other_bytes)
            aborted.append(batch[counts == ABORTED])
            if len(batch) >= TILE_QUERIES and (key, k) not in self._stage_enabled:
                limit = _CALIBRATION_TOLERANCE * get_max_false_positives(target_ratio, stage.n_rows, k)
                failed_fraction = float(((counts == ABORTED) | (counts > limit)).mean())
                self._stage_enabled[key, k] = is_enabled = failed_fraction <= _MAX_FAILED_CALIBRATION_FRACTION
                if not is_enabled:
                    self._stages.pop(key, None)
                    break
        return np.concatenate(aborted + batches[len(aborted) :])

    def _run_direct_scan(self, queries: Dataset, query_indices: np.ndarray, handler: ResultHandler) -> None:
        (n_rows, n_columns), metric_type = self.rows.values.shape, self.metric.metric_type
        source = refine.make_row_source(queries.values, self.metric)
        (batch_size, partition_count), rows_per_pass, n_threads = schedule.plan_direct_scan(
            n_rows, n_columns, len(query_indices), handler.k, metric_type, self.n_threads
        )
        handler.reset_queries(query_indices, partition_count)

        def scan_batch(task: tuple[np.ndarray, int, int, int], resume: bool) -> None:
            batch, partition, start, stop = task
            arguments = (
                self._source,
                source,
                batch,
                direct.DirectTask(int(metric_type), start, stop, resume),
            )
            handler.run_kernel(direct.scan_rows, arguments, len(batch), partition)

        for row_range in threads.split_range(n_rows, rows_per_pass):
            row_count = row_range.stop - row_range.start
            edges = [row_range.start + row_count * i // partition_count for i in range(partition_count + 1)]
            tasks = [
                (query_indices[batch], partition, edges[partition], edges[partition + 1])
                for batch in threads.split_range(len(query_indices), batch_size)
                for partition in range(partition_count)
            ]
            threads.run_tasks(partial(scan_batch, resume=row_range.start > 0), tasks, n_threads)

"""Deciding from a sample whether a PCA projection or clustering would repay its cost.

Nothing here affects the result, only which filters are tried. Costs are in nanoseconds on one core.
"""

import math
from typing import NamedTuple

import numpy as np

from ...base import Dataset
from ...metrics import Metric, MetricType
from ...quantization import sample_row_indices
from ..costs import estimate_int8_scan
from ..filters import FilterType
from . import clusters, pca, quantizer
from .sample import estimate_intrinsic_dimension

_METRIC_TYPES = (MetricType.EUCLIDEAN, MetricType.SQEUCLIDEAN, MetricType.COSINE)
_SCREENING_SAMPLE_SIZE = 128
_MAX_FIT_SAMPLE_SIZE = 2048
_FIT_SAMPLE_VALUES, _MIN_FIT_SAMPLE_SIZE = 1 << 22, 512
_MIN_SCAN_TO_SCREENING_RATIO = 25
_MIN_SCAN_TO_FIT_RATIO = 3
_MIN_COLUMNS_PER_DIMENSION = 5
_MAX_CLUSTERED_DISTANCE_RATIO = 0.35
_MAX_SCANNED_FRACTION = 0.6
_ROWS_PER_CLUSTER = 1024
_MIN_QUERIES_PER_CLUSTER = 8
_MIN_LOCALITY_ROW_BYTES, _MAX_LOCALITY_CLUSTERS = 512, 32


class Preprocessing(NamedTuple):
    projection: pca.Projection | None
    cluster_seeds: np.ndarray | None
    """The index of one row per cluster."""


def estimate_screening_cost(n_columns: int) -> float:
    return 4e5 + 1500 * n_columns


def get_min_query_count(rows: Dataset, metric: Metric, n_threads: int) -> float:
    """Return the query count whose scan dwarfs the cost of screening; infinite if neither method applies."""
    n_rows, n_columns = rows.values.shape
    if metric.metric_type not in _METRIC_TYPES or n_rows < _MAX_FIT_SAMPLE_SIZE:
        return math.inf
    screening_cost = n_threads * estimate_screening_cost(n_columns)
    return _MIN_SCAN_TO_SCREENING_RATIO * screening_cost / estimate_int8_scan(n_rows, n_columns)


def fit_preprocessing(
    rows: Dataset, metric: Metric, n_queries: int, k: int, n_threads: int
) -> Preprocessing | None:
    n_rows, n_columns = rows.values.shape
    params = quantizer.fit_params(FilterType.FLOAT_DOT, rows, metric)
    sample = quantizer.transform_rows(
        rows, metric, params, sample_row_indices(n_rows, _SCREENING_SAMPLE_SIZE)
    )
    intrinsic_dimension, neighbor_distance_ratio = estimate_intrinsic_dimension(sample)
    max_rank, n_clusters = (
        pca.get_max_rank(n_columns),
        min(clusters.MAX_CLUSTERS, n_rows // _ROWS_PER_CLUSTER),
    )
    fit_cost = 8e6 * n_threads + 3e4 * n_columns
    fit_cost += (n_rows + n_queries) * pca.estimate_projection_cost(n_columns, max_rank)
    may_project = (
        max_rank > 0
        and intrinsic_dimension < n_columns / _MIN_COLUMNS_PER_DIMENSION
        and n_queries * estimate_int8_scan(n_rows, n_columns) > _MIN_SCAN_TO_FIT_RATIO * fit_cost
    )
    may_cluster = (
        neighbor_distance_ratio < _MAX_CLUSTERED_DISTANCE_RATIO
        and n_clusters >= 2
        and n_queries >= _MIN_QUERIES_PER_CLUSTER * n_clusters
    )
    if not may_project and not may_cluster:
        return None
    sample_size = min(_MAX_FIT_SAMPLE_SIZE, _FIT_SAMPLE_VALUES // n_columns + _MIN_FIT_SAMPLE_SIZE)
    sampled_rows = sample_row_indices(n_rows, sample_size)
    sample, projection, seeds = quantizer.transform_rows(rows, metric, params, sampled_rows), None, None
    if may_project and (basis := pca.fit_basis(sample, max_rank, n_rows, n_queries, k)) is not None:
        projection = pca.Projection(params, basis, float(np.median(np.linalg.norm(sample, axis=1))))
        sample = sample @ basis.T
    if projection and n_columns * rows.values.itemsize >= _MIN_LOCALITY_ROW_BYTES:
        # Even if none is pruned, scanning cluster by cluster keeps a projection's candidates in the cache.
        seeds = clusters.select_seeds(sample, min(n_clusters, _MAX_LOCALITY_CLUSTERS), np.inf)
    elif may_cluster:
        seeds = clusters.select_seeds(sample, n_clusters, _MAX_SCANNED_FRACTION)
    if seeds is None:
        return Preprocessing(projection, None) if projection else None
    return Preprocessing(projection, sampled_rows[seeds])

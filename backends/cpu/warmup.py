"""Compiling ahead of time, for container images."""

from collections.abc import Callable

import numpy as np

from ..base import STORED_DTYPES, Dataset
from ..metrics import EUCLIDEAN, Metric, MetricType, resolve_metric
from . import refine
from .brute import quantizer, sq8
from .brute.cascade import BruteSearcher, select_filters
from .brute.gemm import MatrixMultiplier
from .brute.stage import FilterStage
from .kdtree.searcher import TreeSearcher
from .result_handler import KnnResultHandler

_METRIC_NAMES = ("euclidean", "sqeuclidean", "cosine", "inner_product", "manhattan", "chebyshev", "minkowski")
_ROW_COUNT, _COLUMN_COUNT, _QUERY_COUNT = 2048, 3, 8
_MAGNITUDE = 100


def _make_rows(dtype: np.dtype | type) -> Dataset:
    values = np.random.default_rng(0).integers(1, _MAGNITUDE, (_ROW_COUNT, _COLUMN_COUNT))
    return Dataset(values.astype(dtype), float(_MAGNITUDE))


def _compile_metric(metric: Metric) -> None:
    for dtype in STORED_DTYPES:
        refine.make_row_source(_make_rows(dtype).values, metric, with_distances=True)
    rows = _make_rows(np.float32)
    for filter_type in select_filters(metric, _COLUMN_COUNT):
        stage = FilterStage(filter_type, rows, metric, 1)
        stage.search(rows, np.arange(_QUERY_COUNT), KnnResultHandler(_QUERY_COUNT, 1), 1.0, 0)
    if metric.metric_type != MetricType.INNER_PRODUCT:
        for rows in (_make_rows(np.float32), _make_rows(np.float64)):
            TreeSearcher(rows, metric, 1).search_knn(rows, 1)


def warm_up(report: Callable[[str], None]) -> None:
    """Compile every dense CPU kernel into the cache, calling `report` with each step's name as it starts."""
    for name in _METRIC_NAMES:
        report(name)
        _compile_metric(resolve_metric(name, 3))
    report("radius search and projections")
    rows = _make_rows(np.float32)
    searcher, query = BruteSearcher(rows, EUCLIDEAN, 1), Dataset(rows.values[:1], rows.magnitude)
    searcher.search_range(query, np.ones(1))
    searcher.compute_pairwise(query)
    source, params = refine.make_row_source(rows.values, EUCLIDEAN), quantizer.make_identity(_COLUMN_COUNT)
    MatrixMultiplier(params, np.eye(_COLUMN_COUNT)).multiply_rows(source, np.arange(1))
    sq8.encode_rows(source, 1, params, 1)

"""Forcing the CPU filters on inputs so small that the cost model would skip them."""

from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest

import anyknn
from anyknn.backends.cpu import arch, schedule
from anyknn.backends.cpu.brute import cascade
from anyknn.backends.cpu.brute.stage import FilterStage
from anyknn.backends.cpu.filters import FilterType
from anyknn.backends.metrics import resolve_metric
from tests import datasets, oracle

QUADRATIC_METRICS = [("euclidean", 2), ("sqeuclidean", 2), ("cosine", 2)]
METRICS_BY_FILTER = {
    FilterType.INT8_DOT: [*QUADRATIC_METRICS, ("inner_product", 2)],
    FilterType.INT16_DOT: [*QUADRATIC_METRICS, ("inner_product", 2)],
    FilterType.FLOAT_DOT: [*QUADRATIC_METRICS, ("inner_product", 2)],
    FilterType.BYTE_L1: [("manhattan", 1)],
    FilterType.BYTE_LINF: [("chebyshev", 2), ("minkowski", 200)],
    FilterType.FLOAT_L2: QUADRATIC_METRICS,
    FilterType.FLOAT_L1: [("manhattan", 1)],
    FilterType.FLOAT_LINF: [("chebyshev", 2), ("minkowski", 200)],
    FilterType.FLOAT_LP: [("minkowski", 0.5), ("minkowski", 3)],
}
HOST_FILTERS = [
    filter_type for filter_type in FilterType if arch.get_host_arch().supports_filter(filter_type)
]


@contextmanager
def force_filters(filter_type=None):
    """Make `numba` run `filter_type`, or else its whole cascade, in tasks small enough for many threads.

    Yields a counter of the queries that each filter answered, with a key for each filter that ran.
    """
    answered_counts, search = Counter(), FilterStage.search

    def search_and_count(stage, *arguments):
        false_positive_counts = search(stage, *arguments)
        answered_counts[stage.filter_type] += int((false_positive_counts >= 0).sum())
        return false_positive_counts

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FilterStage, "search", search_and_count)
        patch.setattr(schedule, "MIN_SCAN_BYTES_PER_THREAD", 256)
        patch.setattr(cascade.BruteSearcher, "_should_filter", lambda *_: True)
        if filter_type is not None:
            patch.setattr(cascade, "select_filters", lambda *_: [filter_type])
        yield answered_counts


def check_filter(filter_type):
    """Compare one filter with the oracle, and assert that it answered the queries itself."""
    cases = [
        ("float32", 21, 5, 1),
        ("float32", 70, 40, 7),
        ("duplicates", 3, 5, 64),
        ("heavy_tails", 9, 5, 2),
    ]
    for data, n_columns, k, n_jobs in cases:
        X, queries = (array.astype(np.float32) for array in datasets.make(data, 1500, 23, n_columns))
        for metric, p in METRICS_BY_FILTER[filter_type]:
            radius = oracle.search(X, queries[:1], k, metric, p)[0][0, -1]
            radius *= 1 + 1e-9 if metric == "minkowski" else 1
            with force_filters(filter_type) as answered_counts:
                knn_result = anyknn.search(X, queries, k, metric, p, "numba", n_jobs)
                knn_count = answered_counts[filter_type]
                range_result = anyknn.Index(X, metric, p, "numba", n_jobs).query_radius(queries, radius)
            oracle.assert_exact(knn_result, X, queries, k, metric, p)
            oracle.assert_exact_radius(range_result, X, queries, radius, metric, p)
            assert list(answered_counts) == [filter_type]
            if data == "float32":  # on the other data a query may abort and fall back to the direct scan
                assert knn_count == len(queries) < answered_counts[filter_type], (filter_type, metric, k)


def list_default_filters(metric, p):
    return cascade.select_filters(resolve_metric(metric, p), 8)

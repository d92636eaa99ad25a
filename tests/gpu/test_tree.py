"""The GPU tree on the emulator: its levels and lists, and how much it prunes on hard data."""

import numpy as np
import pytest

import anyknn
from anyknn.backends.gpu import block
from tests import datasets, oracle

ROW_COUNT = 34_000  # three levels


def make_hard_data(name):
    rng = np.random.default_rng(0)
    points = rng.random((ROW_COUNT, 3))
    if name == "duplicates":
        points = points[rng.integers(3, size=ROW_COUNT)]
    elif name == "outliers":
        points[rng.random(ROW_COUNT) < 0.02] *= 1e9
    elif name == "map coordinates":
        points = points * [1000, 1000, 30] + [5e5, 5e6, 200]
    elif name == "tiny":
        points *= 1e-25
    return points


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["uniform", "duplicates", "outliers", "map coordinates", "tiny"])
def test_few_leaves_are_read(gpu, name, dtype):
    X = make_hard_data(name).astype(dtype)
    queries = np.concatenate([X[:6], X[6:12] * dtype(1.000001)])
    index = anyknn.Index(X, backend="cupy_tree")
    for k in (5, 40):
        index.query(queries[:1], k)
        gpu.reset_counters()
        oracle.assert_exact(index.query(queries, k), X, queries, k)
        # Reading every leaf takes over 2000 warp operations a query.
        assert 0 < gpu.warp_operation_count / len(queries) < 600


@pytest.mark.parametrize("column_count", [1, 2, 3, 4, 8, 9, 17, 70])
def test_column_counts(gpu, column_count):
    X, queries = datasets.make("float32", 1100, 5, column_count)
    oracle.assert_exact(anyknn.search(X, queries, 4, backend="cupy_tree"), X, queries, 4)


@pytest.mark.parametrize("k", [1, 31, 33, 100])
@pytest.mark.parametrize("data", ["duplicates", "ties", "subnormal"])
def test_self_queries_among_ties(gpu, data, k):
    X, _ = datasets.make(data, 300, 0, 2)
    oracle.assert_exact(anyknn.search(X, None, k, backend="cupy_tree"), X, None, k)
    assert gpu.launches["search_tree" if k <= 32 else "search_tree_reservoir"]


def test_a_reservoir_too_large_for_shared_memory(gpu, monkeypatch):
    monkeypatch.setattr(block, "MAX_SHARED_RESERVOIR_BYTES", 0)
    X, queries = datasets.make("ties", 1500, 9, 3)
    oracle.assert_exact(anyknn.search(X, queries, 70, backend="cupy_tree"), X, queries, 70)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine", "chebyshev"])
@pytest.mark.parametrize(
    ("row_size", "query_size"), [(1e149, 1e149), (1e-130, 1e149), (1, 1e149), (1e149, 1e-320)]
)
def test_the_ends_of_float64(gpu, metric, row_size, query_size):
    X, queries = datasets.make("float32", 400, 4, 3)
    X, queries = X if row_size == 1 else X.astype(float) * row_size, queries.astype(float) * query_size
    oracle.assert_exact(anyknn.search(X, queries, 4, metric, backend="cupy_tree"), X, queries, 4, metric)


@pytest.mark.parametrize(("column_count", "expected"), [(3, "cupy_tree"), (64, "cupy")])
def test_the_planner_chooses_between_the_gpu_backends(gpu, column_count, expected):
    X = np.zeros((200_000, column_count), np.uint8)
    assert anyknn.Index(X, device=0).plan(100_000, 10).backend == expected
    assert anyknn.Index(X, backend="cupy", device=0).plan(100_000, 10).backend == "cupy"

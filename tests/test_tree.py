"""The kd-tree at sizes with several levels, on degenerate data that breaks or slows other trees."""

import numpy as np
import pytest

import anyknn
from anyknn.backends.base import Dataset
from anyknn.backends.cpu.kdtree.searcher import TreeSearcher
from anyknn.backends.cpu.result_handler import KnnResultHandler
from anyknn.backends.metrics import resolve_metric
from tests import oracle

ROW_COUNT = 40_000


def make_rows(distribution, dtype):
    X = np.random.default_rng(0).random((ROW_COUNT, 3))
    if distribution == "duplicates":
        X[::2] = X[0]
    elif distribution == "constant column":
        X[:, 1] = 3
    elif distribution == "sorted":
        X = X[np.argsort(X[:, 0])]
    elif distribution == "line":
        X = np.sort(X[:, :1], axis=0) * [1, 2, 3]
    elif distribution == "map coordinates":
        X = X * [1e3, 1e3, 30] + [5e5, 5e6, 0]
    elif distribution == "lattice":
        X = np.floor(X * 12)
    elif distribution == "one point":
        X[:] = 1
    return X.astype(dtype)


def build_searcher(X):
    return TreeSearcher(Dataset(X, float(np.abs(X).max())), resolve_metric("euclidean"), 3)


def count_visited_nodes_per_query(X, queries):
    return build_searcher(X).search(Dataset(queries, 1e7), KnnResultHandler(len(queries), 5)) / len(queries)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "distribution",
    ["duplicates", "constant column", "sorted", "line", "map coordinates", "lattice", "one point"],
)
def test_degenerate_data_is_exact_and_visits_few_nodes(distribution, dtype):
    X, uniform = make_rows(distribution, dtype), make_rows("uniform", dtype)
    queries = np.concatenate([X[::37], X[::41] + dtype(0.01)])
    distances, indices = anyknn.search(X, queries, 5, backend="kdtree", n_jobs=3)
    oracle.assert_exact((distances[::60], indices[::60]), X, queries[::60], 5)
    baseline = count_visited_nodes_per_query(uniform, uniform[::37] + dtype(0.01))
    assert count_visited_nodes_per_query(X, queries) <= 1.5 * baseline


@pytest.mark.parametrize("n_rows", [1, 31, 32, 33, 511, 513, 8192, 8193, 70_001])
def test_sizes_around_full_leaves_and_levels(n_rows):
    X, k = np.random.default_rng(n_rows).normal(size=(n_rows, 2)).astype(np.float32), min(n_rows, 40)
    queries = np.concatenate([X[-3:], np.float32([[1e30, 0], [0, 0]])])
    oracle.assert_exact(anyknn.search(X, queries, k, backend="kdtree"), X, queries, k)


def test_subnormal_distances_tie_by_index():
    X = np.array([[4, 0, 0], [3, 3, 3], [3, 3, 3], [3, 3, -3], [3, -3, 3], [-3, 3, 3]]) * 5e-324
    assert anyknn.search(X, np.zeros((1, 3)), 1, "minkowski", 5, "kdtree")[1] == 0


@pytest.mark.parametrize("n_columns", [1, 3, 16])
def test_the_tree_uses_little_more_memory_than_the_rows(n_columns):
    X = np.random.default_rng(0).random((ROW_COUNT, n_columns), np.float32)
    X[::2] = X[1::2]
    tree_bytes = sum(field.nbytes for field in build_searcher(X).tree if isinstance(field, np.ndarray))
    assert tree_bytes <= 1.5 * X.nbytes + 8 * ROW_COUNT

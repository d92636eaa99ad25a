"""The entry points keep subnormal numbers in a process that flushes them to zero."""

import numpy as np
import pytest

import anyknn
from tests import oracle
from tests.test_float_environment import flush_subnormals, make_subnormal_data


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("backend", ["numpy", "kdtree"])
def test_every_entry_point(backend, dtype, metric):
    X, queries = make_subnormal_data(dtype)
    X, radius = X[:300], oracle.search(X[:300], queries, 5, metric)[0][0, -1]
    with flush_subnormals():
        index = anyknn.Index(X[:100], metric, backend=backend)
        index.add(X[100:])
        knn_results = [
            [index.query(queries, 5)],
            [index.query(query[None], 5) for query in queries],
            list(index.query_batches(queries, 5, batch_size=16)),
        ]
        range_results = [index.query_radius(queries, radius), *index.query_batches(queries, radius=radius)]
        matrix = anyknn.pairwise_distances(queries, X, metric, backend="numpy")
    for parts in knn_results:
        oracle.assert_exact(map(np.concatenate, zip(*parts, strict=True)), X, queries, 5, metric)
    for result in range_results:
        oracle.assert_exact_radius(result, X, queries, radius, metric)
    np.testing.assert_array_equal(matrix, oracle.distance_matrix(X, queries, metric))


def test_a_prepared_query_keeps_subnormal_coordinates():
    X = np.array([[1, 0], [1, 1e-41]] * 50, np.float32)
    index = anyknn.Index(X, backend="kdtree")
    with flush_subnormals():
        indices = [index.query(X[1:2], 1)[1].item() for _ in range(40)]
    assert indices == [1] * 40 and 1 in index._prepared._entries

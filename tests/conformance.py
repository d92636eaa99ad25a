"""What every backend must do. A test class inherits `Conformance` and supplies a `backend` fixture."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import anyknn
from anyknn.backends import metrics, registry
from tests import datasets, oracle

METRICS = [
    ("euclidean", 2),
    ("sqeuclidean", 2),
    ("cosine", 2),
    ("inner_product", 2),
    ("manhattan", 1),
    ("chebyshev", 2),
    ("minkowski", 0.5),
    ("minkowski", 3),
    ("minkowski", 200),
]


def supports_metric(backend, metric, p):
    return (
        backend == "auto"
        or registry.get_backend(backend).get_unsupported_reason(metrics.resolve_metric(metric, p)) is None
    )


def list_supported_metrics(backend):
    return [(metric, p) for metric, p in METRICS if supports_metric(backend, metric, p)]


class Conformance:
    @pytest.mark.parametrize("data", datasets.MAKERS)
    def test_every_metric_on_adversarial_data(self, backend, data):
        X, queries = datasets.make(data, 700, 26, 19)
        for metric, p in list_supported_metrics(backend):
            oracle.assert_exact(anyknn.search(X, queries, 7, metric, p, backend), X, queries, 7, metric, p)

    @settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
    @given(draws=st.data())
    def test_any_shape(self, backend, draws):
        draw = draws.draw
        n_rows, n_queries, n_columns = (
            draw(st.integers(1, 600)),
            draw(st.integers(1, 40)),
            draw(st.integers(1, 70)),
        )
        k, (metric, p) = draw(st.integers(1, n_rows)), draw(st.sampled_from(list_supported_metrics(backend)))
        X, queries = datasets.make(
            draw(st.sampled_from(list(datasets.MAKERS))),
            n_rows,
            n_queries,
            n_columns,
            draw(st.integers(0, 99)),
        )
        if draw(st.booleans()):  # queries unlike the rows, in type and in range
            queries = datasets.make(draw(st.sampled_from(list(datasets.MAKERS))), 1, n_queries, n_columns)[1]
        result = anyknn.search(X, queries, k, metric, p, backend, n_jobs=draw(st.integers(1, 3)))
        oracle.assert_exact(result, X, queries, k, metric, p)

    @pytest.mark.parametrize("data", ["float32", "ties", "zero_rows", "clusters", "duplicates"])
    def test_radius_includes_the_boundary(self, backend, data):
        X, queries = datasets.make(data, 900, 30, 6)
        for metric, p in list_supported_metrics(backend):
            radius = oracle.search(X, queries[:1], 40, metric, p)[0][0, -1]
            radius *= 1 + 1e-9 if metric == "minkowski" else 1
            result = anyknn.Index(X, metric, p, backend).query_radius(queries, radius)
            oracle.assert_exact_radius(result, X, queries, radius, metric, p)

    @pytest.mark.parametrize("data", ["float32", "ties", "duplicates", "zero_rows"])
    @pytest.mark.parametrize("metric", ["euclidean", "cosine"])
    def test_self_query_excludes_self_by_index(self, backend, data, metric):
        X, _ = datasets.make(data, 200, 0, 4)
        index = anyknn.Index(X, metric, backend=backend)
        oracle.assert_exact(index.query(None, 3), X, None, 3, metric)
        oracle.assert_exact_radius(index.query_radius(None, 1.0), X, None, 1.0, metric)

    @pytest.mark.parametrize("data", ["float32", "zero_rows", "bytes", "underflow"])
    def test_pairwise_distances(self, backend, data):
        X, Y = datasets.make(data, 70, 33, 11)
        if backend in ("kdtree", "cupy_tree"):
            with pytest.raises(ValueError, match="does not support pairwise distances"):
                anyknn.pairwise_distances(X, Y, backend=backend)
            return
        for metric, p in METRICS:
            result = anyknn.pairwise_distances(X, Y, metric, p, backend)
            tolerance = 1e-12 if metric == "minkowski" else 0
            np.testing.assert_allclose(result, oracle.distance_matrix(Y, X, metric, p), rtol=tolerance)

    def test_batch_size_does_not_change_the_result(self, backend):
        X, queries = (array + np.float32(100) for array in datasets.make("float32", 300, 200, 128))
        index = anyknn.Index(X, backend=backend)
        expected = index.query(queries, 5)
        oracle.assert_exact(expected, X, queries, 5)
        for count in (1, 7, 199):
            for actual, expected_array in zip(index.query(queries[:count], 5), expected, strict=True):
                np.testing.assert_array_equal(actual, expected_array[:count])

    @pytest.mark.parametrize("n_jobs", [7, 64])
    def test_thread_count_does_not_change_the_result(self, backend, n_jobs):
        X, queries = datasets.make("ties", 900, 70, 9)
        index = anyknn.Index(X, backend=backend, n_jobs=n_jobs)
        oracle.assert_exact(index.query(queries, 30), X, queries, 30)
        oracle.assert_exact_radius(index.query_radius(queries, 2.0), X, queries, 2.0)

    def test_a_row_is_at_distance_zero_from_its_copy(self, backend):
        X, _ = datasets.make("normal", 200, 0, 32)
        distances, indices = anyknn.search(X, X.copy(), 1, backend=backend)
        assert not distances.any()
        assert indices.ravel().tolist() == list(range(200))

    def test_cosine_keeps_small_angles(self, backend):
        X = np.array([[np.cos(angle), np.sin(angle)] for angle in (3e-4, 2e-4, 1e-4)], np.float32)
        distances, indices = anyknn.search(X, [[1, 0]], 3, "cosine", backend=backend)
        assert indices.tolist() == [[2, 1, 0]]
        np.testing.assert_allclose(distances, [[5e-9, 2e-8, 4.5e-8]], rtol=1e-6)

    def test_cosine_of_short_and_zero_vectors(self, backend):
        distances, _ = anyknn.search([[1e-8, 0], [0, 0]], [[1, 0], [0, 0]], 2, "cosine", backend=backend)
        assert distances.tolist() == [[0, 1], [1, 1]]

    def test_large_p_does_not_overflow(self, backend):
        distances, indices = anyknn.search([[300], [200], [100]], [[0]], 2, "minkowski", 200, backend)
        assert (distances.tolist(), indices.tolist()) == ([[100, 200]], [[2, 1]])

    def test_squares_that_underflow_float64(self, backend):
        distances, indices = anyknn.search([[6e-200, 8e-200], [3e-200, 4e-200]], [[0, 0]], 2, backend=backend)
        assert indices.tolist() == [[1, 0]]
        np.testing.assert_allclose(distances, [[5e-200, 1e-199]], rtol=1e-15)

    @pytest.mark.parametrize("k", [2049, 2500])
    def test_large_k(self, backend, k):
        X, queries = datasets.make("float32", 2500, 9, 5)
        oracle.assert_exact(anyknn.search(X, queries, k, backend=backend), X, queries, k)

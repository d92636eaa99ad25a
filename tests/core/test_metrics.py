"""Every metric of the estimators, and sparse rows, through `Index`."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.metrics import DistanceMetric
from sklearn.metrics.pairwise import haversine_distances, nan_euclidean_distances
from sklearn.neighbors import VALID_METRICS

import anyknn
from anyknn.backends import metrics
from anyknn.backends.metrics import TransformedMetric, compute_feature_contributions, register_metric
from tests import datasets, oracle

RNG = np.random.default_rng(0)
VALUES = RNG.normal(size=(460, 6))
PRECISION = np.linalg.inv(np.cov(VALUES.T))
WEIGHTS = np.array([1, 2, 0.5, 0, 3, 1])


def compute_scaled_maximum(a, b, factor):
    return factor * abs(a - b).max()


def make_scipy_case(metric, values=VALUES, **params):
    return values, {"metric": metric, "metric_params": params}, lambda a, b: cdist(a, b, metric, **params)


WITH_NAN = np.where(RNG.random(VALUES.shape) < 0.5, np.nan, VALUES)
CASES = {
    "correlation": make_scipy_case("correlation"),
    "weighted_correlation": make_scipy_case("correlation", w=WEIGHTS),
    "seuclidean": make_scipy_case("seuclidean", V=WEIGHTS + 1),
    "mahalanobis": make_scipy_case("mahalanobis", VI=PRECISION),
    "singular_mahalanobis": make_scipy_case("mahalanobis", VI=np.diag(WEIGHTS)),
    "weighted_minkowski": make_scipy_case("minkowski", p=3, w=WEIGHTS),
    "weighted_fractional": make_scipy_case("minkowski", p=0.5, w=WEIGHTS),
    "canberra": make_scipy_case("canberra"),
    "jaccard": make_scipy_case("jaccard", VALUES > 0),
    "haversine": (VALUES[:, :2] / 4, {"metric": "haversine"}, haversine_distances),
    "nan_euclidean": (WITH_NAN, {"metric": "nan_euclidean"}, nan_euclidean_distances),
    "object": (VALUES, {"metric": DistanceMetric.get_metric("canberra")}, make_scipy_case("canberra")[2]),
    "function": (
        VALUES[:70],
        {"metric": compute_scaled_maximum, "metric_params": {"factor": 3}},
        lambda a, b: 3 * cdist(a, b, "chebyshev"),
    ),
}


def rank_matrix(matrix, k):
    indices = matrix.argsort(axis=1, kind="stable")[:, :k]
    return np.take_along_axis(matrix, indices, axis=1), indices


def assert_matches_matrix(index, queries, matrix, k=7):
    """Compare each query method with the ranking of a distance matrix, bit for bit."""
    if queries is None:
        columns = np.arange(len(matrix) - 1) + (np.arange(len(matrix) - 1) >= np.arange(len(matrix))[:, None])
        distances, positions = rank_matrix(np.take_along_axis(matrix, columns, axis=1), len(matrix))
        indices = np.take_along_axis(columns, positions, axis=1)
    else:
        distances, indices = rank_matrix(matrix, matrix.shape[1])
    assert_array_equal(index.query(queries, k), (distances[:, :k], indices[:, :k]))
    batches = list(index.query_batches(queries, k, batch_size=100))
    assert_array_equal(np.vstack([batch[1] for batch in batches]), indices[:, :k])
    radii = np.nan_to_num(distances[:, 1])
    result, is_match = index.query_radius_flat(queries, radii), distances <= radii[:, None]
    assert_array_equal(result.distances, distances[is_match])
    assert_array_equal(result.indices, indices[is_match])
    assert_array_equal(np.diff(result.offsets), is_match.sum(axis=1))


@pytest.mark.parametrize("memory_limit", [None, "128kB"])
@pytest.mark.parametrize("case", CASES)
def test_every_query_method(case, memory_limit):
    values, options, compute_reference = CASES[case]
    X, queries = values[10:], values[:10]
    matrix = anyknn.pairwise_distances(queries, X, memory_limit=memory_limit, **options)
    assert_allclose(matrix, compute_reference(queries, X), atol=1e-7)
    index, fractions = anyknn.Index(X[:-20], memory_limit=memory_limit, **options), []
    index.add(X[-20:])
    assert_matches_matrix(index, queries, matrix)
    assert_matches_matrix(pickle.loads(pickle.dumps(index)), None, anyknn.pairwise_distances(X, **options))
    result = anyknn.search(X, sparse.csr_array(queries), 3, progress=fractions.append, **options)
    assert_array_equal(result, rank_matrix(matrix, 3))
    assert fractions[-1] == 1


@pytest.mark.parametrize("backend", ["numpy", "numba", "kdtree"])
@pytest.mark.parametrize("case", ["correlation", "mahalanobis", "haversine"])
def test_transformed_metrics_run_on_the_named_backend(case, backend):
    values, options, _ = CASES[case]
    index = anyknn.Index(values[10:], backend=backend, **options)
    assert_matches_matrix(index, values[:10], anyknn.pairwise_distances(values[:10], values[10:], **options))
    assert index.last_plan.backend == backend


def test_the_names_include_those_of_scikit_learn():
    assert set().union(*VALID_METRICS.values()) - {"pyfunc"} <= set(metrics.get_metric_names())


def test_undefined_distances_come_last_in_row_order_across_segments():
    X = np.full((400, 2), [np.nan, 1.0])
    X[[5, 390], 0] = 3, 2
    index = anyknn.Index(X[:300], "nan_euclidean")
    index.add(X[300:])
    assert index.query([[0, np.nan]], 200)[1].tolist() == [[390, 5, *range(5), *range(6, 199)]]


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis"])
def test_learned_params_ignore_the_layout_and_later_rows(metric):
    index = anyknn.Index(np.asfortranarray(VALUES[:300]), metric)
    index.add(VALUES[300:] * 5)
    expected = np.cov(VALUES[:300].T) if metric == "mahalanobis" else VALUES[:300].var(axis=0, ddof=1)
    assert index.metric.has_learned_params
    assert_array_equal(index.metric_params["V"], expected)
    X = np.vstack([VALUES[:300], VALUES[300:] * 5])
    assert_matches_matrix(
        index, None, anyknn.pairwise_distances(X, None, metric, metric_params={"V": expected})
    )


@pytest.mark.parametrize("memory_limit", [None, "128kB"])
def test_precomputed(memory_limit):
    matrix = np.round(cdist(VALUES, VALUES[10:]) * 10).astype(np.int64)
    index = anyknn.Index(matrix[10:], "precomputed", memory_limit=memory_limit)
    assert_matches_matrix(index, matrix[:10], matrix[:10])
    assert_matches_matrix(index, None, matrix[10:])
    with pytest.raises(ValueError, match="cannot extend"):
        index.add(matrix[:10])


@pytest.mark.filterwarnings("ignore:Precomputed sparse input was not sorted")
def test_only_the_stored_entries_of_a_graph_are_neighbors():
    graph = sparse.csr_array(([0.0, 2, 3, 0, 1, 0], [0, 2, 0, 1, 1, 2], [0, 2, 4, 6]))
    index = anyknn.Index(graph, "precomputed")
    assert_array_equal(index.query(None, 1), ([[2], [3], [1]], [[2], [0], [1]]))
    assert index.query_radius_flat(graph, 2).indices.tolist() == [0, 2, 1, 2, 1]
    assert anyknn.pairwise_distances(graph, metric="precomputed")[0].tolist() == [0, np.inf, 2]
    with pytest.raises(anyknn.InvalidValueError, match=r"row 1, column 0\. Negative values"):
        index.query(-graph, 1)


@pytest.mark.parametrize("memory_limit", [None, "100kB"])
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "manhattan", "cosine"])
def test_sparse_rows(metric, memory_limit):
    X, queries = (part * (abs(part) > 1) for part in datasets.make("normal", 400, 9, 12))
    index = anyknn.Index(sparse.coo_matrix(X[:200]), metric, memory_limit=memory_limit)
    index.add(X[200:350])
    index.add(sparse.csc_array(X[350:]))
    assert (len(index._blocks) > 2) == bool(memory_limit)
    expected = oracle.distance_matrix(X, queries, metric)
    for form in np.asarray, sparse.csr_array:
        assert_matches_matrix(index, form(queries), expected)
        matrix = anyknn.pairwise_distances(
            form(queries), sparse.csr_array(X), metric, memory_limit=memory_limit
        )
        assert_array_equal(matrix, expected)
    oracle.assert_exact(pickle.loads(pickle.dumps(index)).query(None, 4), X, None, 4, metric)
    assert index.last_plan.backend == "numba"


def test_sparse_rows_are_copied_and_can_be_added_to_dense_rows():
    X = VALUES * (VALUES > 0)
    rows = sparse.csr_array(X)
    sparse_index, dense_index = anyknn.Index(rows), anyknn.Index(X[:5])
    dense_index.add(rows[5:])
    rows.data[:] = 0
    for index in sparse_index, dense_index:
        oracle.assert_exact(index.query(X[:9], 3), X, X[:9], 3)


def test_a_function_receives_sparse_rows():
    X = VALUES[:20] * (VALUES[:20] > 0)
    result = anyknn.search(sparse.csr_array(X), X[:3], 4, lambda a, b: abs(a - b).max())
    oracle.assert_exact(result, X, X[:3], 4, "chebyshev")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"metric": 3}, TypeError, "a name, a function"),
        ({"metric_params": [1]}, TypeError, "must be a dict"),
        ({"metric_params": {"V": 1}}, ValueError, r"does not accept metric_params with keys \['V'\]"),
        ({"metric": "haversine", "metric_params": {"w": 1}}, ValueError, "takes no metric_params"),
        (
            {"metric": "minkowski", "metric_params": {"w": np.ma.masked_equal(WEIGHTS, 0)}},
            ValueError,
            "masked",
        ),
        ({"metric": "canberra", "backend": "numba"}, ValueError, "use backend='numpy'"),
        ({"metric": "canberra", "device": 0}, ValueError, "does not support metric='canberra'"),
        ({"metric": "precomputed"}, ValueError, "Negative values"),
        ({"metric": "precomputed", "X": abs(VALUES)}, ValueError, "must be square"),
        ({"metric": "nan_euclidean", "X": [[np.nan, np.inf]]}, ValueError, "infinity at row 0, column 1"),
        ({"metric": "seuclidean", "metric_params": {"V": [1e-310] * 6}}, ValueError, "overflow"),
        ({"X": sparse.eye_array(3), "metric": "haversine"}, ValueError, "sparse input"),
        ({"X": sparse.eye_array(3), "metric": "chebyshev"}, ValueError, "sparse input.*manhattan"),
        ({"X": sparse.eye_array(3), "backend": "kdtree"}, ValueError, "sparse input"),
        ({"X": sparse.csr_array([[0, 1], [0, 2**53 + 1]])}, ValueError, "row 1, column 1, which float64"),
        ({"X": sparse.eye_array(3) * 1j}, TypeError, "real numbers"),
    ],
)
def test_invalid_options_name_their_cause(options, error, message):
    with pytest.raises(error, match=message):
        anyknn.search(**{"X": VALUES, "queries": None, "k": 1, **options})


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, sparse.csr_matrix])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "inner_product"])
def test_feature_contributions(metric, form):
    a, b = np.array([[3.0, 0, 4]]), np.array([[5.0, 12, 0]])
    terms = {"euclidean": (a - b) ** 2, "manhattan": abs(a - b), "cosine": (a / 5 - b / 13) ** 2}.get(
        metric, a * b
    )
    actual = compute_feature_contributions(metrics.make_metric(metric), form(a), form(b))
    assert_allclose(sparse.csr_array(actual).toarray(), terms / terms.sum())


@pytest.fixture
def hellinger(monkeypatch):
    """A metric that is added in this one place."""
    monkeypatch.setitem(metrics.base.METRIC_CLASSES, "hellinger", None)  # removed after the test

    @register_metric("hellinger")
    class Hellinger(TransformedMetric):
        needs_refinement = False

        def transform(self, rows, summary):
            return np.sqrt(rows, dtype=np.float64)

    return "hellinger"


@pytest.mark.parametrize("backend", ["auto", "numpy", "numba", "kdtree"])
def test_a_registered_metric_runs_on_every_backend(hellinger, backend):
    X, queries = abs(VALUES[10:]), abs(VALUES[:10])
    index = anyknn.Index(X, hellinger, backend=backend)
    assert_matches_matrix(index, queries, oracle.distance_matrix(np.sqrt(X), np.sqrt(queries), "euclidean"))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_row_outside_a_registered_metrics_domain_is_named(hellinger):
    with pytest.raises(ValueError, match=r"not defined for the row \[-1\.\s+2\.\]"):
        anyknn.search([[1.0, 0.0], [-1.0, 2.0]], [[0.0, 1.0]], 1, metric="hellinger")

"""The metrics that have no native kernel."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn import neighbors
from sklearn.metrics import DistanceMetric

from anyknn import KNeighborsClassifier, KNeighborsTransformer, NearestNeighbors
from anyknn.backends.adapters import RefiningSearcher
from anyknn.backends.metrics import get_metric_names, transformed
from tests import datasets

from .helpers import assert_same, make_blobs

X, y, Q = make_blobs()
PRECISION = np.linalg.inv(np.cov(X.T))
PARAMS = {"seuclidean": {"V": X.var(axis=0)}, "mahalanobis": {"VI": PRECISION}}
BINARY = {
    "dice",
    "jaccard",
    "rogerstanimoto",
    "russellrao",
    "sokalmichener",
    "sokalsneath",
    "yule",
    "hamming",
}


def assert_like_scikit_learn(rows, queries, **params):
    actual, reference = (
        estimator_class(**params).fit(rows)
        for estimator_class in (NearestNeighbors, neighbors.NearestNeighbors)
    )
    for table in queries, None:
        distances, indices = actual.kneighbors(table, 20)
        assert_allclose(distances, reference.kneighbors(table, 20)[0], atol=1e-9)
        assert (np.diff(indices)[np.diff(distances) == 0] > 0).all()
        assert_same(actual.kneighbors(table), (distances[:, :5], indices[:, :5]))
        radius_result = actual.radius_neighbors(table, distances[:, 9])
        assert_same(
            [np.array([row[:10] for row in part]) for part in radius_result],
            (distances[:, :10], indices[:, :10]),
        )
    assert_same(pickle.loads(pickle.dumps(actual)).kneighbors(queries), actual.kneighbors(queries))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.DataConversionWarning")
@pytest.mark.parametrize(
    "metric", sorted(set(get_metric_names()) - {"precomputed", "inner_product", "ip", "dot"})
)
def test_every_named_metric(metric):
    rows, queries, algorithm = X, Q, "ball_tree" if metric == "sokalmichener" else "auto"
    if metric in BINARY:
        rows, queries = np.split(np.random.default_rng(0).integers(2, size=(100, 24)), [80])
    elif metric == "haversine":
        rows, queries = X[:, :2] / 4, Q[:, :2] / 4
    elif metric == "nan_euclidean":
        rows = np.where(np.eye(4)[np.arange(120) % 4] * (y[:, None] == 0), np.nan, X)
    assert_like_scikit_learn(
        rows, queries, metric=metric, metric_params=PARAMS.get(metric), algorithm=algorithm
    )


def compute_scaled_difference(a, b, factor):
    return factor * abs(a - b).max()


@pytest.mark.filterwarnings("ignore:Mind that")
@pytest.mark.parametrize(
    "params",
    [
        *({"p": p, "metric_params": {"w": np.array([1, 2, 0.5, 0])}} for p in (0.5, 1, 2, 3)),
        {"metric": "mahalanobis", "metric_params": {"V": np.cov(X.T)}},
        {"metric": "mahalanobis", "metric_params": {"VI": np.diag([1.0, 2, 0, 3])}},
        {"metric": "correlation", "metric_params": {"w": np.array([1, 2, 3, 4.0])}},
        {"metric": compute_scaled_difference, "metric_params": {"factor": 3}},
        {"metric": DistanceMetric.get_metric("canberra")},
    ],
)
def test_metrics_with_parameters(params):
    assert_like_scikit_learn(X[:40], Q[:8], **params)


@pytest.mark.parametrize("metric", PARAMS)
def test_variances_are_learned_from_the_training_rows_if_not_given(metric):
    given = {"V": X.var(axis=0, ddof=1)} if metric == "seuclidean" else {"VI": PRECISION}
    expected = np.sort(cdist(Q, X, metric, **given))[:, :5]
    assert_allclose(NearestNeighbors(metric=metric).fit(X).kneighbors(Q)[0], expected)


@pytest.mark.parametrize("metric", PARAMS)
def test_distances_whose_squares_underflow(metric):
    model = NearestNeighbors(metric=metric, metric_params=PARAMS[metric])
    distances, indices = model.fit(X).kneighbors(Q)
    assert_same(model.fit(X * 2.0**-700).kneighbors(Q * 2.0**-700), (distances * 2.0**-700, indices))


def test_correlation_of_a_constant_row_is_1():
    model = NearestNeighbors(n_neighbors=3, metric="correlation").fit([[0.1, 0.1, 0.1], [3, 2, 1], [5, 7, 9]])
    distances, indices = model.kneighbors([[1, 2, 3]])
    assert indices.tolist() == [[2, 0, 1]]
    assert_allclose(distances, [[0, 1, 2]])


def test_precomputed_dense_and_sparse():
    expected = KNeighborsClassifier(weights="distance").fit(X, y)
    graph = KNeighborsTransformer(n_neighbors=7).fit(X)
    for rows, queries in (cdist(X, X), cdist(Q, X)), (graph.transform(X), graph.transform(Q)):
        model = KNeighborsClassifier(weights="distance", metric="precomputed").fit(rows, y)
        assert_allclose(model.predict_proba(queries), expected.predict_proba(Q))
        assert_allclose(model.predict_proba(None), expected.predict_proba(None))
    with pytest.raises(ValueError, match=r"9 neighbors per samples are required.*only 8"):
        model.kneighbors(queries, 9)


@pytest.mark.parametrize("metric", ["canberra", "seuclidean", "correlation"])
def test_small_blocks_give_the_same_answer(metric):
    rows, _, queries = make_blobs(n=700, m=150)
    reference_model, limited = (
        NearestNeighbors(metric=metric, memory_limit=limit).fit(rows) for limit in (None, "100kB")
    )
    assert_same(limited.kneighbors(queries), reference_model.kneighbors(queries))
    assert (
        limited.radius_neighbors_graph(queries, 0.02) != reference_model.radius_neighbors_graph(queries, 0.02)
    ).nnz == 0


def make_distant_lattices(rng, d):
    """Exact ties in small clusters so far apart that the transform's rounding reorders them."""
    return rng.integers(-2, 3, size=(330, d)) + 2.0**45 * rng.integers(-3, 4, size=(330, 1))


def iter_hard_cases():
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(3, 3))
    linear = [
        {"metric": "seuclidean", "metric_params": {"V": np.full(3, 0.37)}},
        {"metric": "mahalanobis", "metric_params": {"VI": np.eye(3) * 0.9 + 0.2}},
        {"metric": "mahalanobis", "metric_params": {"VI": mixing @ np.diag([1, 1e-4, 1e-9]) @ mixing.T}},
        *({"p": p, "metric_params": {"w": np.full(3, 0.37)}} for p in (1, 3)),
    ]
    for params in linear:
        yield params, make_distant_lattices(rng, 3)
        for name in "timestamp", "duplicates", "heavy_tails", "ties", "tiny":
            yield params, np.vstack(datasets.make(name, 300, 30, 3))
    sphere = {"metric": "haversine"}
    yield sphere, np.array([1.0, 3.0]) + rng.integers(-6, 6, size=(330, 2)) * 2.0**-51
    yield sphere, rng.integers(-4, 5, size=(330, 2)) * np.array([np.pi / 8, np.pi / 4])
    yield sphere, rng.integers(-8, 9, size=(330, 2)) * np.pi / 4 + rng.normal(size=(330, 2)) * 1e-9


def matches_a_full_scan(params, data):
    rows, queries = data[:300], data[300:]
    model = NearestNeighbors(**params).fit(rows)
    index = model._get_index()
    assert isinstance(index._segments[0].get_searcher(), RefiningSearcher)
    matrix = index.metric.compute_pairwise(queries, rows)
    order = matrix.argsort(axis=1, kind="stable")[:, :5]
    expected = np.take_along_axis(matrix, order, axis=1)
    distances, indices = model.kneighbors(queries)
    counts = list(map(len, model.radius_neighbors(queries, expected[:, -1])[1]))
    is_nearest = np.array_equal(indices, order) and np.array_equal(distances, expected)
    return is_nearest and counts == (matrix <= expected[:, -1:]).sum(axis=1).tolist()


@pytest.mark.filterwarnings("ignore:haversine takes")
def test_the_filter_has_no_false_negatives():
    assert [params for params, data in iter_hard_cases() if not matches_a_full_scan(params, data)] == []


@pytest.mark.filterwarnings("ignore:haversine takes")
def test_the_hard_cases_need_the_margin(monkeypatch):
    monkeypatch.setattr(transformed, "ROUNDOFF", 0.0)
    failed = {
        params.get("metric") for params, data in iter_hard_cases() if not matches_a_full_scan(params, data)
    }
    assert failed == {"seuclidean", "mahalanobis", "haversine", None}


def test_surplus_duplicates_are_not_refined(monkeypatch):
    rows = np.vstack([np.full((3000, 2), 0.5), np.random.default_rng(0).random((500, 2))])
    model, scored, score = (
        NearestNeighbors(metric="haversine").fit(rows),
        [],
        RefiningSearcher._compute_distances,
    )
    monkeypatch.setattr(
        RefiningSearcher, "_compute_distances", lambda *args: scored.append(len(args[3])) or score(*args)
    )
    assert_array_equal(model.kneighbors(rows[:10])[1], [range(5)] * 10)
    assert sum(scored) < 10 * 200


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"metric": "haversine"}, "2 dimensions"),
        ({"metric": "seuclidean", "metric_params": {"V": [1, 1, 0, 1]}}, "column 2"),
        ({"metric": "mahalanobis", "metric_params": {"VI": -np.eye(4)}}, "positive semi-definite"),
        ({"metric": "mahalanobis", "metric_params": {"V": 1 - np.eye(4) / 2}}, "positive semi-definite"),
        ({"metric_params": {"w": [1, 2]}}, r"shape \(4,\)"),
        ({"metric": "canberra", "backend": "kdtree"}, "'kdtree' cannot be used"),
    ],
)
def test_bad_metric_options(params, message):
    with pytest.raises(ValueError, match=message):
        NearestNeighbors(**params).fit(X)


def test_degrees_give_a_warning():
    with pytest.warns(UserWarning, match="radians"):
        NearestNeighbors(metric="haversine").fit([[48.9, 2.4], [51.5, -0.1]])

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

import anyknn
from anyknn import KNeighborsClassifier, KNeighborsRegressor
from tests import oracle

from .helpers import assert_same, find_winner, make_blobs, make_grid, sum_votes


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    seed=st.integers(0, 10**6),
    k=st.integers(1, 12),
    n_classes=st.sampled_from([2, 3, 90, 200]),
    weights=st.sampled_from(["uniform", "distance"]),
    tie_break=st.sampled_from(["first", "nearest"]),
    is_weighted=st.booleans(),
)
@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_votes_match_a_loop(seed, k, n_classes, weights, tie_break, is_weighted):
    rng = np.random.default_rng(seed)
    X, Q = rng.integers(7, size=(300, 3)), rng.integers(7, size=(15, 3))
    y = rng.integers(n_classes, size=300)
    row_weights = rng.integers(1, 4, size=300) if is_weighted else np.ones(300)
    class_weight = {y[0]: 2.0} if is_weighted else {}
    model = KNeighborsClassifier(k, weights=weights, tie_break=tie_break, class_weight=class_weight or None)
    model.fit(X, y, sample_weight=row_weights if is_weighted else None)
    regressor = KNeighborsRegressor(k, weights=weights).fit(X, y, sample_weight=row_weights)
    predicted, probabilities, means = model.predict(Q), model.predict_proba(Q), regressor.predict(Q)
    labels, confidence = model.vote_from_neighbors(*model.kneighbors(Q))
    for i, (distances, rows) in enumerate(zip(*oracle.search(X, Q, k), strict=True)):
        distance_weights = (
            np.ones(k) if weights == "uniform" else distances == 0 if distances[0] == 0 else 1 / distances
        )
        votes = distance_weights * (row_weights[rows] * [class_weight.get(label, 1.0) for label in y[rows]])
        assert predicted[i] == labels[i] == find_winner(y[rows], votes, tie_break)
        by_class = sum_votes(y[rows], votes / votes.sum())
        assert_allclose(probabilities[i], [by_class.get(label, 0) for label in model.classes_])
        assert confidence[i] == pytest.approx(max(by_class.values()))
        assert means[i] == pytest.approx(np.average(y[rows], weights=distance_weights * row_weights[rows]))


def test_no_probability_exceeds_1():
    X, y, Q = make_blobs(m=300)
    model = KNeighborsClassifier(12, weights="distance").fit(X, y * 0)
    assert (model.predict_proba(Q) == 1).all()
    assert (model.vote_from_neighbors(*model.kneighbors(Q))[1] == 1).all()


def test_the_textbook_example():
    model = KNeighborsClassifier(3).fit([[1, 1.1], [1, 1], [0, 0], [0, 0.1]], ["A", "A", "B", "B"])
    assert model.predict([[0, 0]]).tolist() == ["B"]


def test_errors_against_the_bayes_error():
    rng, bayes = np.random.default_rng(0), norm.cdf(-1)  # unit Gaussians whose means are 2 apart

    def sample(n):
        y = rng.integers(2, size=n)
        return rng.normal(size=(n, 2)) + np.outer(y, [2, 0]), y

    test = sample(10_000)
    errors = [
        1 - KNeighborsClassifier(k).fit(*sample(n)).score(*test) for k, n in [(1, 500), (7, 1500), (61, 5000)]
    ]
    assert bayes < errors[0] < 2 * bayes
    assert errors[0] > errors[1] > errors[2]
    assert errors[2] == pytest.approx(bayes, abs=0.01)


@pytest.mark.parametrize("backend", [name for name in anyknn.available_backends() if name != "cupy"])
def test_ties_give_the_same_predictions_everywhere(backend):
    X, y, Q = make_grid()
    expected = [find_winner(y[rows], [1] * 5) for rows in oracle.search(X, Q, 5)[1]]
    assert KNeighborsClassifier(backend=backend).fit(X, y).predict(Q).tolist() == expected


@pytest.mark.parametrize("params", [{}, {"class_weight": "balanced"}, {"weights": "distance"}])
def test_prefixes_and_leave_one_out(params):
    X, y, Q = make_grid(n=40)
    y[0] = 7  # a class that its only row's fit lacks
    model = KNeighborsClassifier(**params).fit(X, y)
    assert_same(model.kneighbors(Q), [part[:, :5] for part in model.kneighbors(Q, 10)])
    others = ~np.eye(40, dtype=bool)
    refit_predictions = [
        KNeighborsClassifier(**params).fit(X[train_mask], y[train_mask]).predict(X[~train_mask])[0]
        for train_mask in others
    ]
    assert model.predict(None).tolist() == refit_predictions


def test_too_few_rows():
    model = KNeighborsClassifier(7, metric="manhattan").fit([[0], [1], [2]], ["a", "b", "b"])
    for method in model.predict, model.predict_proba, model.kneighbors, model.explain:
        with pytest.raises(ValueError, match="n_neighbors = 7, n_samples_fit = 3"):
            method([[0]])


@pytest.mark.parametrize("scale", [None, "minmax", "standard", "robust"])
@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
def test_the_error_has_the_row_and_column(scale, invalid_value):
    X, y, _ = make_blobs(n=3000)
    invalid_rows = X.copy()
    invalid_rows[2900, 2] = invalid_value
    model = KNeighborsClassifier(scale=scale, memory_limit="200kB").fit(X, y)
    for attempt in model.predict, lambda rows: model.fit(rows, y), lambda rows: model.partial_fit(rows, y):
        with pytest.raises(ValueError, match="row 2900, column 2"):
            attempt(invalid_rows)


@pytest.mark.parametrize("params", [{}, {"scale": "minmax"}, {"metric": "canberra"}, {"weights": "distance"}])
def test_no_queries(params):
    X, y, Q = make_blobs()
    model = KNeighborsClassifier(**params).fit(X, y)
    shapes = model.predict(Q[:0]).shape, model.predict_proba(Q[:0]).shape, model.kneighbors(Q[:0])[1].shape
    assert shapes == ((0,), (0, 3), (0, 5))


@pytest.mark.parametrize("estimator_class", [KNeighborsClassifier, KNeighborsRegressor])
@pytest.mark.parametrize(
    "params", [{}, {"scale": "robust"}, {"metric": "correlation"}, {"metric": "canberra"}]
)
def test_later_edits_change_nothing(estimator_class, params):
    X, y, Q = make_blobs()
    y, weights = y.astype(float), y + 1.0
    expected = estimator_class(**params).fit(X, y, sample_weight=weights).predict(Q)
    model = estimator_class(**params).fit(X, y, sample_weight=weights)
    for array in X, y, weights:
        array[:] = array[::-1].copy()
    assert_array_equal(model.predict(Q), expected)


@pytest.mark.parametrize("estimator_class", [KNeighborsRegressor(3), anyknn.RadiusNeighborsRegressor(5)])
def test_only_exact_matches_vote(estimator_class):
    model = estimator_class.set_params(weights="distance").fit([[0], [0], [1]], [10, 20, 900])
    assert model.predict([[0]]).tolist() == [15]
    assert model.fit([[0], [0], [1]], [10, 20, 900], sample_weight=[0, 0, 1]).predict([[0]]).tolist() == [900]


def test_weights_are_finite_for_tiny_and_zero_distances():
    X, y = [[1e-320], [3e-320], [1.0]], [0.0, 4.0, 9.0]
    assert KNeighborsRegressor(2, weights="distance").fit(X, y).predict([[0.0]]) == pytest.approx(
        [1], rel=1e-3
    )
    with np.errstate(divide="ignore"):
        assert KNeighborsRegressor(3, weights=lambda d: d**-2.0).fit(X, y).predict([[1.0]]).tolist() == [9]


def test_balancing_increases_minority_recall():
    rng = np.random.default_rng(0)
    y = np.arange(3000) % 50 == 0
    X = rng.normal(size=(3000, 2)) + 1.5 * y[:, None]
    plain, balanced = (
        KNeighborsClassifier(15, class_weight=choice).fit(X[:1500], y[:1500]).predict(X[1500::50]).sum()
        for choice in (None, "balanced")
    )
    assert plain <= 10
    assert balanced >= 18


@pytest.mark.parametrize("other", ["apple", "quince"])
def test_the_nearest_breaks_a_tie(other):
    X, y = [[0.1], [9]], ["pear", other]
    assert KNeighborsClassifier(2, tie_break="nearest").fit(X, y).predict([[0]])[0] == "pear"
    assert anyknn.RadiusNeighborsClassifier(9, tie_break="nearest").fit(X, y).predict([[0]])[0] == "pear"
    assert KNeighborsClassifier(2).fit(X, y).predict([[0]])[0] == min(y)


def test_many_classes_need_no_queries_by_classes_array():
    X, y = np.arange(160_000.0)[:, None], np.arange(160_000) // 2
    model, Q = KNeighborsClassifier(3, backend="numpy").fit(X, y), X[:: 160_000 // 400] + 0.4
    tracemalloc.start()
    predicted = model.predict(Q)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_array_equal(predicted, y[:: 160_000 // 400])
    assert peak < len(Q) * 80_000 * 8 / 4


@pytest.mark.parametrize("k", [2049, 3000])
@pytest.mark.parametrize("n_classes", [3, 1400])
def test_large_k(k, n_classes):
    X, y, Q = make_blobs(n=3000, m=4, n_classes=n_classes)
    expected = [find_winner(y[rows], [1] * k) for rows in oracle.search(X, Q, k)[1]]
    assert KNeighborsClassifier(k).fit(X, y).predict(Q).tolist() == expected


@pytest.mark.parametrize("scale", [None, "standard"])
def test_predict_works_in_batches_where_the_neighbours_would_not_fit(scale):
    X, y, Q = make_blobs(n=1500, m=1500)
    reference_model = KNeighborsClassifier(50, scale=scale, class_weight="balanced", n_jobs=2).fit(X, y)
    limited = KNeighborsClassifier(**reference_model.get_params() | {"memory_limit": "400kB"}).fit(X, y)
    with pytest.raises(anyknn.ResultTooLargeError):
        limited.kneighbors(Q)
    assert_array_equal(
        limited.predict(Q), reference_model.predict_from_neighbors(*reference_model.kneighbors(Q))
    )
    assert_array_equal(limited.predict_proba(None), reference_model.predict_proba(None))


@pytest.mark.parametrize(
    ("params", "sample_weight", "message"),
    [
        ({"class_weight": {"1": 2}}, None, "class_weight has unknown keys"),
        ({"class_weight": {1: -2}}, None, "non-negative"),
        ({}, [1, 2], "sample_weight.shape"),
        ({}, -np.ones(120), "row 0 has -1"),
        ({}, np.zeros(120), "non-zero"),
        ({"weights": lambda d: d[:, :1]}, None, "returned shape"),
        ({"weights": "distance", "metric": "inner_product"}, None, "not a distance"),
    ],
)
def test_bad_weights(params, sample_weight, message):
    X, y, Q = make_blobs()
    with pytest.raises(ValueError, match=message):
        KNeighborsClassifier(**params).fit(X, y, sample_weight=sample_weight).predict(Q)

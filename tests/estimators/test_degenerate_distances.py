"""Singular covariances and undefined distances."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anyknn
from anyknn import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors

NAN_ROWS = [[1, 1], [np.nan, 2]]


def compute_mahalanobis(rows, queries, precision):
    differences = queries[:, None] - rows
    return np.sqrt(np.einsum("qri,ij,qrj->qr", differences, precision, differences))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("dependence", ["total", "float32 total", "constant", "fewer rows than columns"])
def test_mahalanobis_uses_the_pseudo_inverse_of_a_singular_covariance(dependence, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(200, 3)) * [1, 5, 20] + 3
    X = np.c_[X, np.full(200, 0.1) if dependence == "constant" else X.sum(axis=1)]
    X = X.astype(np.float32) if dependence == "float32 total" else X
    rows = X[10:13] if dependence == "fewer rows than columns" else X[10:]
    queries = np.r_[X[:10], rng.normal(size=(10, 4))]  # inside and outside the span of the rows
    covariance = np.cov(rows, rowvar=False)
    expected = compute_mahalanobis(rows, queries, np.linalg.pinv(covariance, 1e-10))
    for params in None, {"V": covariance}:
        if params and dependence == "constant":
            covariance[3] = covariance[:, 3] = 0
        model = NearestNeighbors(n_neighbors=3, metric="mahalanobis", metric_params=params).fit(rows)
        distances, indices = model.kneighbors(queries)
        assert_array_equal(indices, expected.argsort(axis=1)[:, :3])
        assert_allclose(distances, np.sort(expected, axis=1)[:, :3], rtol=1e-7)


@pytest.mark.parametrize("units", [[1e6, 1e5, 1e-9], [1e5, 0.1, 1]])
@pytest.mark.parametrize("has_total", [False, True])
def test_mahalanobis_rank_does_not_depend_on_units(has_total, units):
    X = np.random.default_rng(0).normal(size=(100, 3))
    expected = compute_mahalanobis(X[10:], X[:10], np.linalg.inv(np.cov(X[10:], rowvar=False)))
    X = X * units
    X = np.c_[X, X[:, 0] + X[:, 1]] if has_total else X
    distances = NearestNeighbors(metric="mahalanobis").fit(X[10:]).kneighbors(X[:10])[0]
    assert_allclose(distances, np.sort(expected, axis=1)[:, :5], rtol=1e-7)


@pytest.mark.parametrize("weights", ["uniform", "distance", lambda d: np.exp(-d), np.ones_like])
def test_row_without_a_common_column_has_no_vote(weights):
    query, params = [[0, np.nan]], {"metric": "nan_euclidean", "weights": weights}
    regressor = KNeighborsRegressor(2, **params).fit(NAN_ROWS, [10, 1000])
    assert_allclose(regressor.predict(query), [10])
    assert_allclose(regressor.predict_from_neighbors(*regressor.kneighbors(query)), [10])
    assert regressor.explain(query).weights[0, 1] == 0
    classifier = KNeighborsClassifier(2, **params).fit(NAN_ROWS, ["b", "a"], sample_weight=[1, 5])
    assert classifier.predict(query).tolist() == ["b"]
    assert classifier.predict_proba(query).tolist() == [[0, 1]]


def test_nan_from_a_metric_function_has_no_vote():
    model = KNeighborsRegressor(2, metric=lambda a, b: np.nan if b[0] else 1.0).fit([[1], [0]], [1000, 10])
    assert model.predict([[0]]).tolist() == [10]


@pytest.mark.parametrize("k", [1, 2])
@pytest.mark.parametrize("estimator_type", [KNeighborsClassifier, KNeighborsRegressor])
def test_query_without_a_defined_distance_is_refused(estimator_type, k):
    model = estimator_type(k, metric="nan_euclidean").fit(NAN_ROWS, [0, 1])
    with pytest.raises(ValueError, match=r"every training row is NaN.*impute"):
        model.predict([[0, 0], [np.nan, np.nan]])


def test_samplers_ignore_undefined_distances():
    rows = [[0, np.nan], [1, np.nan], [np.nan, 0], [np.nan, 1]]
    editor = anyknn.EditedNearestNeighbors(metric="nan_euclidean").fit([*rows, [np.nan, 2]], [0, 0, 1, 1, 1])
    assert editor.sample_indices_.tolist() == [0, 1, 2, 3, 4]
    condenser = anyknn.CondensedNearestNeighbors(metric="nan_euclidean").fit(rows, [0, 0, 0, 0])
    assert condenser.sample_indices_.tolist() == [0, 2]

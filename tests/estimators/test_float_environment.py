"""Scaling and voting keep subnormal numbers when the calling thread flushes them to zero."""

import numpy as np
import pytest

import anyknn
from tests.test_float_environment import flush_subnormals, make_subnormal_data


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("scale", [None, "standard"])
def test_results_do_not_depend_on_flush_to_zero(dtype, scale):
    X, queries = make_subnormal_data(dtype)
    X, y = X[:200], X[:200, 0]
    labels = y > 0

    def compute_results():
        params = {"scale": scale, "weights": "distance", "backend": "numpy"}
        regressor = anyknn.KNeighborsRegressor(**params).fit(X, y)
        classifier = anyknn.KNeighborsClassifier(**params).fit(X, labels)
        neighbors = regressor.kneighbors(queries)
        return [
            *neighbors,
            regressor.predict(queries),
            regressor.predict_from_neighbors(*neighbors),
            regressor.explain(queries).predictions,
            anyknn.RadiusNeighborsRegressor(np.inf, **params).fit(X, y).predict(queries),
            classifier.predict_proba(queries),
            classifier.vote_from_neighbors(*neighbors)[1],
        ]

    expected = compute_results()
    with flush_subnormals():
        actual = compute_results()
    assert all(result.any() for result in expected)
    assert [result.tobytes() for result in actual] == [result.tobytes() for result in expected]

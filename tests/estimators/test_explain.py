import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from anyknn import Index, KNeighborsClassifier, KNeighborsRegressor

from .helpers import assert_same, make_blobs

X, y, Q = make_blobs()


def test_a_worked_example():
    rows = pd.DataFrame({"width": [3, 0, 8, 50], "height": [4, 10, 6, 50]})
    model = KNeighborsClassifier(3, weights="distance").fit(rows, ["pear", "fig", "pear", "fig"])
    explanation = model.explain(pd.DataFrame({"width": [0], "height": [0]}))
    assert str(explanation).splitlines() == [
        "query 0: pear (votes: pear 0.3, fig 0.1)",
        "  index  label  distance  weight  largest shares",
        "      0   pear         5     0.2  height 64%, width 36%",
        "      1    fig        10     0.1  height 100%",
        "      2   pear        10     0.1  width 64%, height 36%",
    ]
    assert explanation.to_frame().iloc[1].to_dict() == {
        "query": 0, "prediction": "pear", "rank": 2, "index": 1, "label": "fig", "distance": 10,
        "weight": 0.1, "votes": 0.1, "share_width": 0, "share_height": 1,
    }  # fmt: skip


@pytest.mark.parametrize("queries", [Q, None])
def test_it_agrees_with_predict_from_one_search(queries, monkeypatch):
    model = KNeighborsClassifier(4, class_weight="balanced", tie_break="nearest", scale="robust")
    model.fit(X, y, sample_weight=1 + np.arange(120) % 2)
    searches, query = [], Index.query
    monkeypatch.setattr(Index, "query", lambda index, rows, k: searches.append(k) or query(index, rows, k))
    explanation = model.explain(queries)
    assert searches == [4]
    assert_same(
        (explanation.predictions, explanation.distances, explanation.indices),
        (model.predict(queries), *model.kneighbors(queries)),
    )
    votes = np.array([[votes.get(label, 0) for label in range(3)] for votes in explanation.votes])
    assert_allclose(votes / votes.sum(axis=1, keepdims=True), model.predict_proba(queries))
    assert "more queries" in str(explanation)
    assert explanation[7].to_frame().equals(explanation.to_frame().query("query == 7").reset_index(drop=True))


def normalize_rows(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


W = np.array([1, 2, 3, 4.0])


@pytest.mark.parametrize(
    ("params", "terms"),
    [
        ({"p": 1}, lambda a, b: abs(a - b)),
        ({"p": 3, "metric_params": {"w": W}}, lambda a, b: W * abs(a - b) ** 3),
        ({"metric": "chebyshev"}, lambda a, b: abs(a - b) == abs(a - b).max(axis=2, keepdims=True)),
        ({"metric": "cosine"}, lambda a, b: (normalize_rows(a) - normalize_rows(b)) ** 2),
        ({"metric": "canberra"}, lambda a, b: abs(a - b) / (abs(a) + abs(b))),
        ({"metric": "mahalanobis", "metric_params": {"VI": np.diag(W)}}, lambda a, b: W * (a - b) ** 2),
        ({"scale": "standard", "feature_weights": W}, lambda a, b: (W * (a - b) / X.std(axis=0)) ** 2),
    ],
)
def test_shares(params, terms):
    explanation = KNeighborsRegressor(**params).fit(X, y).explain(Q)
    expected = terms(Q[:, None], X[explanation.indices])
    assert_allclose(explanation.shares, expected / expected.sum(axis=2, keepdims=True), atol=1e-12)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_sparse_shares(metric):
    rows = np.where(X > 0, X, 0)
    dense, from_sparse = (
        KNeighborsClassifier(metric=metric).fit(r, y).explain(r[:9]) for r in (rows, sparse.csr_array(rows))
    )
    assert_allclose(from_sparse.shares.toarray(), dense.shares.reshape(-1, 4), atol=1e-12)
    assert_allclose(
        from_sparse[2:4].to_frame().to_numpy(float), dense[2:4].to_frame().to_numpy(float), atol=1e-12
    )
    assert str(from_sparse) == str(dense)


def test_several_outputs_and_a_metric_with_no_shares():
    model = KNeighborsRegressor(metric="haversine").fit(X[:, :2] / 4, X[:, 2:])
    explanation = model.explain(Q[:, :2] / 4)
    assert explanation.shares is None
    assert_array_equal(explanation.predictions, model.predict(Q[:, :2] / 4))
    assert {"prediction_1", "label_1"} <= set(explanation.to_frame())
    assert "shares" not in str(explanation)

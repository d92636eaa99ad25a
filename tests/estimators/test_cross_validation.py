import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import neighbors
from sklearn.metrics import f1_score, r2_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, LeaveOneOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

import anyknn
from anyknn import Index, KNeighborsClassifier, KNeighborsClassifierCV, KNeighborsRegressorCV

from .helpers import make_blobs, make_grid

X, y, Q = make_blobs(n=60)
TARGETS = X[:, 0] + y


def assert_like_grid_search(actual, reference):
    assert actual.cv_results_.keys() == reference.cv_results_.keys()
    for key, expected in reference.cv_results_.items():
        if key.startswith(("param", "rank")):
            assert list(actual.cv_results_[key]) == list(expected)
        elif "time" not in key:
            assert_allclose(actual.cv_results_[key], expected, atol=1e-12)
    assert (actual.best_params_, actual.best_index_) == (reference.best_params_, reference.best_index_)
    assert actual.best_score_ == pytest.approx(reference.best_score_)


def score_zero_fraction(model, X, y):
    return (model.predict(X) == 0).mean() + model.predict_proba(Q)[0, 0]


@pytest.mark.parametrize("scoring", [None, "f1_macro", "neg_log_loss", "roc_auc_ovr", score_zero_fraction])
def test_classifier_scores_equal_grid_search(scoring):
    space = {"n_neighbors": [8, 1, 3], "weights": ["uniform", "distance"], "p": [1, 2]}
    actual = KNeighborsClassifierCV(**space, cv=2, scoring=scoring).fit(X, y)
    reference = GridSearchCV(neighbors.KNeighborsClassifier(), space, cv=2, scoring=scoring).fit(X, y)
    assert_like_grid_search(actual, reference)
    assert_allclose(actual.predict_proba(Q), reference.predict_proba(Q))
    assert actual.score(X, y) == pytest.approx(reference.score(X, y))


@pytest.mark.parametrize("scoring", [None, "neg_mean_squared_error", "neg_mean_absolute_error"])
@pytest.mark.parametrize("targets", [TARGETS, np.column_stack([TARGETS, y])])
def test_regressor_scores_equal_grid_search(scoring, targets):
    options, space = {"cv": GroupKFold(3), "scoring": scoring}, {"n_neighbors": [1, 4, 9]}
    groups = np.arange(60) % 7
    actual = KNeighborsRegressorCV(**space, **options).fit(X, targets, groups)
    reference = GridSearchCV(neighbors.KNeighborsRegressor(), space, **options).fit(X, targets, groups=groups)
    assert_like_grid_search(actual, reference)


def test_several_scores():
    options = {"cv": 3, "scoring": ["accuracy", "f1_macro"], "refit": "f1_macro"}
    reference = GridSearchCV(neighbors.KNeighborsClassifier(), {"n_neighbors": [1, 5]}, **options).fit(X, y)
    assert_like_grid_search(KNeighborsClassifierCV([1, 5], **options).fit(X, y), reference)
    with pytest.raises(ValueError, match="refit must be"):
        KNeighborsClassifierCV([1, 5], **options | {"refit": True}).fit(X, y)


def test_scaling_is_learned_inside_each_fold():
    rows = X.copy()
    rows[0, 0] = 1000  # shrinks the column in every fold that trains on it
    actual = KNeighborsRegressorCV([3], cv=KFold(3), scale=[None, "minmax"]).fit(rows, TARGETS)
    pipeline = make_pipeline(MinMaxScaler(), neighbors.KNeighborsRegressor(3))
    reference = GridSearchCV(pipeline, {"minmaxscaler": ["passthrough", MinMaxScaler()]}, cv=KFold(3)).fit(
        rows, TARGETS
    )
    assert_allclose(actual.cv_results_["mean_test_score"], reference.cv_results_["mean_test_score"])


@pytest.mark.parametrize("params", [{}, {"class_weight": "balanced", "tie_break": "nearest"}])
def test_leave_one_out_equals_a_fit_per_row_despite_ties(params):
    rows, labels, _ = make_grid(n=30)
    actual = KNeighborsClassifierCV([1, 2, 6], **params).fit(rows, labels)
    reference = GridSearchCV(KNeighborsClassifier(**params), {"n_neighbors": [1, 2, 6]}, cv=LeaveOneOut())
    reference.fit(rows, labels)
    for key in "mean_test_score", "std_test_score", "rank_test_score":
        assert_allclose(actual.cv_results_[key], reference.cv_results_[key])


def test_leave_one_out_scores_all_the_predictions_together():
    labels = cross_val_predict(neighbors.KNeighborsClassifier(3), X, y, cv=LeaveOneOut())
    assert KNeighborsClassifierCV([3], scoring="f1_macro").fit(X, y).best_score_ == f1_score(
        y, labels, average="macro"
    )
    means = cross_val_predict(neighbors.KNeighborsRegressor(3), X, TARGETS, cv=LeaveOneOut())
    assert KNeighborsRegressorCV([3]).fit(X, TARGETS).best_score_ == pytest.approx(r2_score(TARGETS, means))


def test_one_search_per_fold_and_distance(monkeypatch):
    searches, query = [], Index.query
    monkeypatch.setattr(Index, "query", lambda index, rows, k: searches.append(k) or query(index, rows, k))
    KNeighborsClassifierCV(cv=3, p=[1, 2], weights=["uniform", "distance"], scoring="f1_macro").fit(X, y)
    assert searches == [20] * 6


def test_frames_sparse_rows_and_precomputed_distances():
    expected = KNeighborsClassifierCV(cv=3).fit(X * [1, 5, 1, 1], y).cv_results_["mean_test_score"]
    for rows, params in [
        (pd.DataFrame(X, columns=list("abcd")), {"feature_weights": {"b": 5}}),
        (sparse.csr_array(X), {"feature_weights": {1: 5}}),
        (cdist(X, X, w=[1, 25, 1, 1]), {"metric": "precomputed"}),
    ]:
        model = KNeighborsClassifierCV(cv=3, **params).fit(rows, y)
        assert_array_equal(model.cv_results_["mean_test_score"], expected)
        assert model.predict(rows).shape == y.shape


def test_sample_weights_weigh_votes_and_scores():
    weights = y + 1.0
    model = KNeighborsClassifier(4).fit(X, y, sample_weight=weights)
    assert KNeighborsClassifierCV([4]).fit(X, y, sample_weight=weights).best_score_ == model.score(
        None, y, weights
    )


def test_candidates_that_do_not_fit():
    assert np.isnan(KNeighborsClassifierCV().fit(X[:8], y[:8]).cv_results_["mean_test_score"]).sum() == 13
    with pytest.warns(UserWarning, match="exceed"):
        assert KNeighborsClassifierCV([60, 3]).fit(X, y).n_neighbors_ == 3
    for candidates in [60], [0, 1], [1.5], []:
        with pytest.raises(ValueError, match="n_neighbors"):
            KNeighborsClassifierCV(candidates).fit(X, y)


def test_plot():
    from matplotlib.figure import Figure

    model = KNeighborsClassifierCV([5, 1, 3], weights=["uniform", "distance"]).fit(X, y)
    first, second = model.plot(Figure().subplots()).lines
    assert (first.get_xdata().tolist(), second.get_label()) == ([1, 3, 5], "weights=distance")
    assert_array_equal(first.get_ydata(), model.cv_results_["mean_test_score"][[2, 4, 0]])


@pytest.mark.parametrize(
    "scoring",
    ["neg_max_error", ["neg_max_error", "r2"], lambda model, X, y, **options: model.score(X, y, **options)],
)
def test_scorer_without_sample_weight_is_unweighted_as_in_grid_search(scoring):
    X, y, _ = make_blobs()
    weights, options = 1.0 + y, {"cv": 3, "scoring": scoring, "refit": "r2"}
    with pytest.warns(UserWarning, match="does not support sample_weight"):
        expected = GridSearchCV(anyknn.KNeighborsRegressor(), {"n_neighbors": [1, 5]}, **options)
        expected.fit(X, X[:, 0], sample_weight=weights)
    with pytest.warns(UserWarning, match="does not support sample_weight"):
        actual = anyknn.KNeighborsRegressorCV([1, 5], **options).fit(X, X[:, 0], sample_weight=weights)
    for key in expected.cv_results_:
        if key.startswith("mean_test_"):
            np.testing.assert_allclose(actual.cv_results_[key], expected.cv_results_[key])


def test_fit_without_refit_clears_the_earlier_refit():
    X, y, _ = make_blobs()
    model = anyknn.KNeighborsClassifierCV([1]).fit(X, y).set_params(refit=False).fit(X, y)
    assert not hasattr(model, "best_estimator_") and not hasattr(model, "refit_time_")

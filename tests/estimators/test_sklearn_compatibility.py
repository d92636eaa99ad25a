"""The estimators compared with those of scikit-learn, on data where no tie decides."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context, neighbors
from sklearn.cluster import DBSCAN
from sklearn.ensemble import BaggingClassifier
from sklearn.exceptions import NotFittedError
from sklearn.inspection import DecisionBoundaryDisplay
from sklearn.manifold import TSNE
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import anyknn

from .helpers import make_blobs

X, y, Q = make_blobs()
NAMES = [
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "RadiusNeighborsClassifier",
    "RadiusNeighborsRegressor",
    "NearestNeighbors",
    "KNeighborsTransformer",
    "RadiusNeighborsTransformer",
]


def make_model_pair(name, *args, **params):
    return [getattr(library, name)(*args, **params) for library in (anyknn, neighbors)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "model",
    [
        *(getattr(anyknn, name)() for name in NAMES if name != "RadiusNeighborsClassifier"),
        anyknn.KNeighborsClassifier(metric="precomputed"),
        anyknn.KNeighborsRegressor(weights="distance", scale="standard"),
        anyknn.KNeighborsRegressorCV(),
        anyknn.EditedNearestNeighbors(),
        anyknn.CondensedNearestNeighbors(),
    ],
    ids=repr,
)
def test_check_estimator(model):
    expected_failures = {"check_class_weight_classifiers": "it passes similarities as if they were distances"}
    expected = expected_failures if model.metric == "precomputed" else None
    results = estimator_checks.check_estimator(model, on_skip=None, expected_failed_checks=expected)
    assert sum(result["status"] == "passed" for result in results) >= 35


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("model", "params"),
    [
        (anyknn.RadiusNeighborsClassifier(), {"radius": 50}),
        (anyknn.KNeighborsClassifierCV(), {"n_neighbors": (9, 15)}),
    ],
)
def test_check_estimator_where_class_weights_need_more_neighbours(model, params):
    # That check's points are far more than 1 apart, and class weights cannot sway k = 1.
    check = estimator_checks.check_class_weight_classifiers
    estimator_checks.check_estimator(
        model, on_skip=None, expected_failed_checks={check.__name__: "see above"}
    )
    check(type(model).__name__, type(model)(**params))


@pytest.mark.parametrize("name", NAMES)
def test_parameters_and_their_defaults(name):
    actual, reference = make_model_pair(name)
    assert reference.get_params().items() <= actual.get_params().items()
    public = {
        name for name in dir(reference.fit(X, y)) if name[0] != "_" and getattr(reference, name) is not None
    }
    assert public <= set(dir(actual.fit(X, y)))


@pytest.mark.parametrize("weights", ["uniform", "distance", lambda d: 1 / (1 + d**2)])
@pytest.mark.parametrize("name", NAMES[:4])
@pytest.mark.parametrize("outputs", [1, 2])
def test_predictions(name, weights, outputs):
    targets = y if outputs == 1 else np.column_stack([y + 10, X[:, 0] > 0])
    actual, reference = (model.fit(X, targets) for model in make_model_pair(name, 4, weights=weights))
    for queries in Q, X, None:
        assert_allclose(actual.predict(queries), reference.predict(queries), atol=1e-14)
    if outputs == 1:
        assert actual.score(None, targets) == pytest.approx(reference.score(None, targets))
    if "Classifier" in name:
        assert_allclose(np.hstack(actual.predict_proba(Q)), np.hstack(reference.predict_proba(Q)))


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["b", "a", "ccc"])[y],
        np.array(["b", "a", "ccc"], object)[y],
        pd.Series(np.array(["b", "a", "ccc"])[y]),
        pd.Series(np.array(["b", "a", "ccc"])[y], dtype="category"),
        y == 1,
        y - 1,
        y * 10**12,
        (y * 127).astype(np.uint8),
        y.astype(np.float32),
        y.tolist(),
    ],
)
def test_label_types(labels):
    actual, reference = (model.fit(X, labels) for model in make_model_pair("KNeighborsClassifier"))
    assert_array_equal(actual.predict(Q), reference.predict(Q), strict=True)
    assert_array_equal(actual.classes_, reference.classes_, strict=True)


def test_nullable_integer_labels_stay_integers():
    labels = pd.Series([2**60, 2**60 + 1], dtype="Int64")
    assert anyknn.KNeighborsClassifier(1).fit([[0], [1]], labels).predict([[1]]).tolist() == [2**60 + 1]


@pytest.mark.parametrize("mode", ["connectivity", "distance"])
def test_graphs(mode):
    def graphs(library):
        model = library.NearestNeighbors(radius=1.5).fit(X)
        yield from (model.kneighbors_graph(queries, mode=mode) for queries in (Q, None))
        yield from (model.radius_neighbors_graph(queries, mode=mode) for queries in (Q, None))
        yield library.KNeighborsTransformer(mode=mode).fit_transform(X)
        yield library.RadiusNeighborsTransformer(mode=mode).fit(X).transform(Q)
        yield library.kneighbors_graph(X, 3, mode=mode, include_self="auto", p=1)
        yield library.radius_neighbors_graph(model, 1.0, mode=mode, include_self=True)

    for actual, reference in zip(graphs(anyknn), graphs(neighbors), strict=True):
        assert (type(actual), actual.nnz) == (type(reference), reference.nnz)
        assert_allclose(actual.toarray(), reference.toarray())


def test_radius_neighbors_with_a_radius_per_query():
    radii = np.linspace(0, 2, len(Q))
    actual, reference = (
        m.fit(X).radius_neighbors(Q, radii, sort_results=True) for m in make_model_pair("NearestNeighbors")
    )
    assert_allclose(np.concatenate(actual[0]), np.concatenate(reference[0]))
    assert [result.tolist() for result in actual[1]] == [result.tolist() for result in reference[1]]


@pytest.mark.filterwarnings("ignore:Outlier label", "ignore:One or more samples")
@pytest.mark.parametrize("label", ["most_frequent", 1, -1])
def test_queries_with_no_neighbours(label):
    actual, reference = (
        model.fit(X, y) for model in make_model_pair("RadiusNeighborsClassifier", outlier_label=label)
    )
    assert_array_equal(actual.predict(Q), reference.predict(Q))
    assert_allclose(actual.predict_proba(Q), reference.predict_proba(Q))
    actual, reference = (
        model.fit(X, y + 0.5).predict(Q) for model in make_model_pair("RadiusNeighborsRegressor")
    )
    assert np.isnan(actual).any()
    assert_allclose(actual, reference)


def test_an_outlier_label_longer_than_the_classes_is_not_truncated():
    model = anyknn.RadiusNeighborsClassifier(outlier_label="unknown").fit([[0], [1]], ["a", "a"])
    with pytest.warns(UserWarning, match="Outlier label unknown"):
        assert model.predict([[0], [9]]).tolist() == ["a", "unknown"]


FRAME = pd.DataFrame(X, columns=list("abcd"))
MISUSES = {
    "k = 0": lambda lib: lib.KNeighborsClassifier(0).fit(X, y),
    "k = 1.5": lambda lib: lib.NearestNeighbors().fit(X).kneighbors(Q, 1.5),
    "k < 0": lambda lib: lib.NearestNeighbors().fit(X).kneighbors(Q, -1),
    "k = n without self": lambda lib: lib.NearestNeighbors().fit(X).kneighbors(None, len(X)),
    "metric": lambda lib: lib.NearestNeighbors(metric="nope").fit(X),
    "metric for a tree": lambda lib: lib.NearestNeighbors(metric="cosine", algorithm="kd_tree").fit(X),
    "p < 1 for a tree": lambda lib: lib.NearestNeighbors(p=0.5, algorithm="ball_tree").fit(X),
    "p < 1": lambda lib: lib.NearestNeighbors(p=0.5).fit(X),
    "p twice": lambda lib: lib.NearestNeighbors(metric_params={"p": 3}).fit(X),
    "sparse tree": lambda lib: lib.NearestNeighbors(algorithm="kd_tree").fit(sparse.csr_array(X)),
    "sparse metric": lambda lib: lib.NearestNeighbors(metric="canberra").fit(sparse.csr_array(X)),
    "mode": lambda lib: lib.NearestNeighbors().fit(X).kneighbors_graph(mode="nope"),
    "sorting": lambda lib: lib.NearestNeighbors().fit(X).radius_neighbors(Q, 1, False, True),
    "columns": lambda lib: lib.KNeighborsRegressor().fit(X, y).predict(Q[:, :3]),
    "column order": lambda lib: lib.KNeighborsRegressor().fit(FRAME, y).predict(FRAME[list("dcba")]),
    "no names": lambda lib: lib.KNeighborsRegressor().fit(FRAME, y).predict(Q),
    "column y": lambda lib: lib.KNeighborsClassifier().fit(X, y[:, None]),
    "continuous y": lambda lib: lib.KNeighborsClassifier().fit(X, X[:, 0]),
    "short y": lambda lib: lib.KNeighborsClassifier().fit(X, y[1:]),
    "zero weights": lambda lib: lib.KNeighborsClassifier(weights=np.zeros_like).fit(X, y).predict(Q),
    "outliers": lambda lib: lib.RadiusNeighborsClassifier(0.01).fit(X, y).predict(Q),
    "outlier type": lambda lib: lib.RadiusNeighborsClassifier(outlier_label="a").fit(X, y),
    "outlier count": lambda lib: lib.RadiusNeighborsClassifier(outlier_label=[1, 2]).fit(X, y),
    "not square": lambda lib: lib.NearestNeighbors(metric="precomputed").fit(abs(X)),
    "negative": lambda lib: lib.NearestNeighbors(metric="precomputed").fit(X[:4]),
    "unsorted": lambda lib: lib.NearestNeighbors(metric="precomputed").fit(sparse.csr_array(abs(X[:4]))),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_errors_and_warnings(misuse):
    raised = []
    for library in anyknn, neighbors:
        with (
            warnings.catch_warnings(action="error"),
            pytest.raises((ValueError, TypeError, Warning)) as error,
        ):
            MISUSES[misuse](library)
        raised.append(error.value)
    actual, expected = raised
    assert isinstance(actual, type(expected))
    assert str(expected)[:20] in str(actual)


def test_unfitted():
    with pytest.raises(NotFittedError):
        anyknn.NearestNeighbors().kneighbors(Q)


def test_fitting_on_a_tree_or_another_estimator():
    expected = neighbors.NearestNeighbors().fit(X)
    for source in neighbors.KDTree(X), expected, anyknn.NearestNeighbors().fit(X):
        assert_array_equal(anyknn.NearestNeighbors().fit(source).kneighbors(Q)[1], expected.kneighbors(Q)[1])


def test_a_pickle_holds_the_rows_once():
    rows, labels, queries = make_blobs(n=2000, d=20)
    model = anyknn.KNeighborsClassifier().fit(rows, labels)
    expected, pickled = model.predict(queries), pickle.dumps(model)
    assert len(pickled) < 1.1 * rows.nbytes
    assert_array_equal(pickle.loads(pickled).predict(queries), expected)


def test_grid_search_over_a_pipeline_in_processes():
    grid = {"kneighborsclassifier__n_neighbors": [1, 7], "kneighborsclassifier__p": [1, 2]}
    actual, reference = (
        GridSearchCV(make_pipeline(StandardScaler(), model), grid, cv=3, n_jobs=n_jobs).fit(X, y).cv_results_
        for model, n_jobs in zip(make_model_pair("KNeighborsClassifier"), [2, None], strict=True)
    )
    assert_array_equal(actual["mean_test_score"], reference["mean_test_score"])


def test_bagging_resamples_rows_as_it_does_for_scikit_learn():
    models = make_model_pair("KNeighborsClassifier")
    actual, reference = (BaggingClassifier(m, random_state=0).fit(X, y).predict_proba(Q) for m in models)
    assert_allclose(actual, reference)


def test_sample_weight_reaches_a_pipeline_with_and_without_routing():
    weights = np.where(y == 0, 100.0, 1.0)
    expected = anyknn.KNeighborsClassifier().fit(X, y, sample_weight=weights).predict_proba(Q)
    plain = make_pipeline(anyknn.KNeighborsClassifier()).fit(
        X, y, kneighborsclassifier__sample_weight=weights
    )
    assert_array_equal(plain.predict_proba(Q), expected)
    with config_context(enable_metadata_routing=True):
        routed = make_pipeline(anyknn.KNeighborsClassifier().set_fit_request(sample_weight=True))
        assert_array_equal(routed.fit(X, y, sample_weight=weights).predict_proba(Q), expected)


def test_as_the_graph_of_dbscan_and_tsne():
    graph = anyknn.RadiusNeighborsTransformer(radius=1.2)
    clusters = make_pipeline(graph, DBSCAN(1.2, metric="precomputed")).fit_predict(X)
    assert_array_equal(clusters, DBSCAN(1.2).fit_predict(X))
    graph = anyknn.KNeighborsTransformer(n_neighbors=8)
    tsne = TSNE(perplexity=2, metric="precomputed", init="random", random_state=0, max_iter=250)
    assert np.isfinite(make_pipeline(graph, tsne).fit_transform(X[:20])).all()


def test_decision_boundary_display():
    from matplotlib.figure import Figure

    actual, reference = (
        DecisionBoundaryDisplay.from_estimator(
            model.fit(X[:, :2], y),
            X[:, :2],
            grid_resolution=9,
            response_method="predict",
            ax=Figure().subplots(),
        )
        for model in make_model_pair("KNeighborsClassifier")
    )
    assert_array_equal(actual.response, reference.response)

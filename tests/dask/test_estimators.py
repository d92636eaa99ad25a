"""The estimators on a cluster predict what the local ones do, to the bit."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import anyknn
from tests import datasets, oracle
from tests.dask.test_search import LAYOUTS, anyknn_dask, assert_same_bits, da, dask

dd = pytest.importorskip("dask.dataframe")
pd = pytest.importorskip("pandas")

X, QUERIES = datasets.make("ties", 300, 40, 4)
RNG = np.random.default_rng(1)
LABELS = RNG.choice(["pear", "fig", "NA"], 300, p=[0.7, 0.2, 0.1])
TARGETS, WEIGHTS = RNG.normal(size=(300, 2)), RNG.random(300) + 0.1


def make_chunked(values, layout="empty"):
    return da.from_array(values, (LAYOUTS[layout], *values.shape[1:]))


def fit_both(estimator_name, y, sample_weight=None, **params):
    """The targets' chunks differ from the rows' on purpose."""
    dask_model = getattr(anyknn_dask, estimator_name)(shard_size=1, **params)
    dask_model.fit(
        make_chunked(X),
        make_chunked(y, "uneven"),
        None if sample_weight is None else make_chunked(sample_weight),
    )
    return dask_model, getattr(anyknn, estimator_name)(**params).fit(X, y, sample_weight=sample_weight)


def assert_same(lazy, expected):
    assert (lazy.dtype, lazy.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(lazy.compute(), expected, strict=True)


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"n_neighbors": 4, "tie_break": "nearest", "metric": "manhattan", "scale": "minmax"},
        {"n_neighbors": 30, "weights": "distance", "class_weight": "balanced", "scale": "standard"},
        {"n_neighbors": 30, "class_weight": "balanced", "sample_weight": WEIGHTS, "scale": "robust"},
        {"weights": lambda d: np.exp(-d), "class_weight": {"fig": 3}, "feature_weights": [1, 2, 0, 0.3]},
    ],
)
def test_classifier(client, params):
    dask_model, local = fit_both("KNeighborsClassifier", LABELS, **params)
    queries = da.from_array(QUERIES, ((30, 0, 10), 2))
    assert dask_model.classes_.tolist() == ["NA", "fig", "pear"]
    assert_same(dask_model.predict(queries), local.predict(QUERIES))
    assert_same(dask_model.predict_proba(queries), local.predict_proba(QUERIES))
    assert_same_bits(dask.compute(*dask_model.kneighbors(QUERIES)), local.kneighbors(QUERIES))


def test_a_plain_vote_equals_the_oracles(client):
    codes = RNG.integers(3, size=300)
    model = anyknn_dask.KNeighborsClassifier(7, shard_size=1).fit(make_chunked(X), codes)
    for queries in (QUERIES, None):
        expected = [np.bincount(votes).argmax() for votes in codes[oracle.search(X, queries, 7)[1]]]
        assert model.predict(queries).compute().tolist() == expected
    assert model.score(None, make_chunked(codes), WEIGHTS) == pytest.approx(
        np.average(expected == codes, 0, WEIGHTS)
    )
    assert model.predict(QUERIES[:0]).compute().shape == (0,)


def test_classifier_with_several_outputs(client):
    y = RNG.integers([2, 5], size=(300, 2))
    dask_model, local = fit_both("KNeighborsClassifier", y, class_weight=["balanced", {0: 2}])
    assert_same(dask_model.predict(QUERIES), local.predict(QUERIES))
    for lazy, expected in zip(dask_model.predict_proba(QUERIES), local.predict_proba(QUERIES), strict=True):
        assert_same(lazy, expected)
    with pytest.raises(ValueError, match="class_weight as a dict"):
        dask_model.predict(None)


@pytest.mark.parametrize(
    ("y", "params"),
    [
        (TARGETS[:, 0].astype(np.float32), {"n_neighbors": 20}),
        (TARGETS[:, 0].astype(np.float32), {"weights": "distance", "scale": "standard"}),
        (TARGETS, {"sample_weight": WEIGHTS, "metric": "cosine"}),
        (np.full((300, 1), 3), {}),
    ],
)
def test_regressor(client, y, params):
    dask_model, local = fit_both("KNeighborsRegressor", y, **params)
    assert_same(dask_model.predict(QUERIES), local.predict(QUERIES))
    assert dask_model.score(None, y) == pytest.approx(local.score(None, y), rel=1e-5)


@pytest.mark.parametrize("scale", ["minmax", "standard", "robust"])
@pytest.mark.parametrize("shape", [(70_000, 1), (3000, 90)])
def test_scaling_has_the_local_bits_over_many_blocks(monkeypatch, scale, shape):
    monkeypatch.setattr("anyknn.dask.scaling.CHUNK_VALUES", 1 << 17)
    rows = np.asfortranarray(np.random.default_rng(0).standard_cauchy(shape) + 1e3)
    rows[:, 1:2] = 0.1  # a constant column
    y = np.zeros(len(rows))
    with dask.config.set(scheduler="sync"):
        dask_model = anyknn_dask.KNeighborsRegressor(scale=scale).fit(
            da.from_array(rows, (len(rows) // 7, -1)), y
        )
    assert_same_bits(dask_model.scaling_, anyknn.KNeighborsRegressor(scale=scale).fit(rows, y).scaling_)


@pytest.mark.parametrize("label_type", ["str", "category", "Int64"])
def test_data_frames(client, label_type):
    names = list("abcd")
    table = pd.DataFrame(X, columns=names).astype({"b": "Int64", "c": "float32"})
    table["label"] = pd.Series(np.char.str_len(LABELS) if label_type == "Int64" else LABELS).astype(
        label_type
    )
    frame = dd.from_pandas(table, 5)
    params = {"scale": "standard", "feature_weights": {"c": 4}}
    model = anyknn_dask.KNeighborsClassifier(shard_size=1, **params).fit(frame[names], frame["label"])
    labels = table["label"].to_numpy()
    expected = anyknn.KNeighborsClassifier(**params).fit(table[names], labels).predict(table[names])
    assert model.feature_names_in_.tolist() == names
    assert (
        frame.assign(predicted=model.predict(frame[names])).compute()["predicted"].tolist()
        == expected.tolist()
    )
    assert model.score(frame[names], frame["label"]) == pytest.approx((expected == labels).mean())
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame[names[::-1]])


def replace_cell(values, value):
    values = values.astype(object if value is None else float)
    values[207] = value
    return make_chunked(values)


@pytest.mark.parametrize(
    ("params", "data", "message"),
    [
        ({}, {"X": replace_cell(X, np.nan)}, "X contains NaN at row 207, column 0"),
        ({"scale": "standard"}, {"X": replace_cell(X, np.inf)}, "X contains infinity at row 207, column 0"),
        ({}, {"y": replace_cell(LABELS, None)}, "y is missing.* at row 207"),
        ({}, {"y": TARGETS[:, 0]}, "continuous"),
        ({}, {"y": LABELS[:5]}, "300 rows"),
        ({}, {"sample_weight": replace_cell(WEIGHTS, -1)}, "row 207"),
        ({"weights": "near"}, {}, "weights"),
        ({"class_weight": {"peer": 2}}, {}, "peer"),
    ],
)
def test_a_refused_fit_leaves_the_model_as_it_was(params, data, message):
    with dask.config.set(scheduler="sync"):
        model = anyknn_dask.KNeighborsClassifier(1).fit([[0], [9]], ["low", "high"])
        before = model.get_params()
        with pytest.raises(ValueError, match=message):
            model.set_params(**params).fit(**{"X": make_chunked(X), "y": LABELS, **data})
        assert model.set_params(**before).predict([[7]]).compute().tolist() == ["high"]


@pytest.mark.parametrize("name", ["y", "sample_weight"])
@pytest.mark.parametrize("convert", [np.ma.asarray, da.from_array], ids=["local", "dask"])
def test_masked_values_are_refused(name, convert):
    rows, valid = [[0], [1], [2]], {"y": [10, 20, 30]}
    masked = {**valid, name: convert(np.ma.masked_equal([10, 999, 30], 999))}
    model = anyknn_dask.KNeighborsRegressor(2).fit(rows, **valid)
    for method in (model.fit, model.score):
        with pytest.raises(ValueError, match=f"{name} is missing, masked.* at row 1"):
            method(rows, **masked)


def test_a_refit_keeps_no_earlier_state():
    model = anyknn_dask.KNeighborsClassifier(1, class_weight="balanced", scale="minmax")
    model.fit(pd.DataFrame({"a": [0, 9]}), ["low", "high"]).ids_ = ["first", "second"]
    model.set_params(class_weight=None, scale=None).fit([[0, 0], [9, 9]], [1, 2])
    assert vars(model).keys() == vars(clone(model).fit([[0, 0], [9, 9]], [1, 2])).keys()
    assert model.predict([[7, 7]]).compute().tolist() == [2]


def test_scikit_learn_conventions():
    model = clone(anyknn_dask.KNeighborsRegressor(3, shard_size="1GB"))
    assert repr(model) == "KNeighborsRegressor(n_neighbors=3, shard_size='1GB')"
    with pytest.raises(NotFittedError):
        model.predict(QUERIES)

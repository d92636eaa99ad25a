"""Results for array API input are returned in their own type and on their own device."""

import copy

import array_api_strict
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anyknn
from anyknn.backends.metrics import EUCLIDEAN
from anyknn.core.arrays import convert_like, to_numpy
from anyknn.preprocessing import voting
from anyknn.preprocessing.scaling import learn_scaling
from tests.conftest import GPU_LIBRARIES, get_upload_function

from .helpers import assert_same, import_required, make_blobs


@pytest.fixture(params=["strict", "strict with no float64", "torch", "jax on the CPU", *GPU_LIBRARIES])
def convert(request):
    if request.param in GPU_LIBRARIES:
        return get_upload_function(request.param)
    if request.param == "strict":  # this device refuses implicit conversion to NumPy
        return lambda array: array_api_strict.asarray(array, device=array_api_strict.Device("device1"))
    if request.param == "strict with no float64":  # like JAX and Apple's GPUs
        return lambda array: convert_like(
            array, array_api_strict.zeros(1, device=array_api_strict.Device("no_x64"))
        )
    if request.param == "jax on the CPU":
        jax = import_required("jax")
        return lambda array: jax.device_put(array, jax.devices("cpu")[0])
    return import_required("torch").tensor


def make_float32_blobs(**options):
    """Values that float32 represents exactly."""
    X, y, Q = make_blobs(**options)
    return X.astype(np.float32).astype(float), y, Q.astype(np.float32).astype(float)


def assert_same_device_and_values(result, template, expected):
    assert (type(result), result.device) == (type(template), template.device)
    result = to_numpy(result)  # float32 where there is nothing wider
    assert_allclose(result, expected, atol=1e-5 if result.dtype == np.float32 else 1e-12)


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"weights": "distance", "scale": "minmax", "feature_weights": [1, 2, 3, 4]},
        {"scale": "standard", "class_weight": "balanced", "tie_break": "nearest"},
        {"scale": "robust", "weights": lambda d: 1 / (1 + d)},
        {"metric": "seuclidean"},
    ],
)
@pytest.mark.parametrize("n_classes", [3, 50])
def test_classifier(convert, params, n_classes):
    X, y, Q = make_float32_blobs(n_classes=n_classes)
    expected = anyknn.KNeighborsClassifier(4, **params).fit(X, y, sample_weight=y + 1)
    model = anyknn.KNeighborsClassifier(4, **params).fit(convert(X), convert(y), sample_weight=convert(y + 1))
    for queries in Q, X[:9]:
        assert_same_device_and_values(model.predict(convert(queries)), convert(Q), expected.predict(queries))
        assert_same_device_and_values(
            model.predict_proba(convert(queries)), convert(Q), expected.predict_proba(queries)
        )
    assert model.score(convert(X), convert(y)) == expected.score(X, y)
    assert_array_equal(to_numpy(model.predict(None)), expected.predict(None))
    assert_array_equal(copy.deepcopy(model).predict(Q), expected.predict(Q))


def test_neighbors_round_trip_through_the_device(convert):
    X, y, _ = make_float32_blobs()
    rows = convert(X)
    expected, model = (anyknn.KNeighborsClassifier(weights="distance").fit(each, y) for each in (X, rows))
    result = model.kneighbors(rows)
    assert_same_device_and_values(result[0], rows, expected.kneighbors(X)[0])
    assert_same_device_and_values(next(model.kneighbors_batches(None))[1], rows, expected.kneighbors()[1])
    assert_same_device_and_values(model.predict(None), rows, expected.predict(None))
    assert_same_device_and_values(model.predict_from_neighbors(*result), rows, y)  # only exact matches vote
    assert_same_device_and_values(model.predict_proba_from_neighbors(*result), rows, np.eye(3)[y])
    assert_same_device_and_values(model.vote_from_neighbors(*result)[1], rows, np.ones(len(y)))
    assert_array_equal(model.kneighbors_graph(mode="distance").data, expected.kneighbors()[0].ravel())


def test_wide_integer_labels_are_not_truncated(convert):
    X, y, _ = make_float32_blobs()
    predicted = anyknn.KNeighborsClassifier(1).fit(convert(X), y + 2**40).predict(convert(X))
    assert_array_equal(to_numpy(predicted), y + 2**40)


def test_string_labels_are_returned_as_numpy(convert):
    X, y, Q = make_float32_blobs()
    model = anyknn.KNeighborsClassifier().fit(convert(X), np.array(list("abc"))[y])
    assert_array_equal(model.predict(convert(Q)), model.predict(Q), strict=True)
    assert str(model.explain(convert(Q))) == str(model.explain(Q))


@pytest.mark.parametrize(
    "model",
    [
        anyknn.KNeighborsRegressor(weights="distance"),
        anyknn.RadiusNeighborsRegressor(4),
        anyknn.RadiusNeighborsClassifier(4),
        anyknn.KNeighborsRegressorCV(cv=2),
        anyknn.KNeighborsClassifierCV(scoring="f1_macro"),
    ],
    ids=repr,
)
def test_the_other_estimators(convert, model):
    X, y, Q = make_float32_blobs()
    expected = model.fit(X, y).predict(Q)
    assert_same_device_and_values(model.fit(convert(X), convert(y)).predict(convert(Q)), convert(Q), expected)


def test_partial_fit_and_samplers(convert):
    X, y, Q = make_float32_blobs()
    model = (
        anyknn.KNeighborsRegressor(scale="minmax").fit(convert(X[:90]), y[:90]).partial_fit(X[90:], y[90:])
    )
    assert_same_device_and_values(model.predict(convert(Q)), convert(Q), model.fit(X, y).predict(Q))
    for sampler in anyknn.EditedNearestNeighbors(), anyknn.CondensedNearestNeighbors():
        assert_same_device_and_values(
            sampler.fit_resample(convert(X), convert(y))[0], convert(X), sampler.fit_resample(X, y)[0]
        )


def test_scaling_and_voting_copy_no_rows_or_neighbors_to_the_host(monkeypatch):
    X, y, _ = make_blobs()
    device, fetched, fetch = array_api_strict.Device("device1"), [], np.from_dlpack
    monkeypatch.setattr(
        np, "from_dlpack", lambda array, **kwargs: fetched.append(array.size) or fetch(array, **kwargs)
    )
    rows, codes = (array_api_strict.asarray(array, device=device) for array in (X, y.reshape(-1, 4)))
    for scale in "minmax", "standard", "robust":
        assert learn_scaling(rows, scale).apply(rows).device == device
    assert (
        voting.predict_with_confidence(
            voting.VoteInputs(codes, voting.compute_weights(abs(rows[:30, :]), "distance", EUCLIDEAN), 3)
        ).codes.device
        == device
    )
    assert max(fetched) == X.shape[1]


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
def test_torch_with_unsigned_labels_and_rows(dtype):
    torch = import_required("torch")
    X, y, _ = make_blobs()
    X, y = (50 * X + 1000).astype(dtype), np.iinfo(dtype).max - y.astype(dtype)
    for model, labels in [
        (anyknn.KNeighborsClassifier(), y),
        (anyknn.KNeighborsClassifier(scale="standard"), np.c_[y, y[::-1]]),
        (anyknn.KNeighborsClassifierCV(cv=2), y),
        (anyknn.RadiusNeighborsClassifier(), y),
    ]:
        expected = model.fit(X, labels).predict(X)
        actual = model.fit(torch.tensor(X), torch.tensor(labels)).predict(torch.tensor(X))
        assert_array_equal(to_numpy(actual), expected, strict=True)
    sampler = anyknn.EditedNearestNeighbors()
    assert_same(sampler.fit_resample(torch.tensor(X), torch.tensor(y)), sampler.fit_resample(X, y))


@pytest.mark.parametrize("cv", [None, 2])
@pytest.mark.parametrize("scoring", ["accuracy", "f1_macro", "neg_log_loss"])
def test_cross_validation_with_a_torch_weights_function(cv, scoring):
    torch = import_required("torch")
    X, y, _ = make_blobs()
    model = anyknn.KNeighborsClassifierCV([3, 9], cv=cv, scoring=scoring, weights=lambda d: np.exp(-d))
    expected = model.fit(X, y).cv_results_["mean_test_score"]
    model.set_params(weights=lambda d: torch.exp(-d)).fit(torch.tensor(X), torch.tensor(y))
    assert_allclose(model.cv_results_["mean_test_score"], expected)


def test_cross_validated_score_of_device_arrays(convert):
    X, y, _ = make_float32_blobs()
    model = anyknn.KNeighborsClassifierCV([3, 9], scoring="f1_macro")
    expected = [model.fit(X, y).score(queries, y) for queries in (X, None)]
    model.fit(convert(X), y)
    assert [model.score(queries, convert(y)) for queries in (convert(X), None)] == expected


def test_probabilities_in_several_blocks(convert):
    X, y, _ = make_float32_blobs(n_classes=30)
    model = anyknn.KNeighborsClassifier(memory_limit="100kB").fit(X, y)
    assert_same_device_and_values(model.predict_proba(convert(X)), convert(X), model.predict_proba(X))

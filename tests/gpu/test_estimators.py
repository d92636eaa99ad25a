"""The estimators on a GPU give the CPU's bits, with kernels for everything around the search."""

import gc
import logging
import os
import pickle
from functools import partial

import numpy as np
import pytest
from sklearn.base import clone

import anyknn
from anyknn import KNeighborsClassifier, KNeighborsRegressor
from anyknn.backends.gpu.device import get_device
from anyknn.backends.gpu.ops import get_ops
from anyknn.core.arrays import to_numpy
from anyknn.preprocessing.device import passes_self_test
from tests.conftest import GPU_LIBRARIES, get_upload_function
from tests.gpu.emulator import Array, Float32Tensor, Tensor
from tests.gpu.test_ops import assert_same_bits

SCALING_KERNELS = {
    None: set(),
    "minmax": {"compute_run_bounds", "scale_rows"},
    "standard": {"compute_run_bounds", "sum_runs", "scale_rows"},
    "robust": {"scale_rows"},
}
VOTING_KERNELS = {"compute_weights", "predict_codes", "compute_probabilities", "average_targets"}
OPS_KERNELS = VOTING_KERNELS | SCALING_KERNELS["standard"]


@pytest.fixture
def gpu(gpu):
    """Devices whose operations have passed their self-test, which would add to the counts."""
    assert all(passes_self_test(get_ops(get_device(index))) for index in (0, 1))
    gpu.reset_counters()
    return gpu


class Setup:
    """Where the input is, and how the estimator is told to use device 1, which is not the current one."""

    def __init__(self, gpu, array_class, backend="cupy"):
        self.gpu, self.array_class = gpu, array_class
        self.device = 0 if array_class is Array else 1  # CuPy's own functions need the current device
        self.params = {"backend": backend, "device": self.device if array_class is np.ndarray else None}

    def convert(self, values):
        if values is None or self.array_class is np.ndarray:
            return values
        return self.gpu.namespaces[self.array_class].asarray(values, device=self.device)

    def fit(self, model, X, y, **fit_params):
        """Return `model` fitted on the CPU and on the GPU."""
        on_cpu = clone(model).set_params(backend="numpy").fit(X, y, **fit_params)
        return on_cpu, clone(model).set_params(**self.params).fit(self.convert(X), y, **fit_params)

    def assert_same(self, models, method, queries):
        expected, actual = (
            getattr(models[0], method)(queries),
            getattr(models[1], method)(self.convert(queries)),
        )
        if not isinstance(expected, list | tuple):
            expected, actual = [expected], [actual]
        for each, reference in zip(actual, expected, strict=True):
            assert type(each) is self.array_class and each.device in ("cpu", self.device)
            if self.array_class is Float32Tensor:
                reference = reference.astype(f"{reference.dtype.kind}4")
            assert_same_bits(to_numpy(each), reference)


@pytest.fixture(
    params=[(np.ndarray, "cupy"), (np.ndarray, "cupy_tree"), (Tensor, "cupy"), (Array, "cupy_tree")],
    ids=lambda param: f"{param[0].__name__}-{param[1]}",
)
def setup(gpu, request):
    return Setup(gpu, *request.param)


def make_data(row_count=270, query_count=21, class_count=3):
    """Return float32 rows with ties and exact matches, labels, queries and sample weights."""
    rng = np.random.default_rng(0)
    points = (rng.integers(7, size=(row_count + query_count, 3)) * [0.1, 3.3, 1.7]).astype(np.float32)
    labels, weights = 5 * rng.integers(class_count, size=row_count), rng.integers(1, 4, row_count) / 10
    weights[::9] = 0
    return points[:row_count], labels, points[row_count:], weights


def get_ops_kernels(gpu):
    return set(gpu.launches) & OPS_KERNELS


@pytest.mark.parametrize(
    ("params", "is_weighted"),
    [
        ({}, False),
        ({"scale": "minmax", "tie_break": "nearest"}, False),
        ({"scale": "standard", "weights": "distance", "class_weight": "balanced"}, True),
        ({"scale": "robust", "class_weight": {0: 0.3}, "feature_weights": [1, 0.3, 0]}, False),
        ({"tie_break": "nearest"}, True),
        ({"weights": "distance"}, False),
    ],
    ids=str,
)
def test_classifier(gpu, setup, params, is_weighted):
    X, y, queries, weights = make_data()
    models = setup.fit(
        KNeighborsClassifier(6, **params), X, y, sample_weight=weights if is_weighted else None
    )
    for method in "predict", "predict_proba":
        setup.assert_same(models, method, queries)
    expected_kernels = {"predict_codes", "compute_probabilities"} | SCALING_KERNELS[params.get("scale")]
    if is_weighted or {"weights", "class_weight"} & set(params):
        expected_kernels.add("compute_weights")
    assert get_ops_kernels(gpu) == expected_kernels and gpu.devices_used == {setup.device}
    setup.assert_same(models, "kneighbors", queries)
    if "scale" in params:
        assert_same_bits(*(np.array(model.scaling_) for model in models))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("params", "output_shape"), [({}, ()), ({"scale": "standard"}, (3,)), ({"weights": "distance"}, (1,))]
)
def test_regressor(gpu, setup, params, output_shape, dtype):
    X, _, queries, weights = make_data()
    y = np.random.default_rng(0).normal(size=(len(X), *output_shape)).astype(dtype)
    for sample_weight in None, weights:
        models = setup.fit(KNeighborsRegressor(11, **params), X, y, sample_weight=sample_weight)
        setup.assert_same(models, "predict", queries)
    assert gpu.launches["average_targets"] == 2


def test_several_outputs_and_many_classes(gpu, setup):
    X, y, queries, _ = make_data(400, class_count=180)
    model = KNeighborsClassifier(class_weight=["balanced", None], weights="distance")
    models = setup.fit(model, X, np.c_[y, y % 2])
    for method in "predict", "predict_proba":
        setup.assert_same(models, method, queries)
    assert len(models[1].classes_[0]) > 127  # too many for int8 codes
    assert gpu.launches["predict_codes"] == gpu.launches["compute_probabilities"] == 2


def test_string_labels_come_back_in_numpy(gpu, setup):
    X, y, queries, _ = make_data()
    on_cpu, on_gpu = setup.fit(KNeighborsClassifier(), X, y.astype(str))
    assert_same_bits(on_gpu.predict(setup.convert(queries)), on_cpu.predict(queries))
    assert gpu.launches["predict_codes"] == 1


@pytest.mark.parametrize("params", [{}, {"scale": "minmax"}, {"class_weight": "balanced"}], ids=str)
def test_self_queries(gpu, setup, params):
    X, y, _, weights = make_data(60)
    models = setup.fit(KNeighborsClassifier(weights="distance", **params), X, y, sample_weight=weights)
    for method in "predict", "predict_proba", "kneighbors":
        setup.assert_same(models, method, None)
    assert gpu.launches["predict_codes"] == ("class_weight" not in params)
    setup.assert_same(setup.fit(KNeighborsRegressor(scale=params.get("scale")), X, y), "predict", None)


@pytest.mark.parametrize("params", [{}, {"scale": "standard"}, {"feature_weights": [2, 0.3, 1]}], ids=str)
def test_partial_fit_save_and_pickle(gpu, setup, params, tmp_path):
    X, y, queries, weights = make_data(90)
    y[80:] = 77
    models = setup.fit(KNeighborsClassifier(weights="distance", **params), X[:50], y[:50])
    for rows in slice(50, 80), slice(80, 90):  # the first merges with the index's rows; the second does not
        models[0].partial_fit(X[rows], y[rows], sample_weight=weights[rows])
        models[1].partial_fit(setup.convert(X[rows]), y[rows], sample_weight=weights[rows])
        setup.assert_same(models, "predict_proba", queries)
    setup.assert_same(models, "predict", None)
    assert gpu.launches["compute_probabilities"] == 2 and gpu.launches["predict_codes"] == 1

    anyknn.save(models[1], tmp_path / "model.anyknn")
    restored = [anyknn.load(tmp_path / "model.anyknn").set_params(**setup.params)]
    if setup.array_class is np.ndarray:  # an emulated array does not pickle
        restored.append(pickle.loads(pickle.dumps(models[1])))
    for model in restored:
        gpu.reset_counters()
        setup.assert_same((models[0], model), "predict_proba", queries)
        assert gpu.launches["compute_probabilities"] == 1


@pytest.mark.parametrize("array_class", [np.ndarray, Tensor])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float64", "subnormal float32"])
def test_input_types(gpu, dtype, array_class):
    setup, (X, y, queries, _) = Setup(gpu, array_class), make_data(40)
    X, queries = (each * np.float32(1e-42) if " " in dtype else each.astype(dtype) for each in (X, queries))
    queries = np.asfortranarray(queries) if array_class is np.ndarray else queries
    for scale in "standard", "robust":
        setup.assert_same(
            setup.fit(KNeighborsRegressor(weights="distance", scale=scale), X, y), "predict", queries
        )
    assert gpu.launches["scale_rows"] == 5


@pytest.mark.parametrize("order", "CF")
def test_a_mapped_file(gpu, tmp_path, order):
    setup, (X, y, queries, _) = Setup(gpu, np.ndarray), make_data(60)
    np.save(tmp_path / "rows.npy", np.array(X, order=order))
    models = setup.fit(KNeighborsRegressor(scale="minmax"), tmp_path / "rows.npy", y)
    for method, each in ("predict", queries), ("predict", None), ("kneighbors", None):
        setup.assert_same(models, method, each)
    assert gpu.launches["average_targets"] == 2


def test_a_library_without_float64(gpu):
    setup, (X, y, queries, _) = Setup(gpu, Float32Tensor), make_data(60)
    models = setup.fit(KNeighborsClassifier(weights="distance", scale="standard"), X, y)
    for method in "predict", "predict_proba", "kneighbors":
        setup.assert_same(models, method, queries)
        setup.assert_same(models, method, None)
    assert gpu.launches["predict_codes"] == 2


@pytest.mark.parametrize(
    "model",
    [
        KNeighborsClassifier(metric="cosine", weights="distance"),
        KNeighborsClassifier(metric="inner_product"),
        anyknn.RadiusNeighborsRegressor(0.4),
        anyknn.KNeighborsClassifierCV([1, 3], cv=2),
    ],
    ids=repr,
)
@pytest.mark.parametrize("array_class", [np.ndarray, Tensor])
def test_other_metrics_and_estimators(gpu, model, array_class):
    setup, (X, y, _, _) = Setup(gpu, array_class), make_data(60)
    X[:2] = X.min(axis=0)  # zero vectors after scaling
    models = setup.fit(clone(model).set_params(scale="minmax"), X, y)
    for method in "predict", *(["kneighbors"] if hasattr(model, "kneighbors") else []):
        setup.assert_same(models, method, X[:9])
    assert gpu.launches["scale_rows"]


@pytest.mark.parametrize("memory_limit", [None, "100kB"])
def test_radius_neighbors_of_scaled_rows(gpu, setup, memory_limit):
    X, y, queries, _ = make_data(100)
    models = setup.fit(anyknn.NearestNeighbors(radius=0.2, scale="minmax", memory_limit=memory_limit), X, y)
    for each in queries, None:
        expected, actual = models[0].radius_neighbors(each), models[1].radius_neighbors(setup.convert(each))
        for arrays, references in zip(actual, expected, strict=True):
            assert {type(array) for array in arrays} == {np.ndarray if each is None else setup.array_class}
            assert [to_numpy(array).tolist() for array in arrays] == [array.tolist() for array in references]
    assert gpu.launches["scale_rows"] == 2


def test_a_weights_function_gets_the_callers_array_type(gpu, setup):
    def compute_weights(distances):
        received.append(type(distances))
        return 1 / (1 + distances)

    received, (X, y, queries, _) = [], make_data(60)
    models = setup.fit(KNeighborsRegressor(9, weights=compute_weights, scale="minmax"), X, y)
    for each in queries, None:
        setup.assert_same(models, "predict", each)
    assert received == 2 * [np.ndarray, setup.array_class]
    assert get_ops_kernels(gpu) == SCALING_KERNELS["minmax"]


@pytest.mark.parametrize("scale", [None, "minmax"])
def test_queries_in_several_batches(gpu, setup, scale):
    X, y, queries, _ = make_data(40, 600, class_count=20)
    models = setup.fit(KNeighborsClassifier(2, scale=scale, memory_limit="100kB"), X, y)
    for method in "predict", "predict_proba":
        setup.assert_same(models, method, queries)
    assert gpu.launches["predict_codes"] > 1 and gpu.launches["compute_probabilities"] > 1
    queries[599, 1] = np.nan
    with pytest.raises(ValueError, match="NaN at row 599, column 1"):
        models[1].predict(setup.convert(queries))


@pytest.mark.parametrize("scale", SCALING_KERNELS)
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_invalid_training_values_are_named(gpu, setup, scale, value, word):
    X, y, _, _ = make_data()
    X[260, 2] = value
    with pytest.raises(ValueError, match=f"X contains {word} at row 260, column 2"):
        KNeighborsClassifier(scale=scale, **setup.params).fit(setup.convert(X), y)


def test_invalid_weights_are_reported(gpu, setup):
    X, y, queries, _ = make_data(40)
    model = setup.fit(KNeighborsClassifier(2), X, y, sample_weight=np.arange(40) == 0)[1]
    with pytest.raises(ValueError, match="getting zero weights"):
        model.predict(setup.convert(queries))
    assert gpu.launches["compute_weights"] == 1


def test_host_input_is_uploaded_once_and_only_predictions_are_downloaded(gpu):
    X, y, queries, _ = make_data(3000, 64)
    model = KNeighborsClassifier(20, weights="distance", scale="standard", backend="cupy").fit(X, y)
    assert 0 <= gpu.uploaded - X.nbytes < 200 and gpu.downloaded < 300
    model.predict(queries)
    gpu.reset_counters()
    predictions = model.predict(queries)
    # The remainder is the scaling, the range of the queries' values, and the search's counters.
    assert 0 <= gpu.uploaded - queries.nbytes < 100 and 0 <= gpu.downloaded - predictions.nbytes < 100


@pytest.mark.parametrize(
    ("make_model", "kernels", "array_operation_count"),
    [
        (KNeighborsClassifier, {"predict_codes"}, 1),  # looks up the labels
        (partial(KNeighborsRegressor, weights="distance"), {"compute_weights", "average_targets"}, 0),
        (partial(KNeighborsRegressor, scale="standard"), {"scale_rows", "average_targets"}, 0),
    ],
)
def test_predict_adds_little_to_its_search(gpu, make_model, kernels, array_operation_count):
    setup, (X, y, queries, _) = Setup(gpu, Tensor), make_data(1000, 64)
    model, queries = setup.fit(make_model(20), X, y)[1], setup.convert(queries)
    index = anyknn.Index(setup.convert(X), backend="cupy")
    model.predict(queries), index.query(queries, 20)
    gpu.reset_counters()
    index.query(queries, 20)
    search_launches, search_synchronization_count = gpu.launches, gpu.synchronization_count
    gpu.reset_counters()
    model.predict(queries)
    assert gpu.launches - search_launches == dict.fromkeys(kernels, 1)
    assert gpu.synchronization_count - search_synchronization_count <= 1 + ("scale_rows" in kernels)
    assert (gpu.array_operation_count, gpu.dlpack_count) == (array_operation_count, 2)
    assert gpu.uploaded + gpu.downloaded < 200


@pytest.mark.parametrize("params", [{}, {"device": [0, 1]}, {"backend": "numpy"}], ids=str)
def test_host_input_stays_on_the_host_unless_one_gpu_is_named(gpu, params):
    X, y, queries, _ = make_data(60)
    KNeighborsClassifier(scale="minmax", **params).fit(X, y).predict(queries)
    assert not get_ops_kernels(gpu)


@pytest.mark.parametrize("limit", ["reported_bytes", "memory_bytes"])
def test_rows_that_do_not_fit(gpu, limit):
    setup, (X, y, queries, _) = Setup(gpu, np.ndarray), make_data(3000, 4)
    setattr(gpu, limit, 90_000)
    setup.assert_same(setup.fit(KNeighborsClassifier(scale="standard"), X, y), "predict", queries)
    assert gpu.launches and not gpu.launches["scale_rows"] + gpu.launches["predict_codes"]


@pytest.mark.parametrize("failed_allocation", ["queries", "scaled queries", "weights", "probabilities"])
def test_failed_allocations_in_predict(gpu, failed_allocation):
    setup, (X, y, queries, _) = Setup(gpu, np.ndarray), make_data(60, class_count=7)
    models = setup.fit(KNeighborsClassifier(weights="distance", scale="minmax"), X, y)
    row_bytes = {"queries": 12, "scaled queries": 24, "weights": 40, "probabilities": 56}[failed_allocation]
    gpu.should_fail_allocation = lambda size: size == row_bytes * len(queries)
    setup.assert_same(models, "predict_proba", queries)
    assert gpu.failed_allocation_count


@pytest.mark.parametrize("is_self_query", [False, True])
def test_a_forked_child_is_told_to_spawn(gpu, monkeypatch, is_self_query):
    X, y, queries, _ = make_data(40)
    model = KNeighborsClassifier(scale="minmax", backend="cupy").fit(X, y)
    gpu.reset_counters()
    monkeypatch.setattr(os, "getpid", os.getppid)
    with pytest.raises(ValueError, match="'spawn' method"):
        model.predict(None if is_self_query else queries)
    assert not gpu.launches and not gpu.synchronization_count


def test_deleting_a_model_returns_its_rows_to_the_driver(gpu):
    X, y, _, _ = make_data(3000)
    get_device(0).total_bytes = 1 << 20
    model = KNeighborsClassifier(scale="minmax", device=0).fit(X, y)
    assert gpu.used[0] >= 8 * X.size
    gc.collect()
    del model
    assert gpu.used[0] + gpu.cached[0] < 100


@pytest.mark.parametrize(
    ("original", "faulty"),
    [
        ("minimum = fmin(minimum, value)", "minimum = value"),
        ("sum += term;", "sum = fma(term, 1 + 0x1p-50, sum);"),
        (
            "value = to_double(typed[position]);",
            "value = to_double(typed[position]) + 1e-38 - 1e-38 + 1e-44;",
        ),
        ("unit / distances[position]", "1 / distances[position]"),
        ("priority < best_priority", "priority > best_priority"),
        ("vote.total / vote.all_classes_total", "vote.total * (1 / vote.all_classes_total)"),
        ("if (is_mean_float32) sum = to_double(double_to_float(sum));", ""),
        ("KERNEL scale_rows(", "does not compile scale_rows("),
    ],
)
def test_the_array_api_serves_after_a_failed_self_test(fresh_gpu, monkeypatch, caplog, original, faulty):
    monkeypatch.setattr("anyknn.backends.gpu.self_test._find_fault", lambda *arguments: None)
    fresh_gpu.edit = lambda code: code.replace(original, faulty)
    X, y, queries, weights = make_data(40)
    with caplog.at_level(logging.WARNING, "anyknn"):
        assert not passes_self_test(get_ops(get_device(1)))
        fresh_gpu.reset_counters()
        for setup in Setup(fresh_gpu, Tensor), Setup(fresh_gpu, np.ndarray):
            for make_model in KNeighborsClassifier, KNeighborsRegressor:
                model = make_model(9, weights="distance", scale="standard")
                setup.assert_same(setup.fit(model, X, y, sample_weight=weights), "predict", queries)
    assert len(caplog.records) == 1 and "self-test" in caplog.text
    assert fresh_gpu.array_operation_count and not get_ops_kernels(fresh_gpu)


@pytest.mark.parametrize("library", [None, *GPU_LIBRARIES])
@pytest.mark.parametrize("scale", SCALING_KERNELS)
def test_on_hardware(library, scale):
    send = get_upload_function(library or "cupy")
    convert = send if library else np.asarray
    X, y, queries, weights = make_data(20_000, 3000, class_count=40)
    X[:, 2] *= 1e-42
    assert passes_self_test(get_ops(get_device(0)))
    for model, targets, method in [
        (KNeighborsClassifier(70, tie_break="nearest"), y, "predict"),
        (KNeighborsClassifier(70, weights="distance", class_weight="balanced"), y, "predict_proba"),
        (KNeighborsRegressor(70, weights="distance"), np.sqrt(y), "predict"),
    ]:
        model.set_params(scale=scale, backend="numba").fit(X, targets, sample_weight=weights + 0.1)
        on_gpu = clone(model).set_params(backend="auto", device=0)
        on_gpu.fit(convert(X), targets, sample_weight=weights + 0.1)
        actual = getattr(on_gpu, method)(convert(queries))
        assert type(actual) is type(convert(queries))
        assert_same_bits(to_numpy(actual), getattr(model, method)(queries).astype(to_numpy(actual).dtype))

"""Missing software and devices, the self-test and its fallbacks, and the planner."""

import ctypes
import multiprocessing
import warnings

import numpy as np
import pytest

import anyknn
from anyknn.backends import metrics, registry
from anyknn.backends.base import Cost, Problem
from anyknn.backends.gpu import backend, device, self_test
from tests import datasets, oracle
from tests.gpu.conftest import FILTERS

GPU_BACKENDS = ("cupy", "cupy_tree")
X, QUERIES = datasets.make("float32", 400, 6, 12)


@pytest.fixture
def gpu_is_cheapest(monkeypatch):
    monkeypatch.setattr(backend.CupyBackend, "estimate_cost", lambda self, problem: Cost(0.0, 0.0, 0.0))
    # Once Numba is loaded, a job this small would go to it without planning.
    monkeypatch.setattr("anyknn.core.dispatcher.NEGLIGIBLE_SECONDS", 0.0)


def assert_falls_back_silently(message):
    with warnings.catch_warnings(action="error"):
        oracle.assert_exact(anyknn.search(X, QUERIES, 3), X, QUERIES, 3)
        assert anyknn.Index(X).plan(1, 1).backend not in GPU_BACKENDS
    assert "cupy" not in anyknn.available_backends()
    with pytest.raises(ValueError, match=message):
        anyknn.search(X, QUERIES, 3, backend="cupy")


def make_raiser(error):
    def function(*_):
        raise error

    return function


@pytest.mark.parametrize(("has_cupy", "message"), [(None, r"anyknn\[cuda13\]"), (True, "install the driver")])
def test_missing_software(monkeypatch, gpu_is_cheapest, has_cupy, message):
    with monkeypatch.context() as patch:
        patch.setattr(backend, "find_spec", lambda name: has_cupy)
        patch.setattr(ctypes, "CDLL", make_raiser(OSError()))
        reason = backend.find_missing_software.__wrapped__()
    monkeypatch.setattr(backend, "find_missing_software", lambda: reason)
    assert_falls_back_silently(message)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (RuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected"), "finds no GPU"),
        (
            RuntimeError("cudaErrorInsufficientDriver: CUDA driver version is insufficient"),
            "install the driver",
        ),
        (ImportError("libcudart.so.13"), "CuPy cannot be imported"),
    ],
)
def test_no_device(fresh_gpu, gpu_is_cheapest, error, message):
    fresh_gpu.cuda.runtime.getDeviceCount = make_raiser(error)
    assert_falls_back_silently(message)
    assert message in registry.get_backend("cupy").describe()


@pytest.mark.parametrize("metric_type", metrics.MetricType, ids=lambda each: each.name)
def test_the_shipped_kernels_pass_their_self_test(fresh_gpu, metric_type):
    fresh_gpu.major = 9
    for name in FILTERS if metrics.Metric(metric_type).is_quadratic else ["float32"]:
        assert self_test.find_filter_fault(device.get_device(0), metric_type, FILTERS[name]) is None
    if metric_type != metrics.MetricType.INNER_PRODUCT:
        assert self_test.find_tree_fault(device.get_device(0), metric_type) is None


def test_the_self_test_runs_once(fresh_gpu):
    assert set(GPU_BACKENDS) <= set(anyknn.available_backends())
    assert "1: Emulator" in registry.get_backend("cupy").describe()
    fresh_gpu.reset_counters()
    anyknn.search(X, QUERIES, 3, backend="cupy")
    assert fresh_gpu.launches["refine_hits"] == 1


@pytest.mark.parametrize(
    ("major", "is_wgmma_enabled", "expected"),
    [
        (7, True, "float32"),
        (8, True, "int8_mma"),
        (9, False, "int8_mma"),
        (9, True, "int8_wgmma"),
        (12, True, "int8_mma"),
    ],
)
def test_the_first_filter_suits_the_device(gpu, monkeypatch, filter_runs, major, is_wgmma_enabled, expected):
    gpu.major = major
    monkeypatch.setattr("anyknn.backends.gpu.brute.cascade.IS_WGMMA_ENABLED", is_wgmma_enabled)
    oracle.assert_exact(anyknn.search(X, QUERIES, 3, backend="cupy"), X, QUERIES, 3)
    assert set(filter_runs) == {expected}


@pytest.mark.parametrize(
    ("correct", "faulty"),
    [
        ("queries[i], rows.x, rows.y", "queries[i], rows.y, rows.x"),
        ("fetch_chunk = 0, fetch_tile += gridDim.y;", "fetch_chunk = 0;"),
        ("wait_for_copies<MMA_STAGES - 2>", "wait_for_copies<MMA_STAGES - 1>"),
        ("MMA_STAGES - 2>();\n            __syncthreads();", "MMA_STAGES - 2>();"),
    ],
    ids=["fragment", "tile order", "missing wait", "missing barrier"],
)
def test_a_faulty_int8_filter_leaves_the_next_one(fresh_gpu, caplog, filter_runs, correct, faulty):
    fresh_gpu.edit = lambda code: code.replace(correct, faulty)
    fresh_gpu.multiprocessor_count = 132
    index = anyknn.Index(X, backend="cupy")
    index.query(QUERIES, 3)
    assert "the int8_mma filter" in caplog.text
    filter_runs.clear()
    oracle.assert_exact(index.query(QUERIES, 3), X, QUERIES, 3)
    assert set(filter_runs) == {"float16"}


@pytest.mark.parametrize(
    ("correct", "faulty"),
    [
        ("return fmaf(difference, difference, sum);", "return fmaf(difference, 2 * difference, sum);"),
        ("return float_to_double(value);", "return fabsf(value) < 0x1p-126f ? 0 : value;"),
    ],
    ids=["float32 filter", "flushed subnormals"],
)
def test_another_fault_warns_and_leaves_a_correct_backend(fresh_gpu, gpu_is_cheapest, correct, faulty):
    fresh_gpu.edit = lambda code: code.replace(correct, faulty)
    with pytest.warns(RuntimeWarning, match="GPU 0 gave a wrong result"):
        oracle.assert_exact(anyknn.search(X, QUERIES, 3), X, QUERIES, 3)
    with pytest.warns(RuntimeWarning, match="GPU 0 gave a wrong result"):
        result = anyknn.search(fresh_gpu.to_device(X), fresh_gpu.to_device(QUERIES), 3)
    oracle.assert_exact([array.get() for array in result], X, QUERIES, 3)
    with pytest.raises(ValueError, match="self-test"):
        anyknn.search(X, QUERIES, 3, backend="cupy")


def test_a_device_that_is_full_at_first_is_tried_again(fresh_gpu, gpu_is_cheapest):
    fresh_gpu.should_fail_allocation = lambda size: True
    with pytest.warns(RuntimeWarning, match="Out of memory"):
        oracle.assert_exact(anyknn.search(X, QUERIES, 3), X, QUERIES, 3)
    fresh_gpu.should_fail_allocation = lambda size: False
    assert anyknn.Index(X).plan(1, 1).backend == "cupy"


def test_small_jobs_never_start_the_gpu(fresh_gpu, monkeypatch):
    monkeypatch.setattr(device, "import_cupy", make_raiser(AssertionError("CuPy was imported")))
    assert anyknn.Index(X).plan(len(QUERIES), 3).backend not in GPU_BACKENDS


def test_costs_count_startup_and_transfers(fresh_gpu):
    problem, cupy = Problem(10**6, 128, 10**4, 10, metrics.EUCLIDEAN, 4, 8), registry.get_backend("cupy")
    cold, resident = cupy.estimate_cost(problem), cupy.estimate_cost(problem._replace(on_device=True))
    assert resident.build < cold.build / 10 and resident.query < cold.query
    rows = np.random.default_rng(0).random((20_000, 64), np.float32)
    assert anyknn.Index(rows, n_jobs=1).plan(10**7, 10).backend == "cupy"
    assert cold.startup > cupy.estimate_cost(problem).startup == 0
    streamed = cupy.estimate_cost(problem._replace(n_rows=10**8, n_queries=1))
    assert streamed.query > 90 * cold.build  # 100 times the rows, sent again for every search


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_searches_on_the_cpu(gpu, gpu_is_cheapest):
    index = anyknn.Index(X)
    index.query(QUERIES, 3)
    assert gpu.launches

    def child():
        gpu.reset_counters()
        oracle.assert_exact(index.query(QUERIES, 3), X, QUERIES, 3)
        assert not gpu.launches

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0

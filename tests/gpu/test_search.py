"""The host logic on the emulator: blocks of rows, several devices, transfers and failed allocations."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anyknn
from anyknn.backends.gpu import device, sharding
from tests import datasets, oracle
from tests.core.test_metrics import hellinger  # noqa: F401 (a fixture)


def assert_every_search_is_exact(X, queries, metric="euclidean", **options):
    index = anyknn.Index(X, metric, backend="cupy", **options)
    oracle.assert_exact(index.query(queries, 6), X, queries, 6, metric)
    radius = oracle.search(X, queries[:1], 6, metric)[0][0, -1]
    oracle.assert_exact_radius(index.query_radius(queries, radius), X, queries, radius, metric)
    matrix = anyknn.pairwise_distances(queries[:5], X, metric, backend="cupy", **options)
    np.testing.assert_array_equal(matrix, oracle.distance_matrix(X, queries[:5], metric))


@pytest.mark.parametrize("p", [1e-300, 0.01, 1e9, 1e300])
def test_extreme_orders(gpu, p):
    X, queries = datasets.make("normal", 600, 5, 1 if p < 1e-3 else 3)
    result = anyknn.search(X, queries, 4, "minkowski", p, "cupy")
    oracle.assert_exact(result, X, queries, 4, "minkowski", p)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product", "chebyshev"])
@pytest.mark.parametrize(
    ("row_size", "query_size"), [(1e149, 1e149), (1e-130, 1e149), (1e149, 1e-320), (1, 0)]
)
def test_the_ends_of_float64(gpu, metric, row_size, query_size):
    X, queries = datasets.make("normal", 400, 4, 10)
    X, queries = X * row_size, queries * query_size
    oracle.assert_exact(anyknn.search(X, queries, 4, metric, backend="cupy"), X, queries, 4, metric)


def test_rows_stay_on_the_device_and_no_matrix_is_formed(gpu, monkeypatch):
    monkeypatch.setattr(device, "STAGING_BYTES", 100_000)
    X, queries = datasets.make("float32", 30_000, 64, 3)
    index = anyknn.Index(X, backend="cupy")
    oracle.assert_exact(index.query(queries, 2), X, queries, 2)
    assert gpu.uploaded > X.nbytes and gpu.peak < len(X) * len(queries)
    gpu.reset_counters()
    index.query(queries, 3)
    assert gpu.uploaded < X.nbytes / 10


def test_rows_larger_than_the_device_stream_through_it(gpu, monkeypatch):
    monkeypatch.setattr(sharding, "MIN_BLOCK_BYTES", 0)
    X, queries = datasets.make("normal", 3000, 9, 20)
    gpu.memory_bytes = gpu.reported_bytes = X.nbytes * 2 // 3
    assert_every_search_is_exact(X, queries)


@pytest.mark.parametrize("data", ["ties", "zero_rows"])
def test_running_out_of_memory_shrinks_blocks_and_batches(gpu, data):
    gpu.memory_bytes = 100_000
    assert_every_search_is_exact(*datasets.make(data, 1500, 12, 12), "cosine")
    assert gpu.failed_allocation_count


def test_any_allocation_may_fail(gpu):
    X, queries = datasets.make("float32", 300, 5, 9)
    for failing in itertools.count():
        calls = itertools.count()
        gpu.should_fail_allocation = lambda size: next(calls) == failing  # noqa: B023
        assert_every_search_is_exact(X, queries)
        if gpu.failed_allocation_count == failing:  # this run ended before that allocation
            break
    assert failing > 30
    assert not any(gpu.used.values())


def test_a_full_device_is_an_error_and_the_index_survives(gpu):
    X, queries = datasets.make("float32", 300, 5, 9)
    index = anyknn.Index(X, backend="cupy")
    gpu.should_fail_allocation = lambda size: True
    with pytest.raises(MemoryError):
        index.query(queries, 2)
    gpu.should_fail_allocation = lambda size: False
    oracle.assert_exact(index.query(queries, 2), X, queries, 2)


@pytest.mark.parametrize(
    ("requested", "expected"), [(1, {1}), ("cuda:1", {1}), ("cuda", {0}), ([1, 0], {0, 1})]
)
@pytest.mark.parametrize("row_count", [7, 700])
def test_device_picks_the_devices(gpu, requested, expected, row_count):
    X, queries = datasets.make("ties", row_count, 9, 10)
    assert_every_search_is_exact(X, queries, device=requested)
    oracle.assert_exact(anyknn.search(X[:90], None, 5, device=requested), X[:90], None, 5)
    assert gpu.devices_used == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": 2}, "no GPU 2"),
        ({"device": "cpu"}, "a GPU's number"),
        ({"device": -1}, "a GPU's number"),
        ({"device": True}, "a GPU's number"),
        ({"device": []}, "one or more"),
        ({"device": [0, "cuda:0"]}, "different"),
        ({"device": 0, "backend": "numpy"}, "runs on the CPU"),
    ],
)
def test_bad_devices(gpu, options, message):
    with pytest.raises(ValueError, match=message):
        anyknn.Index([[0.0]], **options)


def test_several_threads_at_once(gpu):
    X, queries = datasets.make("float32", 600, 9, 10)
    index = anyknn.Index(X, device=[0, 1])
    with ThreadPoolExecutor(4) as pool:
        for k, result in enumerate(pool.map(lambda k: index.query(queries, k), range(1, 9)), 1):
            oracle.assert_exact(result, X, queries, k)


@pytest.mark.parametrize("backend", ["cupy", "cupy_tree"])
def test_large_transfers_are_staged_on_several_threads(gpu, monkeypatch, backend):
    monkeypatch.setattr(device, "STAGING_BYTES", 1000)
    X, queries = datasets.make("float32", 700, 30, 9)
    oracle.assert_exact(anyknn.search(X, queries, 20, backend=backend, n_jobs=3), X, queries, 20)
    assert gpu.transfer_count > X.nbytes // 1000


@pytest.mark.parametrize("backend", ["cupy", "cupy_tree"])
@pytest.mark.parametrize("is_on_device", [False, True])
def test_deleting_an_index_returns_its_memory_to_the_driver(gpu, backend, is_on_device):
    gpu.reported_bytes = 1 << 22
    X, queries = datasets.make("float32", 3000, 5, 9)
    rows = gpu.to_device(X) if is_on_device else X
    used_before = gpu.used[0]
    index = anyknn.Index(rows, backend=backend)
    index.query(queries, 3)
    assert gpu.used[0] > used_before + X.nbytes
    del index
    assert gpu.used[0] == used_before
    assert gpu.cached[0] <= gpu.reported_bytes * device.MAX_CACHED_FRACTION < X.nbytes


@pytest.mark.usefixtures("hellinger")
@pytest.mark.parametrize("backend", ["cupy", "cupy_tree"])
@pytest.mark.parametrize("metric", ["hellinger", "haversine", "mahalanobis", "seuclidean"])
def test_transformed_metrics_have_the_bits_of_the_cpu(gpu, backend, metric):
    X, queries = (abs(each) / 3 for each in datasets.make("normal", 400, 6, 2))
    expected = anyknn.Index(X, metric, backend="numpy")
    index = anyknn.Index(gpu.to_device(X), metric, backend=backend)
    np.testing.assert_array_equal(
        [each.get() for each in index.query(gpu.to_device(queries), 5)], expected.query(queries, 5)
    )
    for actual, expected_array in zip(
        *(each.query_radius_flat(queries, 0.1) for each in (index, expected)), strict=True
    ):
        np.testing.assert_array_equal(actual, expected_array)
    assert gpu.launches["search_tree" if backend == "cupy_tree" else "refine_hits"]

"""What only hardware can show. Skipped where there is no device."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anyknn
from anyknn.backends import metrics, registry
from anyknn.backends.gpu import device, self_test
from anyknn.core.arrays import to_numpy
from tests import datasets, oracle
from tests.conformance import Conformance
from tests.conftest import GPU_LIBRARIES, get_upload_function
from tests.gpu.conftest import FILTERS, force_filter
from tests.gpu.test_margins import CASES, count_lost_rows


@pytest.fixture(autouse=True)
def require_gpu():
    if failure := registry.get_backend("cupy").start(metrics.EUCLIDEAN):
        (pytest.fail if failure.is_fault else pytest.skip)(failure.reason)


def select_search(monkeypatch, name):
    """Return the backend for the tree or for one of FILTERS, which is then forced."""
    major_version = device.get_device(0).major_version
    if (name == "int8_wgmma" and major_version != 9) or (
        name not in ("float32", "tree") and major_version < 8
    ):
        pytest.skip(f"this GPU cannot run {name}")
    if name == "tree":
        return "cupy_tree"
    force_filter(monkeypatch, name)
    return "cupy"


class TestOnHardware(Conformance):
    @pytest.fixture(params=[*FILTERS, "tree"])
    def backend(self, monkeypatch, request):
        return select_search(monkeypatch, request.param)


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("metric_type", list(metrics.MetricType)[:4], ids=lambda each: each.name)
def test_filters_pass_their_self_test(monkeypatch, metric_type, name):
    select_search(monkeypatch, name)
    assert self_test.find_filter_fault(device.get_device(0), metric_type, FILTERS[name]) is None


@pytest.mark.parametrize("case", CASES, ids=str)
def test_margins_hold(monkeypatch, case):
    select_search(monkeypatch, case.search)
    assert count_lost_rows(monkeypatch, case) == 0


@pytest.mark.parametrize("data", ["float32", "bytes", "ties", "clusters", "duplicates"])
@pytest.mark.parametrize(
    ("backend", "column_count"), [("cupy_tree", 3), ("cupy", 3), ("cupy", 128), ("cupy", 200)]
)
def test_many_blocks_at_once_on_every_device(data, backend, column_count):
    X, queries = datasets.make(data, 60_000, 2000, column_count)
    result = anyknn.search(X, queries, 10, backend=backend, device=range(device.count_devices()))
    oracle.assert_exact([part[::500] for part in result], X, queries[::500], 10)
    np.testing.assert_array_equal(result, anyknn.search(X, queries, 10, backend="numba"))


def test_deleting_an_index_returns_its_memory_to_the_driver():
    X, queries = datasets.make("float32", 1000, 5, 128)
    index = anyknn.Index(
        np.tile(X, (1 + device.get_device(0).total_bytes // 100 // X.nbytes, 1)), backend="cupy"
    )
    index.query(queries, 3)
    pool = device.import_cupy().get_default_memory_pool()
    held_bytes = pool.total_bytes()
    del index
    assert pool.total_bytes() < held_bytes / 2


def test_a_small_memory_pool():
    X, queries = datasets.make("float32", 200_000, 8, 32)
    pool = device.library().get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(size=pool.total_bytes() + X.nbytes // 2)
    try:
        oracle.assert_exact(anyknn.search(X, queries, 5, backend="cupy"), X, queries, 5)
    finally:
        pool.set_limit(size=0)


@pytest.mark.parametrize("library", GPU_LIBRARIES)
@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "uint8", "bool"])
def test_arrays_on_the_device(library, dtype):
    send = get_upload_function(library)
    X, queries = ((3 * abs(a)).astype(dtype) for a in datasets.make("zero_rows", 2000, 30, 40))
    index, device_queries = anyknn.Index(send(X), "cosine"), send(queries)
    assert index.plan(30, 5).backend.startswith("cupy")
    for given, host_queries in (device_queries, queries), (None, None):
        distances, indices = index.query(given, 5)
        assert (type(indices), indices.device) == (type(device_queries), device_queries.device)
        expected_distances, expected_indices = oracle.search(X, host_queries, 5, "cosine")
        np.testing.assert_array_equal(to_numpy(indices), expected_indices)
        np.testing.assert_array_equal(
            to_numpy(distances), expected_distances.astype(to_numpy(distances).dtype)
        )
    result = [to_numpy(rows).tolist() for rows in index.query_radius(device_queries, 0.2)[1]]
    assert result == [
        rows.tolist() for rows in anyknn.Index(X, "cosine", backend="numpy").query_radius(queries, 0.2)[1]
    ]
    matrix = to_numpy(anyknn.pairwise_distances(device_queries, send(X)))
    np.testing.assert_array_equal(matrix, oracle.distance_matrix(X, queries).astype(matrix.dtype))


def test_strided_bfloat16_tensors_that_require_gradients():
    send = get_upload_function("torch.cuda")
    rows, device_queries = (
        send(a).bfloat16().requires_grad_()[1:, ::2] for a in datasets.make("normal", 900, 20, 50)
    )
    result = [to_numpy(part) for part in anyknn.search(rows, device_queries, 5)]
    oracle.assert_exact(result, to_numpy(rows), to_numpy(device_queries), 5)


def test_queries_still_being_written_on_another_stream():
    send = get_upload_function("torch.cuda")
    import torch

    X, queries = datasets.make("float32", 2000, 30, 40)
    index, source, device_queries = anyknn.Index(send(X)), send(queries), send(np.zeros_like(queries))
    index.query(device_queries, 5)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        result = [to_numpy(part) for part in index.query(device_queries.copy_(source), 5)]
    oracle.assert_exact(result, X, queries, 5)


def test_threads_share_a_device():
    X, queries = datasets.make("float32", 20_000, 300, 40)
    expected, shared = anyknn.search(X, queries, 5, backend="numpy"), anyknn.Index(X, backend="cupy")

    def search(turn):
        return (shared if turn % 2 else anyknn.Index(X, backend="cupy")).query(queries, 5)

    with ThreadPoolExecutor(8) as pool:
        for result in pool.map(search, range(32)):
            np.testing.assert_array_equal(result, expected)

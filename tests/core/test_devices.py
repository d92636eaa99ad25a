"""How the core hands device arrays to the GPU backends, on the emulator."""

import weakref
from importlib.util import find_spec

import numpy as np
import pytest

import anyknn
from anyknn.backends.gpu import backend as gpu_backend
from anyknn.core import arrays, dispatcher
from tests import datasets, oracle
from tests.conftest import require
from tests.core.test_arrays import OnlyDLPack
from tests.gpu.conftest import build_directory, fresh_gpu, gpu  # noqa: F401

# ruff: noqa: F811
X, QUERIES = datasets.make("float32", 400, 12, 3)


@pytest.mark.parametrize("backend", ["cupy", "cupy_tree"])
def test_a_named_gpu_backend_runs_wherever_the_data_is(gpu, backend):
    for rows, device in (X, None), (X, 1), (gpu.to_device(X), None):
        index = anyknn.Index(rows, backend=backend, device=device)
        oracle.assert_exact(index.query(QUERIES, 3), X, QUERIES, 3)
        assert index.last_plan.backend == backend


def test_the_planner_selects_among_the_gpu_backends_that_support_the_metric(gpu):
    for rows, device in (X, 0), (X, "cuda"), (gpu.to_device(X), None):
        assert anyknn.Index(rows, device=device).plan(1, 1).costs.keys() == {"cupy", "cupy_tree"}
        assert anyknn.Index(rows, "inner_product", device=device).plan(1, 1).costs.keys() == {"cupy"}


def test_a_transformed_metric_runs_on_the_requested_device(gpu):
    rows, queries = X[:, :2] / 4, QUERIES[:, :2] / 4
    index = anyknn.Index(gpu.to_device(rows, 1), "haversine", device=1)
    result = [part.get() for part in index.query(gpu.to_device(queries, 1), 3)]
    np.testing.assert_array_equal(result, anyknn.search(rows, queries, 3, "haversine", backend="numpy"))
    assert gpu.launches and gpu.devices_used == {1}


@pytest.mark.parametrize(("metric", "radius"), [("euclidean", 9.0), ("inner_product", -9.0)])
def test_radius_results_stay_on_the_device(gpu, metric, radius):
    index, queries = anyknn.Index(gpu.to_device(X), metric), gpu.to_device(QUERIES)
    index.query_radius(queries, radius)
    gpu.reset_counters()
    result = index.query_radius(queries, radius)
    assert gpu.downloaded + gpu.uploaded < len(X) * len(QUERIES)  # a match takes 16 bytes
    on_host = [[array.get() for array in part] for part in result]
    oracle.assert_exact_radius(on_host, X, QUERIES, radius, metric)
    assert type(index.query_radius_flat(queries, radius).indices) is np.ndarray
    with pytest.raises(anyknn.ResultTooLargeError):
        anyknn.Index(gpu.to_device(X), metric, memory_limit="64KiB").query_radius(None, radius)


def test_later_device_queries_do_not_start_the_backend_again(gpu, monkeypatch):
    index, query = anyknn.Index(gpu.to_device(X), backend="cupy"), gpu.to_device(QUERIES[:1])
    index.query(query, 3)
    monkeypatch.setattr(gpu_backend.GpuBackend, "start", None)
    oracle.assert_exact([part.get() for part in index.query(query, 3)], X, QUERIES[:1], 3)


def test_one_warning_says_what_to_install_for_data_on_a_gpu(monkeypatch, recwarn):
    class CudaArray(OnlyDLPack):
        shape = X.shape

        def __dlpack_device__(self):
            return 2, 0

    monkeypatch.setattr(gpu_backend, "find_missing_software", lambda: gpu_backend.NO_CUPY)
    dispatcher.reset_process_state()
    anyknn.Index(CudaArray(X), backend="numpy")
    assert not recwarn
    for _ in range(2):
        oracle.assert_exact(anyknn.search(CudaArray(X), QUERIES, 3), X, QUERIES, 3)
    (warning,) = recwarn
    assert "runs on the CPU" in str(warning.message) and "pip install" in str(warning.message)


def test_pytorch_gets_a_finished_copy_before_the_buffer_is_released(monkeypatch):
    require(find_spec("torch"), "PyTorch")
    import torch

    class PooledArray(OnlyDLPack):
        dtype = np.dtype(np.float64)

    def make_result():
        result = PooledArray(np.ones(4))
        weakref.finalize(result.values, events.append, "release")
        addresses.append(result.values.ctypes.data)
        return result

    events, addresses = [], []
    monkeypatch.setattr(arrays, "_synchronize_torch", lambda device: events.append("synchronize"))
    tensors = arrays.convert_all_like([make_result(), make_result()], torch.zeros(1))
    assert events == ["synchronize", "release", "release"]
    assert not {tensor.data_ptr() for tensor in tensors} & set(addresses)
    assert [tensor.tolist() for tensor in tensors] == [[1] * 4] * 2

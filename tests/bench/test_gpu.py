"""`anyknn bench --gpu`, with the emulator as the device and PyTorch on the CPU."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from anyknn.backends.gpu import backend
from anyknn.bench import gpu, gpu_suite
from anyknn.bench.case import Job
from anyknn.bench.gpu_peers import FaissGpu
from anyknn.bench.oracle import GpuOracle
from anyknn.bench.processes import Worker
from tests import oracle
from tests.bench import common
from tests.conftest import require
from tests.gpu.conftest import build_directory  # noqa: F401 (fixture)

SIZES = "--gpu", "--n-rows", 120, "--n-queries", 6, "--repeats", 1


@pytest.fixture
def mock_cupy(request, monkeypatch):
    monkeypatch.setenv("EMULATOR_BUILD_DIRECTORY", str(request.getfixturevalue("build_directory")))
    monkeypatch.syspath_prepend(Path(__file__).with_name("mock_modules"))
    monkeypatch.setattr(backend, "find_missing_software", lambda: None)
    monkeypatch.setitem(sys.modules, "cupy", None)  # records the module to restore
    del sys.modules["cupy"]


def run_command(tmp_path, *arguments):
    outcome = common.invoke_command(*SIZES, "--json", path := tmp_path / "out.json", *arguments)
    assert path.exists(), outcome.exception
    return outcome, [case["contenders"] for case in json.loads(path.read_text())["cases"]]


def test_backends_match_the_cpu_in_every_case(mock_cupy, tmp_path):
    outcome, cases = run_command(tmp_path, "--contenders", "cupy_tree,cupy-predict,cupy", "--timeout", 300)
    assert outcome.exit_code == 0, outcome.output
    expected = {name: ["cupy"] for name in gpu_suite.DEFINITIONS}
    expected |= {"uniform-3": ["cupy_tree", "cupy"], "predict": ["cupy-predict", "cupy"]}
    assert [list(case) for case in cases] == list(expected.values())
    assert {entry["status"] for case in cases for entry in case.values()} == {"ok"}
    assert outcome.output.count("Identical to the CPU") == len(cases)


def test_torch_peers_return_the_true_neighbours(mock_cupy, tmp_path):
    require(find_spec("torch"), "PyTorch")
    options = "--contenders", "torch-cdist,torch-addmm", "--cases", "k100,uniform-3,from-numpy"
    _, cases = run_command(tmp_path, *options)
    assert [(each["status"], each["wrong_share"]) for case in cases for each in case.values()] == [
        ("ok", 0)
    ] * 6


def test_faiss_adapter_passes_pointers_that_faiss_accepts():
    require(find_spec("faiss"), "faiss, from the bench extra")

    def search_with_cpu_index(X, queries):
        import faiss

        class DeviceArray(np.ndarray):
            data = property(lambda self: SimpleNamespace(ptr=self.ctypes.data))

        sys.modules["cupy"] = SimpleNamespace(empty=DeviceArray)
        faiss.StandardGpuResources = Mock
        faiss.GpuIndexFlatL2 = lambda resources, column_count: faiss.IndexFlatL2(column_count)
        return FaissGpu().build_index(X.view(DeviceArray), 3)(queries.view(DeviceArray))[1].tolist()

    data = common.generate_small_data()
    with Worker("faiss", 1) as worker:
        assert worker.call(120, search_with_cpu_index, *data) == oracle.search(*data, 3)[1].tolist()


def test_failing_peers_are_reported_and_the_run_continues(mock_cupy, tmp_path):
    peers = common.MissingPeer, common.OutOfMemoryPeer, common.CrashingPeer, common.HangingPeer
    names = common.get_contender_names(*peers, common.FirstRowsPeer)
    options = "--contenders", ",".join(names), "--cases", "single-query", "--timeout", 1
    outcome, (case,) = run_command(tmp_path, *options)
    assert [each["status"] for each in case.values()] == ["missing", "failed", "failed", "timed out", "ok"]
    assert outcome.exit_code == 0 and "MemoryError" in outcome.output and case[names[-1]]["wrong_share"] > 0.5


def test_one_wrong_bit_fails_the_command(mock_cupy, tmp_path):
    (name,) = common.get_contender_names(common.OffByOneUlpBackend)
    outcome, (case,) = run_command(tmp_path, "--contenders", name, "--cases", "single-query")
    assert (outcome.exit_code, case[name]["note"]) == (1, "distances differ from the CPU's")


def test_rows_shrink_to_fit_the_device(mock_cupy, monkeypatch):
    monkeypatch.setattr(gpu, "get_free_bytes", lambda: 160_000_000)
    names = [case.name for case in gpu_suite.create_cases(["gaussian-768", "uniform-3"])]
    assert names == ["gaussian-768: 10,000 x 768", "uniform-3: 1,000,000 x 3"]


def test_missing_cupy_is_an_error(monkeypatch):
    monkeypatch.setattr(backend, "find_missing_software", lambda: backend.NO_CUPY)
    error = common.invoke_command("--gpu").exception
    assert isinstance(error, OSError) and "pip install" in str(error)


def test_oracle_accepts_any_duplicate_from_a_peer_but_not_from_anyknn():
    X, queries = np.array([[1.0], [5], [1], [1], [0]]), np.zeros((1, 1))
    checker = GpuOracle(X, queries, np.arange(1), Job(2))
    results = np.array([[4, 0], [3, 4], [4, 1], [0, 2], [4, -1], [4, 4], [99, 98]])
    assert [checker.compute_wrong_share([each]) for each in results] == [0, 0, 0.5, 0.5, 0.5, 0.5, 1]
    distances, indices = oracle.search(X, queries, 2)
    assert checker.find_fault(distances, indices) is None
    assert "indices differ" in checker.find_fault(distances, [[4, 2]])
    assert checker.find_fault(None, [[0]]) is None and "predictions differ" in checker.find_fault(None, [[4]])

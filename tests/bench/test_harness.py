import json
import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import eq

import numpy as np
import pytest

from anyknn.bench import Case, Measurement, Result, Settings, Workload, datasets, report, run, worker
from anyknn.bench.case import Timing
from anyknn.bench.contenders import create_contender
from anyknn.bench.footprint import Footprint, monitor_compiler
from anyknn.bench.processes import Worker, create_environment
from tests import oracle
from tests.bench import common
from tests.bench.common import create_job, create_session, generate_small_data, get_contender_names


def test_each_contender_gets_its_status_memory_and_wrong_share():
    mocks = common.MissingPeer, common.OutOfMemoryPeer, common.CrashingPeer, common.AllocatingPeer
    case = Case("small", generate_small_data, 4, contenders=["numpy", *get_contender_names(*mocks)])
    (result,) = run([case], Settings(repeats=2))
    backend, missing, raising, crashing, allocating = result.measurements
    assert [each.status for each in result.measurements] == ["ok", "missing", "failed", "failed", "ok"]
    assert [report.format_detail_row(each)[3] for each in (missing, crashing)] == ["missing", "failed"]
    assert "cannot allocate the index" in raising.note and "EXIT(7)" in crashing.note
    assert (len(backend.runs), backend.wrong_share, result.has_fault) == (2, 0, False)
    assert 0 < backend.best.build <= backend.best.total and backend.spread >= 0
    assert allocating.wrong_share == pytest.approx((oracle.search(*generate_small_data(), 4)[1] >= 4).mean())
    assert 90e6 < allocating.peak_bytes < 130e6 and backend.peak_bytes < 50e6
    assert result.baseline is allocating


def test_hanging_contender_is_terminated_and_restarted_for_the_next_case():
    case = Case("small", generate_small_data, contenders=get_contender_names(common.HangingPeer))
    results = list(run([case, case], Settings(timeout=0.5)))
    assert [result.measurements[0].status for result in results] == ["timed out"] * 2
    assert json.loads(report.format_json(results))["cases"][1]["ratio"] is None


@pytest.mark.parametrize("seconds_per_query, expected", [(0.01, 80), (0.0001, None)])
def test_extrapolation_excludes_the_fixed_cost_of_a_call(seconds_per_query, expected, monkeypatch):
    clock = [0.0]

    def query(queries):
        clock[0] += 0.5 + seconds_per_query * len(queries)

    (name,) = get_contender_names(common.FirstRowsPeer)
    session = create_session(name, create_job(), *datasets.generate("uniform", 20, 2, 8000))
    monkeypatch.setattr(session.contender, "build", lambda *_: query)
    monkeypatch.setattr(worker, "perf_counter", lambda: clock[0])
    assert session.extrapolate(max_seconds=5) == pytest.approx(expected)


def test_timer_synchronizes_the_gpu_before_each_clock_reading(monkeypatch):
    events = []
    session = worker.Session(lambda: partial(events.append, "call"))
    session.is_on_gpu = True
    monkeypatch.setattr(worker.gpu, "synchronize", partial(events.append, "synchronize"))
    monkeypatch.setattr(worker, "perf_counter", lambda: events.append("clock") or 0)
    session.run_once()
    assert events == ["synchronize", "clock", "call", "synchronize", "clock"]


@pytest.mark.parametrize("timed", ["search", "queries", "single"])
def test_each_timing_mode_returns_the_neighbours_and_the_plan(timed):
    X, queries = generate_small_data()
    outcome = create_session("auto", create_job(3, "cosine", timed=timed), X, queries).run(is_first=True)
    oracle.assert_exact(tuple(map(np.array, outcome.output)), X, queries, 3, "cosine")
    assert outcome.footprint.plan[0] in ("numpy", "numba", "kdtree")


def test_compilation_on_any_thread_is_detected():
    import numba

    kernel, has_compiled = numba.njit(lambda x: x + 1), []
    for _ in range(2):
        with monitor_compiler(footprint := Footprint()), ThreadPoolExecutor(1) as pool:
            pool.submit(kernel, 1).result()
        has_compiled.append(footprint.has_compiled)
    assert has_compiled == [True, False]


def test_ratio_is_against_the_fastest_peer_and_none_if_anyknn_is_wrong():
    times = {"auto": [2, 3], "numpy": [1], "faiss": [9, 8], "scipy": [10]}
    entries = [
        Measurement(name, name in ("auto", "numpy"), runs=list(map(Timing, runs)))
        for name, runs in times.items()
    ]
    result = Result(Case("small", generate_small_data), entries)
    assert (result.ratio, result.fastest_backend.contender, entries[0].spread) == (4, "numpy", 0.5)
    assert report.format_summary_row(result) == ["small", "faiss", "8 s", "2 s", "auto", "4.00x"]
    del entries[2:]
    assert result.ratio == 0.5
    entries[0].status = "wrong"
    assert result.ratio is None and result.has_fault


def test_workload_outputs_are_compared():
    setups = {"first": lambda: lambda: 1, "second": lambda: lambda: 1}
    workloads = [Workload("same", setups, eq), Workload("other", setups | {"second": lambda: lambda: 2}, eq)]
    same, different = run(workloads, Settings(repeats=2))
    assert [len(entry.runs) for entry in same.measurements] == [2, 2] and not same.has_fault
    assert different.has_fault and different.subject.note == "the output differs from that of second"


def test_cold_workload_starts_a_process_for_each_run(tmp_path):
    def record_process():
        (tmp_path / str(os.getpid())).touch(exist_ok=False)

    (result,) = run([Workload("cold", {"only": lambda: record_process}, is_cold=True)], Settings(repeats=2))
    assert (result.subject.status, len(result.subject.runs), len(list(tmp_path.iterdir()))) == ("ok", 2, 2)


@pytest.fixture
def create_worker(request):
    def create(name):
        request.addfinalizer((process := Worker(name, 3, avx2=False)).terminate)
        return process

    return create


def test_workers_get_equal_threads_and_no_blas_override(create_worker, monkeypatch):
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Prescott")
    variables = create_worker("sklearn").call(120, lambda: dict(os.environ))
    assert "OPENBLAS_CORETYPE" not in variables and variables["OMP_NUM_THREADS"] == "3"
    assert create_environment("auto", 3, avx2=True)["NUMBA_CPU_NAME"] == "haswell"
    assert os.environ["OPENBLAS_CORETYPE"] == "Prescott"


def test_worker_keeps_its_session_when_its_memory_grows(create_worker):
    process = create_worker("large")
    process_id = process.call(120, os.getpid)
    process.call(
        120, worker.open_session, partial(worker.Session, lambda: np.ones(350_000_000, np.uint8).max)
    )
    process.call(120, time.sleep, 1.1)  # the interval of loky's memory check
    assert process.call(120, os.getpid) == process_id


def test_library_that_cannot_load_is_tried_once(create_worker, tmp_path):
    def create_session():
        (tmp_path / "attempt").touch(exist_ok=False)
        raise ImportError("no GPU support")

    process = create_worker("broken")
    for _ in range(2):
        with pytest.raises(ImportError, match="no GPU support"):
            process.open_session("broken", 120, create_session)


def test_worker_can_spawn_a_process(create_worker):
    def spawn_process():
        (child := multiprocessing.get_context("spawn").Process(target=int)).start()
        child.join()
        return child.exitcode

    assert create_worker("parent").call(120, spawn_process) == 0


def test_worker_imports_anyknn_from_another_checkout(tmp_path):
    (tmp_path / "anyknn").mkdir()
    (tmp_path / "anyknn" / "__init__.py").write_text("from .index import Index")
    (tmp_path / "anyknn" / "index.py").write_text("def Index(*_, **__): raise KeyError('other checkout')")
    case = Case("small", generate_small_data, contenders=["numpy", f"numpy@{tmp_path}"])
    (result,) = run([case], Settings(repeats=1))
    assert [entry.note for entry in result.measurements] == ["", "KeyError: 'other checkout'"]
    with pytest.raises(ValueError, match="not a checkout"):
        create_contender(f"numpy@{tmp_path / 'anyknn'}")

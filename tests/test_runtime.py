"""The thread pool, and the limits on cores and memory."""

import threading
import weakref

import numpy as np
import pytest

from anyknn.backends.runtime import resources, threads


def test_an_error_in_one_task_stops_the_others():
    started = []

    def fail(task):
        started.append(task)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        threads.run_tasks(fail, range(1000), 4)
    assert len(started) <= 4


def test_an_error_in_a_worker_reaches_the_caller():
    barrier, caller = threading.Barrier(2), threading.current_thread()

    def fail_in_worker(_):
        barrier.wait(60)
        if threading.current_thread() is not caller:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        threads.run_tasks(fail_in_worker, range(2), 2)


@pytest.mark.parametrize("startable_count", [0, 2])
def test_every_task_runs_when_threads_cannot_start(startable_count, monkeypatch):
    start_thread, started = threading.Thread.start, []

    def start_or_fail(thread):
        if len(started) == startable_count:
            raise RuntimeError("can't start new thread")
        started.append(thread)
        start_thread(thread)

    barrier = threading.Barrier(startable_count + 1)

    def make_array(task):
        barrier.wait(60)  # keeps the workers busy, so that the pool tries to start more
        return np.array(task)

    threads._get_pool.cache_clear()
    monkeypatch.setattr(threading.Thread, "start", start_or_fail)
    results = threads.run_tasks(make_array, range(30), 8)
    assert results == list(range(30))
    if not startable_count:  # no queued job keeps the results alive
        reference = weakref.ref(results[0])
        del results
        assert reference() is None


def test_thread_count_follows_omp_num_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert [threads.resolve_thread_count(n_jobs) for n_jobs in (None, -1, 3)] == [1, 1, 3]


GIB = 1 << 30
CGROUP_LAYOUTS = {
    "v2, limits on an ancestor": (
        "0::/slurm/job_7/step_0\n",
        {
            "slurm/job_7/cpu.max": "250000 100000",
            "slurm/job_7/memory.max": GIB,
            "slurm/job_7/step_0/cpu.max": "max 100000",
            "slurm/job_7/step_0/memory.max": "max",
            "slurm/job_8/cpu.max": "100000 100000",
        },
    ),
    "v2, the tightest of several": (
        "0::/system.slice/knn:1.service\n",
        {
            "cpu.max": "800000 100000",
            "system.slice/memory.max": 2 * GIB,
            "system.slice/knn:1.service/cpu.max": "30000 10000",
            "system.slice/knn:1.service/memory.high": GIB,
        },
    ),
    "v2, container": ("0::/\n", {"cpu.max": "300000 100000", "memory.max": GIB}),
    "v1, nested": (
        "5:memory:/slurm/job_7\n3:cpu,cpuacct:/batch\n2:cpuset:/other\n0::/\n",
        {
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
            "cpu/batch/cpu.cfs_quota_us": 300000,
            "cpu/batch/cpu.cfs_period_us": 100000,
            "cpu/other/cpu.cfs_quota_us": 100000,
            "cpu/other/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": 2**63 - 4096,
            "memory/slurm/job_7/memory.limit_in_bytes": GIB,
        },
    ),
    "v1, container mounted at the root": (
        "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
        {
            "cpu/cpu.cfs_quota_us": 300000,
            "cpu/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": GIB,
        },
    ),
}


@pytest.fixture
def cgroup_mount(tmp_path, monkeypatch):
    """An empty cgroup file system, on a machine with 64 cores."""
    monkeypatch.setattr(resources, "CGROUP_MOUNT", tmp_path)
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for name in ("_get_cgroup_core_limits", "_get_total_memory"):
        monkeypatch.setattr(resources, name, getattr(resources, name).__wrapped__)
    return tmp_path


@pytest.mark.parametrize("layout", CGROUP_LAYOUTS)
def test_cgroup_limits_apply(layout, cgroup_mount):
    membership, files = CGROUP_LAYOUTS[layout]
    for name, contents in {"membership": membership.strip(), **files}.items():
        (cgroup_mount / name).parent.mkdir(parents=True, exist_ok=True)
        (cgroup_mount / name).write_text(f"{contents}\n")
    assert threads.resolve_thread_count(None) == 3
    assert resources._get_total_memory() == GIB
    assert resources.get_available_memory() < GIB


def test_without_cgroups_every_core_is_used(cgroup_mount):
    assert threads.resolve_thread_count(None) == 64

"""The cores and memory that this process may use, under its affinity, cgroups and resource limits."""

import math
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
CGROUP_MOUNT = Path("/sys/fs/cgroup")
MIN_AVAILABLE_BYTES = 1 << 22  # a process at its limit should not fall to batches of one row


def _read_text(path: Path) -> str:
    """Return the file's contents, or "" if it is missing or unreadable."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directory of this process's cgroup and of each ancestor, since any of them may set a limit.

    A container may mount its own cgroup as the root. The deeper directories then do not exist.
    """
    for line in _read_text(CGROUP_MEMBERSHIP_FILE).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = CGROUP_MOUNT / controller if controllers else CGROUP_MOUNT  # cgroup v1, or v2
            cgroup = PurePosixPath(path.lstrip("/"))
            yield from (mount / ancestor for ancestor in (cgroup, *cgroup.parents))


def _read_limits(directory: Path, *names: str) -> list[int]:
    """Return the non-negative integers in these files. "max" and -1 mean unlimited, and are omitted."""
    return [int(word) for name in names for word in _read_text(directory / name).split() if word.isdigit()]


@cache
def _get_cgroup_core_limits() -> list[int]:
    quotas_and_periods = (
        _read_limits(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        for directory in _iter_cgroup_directories("cpu")
    )
    return [math.ceil(pair[0] / pair[1]) for pair in quotas_and_periods if len(pair) == 2]


def count_usable_cores() -> int:
    """Return the least of the CPU affinity, the cgroup CPU quotas and OMP_NUM_THREADS."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdigit() and int(requested) > 0:
        core_count = min(core_count, int(requested))
    return min([core_count, *_get_cgroup_core_limits()])


@cache
def _get_total_memory() -> int:
    import psutil

    cgroup_limits = (
        limit
        for directory in _iter_cgroup_directories("memory")
        for limit in _read_limits(directory, "memory.max", "memory.high", "memory.limit_in_bytes")
    )
    return min([psutil.virtual_memory().total, *cgroup_limits])


def get_available_memory() -> int:
    """Return the bytes this process may still allocate under the RAM, the cgroup limits and its rlimits."""
    import psutil

    process = psutil.Process()
    usage = process.memory_info()
    # File-backed pages do not count: the kernel reclaims them under memory pressure.
    free_bytes = [_get_total_memory() - (usage.rss - getattr(usage, "shared", 0))]
    if hasattr(usage, "data") and hasattr(psutil, "RLIMIT_AS"):
        for resource, used_bytes in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            if (limit := process.rlimit(resource)[0]) > 0:
                free_bytes.append(limit - used_bytes)
    return max(MIN_AVAILABLE_BYTES, min(free_bytes))

"""What a run did besides taking time: peak memory, compilation and the planner's choice."""

import ctypes
import gc
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class Footprint:
    peak_bytes: int | None = None
    has_compiled: bool = False
    """Whether Numba compiled or loaded a kernel, which invalidates a timing."""
    plan: tuple[str, str] | None = None


@contextmanager
def monitor_compiler(footprint: Footprint) -> Iterator[None]:
    if "numba" not in sys.modules:
        yield
        footprint.has_compiled = "numba" in sys.modules
        return
    from numba.core.event import install_recorder

    with install_recorder("numba:compiler_lock") as events:
        yield
    footprint.has_compiled = bool(events.buffer)


@contextmanager
def monitor_memory(footprint: Footprint) -> Iterator[None]:
    """Record peak resident memory above the current level: the high-water mark on Linux, else sampled."""
    gc.collect()
    if sys.platform == "linux":
        with suppress(AttributeError):  # freed memory that glibc retains would hide new allocations
            ctypes.CDLL(None).malloc_trim(0)
    process, stop_event = psutil.Process(), threading.Event()
    initial = peak = process.memory_info().rss

    def sample_memory() -> None:
        nonlocal peak
        while not stop_event.wait(0.005):
            peak = max(peak, process.memory_info().rss)

    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
        is_sampled = False
    except OSError:
        threading.Thread(target=sample_memory, daemon=True).start()
        is_sampled = True
    try:
        yield
    finally:
        stop_event.set()
    if not is_sampled:
        peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    footprint.peak_bytes = max(0, peak - initial)

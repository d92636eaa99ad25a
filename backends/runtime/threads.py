"""Short tasks on a shared thread pool.

Numba's own threading layers abort after a fork or under concurrent callers, and delay Ctrl-C. Kernels are
therefore serial and release the GIL, and this pool distributes them over the cores.
"""

import concurrent.futures
import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache
from numbers import Integral
from typing import Any, Generic, TypeVar

from .float_environment import use_default_float_environment
from .resources import count_usable_cores

with contextlib.suppress(RuntimeError):  # raised once the main thread has returned
    import concurrent.futures.thread

Task = TypeVar("Task")
Result = TypeVar("Result")
MAX_THREADS = 1024


@cache
def _get_pool() -> concurrent.futures.Executor:
    """Return the shared pool. Its threads start only on demand."""
    return concurrent.futures.ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="anyknn")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)


class _TaskQueue(Generic[Task, Result]):
    """The tasks of one `run_tasks` call.

    It tracks its workers itself: a `submit` that fails to start a thread returns no future, yet has queued
    its function, which another thread of the pool may then run.
    """

    def __init__(self, work: Callable[[Task], Result], tasks: list[Task]) -> None:
        self._work, self._pending = work, deque(enumerate(tasks))
        self._results: list[Any] = [None] * len(tasks)
        self._errors: list[BaseException] = []
        self._worker_locks: list[threading.Lock] = []

    def _drain(self) -> None:
        while True:
            try:
                index, task = self._pending.popleft()
            except IndexError:
                return
            self._results[index] = self._work(task)

    @use_default_float_environment
    def _run_worker(self) -> None:
        lock = threading.Lock()
        with lock:
            self._worker_locks.append(lock)
            try:
                self._drain()
            except BaseException as error:
                self._errors.append(error)
                self._pending.clear()

    def _start_workers(self, worker_count: int) -> None:
        try:
            for _ in range(worker_count):
                _get_pool().submit(self._run_worker)
        except RuntimeError:  # the interpreter is shutting down, or no thread can start
            _get_pool.cache_clear()  # its queue would keep this call's results alive

    def run(self, worker_count: int) -> list[Result]:
        try:
            self._start_workers(worker_count)
            self._drain()
        finally:
            self._pending.clear()  # after an error or Ctrl-C, the workers stop at the end of their task
        for lock in self._worker_locks:  # a worker that starts later finds no task
            lock.acquire()
        if self._errors:
            raise self._errors[0]
        return self._results


@use_default_float_environment
def run_tasks(work: Callable[[Task], Result], tasks: Iterable[Task], threads: int) -> list[Result]:
    """Return `work(task)` for every task, in order, computed on up to `threads` threads.

    The calling thread is one of them, and runs every task if no other thread can start.
    """
    tasks = list(tasks)
    if threads == 1 or len(tasks) <= 1:
        return [work(task) for task in tasks]
    return _TaskQueue(work, tasks).run(min(threads, len(tasks)) - 1)


def split_range(count: int, size: int) -> list[slice]:
    """Return consecutive slices of at most `size` (and at least 1) that cover range(count)."""
    size = max(1, int(size))
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def resolve_thread_count(n_jobs: int | None) -> int:
    """Return the threads for `n_jobs`: None or -1 is every usable core, -2 one fewer, and so on."""
    if n_jobs is not None:
        if not isinstance(n_jobs, Integral):
            raise TypeError(f"n_jobs must be an integer or None, not {type(n_jobs).__name__}")
        if n_jobs == 0:
            raise ValueError("n_jobs cannot be 0; use None for all cores")
        if n_jobs > 0:
            return min(int(n_jobs), MAX_THREADS)
    return max(1, min(count_usable_cores(), MAX_THREADS) + 1 + int(n_jobs or -1))

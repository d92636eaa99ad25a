"""The code that runs in a worker process. A worker outlives cases, so that imports are paid once."""

import gc
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from importlib import import_module, metadata
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from . import gpu
from .case import BACKENDS, Data, Job, Timing
from .contenders import Anyknn, Query, create_contender
from .footprint import Footprint, monitor_compiler, monitor_memory

MIN_RUN_SECONDS = 0.02
"""A shorter run is repeated for this long, and the fastest repetition counts."""
_WARMUP_ROWS, _WARMUP_QUERIES = 2048, 64
_MIN_TRIAL_SECONDS = 0.1
_DISTRIBUTIONS = {"sklearnex": "scikit-learn-intelex"}  # whose __version__ is a placeholder
_session: Any = None


class Run(NamedTuple):
    timing: Timing
    footprint: Footprint
    output: Any


class Session:
    """Times one function. `setup` is not timed, and returns the function."""

    is_on_gpu, software = False, ""

    def __init__(self, setup: Callable[[], Callable[[], Any]]) -> None:
        self.function = setup()

    def time_call(self, function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
        """Return the seconds and the result of a call. This is the only timer of all benchmarks."""
        if self.is_on_gpu:
            gpu.synchronize()
        start = perf_counter()
        result = function(*arguments)
        if self.is_on_gpu:
            gpu.synchronize()
        return perf_counter() - start, result

    def run(self, is_first: bool) -> Run:
        """Make one timed run. The first also records the peak memory and the plan."""
        footprint = self.footprint = Footprint()
        with ExitStack() as monitors:
            if is_first and not self.is_on_gpu:
                monitors.enter_context(monitor_memory(footprint))
            self.prepare()
            monitors.enter_context(monitor_compiler(footprint))
            deadline = perf_counter() + MIN_RUN_SECONDS
            timing, output = self.run_once()
            while not is_first and perf_counter() < deadline:
                timing = min(timing, self.run_once()[0], key=lambda each: each.total)
        return Run(timing, footprint, self.extract_output(output))

    def extrapolate(self, max_seconds: float) -> float | None:
        return None

    def prepare(self) -> None:
        """Do untimed work whose memory counts."""

    def run_once(self) -> tuple[Timing, Any]:
        seconds, output = self.time_call(self.function)
        return Timing(seconds), output

    def extract_output(self, output: Any) -> Any:
        return output


class SearchSession(Session):
    """Times one contender on one `Case`."""

    def __init__(
        self, name: str, load_data: Callable[[], Data], sample: np.ndarray, job: Job, splits_build: bool
    ) -> None:
        self.contender: Any = _get_contender(name)
        self.sample, self.is_on_gpu = sample, job.device != "cpu"
        import_module(self.contender.module)  # before CuPy, since some must load their CUDA libraries first
        self.is_anyknn, self.is_auto = isinstance(self.contender, Anyknn), name.partition("@")[0] == "auto"
        convert = gpu.download if job.device == "gpu-from-host" else self.contender.convert
        arrays: list[Any] = [None if array is None else convert(array) for array in load_data()]
        self.X, queries = arrays
        self.points = self.X if queries is None else queries
        self.queries = queries if self.is_anyknn else self.points
        self.excludes_self = queries is None and not self.is_anyknn
        self.job, self.splits_build = job._replace(k=job.k + self.excludes_self), splits_build
        self.built_query: Query | None = None
        contenders = [self.contender]
        if self.is_auto and not self.is_on_gpu:  # it stays on NumPy for a small search
            contenders = [each for each in map(Anyknn, BACKENDS[1:]) if not each.find_skip_reason(job)]
        for contender in contenders:
            query = contender.build(self.X[: max(_WARMUP_ROWS, 2 * self.job.k)], self.job)
            query(self.points[:_WARMUP_QUERIES])
        self.software, self.footprint = _describe_software(self.contender.module), Footprint()

    def extrapolate(self, max_seconds: float) -> float | None:
        """Time growing subsets of the queries, and return the predicted total if it exceeds `max_seconds`."""
        query_count = len(self.points)
        if query_count < 1024 or self.job.timed != "search" or not self.contender.is_extrapolated:
            return None
        build_seconds, query = self.time_call(self.contender.build, self.X, self.job)
        query(self.points[:1])  # some libraries build on first use
        size, previous_size, previous_seconds = 2048 if self.is_on_gpu else 32, 0, 0.0
        while size <= query_count // 8:
            subset = self.points[:size]
            if self.is_on_gpu:
                query(subset)  # kernels may be compiled for each shape
            else:
                subset = np.ascontiguousarray(self.points[:: query_count // size][:size])
            with monitor_compiler(footprint := Footprint()):
                seconds = self.time_call(query, subset)[0]
            if footprint.has_compiled or build_seconds + seconds * query_count / size < max_seconds:
                break
            # The slope excludes the fixed cost of a call.
            total = build_seconds + (seconds - previous_seconds) * query_count / (size - previous_size)
            if total > max_seconds and seconds > (_MIN_TRIAL_SECONDS if previous_size else max_seconds):
                return total
            size, previous_size, previous_seconds = 4 * size, size, seconds
        return None

    def prepare(self) -> None:
        if self.job.timed != "search" and self.built_query is None:
            self.built_query = self.contender.build(self.X, self.job)
            self.run_once()

    def _record_plan(self) -> None:
        # An older checkout has no last_plan.
        if self.is_auto and (plan := getattr(self.contender.get_index(), "last_plan", None)):
            self.footprint.plan = plan.backend, plan.reason

    def run_once(self) -> tuple[Timing, Any]:
        if self.built_query and self.job.timed == "single":
            batches = np.split(self.points, len(self.points))
            seconds, results = self.time_call(list, map(self.built_query, batches))
            columns = [[batch[0] for batch in column] for column in zip(*results, strict=True)]
            return Timing(seconds / len(batches)), columns
        if self.built_query:
            seconds, output = self.time_call(self.built_query, self.queries)
            return Timing(seconds), output
        build_seconds, query = self.time_call(self.contender.build, self.X, self.job)
        query_seconds, output = self.time_call(query, self.queries)
        total = build_seconds + query_seconds
        self._record_plan()
        if not self.is_anyknn:
            return Timing(total, build_seconds), output
        if not self.splits_build:
            return Timing(total), output
        del output
        # An Index builds on first use, so its build time is what a second query does not repeat.
        query_seconds, output = self.time_call(query, self.queries)
        return Timing(total, max(build_seconds, total - query_seconds)), output

    def extract_output(self, output: Any) -> tuple[list[np.ndarray] | None, list[np.ndarray]]:
        """Return the distances (for anyknn only) and the indices of the sampled queries."""

        def select_sample(array: Any, dtype: type | None = None) -> list[np.ndarray]:
            rows = gpu.download(array, self.sample) if self.is_on_gpu else [array[i] for i in self.sample]
            return [np.array(row, dtype, ndmin=1) for row in rows]

        self._record_plan()
        indices = select_sample(output[1], np.int64)
        if self.excludes_self:
            stop = self.job.k - 1 if self.job.radius is None else None
            indices = [row[row != index][:stop] for index, row in zip(self.sample, indices, strict=True)]
        return select_sample(output[0]) if self.is_anyknn and output[0] is not None else None, indices


_get_contender = cache(create_contender)


@cache
def _describe_software(module: str) -> str:
    from threadpoolctl import threadpool_info

    try:
        version = metadata.version(_DISTRIBUTIONS.get(module, module))
    except metadata.PackageNotFoundError:
        version = getattr(sys.modules.get(module), "__version__", "")
    libraries = {
        " ".join(str(pool.get(key) or "") for key in ("internal_api", "version", "architecture")).strip()
        for pool in threadpool_info()
        if pool["user_api"] == "blas"
    }
    return f"{module} {version}".strip() + "; BLAS loaded: " + ", ".join(sorted(libraries))


def initialize_process(checkout: str) -> None:
    """Prepare a new worker. With `checkout`, everything but this package is imported from that directory."""
    from joblib.externals.loky import process_executor

    # loky replaces a worker whose memory has grown by 300 MB, which would discard the session.
    process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize
    multiprocessing.set_start_method("spawn", force=True)  # a child, such as Dask's, cannot inherit "loky"
    os.dup2(2, 1)  # keeps the libraries' messages out of the report
    if checkout:
        for name in list(sys.modules):
            if name.partition(".")[0] == "anyknn" and not name.startswith(__package__):
                del sys.modules[name]
        sys.path.insert(0, os.path.abspath(checkout))
        import_module("anyknn")
        del sys.path[0]


def open_session(create_session: Callable[[], Session]) -> str:
    global _session
    _session = create_session()
    return _session.software


def call_session(method: str, *arguments: Any) -> Any:
    return getattr(_session, method)(*arguments)


def close_session() -> None:
    global _session
    contender, _session = _session.contender if _session.is_on_gpu else None, None
    gc.collect()
    if contender:
        contender.release_memory()
        gpu.release_memory()


def call_until_idle(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function`, then wait for thread pools to stop spinning, which would slow the next contender."""
    result = function(*arguments)
    for _ in range(200):
        start = time.process_time()
        time.sleep(0.005)
        if time.process_time() - start < 0.001:
            break
    return result

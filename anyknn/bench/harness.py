"""Running benchmarks: the contenders alternate, each in its own process, and every output is checked."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ..backends.metrics import resolve_metric
from ..backends.runtime.threads import resolve_thread_count
from ..core.memory import check_result_fits
from ..index import Index
from . import gpu, worker
from .case import BACKENDS, Case, Data, Job, Measurement, Result, Settings, Shape, Workload
from .contenders import CPU_PEERS, Anyknn, create_contender
from .oracle import GpuOracle, Oracle, sample_queries
from .processes import Worker, has_avx2

SETUP_TIMEOUT, GPU_SETUP_TIMEOUT = 600, 120
"""Seconds for imports, loading the data and compilation."""
_MIN_FIRST_RUN_SECONDS = 0.25  # a shorter first run mostly measures cold caches, and is discarded
_MAX_COMPILING_RUNS = 3
# Economical runs: the limits on a contender's time over the leader's, and on its total seconds.
_MAX_START_RATIO, _MAX_REPEAT_RATIO, _MAX_REPEAT_SECONDS = 4.0, 1.5, 4.0


def run(cases: Iterable[Case | Workload], settings: Settings | None = None) -> Iterator[Result]:
    """Time every contender on every case.

    Parameters
    ----------
    cases : iterable of Case or Workload
        What to time.
    settings : Settings, optional
        The repeats and the timeout.

    Yields
    ------
    Result
        The measurements of each case, when it finishes.

    Examples
    --------
    >>> from anyknn.bench import Case, datasets, run
    >>> case = Case("points", lambda: datasets.generate("uniform", 2000, 3, 100), contenders=["numpy"])
    >>> [result.measurements[0].wrong_share for result in run([case])]
    [0.0]
    """
    settings = settings or Settings()
    with ExitStack() as cleanup:
        get_worker = cache(lambda *key: cleanup.enter_context(Worker(*key)))
        for case in cases:
            with tempfile.TemporaryDirectory(prefix="anyknn-bench-") as directory:
                if isinstance(case, Workload):
                    result = _prepare_workload(case, settings, get_worker).run()
                else:
                    result = _prepare_search(case, settings, get_worker, Path(directory, "data.npz")).run()
            yield result


@dataclass
class _Runner:
    """Fills in the measurements of one result."""

    result: Result
    settings: Settings
    sessions: dict[str, tuple[Worker, Callable[[], worker.Session]]]
    """Each contender's worker, and the function that creates its session there."""
    check_output: Callable[[Measurement, Any], None]
    is_on_gpu: bool = False
    is_cold: bool = False

    def run(self) -> Result:
        # GPU contenders do not alternate, so that only one holds device memory at a time.
        entries = [entry for entry in self.result.measurements if entry.status == "ok"]
        for group in [[entry] for entry in entries] if self.is_on_gpu else [entries]:
            for turn in range(self.settings.repeats):
                for entry in group:
                    with self._record_failure(entry):
                        if turn == 0 and not self.is_cold:
                            self._start(entry)
                        if entry.status == "ok" and len(entry.runs) <= turn and self._should_repeat(entry):
                            entry.runs.append(self._run_once(entry).timing)
            for entry in group:
                with self._record_failure(entry) as process:
                    if process.is_running:
                        process.call(self.settings.timeout + 10, worker.close_session)
                    if isinstance(self.result.case, Workload):  # whose setup may have changed the process
                        process.terminate()
        return self.result

    @contextmanager
    def _record_failure(self, entry: Measurement) -> Iterator[Worker]:
        process = self.sessions[entry.contender][0]
        try:
            yield process
        except Exception as error:
            process.terminate()  # it may hang, or have lost its CUDA context
            entry.status = "timed out" if isinstance(error, TimeoutError) else "failed"
            if isinstance(error, ImportError) and not entry.is_anyknn:
                entry.status = "missing"
            entry.note = f"{type(error).__name__}: {error}".strip()

    def _start(self, entry: Measurement) -> None:
        """Open the session, and make the run that measures memory."""
        (process, create_session), timeout = self.sessions[entry.contender], self.settings.timeout
        setup_timeout = GPU_SETUP_TIMEOUT if self.is_on_gpu else SETUP_TIMEOUT
        entry.software = process.open_session(entry.contender, setup_timeout, create_session)
        max_seconds = min(timeout, max(0.5, _MAX_START_RATIO * self._get_time_to_beat(entry)))
        if seconds := process.call(timeout, worker.call_session, "extrapolate", max_seconds):
            entry.status, entry.note = "too slow", f"about {seconds:,.1f} s, extrapolated from a subset"
            return
        timing, footprint, _ = self._run_once(entry, is_first=True)
        entry.peak_bytes, entry.plan = footprint.peak_bytes, footprint.plan
        # The first run of "auto" includes planning, and that of a workload or on a GPU may compile.
        is_warm = self.result.job and not self.is_on_gpu and not entry.contender.startswith("auto")
        if is_warm and timing.total > _MIN_FIRST_RUN_SECONDS:
            entry.runs.append(timing)

    def _run_once(self, entry: Measurement, is_first: bool = False) -> worker.Run:
        (process, create_session), timeout = self.sessions[entry.contender], self.settings.timeout
        if entry.is_anyknn and not self.settings.economical:
            timeout *= 2  # to time the build separately, the queries run twice
        if self.is_cold:
            process.terminate()
            process.open_session(entry.contender, SETUP_TIMEOUT, create_session)
        for _ in range(_MAX_COMPILING_RUNS):  # the warm-up may not reach every kernel
            outcome = process.call(timeout, worker.call_session, "run", is_first or self.is_cold)
            if self.is_cold or not outcome.footprint.has_compiled:
                break
        self.check_output(entry, outcome.output)
        return outcome

    def _get_time_to_beat(self, entry: Measurement) -> float:
        """Peers are compared with peers, and backends with backends. The subject always runs."""
        if not self.settings.economical or entry is self.result.subject:
            return np.inf
        others = [each for each in self.result.measurements if each.is_anyknn == entry.is_anyknn]
        return min(each.seconds for each in others if each.contender != "auto" or not entry.runs)

    def _should_repeat(self, entry: Measurement) -> bool:
        if not self.settings.economical or not entry.runs:
            return True
        is_behind = entry.seconds > max(0.03, _MAX_REPEAT_RATIO * self._get_time_to_beat(entry))
        return not is_behind and sum(timing.total for timing in entry.runs) < _MAX_REPEAT_SECONDS


def _prepare_workload(workload: Workload, settings: Settings, get_worker: Callable[..., Worker]) -> _Runner:
    entries = [Measurement(name, is_anyknn=index == 0) for index, name in enumerate(workload.contenders)]
    subject, outputs, is_equivalent = entries[0], {}, workload.is_equivalent

    def check_output(entry: Measurement, output: Any) -> None:
        outputs[entry.contender], entry.note = output, output if isinstance(output, str) else ""
        is_comparable = entry is not subject and subject.status == "ok"
        if is_equivalent and is_comparable and not is_equivalent(outputs[subject.contender], output):
            subject.status, subject.note = "wrong", f"the output differs from that of {entry.contender}"

    sessions: dict[str, Any] = {
        name: (get_worker(f"workload {name}", resolve_thread_count(None)), partial(worker.Session, setup))
        for name, setup in workload.contenders.items()
    }
    return _Runner(Result(workload, entries), settings, sessions, check_output, is_cold=workload.is_cold)


def _prepare_search(case: Case, settings: Settings, get_worker: Callable[..., Worker], path: Path) -> _Runner:
    contenders = {name: create_contender(name) for name in case.contenders or [*BACKENDS, *CPU_PEERS]}
    is_on_gpu = case.device != "cpu"
    X, queries = map(gpu.download, case.data()) if is_on_gpu else case.data()
    job = _validate_case(case, X, queries)
    X, queries = np.asarray(X), None if queries is None else np.asarray(queries)
    query_count = len(X if queries is None else queries)
    sample = sample_queries(query_count, X, job)
    if case.radius == "kth":
        job = job._replace(radius=Oracle(X, queries, sample, job).get_median_radius())
    if is_on_gpu:
        gpu.release_memory()
    else:
        np.savez(path, *([X] if queries is None else [X, queries]))
    oracle: Any = (GpuOracle if is_on_gpu else Oracle)(X, queries, sample, job)

    def check_output(entry: Measurement, output: Any) -> None:
        distances, indices = output
        if distances is not None or not entry.is_anyknn:  # otherwise they are predictions
            entry.wrong_share = max(entry.wrong_share or 0.0, oracle.compute_wrong_share(indices))
        if entry.is_anyknn and (fault := oracle.find_fault(distances, indices)):
            entry.status, entry.note = "wrong", fault

    result = Result(case, [], job, Shape(len(X), X.shape[1], query_count, X.dtype.name, len(sample)))
    arguments = case.data if is_on_gpu else partial(_load_arrays, path), sample, job, not settings.economical
    sessions: dict[str, Any] = {}
    for name, contender in contenders.items():
        is_anyknn = isinstance(contender, Anyknn) and "@" not in name
        result.measurements.append(
            Measurement(name, is_anyknn, *contender.find_skip_reason(job) or ("ok", ""))
        )
        # A library's GPU contenders share a process, so that it initializes CUDA once.
        key = f"{contender.module}-gpu" if is_on_gpu and "@" not in name else name
        sessions[name] = (
            get_worker(key, job.threads, case.avx2),
            partial(worker.SearchSession, name, *arguments),
        )
    return _Runner(result, settings, sessions, check_output, is_on_gpu)


def _validate_case(case: Case, X: Any, queries: Any) -> Job:
    metric = resolve_metric(case.metric, case.p)
    if case.avx2 and not has_avx2():
        raise ValueError("avx2=True requires a processor with AVX2")
    if queries is None and case.timed == "single":
        raise ValueError("timed='single' requires queries, got a self-query")
    if not (query_count := len(X if queries is None else queries)) or not len(X):
        raise ValueError("a benchmark requires at least one row and one query")
    radius = None if case.radius is None or case.radius == "kth" else float(case.radius)
    if radius is None:
        check_result_fits(16 * query_count * case.k, None, "use fewer queries or a smaller k")
    if case.device == "cpu":  # GpuOracle runs a search of its own
        index = Index(X, case.metric, case.p, "numpy", copy=False)
        next(index.query_batches(queries, case.k if radius is None else None, radius=radius, batch_size=1))
    return Job(
        case.k, metric.name, metric.p, radius, resolve_thread_count(case.threads), case.timed, case.device
    )


def _load_arrays(path: Path) -> Data:
    with np.load(path) as archive:
        return archive["arr_0"], archive.get("arr_1")

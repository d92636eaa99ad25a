"""Benchmark definitions and results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from ..backends.registry import NAMES

BACKENDS = ("auto", *NAMES)
Data = tuple[Any, Any]
"""Rows and queries. `queries=None` is a self-query."""
Timed = Literal["search", "queries", "single"]
Device = Literal["cpu", "gpu", "gpu-from-host"]
Status = Literal["ok", "missing", "unsupported", "failed", "timed out", "too slow", "wrong"]


@dataclass(frozen=True)
class Case:
    """A neighbour search to time.

    Parameters
    ----------
    name : str
        The label in reports.
    data : callable
        Returns `(rows, queries)`, where `queries=None` is a self-query. It is called when the case runs.
    k : int
        The number of neighbours.
    metric : str
        "euclidean", "sqeuclidean", "manhattan", "chebyshev", "minkowski", "cosine" or "inner_product".
    p : float
        The order of the Minkowski metric.
    radius : float or "kth", optional
        Makes it a radius search. "kth" is the median distance to the k-th neighbour.
    contenders : sequence of str, optional
        Defaults to every backend and CPU peer. The ratio refers to the first anyknn contender.
    threads : int, optional
        Threads for each contender. Defaults to every core.
    avx2 : bool
        Restricts the contenders to AVX2.
    timed : {"search", "queries", "single"}
        Build plus query, a batch of queries on a built index, or one query per call on a built index.
    series : str
        Cases of one series differ only in shape, and are plotted together.
    device : {"cpu", "gpu", "gpu-from-host"}
        Except with "cpu", `data` returns the same CuPy arrays in every process that calls it.
        "gpu-from-host" passes them to the contenders as NumPy arrays, so that transfers are timed.
    """

    name: str
    data: Callable[[], Data]
    k: int = 10
    metric: str = "euclidean"
    p: float = 2
    radius: float | Literal["kth"] | None = None
    contenders: Sequence[str] | None = None
    threads: int | None = None
    avx2: bool = False
    timed: Timed = "search"
    series: str = ""
    device: Device = "cpu"


@dataclass(frozen=True)
class Workload:
    """Functions to time against each other, for jobs other than a search.

    Parameters
    ----------
    name : str
        The label in reports.
    contenders : mapping of str to callable
        Each contender's setup function, which runs untimed in its worker and returns the function to time.
        The ratio refers to the first. An output of type str is reported as a note.
    is_equivalent : callable, optional
        Given the outputs of the first contender and of another, returns whether they agree.
    is_cold : bool
        Starts a new worker for each run, and counts compilation.
    """

    name: str
    contenders: Mapping[str, Callable[[], Callable[[], Any]]]
    is_equivalent: Callable[[Any, Any], bool] | None = None
    is_cold: bool = False


@dataclass(frozen=True)
class Settings:
    """How long to measure.

    Parameters
    ----------
    repeats : int
        Timed runs of each contender.
    timeout : float
        The limit for one run, in seconds.
    economical : bool
        Stops slow contenders early, and does not time anyknn's build and query separately.
    """

    repeats: int = 3
    timeout: float = 60.0
    economical: bool = False

    def __post_init__(self) -> None:
        if self.repeats < 1:
            raise ValueError(f"repeats must be at least 1, got {self.repeats}")
        if not 0 < self.timeout <= 1e6:
            raise ValueError(f"timeout must be above 0 and at most 1e6 seconds, got {self.timeout}")


class Job(NamedTuple):
    """The validated parameters of a `Case`, with the metric under its canonical name."""

    k: int
    metric: str = "euclidean"
    p: float = 2
    radius: float | None = None
    threads: int = 1
    timed: Timed = "search"
    device: Device = "cpu"


class Shape(NamedTuple):
    """The data of a `Case`."""

    rows: int
    columns: int
    queries: int
    dtype: str
    queries_checked: int


class Timing(NamedTuple):
    """The seconds of one run, and those of its index build if measured."""

    total: float
    build: float | None = None


@dataclass
class Measurement:
    """One contender's runs.

    Attributes
    ----------
    contender : str
        The contender's name.
    is_anyknn : bool
        False for a peer.
    status, note : str
        "ok", or the reason that there is no time, and its details.
    runs : list of Timing
        The timed runs.
    peak_bytes : int or None
        Peak resident memory beyond the input, the result included.
    wrong_share : float or None
        The fraction of checked neighbours that are wrong.
    software : str
        The versions of the library and its BLAS.
    plan : tuple of str, or None
        The backend that "auto" selected, and the reason.
    """

    contender: str
    is_anyknn: bool = False
    status: Status = "ok"
    note: str = ""
    runs: list[Timing] = field(default_factory=list)
    peak_bytes: int | None = None
    wrong_share: float | None = None
    software: str = ""
    plan: tuple[str, str] | None = None

    @property
    def best(self) -> Timing | None:
        """The fastest run, if the status is "ok"."""
        return min(self.runs, key=lambda run: run.total) if self.runs and self.status == "ok" else None

    @property
    def seconds(self) -> float:
        """The time of `best`, or infinity."""
        return self.best.total if self.best else np.inf

    @property
    def spread(self) -> float | None:
        """The slowest run's time over the fastest's, minus 1."""
        if not self.best or len(self.runs) < 2:
            return None
        return max(run.total for run in self.runs) / self.seconds - 1


@dataclass
class Result:
    """The measurements of one case.

    Attributes
    ----------
    case : Case or Workload
        What was timed.
    measurements : list of Measurement
        One per contender.
    job, shape : Job, Shape
        The search parameters and the size of the data. None for a `Workload`.
    """

    case: Case | Workload
    measurements: list[Measurement]
    job: Job | None = None
    shape: Shape | None = None

    @property
    def subject(self) -> Measurement | None:
        """The first anyknn contender."""
        return next((entry for entry in self.measurements if entry.is_anyknn), None)

    @property
    def baseline(self) -> Measurement | None:
        """The fastest peer or, in a case without peers, the fastest of anyknn's other contenders."""
        peers = [entry for entry in self.measurements if not entry.is_anyknn]
        return _find_fastest(peers or [entry for entry in self.measurements if entry is not self.subject])

    @property
    def fastest_backend(self) -> Measurement | None:
        """The fastest backend other than "auto"."""
        return _find_fastest([entry for entry in self.measurements if entry.contender in NAMES])

    @property
    def plan(self) -> tuple[str | None, str]:
        """The backend that "auto" selected, and the reason."""
        return next((entry.plan for entry in self.measurements if entry.plan), (None, ""))

    @property
    def ratio(self) -> float | None:
        """The time of `baseline` over that of `subject`."""
        if self.baseline and self.subject and self.subject.best:
            return self.baseline.seconds / self.subject.seconds
        return None

    @property
    def has_fault(self) -> bool:
        """Whether anyknn failed or returned a wrong result, or timed out on a GPU."""
        faults = ["failed", "wrong", *(["timed out"] if self.job and self.job.device != "cpu" else [])]
        return any(entry.is_anyknn and entry.status in faults for entry in self.measurements)


def _find_fastest(entries: list[Measurement]) -> Measurement | None:
    return min((entry for entry in entries if entry.best), key=lambda entry: entry.seconds, default=None)

"""The adapter interface, anyknn's own adapters, and the lookup by name.

Adapters import their library on first use, in the worker. anyknn is no exception, since a worker may load
it from another checkout.
"""

import pkgutil
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from .case import BACKENDS, Job, Status

Query = Callable[[Any], Sequence[Any]]
EUCLIDEAN_METRICS = ("euclidean", "sqeuclidean", "cosine")
NORM_METRICS = (*EUCLIDEAN_METRICS, "manhattan", "chebyshev", "minkowski")
METRICS = (*NORM_METRICS, "inner_product")
CLASS_COUNT = 5

# Each family starts with its likeliest winner, whose time is the cutoff for the others.
CPU_PEERS = {
    "faiss": "Faiss",
    "intelex": "Intelex",
    "sklearn": "ScikitLearn",
    "torch": "Torch",
    "nanoflann": "Nanoflann",
    "pykdtree": "Pykdtree",
    "intelex-tree": "IntelexTree",
    "scipy": "SciPy",
    "sklearn-tree": "ScikitLearnTree",
}
GPU_TREE_PEERS = {"cupy-knn": "CupyKnn", "jztree": "Jztree", "cupy-kdtree": "CupyKdTree"}
GPU_BRUTE_PEERS = {
    "certex": "Certex",
    "flashlib": "FlashLib",
    "cuvs": "Cuvs",
    "faiss-gpu": "FaissGpu",
    "torch-addmm": "TorchAddmm",
    "torch-cdist": "TorchCdist",
}
_CLASS_PATHS = {
    "cupy-predict": f"{__name__}:Classifier",
    **{name: f"{__package__}.cpu_peers:{adapter}" for name, adapter in CPU_PEERS.items()},
    **{
        name: f"{__package__}.gpu_peers:{adapter}"
        for name, adapter in (GPU_TREE_PEERS | GPU_BRUTE_PEERS).items()
    },
}


class Contender(ABC):
    """The adapter for one library. Subclass it, and name the subclass as "module:Class".

    Attributes
    ----------
    module : str
        The top-level module that must be installed.
    metrics : collection of str
        The supported metrics.
    supports_radius : bool
        Whether the library has a radius search.
    is_extrapolated : bool
        Whether a subset of the queries may be timed to predict a timeout.
    """

    module: str
    metrics: Collection[str] = NORM_METRICS
    supports_radius = True
    is_extrapolated = True

    def find_skip_reason(self, job: Job) -> tuple[Status, str] | None:
        """Check that the library can run a job.

        Parameters
        ----------
        job : Job
            The search parameters.

        Returns
        -------
        tuple of str, or None
            The status "missing" or "unsupported" and a message, or None if it can run.
        """
        if find_spec(self.module) is None:
            return "missing", f"{self.module} is not installed"
        if job.metric not in self.metrics or job.p < 1:
            return "unsupported", f"does not support metric={job.metric!r} with p={job.p:g}"
        if job.radius is not None and not self.supports_radius:
            return "unsupported", "does not support radius search"
        return None

    def convert(self, rows: Any) -> Any:
        """Convert rows or queries for the library. This is not timed.

        Parameters
        ----------
        rows : array of shape (n_rows, n_columns)
            The case's data.

        Returns
        -------
        array
            The data in the type that the library computes in.
        """
        return np.ascontiguousarray(rows, np.float64 if rows.dtype.itemsize > 4 else np.float32)

    @abstractmethod
    def build(self, X: Any, job: Job) -> Query:
        """Build an index.

        Parameters
        ----------
        X : array of shape (n_rows, n_columns)
            The converted rows.
        job : Job
            The search parameters: `k`, `metric`, `p`, `radius` and `threads`.

        Returns
        -------
        callable
            Maps queries to `(distances, indices)`, with one row per query. Only the indices are checked.
        """

    def release_memory(self) -> None:  # noqa: B027 (optional hook)
        """Return cached GPU memory to the driver after a case."""


class Anyknn(Contender):
    module = "anyknn"

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self.is_extrapolated = backend != "auto"  # which may select another backend for fewer queries

    def find_skip_reason(self, job: Job) -> tuple[Status, str] | None:
        probes: dict[Status, Job] = {"missing": Job(1), "unsupported": job}
        for status, probe in probes.items():
            try:
                self._create_index(np.ones((1, 1)), probe)
            except (ImportError, RuntimeError, ValueError) as error:
                return status, str(error)
        return None

    def convert(self, rows: Any) -> Any:
        return rows

    def build(self, X: Any, job: Job) -> Query:
        index = self._create_index(X, job)
        self.get_index = weakref.ref(index)  # a strong reference would add to the next run's memory
        if job.radius is None:
            return lambda queries: index.query(queries, job.k)
        return lambda queries: index.query_radius(queries, job.radius)

    def _create_index(self, X: Any, job: Job) -> Any:
        from anyknn import Index

        return Index(X, job.metric, job.p, self.backend, job.threads, copy=False)


class Classifier(Anyknn):
    """`KNeighborsClassifier.predict` on the GPU. Row i has label `i % CLASS_COUNT`."""

    def __init__(self) -> None:
        super().__init__("cupy")

    def build(self, X: Any, job: Job) -> Query:
        import cupy

        from anyknn import KNeighborsClassifier

        model = KNeighborsClassifier(job.k, backend=self.backend).fit(X, cupy.arange(len(X)) % CLASS_COUNT)
        return lambda queries: (None, model.predict(queries))


def create_contender(name: str) -> Contender:
    """Return the adapter for a built-in name or "module:Class". "@DIRECTORY" names another checkout."""
    backend, _, checkout = name.partition("@")
    if checkout and not Path(checkout, "anyknn", "__init__.py").exists():
        raise ValueError(f"{checkout} is not a checkout of anyknn")
    if backend in BACKENDS:
        return Anyknn(backend)
    if name not in _CLASS_PATHS and ":" not in name:
        raise ValueError(f"unknown contender {name!r}; choose from {', '.join([*BACKENDS, *_CLASS_PATHS])}")
    try:
        return pkgutil.resolve_name(_CLASS_PATHS.get(name, name))()
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot load contender {name!r}: {error}") from error

"""What a backend is given and what it must return.

Backends see only validated input: finite values, 1 <= k <= n_rows, at least one query, and no dense zero
vector on the host under cosine. They return the metric's distances, ordered by (distance, row index).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .metrics import BaseMetric, Metric, is_sparse
from .ops import DeviceOps

STORED_DTYPES = tuple(map(np.dtype, ["uint8", "int8", "uint16", "int16", "float16", "float32", "float64"]))
MAX_ROWS = 2**30
"""The most rows in one searcher, so that 32-bit row indices suffice. An index splits larger sets."""
NEIGHBOR_BYTES = 16
"""One distance and one index."""


class Dataset(NamedTuple):
    """Rows or queries."""

    values: np.ndarray
    """C-contiguous and aligned, in native byte order and one of STORED_DTYPES. Never written to.

    A backend that supports them may instead get a CSR matrix, or a device array from its own `adopt`.
    """
    magnitude: float
    """An upper bound on the absolute values."""

    @property
    def on_device(self) -> bool:
        """Whether `values` is a device array."""
        return not isinstance(self.values, np.ndarray) and not is_sparse(self.values)

    def take(self, selection: slice | np.ndarray) -> "Dataset":
        """Select rows.

        Parameters
        ----------
        selection : slice or ndarray of int
            A device array supports only slices.

        Returns
        -------
        Dataset
        """
        return Dataset(self.values[selection], self.magnitude)


class KnnResult(NamedTuple):
    """The nearest rows of each query."""

    distances: np.ndarray
    """(n_queries, k) float64."""
    indices: np.ndarray
    """(n_queries, k) int64."""


PreparedQuery = Callable[[], KnnResult | None]
"""Searches for the current contents of a query buffer. It overwrites its last result, or returns None.

The caller ensures the default floating-point environment.
"""


class RangeResult(NamedTuple):
    """The rows within a radius. Those of query i are at offsets[i]:offsets[i + 1], nearest first."""

    distances: np.ndarray
    indices: np.ndarray
    offsets: np.ndarray


class Problem(NamedTuple):
    """The properties of a search that determine its cost."""

    n_rows: int
    n_columns: int
    n_queries: int
    k: int
    metric: Any
    """One that the backend supports, so a `Metric` for any backend with kernels."""
    itemsize: int
    threads: int
    on_device: bool = False
    """Whether the data is already on a GPU."""
    visited_row_count: float | None = None
    """How many rows a pruning search reads per query, once a probe has measured it."""
    stored_value_count: int | None = None
    """Set if the rows are sparse."""


class Cost(NamedTuple):
    """Estimated seconds."""

    startup: float
    """Paid once per process: imports and loading compiled code. Zero once paid."""
    build: float
    """Paid once per index."""
    query: float
    best_case_query: float | None = None
    """The value of `query` on the most favourable data. Set only if `Backend.probe` can measure it."""

    @property
    def total(self) -> float:
        """The sum of `startup`, `build` and `query`."""
        return self.startup + self.build + self.query


class Plan(NamedTuple):
    """The planner's choice for a search.

    Attributes
    ----------
    backend, reason : str
        The selected backend, and why it was selected.
    costs : dict of str to float
        The estimated seconds of each backend that was considered, startup and build included.
    """

    backend: str
    reason: str
    costs: dict[str, float]

    def __str__(self) -> str:
        return f"{self.backend}: {self.reason}"


class StartupFailure(NamedTuple):
    """Why a backend did not start."""

    reason: str
    is_fault: bool = False
    """Whether it should have worked, so that falling back deserves a warning."""


class Searcher(ABC):
    """A backend's structures over one set of rows. It is thread-safe."""

    @abstractmethod
    def search_knn(self, queries: Dataset, k: int) -> KnnResult:
        """Find the k nearest rows of each query.

        Parameters
        ----------
        queries : Dataset
        k : int

        Returns
        -------
        KnnResult
        """

    @abstractmethod
    def search_range(self, queries: Dataset, radii: np.ndarray) -> RangeResult:
        """Find the rows at distance <= radii[i] from query i.

        Parameters
        ----------
        queries : Dataset
        radii : ndarray of float64, of shape (n_queries,)

        Returns
        -------
        RangeResult
        """

    def compute_pairwise(self, queries: Dataset) -> np.ndarray:
        """Compute the distance matrix. Required only if `Backend.supports_pairwise`.

        Parameters
        ----------
        queries : Dataset

        Returns
        -------
        ndarray of shape (n_queries, n_rows)
        """
        raise NotImplementedError

    def prepare_query(self, query: Dataset, k: int) -> PreparedQuery | None:
        """Set up repeated calls of `search_knn` on one query buffer, for one thread at a time.

        Parameters
        ----------
        query : Dataset
            One float64 row, which the caller overwrites between calls.
        k : int

        Returns
        -------
        PreparedQuery or None
        """
        return None

    def search_knn_on_device(
        self, queries: Dataset, k: int, first_self_index: int | None
    ) -> KnnResult | None:
        """Run `search_knn` with the final result on the queries' device: inner products are not negated.

        Parameters
        ----------
        queries : Dataset
        k : int
        first_self_index : int or None
            If set, query i excludes row `first_self_index + i`.

        Returns
        -------
        KnnResult or None
            None if the result has to be merged on the host.
        """
        return None

    def search_range_on_device(
        self, queries: Dataset, radii: np.ndarray, first_self_index: int | None
    ) -> RangeResult | None:
        """Run `search_range` as `search_knn_on_device` runs `search_knn`.

        Parameters
        ----------
        queries : Dataset
        radii : ndarray of float64, of shape (n_queries,)
        first_self_index : int or None

        Returns
        -------
        RangeResult or None
            Only `offsets` is on the host.
        """
        return None

    def compute_pairwise_on_device(self, queries: Dataset) -> Any:
        """Run `compute_pairwise` as `search_knn_on_device` runs `search_knn`.

        Parameters
        ----------
        queries : Dataset

        Returns
        -------
        device array of shape (n_queries, n_rows), or None
        """
        return None


class Backend(ABC):
    """A search method. Its module is cheap to import: heavy libraries load in `start` and `build`."""

    name: str
    supports_pairwise = True
    dlpack_device_types: tuple[int, ...] = ()
    """The DLPack codes of the device memory that it searches. Empty if it runs on the CPU."""
    is_optional = False
    """Whether "auto" excludes it for the rest of the process after any error, and uses another."""
    is_default = False
    """Whether it runs without a comparison of costs when its own cost is negligible."""

    def check_support(self, metric: BaseMetric, is_sparse: bool, is_pairwise: bool) -> str | None:
        """Check whether the backend can run a search on this machine.

        Parameters
        ----------
        metric : BaseMetric
        is_sparse : bool
            Whether the rows are a CSR matrix.
        is_pairwise : bool
            Whether the whole distance matrix is requested.

        Returns
        -------
        str or None
            The reason if it cannot.
        """
        if is_pairwise and not self.supports_pairwise:
            return "it prunes rows, so it does not support pairwise distances"
        if is_sparse:
            return "it does not support sparse input"
        if not isinstance(metric, Metric):
            return f"it does not support metric={metric.name!r}, which has no filter; use backend='numpy'"
        return self.get_unsupported_reason(metric) or self.get_unavailable_reason()

    def get_unsupported_reason(self, metric: Metric) -> str | None:
        """Check a native metric on dense rows.

        Parameters
        ----------
        metric : Metric

        Returns
        -------
        str or None
            The reason if the backend does not support it.
        """
        return None

    def get_unavailable_reason(self) -> str | None:
        """Check for the backend's libraries and drivers, without loading them.

        Returns
        -------
        str or None
            What is missing.
        """
        return None

    def configure(self, device_indices: tuple[int, ...], memory_limit: int | None = None) -> "Backend":
        """Bind the backend to an index's resources.

        Parameters
        ----------
        device_indices : tuple of int
            Empty for the current device.
        memory_limit : int, optional
            Bytes of host memory.

        Returns
        -------
        Backend
        """
        return self

    def start(self, metric: Any) -> StartupFailure | None:
        """Load what `build` needs. Only the first call may be slow.

        Parameters
        ----------
        metric : BaseMetric
            One that the backend supports.

        Returns
        -------
        StartupFailure or None
        """
        return None

    def adopt(self, data: Any) -> Any:
        """Wrap another library's array that is on the configured device. Needs `dlpack_device_types`.

        Parameters
        ----------
        data : 2-D array that supports DLPack

        Returns
        -------
        device array
            See `gpu.device_array.DeviceArray` for its interface.
        """
        raise NotImplementedError

    def get_ops(self) -> DeviceOps | None:
        """Return the estimators' operations on the one configured device, after `start`.

        Returns
        -------
        DeviceOps or None
            The same object for the same device. None if the backend has none.
        """
        return None

    def get_device_indices(self) -> tuple[int, ...]:
        """Return the devices that `build` would use now.

        Returns
        -------
        tuple of int
            Empty if the backend runs on the CPU.
        """
        return ()

    def describe(self) -> str:
        """Describe the libraries and hardware in use. This may load heavy libraries.

        Returns
        -------
        str
        """
        return ""

    @abstractmethod
    def estimate_cost(self, problem: Problem) -> Cost:
        """Estimate the time of a search.

        Parameters
        ----------
        problem : Problem

        Returns
        -------
        Cost
        """

    def probe(self, rows: Dataset, queries: Dataset, problem: Problem) -> float:
        """Measure `Problem.visited_row_count` on a sample. Required only if `Cost.best_case_query` is set.

        Parameters
        ----------
        rows, queries : Dataset
        problem : Problem

        Returns
        -------
        float
        """
        raise NotImplementedError

    @abstractmethod
    def build(self, rows: Dataset, metric: Any, threads: int) -> Searcher:
        """Build the structures that search `rows`.

        Parameters
        ----------
        rows : Dataset
        metric : BaseMetric
            One that the backend supports.
        threads : int

        Returns
        -------
        Searcher
        """

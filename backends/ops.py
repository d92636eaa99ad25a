"""The estimators' arithmetic, as a backend provides it for its device.

`anyknn.preprocessing` defines each result, and an implementation must give the same bits. Rows are device
arrays as `Backend.adopt` returns them. The other arrays on the device are C-contiguous buffers of the
backend's own array library, which implements the array API.
"""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

RUN_LENGTH = 256
"""The rows per partial sum of a column. Changing it changes the last bits of scale="standard"."""
MIN_INVERTIBLE_DISTANCE = 1e-100


class Neighbors(NamedTuple):
    """The voters of each query, nearest first."""

    indices: Any
    """(n_queries, k) int64, each a valid index of a training row."""
    weights: Any = None
    """(n_queries, k) float64, or None for one vote each."""


class DeviceOps(ABC):
    """Operations on one device. A failed allocation raises MemoryError."""

    template: Any
    """A buffer, for converting other arrays to buffers."""

    @abstractmethod
    def activate(self) -> AbstractContextManager[None]:
        """Return the context that arithmetic on buffers needs. It synchronizes on exit."""

    @abstractmethod
    def get_free_bytes(self) -> int:
        """Return the device memory that can be allocated."""

    @abstractmethod
    def load_rows(self, rows: Any, thread_count: int) -> Any:
        """Upload a C-contiguous NumPy matrix of one of STORED_DTYPES, or wrap a matrix on this device."""

    @abstractmethod
    def own_rows(self, rows: Any) -> Any:
        """Return `rows` as an array whose deletion returns its memory to the driver."""

    @abstractmethod
    def download(self, buffer: Any, thread_count: int = 1) -> np.ndarray:
        """Copy a buffer to the host. Needs `activate`."""

    @abstractmethod
    def compute_column_bounds(self, rows: Any) -> np.ndarray:
        """Return each column's minimum and maximum, with shape (2, n_columns). NaN may be skipped."""

    @abstractmethod
    def sum_deviations(self, rows: Any, center: np.ndarray, unit: np.ndarray | None) -> np.ndarray:
        """Return the column sums of x - center, or of ((x - center) / unit) ** 2, in runs of RUN_LENGTH."""

    @abstractmethod
    def scale_rows(self, rows: Any, offset: np.ndarray, spread: np.ndarray, weights: np.ndarray) -> Any:
        """Return the float64 rows (x - offset) / spread * weights."""

    @abstractmethod
    def compute_weights(
        self, indices: Any, distances: Any, sample_weights: Any, codes: Any, class_weights: Any
    ) -> Any:
        """Return the product of each neighbour's inverse distance, class weight and sample weight.

        A factor that is None is omitted. `sample_weights` and `codes` have a value per training row. The
        result is None if all of some query's weights are 0. Needs `activate`, as do the methods below.
        """

    @abstractmethod
    def predict_codes(self, neighbors: Neighbors, codes: Any, class_count: int, prefers_nearest: bool) -> Any:
        """Return each query's winning class. `codes` is each training row's class, as int8 or int32."""

    @abstractmethod
    def compute_probabilities(self, neighbors: Neighbors, codes: Any, class_count: int) -> Any:
        """Return each class's fraction of the vote, with shape (n_queries, class_count)."""

    @abstractmethod
    def average_targets(self, neighbors: Neighbors, targets: Any) -> Any:
        """Return each query's mean of float32 or float64 `targets`, of shape (n_rows[, n_outputs])."""

"""Which of an estimator's arrays a backend's `DeviceOps` process, and moving those to its device."""

import os

import numpy as np

from ..backends.base import STORED_DTYPES
from ..backends.metrics import BaseMetric
from ..backends.ops import DeviceOps
from ..core.arrays import Array
from ..core.context import SearchContext
from ..core.devices import find_device_backend, parse_devices
from ..core.memory import parse_limit
from ..core.validation import check_table
from ..preprocessing.device import passes_self_test
from .parameters import LocalSearchParameters


class Placement:
    """An array on a GPU is processed there. A host array is uploaded if the estimator names one GPU.

    Where a method returns None, the array's own library does the work.
    """

    def __init__(self, estimator: LocalSearchParameters, metric: BaseMetric, is_sparse: bool) -> None:
        device_indices = None if estimator.device is None else parse_devices(estimator.device)
        limit = parse_limit(estimator.memory_limit)
        self.context = SearchContext(
            metric, estimator.backend, estimator.n_jobs, limit, device_indices, is_sparse
        )
        self._process_id = os.getpid()
        self.training_ops: DeviceOps | None = None
        """The operations of the device that holds the scaled training rows, if they were loaded."""

    def select_training_ops(self, rows: Array, is_scaled: bool) -> DeviceOps | None:
        """Host rows may take half of the free memory. The index needs the rest, and can stream other rows."""
        ops = self._find_ops(rows)
        if ops is None or not isinstance(rows, np.ndarray):
            return ops
        if not _is_uploadable(rows) and rows.nbytes > self.context.memory.get_row_budget(rows.nbytes):
            return None  # a mapped file, whose conversion would not fit on the host
        return ops if rows.nbytes + 8 * rows.size * is_scaled <= ops.get_free_bytes() // 2 else None

    def select_ops(self, rows: Array | None) -> DeviceOps | None:
        """Select for queries or added rows. Host arrays go only to the device of the training rows."""
        if rows is None:  # in a forked child, the index reports that the GPU cannot be used
            return self.training_ops if os.getpid() == self._process_id else None
        if not isinstance(rows, np.ndarray):
            return self._find_ops(rows)
        return self.training_ops if self.training_ops and self._find_ops(rows) is self.training_ops else None

    def load_rows(self, ops: DeviceOps, rows: Array, name: str) -> Array:
        """Return `rows` as a device array. Integers that no kernel reads are narrowed first, exactly."""
        thread_count = self.context.thread_count
        if isinstance(rows, np.ndarray) and not _is_uploadable(rows):
            rows = check_table(rows, name, thread_count).to_dataset().values
        return ops.load_rows(rows, thread_count)

    def _find_ops(self, rows: Array) -> DeviceOps | None:
        if isinstance(rows, np.ndarray) and rows.itemsize > 8:  # NumPy scales a long double in that precision
            return None
        try:
            backend = find_device_backend(rows, self.context)
            ops = backend and backend.get_ops()
            return ops if ops and passes_self_test(ops) else None
        except MemoryError:
            return None


def _is_uploadable(rows: np.ndarray) -> bool:
    return rows.dtype in STORED_DTYPES and rows.flags.c_contiguous

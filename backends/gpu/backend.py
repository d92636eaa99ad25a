"""The two GPU backends as the planner sees them. CuPy loads only when a device is about to be used."""

import ctypes
import os
import sys
from abc import abstractmethod
from functools import cache, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ..base import Backend, Cost, Dataset, Problem, Searcher, StartupFailure
from ..metrics import Metric
from ..ops import DeviceOps
from . import costs

if TYPE_CHECKING:
    from .device import Device
    from .device_array import DeviceArray
    from .sharding import BlockBuilder

NO_CUPY = (
    "CuPy is not installed; run `pip install 'anyknn[cuda13]'`, or 'anyknn[cuda12]' for a CUDA 12 driver"
)
NO_DRIVER = "no usable NVIDIA driver was found; install the driver, or start the container with `--gpus all`"
NO_DEVICE = "the NVIDIA driver finds no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
_device_bytes_by_process: dict[int, int] = {}
"""The memory of the smallest device in use, by the id of the process that initialized CUDA."""


@cache
def find_missing_software() -> str | None:
    """Check for CuPy and the NVIDIA driver, without initializing CUDA.

    Returns
    -------
    str or None
        What is missing, and how to install it.
    """
    if find_spec("cupy") is None:
        return NO_CUPY
    try:  # loading the library does not initialize CUDA, which is slow and would not survive a fork
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return NO_DRIVER
    return None


@cache
def _count_devices() -> int | str:
    """Return the number of devices, or why there is none."""
    from . import device

    try:
        return device.count_devices() or NO_DEVICE
    except ImportError as error:
        return f"CuPy cannot be imported; install the build for this driver's CUDA version ({error})"
    except RuntimeError as error:
        return NO_DEVICE if "cudaErrorNoDevice" in str(error) else f"{NO_DRIVER} ({error})"


class GpuBackend(Backend):
    """A backend whose CUDA kernels CuPy compiles.

    Parameters
    ----------
    device_indices : tuple of int, default=()
        The devices that share the rows. Empty for the current device.
    """

    dlpack_device_types = (2, 13)  # CUDA device memory and managed memory

    def __init__(self, device_indices: tuple[int, ...] = ()) -> None:
        self._device_indices = device_indices

    def configure(self, device_indices: tuple[int, ...], memory_limit: int | None = None) -> Backend:
        return type(self)(device_indices)

    def adopt(self, data: Any) -> "DeviceArray":
        from .device import get_device
        from .device_array import DeviceArray

        return DeviceArray.adopt(get_device(self._device_indices[0]), data)

    def get_ops(self) -> DeviceOps:
        from .device import get_device
        from .ops import get_ops

        return get_ops(get_device(self._device_indices[0]))

    def get_device_indices(self) -> tuple[int, ...]:
        from .device import get_current_index

        return self._device_indices or (get_current_index(),)

    def get_unavailable_reason(self) -> str | None:
        return find_missing_software()

    def start(self, metric: Metric) -> StartupFailure | None:
        process_id = os.getpid()
        if _device_bytes_by_process and process_id not in _device_bytes_by_process:
            return StartupFailure("CUDA does not survive a fork; start processes with the 'spawn' method")
        count = find_missing_software() or _count_devices()
        if isinstance(count, str):
            return StartupFailure(count)
        from .device import get_device

        for index in self.get_device_indices():
            if index >= count:
                return StartupFailure(f"there is no GPU {index}: the devices are numbered 0 to {count - 1}")
            try:
                size = get_device(index).total_bytes
                _device_bytes_by_process[process_id] = min(
                    size, _device_bytes_by_process.get(process_id, size)
                )
                if fault := self._find_fault(get_device(index), metric):
                    return StartupFailure(f"GPU {index} {fault}", is_fault=True)
            except (MemoryError, RuntimeError) as error:
                return StartupFailure(f"GPU {index} could not be started ({error})", is_fault=True)
        return None

    def describe(self) -> str:
        count = find_missing_software() or _count_devices()
        if isinstance(count, str):
            return count
        from .device import get_device, import_cupy

        devices = map(get_device, range(count))
        listed = ", ".join(f"{each.index}: {each.name} ({each.total_bytes / 1e9:.0f} GB)" for each in devices)
        return f"CuPy {import_cupy().__version__}; {listed}"

    def estimate_cost(self, problem: Problem) -> Cost:
        total_rows, column_count, query_count, k = problem[:4]
        row_count, row_bytes = total_rows / max(1, len(self._device_indices)), column_count * problem.itemsize
        build, query = self._estimate_seconds(problem, row_count)
        if not problem.on_device:
            build += row_count * row_bytes / costs.TRANSFER_BYTES_PER_SECOND
            query += query_count * (row_bytes + 16 * k) / costs.TRANSFER_BYTES_PER_SECOND
        if not _device_bytes_by_process:
            return Cost(costs.STARTUP_SECONDS, build, query)
        is_streamed = row_count * (row_bytes + 2 * column_count) > min(_device_bytes_by_process.values())
        return Cost(0.0, 0.0, build + query) if is_streamed else Cost(0.0, build, query)

    def build(self, rows: Dataset, metric: Metric, threads: int) -> Searcher:
        from .device import get_device
        from .sharding import GpuSearcher

        devices = map(get_device, self.get_device_indices())
        builders = [self._make_builder(each, metric, rows.values.shape[1], threads) for each in devices]
        return GpuSearcher(rows, metric, threads, builders)

    @abstractmethod
    def _find_fault(self, device: "Device", metric: Metric) -> str | None: ...

    @abstractmethod
    def _estimate_seconds(self, problem: Problem, row_count: float) -> tuple[float, float]: ...

    @abstractmethod
    def _make_builder(
        self, device: "Device", metric: Metric, column_count: int, threads: int
    ) -> "BlockBuilder": ...


class CupyBackend(GpuBackend):
    """Brute force on GPUs."""

    name = "cupy"
    _estimate_seconds = staticmethod(costs.estimate_brute_force)

    def _find_fault(self, device: "Device", metric: Metric) -> str | None:
        from .self_test import find_filter_fault

        # Tensor-core filters go first, so that a crash which destroys the context fails the last test too.
        self._make_builder(device, metric, costs.MIN_TENSOR_COLUMNS, 1)
        return find_filter_fault(device, metric.metric_type)

    def _make_builder(
        self, device: "Device", metric: Metric, column_count: int, threads: int
    ) -> "BlockBuilder":
        from .brute import cascade
        from .self_test import find_filter_fault
        from .sharding import BlockBuilder

        filters = cascade.select_filters(
            device, metric, column_count, lambda each: not find_filter_fault(device, metric.metric_type, each)
        )
        build = partial(cascade.BruteBlock, device, metric=metric, thread_count=threads, filters=filters)
        return BlockBuilder(device, filters[0].get_row_bytes(column_count), build)


class CupyTreeBackend(GpuBackend):
    """A tree on GPUs."""

    name = "cupy_tree"
    supports_pairwise = False
    _estimate_seconds = staticmethod(costs.estimate_tree)

    def get_unsupported_reason(self, metric: Metric) -> str | None:
        if metric.is_similarity:
            return "it does not support metric='inner_product', which is not a distance; use backend='cupy'"
        return f"it needs p >= 1, got p={metric.p}; use backend='cupy'" if metric.p < 1 else None

    def _find_fault(self, device: "Device", metric: Metric) -> str | None:
        from .self_test import find_tree_fault

        return find_tree_fault(device, metric.metric_type)

    def _make_builder(
        self, device: "Device", metric: Metric, column_count: int, threads: int
    ) -> "BlockBuilder":
        from .sharding import BlockBuilder
        from .tree import block

        build = partial(block.TreeBlock, device, metric=metric, thread_count=threads)
        return BlockBuilder(device, block.get_row_bytes(column_count), build)

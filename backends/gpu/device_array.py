"""Rows on a GPU, with as much of NumPy's interface as an index needs."""

import sys
from typing import Any

import numpy as np

from ..base import STORED_DTYPES
from ..runtime.batching import ceil_div
from .compile import THREADS, Module
from .device import Buffer, Device, Struct

VALUE_RANGE_MODULE = Module(("value_range",))


def get_type_code(buffer: Buffer) -> int:
    return STORED_DTYPES.index(buffer.dtype)


def describe_matrix(values: Buffer, lengths: Buffer | None = None) -> Struct:
    """Return the kernels' `Matrix`."""
    return Struct(values, lengths, get_type_code(values), *values.shape)


class MemoryOwner:
    """Returns its buffers to the driver, not only to CuPy's pool, when it is deleted."""

    device: Device

    def __del__(self) -> None:
        device = self.device
        vars(self).clear()
        if not sys.is_finalizing():
            device.release_memory()


class DeviceArray:
    """A matrix of one of STORED_DTYPES. It pickles as a NumPy array."""

    ndim = 2
    base = None

    def __init__(self, device: Device, buffer: Buffer) -> None:
        self.device, self.device_index, self.buffer = device, device.index, buffer
        self.shape, self.dtype, self.itemsize = buffer.shape, buffer.dtype, buffer.dtype.itemsize

    @staticmethod
    def adopt(device: Device, data: Any) -> "DeviceArray":
        """Wrap another library's array on `device`, without a copy where its layout and type allow."""
        with device.activate():
            buffer = device.import_dlpack(data)
            if buffer.dtype not in STORED_DTYPES:  # booleans and wide integers
                buffer = buffer.astype(np.uint8 if buffer.dtype.kind == "b" else np.float64)
            return DeviceArray(device, buffer)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "DeviceArray":
        if rows.step in (None, 1):
            return DeviceArray(self.device, self.buffer[rows])
        with self.device.activate():
            return DeviceArray(self.device, self.buffer[rows].copy())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        with self.device.activate():
            return np.asarray(self.device.download(self.buffer), dtype)

    def __reduce__(self) -> Any:
        return np.asarray, (np.asarray(self),)

    def concatenate(self, *others: Any) -> "DeviceArray | None":
        """Return a copy with `others` appended, or None if they differ in device or type or do not fit."""
        if not all(is_on_device(other, self.device) and other.dtype == self.dtype for other in others):
            return None
        try:
            with self.device.activate():
                buffers = [self.buffer, *(other.buffer for other in others)]
                return OwnedDeviceArray(self.device, self.device.concatenate(buffers))
        except MemoryError:
            return None

    def compute_value_range(self) -> tuple[float, float]:
        """Return the minimum and the maximum. A NaN makes the maximum infinite."""
        device, size = self.device, self.shape[0] * self.shape[1]
        block_count = min(ceil_div(size, 16 * THREADS), 8 * device.multiprocessor_count)
        with device.activate():
            ranges = device.allocate((block_count, 2), np.float64)
            arguments = self.buffer, get_type_code(self.buffer), np.int64(size), ranges
            device.launch(VALUE_RANGE_MODULE, "compute_value_range", (block_count,), *arguments)
            minima, maxima = device.download(ranges).T
        return float(minima.min()), float(maxima.max())


class OwnedDeviceArray(DeviceArray, MemoryOwner):
    """Rows that anyknn allocated, as opposed to a view of the caller's."""


def is_on_device(values: Any, device: Device) -> bool:
    return isinstance(values, DeviceArray) and values.device is device


def copy_to_device(values: Any, device: Device, thread_count: int) -> Buffer:
    """Return `values` on the active `device`, copied only if they are elsewhere."""
    return values.buffer if is_on_device(values, device) else device.upload(np.asarray(values), thread_count)

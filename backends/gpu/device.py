"""One GPU: memory, transfers and kernel launches. Every CuPy call is in this module."""

import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from ..runtime.threads import run_tasks, split_range
from .compile import THREADS, Module

Buffer = Any
"""A C-contiguous CuPy array."""
STAGING_BYTES = 4 << 20
MAX_TRANSFER_THREADS = 12
MAX_CACHED_FRACTION = 1 / 256
"""Of a device's memory, what CuPy's pool may keep after an index is deleted, to serve repeated searches."""
_FORMAT_CHARACTERS = {int: "i", bool: "i", float: "d", np.float64: "d", np.int64: "q", np.float32: "f"}
_SCALAR_TYPES = {int: np.int32, bool: np.int32}  # CuPy would pass these as 64 and 8 bits


def import_cupy() -> Any:
    return import_module("cupy")


def count_devices() -> int:
    """Raises CuPy's error if the driver is missing or too old."""
    return import_cupy().cuda.runtime.getDeviceCount()


def get_current_index() -> int:
    return import_cupy().cuda.runtime.getDevice()


@cache
def _get_struct_dtype(size: int) -> np.dtype:
    return np.dtype([("bytes", np.uint8, size)])


class Struct:
    """A C struct that a kernel takes by value. It keeps the buffers that it points to alive.

    A field is a buffer or None (a pointer), an int, a float (a double), a NumPy scalar, or a `Struct`.
    """

    value: np.ndarray

    def __init__(self, *fields: Any) -> None:
        self._fields, layout, values = fields, "", []
        for field in fields:
            if character := _FORMAT_CHARACTERS.get(type(field)):
                layout += character
                values.append(field)
            elif type(field) is Struct:
                layout += f"0q{field.value.nbytes}s"
                values.append(field.value.tobytes())
            else:
                layout += "P"
                values.append(0 if field is None else field.data.ptr)
        packed = struct.pack(layout + "0q", *values)
        self.value = np.frombuffer(packed, _get_struct_dtype(len(packed)))


def _convert_argument(argument: Any) -> Any:
    if type(argument) is Struct:
        return argument.value
    if argument is None:
        return np.uint64(0)
    convert = _SCALAR_TYPES.get(type(argument))
    return convert(argument) if convert else argument


class Device:
    """Methods other than `activate` and `release_memory` expect this device to be the active one."""

    def __init__(self, index: int) -> None:
        self.index, self._cupy, self._process_id = index, import_cupy(), os.getpid()
        properties = self._cupy.cuda.runtime.getDeviceProperties(index)
        self.name: str = properties["name"].decode()
        self.total_bytes: int = properties["totalGlobalMem"]
        self.multiprocessor_count: int = properties["multiProcessorCount"]
        self.major_version: int = properties["major"]
        self.max_shared_bytes: int = properties["sharedMemPerBlockOptin"]
        self._modules: dict[Module, Any] = {}
        self._kernels: dict[tuple[Module, str], Any] = {}

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Work on this device's current stream, then synchronize, so that any stream may use the results."""
        with self._cupy.cuda.Device(self.index):
            try:
                yield
            finally:
                self._cupy.cuda.get_current_stream().synchronize()

    def get_free_bytes(self) -> int:
        return self._cupy.cuda.runtime.memGetInfo()[0] + self._cupy.get_default_memory_pool().free_bytes()

    def release_memory(self) -> None:
        """Return the pool's unused memory to the driver, where PyTorch and JAX can allocate it."""
        if os.getpid() != self._process_id:
            return
        with self._cupy.cuda.Device(self.index):
            pool = self._cupy.get_default_memory_pool()
            if pool.free_bytes() > self.total_bytes * MAX_CACHED_FRACTION:
                pool.free_all_blocks()

    def allocate(self, shape: int | tuple[int, ...], dtype: Any) -> Buffer:
        return self._cupy.empty(shape, dtype)

    def upload(self, values: np.ndarray, thread_count: int = 1) -> Buffer:
        """Copy a C-contiguous array. `cupy.asarray` would pin a host buffer of its full size."""
        buffer = self.allocate(values.shape, values.dtype)

        def upload_part(source: np.ndarray, target: Buffer, staging: np.ndarray, stream: Any) -> None:
            staging[...] = source
            target.set(staging, stream)
            stream.synchronize()

        if values.nbytes <= STAGING_BYTES:
            buffer.set(values)
        else:
            self._transfer_in_parts(values, buffer, upload_part, thread_count)
        return buffer

    def download(self, buffer: Buffer, thread_count: int = 1) -> np.ndarray:
        if buffer.nbytes <= STAGING_BYTES:
            return buffer.get()
        values = np.empty(buffer.shape, buffer.dtype)

        def download_part(target: np.ndarray, source: Buffer, staging: np.ndarray, stream: Any) -> None:
            target[...] = source.get(stream, out=staging)

        self._transfer_in_parts(values, buffer, download_part, thread_count)
        return values

    def _transfer_in_parts(
        self, values: np.ndarray, buffer: Buffer, transfer: Callable[..., None], thread_count: int
    ) -> None:
        """The driver stages pageable memory on one thread, which is several times slower than the bus."""
        cuda, values, buffer = self._cupy.cuda, values.reshape(-1), buffer.reshape(-1)
        cuda.get_current_stream().synchronize()

        def transfer_part(part: slice) -> None:
            cuda.Device(self.index).use()  # returning to device 0 afterwards would create a context there
            try:
                memory = cuda.alloc_pinned_memory(STAGING_BYTES)
            except RuntimeError:  # the host pins no more memory, and pageable memory is only slower
                memory = bytearray(STAGING_BYTES)
            staging = np.frombuffer(memory, values.dtype, part.stop - part.start)
            transfer(values[part], buffer[part], staging, cuda.Stream.ptds)

        parts = split_range(values.size, STAGING_BYTES // values.itemsize)
        run_tasks(transfer_part, parts, min(thread_count, MAX_TRANSFER_THREADS))

    def import_dlpack(self, data: Any) -> Buffer:
        """Share another library's array, or copy it if it is not contiguous."""
        return self._cupy.ascontiguousarray(self._cupy.from_dlpack(data))

    def concatenate(self, buffers: list[Buffer]) -> Buffer:
        return self._cupy.concatenate(buffers)

    def launch(
        self,
        module: Module,
        name: str,
        grid: tuple[int, ...],
        *arguments: Any,
        block_size: int = THREADS,
        shared_bytes: int = 0,
    ) -> None:
        """An int is passed as C's int, a float as a double, and None as a null pointer."""
        kernel = self._kernels.get((module, name)) or self._load_kernel(module, name)
        kernel(grid, (block_size,), tuple(map(_convert_argument, arguments)), shared_mem=shared_bytes)

    def _load_kernel(self, module: Module, name: str) -> Any:
        if module not in self._modules:
            self._modules[module] = self._cupy.RawModule(code=module.read_source(), options=module.options)
        kernel = self._modules[module].get_function(name)
        kernel.max_dynamic_shared_size_bytes = self.max_shared_bytes - kernel.shared_size_bytes
        self._kernels[module, name] = kernel
        return kernel


@cache
def get_device(index: int) -> Device:
    return Device(index)

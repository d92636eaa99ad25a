"""The CuPy calls of the harness. CuPy is imported on first use."""

from typing import Any

import numpy as np


def synchronize() -> None:
    """Wait for every stream of the device, those of other libraries included."""
    import cupy

    cupy.cuda.runtime.deviceSynchronize()


def download(array: Any, rows: np.ndarray | None = None) -> np.ndarray:
    """Copy any library's device array, or the given rows of it, to the host."""
    import cupy

    if isinstance(array, np.ndarray):
        return array if rows is None else array[rows]
    array = cupy.asarray(array)
    return cupy.asnumpy(array if rows is None else array[cupy.asarray(rows)])


def release_memory() -> None:
    import cupy

    cupy.get_default_memory_pool().free_all_blocks()


def get_free_bytes() -> int:
    import cupy

    return cupy.cuda.runtime.memGetInfo()[0]


def get_device_name() -> str:
    import cupy

    return cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())["name"].decode()

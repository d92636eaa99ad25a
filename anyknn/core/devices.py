"""Which GPUs an index uses, and whether a caller's array stays on its GPU."""

import os
import re
from numbers import Integral
from typing import Any

import numpy as np

from ..backends import registry
from ..backends.base import Backend
from ..backends.metrics import EUCLIDEAN
from .arrays import Array, get_dtype_name, is_array_api_array, lacks_float64, make_exportable, to_numpy
from .context import SearchContext
from .dispatcher import start_backend, warn_once
from .input_checks import EXACT_INTEGER_BOUND

Device = Any
"""A GPU's index, "cuda:1", a PyTorch or CuPy device, or a list of these."""
_DEVICE_NAME = re.compile(r"(?:cuda|gpu)(?::([0-9]+))?")
_DLPACK_CPU = 1


def parse_devices(device: Device) -> tuple[int, ...]:
    """Parse the `device` argument.

    Parameters
    ----------
    device : int, str, device object, or list of these

    Returns
    -------
    tuple of int
        The device indices. Empty for "cuda", which is the current device.
    """
    is_list = isinstance(device, list | tuple | range)
    indices = [_parse_device(each) for each in (device if is_list else [device])]
    if not indices or len(set(indices)) < len(indices) or (is_list and None in indices):
        raise ValueError(f"device must list one or more different devices by index, got {device!r}")
    return tuple(index for index in indices if index is not None)


def _parse_device(device: Device) -> int | None:
    if match := _DEVICE_NAME.fullmatch(str(device)):
        return int(match[1]) if match[1] else None
    index = device.id if type(device).__module__.startswith("cupy") else device
    if not isinstance(index, Integral) or isinstance(index, bool) or int(index) < 0:
        raise ValueError(f"device must be a GPU's number or a name such as 'cuda:0', got {device!r}")
    return int(index)


def adopt_device_array(data: Array, context: SearchContext) -> Array:
    """Wrap a matrix that is on a GPU, if a backend can search it there.

    Parameters
    ----------
    data : array-like
    context : SearchContext

    Returns
    -------
    device array, or `data` itself
    """
    try:
        if not is_array_api_array(data) or not (backend := find_device_backend(data, context)):
            return data
        adopted, dtype_name = backend.adopt(make_exportable(data)), get_dtype_name(data)
        if "int64" in dtype_name and max(map(abs, adopted.compute_value_range())) >= EXACT_INTEGER_BOUND:
            return data  # `adopt` may have rounded it, which the checks on the host detect
        return adopted
    except (BufferError, MemoryError):  # not exportable, or no memory for a contiguous copy
        return data


def find_device_backend(data: Array, context: SearchContext) -> Backend | None:
    """Find a backend for the GPU that holds a matrix, or for a NumPy matrix the one GPU that was requested.

    Parameters
    ----------
    data : array-like
    context : SearchContext

    Returns
    -------
    Backend or None
        It is started, and configured for that device.
    """
    if isinstance(data, np.ndarray):
        return _find_requested_backend(context) if data.size else None
    if not hasattr(type(data), "__dlpack_device__"):
        return None
    shape = getattr(data, "shape", ())
    if len(shape) != 2 or 0 in shape or "complex" in get_dtype_name(data):
        return None  # the checks on the host name the fault
    try:
        device_type, device_index = data.__dlpack_device__()
    except BufferError:  # sharded over several devices
        return None
    return None if device_type == _DLPACK_CPU else _find_backend(device_type, device_index, context)


def _find_requested_backend(context: SearchContext) -> Backend | None:
    """A failure is silent here: the index that needs the backend reports it."""
    indices, key = context.device_indices or (), (os.getpid(), _DLPACK_CPU, 0)
    if (context.backend == "auto" and context.device_indices is None) or len(indices) > 1:
        return None
    if key not in context.device_backends:
        backend = registry.get_backend(context.backend_names[0]).configure(indices)
        if (
            not backend.dlpack_device_types
            or backend.check_support(context.metric, context.is_sparse, False)
            or backend.start(context.metric)
        ):
            return None
        context.device_backends[key] = backend.configure(backend.get_device_indices())
    return context.device_backends[key]


def _find_backend(device_type: int, device_index: int, context: SearchContext) -> Backend | None:
    key = os.getpid(), device_type, device_index
    if key in context.device_backends:
        return context.device_backends[key]
    if context.is_sparse or not context.metric.is_native:
        return None
    for backend in map(registry.get_backend, context.backend_names):
        if device_type not in backend.dlpack_device_types:
            continue
        if (
            (reason := backend.get_unavailable_reason())
            and context.backend == "auto"
            and context.device_indices is None
        ):
            warn_once("host copy", f"the data is on a GPU, but the search runs on the CPU: {reason}")
        if backend.check_support(context.metric, False, False):
            continue
        backend = backend.configure((device_index,))
        if not start_backend(backend, context.metric, is_required=False):
            return None
        context.device_backends[key] = backend
        return backend
    return None


def move_to_float64_device(data: Array, backend: str) -> Array:
    """Move a matrix whose library has no float64 on its device to a library that has.

    Parameters
    ----------
    data : array-like
    backend : str
        The estimator's `backend` argument.

    Returns
    -------
    array
        `data` if it can hold float64. Otherwise a GPU backend's array on the same device, or NumPy's.
    """
    if not lacks_float64(data):
        return data
    context = SearchContext(EUCLIDEAN, backend, 1, None, None)
    adopted = adopt_device_array(data, context)
    if adopted is not data:
        (owner,) = context.device_backends.values()
        # The array's own arithmetic runs on the current device.
        if owner.configure(()).get_device_indices() == (adopted.device_index,):
            return adopted.buffer
    return to_numpy(data)

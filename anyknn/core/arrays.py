"""Converting the caller's arrays to NumPy, and results back to the caller's array type.

NumPy arrays, lists and DataFrames never import array-api-compat.
"""

import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import repeat
from operator import getitem
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..backends.base import RangeResult

Array = Any
"""A NumPy array, a list, a DataFrame, or an array of another library."""
_format_numpy_dtype = cache(str)  # NumPy takes microseconds, which a single device query would notice


def is_array_api_array(data: Array) -> bool:
    """Test for an array of another library, such as PyTorch, CuPy or JAX.

    Parameters
    ----------
    data : object

    Returns
    -------
    bool
    """
    data_type = type(data)
    if data_type is np.ndarray or isinstance(data, np.ndarray | np.generic):
        return False
    return hasattr(data_type, "__dlpack__") or hasattr(data_type, "__array_namespace__")


def get_namespace(data: Array) -> Any:
    """Return the array API functions for `data`.

    Parameters
    ----------
    data : object

    Returns
    -------
    module
        NumPy, unless `data` belongs to another library that implements the array API.
    """
    if type(data) is np.ndarray or not is_array_api_array(data):
        return np
    import array_api_compat

    return array_api_compat.array_namespace(data) if array_api_compat.is_array_api_obj(data) else np


def get_dtype_name(data: Array) -> str:
    """Return the name of an array's dtype, in any library.

    Parameters
    ----------
    data : object

    Returns
    -------
    str
        Empty if it has no dtype.
    """
    dtype = getattr(data, "dtype", "")
    return _format_numpy_dtype(dtype) if isinstance(dtype, np.dtype) else str(dtype)


def make_exportable(data: Array) -> Array:
    """Detach another library's array from its gradient, and convert it to a type that NumPy has.

    Parameters
    ----------
    data : array

    Returns
    -------
    array
        bfloat16 and float8 become float32.
    """
    if getattr(data, "requires_grad", False):
        data = data.detach()
    if hasattr(data, "resolve_neg"):  # DLPack ignores PyTorch's lazy negation, and NumPy rejects it
        data = data.resolve_conj().resolve_neg()
    dtype_name = get_dtype_name(data)
    if ("bfloat16" in dtype_name or "float8" in dtype_name) and (xp := get_namespace(data)) is not np:
        with _activate_device(data):
            return xp.astype(data, xp.float32)
    return data


def to_numpy(data: Array) -> np.ndarray:
    """Convert to a NumPy array, without a copy where possible.

    Parameters
    ----------
    data : array-like, or path of a .npy file
        A file is memory-mapped.

    Returns
    -------
    ndarray
    """
    if type(data) is np.ndarray:
        return data
    if isinstance(data, str | os.PathLike):
        return np.load(data, mmap_mode="r")
    if not is_array_api_array(data):
        return np.asanyarray(data)
    data = make_exportable(data)
    if get_namespace(data) is np and hasattr(data, "__array__"):  # Arrow's DLPack refuses text and nulls
        return np.asarray(data)
    import array_api_compat

    if array_api_compat.is_torch_array(data) or array_api_compat.is_cupy_array(data):
        return np.asarray(array_api_compat.to_device(data, "cpu"))  # older releases cannot by DLPack
    try:
        return np.from_dlpack(data, device="cpu")
    except (AttributeError, BufferError, TypeError, ValueError):  # no DLPack, or none that copies to the host
        return np.asarray(data)


def hide_memmap(array: Array) -> Array:
    """Make a memory-mapped array pickle by value.

    joblib follows `base` to an `np.memmap` and pickles its file name. The worker then reads whichever file
    has that name by then, and with wrong strides if the view is transposed or reversed.

    Parameters
    ----------
    array : object

    Returns
    -------
    object
        A zero-copy view of a memory-mapped array. Other input is unchanged.
    """
    base = array if isinstance(array, np.ndarray) else None
    while base is not None and not isinstance(base, np.memmap):
        base = getattr(base, "base", None)
    if base is None:
        return array
    return np.asarray(SimpleNamespace(__array_interface__=array.__array_interface__, owner=array))


def convert_like(result: Array, template: Array) -> Array:
    """Convert a result to the library and device of a template, in the widest type available there.

    Parameters
    ----------
    result : array
    template : object

    Returns
    -------
    array
        What the library cannot hold stays in NumPy: text, objects, and integers beyond its widest type.
    """
    if type(result) is np.ndarray and (type(template) is np.ndarray or not is_array_api_array(template)):
        return result
    return convert_all_like([result], template)[0]


def convert_all_like(results: Sequence[Array], template: Array) -> list[Array]:
    """Apply `convert_like` to several results, with at most one synchronization.

    Parameters
    ----------
    results : sequence of array
    template : object

    Returns
    -------
    list of array
    """
    device = getattr(template, "device", None)
    if device is not None and all(type(each) is type(template) and each.device == device for each in results):
        return list(results)
    xp = get_namespace(template)
    if xp is np:
        return [result if type(result) is np.ndarray else to_numpy(result) for result in results]
    import array_api_compat

    device, is_torch = _get_result_device(template), array_api_compat.is_torch_array(template)
    converted, borrowed = [], list[Array]()
    for result in results:
        result, is_supported = _narrow_dtype(result, xp, device)
        if is_supported and is_array_api_array(result) and get_namespace(result) is not xp:
            is_shareable = _is_on_same_device(result, template)
            with _activate_device(result):  # the export synchronizes with the current device's stream
                result = xp.from_dlpack(make_exportable(result)) if is_shareable else to_numpy(result)
            if is_shareable and is_torch:
                # PyTorch does not track which streams read another allocator's memory. Its pool could
                # reuse the buffer while work on a side stream is still queued.
                borrowed.append(result)
                result = borrowed[-1].clone()
        if is_supported and isinstance(result, np.ndarray):
            result = np.require(result, requirements=["C", "W"])
        converted.append(xp.asarray(result, device=device) if is_supported else result)
    if borrowed:  # the copies must finish before the buffers are released
        _synchronize_torch(device)
    return converted


def _synchronize_torch(device: Any) -> None:
    if device.type == "cuda":
        sys.modules["torch"].cuda.current_stream(device).synchronize()


def _narrow_dtype(result: Array, xp: Any, device: Any) -> tuple[Array, bool]:
    """Return `result` in a dtype that `xp` has on `device` and True, or else in NumPy and False."""
    if not isinstance(result.dtype, np.dtype):
        return result, True
    if result.dtype.kind not in "buif":
        return result, False
    if (dtype := _get_widest_dtype(xp, device, result.dtype)) == result.dtype:
        return result, True
    with _activate_device(result):
        narrowed = result.astype(dtype)
        if dtype.kind != "f" and (narrowed != result).any():
            return to_numpy(result), False
    return narrowed, True


def to_ragged(result: RangeResult, template: Array) -> tuple[np.ndarray, np.ndarray]:
    """Split a flat radius result by query.

    Parameters
    ----------
    result : RangeResult
    template : object
        As for `convert_like`.

    Returns
    -------
    distances, indices : ndarray of object, of shape (n_queries,)
    """
    offsets = result.offsets.tolist()
    distances, indices = (
        np.fromiter(map(getitem, repeat(flat), map(slice, offsets, offsets[1:])), object, len(offsets) - 1)
        for flat in convert_all_like(result[:2], template)
    )
    return distances, indices


def check_unmasked(values: Array, name: str) -> None:
    """Raise ValueError for a masked element, whose underlying value a conversion would expose.

    Parameters
    ----------
    values : object
    name : str
        The argument, for the error message.
    """
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        index = np.argwhere(np.atleast_1d(values.mask))[0, 0]
        raise ValueError(f"{name} has a masked value at index {index}; drop or fill the masked values")


def to_unmasked_numpy(values: Array, name: str) -> np.ndarray:
    """Convert an argument in which a missing value has no meaning.

    Parameters
    ----------
    values : array-like
    name : str
        The argument, for the error message.

    Returns
    -------
    ndarray
    """
    check_unmasked(values, name)
    return np.asarray(to_numpy(values))


def _get_result_device(template: Array) -> Any:
    """Return the device of `template`. A JAX sharding fits only some shapes, so it becomes a replication."""
    import array_api_compat

    device = array_api_compat.device(template)
    if not hasattr(device, "device_set"):
        return device
    from jax.sharding import NamedSharding, PartitionSpec

    if isinstance(device, NamedSharding):
        return NamedSharding(device.mesh, PartitionSpec())
    return min(device.device_set, key=lambda member: member.id)


def _activate_device(data: Array) -> AbstractContextManager[Any]:
    """Make a CuPy array's device current: CuPy computes on the current device, wherever the operand is."""
    import array_api_compat

    device = data.device if array_api_compat.is_cupy_array(data) else None
    return device if isinstance(device, AbstractContextManager) else nullcontext()


def _is_on_same_device(result: Array, template: Array) -> bool:
    try:
        return result.__dlpack_device__() == template.__dlpack_device__()
    except BufferError:  # sharded over several devices
        return False


def make_template(data: Array) -> Array | None:
    """Make a template for `convert_like` that does not keep `data` alive.

    Parameters
    ----------
    data : object

    Returns
    -------
    array or None
        None stands for NumPy.
    """
    return None if get_namespace(data) is np else convert_like(np.zeros(1, np.float32), data)


def lacks_float64(data: Array) -> bool:
    """Test whether an array's library has no float64 on the array's device.

    Parameters
    ----------
    data : object

    Returns
    -------
    bool
    """
    xp = get_namespace(data)
    if xp is np:
        return False
    import array_api_compat

    return _get_widest_dtype(xp, array_api_compat.device(data), np.dtype(np.float64)) != np.float64


def _get_widest_dtype(xp: Any, device: Any, dtype: np.dtype) -> np.dtype:
    """JAX has no 64-bit types unless they are enabled, and some devices have no float64."""
    if getattr(device, "type", None) == "cuda":  # PyTorch lists its dtypes by allocating a tensor of each
        return dtype
    if dtype.itemsize < 8 or dtype.name in xp.__array_namespace_info__().dtypes(device=device):
        return dtype
    return np.dtype(f"{dtype.kind}4")

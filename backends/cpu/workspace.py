"""Working memory for kernels: one arena per thread, from which each kernel bump-allocates its buffers.

A kernel takes the arena as its first argument. If that is too small, it returns the negated size it needs and
is called again. So each size is written once, buffers start on cache lines, and a call allocates nothing.
"""

import threading
from typing import Any

import numpy as np

from .jit import Compiled, Pointer, compile_inline
from .simd import vectors as vec
from .simd.memory import CACHE_LINE_BYTES, allocate

POINT_PADDING = 16
"""A point's buffer holds a multiple of this many columns."""
_MAX_RETAINED_BYTES = 8 << 20


class _ThreadState(threading.local):
    arena = np.empty(0, np.uint8)


_thread_state = _ThreadState()


def run_kernel(kernel: Compiled, *arguments: Any) -> int:
    """Return `kernel(arena, *arguments)`, growing this thread's arena as needed."""
    arena = _thread_state.arena
    while (result := kernel(arena, *arguments)) < 0:
        arena = np.empty(-result, np.uint8)
        if len(arena) <= _MAX_RETAINED_BYTES:
            _thread_state.arena = arena
    return result


def allocate_aligned(count: int, dtype: type) -> np.ndarray:
    """Return an uninitialized array that starts on a cache line, so that no vector straddles two."""
    itemsize = np.dtype(dtype).itemsize
    unaligned: np.ndarray = np.empty(count + CACHE_LINE_BYTES // itemsize, dtype)
    start = -unaligned.ctypes.data % CACHE_LINE_BYTES // itemsize
    return unaligned[start : start + count]


@compile_inline
def round_up(count: int, multiple: int) -> int:
    """`batching.round_up` for kernels, which cannot call Python functions."""
    return -(-count // multiple) * multiple


@compile_inline
def get_base_address(arena: np.ndarray) -> int:
    """Return the first cursor to `allocate` from."""
    return round_up(np.int64(arena.ctypes.data), CACHE_LINE_BYTES)


@compile_inline
def get_resize_request(arena: np.ndarray, cursor: int) -> int:
    """Return what the kernel must return if `cursor` is past the end of the arena, or else 0."""
    required_bytes = cursor - get_base_address(arena) + CACHE_LINE_BYTES
    return -required_bytes if required_bytes > len(arena) else 0


@compile_inline
def allocate_point(cursor: int, n_columns: int, dtype: type) -> tuple[Pointer, int]:
    """Allocate a point and its padding."""
    return allocate(cursor, round_up(n_columns, POINT_PADDING), dtype)


@compile_inline
def clear_padding(point: Pointer, n_columns: int) -> None:
    vec.store(point, round_up(n_columns, POINT_PADDING) - POINT_PADDING, vec.splat(0.0, POINT_PADDING))

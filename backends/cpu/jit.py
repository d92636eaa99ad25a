"""The one way code is compiled here: serial, without the GIL, without allocation, and cached if possible."""

from collections.abc import Callable
from functools import partial
from typing import Any

from numba import njit
from numba.core.ccallback import CFunc

from .kernel_cache import KernelCache

Compiled = Any
Pointer = Any
"""A C pointer in compiled code: indexing has no bounds check and no wraparound."""

# Without Numba's runtime (_nrt) there is no reference counting either, so callers pass in the workspace.
_OPTIONS = {"error_model": "numpy", "_nrt": False}


def name_variant(*parameters: object) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Name a closure after its specialization. Its cache files and linker symbols derive from that name."""

    def rename_function(function: Callable[..., Any]) -> Callable[..., Any]:
        function.__qualname__ = "_".join([function.__name__, *map(str, parameters)])
        return function

    return rename_function


def compile_kernel(function: Callable[..., Any]) -> Compiled:
    """Compile, on its first call, a function that Python calls."""
    kernel = njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    kernel._cache = KernelCache(function)
    return kernel


def bind_arguments(kernel: Compiled, *arguments: Any) -> Callable[[], Any]:
    """Bind a kernel to its arguments. A call then skips type dispatch, which takes microseconds."""
    return partial(kernel.compile(tuple(map(kernel.typeof_pyval, arguments))), *arguments)


def compile_inline(function: Callable[..., Any]) -> Compiled:
    """Compile a function that kernels call, and that LLVM always inlines."""
    return njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def compile_subroutine(function: Callable[..., Any]) -> Compiled:
    """Compile a function that kernels call, and that is too large to inline into each caller."""
    return njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def compile_callback(
    function: Callable[..., Any], argument_types: tuple[Any, ...], result_type: Any
) -> Compiled:
    """Compile a function that kernels call through `.address`, so that they need no specialization for it."""
    callback: Compiled = CFunc(function, (argument_types, result_type), locals={}, options=_OPTIONS)
    callback._cache = KernelCache(function)
    callback.compile()
    return callback

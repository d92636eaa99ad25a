"""Running code in the default floating-point environment: round to nearest, with gradual underflow.

The environment belongs to a thread, and a new thread inherits it. `torch.set_flush_denormal(True)`, or a
library linked with -ffast-math, flushes subnormal numbers to zero, which changes distances and their order.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_ULP = sys.float_info.epsilon
# Names rather than literals, so that Python cannot fold the arithmetic when it compiles this module.
_ROUNDS_UP, _ROUNDS_DOWN, _SMALLEST_NORMAL = 0.75 * _ULP, 0.25 * _ULP, sys.float_info.min


def has_default_float_environment() -> bool:
    """Return whether this thread rounds to nearest and keeps subnormal numbers."""
    # The difference is one ulp only when rounding to nearest, and the product is then subnormal.
    return ((1.0 + _ROUNDS_UP) - (1.0 + _ROUNDS_DOWN)) * _SMALLEST_NORMAL > 0.0


@cache
def _load_c_library() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)


if sys.platform == "win32":
    _DENORMAL_AND_ROUNDING_MASK = 0x03000300  # _MCW_DN | _MCW_RC; the default of both fields is 0

    @contextmanager
    def _reset_float_environment() -> Iterator[None]:
        control = _load_c_library()._controlfp
        saved = control(0, 0)
        try:
            control(0, _DENORMAL_AND_ROUNDING_MASK)
            yield
        finally:
            control(saved, _DENORMAL_AND_ROUNDING_MASK)

else:
    _MAX_FENV_BYTES = 128

    def _get_default_fenv() -> ctypes.c_void_p:
        """Return FE_DFL_ENV, which is a symbol's address on macOS and -1 in glibc and musl."""
        if sys.platform == "darwin":
            return ctypes.cast(_load_c_library()._FE_DFL_ENV, ctypes.c_void_p)
        return ctypes.c_void_p(-1)

    @contextmanager
    def _reset_float_environment() -> Iterator[None]:
        library, saved = _load_c_library(), ctypes.create_string_buffer(_MAX_FENV_BYTES)
        library.fegetenv(saved)
        try:
            library.fesetenv(_get_default_fenv())
            yield
        finally:
            library.fesetenv(saved)


def use_default_float_environment(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate `function` to run in the default environment, and restore the thread's own afterwards."""

    @wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if has_default_float_environment():
            return function(*args, **kwargs)
        with _reset_float_environment():
            return function(*args, **kwargs)

    return call

"""Loading Numba on demand, safely across `fork`. Importing this module does not import Numba.

A forked child has only the forking thread, so it would wait forever for a lock that another thread held while
importing or compiling. `fork` therefore waits until no thread does either.
"""

import logging  # noqa: F401  # registers its fork handler first, so that it takes its lock after ours
import os
import sys
import threading
from contextlib import ExitStack
from functools import cache

from ..base import StartupFailure

IMPORT_LOCK = threading.RLock()
"""Hold this around the import of any module that imports Numba."""
_locks_held_for_fork = ExitStack()


@cache
def start_numba() -> StartupFailure | None:
    """Import Numba and create its code generator. Return the reason if it cannot compile in this process."""
    try:
        with IMPORT_LOCK:
            import numba

            from . import arch

            if numba.config.DISABLE_JIT:
                return StartupFailure("NUMBA_DISABLE_JIT is set; unset it to use the compiled backends")
            arch.get_host_arch()
    except Exception as error:  # an unsupported NumPy, a damaged LLVM library, or no executable memory
        return StartupFailure(f"Numba failed to load: {error}", is_fault=True)
    return None


def _acquire_locks() -> None:
    _locks_held_for_fork.enter_context(IMPORT_LOCK)
    if f"{__package__}.jit" in sys.modules:
        from .simd.target import COMPILER_LOCKS

        for lock in COMPILER_LOCKS:
            _locks_held_for_fork.enter_context(lock)


def _release_locks() -> None:
    _locks_held_for_fork.pop_all().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire_locks, after_in_parent=_release_locks, after_in_child=_release_locks)

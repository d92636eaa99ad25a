"""Worker processes: their environment, and calls with a timeout."""

import os
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import AbstractContextManager
from copy import copy
from typing import Any
from unittest.mock import patch

import numpy as np
from joblib.externals.loky import ProcessPoolExecutor

from . import worker

_AVX2_VARIABLES = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c,+bmi,+bmi2,+popcnt",
    "OPENBLAS_CORETYPE": "Haswell",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "FAISS_OPT_LEVEL": "avx2",
    "FAISS_SIMD_LEVEL": "AVX2",
}


def get_simd_extensions(category: str = "found") -> list[str]:
    """Return the instruction sets that NumPy detects on this processor, under its names for them."""
    extensions: Any = np.show_config(mode="dicts")["SIMD Extensions"]
    return list(extensions.get(category, []))


def has_avx2() -> bool:
    return not {"AVX2", "X86_V3"}.isdisjoint(get_simd_extensions() + get_simd_extensions("baseline"))


def create_environment(name: str, thread_count: int, avx2: bool = False) -> dict[str, str]:
    """Return the variables that give every contender the same threads, and its BLAS the best kernel."""
    variables = {f"{library}_NUM_THREADS": str(thread_count) for library in ("OMP", "OPENBLAS", "MKL")}
    variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX would take most of the GPU's memory
    avx512 = [each for each in get_simd_extensions() if each.startswith(("AVX512", "X86_V4"))]
    if name == "faiss" and has_avx2():  # its old OpenBLAS misdetects recent processors
        variables["OPENBLAS_CORETYPE"] = "SkylakeX" if {"AVX512_SKX", "X86_V4"} & {*avx512} else "Haswell"
    if avx2:
        variables |= {**_AVX2_VARIABLES, "NPY_DISABLE_CPU_FEATURES": " ".join(avx512)}
    return variables


class Worker(AbstractContextManager["Worker"]):
    """A process that starts on the first call, and again on the first call after `terminate`."""

    def __init__(self, name: str, thread_count: int, avx2: bool = False) -> None:
        self._environment = create_environment(name, thread_count, avx2)
        self._checkout = name.partition("@")[2]
        self._executor: Any = None
        self._startup_errors: dict[str, Exception] = {}

    def __exit__(self, *_: object) -> None:
        self.terminate()

    @property
    def is_running(self) -> bool:
        return self._executor is not None

    def open_session(self, name: str, timeout: float, create_session: Callable[[], worker.Session]) -> str:
        """Return the software's versions. A contender that cannot load is not retried in later cases."""
        if name in self._startup_errors:
            raise copy(self._startup_errors[name])
        try:
            return self.call(timeout, worker.open_session, create_session)
        except (ImportError, TimeoutError) as error:
            self._startup_errors[name] = copy(error)  # without the traceback, which holds the case's data
            raise

    def call(self, timeout: float, function: Any, *arguments: Any) -> Any:
        """Return `function(*arguments)` from the worker, and re-raise its exceptions."""
        self._executor = self._executor or ProcessPoolExecutor(
            1, initializer=worker.initialize_process, initargs=[self._checkout], env=self._environment
        )
        with patch.dict(os.environ):  # loky can set variables but not unset them
            for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
                os.environ.pop(variable, None)
            future = self._executor.submit(worker.call_until_idle, function, *arguments)
        if not wait([future], timeout).done:
            raise TimeoutError(f"no result after {timeout:g} s")
        return future.result()

    def terminate(self) -> None:
        if self._executor:
            self._executor.shutdown(kill_workers=True)
        self._executor = None

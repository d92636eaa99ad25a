"""The CuPy calls of the harness, on NumPy arrays. Importing it in a worker installs the emulator."""

import multiprocessing
import os
from types import SimpleNamespace

from numpy import arange, asarray, empty, random

from tests.gpu.conftest import install_emulator
from tests.gpu.emulator import EmulatedCupy

__all__ = ["arange", "asarray", "empty", "random"]
asnumpy = asarray
cuda = SimpleNamespace(
    runtime=SimpleNamespace(
        deviceSynchronize=lambda: None,
        memGetInfo=lambda: (1 << 30, 1 << 30),
        getDevice=lambda: 0,
        getDeviceProperties=lambda index: {"name": b"Emulator"},
    )
)


def get_default_memory_pool():
    return SimpleNamespace(free_all_blocks=lambda: None)


if multiprocessing.current_process().name != "MainProcess":
    installation = install_emulator(EmulatedCupy(os.environ["EMULATOR_BUILD_DIRECTORY"]))
    installation.__enter__()

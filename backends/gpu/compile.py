"""The CUDA source of each module, with the constants that kernels and host code share."""

from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from .. import metrics
from ..metrics import MetricType

THREADS = 128
"""The block size of kernels that have no other."""
GROUP_ROWS = 8
"""Consecutive positions that one hit covers."""
MAX_LISTS = 256
MIN_FREE_SLOTS = 32
MAX_REFINE_THREADS = 256

FLOAT_TILE = 128
FLOAT16_CHUNK = 32
INT8_TILE = 256
FILTER_THREADS = 256
FLOAT16_STAGES = 4
MMA_STAGES = 3
MAX_WGMMA_STAGES = 8

TREE_THREADS = 64
MAX_LEVELS = 6
MAX_KEY_COLUMNS = 16

MIN_FLOAT16 = 2.0**-14
MAX_SCALE = 2.0**400
MAX_TREE_COORDINATE = 2.0**56


class Status(IntEnum):
    """A query's outcome in one filter stage."""

    COMPLETE = 0
    UNDERESTIMATED = 1
    """Its estimated radius held fewer than k rows."""
    OVERFLOWED = 2
    """It had more hits than its lists hold."""


_CONSTANTS = {
    **{member.name: int(member) for member in (*MetricType, *Status)},
    "THREADS": THREADS,
    "GROUP_ROWS": GROUP_ROWS,
    "MAX_LISTS": MAX_LISTS,
    "MIN_FREE_SLOTS": MIN_FREE_SLOTS,
    "MAX_REFINE_THREADS": MAX_REFINE_THREADS,
    "FLOAT_TILE": FLOAT_TILE,
    "FLOAT16_CHUNK": FLOAT16_CHUNK,
    "INT8_TILE": INT8_TILE,
    "FILTER_THREADS": FILTER_THREADS,
    "FLOAT16_STAGES": FLOAT16_STAGES,
    "MMA_STAGES": MMA_STAGES,
    "MAX_WGMMA_STAGES": MAX_WGMMA_STAGES,
    "TREE_THREADS": TREE_THREADS,
    "MAX_LEVELS": MAX_LEVELS,
    "MAX_KEY_COLUMNS": MAX_KEY_COLUMNS,
    "PARTIAL_SUMS": metrics.PARTIAL_SUMS,
    "TINY_SUM": metrics.TINY_SUM,
    "MAGNIFIER": metrics.MAGNIFIER,
    "MIN_FLOAT16": MIN_FLOAT16,
    "MAX_FLOAT16": 65504.0,
    "MAX_COORDINATE": 2.0**40,
    "MAX_TREE_COORDINATE": MAX_TREE_COORDINATE,
    "MAX_SCALE": MAX_SCALE,
    "QUERY_LENGTH": 2.0**14,
    "DISTANCE_SLACK": 2.0**-20,
    "LOGARITHM_SLACK": 2.0**-13,
}
# NVRTC before 12.9 rejects a repeated option, so this must hold none that CuPy adds.
_OPTIONS = ("--std=c++17",)


class Module(NamedTuple):
    """Files of kernels/ that are compiled together, after common.cu."""

    files: tuple[str, ...]
    defines: tuple[tuple[str, int | str], ...] = ()
    extra_options: tuple[str, ...] = ()

    @property
    def options(self) -> tuple[str, ...]:
        return _OPTIONS + self.extra_options

    def read_source(self) -> str:
        directory = Path(__file__).parent / "kernels"
        defines = [f"#define {name} {value}" for name, value in (*_CONSTANTS.items(), *self.defines)]
        files = [(directory / f"{name}.cu").read_text() for name in ("common", *self.files)]
        return "\n".join(defines + files)

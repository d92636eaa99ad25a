"""Benchmarks of anyknn's backends against each other and against other libraries.

`run` times each contender of a `Case` or `Workload` in a worker process, checks its output, and yields a
`Result` for `report` and `plots` to format.
"""

from . import datasets
from .case import Case, Measurement, Result, Settings, Workload
from .harness import run

__all__ = ["Case", "Measurement", "Result", "Settings", "Workload", "datasets", "run"]

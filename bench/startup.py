"""The costs of a fresh process: imports, a small classification, compilation, and loading the cache."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

import anyknn
from anyknn.bench import Workload

from .data import Sizer

_CLASSIFY = """
import numpy as np
from {} import KNeighborsClassifier
X = np.random.default_rng(0).random((2000, 16))
KNeighborsClassifier(5).fit(X[:1500], X[:1500, 0] > 0.5).predict(X[1500:])
"""
_KERNELS = [
    *[("numba", metric, 64) for metric in ("euclidean", "cosine", "manhattan", "minkowski")],
    ("kdtree", "euclidean", 3),
]


def run_python(*arguments: Any) -> bytes:
    """Run Python on the checkout that this process imported anyknn from, and return its output."""
    environment = {**os.environ, "PYTHONPATH": str(Path(anyknn.__file__).parents[1])}
    return subprocess.check_output([sys.executable, "-P", *arguments], env=environment)


def bind_python(*arguments: Any) -> Callable[[], Callable[[], bytes]]:
    """Return a setup function for `run_python(*arguments)`."""
    return lambda: partial(run_python, *arguments)


def prepare_first_search(cache_directory: str, is_cached: bool, backend: str, metric: str, d: int) -> Any:
    os.environ["NUMBA_CACHE_DIR"] = cache_directory if is_cached else tempfile.mkdtemp(dir=cache_directory)
    if is_cached:
        rows = f"numpy.random.default_rng(0).random((5000, {d}), 'float32')"
        run_python(
            "-c",
            f"import anyknn, numpy; X = {rows}; anyknn.search(X, X[:256], 10, {metric!r}, 3, {backend!r})",
        )
    import_module("numba")
    X = np.random.default_rng(0).random((5000, d), np.float32)
    return partial(anyknn.search, X, X[:256], 10, metric, 3, backend)


def define_imports(size: Sizer) -> Iterator[Workload]:
    for code in ("import anyknn", "from anyknn import Index"):
        yield Workload(
            code, {"anyknn": bind_python("-c", code), "import numpy": bind_python("-c", "import numpy")}
        )
    modules = {"anyknn": "anyknn", "sklearn": "sklearn.neighbors"}
    setups = {name: bind_python("-c", _CLASSIFY.format(module)) for name, module in modules.items()}
    yield Workload("small classification in a fresh process", setups)


def define_suite(size: Sizer) -> Iterator[Workload]:
    yield from define_imports(size)
    for backend, metric, d in _KERNELS[: max(1, size(len(_KERNELS)))]:
        with tempfile.TemporaryDirectory() as directory:
            for name, is_cached in {"first compilation": False, "cache load": True}.items():
                setup = partial(prepare_first_search, directory, is_cached, backend, metric, d)
                yield Workload(f"{name}: {backend}, {metric}", {"anyknn": setup}, is_cold=True)

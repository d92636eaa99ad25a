"""The commands that need no files: `info`, `demo` and `warmup`."""

import platform
import time
from importlib import import_module, metadata
from typing import Annotated, Any

from rich.console import Console
from rich.table import Table

import anyknn

from .options import RuntimeOptions, option
from .report import Report, escape_text

PACKAGES = ("numpy", "numba", "llvmlite", "scikit-learn", "pyarrow", "dask", "matplotlib")


def info() -> None:
    """Show the backends, the instruction set, the threads, the metrics, and why anything is unavailable."""
    from ..backends import registry
    from ..backends.metrics import get_metric_names
    from ..backends.runtime.resources import get_available_memory
    from ..backends.runtime.threads import resolve_thread_count
    from ..core.memory import format_size

    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold")
    grid.add_row("anyknn", anyknn.__version__)
    grid.add_row("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    grid.add_row("Packages", ", ".join(map(_format_version, PACKAGES)))
    grid.add_row("Threads", str(resolve_thread_count(None)))
    grid.add_row("Memory", format_size(get_available_memory()))
    grid.add_row("Metrics", ", ".join(sorted(get_metric_names())))
    grid.add_row()
    grid.add_row("Backends")
    for name in registry.NAMES:
        backend = registry.get_backend(name)
        reason = backend.get_unavailable_reason()
        status = escape_text("unavailable", "yellow") if reason else escape_text("available", "green")
        details = reason or backend.describe()
        grid.add_row(
            f"  {name}", status.append_text(escape_text(f": {details}" if details else "", "default"))
        )
    Console().print(grid)


def _format_version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def warmup() -> None:
    """Compile ahead of time, for container images and a fast first run."""
    with Report() as report:
        import_module("anyknn.backends.cpu.warmup").warm_up(lambda line: report.note("Preparing", line))
        report.note("Done", f"in {report.elapsed}")


def demo(
    running: RuntimeOptions,
    rows: Annotated[
        int, option("--rows", min=100, metavar="N", help="The size of the generated set. Default: 200,000.")
    ] = 200_000,
) -> None:
    """Classify handwritten digits and a large generated set. Needs no download."""
    import numpy as np
    from sklearn.datasets import load_digits

    X, y = load_digits(return_X_y=True)
    _run_demo_case("Handwritten digits from scikit-learn", X, y, len(X) // 4, running)
    random = np.random.default_rng(0)
    y = random.integers(10, size=rows + rows // 20)
    centers = random.standard_normal((10, 32), np.float32) * np.float32(0.6)
    X = centers[y] + random.standard_normal((len(y), 32), np.float32)
    _run_demo_case("\nTen generated, overlapping clusters", X, y, rows // 20, running)


def _run_demo_case(title: str, X: Any, y: Any, n_queries: int, running: RuntimeOptions) -> None:
    from ..io.predict import get_last_plan

    console, n_rows = Console(highlight=False, soft_wrap=True), len(X) - n_queries
    model = anyknn.KNeighborsClassifier(**running.parameters)
    console.print(f"[bold]{title}[/]: {n_queries:,} queries on {n_rows:,} rows x {X.shape[1]} columns, k = 5")
    with Report(running.quiet) as report:
        start_time = time.perf_counter()
        correct_count = int((model.fit(X[:n_rows], y[:n_rows]).predict(X[n_rows:]) == y[n_rows:]).sum())
        seconds = time.perf_counter() - start_time
    console.print(f"  accuracy  {correct_count / n_queries:.2%} ({correct_count:,} of {n_queries:,})")
    if plan := get_last_plan(model):
        console.print(escape_text(f"  backend   {plan.backend} ({plan.reason})"))
    suffix = ", including compilation; later runs exclude it" if report.has_compiled else ""
    console.print(f"  time      {seconds:.3f} s{suffix}")

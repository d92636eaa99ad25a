"""Results as table rows and as JSON."""

import json
import math
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from .. import __version__
from ..backends.runtime.threads import resolve_thread_count
from ..core.memory import format_size
from . import gpu
from .case import Case, Measurement, Result
from .processes import get_simd_extensions

DETAIL_COLUMNS = ("Contender", "Build", "Query", "Total", "Spread", "Memory", "Wrong")
SUMMARY_COLUMNS = ("Case", "Fastest other", "Its time", "anyknn", "Backend", "Ratio")


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "us")
    return f"{seconds * scale:.3g} {unit}" if seconds < 999 else f"{seconds:,.0f} s"


def _format_fraction(fraction: float | None, digits: int) -> str:
    return "" if fraction is None else f"{fraction:.{digits}%}" if fraction else "0"


def _format_total(entry: Measurement) -> str:
    return format_seconds(entry.seconds) if entry.best else entry.status


def _split_seconds(entry: Measurement) -> tuple[float | None, float | None]:
    """Return the build and query seconds of the fastest run."""
    best = entry.best
    return (best.build, best.total - best.build) if best and best.build is not None else (None, None)


def format_detail_row(entry: Measurement) -> list[str]:
    return [
        entry.contender,
        *map(format_seconds, _split_seconds(entry)),
        _format_total(entry),
        _format_fraction(entry.spread, 0),
        "" if entry.peak_bytes is None else format_size(entry.peak_bytes),
        _format_fraction(entry.wrong_share, 2),
    ]


def format_summary_row(result: Result) -> list[str]:
    subject, baseline = result.subject, result.baseline
    return [
        result.case.name,
        *([baseline.contender, _format_total(baseline)] if baseline else ["none ran", ""]),
        *([_format_total(subject), result.plan[0] or subject.contender] if subject else ["", ""]),
        f"{result.ratio:.2f}x" if result.ratio else "",
    ]


def compute_mean_ratio(results: Sequence[Result]) -> float | None:
    """Return the geometric mean over the cases that have a ratio."""
    ratios = [result.ratio for result in results if result.ratio]
    return geometric_mean(ratios) if ratios else None


def describe_machine(has_gpu: bool = False) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    return {
        "processor": models[0] if models else platform.processor() or platform.machine(),
        "cores": resolve_thread_count(None),
        "vector_extensions": get_simd_extensions(),
        "gpu": gpu.get_device_name() if has_gpu else None,
        "system": platform.system(),
        "python": platform.python_version(),
        "anyknn": __version__,
    }


def format_json(results: Sequence[Result]) -> str:
    document = {
        "machine": describe_machine(any(result.job and result.job.device != "cpu" for result in results)),
        "geometric_mean_ratio": compute_mean_ratio(results),
        "cases": [_serialize_result(result) for result in results],
    }
    return json.dumps(document, indent=1) + "\n"


def _serialize_result(result: Result) -> dict[str, Any]:
    record: dict[str, Any] = {"name": result.case.name}
    if isinstance(result.case, Case) and (job := result.job) and result.shape:
        record |= result.shape._asdict() | job._asdict()
        record |= {
            "k": job.k if job.radius is None else None,
            "radius": "inf" if job.radius == math.inf else job.radius,
            "p": job.p if job.metric == "minkowski" else None,
            "avx2": result.case.avx2,
            "planner": dict(zip(["backend", "reason"], result.plan, strict=True)),
            "fastest_backend": result.fastest_backend and result.fastest_backend.contender,
        }
    return record | {
        "fastest_rival": result.baseline and result.baseline.contender,
        "ratio": result.ratio,
        "contenders": {entry.contender: _serialize_measurement(entry) for entry in result.measurements},
    }


def _serialize_measurement(entry: Measurement) -> dict[str, Any]:
    names = ("status", "note", "spread", "peak_bytes", "wrong_share", "software")
    return {
        "seconds": entry.best and entry.best.total,
        **dict(zip(["build_seconds", "query_seconds"], _split_seconds(entry), strict=True)),
        "runs": [run.total for run in entry.runs],
        **{name: getattr(entry, name) for name in names},
    }

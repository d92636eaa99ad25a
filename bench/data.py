"""The suites' data: generated sets, and real ones from the directory named by ANYKNN_DATA."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from anyknn.bench import Case, datasets
from anyknn.bench.case import Data

CACHE_DIRECTORY = Path(os.environ.get("ANYKNN_BENCH_CACHE") or Path(__file__).parent / "results")
"""For data made by `python -m bench.embed`."""
Sizer = Callable[[int], int]
"""Maps a full size to the one to use, which is smaller with `--quick`."""


class MissingDataError(Exception):
    pass


def load_arrays(name: str) -> dict[str, np.ndarray]:
    directories = [
        Path(directory) for directory in (os.environ.get("ANYKNN_DATA"), CACHE_DIRECTORY) if directory
    ]
    for directory in directories:
        if (path := directory / f"{name}.npz").exists():
            with np.load(path) as archive:
                return dict(archive)
    if name == "fashion":
        try:
            return datasets.fashion_mnist(datasets.FASHION_DEBIAN_DIRECTORY)._asdict()
        except FileNotFoundError:
            raise MissingDataError("install Debian's dataset-fashion-mnist") from None
    remedy = "run python -m bench.embed" if name == "sentences" else "set ANYKNN_DATA to its directory"
    raise MissingDataError(f"no {name}.npz; {remedy}")


def _load_real(name: str, dtype: str | None, n_queries: int | None, self_query: bool) -> Data:
    arrays = load_arrays(name)
    X = arrays.get("X_learn", arrays["X"])  # SIFT's larger part
    if self_query:
        return X.astype(dtype or X.dtype), None
    X, queries = (X, arrays["X"]) if "X_learn" in arrays else (X, arrays.get("X_test"))
    if queries is None:
        X, queries = datasets.split_queries(X, len(X) // 2)
    step = max(1, len(queries) // (n_queries or len(queries)))
    return X.astype(dtype or X.dtype), queries[::step][:n_queries].astype(dtype or X.dtype)


def select_peers(n_rows: int, n_columns: int, n_queries: int, case: dict[str, Any]) -> Sequence[str]:
    """Return the peers that could be the fastest, the likeliest first."""
    trees = ["nanoflann", "pykdtree", "intelex-tree", "scipy"]
    is_gemm = case.get("metric", "euclidean") not in ("manhattan", "chebyshev", "minkowski")
    brute = ["faiss", "intelex", "sklearn", "torch"] if is_gemm else ["intelex", "faiss", "sklearn"]
    if n_columns > 16 or case.get("metric") == "inner_product":
        return brute
    if n_columns > 8 or n_queries < 2000:
        return brute + trees
    return trees + brute if n_rows <= 10_000 else trees


def format_count(count: int) -> str:
    size, suffix = (10**6, "M") if count >= 10**6 else (1000, "k") if count >= 1000 else (1, "")
    return f"{count / size:g}{suffix}"


def _format_details(dtype: str | None, case: dict[str, Any]) -> list[str]:
    k, metric = case.get("k", 10), case.get("metric")
    details = [
        f"radius for {k}" if case.get("radius") else f"k={k}",
        f"{metric} p={case['p']}" if "p" in case else metric,
        dtype,
        "1 thread" if case.get("threads") == 1 else None,
        "AVX2" if case.get("avx2") else None,
    ]
    return [detail for detail in details if detail]


def make_case(
    distribution: str, n: int, d: int, m: int | None, dtype: str | None = None, **case: Any
) -> Case:
    """n rows x d columns and m queries (None: a self-query). `case` holds further fields of the Case."""
    name = ", ".join(
        [
            f"{distribution} {format_count(n)} x {d}",
            format_count(m) if m else "self",
            *_format_details(dtype, case),
        ]
    )
    case.setdefault("contenders", ["auto", *select_peers(n, d, m or n, case)])
    return Case(name, partial(datasets.generate, distribution, n, d, m, dtype), **case)


def make_real_case(
    name: str,
    contenders: Sequence[str],
    dtype: str | None = None,
    n_queries: int | None = None,
    self_query: bool = False,
    **case: Any,
) -> Case:
    """A set with its test part as the queries, or else split in half at random."""
    queries = ["self"] if self_query else [format_count(n_queries)] if n_queries else []
    title = ", ".join([name, *queries, *_format_details(dtype, case)])
    return Case(title, partial(_load_real, name, dtype, n_queries, self_query), contenders=contenders, **case)

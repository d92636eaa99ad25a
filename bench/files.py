"""File to file, process start included: `anyknn predict` against a pandas and scikit-learn script."""

import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from anyknn.bench import Workload

from .data import MissingDataError, Sizer, load_arrays
from .startup import bind_python, run_python

# One search on every core: the fastest script that writes the same three columns.
_PEER_SCRIPT = """
import sys
import pandas as pd
from sklearn.neighbors import KNeighborsClassifier
train, queries, output = sys.argv[1:]
is_csv = train.endswith(".csv")
train, queries = map(pd.read_csv if is_csv else pd.read_parquet, (train, queries))
features = train.columns.drop("kind")
model = KNeighborsClassifier(5, n_jobs=-1).fit(train[features], train["kind"])
probabilities = model.predict_proba(queries[features])
result = pd.DataFrame({"ref": queries["ref"], "prediction": model.classes_[probabilities.argmax(1)]})
result["confidence"] = probabilities.max(1)
(result.to_csv if is_csv else result.to_parquet)(output, index=False)
"""
# A child's peak memory starts at its parent's size, so a small intermediate process measures it.
_MEASURE_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def generate_trees(row_count: int, query_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return rows, text labels and queries: four columns in five overlapping classes."""
    rng = np.random.default_rng(0)
    centers, codes = rng.standard_normal((5, 4)), rng.integers(5, size=row_count)
    X = centers[codes] + rng.standard_normal((row_count, 4))
    queries = centers[rng.integers(5, size=query_count)] + rng.standard_normal((query_count, 4))
    return X, np.array(["oak", "ash", "elm", "fir", "yew"])[codes], queries


def define_prediction(name: str, suffix: str, data: Any, measures_memory: bool = False) -> Iterator[Workload]:
    import pyarrow as pa
    from pyarrow import csv, parquet

    read, write = (
        (csv.read_csv, csv.write_csv) if suffix == "csv" else (parquet.read_table, parquet.write_table)
    )
    X, y, X_test = data
    with tempfile.TemporaryDirectory() as directory:
        train, queries, *outputs = (
            Path(directory, f"{stem}.{suffix}") for stem in ("X", "Q", "anyknn", "peer")
        )
        for path, rows, extra in (train, X, {"kind": y}), (queries, X_test, {"ref": np.arange(len(X_test))}):
            write(pa.table(extra | {f"x{index}": column for index, column in enumerate(rows.T)}), path)
        command = ["-m", "anyknn", "predict", train, queries, "--label", "kind", "--id", "ref", "--quiet"]
        command += ["-o", outputs[0]]
        if measures_memory:
            yield Workload(name, {"anyknn": lambda: partial(measure_peak_memory, command)})
            return

        def is_equivalent(*_: Any) -> bool:
            actual, expected = (read(path).select(["ref", "prediction"]).to_pydict() for path in outputs)
            return actual == expected

        peer = bind_python("-c", _PEER_SCRIPT, train, queries, outputs[1])
        yield Workload(name, {"anyknn": bind_python(*command), "script": peer}, is_equivalent)


def measure_peak_memory(command: list[Any]) -> str:
    return (
        f"peak memory {int(run_python('-c', _MEASURE_SCRIPT, sys.executable, '-P', *command)) / 1e6:.0f} MB"
    )


def define_small_job(size: Sizer) -> Iterator[Workload]:
    yield Workload("anyknn --help", {"anyknn": bind_python("-m", "anyknn", "--help")})
    count = size(100_000)
    yield from define_prediction(f"predict {count:,} queries as CSV", "csv", generate_trees(count, count))


def define_suite(size: Sizer) -> Iterator[Workload]:
    try:
        arrays = load_arrays("fashion")
    except MissingDataError as error:
        print(f"| Fashion-MNIST as CSV | skipped: {error} |")
    else:
        data = [arrays[name][: size(60_000)] for name in ("X", "y", "X_test")]
        yield from define_prediction("Fashion-MNIST as CSV", "csv", data)
    for query_count, measures_memory in (5_000_000, False), (1_000_000, True), (10_000_000, True):
        name = f"{size(query_count):,} queries on {size(100_000):,} x 4 as Parquet"
        data = generate_trees(size(100_000), size(query_count))
        yield from define_prediction(name, "parquet", data, measures_memory)

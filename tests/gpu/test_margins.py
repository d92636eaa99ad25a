"""Each margin of docs/exactness.md suffices on data built to strain it, and removing it loses rows."""

from typing import NamedTuple

import numpy as np
import pytest

import anyknn
from anyknn.backends import metrics
from anyknn.backends.gpu.brute import bounds
from anyknn.backends.gpu.tree import block as tree
from tests import datasets, oracle
from tests.conformance import METRICS
from tests.gpu.conftest import force_filter


class Case(NamedTuple):
    search: str
    """A filter's name, or "tree"."""
    metric: str
    p: float
    margin: str
    X: np.ndarray
    rank: int
    """Of the row that lies on each query's radius."""
    queries: np.ndarray | None = None

    def __str__(self):
        return f"{self.search}-{self.metric}-{self.p}-{self.margin}"


def make_normal(column_count):
    return datasets.make("normal", 100, 0, column_count)[0]


def make_near_center(size, column_count=9):
    return make_normal(column_count) * np.where(np.arange(100)[:, None] % 5 < 2, size, 1)


def make_diagonal(column_count, spread):
    """Every coordinate of a row rounds the same way."""
    return (np.arange(100)[:, None] % 3 + spread * make_normal(1)) * np.ones(column_count)


def make_near_copies(column_count):
    """Return bytes whose squared lengths float32 rounds, the rank 0, and queries close to them."""
    rng, shape = np.random.default_rng(0), (48, column_count)
    X = rng.integers(2, size=shape) * 200.0 + rng.integers(50, size=shape)
    return X, 0, X + (rng.random(shape) < 0.01)


BYTE_DIAGONAL = np.arange(0, 256, 2.0)[:, None] * np.ones(16)
SUBNORMAL_SQUARES = make_diagonal(300, 0.3) * np.where(np.arange(100)[:, None] % 5 < 2, 3e-23, 1)
# Their products are small differences of large centered terms.
NEARLY_ZERO_BYTES = np.random.default_rng(0).choice([0.0, 1.0, 255.0], (12, 30_001), p=[0.5, 0.499, 0.001])
CASES = [
    Case("int8_mma", "euclidean", 2, "row_residual_factor", make_diagonal(16, 0.3), 5),
    Case("int8_mma", "euclidean", 2, "query_residual_factor", BYTE_DIAGONAL, 1, BYTE_DIAGONAL + 0.3),
    Case("int8_mma", "inner_product", 2, "row_residual_factor", make_diagonal(16, 0.3), 5),
    Case("int8_mma", "inner_product", 2, "query_residual_factor", BYTE_DIAGONAL, 1, BYTE_DIAGONAL + 0.3),
    Case("int8_mma", "euclidean", 2, "slack", *make_near_copies(4001)),
    Case("int8_mma", "inner_product", 2, "slack", NEARLY_ZERO_BYTES, 5, 127 - NEARLY_ZERO_BYTES % 2),
    Case("int8_mma", "inner_product", 2, "floor", make_near_center(2.0**-100), 45),
    Case("float16", "euclidean", 2, "unit", make_normal(9), 5),
    Case("float16", "euclidean", 2, "gamma", make_normal(512), 0),
    Case("float16", "euclidean", 2, "floor", make_near_center(2.0**-21), 1),
    Case("float16", "cosine", 2, "unit", make_normal(9), 5),
    Case("float16", "inner_product", 2, "unit", make_normal(9), 5),
    Case("float16", "inner_product", 2, "floor", make_near_center(2.0**-21), 45),
    Case("float32", "euclidean", 2, "unit", make_diagonal(4, 1e-4), 5),
    Case("float32", "chebyshev", 2, "unit", make_diagonal(4, 1e-4), 5),
    Case("float32", "minkowski", 0.5, "unit", make_diagonal(4, 1e-4), 5),
    Case("float32", "minkowski", 3, "unit", make_diagonal(4, 1e-6), 5),
    Case("float32", "manhattan", 1, "gamma", make_diagonal(1024, 0.1), 60),
    Case("float32", "manhattan", 1, "stretch", make_diagonal(256, 1e-4), 5),
    Case("float32", "inner_product", 2, "gamma", make_diagonal(1024, 0.1), 5),
    Case("tree", "manhattan", 1, "slack", make_diagonal(1024, 0.1), 60),
    Case("tree", "minkowski", 3, "stretch", make_normal(3), 5),
    Case("tree", "euclidean", 2, "floor", SUBNORMAL_SQUARES.astype("f4"), 20),
    Case(
        "tree",
        "euclidean",
        2,
        "query_error_factor",
        (1e4 + make_normal(3)).astype("f4"),
        5,
        1e4 + make_normal(3),
    ),
]


def count_lost_rows(monkeypatch, case):
    """Return how many rows are missing when each query's radius just reaches one."""
    force_filter(monkeypatch, case.search)
    queries = case.X if case.queries is None else case.queries
    distances, _ = oracle.ranking(case.X, queries, case.metric, case.p)
    radii = distances[:, case.rank] * (1 + 1e-11 if case.metric == "minkowski" else 1)
    is_inside = distances >= radii[:, None] if case.metric == "inner_product" else distances <= radii[:, None]
    index = anyknn.Index(case.X, case.metric, case.p, "cupy_tree" if case.search == "tree" else "cupy")
    return is_inside.sum() - len(index.query_radius_flat(queries, radii).indices)


def remove_margin(monkeypatch, case):
    if case.search.startswith("int8"):
        for side in ("row", "query"):
            if (margin := case.margin.removeprefix(f"{side}_")) in bounds.Int8Margins._fields:
                monkeypatch.setattr(
                    bounds, f"INT8_{side.upper()}_MARGINS", bounds.Int8Margins(**{margin: 0.0})
                )
        return
    module, name = (tree, "compute_margins") if case.search == "tree" else (bounds, "compute_float_margins")
    compute, neutral = getattr(module, name), {case.margin: 1.0 if case.margin == "stretch" else 0.0}
    monkeypatch.setattr(module, name, lambda *problem: compute(*problem)._replace(**neutral))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_margin(gpu, monkeypatch, case):
    assert count_lost_rows(monkeypatch, case) == 0
    remove_margin(monkeypatch, case)
    assert count_lost_rows(monkeypatch, case) > 0


@pytest.mark.parametrize("data", datasets.MAKERS)
def test_no_row_on_a_boundary_is_lost(gpu, monkeypatch, data):
    X, _ = datasets.make(data, 48, 0, 13)
    for metric, p in METRICS:
        searches = ["float32"]
        if metrics.resolve_metric(metric, p).is_quadratic:
            searches += ["int8_mma", "float16"]
        if metric != "inner_product" and p >= 1:
            searches.append("tree")
        for search in searches:
            for rank in (0, 3, 30):
                case = Case(search, metric, p, "", X, rank, X[:16])
                assert count_lost_rows(monkeypatch, case) == 0, (str(case), rank)

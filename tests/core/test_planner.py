import logging
import subprocess
import sys

import numpy as np
import pytest

import anyknn
from anyknn.backends.base import Cost
from anyknn.core import dispatcher, planner
from anyknn.core.planner import Savings
from tests import oracle


@pytest.fixture(autouse=True)
def load_compiled_code():
    for backend in ("numba", "kdtree"):
        anyknn.search(np.eye(3, dtype=np.float32), np.eye(3), 1, backend=backend)


def make_normal_rows(n, d):
    return np.random.default_rng(0).standard_normal((n, d), np.float32)


def test_one_time_costs_are_paid_once_the_savings_match_them():
    costs = {"plain": Cost(0, 0, 1), "built": Cost(3, 2, 0.1)}
    savings = [Savings(), Savings(3, 0), Savings(3, 2)]
    assert [planner.select_backend(costs, {"plain": Savings(), "built": c}) for c in savings] == [
        "plain",
        "plain",
        "built",
    ]


def test_few_columns_get_the_tree_and_many_get_brute_force():
    assert anyknn.Index(make_normal_rows(100_000, 3)).plan(100_000, 5).backend == "kdtree"
    assert anyknn.Index(make_normal_rows(100_000, 64)).plan(100_000, 5).backend == "numba"


def test_five_queries_do_not_pay_for_a_tree():
    assert anyknn.Index(make_normal_rows(500_000, 3)).plan(5, 5).backend == "numba"


def test_a_low_intrinsic_dimension_in_many_columns_gets_the_tree():
    plan = anyknn.Index(make_normal_rows(200_000, 2) @ make_normal_rows(2, 40)).plan(100_000, 5)
    assert plan.backend == "kdtree"
    assert "a sample shows" in plan.reason
    assert plan.costs["kdtree"] < plan.costs["numba"] < plan.costs["numpy"]


def test_a_stream_of_single_queries_ends_up_on_the_tree(caplog):
    X = make_normal_rows(50_000, 3)
    index = anyknn.Index(X)
    with caplog.at_level(logging.INFO, "anyknn"):
        results = [index.query(X[i : i + 1], 3) for i in range(100)]
    selected = [record.plan.backend for record in caplog.records if hasattr(record, "plan")]
    assert (selected[0], selected[-1]) == ("numba", "kdtree")
    oracle.assert_exact([np.concatenate(parts) for parts in zip(*results, strict=True)], X, X[:100], 3)


def test_a_named_backend_is_used():
    assert anyknn.Index(make_normal_rows(10, 3), backend="kdtree").plan(1, 1).backend == "kdtree"


@pytest.mark.parametrize(
    "failing_method", ["build", "probe", "search_knn", "search_range", "compute_pairwise"]
)
def test_auto_falls_back_with_one_warning_and_a_named_backend_raises(request, monkeypatch, failing_method):
    from anyknn.backends.cpu.backend import BruteBackend, TreeBackend
    from anyknn.backends.cpu.brute.cascade import BruteSearcher
    from anyknn.backends.cpu.kdtree.searcher import TreeSearcher

    def raise_error(*arguments):
        raise RuntimeError("compilation failed")

    dispatcher.reset_process_state()
    request.addfinalizer(dispatcher.reset_process_state)
    for owner in (BruteBackend, TreeBackend, BruteSearcher, TreeSearcher):
        monkeypatch.setattr(owner, failing_method, raise_error, raising=False)
    X, queries = make_normal_rows(2000, 3), make_normal_rows(20, 3) + 1
    with pytest.warns(RuntimeWarning, match="falls back.*compilation failed") as warnings:
        anyknn.Index(make_normal_rows(50_000, 2) @ make_normal_rows(2, 40)).plan(100_000, 5)
        for _ in range(2):
            oracle.assert_exact(anyknn.search(X, queries, 3), X, queries, 3)
            oracle.assert_exact_radius(anyknn.Index(X).query_radius(queries, 0.3), X, queries, 0.3)
            nearest = anyknn.pairwise_distances(queries, X).min(axis=1, keepdims=True)
            np.testing.assert_array_equal(nearest, oracle.search(X, queries, 1)[0])
    assert len(warnings) == 1
    if failing_method != "probe":
        index = anyknn.Index(X, backend="numba")
        with pytest.raises(RuntimeError, match="compilation failed"):
            index.query(queries, 1)
            index.query_radius(queries, 1)
            anyknn.pairwise_distances(X, backend="numba")


SEARCH_WITHOUT_NUMBA = """
import sys, warnings
sys.modules["numba"] = None
import numpy as np, anyknn

X = np.random.default_rng(0).standard_normal((20_000, 3))
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    index = anyknn.Index(X, "manhattan")
    for _ in range(2):
        assert index.query(X[:2000], 1)[1].ravel().tolist() == list(range(2000))
assert len(caught) == 1 and "numba" in str(caught[0].message), caught
assert index.plan(5000, 1).backend == "numpy"
"""


def test_auto_searches_when_numba_cannot_be_imported():
    subprocess.run([sys.executable, "-c", SEARCH_WITHOUT_NUMBA], check=True)


def test_last_plan_names_the_backend_that_ran():
    X = make_normal_rows(50_000, 3)
    index = anyknn.Index(X)
    index.plan(50_000, 3)
    assert index.last_plan is None
    for queries, expected in (X[:1], "numba"), (X, "kdtree"):
        index.query(queries, 3)
        assert index.last_plan.backend == expected
    assert index.last_plan.costs["kdtree"] < index.last_plan.costs["numba"]


@pytest.mark.parametrize("row_count", [20, 5000])
def test_the_log_level_does_not_change_the_execution_path(caplog, row_count):
    def run_queries():
        dispatcher.reset_process_state()
        index, trace = anyknn.Index(X), []
        for row in range(200):
            index.query(X[row % row_count, None], 3)
            trace.append((index.last_plan, list(index._prepared._entries)))
        return trace

    X = make_normal_rows(row_count, 3)
    expected = run_queries()
    with caplog.at_level(logging.INFO, "anyknn"):
        assert run_queries() == expected
    assert expected[-1][1] == [3]
    assert caplog.records[-1].plan == expected[-1][0]
    assert len(caplog.records) >= 200

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anyknn.bench.contenders import METRICS
from tests import oracle
from tests.bench.common import create_oracle
from tests.datasets import MAKERS, make


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.sampled_from(list(MAKERS)),
    st.sampled_from(METRICS),
    st.integers(1, 20),
    st.integers(1, 29),
    st.booleans(),
)
def test_true_neighbours_are_accepted(distribution, metric, column_count, k, is_self_query):
    X, queries = make(distribution, 30, 5, column_count)
    queries = None if is_self_query else queries
    assert create_oracle(X, queries, k, metric).find_fault(*oracle.search(X, queries, k, metric, 3)) is None


@pytest.mark.parametrize("metric", METRICS)
def test_wrong_neighbours_are_counted(metric):
    X, queries = make("normal", 50, 6, 4)
    distances, indices = oracle.search(X, queries, 5, metric, 3)
    checker = create_oracle(X, queries, 4, metric)
    assert checker.compute_wrong_share(indices[:, [0, 1, 2, 4]]) == 0.25
    assert checker.compute_wrong_share(indices[:, [0, 0, 0, 1]]) == 0.5
    assert checker.compute_wrong_share(np.full((6, 4), -1)) == 1
    assert "distances differ" in checker.find_fault(distances[:, :4].astype(np.float32), indices[:, :4])


def test_ties_are_correct_but_cannot_replace_a_nearer_row():
    checker = create_oracle(np.array([[0.5], [1], [-1], [1], [2]]), np.zeros((1, 1)), k=2)
    results = [[0, 1], [3, 0], [1, 2], [0, 4]]
    assert [checker.compute_wrong_share([each]) for each in results] == [0, 0, 0.5, 0.5]
    checker = create_oracle(np.array([[1.0], [-1], [2]]), np.zeros((1, 1)), k=2)
    assert "not ordered" in checker.find_fault(np.ones((1, 2)), np.array([[1, 0]]))


def test_radius_search_counts_missing_and_spurious_rows():
    checker = create_oracle(np.arange(6.0)[:, None], np.zeros((1, 1)), radius=2)
    results = [[0, 1, 2], [0, 1], [1], [0, 1, 2, 3], []]
    assert [checker.compute_wrong_share([each]) for each in results] == [0, 0, 0.5, 0.25, 1]

"""Rows searched in blocks or added in steps give the oracle's bits."""

import pickle

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import anyknn
from tests import datasets, oracle
from tests.conformance import METRICS

SMALL_LIMIT = "64KiB"  # about 45 rows of 40 float64 columns to a block
EXACT_METRICS = [metric for metric, _ in METRICS if metric != "minkowski"]


def make_blocked_index(X, metric="euclidean", p=2):
    index = anyknn.Index(X, metric, p, memory_limit=SMALL_LIMIT)
    assert len(index._blocks) > 2
    return index


def concatenate_batches(batches):
    return tuple(np.concatenate(part) for part in zip(*batches, strict=True))


@pytest.mark.parametrize("data", ["normal", "ties", "duplicates", "zero_rows", "underflow"])
@pytest.mark.parametrize(("metric", "p"), METRICS[:8])
def test_every_metric_and_query_type(data, metric, p):
    X, queries = datasets.make(data, 260, 9, 40)
    index = make_blocked_index(X, metric, p)
    for k in (1, 6, 150, 260):  # the last two exceed a block
        oracle.assert_exact(index.query(queries, k), X, queries, k, metric, p)
    oracle.assert_exact(index.query(None, 4), X, None, 4, metric, p)
    radius = oracle.search(X, queries[:1], 20, metric, p)[0][0, -1] * (1 + 1e-9 * (metric == "minkowski"))
    oracle.assert_exact_radius(index.query_radius(queries, radius), X, queries, radius, metric, p)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
def test_streamed_self_queries(metric):
    X, _ = datasets.make("zero_rows", 140, 0, 40)
    X[40:100] = 0  # a whole block of zero vectors
    index = make_blocked_index(X, metric)
    oracle.assert_exact(
        concatenate_batches(index.query_batches(None, 139, batch_size=25)), X, None, 139, metric
    )
    oracle.assert_exact_radius(
        concatenate_batches(index.query_batches(None, radius=1.0)), X, None, 1.0, metric
    )


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "u4", "i8", ">i4", "f2", "f4", ">f4", "f8", "g"])
def test_files_of_any_type_and_order(tmp_path, dtype, order):
    values = np.random.default_rng(0).integers(0, 3, (400, 40)) * 60
    X, queries = np.asarray(values[:-8], dtype, order=order), np.asarray(values[-8:], dtype, order=order)
    np.save(tmp_path / "X.npy", X)
    np.save(tmp_path / "queries.npy", queries)
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    for source in (tmp_path / "X.npy", str(tmp_path / "X.npy"), mapped, np.asarray(mapped)):
        index = make_blocked_index(source)
        assert not index._segments[0].table.source.flags.writeable  # still the file, not a copy
        oracle.assert_exact(index.query(tmp_path / "queries.npy", 5), X, queries, 5)
    result = anyknn.search(mapped[::-2, 1::2], queries[:, 1::2], 5, memory_limit=SMALL_LIMIT)
    oracle.assert_exact(result, X[::-2, 1::2], queries[:, 1::2], 5)


def test_an_invalid_value_deep_in_a_file_is_named(tmp_path):
    X = np.zeros((9000, 40), order="F")
    X[8765, 21] = np.nan
    np.save(tmp_path / "X.npy", X)
    with pytest.raises(ValueError, match="NaN at row 8765, column 21"):
        anyknn.Index(tmp_path / "X.npy", memory_limit=SMALL_LIMIT)


@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    steps=st.lists(st.tuples(st.sampled_from(list(datasets.MAKERS)), st.integers(0, 70)), max_size=6),
    metric=st.sampled_from(EXACT_METRICS),
    limit=st.sampled_from([None, SMALL_LIMIT]),
    k=st.integers(1, 8),
)
def test_adding_rows_equals_building_at_once(steps, metric, limit, k):
    X, queries = datasets.make("ties", 9, 5, 24)
    index = anyknn.Index(X, metric, memory_limit=limit)
    for seed, (data, count) in enumerate(steps):
        added_rows = datasets.make(data, count + 1, 0, 24, seed)[0][:count]
        index.add(added_rows)
        X = np.vstack([X, added_rows.astype(np.float64)])
        added_rows[:] = 0  # the index keeps its own copy
        oracle.assert_exact(index.query(queries, k), X, queries, k, metric)
    assert len(index) == len(X)
    oracle.assert_exact(index.query(None, k), X, None, k, metric)
    oracle.assert_exact_radius(
        concatenate_batches(index.query_batches(None, radius=1.0)), X, None, 1.0, metric
    )


@pytest.mark.parametrize("first", ["u1", "i1", "u2", "i2", "f2"])
@pytest.mark.parametrize("second", ["u1", "i1", "u2", "i2", "f2", "f4"])
def test_added_rows_of_another_type_keep_their_values(first, second):
    limits = [(np.finfo if "f" in dtype else np.iinfo)(dtype) for dtype in (first, second)]
    parts = [np.array([[info.min], [info.max], [1]], info.dtype) for info in limits]
    index = anyknn.Index(parts[0])
    index.add(parts[1])
    X = np.vstack([part.astype(np.float64) for part in parts])
    oracle.assert_exact(index.query([[0]], 6), X, [[0]], 6)


def test_a_rejected_add_changes_nothing():
    index = anyknn.Index([[0, 0], [1, 1]])
    for bad, message in ([[1, 2, 3]], "3 columns"), ([[1, 2], [3, np.inf]], "row 1, column 1"):
        with pytest.raises(ValueError, match=message):
            index.add(bad)
    assert len(index) == 2
    assert index.query([[1, 2]], 2)[1].tolist() == [[1, 0]]


def test_adding_one_row_at_a_time_keeps_few_segments():
    index = anyknn.Index([[0.0]])
    for value in range(1, 500):
        index.add([[float(value)]])
        assert len(index._segments) <= 9
    assert index.query([[321.2]], 2)[1].tolist() == [[321, 322]]


def test_a_copy_of_a_memory_map_is_an_ordinary_array(tmp_path):
    X, queries = datasets.make("normal", 300, 5, 40)
    np.save(tmp_path / "X.npy", X)
    in_memory = np.load(tmp_path / "X.npy", mmap_mode="r").copy()  # of class memmap, with no file
    index = make_blocked_index(in_memory)
    in_memory[:] = 0
    oracle.assert_exact(index.query(queries, 3), X, queries, 3)


def test_a_pickle_holds_the_rows_once():
    X, queries = datasets.make("normal", 300, 5, 40)
    pickled = pickle.dumps(make_blocked_index(X))
    oracle.assert_exact(pickle.loads(pickled).query(queries, 3), X, queries, 3)
    assert len(pickled) < 1.1 * X.nbytes


def test_batches_have_the_requested_size():
    X, queries = datasets.make("ties", 300, 23, 40)
    batches = list(make_blocked_index(X).query_batches(queries, 3, batch_size=10))
    assert [len(indices) for _, indices in batches] == [10, 10, 3]
    oracle.assert_exact(concatenate_batches(batches), X, queries, 3)


def test_no_queries():
    index = make_blocked_index(np.ones((300, 40)))
    assert index.query(np.empty((0, 40)), 3)[1].shape == (0, 3)
    assert index.query_radius(np.empty((0, 40)), 1)[1].shape == (0,)
    assert list(index.query_batches(np.empty((0, 40)), 3)) == []


@pytest.mark.parametrize("limit", [None, SMALL_LIMIT])
@pytest.mark.parametrize("is_self_query", [False, True])
def test_progress_rises_to_one(limit, is_self_query):
    X, queries = datasets.make("normal", 300, 50, 40)
    queries = None if is_self_query else queries
    index, fractions = anyknn.Index(X[:250], memory_limit=limit), []
    index.add(X[250:])
    oracle.assert_exact(index.query(queries, 3, progress=fractions.append), X, queries, 3)
    assert len(fractions) > 1 and fractions == sorted(fractions) and fractions[0] > 0 and fractions[-1] == 1


def test_progress_of_a_radius_query():
    X, fractions = np.arange(2500.0)[:, None], []
    anyknn.Index(X[:50]).query_radius(X, 0.5, progress=fractions.append)
    assert len(fractions) > 1 and fractions == sorted(fractions) and fractions[-1] == 1


def test_progress_true_draws_a_bar(capsys):
    assert anyknn.search([[0], [5]], [[4]], 1, progress=True)[1].tolist() == [[1]]
    output = capsys.readouterr()
    assert "100%" in output.err and not output.out

"""Streams of single queries, which skip the general path once a search is prepared."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anyknn
from anyknn.core.prepared_query import PreparedQueryCache
from tests import datasets, oracle
from tests.conformance import list_supported_metrics


@pytest.fixture
def fast_path_hits(monkeypatch):
    """For each call of `query`, whether the fast path answered it."""
    hits, search = [], PreparedQueryCache.search

    def record_search(*arguments):
        result = search(*arguments)
        hits.append(result is not None)
        return result

    monkeypatch.setattr(PreparedQueryCache, "search", record_search)
    return hits


def query_one_by_one(index, queries, k):
    result = [index.query(query[None], k) for query in queries]
    return [np.concatenate(parts) for parts in zip(*result, strict=True)]


def make_prepared_index(X, k, *options, **keywords):
    index = anyknn.Index(X, *options, **keywords)
    query_one_by_one(index, np.ones((40, X.shape[1])), k)
    assert k in index._prepared._entries
    return index


@pytest.mark.parametrize("backend", ["numba", "kdtree"])
@pytest.mark.parametrize("data", [name for name in datasets.MAKERS if name not in ("zero_rows", "ties")])
def test_a_stream_is_exact(backend, data, fast_path_hits):
    X, queries = datasets.make(data, 3000, 60, 19)
    hit_counts = []
    for (metric, p), k in zip(list_supported_metrics(backend), [1, 7, 30] * 3, strict=False):
        index = anyknn.Index(X, metric, p, backend)
        fast_path_hits.clear()
        oracle.assert_exact(query_one_by_one(index, queries, k), X, queries, k, metric, p)
        hit_counts.append(sum(fast_path_hits))
    if data == "underflow":  # a squared norm of 0 takes the general path
        assert max(hit_counts) == 0
    elif backend == "numba" and data in ("timestamp", "heavy_tails", "line", "outliers"):
        assert max(hit_counts) > len(queries) / 2  # under some metrics these defeat the first filter
    else:
        assert min(hit_counts) > len(queries) / 2


@pytest.mark.parametrize("backend", ["numba", "kdtree"])
def test_unusual_queries_take_the_general_path(backend):
    X, queries = datasets.make("float32", 500, 1, 4)
    index = make_prepared_index(X, 3, "cosine", backend=backend)
    for value, cause in [(np.nan, "NaN"), (np.inf, "infinity"), (1e200, "rescale")]:
        with pytest.raises(ValueError, match=cause):
            index.query(np.array([[1, 2, value, 4]]), 3)
    with pytest.raises(TypeError, match="real numbers"):
        index.query(queries.astype(complex), 3)
    with pytest.raises(TypeError, match="integer"):
        index.query(queries, 3.0)
    for _ in range(100):
        with pytest.raises(ValueError, match="at most n_rows=500"):
            index.query(queries, 501)
    assert [part.tolist() for part in index.query(np.zeros((1, 4)), 3)] == [[[1, 1, 1]], [[0, 1, 2]]]


def test_a_query_that_aborts_the_filter_is_not_answered_with_the_last_result(fast_path_hits):
    X, queries = datasets.make("float32", 20_000, 3, 24)
    queries[1] *= np.float32(1e12)  # far outside the quantizer's range
    index = make_prepared_index(X, 3, "inner_product", backend="numba")
    oracle.assert_exact(query_one_by_one(index, queries, 3), X, queries, 3, "inner_product")
    assert fast_path_hits[-3:] == [True, False, True]


def test_added_rows_and_pickled_copies_are_searched(fast_path_hits):
    X, queries = datasets.make("float32", 500, 1, 4)
    index = make_prepared_index(X, 1, backend="kdtree")
    assert np.array_equal(pickle.loads(pickle.dumps(index)).query(queries, 1), index.query(queries, 1))
    assert fast_path_hits[-1]
    index.add(queries)
    assert query_one_by_one(index, queries.repeat(50, axis=0), 1)[1].tolist() == [[500]] * 50


def test_adding_to_a_shallow_copy_leaves_the_original_unchanged():
    X, queries = datasets.make("float32", 500, 1, 4)
    index = make_prepared_index(X, 1, backend="kdtree")
    duplicate = copy.copy(index)
    duplicate.add(queries)
    assert (len(index), len(duplicate), duplicate.query(queries, 1)[1].item()) == (500, 501, 500)
    for form in (queries, queries.tolist()):
        oracle.assert_exact(index.query(form, 1), X, queries, 1, "euclidean")


def test_threads_do_not_share_a_query_buffer(fast_path_hits):
    X, queries = datasets.make("float32", 5000, 1000, 8)
    index = make_prepared_index(X, 5, backend="kdtree")
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: query_one_by_one(index, queries, 5), range(4)):
            np.testing.assert_array_equal(result, index.query(queries, 5))
    assert sum(fast_path_hits) >= len(queries)

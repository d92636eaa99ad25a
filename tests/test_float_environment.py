"""The same bits when the process flushes subnormal numbers to zero, as PyTorch can make it do."""

import threading
from contextlib import contextmanager
from importlib.util import find_spec

import numpy as np
import pytest
from scipy import sparse

import anyknn
from anyknn.backends import registry
from anyknn.backends.base import Dataset
from anyknn.backends.metrics import resolve_metric
from anyknn.backends.runtime import threads
from anyknn.backends.runtime.float_environment import has_default_float_environment
from tests import oracle
from tests.conftest import require

SUBNORMAL_SCALES = {"float16": 2e-5, "float32": 1e-41, "float64": 1e-315}


@contextmanager
def flush_subnormals():
    require(find_spec("torch"), "PyTorch")
    import torch

    threads._get_pool.cache_clear()  # new threads inherit the mode
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush subnormal numbers")
    try:
        assert not has_default_float_environment()
        yield
        assert not has_default_float_environment(), "the caller's mode was not restored"
    finally:
        torch.set_flush_denormal(False)


def make_subnormal_data(dtype, n_queries=40):
    values = (np.random.default_rng(0).normal(size=(3000 + n_queries, 9)) * SUBNORMAL_SCALES[dtype]).astype(
        dtype
    )
    return values[:3000], values[3000:]


def test_tasks_keep_subnormals_on_every_thread():
    barrier, smallest = threading.Barrier(3), np.float64(5e-324)

    def double_smallest(_):
        barrier.wait(60)
        return smallest * 2

    with flush_subnormals():
        during = threads.run_tasks(double_smallest, range(3), 3)
    after = threads.run_tasks(double_smallest, range(3), 3)  # the workers still have the inherited mode
    assert during == after == [1e-323] * 3


@pytest.mark.parametrize("backend", ["numpy", "numba", "kdtree"])
def test_float16_search_and_repeated_single_queries(backend):
    X, queries = make_subnormal_data("float16")
    with flush_subnormals():
        index = anyknn.Index(X, backend=backend, n_jobs=3)
        batch_result = index.query(queries, 5)
        single_results = [index.query(query[None], 5) for query in queries]
    oracle.assert_exact(batch_result, X, queries, 5)
    oracle.assert_exact(map(np.concatenate, zip(*single_results, strict=True)), X, queries, 5)


@pytest.mark.parametrize("dtype", SUBNORMAL_SCALES)
@pytest.mark.parametrize("backend", ["numba", "kdtree"])
def test_searchers_keep_subnormals(backend, dtype):
    X, queries = make_subnormal_data(dtype, 300)
    rows, query_rows = (Dataset(array, float(np.abs(array).max())) for array in (X, queries))
    expected_distances, expected_indices = oracle.search(X, queries, 5)
    radii = expected_distances[:, -1].copy()
    with flush_subnormals():
        searcher = registry.get_backend(backend).build(rows, resolve_metric("euclidean"), 3)
        knn_result, range_result = (
            searcher.search_knn(query_rows, 5),
            searcher.search_range(query_rows, radii),
        )
    np.testing.assert_array_equal(knn_result, (expected_distances, expected_indices))
    first_five = range_result.offsets[:-1, None] + np.arange(5)
    np.testing.assert_array_equal(range_result.distances[first_five], expected_distances)


def test_sparse_search_keeps_subnormals():
    X, queries = make_subnormal_data("float64")
    sparse_rows, sparse_queries = sparse.csr_array(X), sparse.csr_array(queries)
    with flush_subnormals():
        result = anyknn.search(sparse_rows, sparse_queries, 5, "cosine", n_jobs=3)
    oracle.assert_exact(result, X, queries, 5, "cosine")

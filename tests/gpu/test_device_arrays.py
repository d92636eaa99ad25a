"""Arrays that are already on a device are searched there, and the results stay there."""

import pickle

import numpy as np
import pytest

import anyknn
from tests import datasets, oracle


def download(result):
    return tuple(array.get() for array in result)


def download_ragged(result):
    return [download(arrays) for arrays in result]


@pytest.mark.parametrize(
    ("backend", "metric"),
    [("cupy", metric) for metric in ("euclidean", "cosine", "inner_product", "manhattan")]
    + [("cupy_tree", metric) for metric in ("euclidean", "cosine")],
)
@pytest.mark.parametrize("data", ["zero_rows", "duplicates", "ties", "float16", "bytes", "subnormal"])
def test_every_search(gpu, metric, data, backend):
    X, queries = datasets.make(data, 200, 12, 10)
    rows, device_queries = gpu.to_device(X, 1), gpu.to_device(queries, 1)
    index = anyknn.Index(rows, metric, backend=backend)
    oracle.assert_exact(download(index.query(device_queries, 5)), X, queries, 5, metric)
    oracle.assert_exact(index.query(queries, 5), X, queries, 5, metric)
    oracle.assert_exact(download(index.query(None, 3)), X, None, 3, metric)
    oracle.assert_exact_radius(
        download_ragged(index.query_radius(device_queries, 1.0)), X, queries, 1.0, metric
    )
    oracle.assert_exact_radius(download_ragged(index.query_radius(None, 1.0)), X, None, 1.0, metric)
    matrix = anyknn.pairwise_distances(device_queries, rows, metric).get()
    np.testing.assert_array_equal(matrix, oracle.distance_matrix(X, queries, metric))
    assert gpu.devices_used == {1}


def test_neither_input_nor_results_visit_the_host(gpu):
    X, queries = datasets.make("float32", 3000, 40, 64)
    rows, device_queries = gpu.to_device(X), gpu.to_device(queries)
    index = anyknn.Index(rows)
    gpu.reset_counters()
    index.query(device_queries, 1)
    assert gpu.downloaded + gpu.uploaded < X.nbytes / 20  # a sample of 31 rows sets the center and scale
    gpu.reset_counters()
    result = index.query(device_queries, 50)
    assert gpu.downloaded + gpu.uploaded < 4 * len(queries)
    oracle.assert_exact(download(result), X, queries, 50)
    assert index.plan(1, 1)[:2] == ("cupy", "the data is already on the GPU")


@pytest.mark.parametrize("options", [{}, {"device": 1}, {"device": [0, 1]}, {"backend": "numpy"}], ids=str)
@pytest.mark.parametrize("are_rows_on_device", [False, True])
def test_results_reach_the_queries_device_wherever_the_search_runs(gpu, options, are_rows_on_device):
    X, queries = datasets.make("zero_rows", 300, 20, 10)
    index = anyknn.Index(gpu.to_device(X) if are_rows_on_device else X, "cosine", **options)
    result = index.query(gpu.to_device(queries), 70)
    assert result[0].device == result[1].device == 0
    oracle.assert_exact(download(result), X, queries, 70, "cosine")
    result = download_ragged(index.query_radius(gpu.to_device(queries), 1.0))
    oracle.assert_exact_radius(result, X, queries, 1.0, "cosine")
    assert bool(gpu.launches) == ("backend" not in options)


def test_queries_on_a_device_take_an_index_that_ran_on_the_cpu_there(gpu):
    X, queries = datasets.make("float32", 50, 2, 3)
    index = anyknn.Index(X)
    index.query(queries, 1)
    assert not gpu.launches
    oracle.assert_exact(download(index.query(gpu.to_device(queries, 1), 1)), X, queries, 1)
    assert gpu.devices_used == {1}


@pytest.mark.parametrize("memory", [60_000, 100_000])
def test_failed_allocations(gpu, memory):
    X, _ = datasets.make("float32", 300, 0, 10)
    index = anyknn.Index(gpu.to_device(X), copy=False)
    gpu.memory_bytes = memory
    oracle.assert_exact(download(index.query(None, 4)), X, None, 4)
    assert gpu.failed_allocation_count


def test_copies_adds_batches_and_pickles(gpu):
    X, queries = datasets.make("float32", 300, 5, 4)
    rows = gpu.to_device(X[:100])
    index = anyknn.Index(rows)
    rows.values[:] = 0
    gpu.reset_counters()
    index.add(gpu.to_device(X[100:200]))
    assert gpu.downloaded < 100
    batches = [download(batch) for batch in index.query_batches(None, 2, batch_size=64)]
    oracle.assert_exact([np.concatenate(parts) for parts in zip(*batches, strict=True)], X[:200], None, 2)
    oracle.assert_exact(pickle.loads(pickle.dumps(index)).query(None, 2), X[:200], None, 2)
    index.add(X[200:220])
    oracle.assert_exact(download(index.query(None, 2)), X[:220], None, 2)
    index.add(gpu.to_device(X[220:].astype(np.float64)))
    oracle.assert_exact(download(index.query(gpu.to_device(queries), 9)), X, queries, 9)


def test_strided_and_boolean_arrays(gpu):
    X, queries = (a > 0 for a in datasets.make("normal", 200, 5, 24))
    result = anyknn.search(gpu.to_device(X)[::-1, ::2], gpu.to_device(queries)[:, ::2], 3)
    oracle.assert_exact(download(result), X[::-1, ::2], queries[:, ::2], 3)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_bad_values_are_named(gpu, dtype, value, word):
    X = np.ones((3000, 3), dtype)
    X[2998, 1] = value
    with pytest.raises(ValueError, match=f"{word} at row 2998, column 1"):
        anyknn.Index(gpu.to_device(X))


def test_shapes(gpu):
    index = anyknn.Index(gpu.to_device(np.ones((5, 3))))
    assert index.query(gpu.to_device(np.ones((0, 3))), 2)[1].shape == (0, 2)
    with pytest.raises(ValueError, match="has 2 columns"):
        index.query(gpu.to_device(np.ones((1, 2))), 1)
    with pytest.raises(ValueError, match="must be 2-D"):
        index.query(gpu.to_device(np.ones(3)), 1)

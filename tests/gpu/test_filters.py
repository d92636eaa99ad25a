"""The brute-force cascade on the emulator: pipelines, radius estimates, and what follows an overflow."""

import numpy as np
import pytest
from scipy import stats

import anyknn
from anyknn.backends.gpu import block
from anyknn.backends.gpu.brute import cascade, float_filters, int8_filter
from anyknn.backends.gpu.brute.int8_kernels import MMA, WGMMA
from tests import datasets, oracle
from tests.gpu.conftest import FILTERS, force_filter
from tests.gpu.test_search import assert_every_search_is_exact

INT8_FILTERS = ["int8_mma", "int8_wgmma"]


def assert_knn_is_exact(X, queries, k, metric="euclidean"):
    oracle.assert_exact(anyknn.search(X, queries, k, metric, backend="cupy"), X, queries, k, metric)


@pytest.fixture
def short_lists(monkeypatch):
    monkeypatch.setattr(float_filters, "SPARE_HITS", 16)
    monkeypatch.setattr(int8_filter, "MIN_HITS", 1)
    monkeypatch.setattr(int8_filter, "LIST_SPARE_HITS", 64)


@pytest.mark.parametrize(
    ("name", "major", "column_count"),
    [("float16", 8, count) for count in (9, 96, 128, 161)]
    + [("int8_mma", 8, count) for count in (9, 128, 190, 320, 400)]
    + [("int8_wgmma", 9, count) for count in (9, 128, 190, 768, 1000)],
)
def test_pipelines_over_many_tiles(gpu, monkeypatch, filter_runs, name, major, column_count):
    gpu.major = major
    force_filter(monkeypatch, name)
    assert_knn_is_exact(*datasets.make("float32", 2600, 5, column_count), 3)
    assert set(filter_runs) == {name}


def test_queries_stay_in_shared_memory_while_they_fit():
    widths = {MMA: (99 << 10, 320), WGMMA: (227 << 10, 832)}
    for kernel, (shared_bytes, max_resident) in widths.items():
        assert kernel.plan_pipeline(max_resident, shared_bytes).are_queries_resident
        assert not kernel.plan_pipeline(max_resident + 1, shared_bytes).are_queries_resident
        assert kernel.plan_pipeline(cascade.MAX_TENSOR_COLUMNS, shared_bytes).shared_bytes < shared_bytes


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
def test_queries_in_several_blocks(gpu, monkeypatch, filter_runs, name, metric):
    gpu.major, gpu.multiprocessor_count = 9, 6
    force_filter(monkeypatch, name)
    assert_knn_is_exact(*datasets.make("float32", 1100, 270, 33), 3, metric)
    assert set(filter_runs) == {name}


@pytest.mark.parametrize("name", ["int8_mma", "float16", "float32"])
@pytest.mark.parametrize(
    ("metric", "p"), [("l2", 2), ("cosine", 2), ("ip", 2), ("l1", 1), ("p", 0.5), ("p", 9)]
)
@pytest.mark.parametrize("data", ["normal", "tiny"])
def test_filters_pass_few_rows_even_of_sorted_data(gpu, monkeypatch, short_lists, name, data, metric, p):
    force_filter(monkeypatch, name)
    X, queries = datasets.make(data, 4000, 4, 12)
    anyknn.search(X[np.argsort(X[:, 0])], queries, 4, metric, p, "cupy")
    assert gpu.launches["reset_search"] == 1


@pytest.mark.parametrize("name", INT8_FILTERS)
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
def test_sample_tiles_give_a_radius_for_one_pass(gpu, monkeypatch, short_lists, filter_runs, name, metric):
    gpu.major = 9
    monkeypatch.setattr(int8_filter, "SAMPLE_DIVISOR", 4)
    force_filter(monkeypatch, name)
    assert_knn_is_exact(*datasets.make("float32", 13_000, 6, 20), 3, metric)
    assert (gpu.launches["estimate_radii"], gpu.launches["refine_hits"], filter_runs[name]) == (1, 1, 1)


@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
@pytest.mark.parametrize("data", ["float32", "bytes"])
def test_an_underestimated_radius_is_repeated_in_the_same_stage(gpu, monkeypatch, filter_runs, data, metric):
    monkeypatch.setattr(int8_filter, "MIN_HITS", 1)
    monkeypatch.setattr(int8_filter, "choose_sample_rank", lambda k, fraction, failure_probability: 1)
    assert_knn_is_exact(*datasets.make(data, 4200, 12, 20), 10, metric)
    assert filter_runs == {"int8_mma": 2}


@pytest.mark.parametrize("k", [1, 2, 10, 100, 5000])
def test_the_sample_rank_is_the_least_that_rarely_fails(k):
    rank = int8_filter.choose_sample_rank(k, 1 / 16, 1e-5)
    assert stats.binom.sf(rank - 1, k - 1, 1 / 16) <= 1e-5 < stats.binom.sf(rank - 2, k - 1, 1 / 16)


@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
@pytest.mark.parametrize(("low", "dtype"), [(0, np.uint8), (-128, np.int8), (0, np.float32)])
def test_bytes_lose_nothing_to_quantization(gpu, monkeypatch, metric, low, dtype):
    rng = np.random.default_rng(0)
    X = (low + rng.integers(256, size=(600, 40)) * (rng.random((600, 40)) < 0.7)).astype(dtype)
    # With the measured error inflated a millionfold, every row would be a candidate unless it is zero.
    for name in ["INT8_ROW_MARGINS"] + (["INT8_QUERY_MARGINS"] if metric == "euclidean" else []):
        monkeypatch.setattr(int8_filter.bounds, name, int8_filter.bounds.Int8Margins(residual_factor=1e6))
    capacities, storage = [], cascade.ReservoirStorage
    monkeypatch.setattr(
        cascade, "ReservoirStorage", lambda *given: capacities.append(given[3]) or storage(*given)
    )
    radii = oracle.search(X, X[:9], 3, metric)[0][:, -1]
    assert len(anyknn.Index(X, metric, backend="cupy").query_radius_flat(X[:9], radii).indices) == 27
    assert capacities[-1].sum() < 300


def test_unit_queries_among_bytes_stay_in_the_int8_stage(gpu, short_lists, filter_runs):
    X, queries = datasets.make("bytes", 4000, 4, 32)
    assert_knn_is_exact(X, queries / np.linalg.norm(queries, axis=1, keepdims=True), 3, "inner_product")
    assert filter_runs == {"int8_mma": 1}


def test_an_overflow_moves_down_the_cascade(gpu, short_lists, filter_runs):
    X, queries = datasets.make("clusters", 6000, 10, 16)
    assert_knn_is_exact(X, queries, 3)
    assert set(filter_runs) == {"int8_mma", "float16", "float32"} and gpu.launches["reset_search"] == 3
    gpu.reset_counters()
    X[1000:] = queries[4]
    assert_knn_is_exact(X, queries, 3)
    assert gpu.launches["reset_search"] == 4  # the scan


def test_tight_clusters_and_duplicates_stay_in_the_int8_stage(gpu, filter_runs):
    for data in ("clusters", "duplicates"):
        assert_knn_is_exact(*datasets.make(data, 6000, 4, 16), 3)
    assert set(filter_runs) == {"int8_mma"}


@pytest.mark.parametrize(("data", "radius"), [("clusters", 4.0), ("normal", 4.0), ("normal", np.inf)])
def test_range_lists_that_overflow(gpu, short_lists, filter_runs, data, radius):
    X, queries = datasets.make(data, 4000, 5, 16)
    result = anyknn.Index(X, backend="cupy").query_radius(queries, radius)
    oracle.assert_exact_radius(result, X, queries, radius)
    assert filter_runs.total() > 1


@pytest.mark.parametrize("name", ["int8_mma", "float32"])
def test_a_reservoir_too_large_for_shared_memory(gpu, monkeypatch, name):
    monkeypatch.setattr(block, "MAX_SHARED_RESERVOIR_BYTES", 0)
    force_filter(monkeypatch, name)
    assert_knn_is_exact(*datasets.make("ties", 1500, 9, 10), 70)


def test_rows_too_wide_for_any_filter(gpu, monkeypatch, filter_runs):
    monkeypatch.setattr(cascade, "MAX_FLOAT32_COLUMNS", 2)
    assert_every_search_is_exact(*datasets.make("ties", 900, 7, 3))
    assert not filter_runs

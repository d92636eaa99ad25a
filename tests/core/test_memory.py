"""Memory limits hold, and results that cannot fit are rejected."""

import os
import subprocess
import sys
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

import anyknn
from anyknn.core.memory import ResultTooLargeError, format_size, parse_limit
from tests import datasets, oracle

CAPPED_SEARCH = """
import resource, sys
import numpy as np, psutil, anyknn

directory, free_bytes, limit = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]) or None
queries = np.load(f"{directory}/queries.npy")
backend = sys.argv[4]
warm_up = np.load(f"{directory}/X.npy", mmap_mode="r")[:3000]
anyknn.search(warm_up, queries, 5, backend=backend)  # libraries load before the cap
cap = psutil.Process().memory_info().data + free_bytes
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
try:
    np.load(f"{directory}/X.npy")
except MemoryError:
    index = anyknn.Index(f"{directory}/X.npy", backend=backend, memory_limit=limit)
    np.savez(f"{directory}/result.npz", *index.query(queries, 5))
else:
    sys.exit(77)
"""
LIMIT = 16 << 20


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("large")
    rng = np.random.default_rng(0)
    X = rng.integers(0, 4, (4 * LIMIT // (32 * 4), 32), np.uint8).astype(np.float32, order="F")
    queries = rng.integers(0, 4, (24, 32)).astype(np.float32)
    np.save(directory / "X.npy", X)
    np.save(directory / "queries.npy", queries)
    return directory, anyknn.search(X, queries, 5)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
@pytest.mark.parametrize("limit", [LIMIT, 0], ids=["given", "default"])
@pytest.mark.parametrize(
    "backend", [name for name in anyknn.available_backends() if not name.startswith("cupy")]
)
def test_four_times_the_limit_under_a_real_cap(large_file, backend, limit):
    directory, in_memory = large_file
    command = [sys.executable, "-c", CAPPED_SEARCH, str(directory), str(LIMIT), str(limit), backend]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}  # each thread's stack would count against the cap
    process = subprocess.run(
        command, env=environment, cwd=Path(anyknn.__file__).parents[1], capture_output=True, text=True
    )
    if process.returncode == 77:
        pytest.skip("this kernel does not enforce RLIMIT_DATA")
    assert process.returncode == 0, process.stderr
    with np.load(directory / "result.npz") as result:
        assert [result[name].tobytes() for name in result] == [part.tobytes() for part in in_memory]


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_allocations_stay_under_the_limit(large_file, metric):
    directory, _ = large_file
    queries = np.load(directory / "queries.npy")
    anyknn.search(queries, queries, 5, metric)
    with assert_peak_below(LIMIT):
        anyknn.search(directory / "X.npy", queries, 5, metric, backend="numpy", memory_limit=LIMIT)


def test_a_huge_k_is_rejected_with_its_size_and_the_alternative():
    index = anyknn.Index(np.arange(2e6)[:, None])
    with pytest.raises(ResultTooLargeError, match=r"about 32 TB.*Index\.query_batches"):
        index.query(None, 10**6)


def test_a_huge_radius_is_rejected_with_its_size_and_the_alternative():
    index = anyknn.Index(np.arange(2e6)[:, None])
    with pytest.raises(ResultTooLargeError, match=r"about [\d.]+ TB.*Index\.query_batches"):
        index.query_radius(None, np.inf)


def test_a_huge_batch_is_rejected():
    index = anyknn.Index(np.arange(2e6)[:, None])
    with pytest.raises(ResultTooLargeError, match="batch_size"):
        next(index.query_batches(None, 10**6, batch_size=10**6))


def test_a_rejected_result_can_be_streamed():
    X, queries = datasets.make("ties", 200, 100, 3)
    index = anyknn.Index(X, memory_limit="100kB")
    with pytest.raises(ResultTooLargeError, match="320 kB, but only 100 kB"):
        index.query(queries, 200)
    with pytest.raises(ResultTooLargeError):
        index.query_radius(queries, 99)
    batches = list(index.query_batches(queries, 200))
    assert max(2 * distances.nbytes for distances, _ in batches) < 100_000
    oracle.assert_exact([np.vstack(part) for part in zip(*batches, strict=True)], X, queries, 200)


def test_one_wide_radius_does_not_get_a_small_result_rejected():
    X = np.arange(3000.0)[:, None]
    radii = np.r_[np.inf, np.zeros(2999)]
    result = anyknn.Index(X, memory_limit="1MB").query_radius_flat(X, radii)
    assert np.diff(result.offsets).tolist() == [3000] + [1] * 2999


def test_queries_that_match_themselves_do_not_get_a_small_result_rejected():
    X = np.arange(4064.0)[:, None]  # the sampled queries are all among the sampled rows
    result = anyknn.Index(X, memory_limit="500kB").query_radius_flat(X, 0)
    assert result.indices.tolist() == list(range(4064))


def make_skewed_rows(row_count, duplicate_count, layout):
    """Return 2-D rows of which `duplicate_count` coincide, and each row's match count at radius 0."""
    rng = np.random.default_rng(0)
    X, counts = rng.random((row_count, 2)), np.ones(row_count, np.int64)
    duplicates = {
        "contiguous": np.arange(row_count // 2 + 1, row_count // 2 + 1 + duplicate_count),
        "odd": 1 + 2 * rng.choice(row_count // 2, duplicate_count, replace=False),  # an even stride skips all
    }[layout]
    X[duplicates], counts[duplicates] = 0.5, duplicate_count
    return X, counts


@contextmanager
def assert_peak_below(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("layout", ["contiguous", "odd"])
def test_skewed_radius_searches_stay_under_the_limit(layout):
    X, counts = make_skewed_rows(32_000 - 1, 1300, layout)  # 27 MB of matches
    anyknn.Index(X, backend="kdtree").query_radius(X[:2000:2], 0)  # loads the kernels
    index = anyknn.Index(X, backend="kdtree", memory_limit=LIMIT)
    for search in (index.query_radius, index.query_radius_flat):
        with assert_peak_below(LIMIT), pytest.raises(ResultTooLargeError, match="query_batches"):
            search(X, 0)
    with assert_peak_below(LIMIT):
        actual = [len(row) for _, batch in index.query_batches(None, radius=0) for row in batch]
    np.testing.assert_array_equal(actual, counts - 1)
    with pytest.raises(ResultTooLargeError, match="batch_size"):
        next(index.query_batches(None, radius=0, batch_size=len(X)))


@pytest.mark.parametrize("backend", ["numpy", "numba", "kdtree"])
@pytest.mark.parametrize("limit", ["150kB", "1MB"], ids=["blocks_and_two_passes", "one_shard"])
def test_a_radius_search_that_is_split_is_exact(backend, limit):
    X, _ = make_skewed_rows(1500, 80, "odd")
    index = anyknn.Index(X, backend=backend, memory_limit=limit)
    oracle.assert_exact_radius(index.query_radius(None, 0.001), X, None, 0.001)
    batches = list(index.query_batches(X, radius=0.001, batch_size=700))
    assert [len(indices) for _, indices in batches] == [700, 700, 100]
    oracle.assert_exact_radius([np.concatenate(part) for part in zip(*batches, strict=True)], X, X, 0.001)


def test_one_query_whose_matches_exceed_the_limit_is_rejected():
    index = anyknn.Index(np.zeros((20_000, 1)), memory_limit="100kB")
    with pytest.raises(ResultTooLargeError, match="one query"):
        next(index.query_batches([[0]], radius=0))


@pytest.mark.parametrize(
    ("limit", "size"),
    [
        ("2GB", 2 * 10**9),
        (" 512 mib ", 2**29),
        (".5G", 5 * 10**8),
        ("1e6", 10**6),
        (1e6, 10**6),
        (None, None),
    ],
)
def test_limits_are_parsed(limit, size):
    assert parse_limit(limit) == size


@pytest.mark.parametrize("limit", ["lots", "", "-1GB", "2 GB more", 0, 2, True, np.nan, [1]])
def test_invalid_limits_are_rejected(limit):
    with pytest.raises(ValueError, match="memory_limit"):
        anyknn.Index([[0]], memory_limit=limit)


def test_sizes_are_written_in_round_units():
    assert [format_size(size) for size in (12, 999_999, 1_234_567_890)] == ["12 B", "1 MB", "1.23 GB"]


@pytest.mark.parametrize(
    ("metric", "convert"),
    [
        ("haversine", np.asarray),
        ("seuclidean", np.asarray),
        ("canberra", np.asarray),
        ("euclidean", sparse.csr_array),
    ],
)
def test_skewed_radius_searches_stay_under_the_limit_with_any_searcher(metric, convert):
    limit, (X, counts) = 4 << 20, make_skewed_rows(4000 - 1, 700, "odd")  # 8 MB of matches
    X = convert(X)
    index = anyknn.Index(
        X, metric, backend="kdtree" if metric in ("haversine", "seuclidean") else "auto", memory_limit=limit
    )
    index.query_radius(X[:400:2], 0)  # loads the kernels
    with assert_peak_below(limit), pytest.raises(ResultTooLargeError, match="query_batches"):
        index.query_radius_flat(X, 0)
    with assert_peak_below(limit):
        actual = [len(row) for _, batch in index.query_batches(None, radius=0) for row in batch]
    np.testing.assert_array_equal(actual, counts - 1)


def test_candidates_that_refinement_rejects_stay_under_the_limit():
    limit, rng = 4 << 20, np.random.default_rng(0)
    X = np.column_stack([np.full(1500, 2.0), rng.random(1500) * 1e-7])  # past a pole the bound is this loose
    with pytest.warns(UserWarning, match="radians"):
        index = anyknn.Index(X, "haversine", backend="numpy", memory_limit=limit)
    with assert_peak_below(limit):
        result = index.query_radius_flat(X, 0)
    np.testing.assert_array_equal(result.indices, np.arange(len(X)))

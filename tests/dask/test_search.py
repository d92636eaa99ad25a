"""`anyknn.dask.search` on a cluster of worker processes gives the bits of one machine."""

import os
import pickle
from collections import Counter

import numpy as np
import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import anyknn
from tests import datasets, oracle
from tests.conformance import METRICS

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")
anyknn_dask = pytest.importorskip("anyknn.dask")

SHARD_PER_CHUNK = 1  # a shard size that joins no chunks
LAYOUTS = {
    "one": (300,),
    "even": (100, 100, 100),
    "uneven": (1, 250, 2, 47),
    "empty": (0, 120, 0, 0, 180, 0),
    "below_k": (4,) * 75,  # three levels of merging
}


def make_sharded(X, row_counts):
    return da.from_array(X, (tuple(row_counts), -1))


def assert_same_bits(result, expected):
    assert [(a.dtype, a.shape, a.tobytes()) for a in result] == [
        (a.dtype, a.shape, a.tobytes()) for a in expected
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ties_for_any_shard_layout(client, layout):
    X, queries = datasets.make("ties", 300, 40, 3)
    lazy = anyknn_dask.search(
        make_sharded(X, LAYOUTS[layout]), make_sharded(queries, (39, 0, 1)), 20, shard_size=1
    )
    assert all(isinstance(part, da.Array) and part.shape == (40, 20) for part in lazy)
    result = dask.compute(*lazy)
    assert_same_bits(result, anyknn.search(X, queries, 20))
    oracle.assert_exact(result, X, queries, 20)


@pytest.mark.parametrize(("metric", "p"), METRICS[:8])
def test_every_metric_and_the_self_query(client, metric, p):
    X, queries = datasets.make("ties", 300, 30, 3)  # with zero vectors, and more duplicates than k
    index = anyknn_dask.Index(make_sharded(X, LAYOUTS["uneven"]), metric, p, shard_size=SHARD_PER_CHUNK)
    result, self_result = dask.compute(index.query(queries, 300), index.query(None, 5))
    oracle.assert_exact(result, X, queries, 300, metric, p)
    oracle.assert_exact(self_result, X, None, 5, metric, p)


@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    row_counts=st.lists(st.integers(0, 20), min_size=1, max_size=12).filter(
        lambda row_counts: sum(row_counts) > 1
    ),
    query_row_counts=st.lists(st.integers(0, 5), min_size=1, max_size=3),
    data=st.sampled_from(["ties", "duplicates", "zero_rows", "float16", "bytes", "outliers"]),
    metric=st.sampled_from([metric for metric, _ in METRICS[:6]]),
    shard_size=st.integers(1, 2000),
    draws=st.data(),
)
def test_any_layout(row_counts, query_row_counts, data, metric, shard_size, draws):
    X, queries = datasets.make(data, sum(row_counts), sum(query_row_counts), 4)
    k = draws.draw(st.integers(1, len(X)))
    columns_apart = da.from_array(X, (tuple(row_counts), (3, 1)))
    lazy = anyknn_dask.search(
        columns_apart, make_sharded(queries, query_row_counts), k, metric, shard_size=shard_size
    )
    oracle.assert_exact(dask.compute(*lazy, scheduler="sync"), X, queries, k, metric)


def test_local_arrays_data_frames_and_unknown_chunks(client):
    import dask.dataframe as dd
    import pandas as pd

    X, queries = datasets.make("ties", 300, 700, 3)
    keep = X[:, 0] >= 0
    frame, array = dd.from_pandas(pd.DataFrame(X, columns=list("abc")), 4), make_sharded(X, LAYOUTS["even"])
    for rows in (X[keep], X[keep].tolist(), frame[frame["a"] >= 0], array[array[:, 0] >= 0]):
        result = dask.compute(*anyknn_dask.search(rows, queries, 6, shard_size="2kB"))
        assert_same_bits(result, anyknn.search(X[keep], queries, 6))


def test_files_are_read_by_the_workers(client, tmp_path):
    X, queries = datasets.make("float32", 20000, 10, 16)
    np.save(tmp_path / "X.npy", X)
    np.save(tmp_path / "queries.npy", queries)
    lazy = anyknn_dask.search(tmp_path / "X.npy", tmp_path / "queries.npy", 4, shard_size="300kB")
    assert len(distributed.protocol.pickle.dumps(lazy)) < X.nbytes / 20
    oracle.assert_exact(dask.compute(*lazy), X, queries, 4)


def test_later_edits_do_not_change_a_lazy_search(client):
    X, queries = datasets.make("normal", 50, 5, 3)
    edited = X.copy(), queries.copy()
    lazy = anyknn_dask.search(*edited, 3)
    edited[0][:], edited[1][:] = 0, 0
    oracle.assert_exact(dask.compute(*lazy), X, queries, 3)


def test_a_replaced_npy_file_is_refused(client, tmp_path):
    X, queries = datasets.make("normal", 50, 5, 3)
    np.save(tmp_path / "X.npy", X)
    np.save(tmp_path / "other.npy", X[::-1])
    index = anyknn_dask.Index(tmp_path / "X.npy")
    os.replace(tmp_path / "other.npy", tmp_path / "X.npy")
    with pytest.raises(ValueError, match="changed after it was opened"):
        dask.compute(*index.query(queries, 3))


def test_masked_targets_are_refused():
    targets = np.ma.masked_equal([10, -999, 30], -999)
    with pytest.raises(ValueError, match="targets is masked at row 1"):
        anyknn_dask.Index([[0], [1], [2]], targets=targets).persist()


def get_built_indexes(dask_worker):
    shards = [value[0] for key, value in dask_worker.data.items() if key[0].startswith("anyknn_shard")]
    return {shard.first_row: (id(shard._index), shard._index.n_jobs) for shard in shards if shard._index}


def pop_received_shards(dask_worker):
    """Since the last call."""
    keys = [key for sent in dask_worker.transfer_incoming_log for key in sent["keys"]]
    dask_worker.transfer_incoming_log.clear()
    return [key[1] for key in keys if key[0].startswith(("anyknn_load", "anyknn_shard"))]


@pytest.fixture
def no_stealing_client(cluster, client):
    """A client without work stealing, which depends on timing."""
    stealing = cluster.scheduler.extensions["stealing"]
    cluster.sync(stealing.stop)
    client.run(pop_received_shards)
    yield client
    cluster.sync(stealing.start)


def count_searches_per_worker(client, lazy):
    with distributed.get_task_stream(client) as stream:
        result = dask.compute(*lazy)
    workers = [task["worker"] for task in stream.data if task["key"][0].startswith("anyknn_search")]
    return result, sorted(Counter(workers).values())


def test_a_small_set_goes_once_to_each_worker_and_the_queries_are_split(no_stealing_client):
    X, queries = datasets.make("ties", 300, 4000, 3)
    index = anyknn_dask.Index(make_sharded(X, LAYOUTS["even"])).persist()
    assert index.n_shards == 1
    for _ in range(2):
        result, searches = count_searches_per_worker(no_stealing_client, index.query(queries, 3))
        assert_same_bits(result, anyknn.search(X, queries, 3))
        assert searches == [4, 4]
        no_stealing_client.amm.run_once()  # drops spare replicas now, as Dask does every few seconds
    assert sorted(no_stealing_client.run(pop_received_shards).values()) == [[], [0]]


def test_shards_are_not_transferred_and_are_indexed_once(no_stealing_client):
    X, queries = datasets.make("float32", 4000, 600, 8)
    index = anyknn_dask.Index(make_sharded(X, (1000,) * 4), shard_size=SHARD_PER_CHUNK).persist()
    assert count_searches_per_worker(no_stealing_client, index.query(queries, 3))[1] == [4, 4]
    built = no_stealing_client.run(get_built_indexes)
    no_stealing_client.amm.run_once()
    oracle.assert_exact(dask.compute(*index.query(queries[:9], 5)), X, queries[:9], 5)
    assert no_stealing_client.run(get_built_indexes) == built
    assert sorted(first_row for shards in built.values() for first_row in shards) == [0, 1000, 2000, 3000]
    assert {threads for shards in built.values() for _, threads in shards.values()} == {1}
    assert list(no_stealing_client.run(pop_received_shards).values()) == [[], []]


def test_chunks_already_on_a_worker_are_searched_there(no_stealing_client):
    X, queries = datasets.make("normal", 400, 5, 3)
    workers = list(no_stealing_client.nthreads())
    halves = [
        no_stealing_client.scatter(X[:200], workers=workers[1]),
        no_stealing_client.scatter(X[200:], workers=workers[0]),
    ]
    rows = da.concatenate([da.from_delayed(half, (200, 3), float) for half in halves]).persist()
    distributed.wait(rows)
    index = anyknn_dask.Index(rows, shard_size=SHARD_PER_CHUNK)
    oracle.assert_exact(dask.compute(*index.query(queries, 3)), X, queries, 3)
    assert [replica.worker for replica in index._replicas] == workers[::-1]


def test_placement_follows_sizes_and_threads():
    from anyknn.dask.placement import assign_replicas, build_schedule

    replicas = assign_replicas([10] * 8, [["a"]] * 8, {"a": 1, "b": 3})
    assert Counter(replica.worker for replica in replicas) == {"a": 2, "b": 6}
    replicas = assign_replicas([30, 10], [[], []], dict.fromkeys("abcd", 1))
    assert [(replica.shard, replica.worker) for replica in replicas] == [
        (0, "a"),
        (1, "b"),
        (0, "c"),
        (0, "d"),
    ]
    assert build_schedule(assign_replicas([5], [[]], {"a": 1, "b": 2})) == [[0, 1, 1]]


def test_with_no_cluster_the_work_stays_in_this_process():
    X, queries = datasets.make("ties", 300, 20, 3)
    readers = []
    rows = make_sharded(X, LAYOUTS["even"]).map_blocks(lambda chunk: readers.append(1) or chunk, meta=X[:0])
    index = anyknn_dask.Index(rows, shard_size=SHARD_PER_CHUNK).persist()
    oracle.assert_exact(dask.compute(*index.query(queries, 4)), X, queries, 4)
    oracle.assert_exact(dask.compute(*index.query(None, 4)), X, None, 4)
    assert len(readers) == 3


def test_a_shard_is_pickled_without_its_index():
    X, queries = datasets.make("normal", 500, 3, 8)
    (shard,) = anyknn_dask.Index(X)._shards.compute(scheduler="sync")
    result = shard.search_knn(queries, 2)
    assert dask.sizeof.sizeof([shard]) >= X.nbytes
    assert len(pickle.dumps(shard)) < 1.1 * X.nbytes
    assert pickle.loads(pickle.dumps(shard)).search_knn(queries, 2).tobytes() == result.tobytes()


def test_a_worker_killed_mid_job_changes_nothing(client):
    X, queries = datasets.make("ties", 2000, 900, 4)
    started, resume = distributed.Queue(), distributed.Event()

    def block_until_resumed(chunk, block_id=None):
        if block_id[0] == 5 and not resume.is_set():
            distributed.secede()  # the worker carries on with other batches
            started.put(os.getpid())
            resume.wait(120)
        return chunk

    index = anyknn_dask.Index(make_sharded(X, (250,) * 8), shard_size=SHARD_PER_CHUNK).persist()
    slow_queries = make_sharded(queries, (100,) * 9).map_blocks(block_until_resumed, meta=queries[:0])
    lazy = dask.persist(*index.query(slow_queries, 12))
    killed_pid = started.get(timeout=120)
    next(distributed.as_completed(distributed.futures_of(lazy)))  # some results are in, and some are not
    assert killed_pid in client.run(os.getpid, on_error="ignore").values()
    psutil.Process(killed_pid).kill()
    resume.set()
    assert_same_bits(dask.compute(*lazy), anyknn.search(X, queries, 12))
    client.wait_for_workers(2, timeout=120)
    assert killed_pid not in client.run(os.getpid).values()


@pytest.mark.parametrize("name", ["X", "queries"])
def test_a_bad_value_is_named_by_its_global_row(client, name):
    data = {"X": np.ones((300, 3)), "queries": np.ones((300, 3))}
    data[name][252, 1] = np.nan
    lazy = anyknn_dask.search(*(make_sharded(rows, LAYOUTS["uneven"]) for rows in data.values()), 2)
    with pytest.raises(ValueError, match=f"{name} contains NaN at row 252, column 1"):
        dask.compute(*lazy)


def test_persist_raises_for_a_bad_value(client):
    with pytest.raises(ValueError, match="X contains infinity at row 2, column 0"):
        anyknn_dask.Index(
            make_sharded(np.array([[0], [1], [np.inf]]), (2, 1)), shard_size=SHARD_PER_CHUNK
        ).persist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": 7}, "at most n_rows=6, got k=7"),
        ({"X": da.ones((0, 2))}, "no rows"),
        ({"X": da.ones(6)}, "2-D"),
        ({"X": da.ones((6, 2), dtype=complex)}, "real numbers"),
        ({"queries": da.ones((2, 3))}, "3 columns"),
        ({"queries": [[1, np.inf]]}, "infinity at row 0, column 1"),
        ({"metric": "far"}, "unknown metric"),
        ({"backend": "fast"}, "unknown backend"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"shard_size": 0}, "shard_size"),
        ({"shard_size": "big"}, "shard_size"),
    ],
)
def test_bad_input_is_refused_before_any_work(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        anyknn_dask.search(**{"X": da.ones((6, 2)), "queries": da.ones((2, 2)), "k": 1, **change})

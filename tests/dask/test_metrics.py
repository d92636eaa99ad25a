"""Every metric, and sparse rows, give the local result through Dask."""

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.metrics import DistanceMetric

import anyknn
from anyknn.backends.metrics import get_metric_names
from tests.core.test_metrics import hellinger  # noqa: F401 (a fixture)
from tests.dask.test_search import anyknn_dask, assert_same_bits, da, dask

RNG = np.random.default_rng(0)
DATA = RNG.integers(-2, 3, size=(110, 4)) * np.array([0.1, 0.3, 1, 7])  # with ties and zeros
DATA[50:90] *= 1.5  # so that no shard has the statistics of all the rows
X, QUERIES = DATA[:90], DATA[90:]
LABELS, TARGETS = RNG.integers(3, size=90), RNG.random(90, np.float32)
ROW_COUNTS = (3, 0, 47, 40)
SPARSE_METRICS = ["euclidean", "sqeuclidean", "manhattan", "cosine"]


def compute_scaled_manhattan(a, b, factor):
    return factor * abs(a - b).sum()


PARAMETERIZED = [
    ("minkowski", {"p": 3}),
    ("minkowski", {"p": 1, "w": [1, 2, 0, 0.5]}),
    ("seuclidean", {"V": [1, 2, 3, 4]}),
    ("mahalanobis", {"V": np.eye(4) + 0.5}),
    ("mahalanobis", {"VI": np.eye(4) + 0.5}),
    ("mahalanobis", {"V": np.ones((4, 4))}),
    ("hamming", {"w": [1, 2, 3, 4]}),
    (compute_scaled_manhattan, {"factor": 2}),
    (DistanceMetric.get_metric("canberra"), None),
]
CASES = [(name, None) for name in get_metric_names()] + PARAMETERIZED


@pytest.fixture
def sync_scheduler():
    with dask.config.set(scheduler="sync"):
        yield


def make_data(metric):
    if metric == "haversine":
        return X[:, :2], QUERIES[:, :2]
    if metric == "precomputed":
        return cdist(X, X), cdist(np.vstack([X[:2], QUERIES]), X)
    if metric == "nan_euclidean":
        data = np.where(np.random.default_rng(1).random(DATA.shape) < 0.4, np.nan, DATA)
        data[np.isnan(data).all(axis=1)] = 0
        return data[:90], data[90:]
    return X, QUERIES


def make_chunked(rows, convert=None, row_counts=ROW_COUNTS):
    chunked = da.from_array(rows, (row_counts, -1))
    return chunked.map_blocks(convert, meta=convert((0, 0))) if convert else chunked


def assert_matches_local_index(lazy_rows, rows, queries, metric, params=None):
    index = anyknn_dask.Index(lazy_rows, metric, metric_params=params, shard_size=1).persist()
    local = anyknn.Index(rows, metric, metric_params=params)
    assert index.n_shards == (1 if metric == "precomputed" else 3)
    for table, k in (queries, 7), (queries, 90), (None, 5):
        assert_same_bits(dask.compute(*index.query(table, k)), local.query(table, k))


@pytest.mark.parametrize(("metric", "params"), CASES)
def test_index_matches_the_local_index(sync_scheduler, metric, params):
    rows, queries = make_data(metric)
    assert_matches_local_index(make_chunked(rows), rows, queries, metric, params)


@pytest.mark.parametrize(
    ("metric", "params"), [("mahalanobis", None), ("precomputed", None), PARAMETERIZED[7]]
)
def test_metrics_are_sent_to_worker_processes(client, metric, params):
    rows, queries = make_data(metric)
    assert_matches_local_index(make_chunked(rows), rows, queries, metric, params)


@pytest.mark.parametrize("is_gathered", [True, False])
@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis"])
def test_variances_are_learned_from_all_the_rows(sync_scheduler, monkeypatch, metric, is_gathered):
    if not is_gathered:
        monkeypatch.setattr("anyknn.dask.metrics.MAX_GATHERED_VALUES", 0)
        monkeypatch.setattr("anyknn.dask.scaling.CHUNK_VALUES", 100)
    results = [
        dask.compute(*anyknn_dask.search(make_chunked(X, None, counts), QUERIES, 5, metric, shard_size=1))
        for counts in (ROW_COUNTS, (90,))
    ]
    assert_same_bits(*results)
    params = {"V": X.var(axis=0, ddof=1)} if metric == "seuclidean" else {"VI": np.linalg.inv(np.cov(X.T))}
    expected = np.sort(cdist(QUERIES, X, metric, **params))[:, :5]
    np.testing.assert_allclose(results[0][0], expected, atol=1e-12)

    rows = np.column_stack([X, np.full(90, 0.1)])  # a constant column, whose mean rounds
    learned = anyknn_dask.Index(make_chunked(rows), metric).metric.params["V"]
    tolerance = 0 if is_gathered or metric == "seuclidean" else 1e-12
    np.testing.assert_allclose(learned, anyknn.Index(rows, metric).metric_params["V"], rtol=tolerance)


@pytest.mark.parametrize("metric", SPARSE_METRICS)
@pytest.mark.parametrize("convert", [sparse.csr_array, sparse.coo_matrix])
def test_sparse_chunks_match_dense_rows(sync_scheduler, metric, convert):
    assert_matches_local_index(make_chunked(X, convert), X, QUERIES, metric)
    expected, queries = anyknn.search(X, QUERIES, 5, metric), make_chunked(QUERIES, convert, (0, 20))
    for rows in X, convert(X):
        assert_same_bits(
            dask.compute(*anyknn_dask.search(rows, queries, 5, metric, shard_size="1kB")), expected
        )


def test_wide_sparse_rows_stay_sparse(client):
    rows = sparse.csr_array(X)
    # Each column keeps its index mod 8, and so its position in the order of summation.
    wide = sparse.csr_array((rows.data, rows.indices * (10**8 + 1), rows.indptr), shape=(90, 10**9))
    index = anyknn_dask.Index(wide, shard_size="2kB")
    wide.data[:] = 0  # the index has its own copy
    assert index.n_shards == 2
    assert_same_bits(dask.compute(*index.query(None, 5)), anyknn.search(X, None, 5))


def test_a_sparse_precomputed_graph(sync_scheduler):
    graph = anyknn.KNeighborsTransformer(6).fit_transform(X)
    for queries in graph, None:
        lazy = anyknn_dask.search(graph, queries, 5, "precomputed", shard_size="1kB")
        assert_same_bits(dask.compute(*lazy), anyknn.search(graph, queries, 5, "precomputed"))


@pytest.mark.parametrize(
    "params",
    [
        *(
            {"metric": name}
            for name in ["haversine", "precomputed", "nan_euclidean", "correlation", "jaccard"]
        ),
        {"metric": "mahalanobis", "scale": "robust", "weights": "distance"},
        {"metric": "nan_euclidean", "feature_weights": [1, 2, 3, 4], "n_neighbors": 80},
        {"p": 3, "metric_params": {"w": [1, 2, 3, 4]}},
        {"metric": compute_scaled_manhattan, "metric_params": {"factor": 2}},
    ],
)
def test_estimators_match_the_local_ones(sync_scheduler, params):
    rows, queries = make_data(params.get("metric"))
    assert_estimators_match(make_chunked(rows), rows, queries, params)


def assert_estimators_match(lazy_rows, rows, queries, params):
    for name, y, method in ("Classifier", LABELS, "predict_proba"), ("Regressor", TARGETS, "predict"):
        model = getattr(anyknn_dask, f"KNeighbors{name}")(shard_size=1, **params).fit(lazy_rows, y)
        local = getattr(anyknn, f"KNeighbors{name}")(**params).fit(rows, y)
        for table in queries, None:
            lazy, expected = getattr(model, method)(table), getattr(local, method)(table)
            assert lazy.dtype == expected.dtype
            assert_same_bits([lazy.compute()], [expected])


@pytest.mark.parametrize("scale", [None, "minmax", "standard", "robust"])
def test_estimators_on_sparse_rows_and_queries(sync_scheduler, monkeypatch, scale):
    monkeypatch.setattr("anyknn.dask.scaling.CHUNK_VALUES", 250)  # several blocks of columns
    params, queries = {"scale": scale, "weights": "distance"}, sparse.csr_array(QUERIES)
    assert_estimators_match(make_chunked(X, sparse.csr_array), sparse.csr_array(X), queries, params)
    assert_estimators_match(make_chunked(X), X, queries, params)


def test_a_data_frame_with_missing_values(sync_scheduler):
    import dask.dataframe as dd
    import pandas as pd

    table = pd.DataFrame(make_data("nan_euclidean")[0], columns=list("abcd"))
    frame = dd.from_pandas(table, 3)
    model = anyknn_dask.KNeighborsClassifier(metric="nan_euclidean", shard_size=1).fit(frame, LABELS)
    expected = anyknn.KNeighborsClassifier(metric="nan_euclidean").fit(table, LABELS).predict(table)
    assert model.predict(frame).compute().tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("metric", "convert", "value"),
    [("euclidean", sparse.csr_array, np.nan), ("nan_euclidean", None, np.inf), ("precomputed", None, -1)],
)
def test_an_error_has_the_global_row_and_column(client, metric, convert, value):
    rows = make_data(metric)[0]
    queries = rows.copy()
    queries[61, 2] = value
    with pytest.raises(anyknn.InvalidValueError, match="row 61, column 2") as raised:
        dask.compute(*anyknn_dask.search(rows, make_chunked(queries, convert), 3, metric))
    assert (raised.value.name, raised.value.row, raised.value.column) == ("queries", 61, 2)


@pytest.mark.parametrize(
    ("convert", "metric", "params", "message"),
    [
        (None, "haversine", None, "2 dimensions"),
        (None, "precomputed", None, "square"),
        (None, "seuclidean", {"V": [1, 2]}, r"shape \(4,\)"),
        (None, "mahalanobis", {"W": 1}, "metric_params"),
        (sparse.csr_array, "mahalanobis", None, "sparse"),
    ],
)
def test_invalid_metric_arguments_are_refused_by_the_constructor(convert, metric, params, message):
    with pytest.raises(ValueError, match=message):
        anyknn_dask.Index(make_chunked(X, convert), metric, metric_params=params)


@pytest.mark.usefixtures("hellinger")
def test_a_registered_metric_runs_on_workers_that_did_not_register_it(client):
    rows, queries = abs(X), abs(QUERIES)
    model = anyknn_dask.KNeighborsRegressor(metric="hellinger", shard_size=1).fit(make_chunked(rows), TARGETS)
    expected = anyknn.search(np.sqrt(rows), np.sqrt(queries), 5)
    assert_same_bits(dask.compute(*model.kneighbors(queries)), expected)
    assert_same_bits(anyknn.NearestNeighbors(metric="hellinger").fit(rows).kneighbors(queries), expected)

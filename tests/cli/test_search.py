"""`anyknn search` with every metric and with sparse rows, and the location of invalid values."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.metrics import pairwise

import anyknn
from anyknn.backends import registry
from anyknn.backends.metrics import get_metric_names
from anyknn.io import predict, source
from anyknn.io.search import search_file
from anyknn.io.training import read_training
from anyknn.io.writer import TableWriter
from tests import oracle
from tests.cli.conftest import write_csv
from tests.core.test_metrics import hellinger  # noqa: F401 (a fixture)

VALUES = np.random.default_rng(0).random((310, 12))
SPARSE_VALUES = np.where(VALUES > 0.6, VALUES, 0)
SCIPY_NAMES = {"l1": "cityblock", "manhattan": "cityblock", "l2": "euclidean", "p": "euclidean"}
SCIPY_NAMES |= {"infinity": "chebyshev", "sokalmichener": "rogerstanimoto", "nan_euclidean": "euclidean"}
BOOLEAN_NAMES = ("dice", "hamming", "jaccard", "rogerstanimoto", "russellrao", "sokalsneath", "yule")


def parse_neighbors(result, k=3):
    return tuple(
        np.array([result.column(f"{name}_{rank + 1}") for rank in range(k)], dtype).T
        for name, dtype in (("distance", float), ("neighbor", int))
    )


def assert_nearest(result, matrix):
    """Compare with a reference matrix, whose rounding may order near ties differently."""
    distances, indices = parse_neighbors(result)
    assert_allclose(distances, np.sort(matrix)[:, :3], atol=1e-7)
    assert_allclose(distances, np.take_along_axis(matrix, indices, axis=1), atol=1e-7)


def save_dense(values):
    np.save("base.npy", values[10:])
    np.save("queries.npy", values[:10])
    return values[10:], values[:10]


def save_sparse(values, sparse_format="csr"):
    for name, rows in ("base", values[10:]), ("queries", values[:10]):
        sparse.save_npz(name, sparse.coo_array(rows).asformat(sparse_format))
    return save_dense(values)


@pytest.mark.parametrize("metric", sorted(set(get_metric_names()) - {"precomputed"}))
def test_every_metric(cli, metric):
    name = SCIPY_NAMES.get(metric, metric)
    values = VALUES > 0.5 if name in BOOLEAN_NAMES else VALUES[:, :2] if name == "haversine" else VALUES
    X, queries = save_dense(values)
    learned = {"seuclidean": {"V": VALUES[10:].var(axis=0, ddof=1)}}
    learned["mahalanobis"] = {"VI": np.linalg.inv(np.cov(VALUES[10:].T))}
    if name in ("inner_product", "ip", "dot"):
        result = cli(f"search base.npy queries.npy -k 3 --metric {metric}")
        assert_array_equal(parse_neighbors(result), oracle.search(X, queries, 3, "inner_product"))
        return
    if name == "haversine":
        matrix = pairwise.haversine_distances(queries, X)
    else:
        matrix = cdist(queries, X, name, **learned.get(name, {}))
    assert_nearest(cli(f"search base.npy queries.npy -k 3 --metric {metric} --memory-limit 70kB"), matrix)


@pytest.mark.parametrize(
    ("metric", "params"),
    [
        ("seuclidean", {"V": list(range(1, 13))}),
        ("minkowski", {"p": 3, "w": list(range(12))}),
        ("mahalanobis", {"VI": (np.eye(12) + 1).tolist()}),
    ],
)
def test_metric_params(cli, metric, params):
    X, _ = save_dense(VALUES)
    matrix = cdist(X, X, metric, **params) + np.diag(np.full(len(X), np.inf))
    assert_nearest(cli(f"search base.npy -k 3 --metric {metric} --metric-params", json.dumps(params)), matrix)


def test_precomputed(cli):
    _, queries = save_dense(cdist(VALUES, VALUES[10:]))
    assert_nearest(cli("search base.npy queries.npy -k 3 --metric precomputed"), queries)


def test_missing_cells_are_kept_for_nan_euclidean(cli):
    X, queries = save_dense(np.where(VALUES < 0.1, np.nan, VALUES))
    write_csv("queries.csv", None, np.where(np.isnan(queries), None, queries).tolist())
    result = cli("search base.npy queries.csv -k 3 --metric nan_euclidean --missing keep")
    assert_nearest(result, pairwise.nan_euclidean_distances(queries, X))
    assert f"Kept: {np.isnan(X).sum()} cells as NaN" in result.err


def test_a_registered_metric(cli, hellinger):  # noqa: F811
    X, queries = save_dense(VALUES)
    expected = oracle.search(np.sqrt(X), np.sqrt(queries), 3)
    assert_array_equal(parse_neighbors(cli("search base.npy queries.npy -k 3 --metric", hellinger)), expected)
    np.save("y.npy", np.arange(len(X)) % 3)
    cli("fit base.npy --label y.npy -k 3 -o model.anyknn --metric", hellinger)
    assert_array_equal(parse_neighbors(cli("predict model.anyknn queries.npy --neighbors")), expected)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.parametrize(
    "files", ["base.npz queries.npz", "base.npz queries.npy", "base.npy queries.npz", "base.npz"]
)
def test_sparse_rows(cli, monkeypatch, files, metric):
    monkeypatch.setattr(source, "BATCH_ROWS", 7)
    X, queries = save_sparse(SPARSE_VALUES, "csc" if metric == "cosine" else "coo")
    result = cli(f"search {files} -k 3 --metric {metric} --memory-limit 70kB")
    expected = oracle.search(X, queries if "queries" in files else None, 3, metric)
    assert_array_equal(parse_neighbors(result), expected)
    assert "SciPy sparse float64" in result.err


def test_wide_sparse_rows_stay_sparse(cli):
    rows = sparse.csr_array(SPARSE_VALUES)
    rows = sparse.csr_array((rows.data, rows.indices << 20, rows.indptr), (len(VALUES), 12 << 20))
    sparse.save_npz("base-1", rows[:100])
    sparse.save_npz("base-2", rows[100:])
    result = cli("search base-*.npz base-*.npz -k 3")
    assert_nearest(result, cdist(SPARSE_VALUES, SPARSE_VALUES))


def test_sparse_and_dense_queries_for_a_dense_model(cli):
    X, queries = save_sparse(SPARSE_VALUES)
    np.save("y.npy", np.arange(len(X)) % 3)
    expected = oracle.search(X, np.vstack([queries] * 3), 3)
    for command in "search base.npy", "predict --neighbors --label y.npy base.npy":
        assert_array_equal(
            parse_neighbors(cli(f"{command} queries.npy queries.npz queries.npy -k 3")), expected
        )


def test_missing_values_in_sparse_rows(cli):
    values = SPARSE_VALUES.copy()
    values[15, 7] = np.nan
    X, queries = save_sparse(values)
    assert (
        "base.npz has nan at row 5, column '7'; set --missing skip" in cli("search base.npz", fails=True).err
    )
    result, kept = cli("search base.npz queries.npz -k 3 --missing skip"), np.delete(np.arange(len(X)), 5)
    assert_array_equal(parse_neighbors(result)[1], kept[oracle.search(X[kept], queries, 3)[1]])
    assert "1 row with missing values in 7" in result.err


def test_progress_is_reported_during_a_search_without_a_filter(cli, monkeypatch):
    monkeypatch.setattr(predict, "MIN_BATCH_SIZE", 100)
    monkeypatch.setattr(predict, "PRODUCTS_PER_BATCH", 10**7)
    save_dense(VALUES)
    base, calls = read_training(["base.npy"], source.ReadOptions(), target=None), []
    index = anyknn.Index(base.rows, "canberra")
    search_file(index, base, None, TableWriter("out.csv"), 1, progress=lambda *call: calls.append(call))
    assert calls == [(100, 1 / 3), (200, 2 / 3), (300, 1)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("search base.npy --metric nearest", "--metric nearest is unknown; choose from"),
        ("search base.npy --metric-params [1]", "--metric-params takes a JSON object"),
        ('search base.npy --metric-params {"w":[[1],[1,2]]}', "--metric-params takes a JSON object"),
        ('search base.npy --metric seuclidean --metric-params {"W":1}', "takes only ['V']"),
        ("search base.npy --metric cosine -p 3", "cannot go with --metric cosine"),
        ("search base.npy --missing keep", "requires --metric nan_euclidean"),
        ("predict base.npy queries.npy --label 0 --missing keep", "requires --metric nan_euclidean"),
        ("search base.npz --metric haversine", "sparse"),
        ("search base.npz --columns 0", "--columns 0: columns cannot be selected"),
        ("search base.npz --missing median", "does not support sparse rows"),
        ("search base.npz narrow.npz", "narrow.npz has 5 columns"),
        ("search damaged.npz", "cannot read damaged.npz as a SciPy sparse matrix"),
        ("predict base.npz queries.npz", "fit a model on it from Python"),
    ],
)
def test_invalid_options(cli, arguments, message):
    save_sparse(SPARSE_VALUES)
    sparse.save_npz("narrow", sparse.eye_array(5))
    np.savez("damaged", format="csc", shape=[2, 2], data=[1.0], indices=[10**6], indptr=[0, 1, 1])
    assert message in cli(arguments, fails=True).err


@pytest.mark.parametrize(
    "command",
    [
        "search large.csv --drop y",
        "search valid.csv valid.csv large.csv --drop y",
        "fit valid.csv large.csv --label y -o model.anyknn",
        "predict valid.csv valid.csv large.csv --label y",
        "evaluate valid.csv large.csv --label y",
    ],
)
@pytest.mark.parametrize("missing", ["error", "skip"])
def test_an_invalid_value_is_located_in_its_file(cli, command, missing):
    rows = [[f"r{row}", row % 2, row % 3, row * 0.5] for row in range(9)]
    write_csv("valid.csv", ["id", "y", "a", "b"], rows)
    rows[2] = rows[3] = [""] * 4
    rows[6][3] = 1e200
    write_csv("large.csv", ["id", "y", "a", "b"], rows)
    assert (
        "large.csv has 1e+200 at row 6, column 'b'" in cli(f"{command} --missing {missing}", fails=True).err
    )


@pytest.mark.parametrize("command", ["search", "predict", "explain", "evaluate"])
def test_the_backend_is_reported_without_log_records(cli, sample, monkeypatch, command):
    monkeypatch.setattr("anyknn.core.dispatcher.log_decision", lambda decision: None)
    options = "--drop kind" if command == "search" else "--label kind"
    errors = cli(f"{command} train.csv queries.csv {options} --backend numpy").err
    assert errors.count("Backend: numpy (asked for by name)") == 1


def test_cupy_tree_is_a_backend(cli):
    X, _ = save_dense(VALUES[:, :2])
    is_unavailable = bool(registry.get_backend("cupy_tree").get_unavailable_reason())
    result = cli("search base.npy -k 3 --backend cupy_tree", fails=is_unavailable)
    if is_unavailable:
        assert "backend 'cupy_tree' cannot be used" in result.err
    else:
        assert_array_equal(parse_neighbors(result), oracle.search(X, None, 3))

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline

from anyknn import KNeighborsClassifier, NearestNeighbors
from anyknn.backends.cpu.sparse import searcher
from tests import datasets, oracle

from .helpers import assert_same

METRICS = ["euclidean", "sqeuclidean", "manhattan", "cosine"]


def make_sparse_data(name, n, m, d, density, seed):
    rng = np.random.default_rng(seed)
    return [part * (rng.random(part.shape) < density) for part in datasets.make(name, n, m, d, seed)]


def assert_exact(X, Q, k, metric):
    model = NearestNeighbors(n_neighbors=k, metric=metric, n_jobs=2).fit(sparse.csr_array(X))
    result = model.kneighbors(sparse.csr_array(Q))
    oracle.assert_exact(result, X, Q, k, metric)
    oracle.assert_exact(model.kneighbors(), X, None, k, metric)
    radius = result[0][0, -1]
    oracle.assert_exact_radius(model.radius_neighbors(Q, radius), X, Q, radius, metric)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    name=st.sampled_from(sorted(set(datasets.MAKERS) - {"float16", "underflow"})),
    metric=st.sampled_from(METRICS),
    d=st.sampled_from([1, 7, 20, 90]),
    density=st.sampled_from([0.0, 0.03, 0.3, 1.0]),
    k=st.sampled_from([1, 4, 39]),
    seed=st.integers(0, 1000),
)
def test_the_same_bits_as_the_dense_definition(name, metric, d, density, k, seed):
    assert_exact(*make_sparse_data(name, 40, 9, d, density, seed), k, metric)


@pytest.mark.parametrize("metric", METRICS)
def test_values_whose_squares_underflow(metric):
    assert_exact(*make_sparse_data("underflow", 40, 9, 20, 0.5, 0), 4, metric)


@pytest.mark.parametrize("metric", METRICS)
def test_the_margin_is_needed(metric, monkeypatch):
    offset = 1e15 if metric == "manhattan" else 1e8  # differences as small as the rounding error
    X, Q = np.split(np.random.default_rng(0).random((220, 12)) + offset * (np.arange(12) == 0), [200])
    assert_exact(X, Q, 3, metric)
    monkeypatch.setattr(searcher, "get_filter_margin", lambda n_terms: 0.0)
    with pytest.raises(AssertionError):
        assert_exact(X, Q, 3, metric)


def test_a_billion_columns_stay_sparse():
    X, Q = make_sparse_data("normal", 30, 5, 16, 0.3, 0)

    def spread_out(rows):
        rows = sparse.csr_array(rows)
        columns = rows.indices + rows.indices // 8 * 8 * 10**8
        return sparse.csr_array((rows.data, columns, rows.indptr), shape=(rows.shape[0], 10**9))

    model = KNeighborsClassifier().fit(spread_out(X), np.arange(30) % 2)
    oracle.assert_exact(model.kneighbors(spread_out(Q)), X, Q, 5)
    assert model.explain(spread_out(Q)).shares.shape == (25, 10**9)


def test_unsorted_repeated_and_zero_entries_are_read_without_being_changed():
    rows = sparse.csr_matrix(([1.0, 2.0, 3.0, 0.0, 4.0], [2, 0, 2, 1, 1], [0, 3, 4, 5]), shape=(3, 3))
    model = NearestNeighbors(n_neighbors=3, metric="cosine").fit(rows)
    oracle.assert_exact(model.kneighbors(rows), rows.toarray(), rows.toarray(), 3, "cosine")
    assert rows.indices.tolist() == [2, 0, 2, 1, 1]


@pytest.mark.parametrize("form", [sparse.coo_array, sparse.csc_matrix, sparse.lil_array])
def test_formats_pickling_and_dense_training_rows(form):
    X, Q = make_sparse_data("bytes", 40, 9, 20, 0.3, 0)
    for rows in X, form(X):
        model = pickle.loads(pickle.dumps(NearestNeighbors().fit(rows)))
        assert_same(model.kneighbors(form(Q)), oracle.search(X, Q, 5))


def test_nan_is_located():
    rows = np.eye(5)
    rows[3, 1] = np.nan
    with pytest.raises(ValueError, match="NaN at row 3, column 1"):
        NearestNeighbors().fit(sparse.csr_array(rows))


def test_classifying_documents():
    texts = ["cats purr", "cats chase mice", "stocks fell", "stocks and bonds rose"]
    model = make_pipeline(TfidfVectorizer(), KNeighborsClassifier(1, metric="cosine"))
    model.fit(texts, ["pets", "pets", "money", "money"])
    assert model.predict(["bonds fell", "mice"]).tolist() == ["money", "pets"]

"""`partial_fit`, `fitted_state` and `restore`."""

import copy

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import anyknn
from anyknn import KNeighborsClassifier, KNeighborsRegressor

from .helpers import assert_same, make_blobs

OPTIONS = [{}, {"scale": "standard"}, {"feature_weights": [1, 2, 3, 4]}, {"metric": "mahalanobis"}]


@pytest.mark.parametrize("params", OPTIONS)
@pytest.mark.parametrize("estimator_class", [KNeighborsClassifier, KNeighborsRegressor])
def test_partial_fit_equals_one_fit(estimator_class, params):
    X, y, Q = make_blobs()
    X, y, weights = X[np.argsort(-y)], -np.sort(-y), np.where(np.arange(120) // 30 == 1, 3.0, 1.0)
    if estimator_class is KNeighborsClassifier:  # later classes sort first and have longer names
        y, params = np.array(["aaa", "bb", "c"])[y], {**params, "class_weight": "balanced"}
    model = estimator_class(**params)
    for first in range(0, 120, 10):
        row_slice = slice(first, first + 10)
        model.partial_fit(
            X[row_slice],
            y[row_slice].tolist(),
            sample_weight=weights[row_slice] if first // 30 == 1 else None,
        )
        reference_model = estimator_class(**params).fit(
            X[: row_slice.stop], y[: row_slice.stop], sample_weight=weights[: row_slice.stop]
        )
        assert_array_equal(model.predict(Q), reference_model.predict(Q))
        assert_same(model.kneighbors(), reference_model.kneighbors())


def test_partial_fit_extends_the_existing_index():
    X = make_blobs()[0]
    model = anyknn.NearestNeighbors().partial_fit(X[:100])
    (segment,) = model._get_index()._segments
    index = model.partial_fit(X[100:])._get_index()
    assert index._segments[0] is segment
    assert len(index) == model.n_samples_fit_ == 120


@pytest.mark.parametrize("estimator_class", [KNeighborsClassifier, KNeighborsRegressor])
def test_partial_fit_on_a_shallow_copy_leaves_the_original_as_it_was(estimator_class):
    X, y, Q = make_blobs()
    model = estimator_class(1).fit(X, y)
    before = model.predict(Q)
    assert (copy.copy(model).partial_fit(Q, np.full(len(Q), 7)).predict(Q) == 7).all()
    assert_array_equal(model.predict(Q), before)


@pytest.mark.parametrize("forms", [(np.array, sparse.csr_array), (sparse.csr_matrix, np.array)])
def test_partial_fit_mixes_dense_and_sparse(forms):
    X = make_blobs()[0]
    model = anyknn.NearestNeighbors().fit(forms[0](X[:100])).partial_fit(forms[1](X[100:]))
    assert_same(model.kneighbors(), anyknn.search(X, None, 5))


def test_declared_classes_get_columns():
    model = KNeighborsClassifier(1).partial_fit([[0]], ["b"], classes=["c", "a", "b"])
    assert model.predict_proba([[0]]).tolist() == [[0, 1, 0]]


def test_a_failed_fit_changes_nothing():
    X, y, Q = make_blobs()
    model = KNeighborsClassifier().fit(X, y)
    expected = model.predict_proba(Q)
    for method, rows, labels in [
        (model.partial_fit, [[0, 0, 0, np.nan]], [9]),
        (model.partial_fit, [[0, 0, 0, 0]], ["text"]),
        (model.partial_fit, [[0, 0, 0]], [9]),
        (model.fit, [[0, np.inf]], [9]),
    ]:
        with pytest.raises(ValueError, match=r"NaN|Mix of label|3 features|infinity"):
            method(rows, labels)
        assert (model.n_samples_fit_, model.n_features_in_) == (120, 4)
        assert_array_equal(model.predict_proba(Q), expected)


@pytest.mark.parametrize("params", OPTIONS)
@pytest.mark.parametrize(
    "estimator_class", [KNeighborsClassifier, KNeighborsRegressor, anyknn.RadiusNeighborsClassifier]
)
def test_restoring_around_a_memory_map(estimator_class, params, tmp_path):
    X, y, _ = make_blobs()
    frame = pd.DataFrame(X.astype(np.float32), columns=list("abcd"))
    model = estimator_class(**params).fit(frame, np.column_stack([y, y == 1]), sample_weight=y + 1)
    state = model.fitted_state()
    assert state.rows.dtype == np.float32
    np.save(tmp_path / "rows.npy", state.rows)
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    restored = estimator_class(**model.get_params()).restore(state._replace(rows=mapped))
    assert_array_equal(restored.predict(frame), model.predict(frame))
    assert restored.fitted_state().rows is mapped
    assert restored.scaling_ is state.scaling


def test_fit_keeps_small_dtypes_and_read_only_maps(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(40, dtype=np.uint8).reshape(10, 4))
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    assert np.shares_memory(anyknn.NearestNeighbors().fit(mapped).fitted_state().rows, mapped)
    assert anyknn.NearestNeighbors().fit(np.array(mapped)).fitted_state().rows.dtype == np.uint8

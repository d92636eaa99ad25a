"""Models whose files are replaced, overwritten or reopened by another process."""

import os
import pickle
import shutil
from operator import methodcaller
from pathlib import Path

import joblib
import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

import anyknn
from tests import oracle

from .helpers import assert_same

MAPPING_LIMIT = "200kB"  # each model file below is larger than a quarter of this
rng = np.random.default_rng(0)
X, OTHER_X, QUERIES = rng.random((3000, 4)), rng.random((3000, 4)), rng.random((6, 4))
Y, OTHER_Y = rng.random(3000), rng.random(3000)
EXPECTED = Y[oracle.search(X, QUERIES, 1)[1][:, 0]]


def save_model(path, rows, targets, **params):
    model = anyknn.KNeighborsRegressor(1, backend="numpy", **params).fit(rows, targets)
    anyknn.save(model, path, ids=np.argsort(targets))
    return path


def load_model(path, memory_limit):
    return anyknn.load(path, memory_limit=memory_limit, backend="numpy")


def run_in_worker(function, argument):
    return joblib.Parallel(2)([joblib.delayed(function)(argument)])[0]


def is_file_mapped(path):
    return path.resolve() in {Path(region.path) for region in psutil.Process().memory_maps()}


@pytest.fixture
def path(tmp_path):
    return save_model(tmp_path / "model.anyknn", X, Y)


@pytest.mark.parametrize("memory_limit", [None, MAPPING_LIMIT])
def test_workers_use_the_loaded_model_after_its_file_is_replaced(path, memory_limit):
    model = load_model(path, memory_limit)
    save_model(path, OTHER_X, OTHER_Y)
    assert_array_equal(model.predict(QUERIES), EXPECTED)
    assert_array_equal(run_in_worker(methodcaller("predict", QUERIES), model), EXPECTED)
    arrays = model.fitted_state().rows, model.ids_
    assert_same(run_in_worker(list, arrays), (X, np.argsort(Y)))


@pytest.mark.parametrize("params", [{}, {"metric": "canberra"}, {"scale": "minmax", "memory_limit": "100kB"}])
@pytest.mark.parametrize("layout", ["transposed", "reversed", "replaced"])
def test_workers_use_the_fitted_view_of_a_memory_map(tmp_path, layout, params):
    stored = {"transposed": X.T.copy(), "reversed": X[::-1], "replaced": X}[layout]
    np.save(tmp_path / "rows.npy", stored)
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    rows = {"transposed": mapped.T, "reversed": mapped[::-1], "replaced": mapped}[layout]
    model = anyknn.KNeighborsRegressor(1, backend="numpy", **params).fit(rows, Y)
    if layout == "replaced":
        np.save(tmp_path / "other.npy", OTHER_X)
        os.replace(tmp_path / "other.npy", tmp_path / "rows.npy")
    assert_array_equal(run_in_worker(methodcaller("predict", X[:9]), model), Y[:9])


def test_small_model_is_independent_of_its_file(path, tmp_path):
    model = load_model(path, None)
    shutil.copyfile(save_model(tmp_path / "other.anyknn", OTHER_X, OTHER_Y), path)
    assert_array_equal(model.predict(QUERIES), EXPECTED)


@pytest.mark.parametrize("change", ["overwrite", "overwrite and restore mtime", "truncate"])
def test_mapped_model_refuses_a_modified_file(path, tmp_path, change):
    model, status = load_model(path, MAPPING_LIMIT), path.stat()
    restored = anyknn.KNeighborsRegressor(1).restore(model.fitted_state())
    batches = model.kneighbors_batches(X)
    next(batches)
    shutil.copyfile(save_model(tmp_path / "other.anyknn", OTHER_X, OTHER_Y), path)
    if change == "truncate":
        os.truncate(path, 0)
    elif change == "overwrite and restore mtime":
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    for call in [
        lambda: model.predict(QUERIES),
        lambda: restored.predict(QUERIES),
        lambda: next(batches),
        lambda: model.predict_from_neighbors([[1.0]], [[0]]),
        lambda: model.explain(QUERIES),
        lambda: model.partial_fit(QUERIES, EXPECTED),
        lambda: anyknn.NearestNeighbors().fit(model),
        lambda: anyknn.save(model, tmp_path / "copy.anyknn"),
        lambda: pickle.dumps(model),
    ]:
        with pytest.raises(ValueError, match=r"model\.anyknn was modified in place.*load it again"):
            call()
    assert_array_equal(model.ids_, np.argsort(Y))
    assert_array_equal(model.fit(X, Y).predict(QUERIES), EXPECTED)


def test_model_fitted_on_a_path_refuses_a_modified_file(tmp_path):
    np.save(tmp_path / "rows.npy", X)
    model = anyknn.KNeighborsRegressor(1, backend="numpy").fit(tmp_path / "rows.npy", Y)
    assert_array_equal(model.predict(QUERIES), EXPECTED)
    np.save(tmp_path / "rows.npy", OTHER_X)
    with pytest.raises(ValueError, match="modified in place"):
        model.predict(QUERIES)


@pytest.mark.skipif(not psutil.LINUX, reason="lists the memory maps of the process")
@pytest.mark.parametrize("memory_limit", [None, MAPPING_LIMIT])
def test_saving_over_a_loaded_file_where_mapped_files_cannot_be_replaced(path, monkeypatch, memory_limit):
    assert is_file_mapped(path) is False
    model = load_model(path, memory_limit)
    assert is_file_mapped(path) == (memory_limit is not None)
    del model
    monkeypatch.setattr("anyknn.core.mappings.CAN_REPLACE_MAPPED_FILE", False)
    model = load_model(path, memory_limit)
    assert not is_file_mapped(path)
    anyknn.save(model, path)
    for loaded in model, load_model(path, memory_limit):
        assert_array_equal(loaded.predict(QUERIES), EXPECTED)

import json
import struct
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from scipy import sparse
from sklearn.base import clone

import anyknn
from anyknn.io import container
from tests import oracle

VERSION_1 = Path(__file__).parent / "fixtures" / "version1.anyknn"
COMMAND_LINE_MODEL = VERSION_1.with_stem("version1-command-line")
random = np.random.default_rng(0)
X, QUERIES, CODES = random.random((60, 4)), random.random((15, 4)), random.integers(3, size=60)


def save_and_load(model, tmp_path, **options):
    anyknn.save(model, tmp_path / "model.anyknn", **options)
    return anyknn.load(tmp_path / "model.anyknn")


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float32", ">f8"])
def test_rows_keep_their_dtype(tmp_path, dtype):
    rows = (X * 3).astype(int).astype(dtype)
    model = save_and_load(anyknn.NearestNeighbors().fit(rows), tmp_path)
    stored = model.fitted_state().rows
    assert stored.dtype == np.dtype(dtype).newbyteorder("=")
    oracle.assert_exact(model.kneighbors(QUERIES), rows, QUERIES, 5)


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["é", "", "b\n"]),
        np.array(["x", "01", "1"], object),
        np.array([-1, 2**40, 7]),
        np.array([True, False, True]),
    ],
)
def test_labels_ids_and_parameters_round_trip(tmp_path, labels):
    options = {
        "scale": "robust",
        "feature_weights": {1: 2.0},
        "class_weight": {labels.tolist()[0]: 3},
        "p": np.inf,
    }
    model = anyknn.KNeighborsClassifier(4, **options).fit(X, labels[CODES], sample_weight=1 + CODES)
    ids = [f"{row:03}" for row in range(60)]
    loaded = save_and_load(save_and_load(model, tmp_path, ids=ids), tmp_path)
    assert loaded.get_params() == model.get_params() and loaded.ids_.tolist() == ids
    assert loaded.classes_.dtype == model.classes_.dtype
    np.testing.assert_array_equal(loaded.predict(QUERIES), model.predict(QUERIES))
    np.testing.assert_array_equal(loaded.predict_proba(QUERIES), model.predict_proba(QUERIES))


@pytest.mark.parametrize(
    ("name", "parameters", "rows", "y"),
    [
        ("KNeighborsRegressor", {"weights": "distance"}, X, X[:, :2]),
        ("KNeighborsClassifier", {}, X, np.c_[CODES, CODES // 2]),
        ("KNeighborsClassifier", {"metric": "cosine"}, sparse.csr_array(X * (X > 0.3)), CODES),
        (
            "KNeighborsClassifier",
            {"metric": "mahalanobis", "metric_params": {"VI": np.diag([1.0, 2, 3, 4])}},
            X,
            CODES,
        ),
        ("RadiusNeighborsClassifier", {"radius": 0.3, "outlier_label": "most_frequent"}, X, CODES),
        ("RadiusNeighborsRegressor", {"radius": 0.9}, X, X[:, 0]),
        ("KNeighborsClassifierCV", {}, X, CODES),
        ("KNeighborsTransformer", {}, X, None),
    ],
)
def test_every_estimator_class(tmp_path, name, parameters, rows, y):
    def answers(model):
        return model.transform(QUERIES).toarray() if y is None else model.predict(QUERIES)

    model = getattr(anyknn, name)(**parameters).fit(rows, y)
    np.testing.assert_array_equal(answers(save_and_load(model, tmp_path)), answers(model))


def test_runtime_parameters_belong_to_load(tmp_path):
    model = anyknn.KNeighborsClassifier(backend="numpy", n_jobs=1).fit(X, CODES)
    assert save_and_load(model, tmp_path).backend == "auto"
    assert anyknn.load(tmp_path / "model.anyknn", n_jobs=3).n_jobs == 3


def test_size_is_that_of_the_data(tmp_path):
    rows, labels = (
        random.integers(256, size=(200_000, 3), dtype=np.uint8),
        random.integers(9, size=200_000, dtype=np.uint8),
    )
    save_and_load(anyknn.KNeighborsClassifier(scale="standard").fit(rows, labels), tmp_path)
    assert (tmp_path / "model.anyknn").stat().st_size < rows.nbytes + labels.nbytes + 4096


def test_what_needs_pickle_is_refused_and_nothing_is_lost(tmp_path):
    path = tmp_path / "model.anyknn"
    path.write_text("old")
    with pytest.raises(TypeError, match=r"weights=.*never code"):
        anyknn.save(anyknn.KNeighborsClassifier(weights=np.exp).fit(X, CODES), path)
    with pytest.raises(TypeError, match="without pickle"):
        anyknn.save(anyknn.KNeighborsClassifier().fit(X, CODES), path, ids=[object()] * 60)
    with pytest.raises(ValueError, match="not fitted"):
        anyknn.save(anyknn.KNeighborsClassifier(), path)
    with pytest.raises(TypeError, match="not Index"):
        anyknn.save(anyknn.Index(X), path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_version_1_file_still_loads():
    model = anyknn.load(VERSION_1)
    assert model.feature_names_in_.tolist() == ["x", "y"] and model.ids_.tolist() == [
        "001",
        "002",
        "003",
        "004",
    ]
    assert (model.n_neighbors, model.scale) == (3, "minmax")
    with pytest.warns(UserWarning, match="feature names"):
        assert model.predict([[0, 0], [1, 1.2]]).tolist() == ["B", "A"]


def test_version_1_regressor_loads():
    model = anyknn.load(VERSION_1.with_stem("version1-regressor"))
    expected = anyknn.KNeighborsRegressor(2, weights="distance", p=1, feature_weights=[1, 2])
    assert type(model) is type(expected) and model.get_params() == expected.get_params()
    state = model.fitted_state()
    assert state.rows.dtype == np.float32 and state.rows.tolist() == [[0, 0], [4, 0], [0, 4], [9, 9]]
    assert state.targets.tolist() == [[10, 1], [20, 2], [30, 3], [40, 4]]
    assert state.sample_weight.tolist() == [1, 3, 1, 1] and model.ids_.tolist() == [101, 102, 103, 104]
    assert np.array(state.scaling).tolist() == [[0, 0], [1, 1], [1, 2]]
    # The votes are 1/1 and 3/3 for rows 0 and 1, then 1/2 and 1/6 for rows 2 and 0.
    np.testing.assert_allclose(model.predict([[1, 0], [0, 3]]), [[15, 1.5], [25, 2.5]], rtol=1e-15)


def test_version_1_sparse_classifier_loads():
    model = anyknn.load(VERSION_1.with_stem("version1-sparse"))
    expected = anyknn.KNeighborsClassifier(3, metric="manhattan", class_weight={7: 3})
    assert type(model) is type(expected) and model.get_params() == expected.get_params()
    state = model.fitted_state()
    assert state.rows.format == "csr" and state.rows.dtype == np.int32
    assert state.rows.toarray().tolist() == [
        [1, 0, 0, 0, 0],
        [0, 2, 0, 0, 0],
        [0, 0, 0, 0, 3],
        [5, 0, 0, 0, 5],
    ]
    assert model.classes_[state.targets].tolist() == [-1, -1, 7, 7]
    queries = sparse.csr_array([[0, 0, 0, 0, 0], [5, 0, 0, 0, 4]])
    assert model.kneighbors(queries)[0].tolist() == [[1, 2, 3], [1, 6, 8]]
    assert model.predict_proba(queries).tolist() == [[2 / 5, 3 / 5], [1 / 7, 6 / 7]]


def test_version_1_command_line_model_loads():
    model = anyknn.load(COMMAND_LINE_MODEL)
    assert model.get_params() == anyknn.KNeighborsClassifier(1, scale="minmax").get_params()
    assert model.ids_.tolist() == ["007", "008", "009", "010"]
    assert model.schema_ == {
        "columns": ["id", "width", "note", "height", "grade"],
        "is_named": True,
        "features": [1, 3],
        "widths": [1, 1],
        "label": 4,
        "id": 0,
        "spellings": ["-1", "+1"],
        "medians": [],
    }
    assert model.fitted_state().rows.tolist() == [[0, 0], [1, 100], [4, 300], [4, 400]]
    assert np.array(model.scaling_).tolist() == [[0, 0], [4, 400], [1, 1]]
    # Without scaling, the nearest row to the second query would be row 1.
    assert model.predict(pd.DataFrame({"width": [1, 4], "height": [90, 150]})).tolist() == [1, -1]


def test_version_1_command_line_model_predicts_a_file(tmp_path):
    (tmp_path / "queries.csv").write_text("id,height,width\nq1,0,0\nq2,200,4\n")
    arguments = ["predict", COMMAND_LINE_MODEL, tmp_path / "queries.csv", "--neighbors", "--backend", "numpy"]
    output = subprocess.check_output([sys.executable, "-m", "anyknn", *arguments], text=True)
    assert output.splitlines()[1:] == ["q1,+1,1,007,0,+1", "q2,-1,1,009,0.25,-1"]


@pytest.mark.parametrize("method", ["fit", "restore"])
def test_new_training_rows_clear_ids_and_schema(tmp_path, method):
    model, rows, labels = anyknn.load(COMMAND_LINE_MODEL), X[:4, :2], [5, 5, 6, 6]
    model.set_params(n_neighbors=2).restore(model.fitted_state())
    with pytest.raises(ValueError, match="inconsistent"):
        model.fit(rows, labels[:3])
    assert len(model.ids_) == 4 and model.schema_["spellings"] == ["-1", "+1"]
    expected = clone(model).fit(rows, labels)
    model = model.fit(rows, labels) if method == "fit" else model.restore(expected.fitted_state())
    assert not hasattr(model, "ids_") and not hasattr(model, "schema_")
    loaded = save_and_load(model, tmp_path)
    assert not hasattr(loaded, "ids_") and not hasattr(loaded, "schema_")


def test_the_documented_layout_is_enough_to_read_the_rows():
    data = VERSION_1.read_bytes()
    magic, version, checksum, size, offset = struct.unpack_from("<8sIIQQ", data)
    assert (magic, version, checksum, size) == (b"\x89ANYKNN\n", 1, zlib.crc32(data[32:]), len(data))
    entry = json.loads(zlib.decompress(data[offset:]))["rows"]
    rows = np.ndarray(entry["shape"], entry["dtype"], data, entry["offset"])
    assert rows.tolist() == [[1, 1.1], [1, 1], [0, 0], [0, 0.1]]


def test_every_truncation_and_every_damaged_byte_is_refused(tmp_path):
    data, path = VERSION_1.read_bytes(), tmp_path / "model.anyknn"
    for at in range(1, len(data)):
        path.write_bytes(data[:at])
        with pytest.raises(ValueError, match="truncated"):
            anyknn.load(path)
        path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        with pytest.raises(ValueError, match=r"damaged|truncated|newer|not an anyknn"):
            anyknn.load(path)
    path.write_bytes(data[:8] + b"\2" + data[9:])
    with pytest.raises(ValueError, match=r"version 2.*upgrade"):
        anyknn.load(path)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    arrays.arrays(
        arrays.floating_dtypes() | arrays.integer_dtypes() | arrays.datetime64_dtypes(),
        arrays.array_shapes(min_side=0),
    ),
    st.lists(st.text()),
)
def test_any_array_and_text_round_trips(numbers, words):
    with tempfile.TemporaryDirectory() as directory:
        container.write_container(
            Path(directory, "file"), {"numbers": numbers.T, "words": np.array(words, object)}
        )
        content = container.read_container(Path(directory, "file"))
        np.testing.assert_array_equal(content["numbers"], numbers.T)
        assert content["words"].tolist() == words

"""The public interface: accepted input, rejected input, and ownership of the rows."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import anyknn
from tests import datasets, oracle

CPU_BACKENDS = ["numpy", "numba", "kdtree"]
DTYPES = [
    "bool",
    "u1",
    "i1",
    "u2",
    "i2",
    "u4",
    "i4",
    "u8",
    "i8",
    "f2",
    "f4",
    "f8",
    "longdouble",
    ">f4",
    ">f8",
    ">i2",
]


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_real_dtype(dtype, backend):
    rng, numpy_dtype = np.random.default_rng(0), np.dtype(dtype)
    if numpy_dtype.kind in "iu":
        limits = np.iinfo(numpy_dtype)
        data = rng.integers(limits.min, limits.max, (320, 11), dtype=numpy_dtype.newbyteorder("=")).astype(
            numpy_dtype
        )
        if numpy_dtype.itemsize == 8:
            data &= ~numpy_dtype.type(2047)  # at most 53 significant bits, so exact in float64
    else:
        data = (
            rng.normal(size=(320, 11)).astype(numpy_dtype)
            if numpy_dtype.kind == "f"
            else rng.random((320, 11)) < 0.5
        )
    oracle.assert_exact(anyknn.search(data[20:], data[:20], 4, backend=backend), data[20:], data[:20], 4)


def test_every_half_float_is_read_exactly():
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)][:, None]
    products = anyknn.pairwise_distances([[1.0]], values, "inner_product", backend="numba")
    np.testing.assert_array_equal(products[0], values[:, 0].astype(float))


def make_unaligned(array):
    raw = np.empty(array.nbytes + 1, np.uint8)[1:]
    raw[:] = array.view(np.uint8).ravel()
    return raw.view(array.dtype).reshape(array.shape)


def make_read_only(array):
    array.flags.writeable = False
    return array


LAYOUTS = [
    np.asfortranarray,
    lambda a: a[::-1, ::2],
    np.ndarray.tolist,
    pd.DataFrame,
    make_unaligned,
    make_read_only,
]


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(layout, backend):
    X, queries = map(layout, datasets.make("normal", 300, 20, 6))
    oracle.assert_exact(anyknn.search(X, queries, 3, backend=backend), X, queries, 3)


def test_a_data_frame_of_mixed_columns():
    frame = pd.DataFrame({"a": [1, 5, 9], "b": [True, False, True], "c": pd.array([0.5, 1, 2], "Float64")})
    assert anyknn.search(frame, frame[1:2], 2)[1].tolist() == [[1, 0]]


@pytest.mark.parametrize(
    ("alias", "p", "name"),
    [("l2", 2, "euclidean"), ("cityblock", 2, "manhattan"), ("l1", 2, "manhattan"), ("p", 1, "manhattan"),
     ("infinity", 2, "chebyshev"), ("minkowski", np.inf, "chebyshev"), ("minkowski", 2, "euclidean")],
)  # fmt: skip
def test_aliases(alias, p, name):
    X, queries = datasets.make("normal", 50, 5, 4)
    oracle.assert_exact(anyknn.search(X, queries, 3, alias, p), X, queries, 3, name)


def test_empty_and_minimal_shapes():
    assert [a.shape for a in anyknn.search(np.eye(3), np.empty((0, 3)), 2)] == [(0, 2)] * 2
    assert [a.shape for a in anyknn.search(np.eye(3), np.eye(3), 1)] == [(3, 1)] * 2
    assert [len(a) for a in anyknn.Index(np.eye(3)).query_radius(np.empty((0, 3)), 1)] == [0, 0]
    assert anyknn.pairwise_distances(np.empty((0, 3)), np.eye(3)).shape == (0, 3)


def test_identical_rows_exclude_themselves():
    assert anyknn.search(np.ones((6, 2)), None, 2)[1].tolist() == [[1, 2], [0, 2]] + [[0, 1]] * 4


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_later_edits_to_the_callers_array_change_nothing(backend):
    X, queries = datasets.make("float32", 300, 10, 4)
    index, original = anyknn.Index(X, backend=backend), X.copy()
    X[:] = X[::-1].copy()
    oracle.assert_exact(index.query(queries, 3), original, queries, 3)


def test_a_used_index_pickles():
    X, queries = datasets.make("float32", 300, 10, 4)
    index = anyknn.Index(X, backend="kdtree")
    index.query(queries, 1)
    oracle.assert_exact(pickle.loads(pickle.dumps(index)).query(queries, 3), X, queries, 3)


def make_rows_containing(value):
    X = np.zeros((300_000, 3))
    X[299_990, 2] = value
    return X


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": 7}, ValueError, "at most n_rows=3, got k=7"),
        ({"k": 3, "queries": None}, ValueError, "less than n_rows=3 in a self-query"),
        ({"k": 0}, ValueError, "at least 1"),
        ({"k": 1.5}, TypeError, "integer"),
        ({"X": make_rows_containing(np.nan)}, ValueError, "X contains NaN at row 299990, column 2"),
        (
            {"queries": make_rows_containing(-np.inf)},
            ValueError,
            "queries contains infinity at row 299990, column 2",
        ),
        ({"X": np.ma.masked_equal(np.eye(3), 1)}, ValueError, "NaN at row 0, column 0"),
        ({"X": np.eye(3) * 1e200}, ValueError, "row 0, column 0.*rescale"),
        ({"X": np.eye(3) * 1e-200, "metric": "sqeuclidean"}, ValueError, "underflow"),
        ({"X": np.empty((0, 3))}, ValueError, "no rows"),
        ({"X": np.empty((3, 0))}, ValueError, "0 columns"),
        ({"X": [[1, 2], [3]]}, ValueError, "rectangular"),
        ({"X": np.eye(3) * 1j}, TypeError, "real numbers"),
        ({"X": pd.DataFrame({"a": [1], "b": ["pear"]})}, ValueError, "'pear' at row 0, column 1"),
        ({"queries": [1, 2, 3]}, ValueError, "2-D"),
        ({"queries": [[1, 2]]}, ValueError, "2 columns.* 3"),
        ({"metric": "euclid"}, ValueError, "unknown metric 'euclid'"),
        ({"metric": "minkowski", "p": 0}, ValueError, "above 0"),
        ({"metric": "minkowski", "p": 1e-4}, ValueError, "too small"),
        ({"backend": "faiss"}, ValueError, "unknown backend"),
        ({"backend": "kdtree", "metric": "inner_product"}, ValueError, "not a distance"),
        ({"n_jobs": 0}, ValueError, "n_jobs"),
    ],
)
def test_invalid_input_names_its_cause(change, error, message):
    with pytest.raises(error, match=message):
        anyknn.search(**{"X": np.eye(3), "queries": np.eye(3), "k": 1, **change})


@pytest.mark.parametrize("radius", [-1, np.nan, [1, 2]])
def test_invalid_radius(radius):
    with pytest.raises(ValueError, match="radius"):
        anyknn.Index(np.eye(3)).query_radius(np.eye(3), radius)


def test_rows_times_columns_beyond_two_to_the_31():
    X = np.zeros((2**21 + 64, 1024), np.uint8)  # untouched pages cost no memory
    X[-3:] = [[9], [7], [8]]
    distances, indices = anyknn.search(X, np.full((1, 1024), 7), 3, backend="numba")
    assert (distances.tolist(), (indices - len(X)).tolist()) == ([[0, 32, 64]], [[-2, -1, -3]])


def test_an_invalid_value_error_carries_its_position():
    with pytest.raises(anyknn.InvalidValueError) as caught:
        anyknn.search(np.eye(3), [[0, 0, 0], [1, 2, "{row}"], [None] * 3], 1)
    error = pickle.loads(pickle.dumps(caught.value.shift_rows(100)))
    assert (error.name, error.row, error.column) == ("queries", 101, 2)
    assert str(error) == "queries has '{row}' at row 101, column 2: not a number"


def test_an_index_detects_that_its_file_was_overwritten(tmp_path):
    X, queries = datasets.make("normal", 300, 4, 3)
    np.save(path := tmp_path / "X.npy", X)
    index, merged = anyknn.Index(path), anyknn.Index(path)
    merged.add(X)  # the merge copies the file's rows
    batches = index.query_batches(queries, 1, batch_size=2)
    next(batches)
    np.save(path, X[:5])
    for use in (
        lambda: next(batches),
        lambda: index.query(queries[:1], 1),
        lambda: index.query_radius(queries, 1),
        lambda: index.add(X),
        lambda: pickle.dumps(index),
    ):
        with pytest.raises(ValueError, match="modified in place"):
            use()
    oracle.assert_exact(merged.query(queries, 3), np.vstack([X, X]), queries, 3)


def test_a_native_search_imports_neither_scipy_nor_scikit_learn():
    code = (
        "import sys, anyknn; assert 'numpy' not in sys.modules;"
        "anyknn.search([[0], [1]], [[1]], 1); anyknn.search([[0, 0]], [[1, 1]], 1, 'haversine');"
        "assert not {'scipy', 'sklearn'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)

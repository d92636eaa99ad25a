import errno
import io
import tempfile
from functools import reduce

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.preprocessing import MinMaxScaler, RobustScaler, StandardScaler

from anyknn import NearestNeighbors
from anyknn.core.arrays import to_numpy
from anyknn.preprocessing.scaling import learn_scaling
from tests import oracle
from tests.conftest import GPU_LIBRARIES, get_upload_function

from .helpers import assert_same, import_required, make_blobs

SCALERS = {"minmax": MinMaxScaler, "standard": StandardScaler, "robust": RobustScaler}


@pytest.mark.parametrize("scale", SCALERS)
def test_feature_weights_apply_after_scaling(scale):
    X, _, Q = make_blobs()
    X, Q, weights = X * [1, 1e3, 1e-3, 7] + 50, Q * [1, 1e3, 1e-3, 7] + 50, np.array([3, 1, 0.5, 0])
    X[:, 0] = 0.1  # constant, with a mean that rounds
    scaler = SCALERS[scale]().fit(X)
    expected = oracle.search(scaler.transform(X) * weights, scaler.transform(Q) * weights, 5)
    distances, indices = NearestNeighbors(scale=scale, feature_weights=weights).fit(X).kneighbors(Q)
    assert_allclose(distances, expected[0])
    assert_array_equal(indices, expected[1])


@pytest.mark.parametrize("scale", SCALERS)
@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.int64])
def test_the_dtype_does_not_matter(scale, dtype):
    X = np.random.default_rng(0).integers(-128, 128, size=(60, 3))
    result, expected = (NearestNeighbors(scale=scale).fit(X.astype(t)).kneighbors() for t in (dtype, float))
    assert_same(result, expected)


@pytest.mark.parametrize("scale", SCALERS)
def test_sparse_columns_are_divided_but_not_shifted(scale):
    X, _, Q = make_blobs()
    X[X < -0.5] = 0
    model = NearestNeighbors(scale=scale, feature_weights={0: 2}).fit(sparse.csr_array(X))
    assert not model.scaling_.offset.any()
    dense = NearestNeighbors(scale=scale, feature_weights={0: 2}).fit(X)
    assert_allclose(model.kneighbors(Q)[0], dense.kneighbors(sparse.csr_array(Q))[0])


def test_feature_weights_by_name_and_position():
    X = make_blobs()[0]
    frame, expected = pd.DataFrame(X, columns=list("abcd")), oracle.search(X * [1, 4, 1, 0], None, 5)
    for weights in [1, 4, 1, 0], {"d": 0, "b": 4}, {1: 4, "d": 0}, pd.Series({"d": 0, "b": 4}):
        assert_same(NearestNeighbors(feature_weights=weights).fit(frame).kneighbors(), expected)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"feature_weights": {"age": 2}}, "'age'.*no column names"),
        ({"feature_weights": {4: 2}}, "index below 4"),
        ({"feature_weights": [1, 2]}, "X has 4 columns"),
        ({"feature_weights": [1, 1, 1, -1]}, "non-negative"),
        ({"feature_weights": [0, 0, 0, 0]}, "not all 0"),
        ({"scale": "zscore"}, "'scale' parameter"),
        ({"scale": "minmax", "metric": "haversine"}, "no meaning"),
    ],
)
def test_bad_options(params, message):
    with pytest.raises(ValueError, match=message):
        NearestNeighbors(**params).fit(make_blobs()[0])


def sum_in_documented_order(terms):
    run_sums = [reduce(np.add, terms[first : first + 256]) for first in range(0, len(terms), 256)]
    return reduce(np.add, run_sums)


def make_uneven_columns(shape):
    rng = np.random.default_rng(0)
    return rng.normal(size=shape) * rng.lognormal(0, 3, shape[1]) + rng.normal(size=shape[1])


@pytest.mark.parametrize(
    "shape", [(2, 3), (255, 1), (256, 2), (257, 2), (70_001, 1), (3000, 70), (600, 1025)]
)
@pytest.mark.parametrize("order", "CF")
def test_standard_scaling_sums_in_the_documented_order(shape, order):
    X = np.asarray(make_uneven_columns(shape), order=order)
    low, extent = X.min(axis=0), np.ptp(X, axis=0)
    mean = low + sum_in_documented_order(X - low) / len(X)
    deviation = np.sqrt(sum_in_documented_order(np.square((X - mean) / extent)) / len(X)) * extent
    assert_same(learn_scaling(X, "standard")[:2], (mean, deviation))


@pytest.fixture(params=["torch", "array_api_strict", "jax with float64", "torch.cuda", "cupy"])
def to_device(request):
    if request.param in GPU_LIBRARIES:
        yield get_upload_function(request.param)
    elif request.param == "jax with float64":
        jax = import_required("jax")
        with jax.enable_x64(True):
            yield jax.numpy.asarray
    else:
        yield import_required(request.param).asarray


@pytest.mark.parametrize("scale", SCALERS)
@pytest.mark.parametrize(("shape", "dtype"), [((700, 120), "f8"), ((512, 1), "f8"), ((9, 3), "f4")])
def test_device_scaling_has_the_same_bits(to_device, scale, shape, dtype):
    X, weights = make_uneven_columns(shape).astype(dtype), np.linspace(0.3, 3, shape[1])
    expected, actual = learn_scaling(X, scale, weights), learn_scaling(to_device(X), scale, weights)
    assert_same(actual, expected)
    assert_array_equal(to_numpy(actual.apply(to_device(X))), expected.apply(X))


def test_full_temporary_directory_raises_os_error(tmp_path, monkeypatch):
    class FullFile(io.FileIO):
        """Like a file on a full disk, it can be extended with holes but holds only one block of data."""

        def write(self, data):
            if memoryview(data).nbytes > 4096:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    X = make_uneven_columns((5000, 8))
    model = NearestNeighbors(scale="standard", memory_limit="200kB")
    assert_same(model.fit(X).kneighbors(X[:5]), NearestNeighbors(scale="standard").fit(X).kneighbors(X[:5]))
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: FullFile(tmp_path / "scaled", "w+"))
    with pytest.raises(OSError, match=r"320 kB to the temporary directory.*TMPDIR") as error:
        model.fit(X)
    assert error.value.errno == errno.ENOSPC

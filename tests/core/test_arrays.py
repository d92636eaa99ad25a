"""Arrays of other libraries go in, and results come back in the queries' type."""

import os
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec

import array_api_strict as strict
import joblib
import numpy as np
import pytest

import anyknn
from anyknn.core.arrays import convert_like, make_exportable, to_numpy
from tests import datasets, oracle
from tests.conftest import require

X, QUERIES = datasets.make("float32", 60, 9, 5)


@pytest.fixture
def torch():
    require(find_spec("torch"), "PyTorch")
    return __import__("torch")


class OnlyDLPack:
    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_tensors_that_require_gradients(torch, dtype):
    rows, queries = (torch.tensor(a).to(getattr(torch, dtype)).requires_grad_() for a in (X, QUERIES))
    distances, indices = anyknn.search(rows, queries, 3)
    assert (distances.dtype, indices.dtype) == (torch.float64, torch.int64)
    host_rows, host_queries = (a.detach().double().numpy() for a in (rows, queries))
    oracle.assert_exact((distances.numpy(), indices.numpy()), host_rows, host_queries, 3)


def test_results_follow_the_queries_and_a_self_query_follows_the_rows(torch):
    index = anyknn.Index(torch.tensor(X))
    assert type(index.query(QUERIES, 2)[1]) is np.ndarray
    assert type(index.query(None, 2)[1]) is torch.Tensor
    assert type(anyknn.search(X, torch.tensor(QUERIES), 2)[1]) is torch.Tensor
    assert type(next(index.query_batches(torch.tensor(QUERIES), 2))[0]) is torch.Tensor
    assert type(index.query_radius(torch.tensor(QUERIES), torch.tensor(2.0))[1][0]) is torch.Tensor
    assert type(anyknn.pairwise_distances(torch.tensor(QUERIES), X)) is torch.Tensor


def test_an_index_copies_a_tensor(torch):
    rows = torch.tensor(X.T.copy()).T
    index = anyknn.Index(rows)
    rows.zero_()
    oracle.assert_exact(index.query(QUERIES, 3), X, QUERIES, 3)


def test_invalid_tensors_are_named(torch):
    rows = torch.tensor(X)
    with pytest.raises(TypeError, match="real numbers"):
        anyknn.Index(rows.to(torch.complex64))
    with pytest.raises(TypeError, match=r"(?i)sparse"):
        anyknn.Index(rows.to_sparse())
    rows[7, 2] = torch.nan
    with pytest.raises(ValueError, match="NaN at row 7, column 2"):
        anyknn.Index(rows)


@pytest.mark.parametrize("device", strict.__array_namespace_info__().devices(), ids=repr)
def test_array_api_results_are_on_the_queries_device(device):
    queries = strict.asarray(QUERIES, device=device)
    distances, indices = anyknn.search(strict.asarray(X), queries, 3)
    assert distances.device == indices.device == device
    has_float64 = "float64" in strict.__array_namespace_info__().dtypes(device=device)
    assert distances.dtype == (strict.float64 if has_float64 else strict.float32)
    expected_distances, expected_indices = oracle.search(X, QUERIES, 3)
    np.testing.assert_array_equal(to_numpy(indices), expected_indices)
    np.testing.assert_array_equal(to_numpy(distances), expected_distances.astype(to_numpy(distances).dtype))


def test_jax_gets_its_widest_types():
    require(find_spec("jax"), "JAX")
    import jax.numpy as jnp

    rows, queries = (jnp.asarray(a, jnp.bfloat16) for a in (X, QUERIES))
    distances, indices = anyknn.search(rows, queries, 3)
    assert (type(indices), distances.dtype, indices.dtype) == (type(queries), np.float32, np.int32)
    np.testing.assert_array_equal(indices, oracle.search(rows, queries, 3)[1])
    assert convert_like(strict.ones(2, dtype=strict.float64), queries).dtype == np.float32


def test_plain_dlpack_gives_numpy():
    oracle.assert_exact(anyknn.search(OnlyDLPack(X), OnlyDLPack(QUERIES), 3), X, QUERIES, 3)


def test_labels(torch):
    template, text = torch.zeros(1), np.array(["a", "b"])
    assert convert_like(text, template) is text
    assert convert_like(np.broadcast_to(np.arange(3)[::-1], (2, 3)), template).tolist() == [[2, 1, 0]] * 2
    assert convert_like(torch.arange(2), X).tolist() == [0, 1]
    assert convert_like(strict.arange(2), template).dtype == torch.int64


def test_plain_input_imports_no_array_library():
    code = (
        "import sys, anyknn; anyknn.search([[0], [1]], [[1]], 1);"
        "assert not {'array_api_compat', 'torch', 'cupy', 'jax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_lazily_negated_tensor_is_exported_with_its_values(torch):
    def negate_lazily(values):
        return torch.complex(torch.zeros(values.shape), -torch.tensor(values)).conj().imag

    rows, queries = negate_lazily(X), negate_lazily(QUERIES)
    assert rows.is_neg()
    np.testing.assert_array_equal(np.from_dlpack(make_exportable(rows)), X)
    oracle.assert_exact([part.numpy() for part in anyknn.search(rows, queries, 3)], X, QUERIES, 3)
    with pytest.raises(TypeError, match="real numbers"):
        anyknn.Index(torch.tensor(X).to(torch.complex64).conj())


def test_a_cupy_result_is_narrowed_on_its_own_device(monkeypatch):
    events = []

    @contextmanager
    def activate_device():
        events.append("enter")
        yield
        events.append("exit")

    class CupyArray(OnlyDLPack):
        dtype = np.dtype(np.float64)
        device = property(lambda self: activate_device())

        def astype(self, dtype):
            events.append("astype")
            return self.values.astype(dtype)

    monkeypatch.setattr("array_api_compat.is_cupy_array", lambda data: isinstance(data, CupyArray))
    monkeypatch.setattr("anyknn.core.arrays._get_widest_dtype", lambda *_: np.dtype(np.float32))
    assert convert_like(CupyArray(np.ones(2)), strict.ones(1)).dtype == strict.float32
    assert events == ["enter", "astype", "exit"]


SHARDED_JAX_SEARCH = """
import jax, numpy as np, anyknn
from jax.sharding import Mesh, NamedSharding, PartitionSpec

X = np.random.default_rng(0).standard_normal((10, 4), np.float32)
for spec in (PartitionSpec("devices"), PartitionSpec(None, "devices")):
    rows = jax.device_put(X, NamedSharding(Mesh(np.array(jax.devices("cpu")), ("devices",)), spec))
    assert len(rows.devices()) == 2
    index, expected = anyknn.Index(rows), anyknn.Index(X)
    index.add(rows), expected.add(X)
    for queries, host_queries in ((rows, X), (None, None)):
        indices = index.query(queries, 3)[1]
        assert indices.devices() == rows.devices()
        np.testing.assert_array_equal(indices, expected.query(host_queries, 3)[1])
    assert index.query_radius(rows, 0)[1][3].tolist() == [3, 13]
    assert [len(part) for _, part in index.query_batches(rows, 1, batch_size=7)] == [7, 3]
    assert anyknn.pairwise_distances(rows, X[:3]).shape == (10, 3)
"""


def test_jax_arrays_sharded_over_two_devices():
    require(find_spec("jax"), "JAX")
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", SHARDED_JAX_SEARCH], env=environment, check=True)


def test_joblib_workers_receive_the_values_of_mapped_rows(tmp_path):
    path, indexes = tmp_path / "X.npy", []
    np.save(path, X[:5])
    mapped = np.load(path, mmap_mode="r")
    for view in (mapped, mapped.T, mapped[::-1], np.asarray(mapped)[1:, ::-1]):
        extended = anyknn.Index(np.ones((20, 5)))
        extended.add(view)
        indexes += [anyknn.Index(view), anyknn.Index(view, copy=False), extended]
        assert np.shares_memory(indexes[-2]._segments[0].table.source, mapped)
    joblib.dump(anyknn.Index(X), tmp_path / "index.joblib")
    indexes += [anyknn.Index(path), joblib.load(tmp_path / "index.joblib", mmap_mode="r")]
    for replaced in (path, tmp_path / "index.joblib"):
        np.save(tmp_path / "other.npy", np.zeros((600, 5)))
        os.replace(tmp_path / "other.npy", replaced)
    results = joblib.Parallel(2)(joblib.delayed(index.query)(QUERIES, 4) for index in indexes)
    np.testing.assert_array_equal(results, [index.query(QUERIES, 4) for index in indexes])

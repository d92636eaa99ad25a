"""Each kernel of the estimators' operations against sums in Python floats, which have one order."""

import re
from functools import reduce
from operator import add

import numpy as np
import pytest

from anyknn.backends.base import STORED_DTYPES
from anyknn.backends.gpu.device import get_device
from anyknn.backends.gpu.ops import OPS_MODULE, get_ops
from anyknn.backends.ops import RUN_LENGTH, Neighbors
from tests.gpu.test_compile import ARCHITECTURES, compile_module

ROW_COUNT = 300


@pytest.fixture
def ops(gpu):
    return get_ops(get_device(0))


def sum_in_order(values):
    return reduce(add, values, 0.0)


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert actual.tobytes() == expected.tobytes()


def make_rows(shape, dtype):
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind != "f":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    rows = rng.normal(size=shape).astype(dtype)
    rows[..., -1:] *= np.finfo(dtype).smallest_normal / 8
    return rows


def make_votes(k, class_count, is_weighted, query_count=37):
    rng = np.random.default_rng(k + class_count)
    codes = rng.integers(class_count, size=ROW_COUNT).astype(np.int8 if class_count < 128 else np.int32)
    indices = rng.integers(ROW_COUNT, size=(query_count, k))
    # Tenths give totals that tie or differ in the last bit, depending on the order of summation.
    weights = rng.integers(1, 4, indices.shape) / 10 if is_weighted else None
    return codes, indices, weights


def upload(gpu, *arrays):
    return [None if each is None else gpu.to_device(each) for each in arrays]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_compiles_without_spills_fused_operations_or_flushing(architecture):
    log, ptx = compile_module(OPS_MODULE, architecture)
    usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log)
    assert len(usage) >= OPS_MODULE.read_source().count("\nKERNEL ") and set(usage) == {("0", "0")}
    assert "cvt.f64.f32" in ptx and "mul.rn.f64" in ptx
    assert not re.search(r"fma|\.ftz|mul\.f64", ptx)  # ptxas may fuse a multiply with no rounding mode


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((RUN_LENGTH + 7, 3), dtype) for dtype in STORED_DTYPES]
    + [(shape, np.float32) for shape in [(1, 1), (2 * RUN_LENGTH, 2), (5 * RUN_LENGTH - 1, 2), (300, 131)]],
    ids=str,
)
def test_statistics_and_scaling(gpu, ops, shape, dtype):
    rows = make_rows(shape, dtype)
    loaded, values = ops.load_rows(rows, 1), rows.astype(np.float64)
    assert gpu.uploaded == rows.nbytes
    center, unit, weights = values[0] / 3, np.abs(values).max(axis=0) * 0.7, np.linspace(0, 2, shape[1])

    assert_same_bits(ops.compute_column_bounds(loaded), np.array([values.min(axis=0), values.max(axis=0)]))
    for given_unit, terms in (None, values - center), (unit, np.square((values - center) / unit)):
        runs = [terms[start : start + RUN_LENGTH] for start in range(0, len(terms), RUN_LENGTH)]
        assert_same_bits(
            ops.sum_deviations(loaded, center, given_unit), sum_in_order(map(sum_in_order, runs))
        )
    scaled = ops.scale_rows(loaded, center, unit, weights)
    assert gpu.downloaded == 4 * 8 * shape[1]
    assert_same_bits(np.asarray(scaled), (values - center) / unit * weights)
    assert gpu.launches == {"compute_run_bounds": 2, "sum_runs": 4, "scale_rows": 1}


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(("k", "class_count"), [(1, 3), (4, 1), (6, 2), (7, 7), (7, 20), (70, 45), (45, 200)])
def test_votes(gpu, ops, k, class_count, is_weighted):
    codes, indices, weights = make_votes(k, class_count, is_weighted)
    votes = Neighbors(*upload(gpu, indices, weights)), gpu.to_device(codes), class_count
    weights = np.ones(indices.shape) if weights is None else weights
    totals = np.zeros((len(indices), class_count))
    for query, rank in np.ndindex(indices.shape):
        totals[query, codes[indices[query, rank]]] += weights[query, rank]
    nearest = [max(row, key=each.__getitem__) for row, each in zip(codes[indices], totals, strict=True)]

    assert ops.predict_codes(*votes, False).get().tolist() == totals.argmax(axis=1).tolist()
    assert ops.predict_codes(*votes, True).get().tolist() == nearest
    assert_same_bits(ops.compute_probabilities(*votes).get(), totals / sum_in_order(weights.T)[:, None])
    assert gpu.launches == {"predict_codes": 2, "compute_probabilities": 1}


def test_weights(gpu, ops):
    distances = np.array([[0.5, 3, 7], [0, 0, 1], [0, 2, 4], [1e-310, 2e-310, 1], [0, 1e-200, 4e-200]])
    indices = np.array([[1, 2, 3], [1, 2, 3], [0, 1, 2], [1, 2, 3], [0, 1, 2]])
    sample_weights, codes, class_weights = np.array([0, 1, 3, 0.1]), np.int8([0, 0, 1, 1]), np.array([2, 0.3])
    factors = (class_weights[codes] * sample_weights)[indices]
    inverses = [[2, 1 / 3, 1 / 7], [1, 1, 0], [0, 1 / 2, 1 / 4], [1, 1e-310 / 2e-310, 1e-310], [0, 1, 1 / 4]]

    buffers = upload(gpu, indices, distances, sample_weights, codes, class_weights)
    assert_same_bits(ops.compute_weights(*buffers).get(), inverses * factors)
    assert_same_bits(ops.compute_weights(buffers[0], None, *buffers[2:]).get(), factors)
    assert ops.compute_weights(*buffers[:2], None, None, None).get()[2].tolist() == [1, 0, 0]
    assert ops.compute_weights(*buffers[:2], gpu.to_device(np.array([0.0, 0, 0, 1])), None, None) is None
    assert gpu.launches == {"compute_weights": 4}


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("output_shape", [(), (1,), (5,)])
def test_means(gpu, ops, output_shape, dtype, is_weighted):
    _, indices, weights = make_votes(19, 1, is_weighted)
    targets = make_rows((ROW_COUNT, *output_shape), dtype)
    means = ops.average_targets(Neighbors(*upload(gpu, indices, weights)), gpu.to_device(targets))
    expected = [
        sum_in_order(targets[row]) / len(row)
        if weights is None
        else sum_in_order(map(np.multiply, targets[row], weights[query])) / sum_in_order(weights[query])
        for query, row in enumerate(indices)
    ]
    assert_same_bits(means.get(), np.array(expected))
    assert gpu.launches == {"average_targets": 1}

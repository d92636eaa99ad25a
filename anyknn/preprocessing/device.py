"""Scaling by a backend's `DeviceOps`, and the self-test that compares its operations with the host's."""

import logging
from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np

from ..backends.metrics import EUCLIDEAN
from ..backends.ops import RUN_LENGTH, DeviceOps, Neighbors
from ..backends.runtime.float_environment import use_default_float_environment
from ..core.arrays import Array, convert_all_like, to_numpy
from . import voting
from .columns import ColumnReducer, Statistics
from .scaling import Scaling, learn_scaling

logger = logging.getLogger("anyknn")


class DeviceColumnReducer(ColumnReducer):
    """The passes over rows that `ops` has loaded."""

    def __init__(self, rows: Array, ops: DeviceOps) -> None:
        super().__init__(rows)
        self._ops = ops

    def compute_min_and_range(self) -> Statistics:
        low, high = self._ops.compute_column_bounds(self.rows)
        return low, high - low

    def sum_deviations(self, center: np.ndarray, unit: np.ndarray | None = None) -> np.ndarray:
        return self._ops.sum_deviations(self.rows, center, unit)

    def map_columns(self, function: Callable[[Array], Statistics]) -> Statistics:
        ones = np.ones(self.rows.shape[1])  # the library's own conversion may flush subnormal float32 values
        rows = self._ops.scale_rows(self.rows, 0 * ones, ones, ones)
        with self._ops.activate():
            offset, spread = map(to_numpy, function(rows.buffer))
        return offset, spread


@cache
@use_default_float_environment
def passes_self_test(ops: DeviceOps) -> bool:
    """Return whether every operation gives the host's bits. It runs once per process and device."""
    try:
        with ops.activate():
            if all(np.array_equal(*pair) for pair in (*_compare_scaling(ops), *_compare_voting(ops))):
                return True
        fault = "gave a wrong result in their self-test"
    except MemoryError:
        raise  # says nothing about the operations, and so must not be cached
    except Exception as error:  # compiler, driver and runtime errors share no base class
        fault = f"failed their self-test ({type(error).__name__}: {error})"
    logger.warning("the GPU kernels for scaling and voting %s, so they are not used", fault)
    return False


def _make_values(row_count: int) -> np.ndarray:
    """Return three float32 columns, of which the last is subnormal."""
    return (np.random.default_rng(0).normal(size=(row_count, 3)) * [1, 1e6, 1e-40]).astype(np.float32)


def _compare_scaling(ops: DeviceOps) -> Iterator[tuple[Array, Array]]:
    rows, weights = _make_values(3 * RUN_LENGTH - 5), np.array([0.3, 1.0, 7.0])
    loaded, make_reducer = ops.load_rows(rows, 1), partial(DeviceColumnReducer, ops=ops)
    for scale in "minmax", "standard":
        scaling = learn_scaling(rows, scale, weights)
        assert isinstance(scaling, Scaling)
        yield learn_scaling(loaded, scale, weights, make_reducer), scaling
        yield np.asarray(ops.scale_rows(loaded, *scaling)), scaling.apply(rows)


def _compare_voting(ops: DeviceOps) -> Iterator[tuple[Array, Array]]:
    rng, row_count, shape = np.random.default_rng(0), 100, (20, 9)
    targets, sample_weights = _make_values(row_count), rng.random(row_count)
    indices, distances = rng.integers(row_count, size=shape), np.sort(rng.random(shape))
    distances[:2, :2] = np.array([[0, 0], [1e-310, 1e-200]])
    for class_count, dtype in (4, np.int8), (12, np.int32):
        codes, class_weights = rng.integers(class_count, size=row_count, dtype=dtype), rng.random(class_count)
        arrays = targets, indices, distances, sample_weights, codes, class_weights
        device_targets, *buffers = convert_all_like(arrays, ops.template)
        factors = class_weights[codes[indices]], sample_weights[indices]
        weighted = voting.compute_weights(distances, "distance", EUCLIDEAN, *factors)
        for weights, device_weights in (None, None), (weighted, ops.compute_weights(*buffers)):
            inputs = voting.VoteInputs(codes[indices], weights, class_count)
            votes = Neighbors(buffers[0], device_weights), buffers[3], class_count
            for tie_break in voting.TIE_BREAKS:
                winners = ops.predict_codes(*votes, tie_break == "nearest")
                yield ops.download(winners), voting.predict_codes(inputs, tie_break)
            yield ops.download(ops.compute_probabilities(*votes)), voting.compute_probabilities(inputs)
            means = ops.average_targets(votes[0], device_targets)
            yield ops.download(means), voting.average_targets(targets[indices], weights)

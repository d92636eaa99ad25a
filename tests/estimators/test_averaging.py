"""A mean is summed nearest first, whatever the library, the layout and the number of queries."""

from functools import reduce
from operator import add

import numpy as np
import pytest

from anyknn.core.arrays import to_numpy
from anyknn.preprocessing.voting import average_targets

from .helpers import import_required


@pytest.fixture(params=["C order", "F order", "torch", "array_api_strict"])
def convert(request):
    if request.param.endswith("order"):
        return lambda values: np.array(values, order=request.param[0])
    return import_required(request.param).asarray


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "shape",
    [(0, 3), (1, 50), (7, 50), (8, 50), (3, 9000), (40, 1), (1, 50, 1), (20, 50, 1), (1, 50, 2), (9, 50, 3)],
)
def test_order_of_summation(convert, shape, dtype):
    rng = np.random.default_rng(0)
    targets, weights = rng.normal(size=shape).astype(dtype), rng.random(shape[:2])
    targets[1:2] = -0.0
    broadcast_weights = weights if len(shape) == 2 else weights[:, :, None]

    def sum_in_order(values):
        return reduce(add, values.swapaxes(0, 1), 0.0)

    for given, expected in [
        (None, sum_in_order(targets) / shape[1]),
        (convert(weights), sum_in_order(targets * broadcast_weights) / sum_in_order(broadcast_weights)),
    ]:
        actual = to_numpy(average_targets(convert(targets), given))
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert actual.tobytes() == expected.tobytes()

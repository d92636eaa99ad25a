"""The coordinates that the filters work in, and their error margins. The proofs are in docs/exactness.md."""

import math
from typing import NamedTuple

import numpy as np

from ...metrics import Metric, MetricType
from ...quantization import GOLDEN_RATIO_FRACTION, compute_power_of_two_scale
from ..compile import MIN_FLOAT16

SAMPLE_ROWS = 31
TYPICAL_EXPONENT = 8  # float16 then has room for values 256 times larger and 4 million times smaller


class FloatMargins(NamedTuple):
    unit: float
    """The relative error of a rounded coordinate."""
    floor: float
    """A bound on the norm of the absolute errors of two rounded vectors."""
    gamma: float
    """The relative error of the filter's float32 sum."""
    stretch: float
    """The most that the metric's norm exceeds the Euclidean norm by."""


class Int8Margins(NamedTuple):
    residual_factor: float = 1.001
    """Covers the rounding of a measured quantization error."""
    slack: float = 2.0**-17
    """Covers the float32 arithmetic of the bounds, relative to the vectors' lengths."""
    floor: float = 2.0**-50
    """Covers underflow."""


INT8_ROW_MARGINS = INT8_QUERY_MARGINS = Int8Margins()


def compute_float_margins(is_float16: bool, metric: Metric, column_count: int) -> FloatMargins:
    """`column_count` includes padding."""
    if is_float16:
        unit, underflow, gamma = 2.0**-11, MIN_FLOAT16, (column_count + 16) * 2.0**-22
    else:
        unit, underflow, gamma = 2.0**-24, 2.0**-60, (column_count + 8) * 2.0**-23
    norm_of_ones = column_count ** (1 / metric.p)
    stretch = max(1.0, norm_of_ones / math.sqrt(column_count))
    return FloatMargins(1.001 * unit, 4 * underflow * norm_of_ones, gamma, stretch)


def choose_center_and_scale(sample: np.ndarray, metric: Metric) -> tuple[np.ndarray, float]:
    """Any choice is exact; a poor one only lets more rows pass."""
    is_centered = metric.metric_type != MetricType.INNER_PRODUCT  # centering would change a product
    center = np.median(sample, axis=0) if is_centered else np.zeros(sample.shape[1])
    spreads = np.abs(sample - center).max(axis=1)
    typical_spread = float(np.median(spreads[spreads > 0])) if spreads.any() else 1.0
    return center, compute_power_of_two_scale(typical_spread, TYPICAL_EXPONENT)


def choose_byte_center(sample: np.ndarray, magnitude: float) -> np.ndarray | None:
    """Return a center from which every value is an int8 code, if the rows appear to be bytes."""
    is_signed = sample.min() < 0
    if magnitude > (128 if is_signed else 255) or (sample != np.rint(sample)).any():
        return None
    low, high = (-magnitude, min(magnitude, 127)) if is_signed else (0, magnitude)
    return np.rint(np.clip(np.median(sample, axis=0), high - 127, low + 128))


def choose_shuffle_stride(row_count: int) -> int:
    """Position i holds row i * stride mod n. The golden ratio spreads every prefix evenly over the rows."""
    stride = round(row_count * GOLDEN_RATIO_FRACTION)
    while math.gcd(stride, row_count) != 1:
        stride += 1
    return stride

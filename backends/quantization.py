"""The center and scale that bring rows into the range of a filter's narrow type.

They are fitted to a sample that a few outliers cannot distort. A poor fit costs time, never a neighbour.
"""

import math
from typing import NamedTuple

import numpy as np

from .base import Dataset
from .metrics import Metric, MetricType, to_column_major

GOLDEN_RATIO_FRACTION = 0.5 * (5**0.5 - 1)
_MAX_SCALE_EXPONENT = 400  # the square of a scale stays finite
_MIN_GRID_SPREAD = 1e-150
_GRID_LEVELS_PER_SPREAD = 200  # of 255; the rest cover values outside the trimmed range
_UNCENTERED_SAMPLE_SIZE = 15
_UNCENTERED_EXPONENT = 20
_OVERFLOW_HEADROOM_BITS = 4


class AffineTransform(NamedTuple):
    """Maps a point x to (x - center) * scale."""

    center: np.ndarray
    scale: float


def make_low_discrepancy_sequence(count: int) -> np.ndarray:
    """Return evenly spread fractions in [0, 1), in no monotonic order: multiples of the golden ratio."""
    return np.arange(count) * GOLDEN_RATIO_FRACTION % 1


def sample_row_indices(n_rows: int, count: int) -> np.ndarray:
    """Return `count` evenly spread row indices, or all of them if `n_rows` is no larger."""
    if n_rows <= count:
        return np.arange(n_rows)
    return (make_low_discrepancy_sequence(count) * n_rows).astype(np.int64)


def compute_power_of_two_scale(magnitude: float, exponent: int) -> float:
    """Return the power of two that brings `magnitude` just below 2**exponent. Multiplying by it is exact."""
    return math.ldexp(1.0, min(exponent - math.frexp(magnitude)[1], _MAX_SCALE_EXPONENT))


def _sample_trimmed_columns(
    rows: Dataset, metric: Metric, sample_size: int, trim_divisor: int
) -> tuple[np.ndarray, float]:
    """Return sorted sample columns less 1 / `trim_divisor` at each end, and the largest range among them."""
    sample = to_column_major(metric, rows.values[sample_row_indices(len(rows.values), sample_size)])
    sample.sort(axis=1)
    trim_count = sample.shape[1] // trim_divisor
    trimmed = sample[:, trim_count : sample.shape[1] - trim_count]
    spread = float((trimmed[:, -1] - trimmed[:, 0]).max()) or float((sample[:, -1] - sample[:, 0]).max())
    return trimmed, spread or rows.magnitude


def fit_float_transform(rows: Dataset, metric: Metric) -> AffineTransform:
    """Fit for float32, or for codes with a step per point: typical coordinates become about 1."""
    if metric.metric_type == MetricType.INNER_PRODUCT:  # centering would change the products
        return AffineTransform(np.zeros(rows.values.shape[1]), compute_power_of_two_scale(rows.magnitude, 0))
    columns, spread = _sample_trimmed_columns(rows, metric, sample_size=64, trim_divisor=16)
    return AffineTransform(columns.mean(axis=1), compute_power_of_two_scale(spread, 2))


def fit_byte_grid_transform(rows: Dataset, metric: Metric) -> AffineTransform:
    """Fit for one grid of 255 integer levels that all points share."""
    columns, spread = _sample_trimmed_columns(rows, metric, sample_size=256, trim_divisor=100)
    midrange = (columns[:, 0] + columns[:, -1]) / 2
    if rows.values.itemsize == 1:  # on the grid already
        return AffineTransform(np.rint(midrange), 1.0)
    return AffineTransform(midrange, _GRID_LEVELS_PER_SPREAD / max(spread, _MIN_GRID_SPREAD))


def fit_uncentered_scale(rows: Dataset, metric: Metric, dtype: type) -> float:
    """Fit a power of two that keeps typical squared differences inside float32, and every row in `dtype`."""
    if metric.metric_type == MetricType.COSINE:
        return 2.0**_UNCENTERED_EXPONENT
    sample = rows.values[:: len(rows.values) // _UNCENTERED_SAMPLE_SIZE + 1]
    row_magnitudes = np.sort(np.abs(sample.astype(np.float64)).max(axis=1))
    typical_magnitude = row_magnitudes[len(row_magnitudes) // 2] or rows.magnitude
    max_exponent = np.finfo(dtype).maxexp - _OVERFLOW_HEADROOM_BITS
    return min(
        compute_power_of_two_scale(typical_magnitude, _UNCENTERED_EXPONENT),
        compute_power_of_two_scale(rows.magnitude, max_exponent),
    )

"""Building the `QuantizerParams` of a filter."""

import numpy as np

from ... import quantization
from ...base import Dataset
from ...metrics import Metric, MetricType, to_column_major
from ...runtime.batching import round_up
from ..filters import FilterType
from ..workspace import POINT_PADDING
from . import bounds
from .bounds import QuantizerParams


def pad_centers(centers: np.ndarray) -> np.ndarray:
    """Return (clusters, columns) centers in the layout of `QuantizerParams.centers`."""
    n_clusters, n_columns = centers.shape
    padded = np.zeros((n_clusters, round_up(n_columns, POINT_PADDING)))
    padded[:, :n_columns] = centers
    return padded


def make_identity(n_columns: int) -> QuantizerParams:
    """Return parameters that leave points unchanged."""
    origin = pad_centers(np.zeros((1, n_columns)))
    return QuantizerParams(int(MetricType.EUCLIDEAN), 2.0, n_columns, n_columns, 1.0, 1.0, 0.0, 1.0, origin)


def fit_params(filter_type: FilterType, rows: Dataset, metric: Metric) -> QuantizerParams:
    n_columns = rows.values.shape[1]
    if filter_type.is_byte_grid:
        center, scale = quantization.fit_byte_grid_transform(rows, metric)
    else:
        center, scale = quantization.fit_float_transform(rows, metric)
    return QuantizerParams(
        metric_type=int(metric.metric_type),
        p=metric.p,
        n_columns=n_columns,
        word_count=filter_type.count_words(n_columns),
        scale=scale,
        distance_scale=scale,
        rounding_error=bounds.get_rounding_error(filter_type, n_columns),
        error_weight=1.0,
        centers=pad_centers(center[None]),
    )


def transform_rows(
    rows: Dataset, metric: Metric, params: QuantizerParams, row_indices: np.ndarray
) -> np.ndarray:
    """Return these rows centered, scaled and clamped, as float32."""
    values = rows.values[row_indices]
    is_cosine = metric.metric_type == MetricType.COSINE
    points = to_column_major(metric, values).T if is_cosine else values.astype(np.float64)
    points -= params.centers[0, : params.n_columns]
    points *= params.scale
    return points.clip(-bounds.MAX_COORDINATE, bounds.MAX_COORDINATE, out=points).astype(
        np.float32, order="C"
    )

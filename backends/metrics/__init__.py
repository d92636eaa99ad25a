"""The metrics. Each is an object that knows its distance, sign, transform, bound and per-feature terms."""

# ruff: noqa: F401
from .base import MAX_MAGNITUDE, BaseMetric, compute_feature_contributions, is_sparse, register_metric
from .native import (
    EUCLIDEAN,
    MAGNIFIER,
    NAMES,
    PARTIAL_SUMS,
    TINY_SUM,
    ZERO_VECTOR_DISTANCE,
    Metric,
    MetricType,
    compute_distances,
    resolve_metric,
    to_column_major,
)
from .registry import get_metric_names, make_metric
from .transformed import TransformedMetric

"""scikit-learn's rules for `metric`, `p`, `metric_params` and `algorithm`, with its errors and warnings."""

import math
import warnings
from typing import Any

from sklearn.neighbors import VALID_METRICS, VALID_METRICS_SPARSE

from ..backends import metrics

_SPARSE_NAMES = {*VALID_METRICS_SPARSE["brute"], "sqeuclidean"}
_NAMES_BY_ORDER = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}


def resolve_effective_metric(estimator: Any, is_sparse: bool) -> tuple[Any, dict[str, Any]]:
    """Return `effective_metric_` and `effective_metric_params_`."""
    metric, algorithm = estimator.metric, getattr(estimator, "algorithm", "auto")
    params = dict(estimator.metric_params or {})
    if algorithm.endswith("tree"):
        _check_tree_supports(metric, algorithm)
    if "p" in params and estimator.p is not None:
        message = (
            "Parameter p is found in metric_params. The corresponding parameter from __init__ is ignored."
        )
        warnings.warn(message, SyntaxWarning, stacklevel=5)
    if metric in ("minkowski", "p"):
        p, w = params.pop("p", estimator.p), params.pop("w", None)
        metrics.resolve_metric("minkowski", p)
        if w is None and p in _NAMES_BY_ORDER:
            metric = _NAMES_BY_ORDER[p]
        else:
            metric, params = "minkowski", {**params, "p": p, "w": w}
        if p < 1:
            _check_fractional_order(algorithm)
    if is_sparse and algorithm.endswith("tree"):
        warnings.warn("cannot use tree with sparse input: using brute force", stacklevel=5)
    if is_sparse and isinstance(metric, str) and metric not in _SPARSE_NAMES:
        raise ValueError(
            f"Metric '{metric}' not valid for sparse input. Use one of {sorted(_SPARSE_NAMES)} or a function."
        )
    is_scaled = estimator.scale is not None or estimator.feature_weights is not None
    if is_scaled and metric in ("precomputed", "haversine"):
        raise ValueError(f"scale and feature_weights have no meaning with metric={metric!r}")
    if estimator.scale is not None and metric == "nan_euclidean":
        raise ValueError("scale cannot be learned from rows with NaN; put a scaler in a Pipeline instead")
    return metric, params


def _check_tree_supports(metric: Any, algorithm: str) -> None:
    if callable(metric) and algorithm == "kd_tree":
        raise ValueError(f"kd_tree does not support callable metric '{metric}'")
    if isinstance(metric, str) and metric not in VALID_METRICS[algorithm]:
        raise ValueError(
            f"Metric '{metric}' not valid. With algorithm={algorithm!r} use one of "
            f"{sorted(VALID_METRICS[algorithm])}, or leave algorithm at 'auto'."
        )


def _check_fractional_order(algorithm: str) -> None:
    if algorithm.endswith("tree"):
        raise ValueError(
            f'algorithm="{algorithm}" does not support 0 < p < 1 for the Minkowski metric. '
            'Set p >= 1 or algorithm="brute".'
        )
    message = "Mind that for 0 < p < 1, Minkowski metrics are not distance metrics."
    warnings.warn(f"{message} Continuing the execution with `algorithm='brute'`.", stacklevel=6)

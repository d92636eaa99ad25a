"""From the `metric`, `p` and `metric_params` arguments to a metric object."""

from collections.abc import Mapping
from typing import Any

from . import mahalanobis  # noqa: F401 (registers its metric)
from .base import METRIC_CLASSES, BaseMetric
from .external import FunctionMetric, ScipyMetric
from .native import NAMES, resolve_metric

_MINKOWSKI_NAMES = ("minkowski", "p")
_WEIGHTED_BY_SCIPY = ("correlation", "braycurtis")


def get_metric_names() -> tuple[str, ...]:
    """List the names that `make_metric` accepts.

    Returns
    -------
    tuple of str
    """
    return tuple(dict.fromkeys([*NAMES, *sorted(METRIC_CLASSES)]))


def make_metric(metric: Any, p: float = 2, metric_params: Mapping[str, Any] | None = None) -> BaseMetric:
    """Create a metric object.

    Parameters
    ----------
    metric : str, callable, DistanceMetric or BaseMetric
    p : float, default=2
        The order of "minkowski", unless `metric_params` gives one.
    metric_params : dict, optional
        Entries that are None are ignored.

    Returns
    -------
    BaseMetric
        Call its `fit` before computing distances.
    """
    if metric_params is not None and not isinstance(metric_params, Mapping):
        raise TypeError(f"metric_params must be a dict, not {type(metric_params).__name__}")
    params = (
        {key: value for key, value in metric_params.items() if value is not None} if metric_params else {}
    )
    if not isinstance(metric, str):
        if isinstance(metric, BaseMetric):
            return metric
        if callable(metric) or hasattr(metric, "pairwise"):
            return FunctionMetric(metric, params)
        raise TypeError(f"metric must be a name, a function or a DistanceMetric, not {type(metric).__name__}")
    p = params.pop("p", p)
    if metric in NAMES and not params:
        return resolve_metric(metric, p)
    if metric not in get_metric_names():
        raise ValueError(f"unknown metric {metric!r}; choose from {', '.join(get_metric_names())}")
    if metric in _MINKOWSKI_NAMES:
        params["p"] = p
    metric_class = METRIC_CLASSES.get(metric, ScipyMetric)
    if metric_class is ScipyMetric or (metric in _WEIGHTED_BY_SCIPY and params):
        return ScipyMetric(metric, params)
    if unknown := params.keys() - metric_class.param_names:
        accepted = f"only {sorted(metric_class.param_names)} in" if metric_class.param_names else "no"
        raise ValueError(f"{metric} takes {accepted} metric_params, got {sorted(unknown)}")
    return metric_class(metric, params)

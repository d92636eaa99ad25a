"""Constructor parameters, their constraints and their documentation, for the local and Dask estimators.

Dataclass fields give each estimator the explicit `__init__` that scikit-learn inspects.
"""

import inspect
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, ClassVar, TypeVar, cast

from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin
from sklearn.metrics import DistanceMetric
from sklearn.utils._param_validation import Interval, StrOptions

from ..backends.metrics import get_metric_names
from ..preprocessing.scaling import SCALES
from ..preprocessing.voting import TIE_BREAKS

EstimatorClass = TypeVar("EstimatorClass", bound=type)


class _MetricNames(StrOptions):
    """The metric names at the time of validation, which include those registered after import."""

    def __init__(self) -> None:
        self.type, self.deprecated, self.hidden = str, set[str](), False

    @property
    def options(self) -> set[str]:
        return set(get_metric_names())


_CONSTRAINTS: dict[str, list[Any]] = {
    "n_neighbors": [Interval(Integral, 1, None, closed="left"), None],
    "radius": [Interval(Real, 0, None, closed="both"), None],
    "algorithm": [StrOptions({"auto", "ball_tree", "kd_tree", "brute"})],
    "leaf_size": [Interval(Integral, 1, None, closed="left")],
    "p": [Interval(Real, 0, None, closed="right"), None],
    "metric": [_MetricNames(), callable, DistanceMetric],
    "metric_params": [dict, None],
    "n_jobs": [Integral, None],
    "backend": [str],
    "scale": [StrOptions(set(SCALES)), None],
    "weights": [StrOptions({"uniform", "distance"}), callable, None],
    "class_weight": [StrOptions({"balanced"}), dict, list, None],
    "tie_break": [StrOptions(set(TIE_BREAKS))],
    "outlier_label": [Real, str, "array-like", None],
    "mode": [StrOptions({"distance", "connectivity"})],
}


@lru_cache(maxsize=64)
def _read_param_names(estimator_class: type) -> tuple[str, ...]:
    """scikit-learn inspects the signature in every `fit`, which is a sixth of a small job's time."""
    return tuple(BaseEstimator._get_param_names.__func__(estimator_class))


@dataclass(eq=False, repr=False, kw_only=True)
class SearchParameters(MultiOutputMixin, BaseEstimator):
    p: Any = 2
    metric: Any = "minkowski"
    metric_params: dict[str, Any] | None = None
    n_jobs: int | None = None
    backend: str = "auto"
    scale: Any = None
    feature_weights: Any = None

    _parameter_constraints: ClassVar = _CONSTRAINTS

    @classmethod
    def _get_param_names(cls) -> list[str]:
        return list(_read_param_names(cast(type, cls)))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.input_tags.allow_nan = self.metric == "nan_euclidean"
        return tags


@dataclass(eq=False, repr=False, kw_only=True)
class LocalSearchParameters(SearchParameters):
    algorithm: str = "auto"
    leaf_size: int = 30
    device: Any = None
    memory_limit: int | str | None = None


@dataclass(eq=False, repr=False)
class KnnParameters:
    n_neighbors: int = 5


@dataclass(eq=False, repr=False, kw_only=True)
class VoteParameters:
    weights: Any = "uniform"


@dataclass(eq=False, repr=False, kw_only=True)
class ClassifierParameters(ClassifierMixin):
    class_weight: Any = None
    tie_break: str = "first"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


_DOCUMENTATION = {
    "n_neighbors": ("int", "The number of neighbours, k."),
    "radius": ("float", "The largest distance of a neighbour, inclusive."),
    "p": ("float", "The order of the Minkowski metric, above 0."),
    "metric": ("str, callable or DistanceMetric", "Any metric of scikit-learn's, or 'inner_product'."),
    "metric_params": ("dict", "The metric's parameters. A missing `V` is learned from the training rows."),
    "n_jobs": ("int", "The thread count. None uses every core available to the process."),
    "backend": ("str", "'auto', or a name from `anyknn.available_backends()`. It does not affect results."),
    "scale": ("{'minmax', 'standard', 'robust'}", "Feature scaling, learned from the training rows."),
    "feature_weights": (
        "array-like or dict",
        "A factor per column, by name or index, applied after scaling.",
    ),
    "algorithm": ("str", "Validated as in scikit-learn and then unused; `backend` selects the search."),
    "leaf_size": ("int", "Validated as in scikit-learn and then unused."),
    "device": ("int, str or list", "The GPU or GPUs to search on, as in `anyknn.Index`."),
    "memory_limit": ("int or str", "Bytes, or a size such as '2GB', as in `anyknn.Index`."),
    "weights": (
        "{'uniform', 'distance'} or callable",
        "Each neighbour's vote as a function of its distance.",
    ),
    "class_weight": ("'balanced', dict or list", "A factor per class; a list has one entry per output."),
    "tie_break": ("{'first', 'nearest'}", "Whether a tie goes to the first sorted class or the nearest one."),
    "outlier_label": (
        "label, list or 'most_frequent'",
        "The prediction for a query with no neighbours. With None, such a query raises ValueError.",
    ),
    "mode": ("{'distance', 'connectivity'}", "Whether the graph stores distances or ones."),
}


def document_parameters(**overrides: tuple[str, str]) -> Callable[[EstimatorClass], EstimatorClass]:
    """Return a class decorator that replaces "{parameters}" in the docstring with numpydoc entries."""

    def decorate(cls: EstimatorClass) -> EstimatorClass:
        entries = []
        for name, parameter in inspect.signature(cls).parameters.items():
            type_name, description = (_DOCUMENTATION | overrides)[name]
            entries.append(f"{name} : {type_name}, default={parameter.default!r}")
            entries.append(textwrap.indent(description, "    "))
        cls.__doc__ = inspect.cleandoc(cls.__doc__ or "").replace("{parameters}", "\n".join(entries))
        return cls

    return decorate

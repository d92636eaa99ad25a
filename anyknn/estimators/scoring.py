"""Scoring one candidate on one fold. Common scores skip scikit-learn's slow input checks."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring

from ..core.arrays import Array, to_numpy

Scores = dict[str, tuple[float, float]]
"""By name, a score and its standard deviation over the rows, or NaN if it is not a mean over rows."""

_ROW_SCORES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "accuracy": lambda expected, predicted: expected == predicted,
    "neg_mean_squared_error": lambda expected, predicted: -np.square(expected - predicted.astype(np.float64)),
    "neg_mean_absolute_error": lambda expected, predicted: -np.abs(expected - predicted.astype(np.float64)),
}


class Scorer:
    def __init__(self, model: Any, scoring: Any) -> None:
        self.scorer = check_scoring(model, scoring)
        default = "accuracy" if is_classifier(model) else "r2"
        self.name = default if scoring is None else scoring if isinstance(scoring, str) else None
        if (self.name == "accuracy") != is_classifier(model):
            self.name = None

    def __call__(self, model: Any, X: Array, y: np.ndarray, sample_weight: np.ndarray | None) -> Scores:
        if y.ndim == 1 and sample_weight is None:
            if self.name in _ROW_SCORES:
                scores = _ROW_SCORES[self.name](y, to_numpy(model.predict(X)))
                return {"score": (scores.mean(), scores.std())}
            if self.name == "r2" and (y != y[0]).any():
                errors = _ROW_SCORES["neg_mean_squared_error"](y, to_numpy(model.predict(X)))
                return {"score": (1 + errors.mean() / y.var(dtype=np.float64), np.nan)}
        result = self.call_scorer(model, X, y, sample_weight)
        named = result if isinstance(result, dict) else {"score": result}
        return {name: (float(score), np.nan) for name, score in named.items()}

    def call_scorer(self, model: Any, X: Array, y: Array, sample_weight: Array | None) -> Any:
        """Pass `sample_weight` only to a scorer that accepts it, as GridSearchCV does."""
        if sample_weight is not None and _accepts_sample_weight(self.scorer):
            return self.scorer(model, X, y, sample_weight=sample_weight)
        return self.scorer(model, X, y)

    def warn_if_unweighted(self, sample_weight: Array | None) -> None:
        """Warn, as GridSearchCV does, for each scorer that will ignore `sample_weight`."""
        if sample_weight is None:
            return
        for scorer in getattr(self.scorer, "_scorers", {"score": self.scorer}).values():
            if not _accepts_sample_weight(scorer):
                message = f"The scoring {scorer} does not support sample_weight, so its score is unweighted"
                warnings.warn(message, stacklevel=3)


def _accepts_sample_weight(scorer: Any) -> bool:
    # A scorer object's signature always has sample_weight, even if the metric that it wraps does not.
    if hasattr(scorer, "_accept_sample_weight"):
        return scorer._accept_sample_weight()
    return "sample_weight" in inspect.signature(scorer).parameters

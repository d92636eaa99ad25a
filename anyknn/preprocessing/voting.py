"""Predictions from neighbours, independent of the training set.

Every array has a row per query and a column per neighbour, nearest first. Classes are codes from 0. Weights
of None mean one vote per neighbour. Array API arrays stay on their device.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np

from ..backends.metrics import BaseMetric
from ..backends.ops import MIN_INVERTIBLE_DISTANCE
from ..core.arrays import Array, get_namespace
from .columns import divide_columns, sum_sequentially

Weighting = str | Callable[[Array], Array] | None
TIE_BREAKS = ("first", "nearest")
ZERO_WEIGHTS_MESSAGE = (
    "All neighbors of some sample is getting zero weights. Use more neighbours, drop the rows "
    "whose sample_weight or class_weight is 0, or change the `weights` function."
)
_MIN_VECTORIZED_SUMS = 8


class VoteInputs(NamedTuple):
    """The neighbours' classes and vote weights, for one output."""

    codes: Array
    weights: Array | None
    class_count: int


class VoteResult(NamedTuple):
    codes: Array
    """The winning class of each query."""
    confidence: Array
    """The winner's fraction of the total vote."""


def compute_weights(
    distances: Array,
    weighting: Weighting,
    metric: BaseMetric,
    class_weights: Array | None = None,
    sample_weights: Array | None = None,
) -> Array | None:
    """Return each neighbour's vote: `weighting` of its distance, times its class and sample weights."""
    xp, factors = get_namespace(distances), class_weights
    if sample_weights is not None:
        factors = sample_weights if factors is None else factors * sample_weights
    # A metric that allows NaN is always masked, so that a query's arithmetic does not depend on its batch.
    if not metric.is_native and (metric.allows_nan or xp.any(xp.isnan(distances))):
        distances, is_defined = _mask_nan_distances(distances)
        factors = is_defined if factors is None else factors * is_defined
    if callable(weighting):
        weights = _call_weight_function(weighting, distances)
    elif weighting == "distance":
        if metric.is_similarity:
            raise ValueError(
                f"weights='distance' does not support metric={metric.name!r}, which is not a distance; "
                "pass a function of the similarities"
            )
        # An exact match with a factor of 0 must not take the vote from the other neighbours.
        weights = _invert_distances(
            distances if factors is None else xp.where(factors > 0, distances, xp.inf)
        )
    elif weighting in ("uniform", None):
        weights = None
    else:
        raise ValueError(f"weights must be 'uniform', 'distance' or a function, got {weighting!r}")
    if factors is not None:
        weights = factors if weights is None else weights * factors
    if weights is not None and not xp.all(weights[:, 0] != 0) and not xp.all(xp.any(weights != 0, axis=1)):
        raise ValueError(ZERO_WEIGHTS_MESSAGE)
    return weights


def _mask_nan_distances(distances: Array) -> tuple[Array, Array]:
    """Return `distances` with each NaN replaced by the query's minimum, and a factor of 0 for those.

    The replacement keeps NaN out of a weight function.
    """
    xp = get_namespace(distances)
    is_nan = xp.isnan(distances)
    if xp.any(xp.all(is_nan, axis=1)):
        raise ValueError(
            "a query's distance to every training row is NaN, so no neighbour can vote. With "
            "metric='nan_euclidean' it shares no column with any row; drop the query or impute its values"
        )
    minimum = xp.min(xp.where(is_nan, xp.inf, distances), axis=1, keepdims=True)
    return xp.where(is_nan, minimum, distances), xp.astype(~is_nan, xp.float64)


def _call_weight_function(function: Callable[[Array], Array], distances: Array) -> Array:
    xp = get_namespace(distances)
    weights = xp.asarray(function(xp.asarray(distances, copy=True)), dtype=xp.float64)
    if weights.shape != distances.shape:
        raise ValueError(f"the weights function returned shape {weights.shape} for shape {distances.shape}")
    if xp.any(xp.isnan(weights)):
        raise ValueError("the weights function returned NaN")
    is_infinite = weights == xp.inf  # as from 1 / d**2 at an exact match: only those neighbours vote
    return xp.where(xp.any(is_infinite, axis=1, keepdims=True), xp.astype(is_infinite, xp.float64), weights)


def _invert_distances(distances: Array) -> Array:
    """Return 1 / distance. If a query has exact matches, they get 1 and its other neighbours 0."""
    xp = get_namespace(distances)
    if xp.all(distances >= MIN_INVERTIBLE_DISTANCE):
        return 1.0 / distances
    distances = xp.where(xp.isnan(distances), xp.inf, distances)
    minimum = xp.min(distances, axis=1, keepdims=True)
    unit = xp.where(minimum < MIN_INVERTIBLE_DISTANCE, minimum, 1.0)
    is_exact = distances == 0
    return xp.where(is_exact, 1.0, unit / xp.where(is_exact, 1.0, distances))


def compute_probabilities(inputs: VoteInputs) -> Array:
    """Return each class's fraction of the total vote, with shape (queries, classes)."""
    return _divide(_sum_by_class(*inputs), _sum_votes(inputs.codes, inputs.weights))


def predict_codes(inputs: VoteInputs, tie_break: str = "first") -> Array:
    """Return the class with the highest vote. A tie goes to the lowest code, or to the nearest neighbour."""
    codes = inputs.codes
    if codes.shape[1] == 1:
        return codes[:, 0]
    if tie_break == "first" and _has_few_classes(inputs):
        totals = _sum_by_class(*inputs)
        return (
            totals.argmax(1) if type(totals) is np.ndarray else get_namespace(totals).argmax(totals, axis=1)
        )
    return predict_with_confidence(inputs, tie_break).codes


def predict_with_confidence(inputs: VoteInputs, tie_break: str = "first") -> VoteResult:
    """Return `predict_codes` with the winners' probabilities, in memory independent of the class count."""
    if tie_break not in TIE_BREAKS:
        raise ValueError(f"tie_break must be 'first' or 'nearest', got {tie_break!r}")
    codes, xp = inputs.codes, get_namespace(inputs.codes)
    totals = _sum_by_neighbor_class(inputs)
    maximum = xp.max(totals, axis=1, keepdims=True)
    if tie_break == "first":
        winners = xp.min(xp.where(totals == maximum, codes, inputs.class_count - 1), axis=1)
    else:
        winners = xp.take_along_axis(codes, xp.argmax(totals, axis=1, keepdims=True), axis=1)[:, 0]
    return VoteResult(winners, _divide(maximum, _sum_votes(codes, inputs.weights))[:, 0])


def _sum_by_class(codes: Array, weights: Array | None, class_count: int) -> Array:
    """Return the (queries, classes) vote totals, summed nearest first."""
    if not isinstance(codes, np.ndarray):
        candidates = get_namespace(codes).arange(class_count, device=codes.device)[None, :]
        return _sum_by_candidate(candidates, codes, weights)
    size = len(codes) * class_count
    bins = codes if len(codes) == 1 else codes + np.arange(0, size, class_count)[:, None]
    totals = np.bincount(bins.ravel(), None if weights is None else weights.ravel(), size)
    return totals.reshape(-1, class_count)


def _sum_by_candidate(candidates: Array, codes: Array, weights: Array | None) -> Array:
    """The array API has no scatter-add, and atomic adds would make the order of summation vary."""
    xp = get_namespace(codes)
    totals = xp.zeros((codes.shape[0], candidates.shape[1]), dtype=xp.float64, device=codes.device)
    for rank in range(codes.shape[1]):
        is_match = xp.astype(codes[:, rank : rank + 1] == candidates, xp.float64)
        totals += is_match if weights is None else is_match * weights[:, rank : rank + 1]
    return totals


def _has_few_classes(inputs: VoteInputs) -> bool:
    """Return whether a (queries, classes) array is about as small as the neighbour arrays."""
    return inputs.class_count <= 4 * inputs.codes.shape[1] + 16


def _sum_by_neighbor_class(inputs: VoteInputs) -> Array:
    """Return the vote total of each neighbour's class."""
    (codes, weights, class_count), xp = inputs, get_namespace(inputs.codes)
    if not _has_few_classes(inputs):
        if xp is not np:
            return _sum_by_candidate(codes, codes, weights)
        codes, class_count = _compute_dense_ranks(codes), codes.shape[1]
    return xp.take_along_axis(_sum_by_class(codes, weights, class_count), xp.astype(codes, xp.int64), axis=1)


def _compute_dense_ranks(codes: np.ndarray) -> np.ndarray:
    """Renumber each query's classes from 0."""
    order = codes.argsort(axis=1)
    sorted_codes = np.take_along_axis(codes, order, axis=1)
    sorted_ranks = np.cumsum(np.diff(sorted_codes, axis=1, prepend=sorted_codes[:, :1]) != 0, axis=1)
    ranks = np.empty_like(sorted_ranks)
    np.put_along_axis(ranks, order, sorted_ranks, axis=1)
    return ranks


def _sum_votes(codes: Array, weights: Array | None) -> Array:
    """Return each query's total vote, summed in the order of a class's, so that no probability exceeds 1."""
    if weights is None:
        return float(codes.shape[1])
    return _sum_by_class(get_namespace(codes).zeros_like(codes), weights, 1)


def average_targets(targets: Array, weights: Array | None) -> Array:
    """Return the mean of floating-point targets of shape (queries, neighbours[, outputs]).

    An unweighted mean is computed in the dtype of `targets`, and a weighted one in float64.
    """
    if weights is None:
        return _divide(_sum_over_neighbors(targets), float(targets.shape[1]))
    xp, weights = get_namespace(targets), weights if targets.ndim == 2 else weights[:, :, None]
    products = xp.astype(targets, xp.float64, copy=False) * weights
    return _divide(_sum_over_neighbors(products), _sum_over_neighbors(weights))


def _sum_over_neighbors(values: Array) -> Array:
    """Sum over axis 1 from 0.0, nearest first. The order of a library's `sum` varies with the layout."""
    if not isinstance(values, np.ndarray):
        return reduce(operator.add, (values[:, rank, ...] for rank in range(values.shape[1])), 0.0)
    if values.ndim == 3:
        return (
            sum_sequentially(values) + 0.0
            if values.shape[2] > 1
            else _sum_over_neighbors(values[..., 0])[:, None]
        )
    if len(values) < _MIN_VECTORIZED_SUMS:
        return values.cumsum(axis=1)[:, -1] + 0.0
    return sum_sequentially(values.T) + 0.0


def _divide(values: Array, divisors: Array) -> Array:
    """Divide with one rounding. On a GPU, PyTorch multiplies by the reciprocal of a Python scalar."""
    if isinstance(values, np.ndarray):
        return values / divisors
    if isinstance(divisors, float):
        divisors = get_namespace(values).full_like(values, divisors)
    return divide_columns(values, divisors)

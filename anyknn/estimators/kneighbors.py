"""Classification and regression by the k nearest training rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backends.runtime.float_environment import use_default_float_environment
from ..core.arrays import Array
from ..preprocessing import voting
from .explanation import Explanation, search_for_explanation, sum_votes_by_label
from .parameters import document_parameters
from .queries import DeviceReducer, KNeighborsMixin, Reducer
from .supervised import ClassifierBase, RegressorBase


@document_parameters()
@dataclass(eq=False, repr=False)
class KNeighborsClassifier(KNeighborsMixin, ClassifierBase):
    """Classify by a vote among the k nearest training rows.

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    classes_ : ndarray, or a list of them for several outputs
        The sorted labels.
    scaling_ : Scaling or None
        The learned offsets and spreads, with the feature weights.

    Examples
    --------
    >>> from anyknn import KNeighborsClassifier
    >>> model = KNeighborsClassifier(3).fit([[0], [1], [8], [9]], ["low", "low", "high", "high"])
    >>> model.predict([[2], [7]]).tolist()
    ['low', 'high']
    """

    def predict(self, X: Array | None) -> Array:
        """Predict each query's class.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), or None
            The queries. None predicts each training row from the others.

        Returns
        -------
        array of shape (n_queries,) or (n_queries, n_outputs)
            The labels with the highest vote.
        """
        reducers = self._predict_codes, self._predict_codes_on_device
        return _predict(self, X, *reducers, 0, lambda codes: [self._decode_outputs(codes)])[0]

    def predict_proba(self, X: Array | None) -> Any:
        """Predict each class's fraction of the vote.

        Parameters
        ----------
        X
            As in `predict`.

        Returns
        -------
        array of shape (n_queries, n_classes), or a list of them for several outputs
            The probabilities, in the order of `classes_`.
        """
        reducers = self._predict_probabilities, self._predict_probabilities_on_device
        return self._unwrap_outputs(list(_predict(self, X, *reducers, self._probability_bytes)))

    def predict_from_neighbors(self, distances: Array, indices: Array) -> Array:
        """Predict classes without a search.

        Parameters
        ----------
        distances, indices : arrays of shape (n_queries, k)
            The result of `kneighbors`, or its first columns for a smaller k.

        Returns
        -------
        array
            As from `predict`.
        """
        codes = self._reduce_neighbors(self._check_neighbors(distances, indices), self._predict_codes, 0)
        return self._convert_results(indices, self._decode_outputs(codes))[0]

    def predict_proba_from_neighbors(self, distances: Array, indices: Array) -> Any:
        """Predict probabilities without a search.

        Parameters
        ----------
        distances, indices
            As in `predict_from_neighbors`.

        Returns
        -------
        array or list of arrays
            As from `predict_proba`.
        """
        neighbors = self._check_neighbors(distances, indices)
        probabilities = self._reduce_neighbors(
            neighbors, self._predict_probabilities, self._probability_bytes
        )
        return self._unwrap_outputs(list(self._convert_results(indices, *probabilities)))

    @use_default_float_environment
    def vote_from_neighbors(self, distances: Array, indices: Array) -> tuple[Array, ...]:
        """Predict classes and their probabilities without a search or an (n_queries, n_classes) array.

        Parameters
        ----------
        distances, indices
            As in `predict_from_neighbors`.

        Returns
        -------
        labels : array
            As from `predict`.
        confidence : array
            Each predicted label's fraction of the vote.
        """
        votes = self._gather_votes(*self._check_neighbors(distances, indices))
        results = [voting.predict_with_confidence(inputs, self.tie_break) for inputs in votes]
        codes, confidence = map(list, zip(*results, strict=True))
        return self._convert_results(indices, self._decode_outputs(codes), self._stack_outputs(confidence))

    @use_default_float_environment
    def explain(self, X: Array | None) -> Explanation:
        """Explain each prediction of a single-output model, from one search.

        Parameters
        ----------
        X
            As in `predict`.

        Returns
        -------
        Explanation
            The predictions with their votes, neighbours and feature contributions.
        """
        fields = search_for_explanation(self, X)
        if self.outputs_2d_:
            raise ValueError("explain needs a single output; fit a classifier on each column of y")
        self_indices = fields["queries"] if X is None else None
        (inputs,) = self._gather_votes(fields["distances"], fields["indices"], self_indices)
        predictions = self._decode_outputs([voting.predict_codes(inputs, self.tie_break)])
        labels = self._decode_outputs([inputs.codes])
        weights = np.ones(labels.shape) if inputs.weights is None else inputs.weights
        votes = list(map(sum_votes_by_label, labels.tolist(), weights.tolist()))
        return Explanation(predictions=predictions, votes=votes, labels=labels, weights=weights, **fields)


@document_parameters()
@dataclass(eq=False, repr=False)
class KNeighborsRegressor(KNeighborsMixin, RegressorBase):
    """Predict the weighted mean target of the k nearest training rows.

    Parameters
    ----------
    {parameters}

    Examples
    --------
    >>> from anyknn import KNeighborsRegressor
    >>> KNeighborsRegressor(2).fit([[0], [1], [9]], [10, 20, 90]).predict([[0.4]]).tolist()
    [15.0]
    """

    def predict(self, X: Array | None) -> Array:
        """Predict each query's target.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), or None
            The queries. None predicts each training row from the others.

        Returns
        -------
        array of shape (n_queries,) or (n_queries, n_outputs)
            The weighted means of the neighbours' targets.
        """
        reducers = self._predict_means, self._predict_means_on_device
        return _predict(self, X, *reducers, self._prediction_bytes)[0]

    def predict_from_neighbors(self, distances: Array, indices: Array) -> Array:
        """Predict targets without a search.

        Parameters
        ----------
        distances, indices : arrays of shape (n_queries, k)
            The result of `kneighbors`, or its first columns for a smaller k.

        Returns
        -------
        array
            As from `predict`.
        """
        neighbors = self._check_neighbors(distances, indices)
        means = self._reduce_neighbors(neighbors, self._predict_means, self._prediction_bytes)
        return self._convert_results(indices, *means)[0]

    @use_default_float_environment
    def explain(self, X: Array | None) -> Explanation:
        """Explain each prediction, from one search.

        Parameters
        ----------
        X
            As in `predict`.

        Returns
        -------
        Explanation
            The predictions with their neighbours and feature contributions.
        """
        fields = search_for_explanation(self, X)
        distances, indices = fields["distances"], fields["indices"]
        targets, weights = self._targets.gather(indices), self._compute_weights(distances, indices)
        predictions = voting.average_targets(targets, weights)
        weights = np.ones(indices.shape) if weights is None else weights
        return Explanation(predictions=predictions, votes=None, labels=targets, weights=weights, **fields)


def _predict(
    model: KNeighborsClassifier | KNeighborsRegressor,
    X: Array | None,
    reducer: Reducer,
    device_reducer: DeviceReducer,
    row_bytes: int,
    decode: Callable[[list[Array]], list[Array]] = list,
) -> tuple[Array, ...]:
    model._check_fitted()
    usable_reducer = device_reducer if model._can_vote_on_device(X is None) else None
    is_thread_safe = not callable(model.weights)
    results = model._search_and_reduce(X, reducer, is_thread_safe, row_bytes, usable_reducer, decode)
    return model._convert_results(X, *results)

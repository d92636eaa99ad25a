"""Classification and regression by the training rows within a radius."""

import warnings
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ..core.arrays import Array, convert_like
from ..preprocessing.labels import EncodedLabels
from .parameters import document_parameters
from .queries import RadiusNeighborsMixin
from .supervised import ClassifierBase, RegressorBase


@document_parameters()
@dataclass(eq=False, repr=False)
class RadiusNeighborsClassifier(RadiusNeighborsMixin, ClassifierBase):
    """Classify by a vote among the training rows within `radius`.

    Parameters
    ----------
    {parameters}

    Examples
    --------
    >>> from anyknn import RadiusNeighborsClassifier
    >>> model = RadiusNeighborsClassifier(2.0).fit([[0], [1], [9]], ["low", "low", "high"])
    >>> model.predict([[8]]).tolist()
    ['high']
    """

    _: KW_ONLY
    outlier_label: Any = None

    def predict(self, X: Array | None) -> Array:
        """Predict each query's class.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), or None
            The queries. None predicts each training row from the others.

        Returns
        -------
        array of shape (n_queries,) or (n_queries, n_outputs)
            The labels with the highest vote, or `outlier_label` for a query with no neighbours.
        """
        self._check_fitted()
        fill_values = [np.array(0)] * len(self._labels)
        outputs, outliers = self._search_and_reduce_range(X, self._predict_codes, fill_values)
        columns = [labels.classes[codes] for labels, codes in zip(self._labels, outputs, strict=True)]
        for output, label in enumerate(self._get_outlier_labels(outliers)):
            # The label may be a longer string than any class.
            columns[output] = columns[output].astype(np.append(columns[output][:1], label).dtype)
            columns[output][outliers] = label
        return convert_like(self._stack_outputs(columns), X)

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
        self._check_fitted()
        fill_values = [np.zeros(len(labels.classes)) for labels in self._labels]
        outputs, outliers = self._search_and_reduce_range(
            X, self._predict_probabilities, fill_values, self._probability_bytes
        )
        for output, label in enumerate(self._get_outlier_labels(outliers)):
            outputs[output][outliers] = self._labels[output].classes == label
        return self._unwrap_outputs([convert_like(probabilities, X) for probabilities in outputs])

    def _get_outlier_labels(self, outliers: np.ndarray) -> list[Any]:
        if not len(outliers):
            return []
        if self.outlier_label_ is None:
            raise ValueError(
                f"No neighbors found for test samples {outliers!r}. Use a larger radius or an outlier_label."
            )
        for labels, label in zip(self._labels, self.outlier_label_, strict=True):
            if not (labels.classes == label).any():
                message = f"Outlier label {label} is not in training classes."
                warnings.warn(
                    f"{message} All class probabilities of outliers will be assigned with 0.", stacklevel=3
                )
        return self.outlier_label_

    def _set_labels(self, outputs: list[EncodedLabels]) -> None:
        super()._set_labels(outputs)
        self.outlier_label_ = _resolve_outlier_label(self.outlier_label, outputs)


def _resolve_outlier_label(value: Any, outputs: list[EncodedLabels]) -> list[Any] | None:
    if value is None:
        return None
    if isinstance(value, str) and value == "most_frequent":
        return [labels.classes[labels.totals.argmax()] for labels in outputs]
    resolved: list[Any] = [value] * len(outputs) if np.array(value, object).ndim == 0 else list(value)
    if len(resolved) != len(outputs):
        raise ValueError(
            f"The length of outlier_label: {value} is inconsistent with the output length: {len(outputs)}"
        )
    for label, (classes, *_) in zip(resolved, outputs, strict=True):
        if np.ndim(label):
            raise TypeError(
                f"The outlier_label of classes {classes} is supposed to be a scalar, got {label}."
            )
        is_mixed = isinstance(label, str) != (classes.dtype.kind in "OUS")
        if is_mixed or (np.asarray(label).dtype.kind == "f" and classes.dtype.kind != "f"):
            raise TypeError(
                f"The dtype of outlier_label {label} is inconsistent with classes {classes} in y."
            )
    return resolved


@document_parameters()
@dataclass(eq=False, repr=False)
class RadiusNeighborsRegressor(RadiusNeighborsMixin, RegressorBase):
    """Predict the weighted mean target of the training rows within `radius`.

    Parameters
    ----------
    {parameters}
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
            The weighted means, or NaN, with a warning, for a query with no neighbours.
        """
        self._check_fitted()
        fill_value = np.full(self._targets.first_chunk.shape[1:], np.nan)
        (means,), outliers = self._search_and_reduce_range(
            X, self._predict_means, [fill_value], self._prediction_bytes
        )
        if len(outliers):
            message = "One or more samples have no neighbors within specified radius; predicting NaN."
            warnings.warn(message, stacklevel=2)
        return convert_like(means, X)

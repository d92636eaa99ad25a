"""Storing labels or targets, and predicting them from the neighbours of a kNN or radius search."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils.metaestimators import available_if

from ..backends.ops import DeviceOps, Neighbors
from ..core.arrays import Array, convert_like, get_namespace, to_numpy, to_unmasked_numpy
from ..preprocessing import voting
from ..preprocessing.arrays import ChunkedArray, gather
from ..preprocessing.labels import (
    EncodedLabels,
    compute_class_weights,
    decode_labels,
    encode_labels,
    split_class_weight,
)
from .base import FittedState, NeighborsBase, check_supports_partial_fit, rollback_on_error
from .inputs import check_sample_weight, check_score_targets, check_targets
from .parameters import ClassifierParameters, VoteParameters


@dataclass(eq=False, repr=False)
class SupervisedBase(VoteParameters, NeighborsBase):
    __metadata_request__fit = {"sample_weight": None}  # noqa: RUF012
    __metadata_request__partial_fit = {"sample_weight": None}  # noqa: RUF012

    # To scikit-learn, a parameter named sample_weight means that a weight of 3 equals three copies of the
    # row. Here it triples one neighbour's vote. Omitting it from the signature makes BaggingClassifier and
    # similar ensembles resample rows, as they do for scikit-learn's own kNN.
    def fit(self, X: Array, y: Array, **fit_params: Array) -> Self:
        """Store and index the training rows. If this raises, the model is unchanged.

        Parameters
        ----------
        X : array-like, sparse matrix or .npy path of shape (n_samples, n_features)
            The training rows, or their square distance matrix if `metric='precomputed'`.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The labels or targets.
        **fit_params
            `sample_weight`, of shape (n_samples,), multiplies each row's vote.

        Returns
        -------
        self
        """
        return self._fit(X, y, fit_params, reset=True)

    @available_if(check_supports_partial_fit)
    def partial_fit(self, X: Array, y: Array, **fit_params: Array) -> Self:
        """Add training rows. The result equals that of one `fit` on all the rows.

        Parameters
        ----------
        X, y, **fit_params
            As in `fit`.

        Returns
        -------
        self
        """
        return self._fit(X, y, fit_params, reset=not self.__sklearn_is_fitted__())

    def score(self, X: Array | None, y: Array, sample_weight: Array | None = None) -> float:
        """Score the predictions for X.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), or None
            The queries. None scores the training rows by leave-one-out.
        y : array-like of shape (n_queries,) or (n_queries, n_outputs)
            The true labels or targets.
        sample_weight : array-like of shape (n_queries,), optional
            Each query's weight in the score.

        Returns
        -------
        float
            The accuracy of a classifier, or the coefficient of determination of a regressor.
        """
        y, sample_weight = check_score_targets(y, sample_weight)
        compute_score = accuracy_score if isinstance(self, ClassifierMixin) else r2_score
        return compute_score(y, to_numpy(self.predict(X)), sample_weight=sample_weight)

    def _get_target_state(self) -> dict[str, Any]:
        return {"targets": self._y, "sample_weight": self._sample_weight and self._sample_weight.values}

    def _restore_targets(self, state: FittedState) -> None:
        if state.targets is None or len(state.targets) != state.rows.shape[0]:
            raise ValueError("state.targets must have one target for each row of state.rows")
        weights = state.sample_weight
        self._sample_weight = None if weights is None else ChunkedArray(np.asarray(weights, np.float64))

    def _fit(self, X: Array, y: Array, fit_params: dict[str, Any], reset: bool, **target_params: Any) -> Self:
        with rollback_on_error(self):
            rows = self._check_training_rows(X, reset)
            row_count = rows.shape[0]
            y = check_targets(self, y, row_count, flatten_column=isinstance(self, ClassifierMixin))
            weights = check_sample_weight(fit_params, row_count)
            self._add_targets(y, weights, reset, **target_params)
            if reset:
                if weights is not None and not weights.any():
                    raise ValueError("Sample weights must contain at least one non-zero number.")
                self._sample_weight = None if weights is None else ChunkedArray(weights)
            elif weights is not None or self._sample_weight:
                previous = self._sample_weight or ChunkedArray(np.ones(self.n_samples_fit_))
                self._sample_weight = previous.append(np.ones(row_count) if weights is None else weights)
            self._add_rows(rows, reset)
        return self

    def _add_targets(self, y: np.ndarray, weights: np.ndarray | None, reset: bool) -> None:
        raise NotImplementedError

    def _compute_weights(
        self, distances: Array, indices: Array, class_weights: Array | None = None
    ) -> Array | None:
        sample_weights = self._sample_weight and self._sample_weight.gather(indices)
        return voting.compute_weights(distances, self.weights, self._metric, class_weights, sample_weights)

    def _can_vote_on_device(self, is_self_query: bool) -> bool:
        """Return whether `DeviceOps` has the weighting. `voting` calls a function, and reports errors."""
        return self.weights in ("uniform", None) or (
            self.weights == "distance" and not self._metric.is_similarity
        )

    def _weigh_on_device(
        self,
        ops: DeviceOps,
        distances: Array,
        indices: Array,
        codes: Array = None,
        class_weights: Array = None,
    ) -> Neighbors:
        inverted = distances if self.weights == "distance" else None
        sample_weights = self._sample_weight and self._sample_weight.get_device_copy(indices)
        if inverted is None and sample_weights is None and class_weights is None:
            return Neighbors(indices)
        if (weights := ops.compute_weights(indices, inverted, sample_weights, codes, class_weights)) is None:
            raise ValueError(voting.ZERO_WEIGHTS_MESSAGE)
        return Neighbors(indices, weights)


@dataclass(eq=False, repr=False)
class ClassifierBase(ClassifierParameters, SupervisedBase):
    score = SupervisedBase.score

    @available_if(check_supports_partial_fit)
    def partial_fit(self, X: Array, y: Array, classes: Array | None = None, **fit_params: Array) -> Self:
        """Add training rows, which may have new classes. The result equals that of one `fit` on all rows.

        Parameters
        ----------
        X, y, **fit_params
            As in `fit`.
        classes : array-like, or a list of them for several outputs, optional
            Classes to add to `classes_` even if no row has them yet.

        Returns
        -------
        self
        """
        return self._fit(X, y, fit_params, reset=not self.__sklearn_is_fitted__(), classes=classes)

    def _get_target_state(self) -> dict[str, Any]:
        return super()._get_target_state() | {"classes": [labels.classes for labels in self._labels]}

    def _restore_targets(self, state: FittedState) -> None:
        super()._restore_targets(state)
        columns = np.reshape(np.asarray(state.targets), (state.rows.shape[0], -1)).T
        self._set_labels(
            [
                EncodedLabels.from_codes(np.asarray(classes), codes, state.sample_weight)
                for classes, codes in zip(state.classes or [], columns, strict=True)
            ]
        )

    @property
    def _y(self) -> np.ndarray:
        return self._stack_outputs([labels.codes.values for labels in self._labels])

    def _add_targets(
        self, y: np.ndarray, weights: np.ndarray | None, reset: bool, classes: Array | None = None
    ) -> None:
        columns = y.reshape(len(y), -1).T
        outputs = [EncodedLabels.from_codes(*encode_labels(column), weights) for column in columns]
        if classes is not None:
            pairs = zip(outputs, [classes] if len(outputs) == 1 else classes, strict=True)
            outputs = [labels.add_classes(to_unmasked_numpy(extra, "classes")) for labels, extra in pairs]
        if not reset:
            if len(outputs) != len(self._labels):
                raise ValueError(f"y has {len(outputs)} outputs, but earlier rows have {len(self._labels)}")
            outputs = [old.append(new) for old, new in zip(self._labels, outputs, strict=True)]
        self._set_labels(outputs)

    def _set_labels(self, outputs: list[EncodedLabels]) -> None:
        self._labels, self.outputs_2d_ = outputs, len(outputs) > 1
        self.classes_ = self._unwrap_outputs([labels.classes for labels in outputs])
        entries = split_class_weight(self.class_weight, len(outputs))
        self._class_weights = [
            compute_class_weights(entry, labels.classes, labels.totals)
            for entry, labels in zip(entries, outputs, strict=True)
        ]
        self._is_balanced = [entry == "balanced" for entry in entries]
        self.class_weight_ = self._unwrap_outputs(self._class_weights)

    @property
    def _probability_bytes(self) -> int:
        """The size of one query's result from `predict_proba`."""
        self._check_fitted()
        return 8 * sum(len(labels.classes) for labels in self._labels)

    def _unwrap_outputs(self, values: list[Any]) -> Any:
        return values if self.outputs_2d_ else values[0]

    def _stack_outputs(self, columns: list[Array]) -> Array:
        return get_namespace(columns[0]).stack(columns, axis=1) if self.outputs_2d_ else columns[0]

    def _gather_votes(
        self, distances: Array, indices: Array, self_indices: Array | None
    ) -> list[voting.VoteInputs]:
        """Return the neighbours' classes and vote weights for each output."""
        votes = []
        outputs = zip(self._labels, self._class_weights, self._is_balanced, strict=True)
        for labels, class_weights, is_balanced in outputs:
            codes, factors = labels.codes.gather(indices), None
            if is_balanced and self_indices is not None:
                row_weights = self._sample_weight
                self_weights = row_weights.gather(self_indices) if row_weights else np.ones(len(self_indices))
                factors = labels.compute_leave_one_out_weights(self_indices, self_weights, to_numpy(codes))
                factors = convert_like(factors, codes)
            elif class_weights is not None:
                factors = gather(convert_like(class_weights, codes), codes)
            weights = self._compute_weights(distances, indices, factors)
            votes.append(voting.VoteInputs(codes, weights, len(labels.classes)))
        return votes

    def _predict_codes(self, *neighbors: Array) -> list[Array]:
        return [voting.predict_codes(inputs, self.tie_break) for inputs in self._gather_votes(*neighbors)]

    def _predict_probabilities(self, *neighbors: Array) -> list[Array]:
        return list(map(voting.compute_probabilities, self._gather_votes(*neighbors)))

    def _can_vote_on_device(self, is_self_query: bool) -> bool:
        has_fixed_class_weights = not (is_self_query and any(self._is_balanced))
        is_supported = has_fixed_class_weights and self.tie_break in voting.TIE_BREAKS
        return is_supported and super()._can_vote_on_device(is_self_query)

    def _iter_device_votes(
        self, ops: DeviceOps, distances: Array, indices: Array
    ) -> Iterator[tuple[Neighbors, Array, int]]:
        """Yield the weighted neighbours, the training rows' classes and the class count of each output."""
        for labels, class_weights in zip(self._labels, self._class_weights, strict=True):
            codes = labels.codes.get_device_copy(indices)
            factors = None if class_weights is None else convert_like(class_weights, indices)
            yield self._weigh_on_device(ops, distances, indices, codes, factors), codes, len(labels.classes)

    def _predict_codes_on_device(self, ops: DeviceOps, *neighbors: Array) -> list[Array]:
        outputs = self._iter_device_votes(ops, *neighbors)
        return [ops.predict_codes(*votes, self.tie_break == "nearest") for votes in outputs]

    def _predict_probabilities_on_device(self, ops: DeviceOps, *neighbors: Array) -> list[Array]:
        return [ops.compute_probabilities(*votes) for votes in self._iter_device_votes(ops, *neighbors)]

    def _decode_outputs(self, outputs: list[Array]) -> Array:
        pairs = zip(self._labels, outputs, strict=True)
        return self._stack_outputs([decode_labels(labels.classes, codes) for labels, codes in pairs])


class RegressorBase(RegressorMixin, SupervisedBase):
    score = SupervisedBase.score

    def _restore_targets(self, state: FittedState) -> None:
        super()._restore_targets(state)
        targets: np.ndarray = np.asarray(state.targets)
        self._targets = ChunkedArray(np.asarray(targets, _get_target_dtype(targets)))

    @property
    def _y(self) -> np.ndarray:
        return self._targets.values

    @property
    def _neighbor_bytes(self) -> int:
        return self._prediction_bytes

    @property
    def _prediction_bytes(self) -> int:
        """The size of one query's prediction if there are several outputs, else 0, which is not enforced."""
        self._check_fitted()
        targets = self._targets.first_chunk
        return 8 * targets.shape[1] if targets.ndim > 1 and targets.shape[1] > 1 else 0

    def _add_targets(self, y: np.ndarray, weights: np.ndarray | None, reset: bool) -> None:
        try:
            targets = np.array(y, _get_target_dtype(y), order="C")
        except (TypeError, ValueError) as error:
            raise ValueError(f"a regressor needs numbers in y: {error}") from error
        if y.dtype.kind not in "biuf" and not np.isfinite(targets).all():
            row = np.argwhere(~np.isfinite(targets))[0, 0]
            raise ValueError(f"Input y contains NaN or infinity at row {row}")
        if not reset and targets.shape[1:] != (expected := self._targets.first_chunk.shape[1:]):
            raise ValueError(
                f"each target has shape {targets.shape[1:]}, but earlier ones have shape {expected}"
            )
        self._targets = ChunkedArray(targets) if reset else self._targets.append(targets)

    def _predict_means(self, distances: Array, indices: Array, self_indices: Array | None) -> list[Array]:
        return [
            voting.average_targets(self._targets.gather(indices), self._compute_weights(distances, indices))
        ]

    def _predict_means_on_device(self, ops: DeviceOps, distances: Array, indices: Array) -> list[Array]:
        neighbors = self._weigh_on_device(ops, distances, indices)
        return [ops.average_targets(neighbors, self._targets.get_device_copy(indices))]


def _get_target_dtype(y: np.ndarray) -> np.dtype:
    return np.dtype(np.float32 if y.dtype == np.float32 else np.float64)

"""Voting on the workers, from neighbour records that carry their targets."""

from typing import Any, NamedTuple

import numpy as np

from ..backends.metrics import BaseMetric
from ..backends.runtime.float_environment import use_default_float_environment
from ..preprocessing import voting


class Voter(NamedTuple):
    """An estimator's voting parameters. Each method maps (queries, k) records to a list of outputs."""

    weights: voting.Weighting
    metric: BaseMetric
    tie_break: str = "first"
    classes: tuple[np.ndarray, ...] = ()
    class_weights: tuple[np.ndarray | None, ...] = ()

    @use_default_float_environment
    def predict_means(self, records: np.ndarray) -> list[np.ndarray]:
        # A contiguous array is summed in the same order as on one machine.
        targets = np.ascontiguousarray(records["target"]["value"])
        return [voting.average_targets(targets, self._compute_weights(records))]

    @use_default_float_environment
    def predict_labels(self, records: np.ndarray) -> list[np.ndarray]:
        pairs = zip(self.classes, self._gather_votes(records), strict=True)
        columns = [classes[voting.predict_codes(inputs, self.tie_break)] for classes, inputs in pairs]
        return [np.stack(columns, axis=1) if len(columns) > 1 else columns[0]]

    @use_default_float_environment
    def predict_probabilities(self, records: np.ndarray) -> list[np.ndarray]:
        return list(map(voting.compute_probabilities, self._gather_votes(records)))

    def _gather_votes(self, records: np.ndarray) -> list[voting.VoteInputs]:
        votes = []
        for output, (classes, class_weights) in enumerate(zip(self.classes, self.class_weights, strict=True)):
            codes = records["target"]["value"][:, :, output]
            weights = self._compute_weights(records, None if class_weights is None else class_weights[codes])
            votes.append(voting.VoteInputs(codes, weights, len(classes)))
        return votes

    def _compute_weights(self, records: np.ndarray, class_weights: np.ndarray | None = None) -> Any:
        distances, targets = np.ascontiguousarray(records["distance"]), records["target"]
        has_sample_weights = "weight" in (targets.dtype.names or ())
        sample_weights = np.ascontiguousarray(targets["weight"]) if has_sample_weights else None
        return voting.compute_weights(distances, self.weights, self.metric, class_weights, sample_weights)

"""Prototype selection: Wilson's editing (1972) and Hart's condensing (1968)."""

import warnings
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.utils import _safe_indexing

from ..backends.runtime.float_environment import use_default_float_environment
from ..core.arrays import Array, to_numpy
from ..index import Index
from ..preprocessing import voting
from ..preprocessing.arrays import has_array_namespace, take_rows
from ..preprocessing.labels import encode_labels
from .base import NeighborsBase, rollback_on_error
from .inputs import check_targets
from .parameters import document_parameters
from .queries import KNeighborsMixin

_LEAF_ROWS = 256


class SamplerBase(NeighborsBase):
    def fit(self, X: Array, y: Array) -> Self:
        """Select the rows to keep, and store their ascending indices in `sample_indices_`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        y : array-like of shape (n_samples,)
            Their labels.

        Returns
        -------
        self
        """
        with rollback_on_error(self):
            rows = self._check_training_rows(X, reset=True)
            y = check_targets(self, y, rows.shape[0], flatten_column=True)
            if y.ndim != 1:
                raise ValueError(f"y must have one label per row, got shape {y.shape}")
            self._add_rows(rows, reset=True)
            self.sample_indices_ = np.flatnonzero(self._select_rows(*encode_labels(y)))
        return self

    def fit_resample(self, X: Array, y: Array) -> tuple[Array, Array]:
        """Select the rows to keep, and return them.

        Parameters
        ----------
        X, y
            As in `fit`.

        Returns
        -------
        X_resampled, y_resampled
            The selected rows and labels, in their original order and container type.
        """
        indices = self.fit(X, y).sample_indices_
        return _take_samples(X, indices), _take_samples(y, indices)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required, tags.target_tags.multi_output = True, False
        return tags

    def _select_rows(self, classes: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Return a boolean mask of the rows to keep."""
        raise NotImplementedError


def _take_samples(data: Array, indices: np.ndarray) -> Array:
    is_array = has_array_namespace(data) or issparse(data)
    return take_rows(data, indices) if is_array else _safe_indexing(data, indices)


@document_parameters()
@dataclass(eq=False, repr=False)
class EditedNearestNeighbors(KNeighborsMixin, SamplerBase):
    """Wilson's editing: drop, in one step, the rows that a vote of their k nearest other rows misclassifies.

    A class that would lose every row keeps them all, with a warning.

    Parameters
    ----------
    {parameters}

    Examples
    --------
    >>> from anyknn import EditedNearestNeighbors
    >>> X, y = [[0], [1], [2], [3], [10], [11], [12]], [0, 0, 1, 0, 1, 1, 1]
    >>> EditedNearestNeighbors().fit(X, y).sample_indices_.tolist()
    [0, 1, 3, 4, 5, 6]
    """

    n_neighbors: int = 3
    _: KW_ONLY
    tie_break: str = "first"

    def _select_rows(self, classes: np.ndarray, codes: np.ndarray) -> np.ndarray:
        def predict_codes(distances: Array, indices: Array, self_indices: Array) -> list[Array]:
            weights = voting.compute_weights(to_numpy(distances), "uniform", self._metric)
            inputs = voting.VoteInputs(codes[to_numpy(indices)], weights, len(classes))
            return [voting.predict_codes(inputs, self.tie_break)]

        is_kept = self._search_and_reduce(None, predict_codes, is_thread_safe=True)[0] == codes
        is_emptied = np.bincount(codes[is_kept], minlength=len(classes)) == 0
        if is_emptied.any():
            warnings.warn(
                f"editing would drop every row of classes {classes[is_emptied]}; all are kept", stacklevel=3
            )
        return is_kept | is_emptied[codes]


@document_parameters()
@dataclass(eq=False, repr=False)
class CondensedNearestNeighbors(SamplerBase):
    """Hart's condensing: select a subset with which 1-NN classifies every training row correctly.

    Each pass reads the rows in the order given, and adds a row as soon as the subset misclassifies it.
    The passes stop when one adds no row.

    Parameters
    ----------
    {parameters}
    """

    def _select_rows(self, classes: np.ndarray, codes: np.ndarray) -> np.ndarray:
        if self._metric.is_precomputed:
            raise ValueError("condensing does not support metric='precomputed'; pass the rows themselves")
        rows, sign = self._scale_rows(self._fit_X), -1.0 if self._metric.is_similarity else 1.0
        make_index = partial(self._make_index, metric=self._get_index().metric)  # fitted on all the rows
        condenser = _Condenser(rows if issparse(rows) else to_numpy(rows), codes, make_index, sign)
        while len(condenser.run_pass(slice(0, len(codes)))):
            pass
        return condenser.is_prototype


class _Condenser:
    """Hart's subset of prototypes, with each row's nearest prototype updated by a few large searches.

    A pass bisects the rows recursively. The prototypes that one half adds are searched together for the rows
    of the other half. So each (row, prototype) pair is compared once, with the result of the sequential loop.
    """

    def __init__(
        self, rows: Array, codes: np.ndarray, make_index: Callable[[Array], Index], sign: float
    ) -> None:
        self.rows, self.codes, self.make_index, self.sign = rows, codes, make_index, sign
        row_count = len(codes)
        self.is_prototype, self.is_misclassified = np.zeros(row_count, bool), np.ones(row_count, bool)
        self.distances, self.nearest_indices = np.full(row_count, np.inf), np.full(row_count, row_count)

    def run_pass(self, rows: slice) -> np.ndarray:
        """Return the prototypes that one pass adds from `rows`, which are then all compared with them."""
        if not self.is_misclassified[rows].any():
            return np.empty(0, np.int64)
        if rows.stop - rows.start <= _LEAF_ROWS:
            return self._run_sequential_pass(rows)
        middle = (rows.start + rows.stop) // 2
        left, right = slice(rows.start, middle), slice(middle, rows.stop)
        added = []
        for half, other in (left, right), (right, left):
            added.append(prototypes := self.run_pass(half))
            if len(prototypes):
                distances, indices = self.make_index(self.rows[prototypes]).query(self.rows[other], 1)
                self._update_nearest(other, distances[:, 0], prototypes[indices[:, 0]])
        return np.concatenate(added)

    def _run_sequential_pass(self, rows: slice) -> np.ndarray:
        block, is_misclassified = self.rows[rows], self.is_misclassified[rows]
        index, row_count = self.make_index(block), len(is_misclassified)
        cached_distances: dict[int, np.ndarray] = {}
        prototypes, row = [], 0
        while row < row_count and is_misclassified[row := row + int(is_misclassified[row:].argmax())]:
            if row not in cached_distances:  # one search for all the rows that may be added next
                remaining = (row + np.flatnonzero(is_misclassified[row:])).tolist()
                candidates = [candidate for candidate in remaining if candidate not in cached_distances]
                distances, order = index.query(block[candidates], row_count)
                matrix = np.empty_like(distances)
                np.put_along_axis(matrix, order, distances, axis=1)
                cached_distances.update(zip(candidates, matrix, strict=True))
            prototypes.append(rows.start + row)
            self.is_prototype[prototypes[-1]] = True
            self._update_nearest(rows, cached_distances[row], prototypes[-1])
            row += 1
        return np.array(prototypes, np.int64)

    @use_default_float_environment
    def _update_nearest(self, rows: slice, distances: np.ndarray, prototypes: np.ndarray | int) -> None:
        # Ties go to the lower index, as in a classifier fitted on the result. fmin turns NaN into inf.
        distances = np.fmin(self.sign * distances, np.inf)
        best, nearest = self.distances[rows], self.nearest_indices[rows]
        is_nearer = (distances < best) | ((distances == best) & (prototypes < nearest))
        np.copyto(best, distances, where=is_nearer)
        np.copyto(nearest, prototypes, where=is_nearer)
        is_mismatch = (self.codes[nearest] != self.codes[rows]) | (best == np.inf)
        self.is_misclassified[rows] = is_mismatch & ~self.is_prototype[rows]

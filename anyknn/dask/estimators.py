"""The kNN classifier and regressor on a Dask cluster."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Self

import dask
import dask.array as da
import numpy as np
from sklearn.base import RegressorMixin, clone
from sklearn.utils.validation import check_is_fitted, validate_data

from ..backends.metrics import make_metric
from ..core.arrays import Array
from ..core.input_checks import check_no_temporal_columns
from ..estimators.metric_options import resolve_effective_metric
from ..estimators.parameters import (
    ClassifierParameters,
    KnnParameters,
    SearchParameters,
    VoteParameters,
    document_parameters,
)
from ..preprocessing.labels import compute_class_weights, split_class_weight
from ..preprocessing.scaling import learn_scaling, resolve_feature_weights
from . import targets
from .alignment import PERSIST_REMEDY, align_rows, check_row_order, is_shuffled
from .frames import PredictionPlan, make_template, predict_frame
from .index import SHARD_SIZE, Index, get_rows_per_shard
from .inputs import check_rows, chunk_rows, convert_partition, has_sparse_rows, is_dask_frame
from .placement import PlacedArray
from .scaling import DaskColumnReducer, scale_rows
from .voting import Voter

VoteFunction = Callable[[np.ndarray], list[np.ndarray]]
_document_parameters = document_parameters(
    n_jobs=("int", "Threads per task. None is 1, since Dask runs a task on each of a worker's threads."),
    shard_size=("int or str", "Bytes, or a size such as '1GB', as in `anyknn.dask.Index`."),
)


@dataclass(eq=False, repr=False)
class DaskEstimatorBase(KnnParameters, VoteParameters, SearchParameters):
    _: KW_ONLY
    shard_size: int | str = SHARD_SIZE

    def fit(self, X: Array, y: Array, sample_weight: Array | None = None) -> Self:
        """Load the training rows into the workers' memory, and wait until they are checked.

        Parameters
        ----------
        X : Dask array or DataFrame, local array, sparse matrix or .npy path of shape (n_samples, n_features)
            The training rows.
        y : Dask or local array-like of shape (n_samples,) or (n_samples, n_outputs)
            The labels or targets.
        sample_weight : Dask or local array-like of shape (n_samples,), optional
            Multiplies each row's vote.

        Returns
        -------
        self
        """
        fitted = clone(self)  # so that a failed fit changes nothing, and no earlier fitted state survives
        fitted._fit(X, y, sample_weight)
        self.__dict__ = vars(fitted) | self.get_params(deep=False)
        return self

    def _fit(self, X: Array, y: Array, sample_weight: Array | None) -> None:
        self._validate_params()
        if y is None:
            raise ValueError("fit requires y, got None")
        metric = make_metric(self.metric, self.p, self.metric_params)
        self._has_row_order = not is_shuffled(X)
        rows, y, sample_weight = align_rows(X=X, y=y, sample_weight=sample_weight)
        rows = check_rows(rows, "X", metric)
        self._check_columns(X, rows.shape[1], reset=True)
        if not rows.shape[0]:
            raise ValueError("X has no rows")
        self.effective_metric_, self.effective_metric_params_ = resolve_effective_metric(
            self, has_sparse_rows(rows)
        )
        rows = chunk_rows(rows, get_rows_per_shard(rows, self.shard_size))
        row_counts = rows.chunks[0]
        weights = None if sample_weight is None else targets.align_sample_weights(sample_weight, row_counts)
        if weights is not None and not weights.any().compute():
            raise ValueError("Sample weights must contain at least one non-zero number.")
        values = self._encode_targets(targets.align_values(y, row_counts, "y"), weights)
        names = getattr(self, "feature_names_in_", None)
        feature_weights = resolve_feature_weights(self.feature_weights, rows.shape[1], names)
        self.scaling_ = learn_scaling(
            rows, self.scale, feature_weights, partial(DaskColumnReducer, metric=metric)
        )
        self.index_ = Index(
            rows if self.scaling_ is None else scale_rows(self.scaling_, rows, "X", metric),
            self.effective_metric_,
            backend=self.backend,
            n_jobs=self.n_jobs,
            metric_params=self.effective_metric_params_,
            shard_size=self.shard_size,
            targets=targets.pack_records(values, weights),
        ).persist()
        self.n_samples_fit_ = len(self.index_)

    def kneighbors(
        self, X: Array | None = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Find the k nearest training rows of each query, lazily.

        Parameters
        ----------
        X : as in `fit`, of shape (n_queries, n_features), optional
            The queries. None queries each training row against the others.
        n_neighbors : int, optional
            k. Defaults to the estimator's `n_neighbors`.
        return_distance : bool, default=True
            If False, return only the indices.

        Returns
        -------
        distances, indices : Dask arrays of shape (n_queries, k)
            As from `anyknn.dask.Index.query`.
        """
        check_is_fitted(self)
        self._check_training_order("kneighbors")
        queries = self._prepare_queries(X, X)
        result = self.index_.query(queries, self.n_neighbors if n_neighbors is None else n_neighbors)
        return result if return_distance else result[1]

    def predict(self, X: Array | None) -> Any:
        """Predict each query's label or target, lazily.

        Parameters
        ----------
        X : as in `fit`, of shape (n_queries, n_features), or None
            The queries. None predicts each training row from the others.

        Returns
        -------
        Dask array of shape (n_queries,) or (n_queries, n_outputs)
            If X is a Dask DataFrame, a Dask Series with its index, or a DataFrame for several outputs.
        """
        vote, template = self._plan_prediction(X)
        return self._predict_outputs(X, vote, [template], [None])[0]

    def score(self, X: Array | None, y: Array, sample_weight: Array | None = None) -> float:
        """Score the predictions for X on the workers.

        Parameters
        ----------
        X
            As in `predict`.
        y : Dask or local array-like of shape (n_queries,) or (n_queries, n_outputs)
            The true labels or targets.
        sample_weight : Dask or local array-like of shape (n_queries,), optional
            Each query's weight in the score.

        Returns
        -------
        float
            The accuracy of a classifier, or the coefficient of determination of a regressor.
        """
        vote, template = self._plan_prediction(X)
        if X is None:
            for name, values in {"y": y, "sample_weight": sample_weight}.items():
                check_row_order(values, name, "it cannot be paired with the training rows")
        rows, y, sample_weight = align_rows(X=X, y=y, sample_weight=sample_weight)
        (predicted,) = self._predict_arrays(self._prepare_queries(X, rows), vote, [template])
        row_counts = predicted.chunks[0]
        y = targets.align_values(y, row_counts, "y")
        predicted, y = (array if array.ndim == 2 else array[:, None] for array in (predicted, y))
        if y.shape != predicted.shape:
            raise ValueError(f"y has {y.shape[1]} outputs, but the model has {predicted.shape[1]}")
        if sample_weight is None:
            return self._compute_score(predicted, y, da.ones(len(y), chunks=(row_counts,)))
        return self._compute_score(predicted, y, targets.align_sample_weights(sample_weight, row_counts))

    def _encode_targets(self, y: da.Array, weights: da.Array | None) -> da.Array:
        """Set the fitted attributes that come from y, and return the values to store with the rows."""
        raise NotImplementedError

    def _plan_prediction(self, X: Array | None) -> tuple[VoteFunction, np.ndarray]:
        """Return the function that predicts from neighbour records, and an empty array like its result."""
        raise NotImplementedError

    def _compute_score(self, predicted: da.Array, y: da.Array, weights: da.Array) -> float:
        raise NotImplementedError

    def _check_columns(self, X: Array, column_count: int, reset: bool) -> None:
        check_no_temporal_columns(X, "X")
        # scikit-learn compares only the column names and their count.
        header = X._meta if is_dask_frame(X) else X
        header = header if hasattr(header, "columns") else np.empty((0, column_count))
        validate_data(self, header, reset=reset, skip_check_array=True)

    def _check_training_order(self, operation: str) -> None:
        if not self._has_row_order:
            raise ValueError(
                f"{operation} refers to training rows by position, but fit received X from a Dask shuffle "
                f"or join, whose row order differs between evaluations; before fit, {PERSIST_REMEDY}"
            )

    def _prepare_queries(self, X: Array | None, rows: Array | None) -> Array | None:
        """Check and scale `rows`, which is X or its evaluated form. X supplies the column names."""
        if X is None:
            self._check_training_order("X=None")
            return None
        check_row_order(rows, "X", "the result arrays cannot be paired with its rows")
        queries = check_rows(rows, "queries", self.index_.metric)
        self._check_columns(X, queries.shape[1], reset=False)
        if self.scaling_ is None:
            return queries
        chunks = chunk_rows(queries, self.index_._get_batch_size(queries, self.n_neighbors))
        return scale_rows(self.scaling_, chunks, "queries", self.index_.metric)

    def _predict_outputs(
        self, X: Any, vote: VoteFunction, templates: list[np.ndarray], columns: list[Any]
    ) -> list[Any]:
        """Return the lazy outputs of `vote`. `templates` give the dtype and row shape of each.

        For a Dask DataFrame they are Series, or DataFrames with the column names in `columns`.
        """
        if not is_dask_frame(X):
            return self._predict_arrays(self._prepare_queries(X, X), vote, templates)
        column_count = check_rows(convert_partition(X._meta), "queries", self.index_.metric).shape[1]
        self._check_columns(X, column_count, reset=False)
        search = self.index_._plan_search(self.n_neighbors)
        row_counts = X.map_partitions(len).compute()
        batch_size = self.index_._get_batch_size(
            np.broadcast_to(0.0, (row_counts.sum(), column_count)), search.k
        )
        batch_count = max(1, math.ceil(row_counts.max() / batch_size))
        templates, shard_graph = list(map(make_template, templates, columns)), dict(self.index_._shards.dask)
        return predict_frame(
            X, PredictionPlan(search, shard_graph, self.scaling_, vote, batch_count, templates)
        )

    def _predict_arrays(
        self, queries: Array | None, vote: VoteFunction, templates: list[np.ndarray]
    ) -> list[da.Array]:
        votes = self.index_.neighbors(queries, self.n_neighbors).map_blocks(
            vote, meta=np.empty((0, 0), object)
        )
        results = []
        for output, template in enumerate(templates):
            axes = "ic"[: template.ndim]
            result = da.blockwise(
                partial(_select_output, output),
                axes,
                *(votes, "ik"),
                new_axes=dict(zip(axes[1:], template.shape[1:], strict=True)),
                meta=template[(slice(0),) * template.ndim],
            )
            # With the chunks of the queries, the result combines with them blockwise.
            results.append(
                result.rechunk({0: queries.chunks[0]}) if isinstance(queries, da.Array) else result
            )
        return list(map(PlacedArray.from_array, results))


def _select_output(output: int, votes: list[list[np.ndarray]]) -> np.ndarray:
    return votes[0][output]


@_document_parameters
@dataclass(eq=False, repr=False)
class KNeighborsClassifier(ClassifierParameters, DaskEstimatorBase):
    """`anyknn.KNeighborsClassifier` for Dask collections. Its predictions are the same, but lazy.

    Parameters
    ----------
    {parameters}

    Examples
    --------
    >>> import dask.array as da
    >>> from anyknn.dask import KNeighborsClassifier
    >>> X = da.from_array([[0], [1], [8], [9]], chunks=2)
    >>> model = KNeighborsClassifier(3).fit(X, ["low", "low", "high", "high"])
    >>> model.predict([[2], [7]]).compute().tolist()
    ['low', 'high']
    """

    score = DaskEstimatorBase.score

    def predict_proba(self, X: Array | None) -> Any:
        """Predict each class's fraction of the vote, lazily.

        Parameters
        ----------
        X
            As in `predict`.

        Returns
        -------
        Dask array of shape (n_queries, n_classes), or a list of them for several outputs
            The probabilities, in the order of `classes_`. If X is a Dask DataFrame, a Dask DataFrame with
            its index and a column per class.
        """
        vote = self._make_voter(X).predict_probabilities
        templates = [np.empty((0, len(classes))) for classes in self._classes]
        probabilities = self._predict_outputs(X, vote, templates, self._classes)
        return probabilities if self.outputs_2d_ else probabilities[0]

    def _encode_targets(self, y: da.Array, weights: da.Array | None) -> da.Array:
        columns = [y] if y.ndim == 1 else [y[:, output] for output in range(y.shape[1])]
        self._classes, self.outputs_2d_ = list(map(targets.find_classes, columns)), len(columns) > 1
        self.classes_ = self._classes if self.outputs_2d_ else self._classes[0]
        outputs = list(map(targets.encode_by_classes, columns, self._classes))
        entries = split_class_weight(self.class_weight, len(outputs))
        self._is_balanced, self._class_weights = "balanced" in entries, []
        for entry, classes, codes in zip(entries, self._classes, outputs, strict=True):
            totals = (
                targets.sum_by_class(codes, weights, len(classes)) if entry == "balanced" else np.empty(0)
            )
            self._class_weights.append(compute_class_weights(entry, classes, totals))
        return da.stack(outputs, axis=1).rechunk({1: -1})

    def _make_voter(self, X: Array | None) -> Voter:
        check_is_fitted(self)
        if X is None and self._is_balanced:
            raise ValueError(
                "on a cluster, X=None does not support class_weight='balanced', which differs for each row "
                "left out; give class_weight as a dict"
            )
        classes, class_weights = tuple(self._classes), tuple(self._class_weights)
        return Voter(self.weights, self.index_.metric, self.tie_break, classes, class_weights)

    def _plan_prediction(self, X: Array | None) -> tuple[VoteFunction, np.ndarray]:
        vote = self._make_voter(X).predict_labels
        template = np.stack([classes[:0] for classes in self._classes], axis=1)
        return vote, template if self.outputs_2d_ else template[:, 0]

    def _compute_score(self, predicted: da.Array, y: da.Array, weights: da.Array) -> float:
        return float((((predicted == y).all(axis=1) * weights).sum() / weights.sum()).compute())


@_document_parameters
@dataclass(eq=False, repr=False)
class KNeighborsRegressor(RegressorMixin, DaskEstimatorBase):
    """`anyknn.KNeighborsRegressor` for Dask collections. Its predictions are the same, but lazy.

    Parameters
    ----------
    {parameters}
    """

    score = DaskEstimatorBase.score

    def _encode_targets(self, y: da.Array, weights: da.Array | None) -> da.Array:
        dtype = np.float32 if y.dtype == np.float32 else np.float64
        self._target_template, self._has_sample_weight = (
            np.empty((0, *y.shape[1:]), dtype),
            weights is not None,
        )
        return targets.align_values(
            y.astype(dtype), y.chunks[0], "y"
        )  # again: "nan" is NaN only after the cast

    def _plan_prediction(self, X: Array | None) -> tuple[VoteFunction, np.ndarray]:
        check_is_fitted(self)
        is_unweighted = self.weights in ("uniform", None) and not self._has_sample_weight
        is_unweighted &= not self.index_.metric.allows_nan  # its NaN distances get a weight of 0
        template = self._target_template if is_unweighted else self._target_template.astype(np.float64)
        return Voter(self.weights, self.index_.metric).predict_means, template

    def _compute_score(self, predicted: da.Array, y: da.Array, weights: da.Array) -> float:
        y, weights = y.astype(np.float64), weights[:, None]
        mean = (y * weights).sum(axis=0) / weights.sum()
        residual_sum, total_sum = dask.compute(
            *((weights * (y - estimate) ** 2).sum(axis=0) for estimate in (predicted, mean))
        )
        # As in scikit-learn, a constant target scores 1 if it is predicted exactly and 0 otherwise.
        ratios = np.divide(residual_sum, total_sum, out=np.sign(residual_sum), where=total_sum > 0)
        return float(np.mean(1 - ratios))

"""Choosing k. A search's first k results are the k nearest, so one per fold, p and scale serves every k."""

import warnings
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from time import perf_counter
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.base import RegressorMixin, is_classifier
from sklearn.model_selection import LeaveOneOut, ParameterGrid, check_cv
from sklearn.utils.validation import check_is_fitted

from ..core.arrays import Array, to_numpy
from ..core.devices import move_to_float64_device
from ..preprocessing.arrays import has_array_namespace, take_rows
from ..preprocessing.scaling import resolve_feature_weights
from .base import FittedState, rollback_on_error
from .cv_results import FoldResult, make_cv_results, plot_scores
from .explanation import Explanation
from .inputs import check_rows, check_sample_weight, check_score_targets, check_targets
from .kneighbors import KNeighborsClassifier, KNeighborsRegressor
from .parameters import ClassifierParameters, LocalSearchParameters, VoteParameters, document_parameters
from .scoring import Scorer

DEFAULT_CANDIDATES = tuple(range(1, 21))
_DISTANCE_PARAMETERS = ("p", "scale")
_document_parameters = document_parameters(
    n_neighbors=("int or sequence of int", "The candidates for k."),
    weights=("{'uniform', 'distance'}, callable, or a list of them", "The candidate vote weightings."),
    p=("float or list of float", "The candidate orders of the Minkowski metric."),
    scale=("{'minmax', 'standard', 'robust'}, or a list of them", "The candidate feature scalings."),
    cv=("int, splitter or iterable", "As in GridSearchCV. None is leave-one-out, scored as one split."),
    scoring=("str, callable, list or dict", "As in GridSearchCV."),
    refit=("bool or str", "Whether to fit the best candidate. With several scores, the one to maximize."),
)


class Samples(NamedTuple):
    X: Array
    y: np.ndarray
    sample_weight: np.ndarray | None

    def take(self, rows: np.ndarray, columns: np.ndarray | None) -> "Samples":
        X = take_rows(self.X, np.arange(len(self.y))[rows])  # a splitter may give a boolean mask
        sample_weight = None if self.sample_weight is None else self.sample_weight[rows]
        return Samples(X if columns is None else X[:, columns], self.y[rows], sample_weight)


@dataclass(eq=False, repr=False)
class CrossValidationBase(VoteParameters, LocalSearchParameters):
    n_neighbors: Any = DEFAULT_CANDIDATES
    _: KW_ONLY
    cv: Any = None
    scoring: Any = None
    refit: bool | str = True

    _model_class: ClassVar[Any]
    _parameter_constraints: ClassVar = {}  # each candidate's model validates its own parameters
    __metadata_request__fit = {"sample_weight": None}  # noqa: RUF012

    def fit(self, X: Array, y: Array, groups: Array | None = None, **fit_params: Array) -> Self:
        """Score every candidate, and fit the best one on all the rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The labels or targets.
        groups : array-like of shape (n_samples,), optional
            Group labels for the splitter.
        **fit_params
            `sample_weight`, of shape (n_samples,), weights both the votes and the scores.

        Returns
        -------
        self
        """
        with rollback_on_error(self):
            rows = check_rows(self, X, reset=True)
            y = check_targets(self, y, rows.shape[0], flatten_column=is_classifier(self))
            data = Samples(rows, y, check_sample_weight(fit_params, len(y)))
            candidates = list(ParameterGrid(self._get_grid()))
            params = self._get_model_params()
            # The folds are arrays, which have no column names.
            names = getattr(self, "feature_names_in_", None)
            params["feature_weights"] = resolve_feature_weights(self.feature_weights, rows.shape[1], names)
            self._scorer = Scorer(self._model_class(), self.scoring)
            self._scorer.warn_if_unweighted(data.sample_weight)
            folds = [self._score_fold(*fold, params, candidates) for fold in self._iter_folds(data, groups)]
            self._store_results(candidates, folds, len(y))
            for name in "best_estimator_", "refit_time_", "ids_":
                self.__dict__.pop(name, None)
            if self.refit:
                start_time = perf_counter()
                model = self._model_class(**self._get_model_params() | self.best_params_)
                self.best_estimator_ = model.fit(X, y, **fit_params)
                self.refit_time_ = perf_counter() - start_time
        return self

    def predict(self, X: Array | None) -> Array:
        """Predict with `best_estimator_`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), or None
            The queries. None predicts each training row from the others.

        Returns
        -------
        array of shape (n_queries,) or (n_queries, n_outputs)
            The predicted labels or targets.
        """
        return self._get_best_estimator().predict(X)

    def score(self, X: Array | None, y: Array, sample_weight: Array | None = None) -> float:
        """Score `best_estimator_` by `scoring`.

        Parameters
        ----------
        X
            As in `predict`.
        y : array-like of shape (n_queries,) or (n_queries, n_outputs)
            The true labels or targets.
        sample_weight : array-like of shape (n_queries,), optional
            Each query's weight in the score.

        Returns
        -------
        float
            The score; with several, the one that `refit` names.
        """
        model = self._get_best_estimator()
        y, sample_weight = check_score_targets(y, sample_weight)
        self._scorer.warn_if_unweighted(sample_weight)
        if has_array_namespace(model._fit_X if X is None else X):  # the scorer needs predictions on the host
            queries = model._check_queries(X)
            self_indices = np.arange(model.n_samples_fit_) if X is None else None
            neighbors = model._search_knn(queries, model._check_k(None, queries))
            model = model._with_cached_neighbors(X, neighbors, self_indices)
        score = self._scorer.call_scorer(model, X, y, sample_weight)
        return score[self.refit] if isinstance(score, dict) else score

    def kneighbors(
        self, X: Array | None = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Find neighbours with `best_estimator_`.

        Parameters
        ----------
        X, n_neighbors, return_distance
            As in `KNeighborsClassifier.kneighbors`.

        Returns
        -------
        distances, indices : arrays of shape (n_queries, k)
            Only the indices unless `return_distance`.
        """
        return self._get_best_estimator().kneighbors(X, n_neighbors, return_distance)

    def explain(self, X: Array | None) -> Explanation:
        """Explain the predictions of `best_estimator_`.

        Parameters
        ----------
        X
            As in `predict`.

        Returns
        -------
        Explanation
            The predictions with their neighbours and feature contributions.
        """
        return self._get_best_estimator().explain(X)

    def fitted_state(self) -> FittedState:
        """Return the state of `best_estimator_`.

        Returns
        -------
        FittedState
            As from `KNeighborsClassifier.fitted_state`.
        """
        return self._get_best_estimator().fitted_state()

    def plot(self, ax: Any = None) -> Any:
        """Plot the mean score against k, with a line for each combination of the other parameters.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. Defaults to those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes drawn on.
        """
        check_is_fitted(self)
        label = self.scoring if isinstance(self.scoring, str) else self._scorer.name or self._refit_score
        return plot_scores(self.cv_results_, self._refit_score, self.best_index_, label, ax)

    @property
    def _is_leave_one_out(self) -> bool:
        return self.cv is None or isinstance(self.cv, LeaveOneOut)

    def _get_best_estimator(self) -> Any:
        if "best_estimator_" not in vars(self):
            check_is_fitted(self)
            raise AttributeError("there is no best_estimator_, because refit is False")
        return self.best_estimator_

    def _get_model_params(self) -> dict[str, Any]:
        params = self.get_params(deep=False)
        return {name: value for name, value in params.items() if name not in ("cv", "scoring", "refit")}

    def _get_grid(self) -> dict[str, list[Any]]:
        """Return the candidates for k and for each parameter that was given a list."""
        grid = {"n_neighbors": [self.n_neighbors]}
        for name in "n_neighbors", "weights", *_DISTANCE_PARAMETERS:
            if isinstance(values := getattr(self, name), list | tuple | range | np.ndarray):
                grid[name] = values.tolist() if isinstance(values, np.ndarray) else list(values)
        if not all(isinstance(k, int | np.integer) and k > 0 for k in grid["n_neighbors"]):
            raise ValueError(f"n_neighbors must be a list of positive integers, got {self.n_neighbors!r}")
        return grid

    def _iter_folds(self, data: Samples, groups: Array | None) -> Iterator[tuple[Samples, Samples | None]]:
        data = data._replace(X=move_to_float64_device(data.X, self.backend))
        if self._is_leave_one_out:
            yield data, None
            return
        splitter = check_cv(self.cv, data.y, classifier=is_classifier(self))
        X = to_numpy(data.X) if has_array_namespace(data.X) else data.X
        for train, test in splitter.split(X, data.y, groups):
            columns = train if self.metric == "precomputed" else None
            yield data.take(train, columns), data.take(test, columns)

    def _score_fold(
        self, train: Samples, test: Samples | None, params: dict[str, Any], candidates: list[dict[str, Any]]
    ) -> list[FoldResult]:
        """Score every candidate. If `test` is None, each training row is predicted from the others."""
        results = [FoldResult({}, 0.0, 0.0)] * len(candidates)
        groups: dict[tuple[Any, ...], list[int]] = {}  # candidates that share one search
        for index, candidate in enumerate(candidates):
            if candidate["n_neighbors"] <= len(train.y) - (test is None):
                groups.setdefault(tuple(map(candidate.get, _DISTANCE_PARAMETERS)), []).append(index)
        scored, self_indices = test or train, np.arange(len(train.y)) if test is None else None
        for indices in groups.values():
            largest_k_index = max(indices, key=lambda index: candidates[index]["n_neighbors"])
            start_time = perf_counter()
            model = self._model_class(**params | candidates[largest_k_index])
            model.fit(train.X, train.y, sample_weight=train.sample_weight)
            fit_time, start_time = (perf_counter() - start_time) / len(indices), perf_counter()
            neighbors = model.kneighbors(None if test is None else test.X)
            search_time = (perf_counter() - start_time) / len(indices)
            for index in indices:
                start_time = perf_counter()
                cached = model._with_cached_neighbors(scored.X, neighbors, self_indices, **candidates[index])
                scores = self._scorer(cached, *scored)
                results[index] = FoldResult(scores, fit_time, search_time + perf_counter() - start_time)
        return results

    def _store_results(
        self, candidates: list[dict[str, Any]], folds: list[list[FoldResult]], row_count: int
    ) -> None:
        if not folds:
            raise ValueError("cv gave no folds")
        is_scored = np.array([[bool(result.scores) for result in fold] for fold in folds]).all(axis=0)
        if not is_scored.any():
            raise ValueError(
                f"every n_neighbors exceeds the training rows of a fold; n_samples = {row_count}"
            )
        if not is_scored.all() and tuple(self._get_grid()["n_neighbors"]) != DEFAULT_CANDIDATES:
            warnings.warn("some n_neighbors exceed the training rows of a fold, and score NaN", stacklevel=3)
        self.cv_results_ = results = make_cv_results(candidates, folds, self._is_leave_one_out)
        self.n_splits_, self.scorer_ = len(folds), self._scorer.scorer
        names = [key.removeprefix("mean_test_") for key in results if key.startswith("mean_test_")]
        self._refit_score = self.refit if isinstance(self.refit, str) and names != ["score"] else names[0]
        if self._refit_score not in names or (len(names) > 1 and self.refit is True):
            raise ValueError(
                f"with several scores, refit must be False or one of {names}, got {self.refit!r}"
            )
        self.best_index_ = int(results[f"rank_test_{self._refit_score}"].argmin())
        self.best_score_ = float(results[f"mean_test_{self._refit_score}"][self.best_index_])
        if np.isnan(self.best_score_):
            raise ValueError(
                f"every candidate scored NaN; n_samples = {row_count} may be too few for this score"
            )
        self.best_params_ = candidates[self.best_index_]
        self.n_neighbors_ = self.best_params_["n_neighbors"]


@_document_parameters
@dataclass(eq=False, repr=False)
class KNeighborsClassifierCV(ClassifierParameters, CrossValidationBase):
    """A `KNeighborsClassifier` whose k is chosen by cross-validation.

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    n_neighbors_ : int
        The chosen k.
    cv_results_, best_params_, best_score_, best_index_, best_estimator_
        As in GridSearchCV.

    Examples
    --------
    >>> from anyknn import KNeighborsClassifierCV
    >>> X, y = [[0], [1], [2], [10], [11], [12]], [0, 0, 0, 1, 1, 1]
    >>> KNeighborsClassifierCV([1, 5]).fit(X, y).n_neighbors_
    1
    """

    _model_class = KNeighborsClassifier
    score = CrossValidationBase.score

    @property
    def classes_(self) -> Any:
        """The sorted labels of `best_estimator_`."""
        return self._get_best_estimator().classes_

    def predict_proba(self, X: Array | None) -> Any:
        """Predict probabilities with `best_estimator_`.

        Parameters
        ----------
        X
            As in `predict`.

        Returns
        -------
        array of shape (n_queries, n_classes), or a list of them for several outputs
            The probabilities, in the order of `classes_`.
        """
        return self._get_best_estimator().predict_proba(X)


@_document_parameters
@dataclass(eq=False, repr=False)
class KNeighborsRegressorCV(RegressorMixin, CrossValidationBase):
    """A `KNeighborsRegressor` whose k is chosen by cross-validation.

    Its fitted attributes are those of `KNeighborsClassifierCV`.

    Parameters
    ----------
    {parameters}
    """

    _model_class = KNeighborsRegressor
    score = CrossValidationBase.score

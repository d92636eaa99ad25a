"""Neighbour search and neighbour graphs, without targets."""

from dataclasses import dataclass
from typing import Any, Self

from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.metaestimators import available_if

from ..core.arrays import Array
from .base import NeighborsBase, check_supports_partial_fit, rollback_on_error
from .parameters import document_parameters
from .queries import KNeighborsMixin, RadiusNeighborsMixin


class UnsupervisedBase(NeighborsBase):
    def fit(self, X: Array, y: None = None) -> Self:
        """Store and index the rows to search. If this raises, the model is unchanged.

        Parameters
        ----------
        X : array-like, sparse matrix or .npy path of shape (n_samples, n_features)
            The rows, or their square distance matrix if `metric='precomputed'`.
        y : None
            Ignored.

        Returns
        -------
        self
        """
        return self._fit(X, reset=True)

    @available_if(check_supports_partial_fit)
    def partial_fit(self, X: Array, y: None = None) -> Self:
        """Add rows, indexed after the present ones. The result equals that of one `fit` on all the rows.

        Parameters
        ----------
        X, y
            As in `fit`.

        Returns
        -------
        self
        """
        return self._fit(X, reset=not self.__sklearn_is_fitted__())

    def _fit(self, X: Array, reset: bool) -> Self:
        with rollback_on_error(self):
            self._add_rows(self._check_training_rows(X, reset), reset)
        return self


@document_parameters()
@dataclass(eq=False, repr=False)
class NearestNeighbors(RadiusNeighborsMixin, KNeighborsMixin, UnsupervisedBase):
    """Find the k nearest rows, or the rows within a radius.

    Parameters
    ----------
    {parameters}

    Examples
    --------
    >>> from anyknn import NearestNeighbors
    >>> distances, indices = NearestNeighbors(2).fit([[0], [3], [10]]).kneighbors([[4]])
    >>> distances.tolist(), indices.tolist()
    ([[1.0, 4.0]], [[1, 0]])
    """


@dataclass(eq=False, repr=False, kw_only=True)
class GraphTransformerBase(ClassNamePrefixFeaturesOutMixin, TransformerMixin, UnsupervisedBase):
    mode: str = "distance"

    @property
    def _n_features_out(self) -> int:
        return self.n_samples_fit_


@document_parameters()
@dataclass(eq=False, repr=False)
class KNeighborsTransformer(KNeighborsMixin, GraphTransformerBase):
    """Transform rows into a sparse graph of their k nearest training rows, for `metric="precomputed"`.

    Parameters
    ----------
    {parameters}
    """

    def transform(self, X: Array) -> Any:
        """Build the graph. `mode='distance'` stores k + 1 neighbours, because a training row finds itself.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            The queries.

        Returns
        -------
        CSR matrix of shape (n_queries, n_samples_fit_)
            Each row's entries are stored nearest first.
        """
        self._check_fitted()
        return self.kneighbors_graph(X, self.n_neighbors + (self.mode == "distance"), self.mode)


@document_parameters()
@dataclass(eq=False, repr=False)
class RadiusNeighborsTransformer(RadiusNeighborsMixin, GraphTransformerBase):
    """Transform rows into a sparse graph of the training rows within `radius`.

    Parameters
    ----------
    {parameters}
    """

    def transform(self, X: Array) -> Any:
        """Build the graph.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            The queries.

        Returns
        -------
        CSR matrix of shape (n_queries, n_samples_fit_)
            Each row's entries are stored nearest first.
        """
        return self.radius_neighbors_graph(X, mode=self.mode)


def kneighbors_graph(
    X: Array, n_neighbors: int, *, mode: str = "connectivity", include_self: bool | str = False, **params: Any
) -> Any:
    """Build the graph of each row's k nearest rows.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_samples, n_features), or a fitted estimator
        The rows.
    n_neighbors : int
        The number of neighbours, k.
    mode : {'connectivity', 'distance'}, default='connectivity'
        Whether the graph stores ones or distances.
    include_self : bool or 'auto', default=False
        Whether a row may be its own neighbour. 'auto' is True for `mode='connectivity'`.
    **params
        Parameters of `NearestNeighbors`.

    Returns
    -------
    CSR matrix of shape (n_samples, n_samples)
        Each row's entries are stored nearest first.

    Examples
    --------
    >>> from anyknn import kneighbors_graph
    >>> kneighbors_graph([[0], [3], [10]], 1).indices.tolist()
    [1, 0, 1]
    """
    model, queries = _make_model_and_queries(X, mode, include_self, params)
    return model.kneighbors_graph(queries, n_neighbors, mode)


def radius_neighbors_graph(
    X: Array, radius: float, *, mode: str = "connectivity", include_self: bool | str = False, **params: Any
) -> Any:
    """Build the graph of the rows within `radius` of each row.

    Parameters
    ----------
    X, mode, include_self, **params
        As in `kneighbors_graph`.
    radius : float
        The largest distance of a neighbour, inclusive.

    Returns
    -------
    CSR matrix of shape (n_samples, n_samples)
        Each row's entries are stored nearest first.
    """
    model, queries = _make_model_and_queries(X, mode, include_self, params)
    return model.radius_neighbors_graph(queries, radius, mode)


def _make_model_and_queries(
    X: Any, mode: str, include_self: bool | str, params: dict[str, Any]
) -> tuple[Any, Array]:
    if include_self not in (True, False, "auto"):
        raise ValueError(f"include_self must be True, False or 'auto', got {include_self!r}")
    if isinstance(X, BaseEstimator):
        model, X = X, X._fit_X
        for name in params.keys() & {"metric", "p", "metric_params"}:
            if params[name] != (value := getattr(model, name)):
                raise ValueError(
                    f"Got {params[name]} for {name}, while the estimator has {value} for the same parameter."
                )
    else:
        model = NearestNeighbors(**params).fit(X)
    is_included = mode == "connectivity" if include_self == "auto" else include_self
    return model, X if is_included else None

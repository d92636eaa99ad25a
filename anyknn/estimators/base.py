"""The state that every local estimator shares: its training rows, their scaling and their index."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.neighbors import BallTree, KDTree
from sklearn.utils.validation import check_is_fitted

from ..backends.metrics import make_metric
from ..backends.ops import DeviceOps
from ..backends.runtime.batching import get_batch_size
from ..backends.runtime.threads import split_range
from ..core.arrays import Array, convert_like, lacks_float64, to_numpy
from ..core.devices import adopt_device_array, move_to_float64_device
from ..core.mappings import FileGuard, find_guards
from ..core.memory import parse_limit
from ..core.validation import check_table, sum_duplicates
from ..index import Index, bind_template
from ..preprocessing.arrays import ChunkedArray, has_array_namespace
from ..preprocessing.columns import ColumnReducer
from ..preprocessing.device import DeviceColumnReducer
from ..preprocessing.scaling import Scaling, learn_scaling, resolve_feature_weights
from .inputs import check_rows, copy_training_rows
from .metric_options import resolve_effective_metric
from .parameters import LocalSearchParameters
from .placement import Placement


class FittedState(NamedTuple):
    """Everything that `fit` learns. With `get_params()` it is the whole model."""

    rows: Array
    """The training rows as given: unscaled and in their own dtype, as NumPy or SciPy CSR."""
    targets: np.ndarray | None = None
    """A regressor's targets, or a classifier's indices into `classes`: (rows,) or (rows, outputs)."""
    classes: list[np.ndarray] | None = None
    """A classifier's sorted labels, one array per output."""
    sample_weight: np.ndarray | None = None
    feature_names: np.ndarray | None = None
    scaling: Scaling | None = None


@contextmanager
def rollback_on_error(estimator: BaseEstimator) -> Iterator[None]:
    """Restore the attributes of `estimator` if the block raises, so that a failed fit changes nothing."""
    attributes = dict(vars(estimator))
    try:
        yield
    except BaseException:
        vars(estimator).clear()
        vars(estimator).update(attributes)
        raise


def check_supports_partial_fit(estimator: LocalSearchParameters) -> bool:
    if estimator.metric == "precomputed":
        raise AttributeError(
            "partial_fit does not support metric='precomputed'; call fit with the full matrix"
        )
    return True


class NeighborsBase(LocalSearchParameters):
    _file_guards: frozenset[FileGuard] = frozenset()

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        duplicate.__dict__.update(vars(self))  # shares the index, which `__getstate__` omits
        return duplicate

    def __getstate__(self) -> dict[str, Any]:
        """The index is rebuilt on first use: it holds views of the rows, and may map a temporary file."""
        self._check_mapped_files()
        state = dict(super().__getstate__())
        state.pop("_file_guards", None)
        state.pop("_placement", None)
        return state | {"_index": None} if "_index" in state else state

    def fitted_state(self) -> FittedState:
        """Return the fitted arrays, which are copied only if they are on a device. Do not modify them.

        Returns
        -------
        FittedState
            A named tuple of `rows`, `targets`, `classes`, `sample_weight`, `feature_names` and `scaling`.
        """
        self._check_fitted()
        rows = to_numpy(self._fit_X) if has_array_namespace(self._fit_X) else self._fit_X
        names = getattr(self, "feature_names_in_", None)
        return FittedState(rows, feature_names=names, scaling=self.scaling_, **self._get_target_state())

    def restore(self, state: FittedState) -> Self:
        """Adopt the state of a fitted model. Its rows are not copied, and not read until the first search.

        Parameters
        ----------
        state : FittedState
            The result of `fitted_state`. Its arrays may be read-only memory maps.

        Returns
        -------
        self
        """
        self._validate_params()
        self._restore_targets(state)
        if not (self.__sklearn_is_fitted__() and state.rows is self._rows.first_chunk):
            self._clear_training_metadata()
        self._file_guards = find_guards(state)
        self._check_mapped_files()
        self.n_features_in_ = state.rows.shape[1]
        self.__dict__.pop("feature_names_in_", None)
        if state.feature_names is not None:
            self.feature_names_in_ = np.asarray(state.feature_names, object)
        self._set_rows(sum_duplicates(state.rows) if issparse(state.rows) else state.rows)
        self._scaling, self._is_scaling_stale = state.scaling, False
        return self

    def _get_target_state(self) -> dict[str, Any]:
        """Return the fields of `FittedState` that come from y and `sample_weight`."""
        return {}

    def _restore_targets(self, state: FittedState) -> None:
        """Adopt the fields that `_get_target_state` returns. An unsupervised estimator has none."""

    @property
    def scaling_(self) -> Scaling | None:
        """The learned offsets and spreads with the feature weights, or None if rows are searched as given."""
        self._check_fitted()
        if self._is_scaling_stale and has_array_namespace(self._rows.first_chunk):
            self._get_index()  # learns the scaling with the operations of the rows' device
        elif self._is_scaling_stale:
            self._update_scaling(self._fit_X)
        return self._scaling

    def _update_scaling(self, rows: Array, ops: DeviceOps | None = None) -> Scaling | None:
        """Return the scaling, learned from the training `rows` if it is stale."""
        if self._is_scaling_stale:
            make_reducer = partial(DeviceColumnReducer, ops=ops) if ops else ColumnReducer
            scaling = learn_scaling(rows, self._scale, self._feature_weights, make_reducer)
            if scaling is not None and not np.isfinite(scaling).all():
                check_table(rows, "X", 1)
            self._scaling, self._is_scaling_stale = scaling, False
        return self._scaling

    @property
    def _fit_X(self) -> Array:
        """The training rows, under the name that scikit-learn reads."""
        self._check_mapped_files()
        return self._rows.values

    def __sklearn_is_fitted__(self) -> bool:
        return "_rows" in vars(self)

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():  # scikit-learn's check alone costs as much as a small search
            check_is_fitted(self)
        self._check_mapped_files()

    def _check_mapped_files(self) -> None:
        for guard in self._file_guards:
            guard.check_unchanged()

    def _clear_training_metadata(self) -> None:
        """Delete what `load` and the command line attach to the training rows. A fit overwrites the rest."""
        for name in "ids_", "schema_":
            self.__dict__.pop(name, None)

    def _check_training_rows(self, X: Array, reset: bool) -> Array:
        if isinstance(X, KDTree | BallTree):
            X = np.asarray(X.data)
        elif isinstance(X, BaseEstimator):
            X = X._fit_X
        if reset:
            self._validate_params()
            self._clear_training_metadata()
            self._file_guards = frozenset()
        rows = copy_training_rows(check_rows(self, X, reset), parse_limit(self.memory_limit), self.n_jobs)
        self._file_guards |= find_guards([rows])
        self._check_mapped_files()
        return rows

    def _set_rows(self, rows: Array) -> None:
        self.effective_metric_, self.effective_metric_params_ = resolve_effective_metric(self, issparse(rows))
        self._metric = make_metric(self.effective_metric_, metric_params=self.effective_metric_params_)
        names = getattr(self, "feature_names_in_", None)
        self._scale = self.scale
        self._feature_weights = resolve_feature_weights(self.feature_weights, rows.shape[1], names)
        self._rows, self.n_samples_fit_ = ChunkedArray(rows), rows.shape[0]
        self._scaling, self._is_scaling_stale = None, True
        self._index: Index | None = None

    def _add_rows(self, rows: Array, reset: bool) -> None:
        """Call this last in a fit, because it cannot be rolled back."""
        if reset:
            self._set_rows(rows)
            self._get_index()
            return
        rows = self._convert_to_training_type(rows)
        self._rows, self.n_samples_fit_ = self._rows.append(rows), self.n_samples_fit_ + rows.shape[0]
        if self._index is not None and self._scale is None and not self._metric.has_learned_params:
            self._index = copy(self._index)  # a shallow copy of this estimator shares the index
            self._index.add(self._try_scale_on_device(rows, self._placement.select_ops(rows), "X"))
        else:  # the next search scales and rebuilds once, however many calls precede it
            check_table(rows, "X", 1, allow_nan=self._metric.allows_nan)
            self._index, self._is_scaling_stale = None, True

    def _convert_to_training_type(self, rows: Array) -> Array:
        template = self._rows.first_chunk
        if issparse(template):
            return type(template)(rows if issparse(rows) else to_numpy(rows))
        if type(rows) is type(template):
            return rows
        return convert_like(rows.toarray() if issparse(rows) else to_numpy(rows), template)

    def _scale_rows(self, rows: Array) -> Array:
        scaling, rows = self.scaling_, move_to_float64_device(rows, self.backend)
        return rows if scaling is None else scaling.apply(rows, parse_limit(self.memory_limit))

    def _scale_on_device(self, rows: Array, ops: DeviceOps, name: str) -> Array:
        scaling, rows = self.scaling_, self._placement.load_rows(ops, rows, name)
        return rows if scaling is None else ops.scale_rows(rows, *scaling)

    def _try_scale_on_device(self, rows: Array, ops: DeviceOps | None, name: str) -> Array:
        if ops:
            with suppress(MemoryError):
                return self._scale_on_device(rows, ops, name)
        return self._scale_rows(rows)

    def _scale_training_rows(self) -> Array:
        rows, placement = self._fit_X, self._placement
        if ops := placement.select_training_ops(rows, bool(self._scale or self._feature_weights is not None)):
            with suppress(MemoryError):
                return self._load_training_rows(rows, ops)
        rows = move_to_float64_device(rows, self.backend)
        self._update_scaling(rows)
        return self._scale_rows(rows)

    def _load_training_rows(self, rows: Array, ops: DeviceOps) -> Array:
        rows = self._placement.load_rows(ops, rows, "X")
        if scaling := self._update_scaling(rows, ops):
            rows = ops.scale_rows(rows, *scaling)
        self._placement.training_ops = ops
        return ops.own_rows(rows)

    def _convert_results(self, X: Array | None, *results: Array) -> tuple[Array, ...]:
        """Return `results` in the array type of the queries X, if those were moved for lack of float64."""
        template = self._rows.first_chunk if X is None else X
        if type(template) is np.ndarray or not lacks_float64(template):
            return results
        return tuple(convert_like(result, template) for result in results)

    def _get_index(self) -> Index:
        """Return the index of the scaled training rows, built on first use."""
        if self._index is None:
            self._placement = Placement(self, self._metric, issparse(self._rows.first_chunk))
            self._index = self._make_index(self._scale_training_rows(), self.effective_metric_)
        return self._index

    def _make_index(self, scaled_rows: Array, metric: Any) -> Index:
        return Index(
            scaled_rows,
            metric,
            backend=self.backend,
            n_jobs=self.n_jobs,
            metric_params=self.effective_metric_params_,
            memory_limit=self.memory_limit,
            copy=False,
            device=self.device,
        )

    def _check_queries(self, X: Array | None) -> Array | None:
        self._check_fitted()
        return None if X is None else check_rows(self, X, reset=False)

    @property
    def _neighbor_bytes(self) -> int:
        """The size of the values that voting gathers for each neighbour, if that is more than a scalar."""
        return 0

    def _count_queries(self, queries: Array | None) -> int:
        return self.n_samples_fit_ if queries is None else queries.shape[0]

    def _prepare_search(
        self, queries: Array | None, voting_ops: DeviceOps | None = None
    ) -> tuple[Index, Iterable[Array | None]]:
        """Return the index, and the checked `queries` as scaled batches for it.

        Its results are buffers of `voting_ops` if that is given, and otherwise like the queries in float64.
        """
        index, scaling = self._get_index(), self.scaling_
        if voting_ops:
            index = bind_template(index, voting_ops.template)
            if queries is None or (scaling is None and not isinstance(queries, np.ndarray)):
                return index, [queries]
            return index, self._iter_batches(queries, partial(self._scale_on_device, ops=voting_ops))
        ops = self._placement.select_ops(queries) if scaling or queries is None else None
        if ops:
            template = self._rows.first_chunk if queries is None else queries
            index = bind_template(index, move_to_float64_device(template[:1, :], self.backend))
        if queries is None or scaling is None:
            return index, [None if queries is None else move_to_float64_device(queries, self.backend)]
        if issparse(queries) and not scaling.offset.any():
            return index, [self._scale_rows(queries)]
        return index, self._iter_batches(queries, partial(self._try_scale_on_device, ops=ops))

    def _iter_batches(self, queries: Array, scale: Callable[..., Array]) -> Iterator[Array]:
        """Yield the queries, scaled, in batches if scaling would make a large copy."""
        query_count, column_count = queries.shape
        batch_size = get_batch_size(8 * column_count, parse_limit(self.memory_limit))
        if query_count <= batch_size:
            yield scale(queries, name="queries")
            return
        # Checked as a whole, so that an error has the row index among all the queries.
        context = self._placement.context
        whole = adopt_device_array(queries, context)
        check_table(whole, "queries", context.thread_count, allow_nan=self._metric.allows_nan)
        for rows in split_range(query_count, batch_size):
            yield scale(queries[rows, :], name="queries")

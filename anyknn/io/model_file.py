"""`save` and `load`: a fitted estimator in one file, without pickle. See docs/model-file.md."""

from importlib import import_module
from typing import Any

import numpy as np
from scipy import sparse

from .. import __version__
from ..core.arrays import Array, to_numpy, to_unmasked_numpy
from ..core.memory import parse_limit
from ..estimators.base import FittedState
from ..preprocessing.scaling import Scaling
from . import container
from .atomic import PathLike

ESTIMATORS = (
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "KNeighborsTransformer",
    "NearestNeighbors",
    "RadiusNeighborsClassifier",
    "RadiusNeighborsRegressor",
    "RadiusNeighborsTransformer",
)
# These never change a result, and may not suit the machine that loads the file.
RUNTIME_PARAMETERS = ("backend", "device", "n_jobs", "memory_limit")
# The keys of format version 1 for the fields of `FittedState`, in field order.
_STATE_KEYS = ("rows", "targets", "classes", "sample_weight", "feature_names", "scaling")
# These are read only through methods of the estimator, which first check that a mapped file is unchanged.
_MAPPED_KEYS = ("rows", "targets", "sample_weight")


def save(model: Any, path: PathLike, *, ids: Array | None = None) -> None:
    """Write a fitted estimator to a file, atomically and without pickle.

    Parameters
    ----------
    model : fitted estimator
        A kNN or radius estimator or transformer. For a CV estimator, `best_estimator_` is written.
    path : str or path-like
        The file to create or replace.
    ids : array-like of shape (n_samples,), optional
        An id per training row. `load` restores them as `ids_`, and the command line prints them.

    Returns
    -------
    None

    Examples
    --------
    >>> import tempfile
    >>> import anyknn
    >>> model = anyknn.KNeighborsClassifier(1).fit([[0], [9]], ["low", "high"])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     anyknn.save(model, f"{directory}/model.anyknn")
    ...     anyknn.load(f"{directory}/model.anyknn").predict([[7]]).tolist()
    ['high']
    """
    ids = getattr(model, "ids_", None) if ids is None else to_unmasked_numpy(ids, "ids")
    model = getattr(model, "best_estimator_", model)
    name = type(model).__name__
    if name not in ESTIMATORS or type(model) is not _get_estimator_class(name):
        raise TypeError(
            f"only anyknn's fitted {', '.join(ESTIMATORS)} and CV estimators can be saved, not {name}"
        )
    state = model.fitted_state()
    if ids is not None and ids.shape != state.rows.shape[:1]:
        raise ValueError(
            f"ids has shape {ids.shape}, but the model has {state.rows.shape[0]} rows; pass one id per row"
        )
    parameters = {
        key: _convert_parameter(key, value)
        for key, value in model.get_params(deep=False).items()
        if key not in RUNTIME_PARAMETERS
    }
    content: dict[str, Any] = {"written_by": __version__, "estimator": name, "parameters": parameters}
    content |= zip(_STATE_KEYS, state, strict=True)
    if sparse.issparse(rows := state.rows):
        content["rows"] = {
            "data": rows.data,
            "indices": rows.indices,
            "indptr": rows.indptr,
            "shape": rows.shape,
        }
    container.write_container(path, {**content, "ids": ids, "schema": getattr(model, "schema_", None)})


def load(path: PathLike, *, verify: bool = True, **runtime_params: Any) -> Any:
    """Read an estimator from a model file. A large file is memory-mapped.

    Parameters
    ----------
    path : str or path-like
        A file written by `save` or by the command line.
    verify : bool, default=True
        Whether to verify the checksum, which reads all of a mapped file.
    **runtime_params
        The estimator's `backend`, `device`, `n_jobs` and `memory_limit`, which the file does not store.

    Returns
    -------
    estimator
        The fitted estimator. Its index is built on first use.
    """
    if unknown := set(runtime_params) - set(RUNTIME_PARAMETERS):
        raise TypeError(f"load got an unexpected keyword argument {min(unknown)!r}")
    content = container.read_container(
        path, verify, parse_limit(runtime_params.get("memory_limit")), _MAPPED_KEYS
    )
    try:
        if content["estimator"] not in ESTIMATORS:
            raise KeyError(content["estimator"])
        model = _get_estimator_class(content["estimator"])(**content["parameters"], **runtime_params)
        state = FittedState(*(content[key] for key in _STATE_KEYS))
        if isinstance(rows := state.rows, dict):
            parts = tuple(np.array(rows[key]) for key in ("data", "indices", "indptr"))
            state = state._replace(rows=sparse.csr_array(parts, shape=tuple(rows["shape"])))
            state.rows.check_format()
        scaling = state.scaling and Scaling(*state.scaling)
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or needs a newer anyknn: {error!r}") from None
    model.restore(state._replace(scaling=scaling))
    for key in ("ids", "schema"):
        if content.get(key) is not None:
            setattr(model, f"{key}_", content[key])
    return model


def _get_estimator_class(name: str) -> Any:
    return getattr(import_module("..", __package__), name)


def _convert_parameter(key: str, value: Any) -> Any:
    if hasattr(value, "to_dict"):  # a pandas Series
        value = value.to_dict()
    if isinstance(value, dict):
        return {name: _convert_parameter(key, item) for name, item in value.items()}
    if value is None or isinstance(value, str | int | float | list | tuple | np.generic):
        return value
    if hasattr(value, "shape"):
        return to_numpy(value)
    raise TypeError(
        f"{key}={value!r} cannot be saved: a model file holds data, never code. Use a named option, or pickle"
    )

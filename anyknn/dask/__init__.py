"""Exact search on a Dask cluster, with the same bits as on one machine. Needs the `dask` extra.

`inputs` converts input to chunks of rows, `alignment` pairs X, y and weights within one evaluation,
`metrics` fits the metric, `placement` assigns shards to workers, `index` builds the task graph, and `tasks`
runs on the workers. `estimators` adds `scaling`, `targets`, `voting` and `frames`. Dask does the scheduling,
the transport and the recovery from a lost worker.
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if not find_spec("distributed"):
    raise ImportError("running on a cluster needs Dask: pip install 'anyknn[dask]'")

from .index import Index, search

if TYPE_CHECKING:
    from .estimators import KNeighborsClassifier, KNeighborsRegressor

__all__ = ["Index", "KNeighborsClassifier", "KNeighborsRegressor", "search"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import estimators  # only now, so that a worker that just searches never imports scikit-learn

    return getattr(estimators, name)

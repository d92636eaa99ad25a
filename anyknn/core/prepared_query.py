"""The fast path for a stream of single queries, which skips validation and planning once they are cached."""

import logging
from collections.abc import Callable

import numpy as np

from ..backends.base import Dataset, PreparedQuery
from ..backends.metrics import MAX_MAGNITUDE
from ..backends.runtime.float_environment import has_default_float_environment, use_default_float_environment
from .arrays import Array
from .context import SearchContext, log_decision, logger
from .input_checks import EXACT_INTEGER_BOUND
from .planner import Decision

MISSES_PER_ATTEMPT = 16
MAX_ENTRIES = 16
# By query dtype, a bound on the squared norm under which every value is valid and exact in float64.
_MAX_SQUARED_NORMS = {
    dtype: float(MAX_MAGNITUDE if dtype.kind == "f" else EXACT_INTEGER_BOUND) ** 2 / 2
    for dtype in map(np.dtype, "?bBhHiIlLqQefd")
}
Entry = tuple[np.ndarray, PreparedQuery, Decision]
Prepare = Callable[[Dataset, int], PreparedQuery | None]


class PreparedQueryCache:
    """For each k, a buffer for one query and a search of that buffer's contents.

    Parameters
    ----------
    n_columns : int
    context : SearchContext
    """

    def __init__(self, n_columns: int, context: SearchContext) -> None:
        self._shape, self._context = (1, n_columns), context
        self._entries: dict[int, Entry] = {}
        self._miss_count, self._next_attempt = 0, MISSES_PER_ATTEMPT

    def __reduce__(self) -> tuple[type, tuple[int, SearchContext]]:
        return PreparedQueryCache, (self._shape[1], self._context)

    def search(self, query: Array, k: int, prepare: Prepare) -> tuple[np.ndarray, np.ndarray] | None:
        """Search for one query, if it is valid and a search is prepared for k.

        Parameters
        ----------
        query : array-like
        k : int
        prepare : callable
            Prepares a search on a cache miss, as `Searcher.prepare_query` does.

        Returns
        -------
        tuple of ndarray, or None
            The distances and indices to report. None leaves the query, and any error, to the general path.
        """
        if type(query) is not np.ndarray or query.shape != self._shape:
            return None
        max_squared_norm = _MAX_SQUARED_NORMS.get(query.dtype)
        if max_squared_norm is None or type(k) is not int:
            return None
        if not has_default_float_environment():  # cheaper than calling through the decorator
            return use_default_float_environment(self.search)(query, k, prepare)
        entry = self._entries.pop(k, None) or self._make_entry(k, prepare)  # removed, so no thread shares it
        if entry is None:
            return None
        buffer, search, decision = entry
        buffer[...] = query
        # NaN, infinity, huge values and cosine's zero vector all fail this one test.
        result = search() if 0 < np.vdot(buffer, buffer) < max_squared_norm else None
        if result is None:
            self._entries[k] = entry
            return None
        is_negated = self._context.metric.is_similarity
        reported = 0.0 - result.distances if is_negated else result.distances.copy(), result.indices.copy()
        self._entries[k], self._context.last_decision = entry, decision
        if logger.isEnabledFor(logging.INFO):
            log_decision(decision)
        return reported

    def _make_entry(self, k: int, prepare: Prepare) -> Entry | None:
        """An attempt costs a search, so failed attempts back off exponentially."""
        self._miss_count += 1
        if self._miss_count < self._next_attempt or len(self._entries) >= MAX_ENTRIES:
            return None
        if self._context.is_sparse or not self._context.metric.is_native:
            return None
        buffer = np.ones(self._shape)
        search = prepare(Dataset(buffer, MAX_MAGNITUDE), k)
        decision = self._context.last_decision
        self._next_attempt = self._miss_count + (MISSES_PER_ATTEMPT if search else self._miss_count // 2)
        return (buffer, search, decision) if search and decision else None

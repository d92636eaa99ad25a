"""Repeating the search of one query as a bare kernel call. Setting a call up costs ten times its run time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..base import Dataset, KnnResult, PreparedQuery
from .jit import Compiled, bind_arguments
from .result_handler import KnnResultHandler

_NO_RESULT = -1


class _RecordingHandler(KnnResultHandler):
    def __init__(self, k: int) -> None:
        super().__init__(1, k)
        self.calls: list[tuple[Compiled, tuple[Any, ...]]] = []

    def run_kernel(
        self, kernel: Compiled, arguments: tuple[Any, ...], n_queries: int, partition: int = 0
    ) -> int:
        self.calls.append((kernel, (*arguments, self.get_buffers(partition))))
        return super().run_kernel(kernel, arguments, n_queries, partition)


def record_search(
    search: Callable[[Dataset, KnnResultHandler], object], query: Dataset, k: int
) -> PreparedQuery | None:
    """Return a function that repeats `search`, or None unless that is exactly one kernel call.

    No argument of the kernel may be computed from the values of `query`.
    """
    handler = _RecordingHandler(k)
    search(query, handler)
    if len(handler.calls) != 1:
        return None
    ((kernel, arguments),), result = handler.calls, handler.get_result()
    arena = np.empty(-kernel(np.empty(0, np.uint8), *arguments), np.uint8)
    call_kernel, indices = bind_arguments(kernel, arena, *arguments), result.indices

    def repeat_search() -> KnnResult | None:
        indices[0, 0] = _NO_RESULT  # a filter that aborts writes nothing
        call_kernel()
        return None if indices[0, 0] == _NO_RESULT else result

    return repeat_search

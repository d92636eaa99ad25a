"""The settings that an index shares with its segments, and the backends that they allow."""

import logging
from typing import Any

from ..backends import registry
from ..backends.base import Backend
from ..backends.metrics import BaseMetric
from ..backends.runtime.threads import resolve_thread_count
from .memory import MemoryBudget
from .planner import Decision

logger = logging.getLogger("anyknn")


class SearchContext:
    """An index's validated arguments, and its latest planning decision.

    Parameters
    ----------
    metric : BaseMetric
    backend : str
    n_jobs : int or None
    memory_limit : int or None
    device_indices : tuple of int, or None
        None unless the caller asked for a GPU. Empty for the current one.
    is_sparse : bool, default=False
        Whether the rows are sparse.
    """

    def __init__(
        self,
        metric: BaseMetric,
        backend: str,
        n_jobs: int | None,
        memory_limit: int | None,
        device_indices: tuple[int, ...] | None,
        is_sparse: bool = False,
    ) -> None:
        if backend != "auto" and backend not in registry.NAMES:
            raise ValueError(f"unknown backend {backend!r}; choose from auto, {', '.join(registry.NAMES)}")
        self.metric, self.backend, self.n_jobs, self.is_sparse = metric, backend, n_jobs, is_sparse
        self.backend_names = registry.NAMES if backend == "auto" else (backend,)
        if device_indices is not None:
            self.backend_names = tuple(
                n for n in self.backend_names if registry.get_backend(n).dlpack_device_types
            )
            if not self.backend_names:
                raise ValueError(f"device names a GPU, but backend {backend!r} runs on the CPU")
        self.device_indices, self.memory = device_indices, MemoryBudget(memory_limit)
        self.thread_count = resolve_thread_count(n_jobs)
        self.last_decision: Decision | None = None
        self.device_backends: dict[tuple[int, int, int], Backend] = {}
        """The started backend that adopts arrays, by process id, DLPack device type and device index."""
        self._candidates: dict[bool, dict[str, Backend]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.backend, self.n_jobs, self.memory.limit, self.device_indices, self.is_sparse
        return SearchContext, (self.metric, *arguments)  # the rest depends on the machine

    def get_candidates(self, metric: BaseMetric, is_pairwise: bool = False) -> dict[str, Backend]:
        """Return the backends to select among, or raise ValueError with the reason if there is none.

        Parameters
        ----------
        metric : BaseMetric
            What the backends compute: the index's metric, or its `native_metric`.
        is_pairwise : bool, default=False

        Returns
        -------
        dict of str to Backend
        """
        if candidates := self._candidates.get(is_pairwise):
            return candidates
        candidates = {}
        errors: dict[str, str] = {}
        for name in self.backend_names:
            backend = registry.get_backend(name)
            if reason := backend.check_support(metric, self.is_sparse, is_pairwise):
                errors.setdefault(reason, name)
            else:
                candidates[name] = backend
        if not candidates:
            messages = [f"backend {name!r} cannot be used: {reason}" for reason, name in errors.items()]
            raise ValueError("; ".join(messages[:2]))  # the more specialized backends add no information
        self._candidates[is_pairwise] = candidates
        return candidates


def log_decision(decision: Decision) -> None:
    """Log a plan at level INFO, with the `Plan` as the record's `plan` attribute.

    Parameters
    ----------
    decision : Decision
    """
    plan = decision.make_plan()
    logger.info("%s", plan, extra={"plan": plan})

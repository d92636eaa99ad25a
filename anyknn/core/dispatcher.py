"""The searcher that carries out plans: it gathers costs, probes, builds on demand and falls back."""

import logging
import os
import threading
import warnings
import weakref
from collections import defaultdict
from typing import Any

import numpy as np

from ..backends import registry
from ..backends.adapters import PlannedSearcher
from ..backends.base import (
    Backend,
    Cost,
    Dataset,
    KnnResult,
    Plan,
    PreparedQuery,
    Problem,
    RangeResult,
    Searcher,
)
from ..backends.metrics import BaseMetric
from . import planner
from .context import SearchContext, log_decision, logger
from .planner import Decision, Savings

NEGLIGIBLE_SECONDS = 6e-5
"""Below this cost, comparing the backends could not repay its own time."""
TYPICAL_MATCH_COUNT = 16
"""Assumed per query when a radius search is planned without a sample."""
_process_savings: defaultdict[str, float] = defaultdict(float)
_failed_backends: set[str] = set()
_issued_warnings: set[str] = set()
_dispatchers: "weakref.WeakSet[Dispatcher]" = weakref.WeakSet()


def reset_process_state() -> None:
    """Forget the accumulated savings, the failed backends and which warnings were issued."""
    for state in _process_savings, _failed_backends, _issued_warnings:
        state.clear()


def warn_once(topic: str, message: str) -> None:
    """Issue a RuntimeWarning, or only a DEBUG record if this process has had one on the topic.

    Parameters
    ----------
    topic, message : str
    """
    if topic in _issued_warnings:
        logger.debug("%s", message)
    else:
        _issued_warnings.add(topic)
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def start_backend(backend: Backend, metric: BaseMetric, is_required: bool, fallback: str = "the CPU") -> bool:
    """Start a backend. A failure raises ValueError if it is required, and otherwise warns if it is a fault.

    Parameters
    ----------
    backend : Backend
    metric : BaseMetric
    is_required : bool
    fallback : str, default="the CPU"
        What the search runs on instead, for the warning.

    Returns
    -------
    bool
        Whether it started.
    """
    failure = backend.start(metric)
    if failure is None:
        return True
    if is_required:
        raise ValueError(f"backend {backend.name!r} cannot be used: {failure.reason}")
    if failure.is_fault and backend.is_optional:
        _disable_backend(backend.name, failure.reason)
    elif failure.is_fault:
        warnings.warn(f"searching on {fallback}: {failure.reason}", RuntimeWarning, stacklevel=1)
    return False


def _disable_backend(name: str, reason: str) -> None:
    _failed_backends.add(name)
    # One cause, such as a broken compiler, usually fails several backends.
    warn_once("fallback", f"backend {name!r} failed, so backend='auto' falls back to a slower one: {reason}")


class Dispatcher(PlannedSearcher):
    """Forwards each call to the searcher of the cheapest backend.

    Parameters
    ----------
    rows : Dataset
    metric : BaseMetric
    context : SearchContext
    is_pairwise : bool, default=False
        Whether it will be asked for distance matrices.
    """

    def __init__(
        self, rows: Dataset, metric: BaseMetric, context: SearchContext, is_pairwise: bool = False
    ) -> None:
        self._rows, self._metric, self._context = rows, metric, context
        self._candidates = context.get_candidates(metric, is_pairwise)
        self._searchers: dict[str, Searcher] = {}
        self._started: set[str] = set()
        self._savings: defaultdict[str, float] = defaultdict(float)
        self._visited_row_counts: dict[int, float] = {}
        self._cached_decisions: dict[tuple[int, int, type], Decision] = {}
        """By query shape, the decisions that no accumulation of savings can change."""
        self._lock = threading.Lock()
        _dispatchers.add(self)

    def plan(self, n_queries: int, k: int) -> Plan:
        return self._decide(self._rows, self._make_problem(self._rows, n_queries, k)).make_plan()

    def search_knn(self, queries: Dataset, k: int) -> KnnResult:
        return self._dispatch("search_knn", queries, k, k)

    def search_range(self, queries: Dataset, radii: np.ndarray, expected_count: int = 1) -> RangeResult:
        return self._dispatch("search_range", queries, min(expected_count, self._rows.values.shape[0]), radii)

    def compute_pairwise(self, queries: Dataset) -> np.ndarray:
        return self._dispatch("compute_pairwise", queries, self._rows.values.shape[0])

    def prepare_query(self, query: Dataset, k: int) -> PreparedQuery | None:
        if (1, k, np.ndarray) not in self._cached_decisions:
            return None
        return self._dispatch("prepare_query", query, k, k)

    def search_knn_on_device(
        self, queries: Dataset, k: int, first_self_index: int | None
    ) -> KnnResult | None:
        return self._dispatch("search_knn_on_device", queries, k, k, first_self_index)

    def search_range_on_device(
        self, queries: Dataset, radii: np.ndarray, first_self_index: int | None
    ) -> RangeResult | None:
        k = min(TYPICAL_MATCH_COUNT, self._rows.values.shape[0])
        return self._dispatch("search_range_on_device", queries, k, radii, first_self_index)

    def compute_pairwise_on_device(self, queries: Dataset) -> Any:
        return self._dispatch("compute_pairwise_on_device", queries, 1)

    def _dispatch(self, method: str, queries: Dataset, k: int, *arguments: Any) -> Any:
        """Call `method` of the best searcher for `k` neighbours, and of the next best if that fails."""
        key = queries.values.shape[0].bit_length(), k, type(queries.values)
        while True:
            decision = self._cached_decisions.get(key) or self._decide_and_build(queries, k, key)
            self._context.last_decision = decision
            if logger.isEnabledFor(logging.INFO):
                log_decision(decision)
            try:
                return getattr(self._searchers[decision.backend], method)(queries, *arguments)
            except Exception as error:
                self._disable_or_raise(decision.backend, error)

    def _disable_or_raise(self, name: str, error: Exception) -> None:
        has_fallback = self._candidates.keys() - _failed_backends - {name}
        if not (has_fallback and registry.get_backend(name).is_optional) or isinstance(error, MemoryError):
            raise error
        self._cached_decisions.clear()
        _disable_backend(name, f"{type(error).__name__}: {error}")

    def _get_usable_backends(self) -> dict[str, Backend]:
        if not _failed_backends:
            return self._candidates
        usable = {name: each for name, each in self._candidates.items() if name not in _failed_backends}
        return usable or self._candidates

    def _decide_and_build(self, queries: Dataset, k: int, key: tuple[int, int, type]) -> Decision:
        with self._lock:
            while True:
                problem, is_final = self._make_problem(queries, queries.values.shape[0], k), False
                decision = None if self._searchers else self._decide_if_negligible(problem)
                if decision is None:
                    decision = self._decide(queries, problem)
                    is_final = not self._accumulate_savings(decision)
                name = decision.backend
                try:
                    if name not in self._searchers:
                        backend, thread_count = self._configure(name, queries), self._context.thread_count
                        self._searchers[name] = backend.build(self._rows, self._metric, thread_count)
                except Exception as error:
                    self._disable_or_raise(name, error)
                    continue
                if is_final:
                    self._cached_decisions[key] = Decision(*decision[:-1], is_cached=True)
                return decision

    def _make_problem(self, queries: Dataset, n_queries: int, k: int) -> Problem:
        values: Any = self._rows.values
        return Problem(
            values.shape[0],
            values.shape[1],
            n_queries,
            k,
            self._metric,
            values.dtype.itemsize,
            self._context.thread_count,
            self._rows.on_device or queries.on_device,
            self._visited_row_counts.get(k),
            values.nnz if self._context.is_sparse else None,
        )

    def _decide_if_negligible(self, problem: Problem) -> Decision | None:
        for name, backend in () if problem.on_device else self._get_usable_backends().items():
            if backend.is_default and (cost := backend.estimate_cost(problem)).total < NEGLIGIBLE_SECONDS:
                return Decision(name, problem, {name: cost}, self._context.backend != "auto")
        return None

    def _decide(self, queries: Dataset, problem: Problem) -> Decision:
        costs = self._estimate_costs(problem)
        savings = {name: Savings(_process_savings[name], self._savings[name]) for name in costs}
        selected = planner.select_backend(costs, savings)
        if name := planner.find_backend_to_probe(costs, savings, selected):
            try:
                self._visited_row_counts[problem.k] = self._candidates[name].probe(
                    self._rows, queries, problem
                )
                problem = problem._replace(visited_row_count=self._visited_row_counts[problem.k])
            except Exception as error:
                self._disable_or_raise(name, error)
            return self._decide(queries, problem)
        if selected not in self._started:
            needs_device = problem.on_device or self._context.device_indices is not None
            fallback = "another GPU backend" if needs_device else "the CPU"
            if not start_backend(self._configure(selected, queries), self._metric, len(costs) == 1, fallback):
                self._candidates = {name: each for name, each in self._candidates.items() if name != selected}
                self._cached_decisions.clear()
                return self._decide(queries, problem)
            if selected in self._searchers:  # until it is built, its device can still change
                self._started.add(selected)
        return Decision(selected, problem, costs, self._context.backend != "auto")

    def _estimate_costs(self, problem: Problem) -> dict[str, Cost]:
        costs, device_indices = {}, self._context.device_indices
        for name, backend in self._get_usable_backends().items():
            if backend.dlpack_device_types or not problem.on_device:
                cost = (backend.configure(device_indices) if device_indices else backend).estimate_cost(
                    problem
                )
                costs[name] = Cost(cost.startup, 0.0, *cost[2:]) if name in self._searchers else cost
        return costs

    def _accumulate_savings(self, decision: Decision) -> bool:
        """Record what the other backends would have saved, and return whether any would have."""
        savings = planner.compute_savings(decision.costs, decision.backend)
        for name, saved in savings.items():
            _process_savings[name] += saved.in_process or (saved.in_index if self._searchers else 0.0)
            self._savings[name] += saved.in_index
        if decision.costs[decision.backend].startup:  # the savings are spent
            _process_savings[decision.backend] = 0.0
        return bool(savings)

    def _configure(self, name: str, queries: Dataset) -> Backend:
        """Bind a backend to the requested devices, or else to the one that holds the data."""
        backend, device_indices = self._candidates[name], self._context.device_indices or ()
        if backend.dlpack_device_types and not device_indices:
            values: Any = (self._rows if self._rows.on_device else queries).values
            device_indices = (values.device_index,) if hasattr(values, "device_index") else ()
        return backend.configure(device_indices, self._context.memory.limit)


def _reset_after_fork() -> None:
    for dispatcher in _dispatchers:
        dispatcher._lock = threading.Lock()  # the thread that held it does not exist in a forked child
        dispatcher._cached_decisions.clear()  # nor does the connection to a GPU
        dispatcher._started.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)

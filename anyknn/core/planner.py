"""Selecting a backend: pure functions from estimated costs to a plan. The choice never changes the result."""

from collections.abc import Mapping
from typing import NamedTuple

from ..backends.base import Cost, Problem
from ..backends.base import Plan as Plan

_PROBE_SECONDS = 5e-4


class Savings(NamedTuple):
    """Seconds that a backend would have saved so far, had its one-time costs been paid.

    Paying once these savings match the cost is never worse than twice the best choice in hindsight.
    """

    in_process: float = 0.0
    """Counts towards `Cost.startup`."""
    in_index: float = 0.0
    """Counts towards `Cost.build`."""


class Decision(NamedTuple):
    """A selected backend and the inputs of the selection. It becomes a `Plan` only if someone asks."""

    backend: str
    problem: Problem
    costs: Mapping[str, Cost]
    is_named: bool = False
    is_cached: bool = False

    def make_plan(self) -> Plan:
        """Explain the selection.

        Returns
        -------
        Plan
        """
        problem, totals = self.problem, {name: cost.total for name, cost in self.costs.items()}
        if problem.on_device:
            return Plan(self.backend, "the data is already on the GPU", totals)
        if self.is_named:
            return Plan(self.backend, "asked for by name", totals)
        job = f"{problem.n_queries:,} queries on {problem.n_rows:,} rows x {problem.n_columns:,} columns"
        reasons = [f"about {_format_seconds(totals[self.backend])} for {job}"]
        if others := [
            _describe_cost(name, cost) for name, cost in self.costs.items() if name != self.backend
        ]:
            reasons.append(", ".join(others))
        if totals[self.backend] > min(totals.values()):
            reasons.append("earlier calls show that its one-off costs will pay off")
        if problem.visited_row_count is not None:
            reasons.append(f"a sample shows a tree would read {problem.visited_row_count:,.0f} rows a query")
        if self.is_cached:
            reasons.append("estimated for an earlier call of about this size")
        return Plan(self.backend, "; ".join(reasons), totals)


def select_backend(costs: Mapping[str, Cost], savings: Mapping[str, Savings]) -> str:
    """Select the cheapest backend, counting accumulated savings as paid towards startup and build.

    Parameters
    ----------
    costs : mapping of str to Cost
    savings : mapping of str to Savings

    Returns
    -------
    str
    """

    def get_net_seconds(name: str) -> float:
        cost, saved = costs[name], savings[name]
        return max(0.0, cost.startup - saved.in_process) + max(0.0, cost.build - saved.in_index) + cost.query

    return min(costs, key=get_net_seconds)


def find_backend_to_probe(
    costs: Mapping[str, Cost], savings: Mapping[str, Savings], selected: str
) -> str | None:
    """Find a backend whose best-case cost, probe included, beats the selected backend's.

    Parameters
    ----------
    costs : mapping of str to Cost
    savings : mapping of str to Savings
    selected : str

    Returns
    -------
    str or None
    """
    for name, cost in costs.items():
        if name != selected and cost.best_case_query is not None:
            best_case = Cost(cost.startup, 1.5 * cost.build + _PROBE_SECONDS, cost.best_case_query)
            if select_backend({**costs, name: best_case}, savings) == name:
                return name
    return None


def compute_savings(costs: Mapping[str, Cost], selected: str) -> dict[str, Savings]:
    """Compute what each faster backend would have saved on this call, without its one-time costs.

    Parameters
    ----------
    costs : mapping of str to Cost
    selected : str

    Returns
    -------
    dict of str to Savings
    """
    spent = costs[selected].build + costs[selected].query
    savings = {}
    for name, cost in costs.items():
        best_case = cost.query if cost.best_case_query is None else cost.best_case_query
        if name != selected and best_case < spent:
            savings[name] = Savings(max(0.0, spent - best_case - cost.build), spent - best_case)
    return savings


def _describe_cost(name: str, cost: Cost) -> str:
    description = f"{name} {_format_seconds(cost.total)}"
    if cost.startup > cost.total / 2:
        return f"{description} (mostly loading compiled code)"
    return f"{description} (mostly building)" if cost.build > cost.total / 2 else description


def _format_seconds(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"

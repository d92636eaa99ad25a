"""Predictions for a Dask DataFrame as an expression on that DataFrame.

An array would hold its own evaluation of the queries, with its own partitions and row order. As an
expression, the predictions and the DataFrame they are assigned to are optimized and evaluated together.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar
from uuid import uuid4

import numpy as np
import pandas as pd
from dask.dataframe.dask_expr import new_collection
from dask.dataframe.dask_expr._expr import Blockwise, Expr
from dask.tokenize import tokenize

from ..backends.metrics import BaseMetric
from ..preprocessing.scaling import Scaling
from . import tasks
from .index import Graph, SearchPlan
from .inputs import convert_partition


@dataclass(eq=False, repr=False)
class PredictionPlan:
    search: SearchPlan
    shard_graph: Graph
    scaling: Scaling | None
    vote: Callable[[np.ndarray], list[np.ndarray]]
    """Maps neighbour records to one result per output."""
    batches_per_partition: int
    templates: list[Any]
    """An empty Series or DataFrame per output."""
    token: str = field(default_factory=lambda: uuid4().hex)

    def __dask_tokenize__(self) -> str:
        return self.token


def make_template(template: np.ndarray, columns: np.ndarray | None) -> Any:
    """Return the empty array `template` as a Series or DataFrame."""
    dtype = "string" if template.dtype.kind in "OU" else None  # `to_parquet` infers no schema for object
    return (
        pd.Series(template, dtype=dtype)
        if template.ndim == 1
        else pd.DataFrame(template, None, columns, dtype)
    )


def predict_frame(queries: Any, plan: PredictionPlan) -> list[Any]:
    """Return a lazy Series or DataFrame per output, with the index and partitions of `queries`."""
    return [new_collection(Predict(queries.expr, plan, output)) for output in range(len(plan.templates))]


class PredictTasks(Expr):
    """Not blockwise, because fusion would put the search of every shard into one task."""

    _parameters: ClassVar[list[str]] = ["frame", "plan", "output"]

    @cached_property
    def _meta(self) -> Any:
        return self.plan.templates[self.output].set_axis(self.frame._meta.index)

    def _divisions(self) -> tuple:
        return self.frame.divisions

    def _layer(self) -> Graph:
        plan, batch_count = self.plan, self.plan.batches_per_partition
        token = tokenize(self.frame._name, plan)  # the outputs of one call share their search tasks
        offsets, queries, votes = (f"anyknn_{step}-{token}" for step in ("offset", "queries", "vote"))
        graph: Graph = {**plan.shard_graph, (offsets, 0): (int,)}
        for partition in range(self.frame.npartitions):
            source, offset = (self.frame._name, partition), (offsets, partition)
            graph[offsets, partition + 1] = (_add_row_count, offset, source)
            batches = range(partition * batch_count, (partition + 1) * batch_count)
            for position, batch in enumerate(batches):
                prepare = partial(_prepare_batch, plan.scaling, plan.search.metric, position, batch_count)
                graph[queries, batch] = (prepare, source, offset)
                merged, _ = plan.search.add_tasks(graph, token, batch, (queries, batch))
                graph[votes, batch] = (plan.vote, merged)
            assemble = partial(_assemble_partition, self._meta, self.output)
            graph[self._name, partition] = (assemble, source, [(votes, batch) for batch in batches])
        return graph


class Predict(Blockwise):
    """Blockwise until it is lowered, so that Dask treats the result as aligned with the queries."""

    _parameters = PredictTasks._parameters

    @cached_property
    def _meta(self) -> Any:
        return self._lower()._meta

    def _lower(self) -> Expr:
        return PredictTasks(*self.operands)


def _add_row_count(offset: int, partition: pd.DataFrame) -> int:
    return offset + len(partition)


def _prepare_batch(
    scaling: Scaling | None,
    metric: BaseMetric,
    position: int,
    batch_count: int,
    partition: pd.DataFrame,
    offset: int,
) -> np.ndarray:
    start, stop = (len(partition) * boundary // batch_count for boundary in (position, position + 1))
    rows = tasks.check_chunk(convert_partition(partition.iloc[start:stop]), "queries", offset + start, metric)
    return rows if scaling is None else scaling.apply(rows)


def _assemble_partition(meta: Any, output: int, queries: pd.DataFrame, votes: list[list[np.ndarray]]) -> Any:
    values = np.concatenate([batch[output] for batch in votes])
    if meta.ndim == 1:
        return pd.Series(values, queries.index, meta.dtype)
    return pd.DataFrame(values, queries.index, meta.columns, meta.dtypes.iloc[0])

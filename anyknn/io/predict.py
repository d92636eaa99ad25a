"""The prediction pipeline: reading, searching, voting and writing run concurrently."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..backends.runtime.threads import resolve_thread_count, split_range
from ..core.memory import parse_limit
from ..core.planner import Plan
from . import cells
from .atomic import PathLike, check_writable
from .batches import Batch, coalesce_batches
from .columns import Schema
from .discovery import expand_paths, get_input_paths
from .errors import InputError, Option
from .pipeline import map_ordered, prefetch
from .reader import Reader
from .source import ReadOptions
from .training import compute_column_medians
from .writer import TableWriter, is_parquet

Progress = Callable[[int, float], None]
"""Called with the number of rows processed and the fraction of the input read (0 if unknown)."""
SearchFunction = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
RESULT_BYTES = 48 << 20
PRODUCTS_PER_BATCH = 10**12  # a few seconds of brute force, so that progress is reported regularly
MIN_BATCH_SIZE = 2048
MIN_COALESCED_ROWS = 1 << 14  # a chunk of a wide file has too few queries for an efficient search
MAX_VOTING_THREADS = 8


class BatchResult(NamedTuple):
    batch: Batch
    distances: np.ndarray
    indices: np.ndarray


class Predictor:
    """A fitted k-nearest classifier or regressor, adapted to batches read from files."""

    def __init__(self, model: Any) -> None:
        if not hasattr(model, "predict_from_neighbors"):
            raise ValueError(f"model must be a k-nearest classifier or regressor, got {type(model).__name__}")
        self.state = state = model.fitted_state()
        if state.targets.ndim > 1 or hasattr(state.rows, "tocsr"):
            raise ValueError("the model has several outputs or sparse rows; use it from Python")
        self.schema = get_schema(model)
        self.ids = getattr(model, "ids_", None)
        model.plan(1)  # builds the index now, so that the copy shares it
        self.model = copy.copy(model)
        vars(self.model).pop("feature_names_in_", None)  # the reader has matched the names already
        self.classes = self.labels = None
        if state.classes:
            self.classes = cells.to_arrow(state.classes[0])
            self.labels = pa.array(self.schema.spellings) if self.schema.spellings else self.classes
        self.medians = cache(lambda: np.array(self.schema.medians or compute_column_medians(state.rows)))

    @cached_property
    def _arrow_ids(self) -> pa.Array | None:
        return None if self.ids is None else cells.to_arrow(self.ids)

    def open_reader(self, queries: Sequence[PathLike], options: ReadOptions, **columns: Any) -> Reader:
        return Reader(queries, self.schema, options, medians=self.medians, **columns)

    def search(
        self, reader: Reader, extra_columns: int = 0, progress: Progress | None = None
    ) -> Iterator[BatchResult]:
        bytes_per_query = 8 * (4 * self.model.n_neighbors + 2 * extra_columns)
        batch_size = compute_batch_size(self.state.rows.size, bytes_per_query, self.model.memory_limit)
        return search_batches(reader, self.model.kneighbors, self.model.n_neighbors, batch_size, progress)

    def vote(self, result: BatchResult) -> tuple[np.ndarray, np.ndarray | None]:
        """Return each query's class index and confidence, or its regression prediction and None."""
        if not len(result.indices):
            return np.empty(0, float if self.classes is None else int), np.empty(0)
        if self.classes is None:
            return self.model.predict_from_neighbors(result.distances, result.indices), None
        labels, confidence = self.model.vote_from_neighbors(result.distances, result.indices)
        return self._encode_labels(labels), confidence

    def predict_leave_one_out(self) -> np.ndarray:
        """Predict each training row from the other rows, encoded as by `vote`."""
        predicted = self.model.predict(None)
        return predicted if self.classes is None else self._encode_labels(predicted)

    def _encode_labels(self, labels: np.ndarray) -> np.ndarray:
        return pc.index_in(cells.to_arrow(labels), self.classes).to_numpy()

    def decode_targets(self, targets: np.ndarray) -> pa.Array:
        return pa.array(targets, pa.float64()) if self.labels is None else self.labels.take(targets)

    def build_columns(self, result: BatchResult, probabilities: bool, neighbors: bool) -> dict[str, Any]:
        predicted, confidence = self.vote(result)
        columns = {"prediction": self.decode_targets(predicted)}
        if self.labels is not None:
            columns["confidence"] = confidence
            if probabilities:
                class_probabilities = np.empty((0, len(self.labels)))
                if len(predicted):
                    class_probabilities = self.model.predict_proba_from_neighbors(
                        result.distances, result.indices
                    )
                names = (f"probability_{label}" for label in self.labels.to_pylist())
                columns.update(zip(names, class_probabilities.T, strict=True))
        if neighbors:
            labels = [self.decode_targets(self.state.targets[rows]) for rows in result.indices.T]
            columns.update(build_neighbor_columns(result, self._arrow_ids, labels))
        return columns


def predict_file(
    model: Any,
    queries: PathLike | Sequence[PathLike],
    output: PathLike | TableWriter | None,
    *,
    id: str | None = None,
    probabilities: bool = False,
    neighbors: bool = False,
    reading: ReadOptions = ReadOptions(),  # noqa: B008
    progress: Progress | None = None,
) -> Reader:
    """Predict `queries` with a fitted estimator or a `Predictor`, into `output` or standard output.

    The output is written atomically. Returns the finished reader, which has `n_rows` and `skipped_row_count`.
    """
    predictor = model if isinstance(model, Predictor) else Predictor(model)
    files = expand_paths(queries if isinstance(queries, list | tuple) else [queries])  # type: ignore[list-item]
    writer = output if isinstance(output, TableWriter) else TableWriter(output)
    if writer.path is not None:
        check_writable(writer.path, get_input_paths(files))
    if probabilities and predictor.labels is None:
        raise InputError(Option("probabilities"), " requires a classifier, but the model is a regressor")
    reader = predictor.open_reader(files, reading, id=id)
    extra_columns = len(predictor.labels or ()) * probabilities
    results = predictor.search(reader, extra_columns, progress)
    write_results(
        results, lambda result: predictor.build_columns(result, probabilities, neighbors), reader, writer
    )
    return reader


def compute_batch_size(n_values: int, bytes_per_query: int, memory_limit: int | str | None) -> int:
    budget = min(RESULT_BYTES, (parse_limit(memory_limit) or 1 << 62) // 16)
    return max(1, min(budget // bytes_per_query, max(MIN_BATCH_SIZE, PRODUCTS_PER_BATCH // max(1, n_values))))


def search_batches(
    reader: Reader, search: SearchFunction, k: int, batch_size: int, progress: Progress | None
) -> Iterator[BatchResult]:
    """Search at most `batch_size` rows at a time. A file with no rows yields one empty result."""
    empty_result = np.empty((0, k)), np.empty((0, k), np.int64)
    previous_fraction, batch = 0.0, None
    for batch in prefetch(coalesce_batches(reader, min(batch_size, MIN_COALESCED_ROWS))):
        for row_slice in split_range(batch.n_rows, batch_size):
            part = batch.slice_rows(row_slice)
            with reader.locate_errors(lambda row: part.row_numbers[row]):  # noqa: B023
                result = search(part.features) if part.features.shape[0] else empty_result
            yield BatchResult(part, *result)
            if progress:
                increment = (batch.fraction_read - previous_fraction) * row_slice.stop / batch.n_rows
                progress(batch.first_row + row_slice.stop, previous_fraction + increment)
        previous_fraction = batch.fraction_read
    if batch is None:
        yield BatchResult(Batch(np.empty((0, 0)), None, reader.make_empty_ids(), None, 0, 1.0), *empty_result)


def build_neighbor_columns(
    result: BatchResult, ids: pa.Array | None, labels: Sequence[pa.Array] = ()
) -> dict[str, Any]:
    columns = {}
    for rank, (distances, rows) in enumerate(zip(result.distances.T, result.indices.T, strict=True)):
        columns[f"neighbor_{rank + 1}"] = rows if ids is None else ids.take(rows)
        columns[f"distance_{rank + 1}"] = distances
        if labels:
            columns[f"label_{rank + 1}"] = labels[rank]
    return columns


def write_results(
    results: Iterator[BatchResult],
    build_columns: Callable[[BatchResult], dict[str, Any]],
    reader: Reader,
    writer: TableWriter,
) -> None:
    """Write one output row per input row. A skipped row has its id, and nulls elsewhere."""
    # Text output has no schema, so each file's ids keep their own type.
    id_type = reader.unify_id_types() if is_parquet(writer.path) and not reader.is_training else None

    def build_table(result: BatchResult) -> pa.Table:
        table, batch = pa.table(build_columns(result)), result.batch
        if batch.keep_mask is not None:
            table = table.take(pa.array(np.cumsum(batch.keep_mask) - 1, mask=~batch.keep_mask))
        if batch.ids is None:
            return table
        name = reader.id_name or "row"
        ids = batch.ids if id_type is None else batch.ids.cast(id_type)
        return table.add_column(0, f"{name}_id" if name in table.column_names else name, ids)

    thread_count = min(MAX_VOTING_THREADS, resolve_thread_count(reader.options.threads))
    writer.write(map_ordered(build_table, results, thread_count))


def get_last_plan(model: Any) -> Plan | None:
    """Return the plan of a fitted estimator's latest search, or of a shallow copy's."""
    return model._get_index().last_plan


def get_schema(model: Any) -> Schema:
    """Return the training file's schema, or one built from the feature names of a model fitted in Python."""
    if hasattr(model, "schema_"):
        return Schema(**model.schema_)
    names = getattr(model, "feature_names_in_", None)
    features = list(range(model.n_features_in_))
    columns = list(map(str, features if names is None else names))
    return Schema(columns, names is not None, features, [1] * len(features))

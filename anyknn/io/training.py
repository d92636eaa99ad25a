"""A whole training table, read into memory or mapped."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..backends.metrics import is_sparse
from . import cells
from .atomic import PathLike
from .columns import (
    Schema,
    build_schema,
    find_column,
    is_ambiguous_id_name,
    make_ambiguous_id_error,
    require_column,
)
from .discovery import expand_paths, open_source
from .errors import InputError, Option
from .reader import Reader
from .source import ReadOptions, Source


@dataclass
class TrainingTable:
    rows: Any
    """A NumPy array, or a CSR array if the files are sparse."""
    targets: np.ndarray | None
    """Regression targets, or each row's index in `classes`."""
    classes: np.ndarray | None
    ids: np.ndarray | None
    """The id column; without one, the row indices in the file if any rows were skipped."""
    reader: Reader
    schema: Schema
    weights: np.ndarray | None = None
    row_numbers: np.ndarray | None = None
    """Each row's index among the rows read; None if no row was skipped."""

    def locate_errors(self) -> AbstractContextManager[None]:
        """Report an `InvalidValueError` in `rows` by file, row and column name."""
        return self.reader.locate_errors(
            lambda row: row if self.row_numbers is None else self.row_numbers[row], self.schema
        )

    def keep_rows(self, rows: np.ndarray) -> None:
        """Keep only `rows`, recording their original indices and the medians of the whole table."""
        self.schema.medians = compute_column_medians(self.rows).tolist()
        self.row_numbers = rows if self.row_numbers is None else self.row_numbers[rows]
        self.ids = rows if self.ids is None else self.ids[rows]
        self.rows, self.targets = self.rows[rows], None if self.targets is None else self.targets[rows]
        self.weights = None if self.weights is None else self.weights[rows]


def read_training(
    names: Sequence[PathLike],
    options: ReadOptions,
    *,
    target: str | None,
    label: str | None = None,
    id: str | None = None,
    columns: Sequence[str] = (),
    drop: Sequence[str] = (),
    sample_weight: str | None = None,
    requires_id: bool = False,
    keeps_sparse: bool = False,
    progress: Callable[[int, float], None] | None = None,
) -> TrainingTable:
    """`target` is "class", "number" or None. Unless `requires_id`, only the queries may have `id`."""
    files = expand_paths(names)
    expected_names = [name for name in (label, id, *columns, *drop) if name]
    source = open_source(
        files[0], options, expected_names, is_training=True, label=label, keeps_sparse=keeps_sparse
    )
    if source.is_sparse and not keeps_sparse:
        raise ValueError(f"{source.name} is sparse; search it, or fit a model on it from Python")
    if requires_id and id is not None:
        require_column(source, id, "id")
    columns = [*columns, sample_weight] if columns and sample_weight else columns
    schema = build_schema(source, label, id, columns, drop, requires_label=target is not None)
    reader = Reader(
        files, schema, options, label=label, target=target, opened=source, keeps_sparse=keeps_sparse
    )
    weight_column = require_column(source, sample_weight, "sample_weight") if sample_weight else None
    mapped = source.get_mapped_rows(schema.features) if len(files) == 1 else None
    parts, labels, ids, keep_masks = [], [], [], []
    for batch in reader:
        parts.append(batch.features)
        labels.append(batch.labels)
        ids.append(
            batch.ids if batch.ids is None or batch.keep_mask is None else batch.ids.filter(batch.keep_mask)
        )
        keep_masks.append(batch.mask)
        if progress:
            progress(reader.n_rows, batch.fraction_read)
    _check_has_rows(reader)

    is_unmodified = not (reader.skipped_row_count or reader.missing_counts.any())
    rows = mapped if mapped is not None and is_unmodified else _concatenate_rows(parts)
    if options.missing == "median":
        if is_sparse(rows):
            raise InputError(Option("missing", "median"), " does not support sparse rows")
        for column in np.flatnonzero(reader.missing_counts):
            values = rows[:, column]
            values[np.isnan(values)] = np.nanmedian(values)
    training = TrainingTable(rows, None, None, None, reader, schema)
    if reader.skipped_row_count:
        training.ids = training.row_numbers = np.flatnonzero(np.concatenate(keep_masks))
    if schema.id is not None:
        id_column = _concatenate_columns(ids)
        is_guessed = id is None or find_column(source, id) != schema.id
        if is_guessed and not columns and schema.id not in source.auxiliary:
            _check_guessed_id(source, schema.id, id_column)
        training.ids = _to_numpy(id_column)
    if target == "number":
        training.targets = _concatenate_columns(labels).to_numpy()
    elif target == "class":
        training.classes, training.targets, schema.spellings = _encode_labels(_concatenate_columns(labels))
    if weight_column is not None:
        _extract_weights(training, weight_column)
    return training


def _check_guessed_id(source: Source, column: int, values: pa.Array) -> None:
    """A column such as `row` can count the sampled rows and repeat later, as in a grid."""
    if is_ambiguous_id_name(source.columns[column]) and len(values.unique()) < len(values):
        raise make_ambiguous_id_error(source, column)


def _extract_weights(training: TrainingTable, column: int) -> None:
    """The weights were read as one more feature, so that the missing-value policy covers them."""
    schema, name = training.schema, training.schema.columns[column]
    if name not in schema.feature_names or len(schema.features) == 1:
        raise InputError(Option("sample_weight", name), " must be a numeric column that has no other role")
    column_index, feature_index = schema.features.index(column), schema.feature_names.index(name)
    training.weights = training.rows[:, feature_index].astype(np.float64)
    if training.weights.min() < 0 or not training.weights.any():
        raise InputError(Option("sample_weight", name), ": weights cannot be negative or all 0")
    training.rows = np.delete(training.rows, feature_index, axis=1)
    features, widths = (
        np.delete(values, column_index).tolist() for values in (schema.features, schema.widths)
    )
    training.schema = replace(schema, features=features, widths=widths)


def compute_column_medians(rows: np.ndarray) -> np.ndarray:
    return np.array([np.median(column.astype(np.float64)) for column in rows.T])


def _check_has_rows(reader: Reader) -> None:
    name, schema = reader.source.name, reader.schema
    if not reader.n_rows:
        raise ValueError(f"{name} has no rows of data")
    if (
        len(empty_features := np.flatnonzero(reader.missing_counts == reader.n_rows))
        and not reader.source.is_sparse
    ):
        column = str(np.repeat(schema.names, schema.widths)[empty_features[0]])
        raise InputError(
            f"{name}: column {column!r} has no numbers; set ", Option("drop", column), column=column
        )
    if reader.skipped_row_count == reader.n_rows:
        problem = f"{name}: every row has a missing cell or label; set "
        raise InputError(problem, Option("missing", "median"), " or ", Option("drop"))


def _concatenate_rows(parts: list[Any]) -> Any:
    """`np.concatenate`, but each part is freed once copied, so the table is not in memory twice."""
    if any(map(is_sparse, parts)):
        from scipy import sparse

        return sparse.vstack(list(map(sparse.csr_array, parts)), "csr")
    dtype = np.result_type(*{part.dtype for part in parts})
    rows = np.empty((end := sum(map(len, parts)), parts[0].shape[1]), dtype)
    while parts:
        part = parts.pop()
        rows[end - len(part) : end], end = part, end - len(part)
    return rows


def _concatenate_columns(parts: list[pa.Array]) -> pa.Array:
    if len({part.type for part in parts}) > 1:  # files of different formats
        parts = [part.cast(pa.string()) for part in parts]
    return pa.concat_arrays(parts)


def _to_numpy(values: pa.Array) -> np.ndarray:
    data_type = values.type
    is_numeric = (
        pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_boolean(data_type)
    )
    if values.null_count or not is_numeric:
        values = values.cast(pa.string()).fill_null("")
    return values.to_numpy(zero_copy_only=False)


def _encode_labels(labels: pa.Array) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Return the sorted classes, each row's class index, and the spellings if conversion loses them.

    A tied vote goes to the first class, so labels that are numbers must sort as numbers, as in Python.
    """
    encoded = pc.dictionary_encode(labels.cast(pa.float32()) if labels.type == pa.float16() else labels)
    classes = original = _to_numpy(encoded.dictionary)
    if classes.dtype == object:
        numbers = cells.parse_numbers(pa.array(original))
        if (np.abs(numbers) <= 2**53).all() and len(np.unique(numbers)) == len(numbers):
            integers = numbers.astype(np.int64)
            if (integers.astype(str) == original).all():
                classes = original = integers
            elif (numbers.argsort() != original.argsort()).any():
                classes = integers if (integers == numbers).all() else numbers
    order = classes.argsort()
    codes = order.argsort()[encoded.indices.to_numpy()]
    return classes[order], codes, [] if classes is original else original[order].tolist()

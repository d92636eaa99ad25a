"""Streaming of validated batches from one or more files, under a missing-value policy."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..backends.metrics import is_sparse
from ..core.errors import InvalidValueError
from . import cells, columns
from .atomic import PathLike
from .batches import Batch
from .columns import ColumnSelection, Schema
from .discovery import detect_format, expand_paths, open_source
from .errors import InputError, Message, Option
from .layout import may_be_thousands
from .source import Block, ReadOptions, Source
from .text import TextSource

MISSING_POLICIES = ("error", "skip", "median", "keep")
MAX_COLUMNS_REPORTED = 5


class Reader:
    """Iterates over batches of the schema's columns. The first file is opened eagerly, to fail early.

    `target` is None, "class" or "number". With missing="median", missing values are filled from
    `medians`, or stay NaN if it is None. `opened` is the first file of a training table, already open.
    Unless `keeps_sparse`, sparse files are converted to dense blocks.
    """

    def __init__(
        self,
        names: Sequence[PathLike],
        schema: Schema,
        options: ReadOptions,
        *,
        id: str | None = None,
        label: str | None = None,
        target: str | None = None,
        medians: Callable[[], np.ndarray] | None = None,
        opened: Source | None = None,
        keeps_sparse: bool = False,
    ) -> None:
        if options.missing not in MISSING_POLICIES:
            raise ValueError(f"missing must be one of {', '.join(MISSING_POLICIES)}, got {options.missing!r}")
        self.files, self.schema, self.options = expand_paths(names), schema, options
        self._id, self._label, self._target, self._get_medians = id, label, target, medians
        self.is_training, self._keeps_sparse = opened is not None, keeps_sparse
        self._row_origins: list[tuple[int, str, int]] = []
        """For each run of consecutive rows: its first index among all rows, its file, and its index there."""
        if opened is None:
            self.source, self.selection = self._open_file(self.files[0])
        else:
            self.source = opened
            self.selection = ColumnSelection(schema.features, schema.label if target else None, schema.id)
        self.n_rows = self.skipped_row_count = 0
        self.missing_counts = np.zeros(sum(schema.widths), np.int64)
        """The number of missing or non-numeric cells in each feature."""

    @property
    def id_name(self) -> str | None:
        if self.selection.id is None:
            return None
        name = self.source.columns[self.selection.id]
        return "id" if not name or name.isdigit() or name.startswith("__index") else name

    def make_empty_ids(self) -> pa.Array | None:
        """Return an empty array of the id column's type, or None if there is no id column."""
        return (
            None if self.selection.id is None else pa.array([], self.source.get_raw_type(self.selection.id))
        )

    def unify_id_types(self) -> pa.DataType | None:
        """Return a type that holds the ids of every file unchanged, or None if no cast is needed."""
        if self.selection.id is None or len(self.files) == 1:
            return None
        if any(detect_format(name) is TextSource for name in self.files):
            return pa.string()
        types = set()
        for source, selection in map(self._open_file, self.files):
            types.add(pa.null() if selection.id is None else source.get_raw_type(selection.id))
        if len(types := types - {pa.null()}) <= 1:
            return next(iter(types), None)
        fits_int64 = all(map(pa.types.is_integer, types)) and pa.uint64() not in types
        return pa.int64() if fits_int64 else pa.string()

    def __iter__(self) -> Iterator[Batch]:
        opened = chain([(self.source, self.selection)], map(self._open_file, self.files[1:]))
        for file_index, (source, selection) in enumerate(opened):
            if (selection.id is None) != (self.selection.id is None):
                raise ValueError(f"only one of {self.source.name} and {source.name} has an id column")
            raw_columns = [column for column in (selection.label, selection.id) if column is not None]
            source.detect_decimal(selection.features + (raw_columns[:1] if self._target == "number" else []))
            row = source.first_row
            self._row_origins.append((self.n_rows, source.name, row))
            for block in source.read_blocks(selection.features, raw_columns):
                if row_count := block.numbers.shape[0]:
                    batch = self._validate_block(block, source, selection, row)
                    row, self.n_rows = row + row_count, self.n_rows + batch.n_rows
                    yield batch._replace(fraction_read=(file_index + block.fraction_read) / len(self.files))

    @contextmanager
    def locate_errors(self, get_row: Callable[[int], int], schema: Schema | None = None) -> Iterator[None]:
        """Report an `InvalidValueError` in the rows read by file, row and column name.

        `get_row` maps the error's row to an index among all the rows read. `schema` names its column.
        """
        try:
            yield
        except InvalidValueError as error:
            if error.name != ("X" if self.is_training else "queries"):
                raise
            row = int(get_row(error.row))
            start, name, first_row = self._row_origins[
                bisect_right(self._row_origins, row, key=itemgetter(0)) - 1
            ]
            row, column = first_row + row - start, (schema or self.schema).get_feature_name(error.column)
            message = f"{name} {error.problem} at row {row}, column {column!r}{error.detail}"
            raise InputError(message, row=row, column=column) from error

    def _open_file(self, name: str) -> tuple[Source, ColumnSelection]:
        expected = self.schema.columns if self.schema.is_named else []
        source = open_source(
            name, self.options, expected, self.is_training, self._label, self.schema, self._keeps_sparse
        )
        return source, columns.match_columns(
            self.schema, source, self._label, self._id, self._target is not None
        )

    def _validate_block(
        self, block: Block, source: Source, selection: ColumnSelection, first_row: int
    ) -> Batch:
        features, policy = block.numbers, self.options.missing
        # An empty row is an error only where the output is matched to it by position.
        is_ignored = np.zeros(features.shape[0], bool)
        if block.is_empty is not None and policy == "error" and (self._target or selection.id is not None):
            is_ignored = block.is_empty
        is_skipped = is_ignored.copy()
        if is_sparse(features):
            is_skipped = self._validate_sparse_rows(features, source, first_row)
        elif features.dtype.kind == "f" and not np.isfinite(features).all():
            is_missing = ~np.isfinite(features)
            is_missing[is_ignored] = False
            self.missing_counts += is_missing.sum(axis=0)
            if policy == "error" and is_missing.any():
                raise self._make_missing_value_error(block, is_missing, source, first_row)
            if policy == "skip":
                is_skipped = is_missing.any(axis=1)
            elif policy != "error":
                medians = self._get_medians() if self._get_medians and policy == "median" else np.nan
                features = np.where(is_missing, medians, features)

        labels = None
        if selection.label is not None:
            raw_labels = block.raw_columns[0]
            labels, is_unlabeled = self._convert_labels(raw_labels, source)
            is_unlabeled = is_unlabeled & ~is_ignored
            if is_unlabeled.any() and policy == "error":
                row = int(is_unlabeled.argmax())
                value = raw_labels[row].as_py()
                problem = "is empty" if value in (None, "") else f"has {value!r}, which is not a number"
                name = source.columns[selection.label]
                raise InputError(
                    f"{source.name}, {_format_location(block, first_row, row)}: the label column {name!r} "
                    f"{problem}; to exclude such rows, set ",
                    Option("missing", "skip"),
                    row=first_row + row,
                    column=name,
                )
            is_skipped |= is_unlabeled

        ids = None if selection.id is None else block.raw_columns[-1]
        if not is_skipped.any():
            return Batch(features, labels, ids, None, self.n_rows, 0.0)
        keep_mask = ~is_skipped
        features, labels = features[keep_mask], None if labels is None else labels.filter(keep_mask)
        if ids is not None and is_ignored.any():  # without ids, the row still counts in row numbers
            self._row_origins += [
                (self.n_rows + row - ignored_count, source.name, first_row + row + 1)
                for ignored_count, row in enumerate(np.flatnonzero(is_ignored).tolist())
            ]
            return Batch(features, labels, ids.filter(keep_mask), None, self.n_rows, 0.0)
        self.skipped_row_count += int(is_skipped.sum())
        return Batch(features, labels, ids, keep_mask, self.n_rows, 0.0)

    def _validate_sparse_rows(self, rows: Any, source: Source, first_row: int) -> np.ndarray:
        """Return a mask of the rows of a CSR array that are skipped for a missing value."""
        entries = np.flatnonzero(~np.isfinite(rows.data))
        row_indices = np.searchsorted(rows.indptr, entries, "right") - 1
        if len(entries) and self.options.missing != "skip":
            row, column = first_row + int(row_indices[0]), str(rows.indices[entries[0]])
            problem = f"{source.name} has {rows.data[entries[0]]} at row {row}, column {column!r}; set "
            raise InputError(problem, Option("missing", "skip"), row=row, column=column)
        np.add.at(self.missing_counts, rows.indices[entries], 1)
        return np.bincount(row_indices, minlength=rows.shape[0]) > 0

    def _convert_labels(self, raw_labels: pa.Array, source: Source) -> tuple[pa.Array, np.ndarray]:
        """Return the labels, and a mask of the rows that have none."""
        if self._target == "number":
            numbers = cells.to_numbers(raw_labels, source.decimal).astype(np.float64)
            return pa.array(numbers), ~np.isfinite(numbers)
        is_unlabeled = (
            pc.equal(raw_labels, "").fill_null(True)
            if cells.is_text(raw_labels.type)
            else raw_labels.is_null(nan_is_null=True)
        )
        return raw_labels, is_unlabeled.to_numpy(zero_copy_only=False)

    def _make_missing_value_error(
        self, block: Block, is_missing: np.ndarray, source: Source, first_row: int
    ) -> InputError:
        """Describe the first missing value of each column, with the options that would accept it."""
        get_name, column_names = (
            self.schema.get_feature_name,
            np.repeat(self.schema.names, self.schema.widths),
        )
        features, rows = np.flatnonzero(is_missing.any(axis=0)).tolist(), is_missing.argmax(axis=0).tolist()
        message: Message = [f"{source.name} has missing or non-numeric cells:"]
        for feature in features[:MAX_COLUMNS_REPORTED]:
            row, other_mark = rows[feature], "." if source.decimal == "," else ","
            value = block.get_cell(row, feature) if block.get_cell else str(block.numbers[row, feature])
            problem = f"has {value[:40]!r}" if value else "is empty"
            location = _format_location(block, first_row, row)
            drop = Option("drop", str(column_names[feature]))
            message += [f"\n  {location}, column {get_name(feature)!r} {problem}: set ", drop]
            message.append("" if self.is_training else " when training")
            if not (value and is_missing[:, feature].all() and self.is_training):
                message += [" or ", Option("missing", "skip"), " or ", Option("missing", "median")]
            if other_mark in value and np.isfinite(cells.parse_numbers(pa.array([value]), other_mark)[0]):
                caveat = " (unless it is a thousands separator: save the file without them)"
                message += [" or ", Option("decimal", other_mark), caveat if may_be_thousands(value) else ""]
        if len(features) > MAX_COLUMNS_REPORTED:
            message.append(f"\n  and {len(features) - MAX_COLUMNS_REPORTED} more columns")
        return InputError(*message, row=first_row + rows[features[0]], column=get_name(features[0]))


def _format_location(block: Block, first_row: int, row: int) -> str:
    return f"row {first_row + row}" + (f" (line {block.get_line(row)})" if block.get_line else "")

"""Writing batches of results as CSV, TSV or Parquet, to a file or to standard output."""

import gzip
import sys
from collections.abc import Iterable
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

from . import CONTROL_ESCAPES, cells
from .atomic import PathLike, open_atomic
from .pipeline import map_ordered

FORMATTER_THREADS = 4
_FORMULA = r"^(\s*[=@]|\s*[+-][\s\S]|[\t\r])"
_UNSUPPORTED_FORMATS = ("npy", "npz", "json", "jsonl", "xlsx", "xls", "feather", "arrow", "zip", "anyknn")


def is_parquet(output: PathLike | None) -> bool:
    return output is not None and Path(output).suffix.lower() in (".parquet", ".pq")


def check_format(output: PathLike | None) -> None:
    if output is not None and (suffix := Path(output).suffix.lower())[1:] in _UNSUPPORTED_FORMATS:
        raise ValueError(f"results cannot be written as {suffix}; use .csv, .tsv, .csv.gz or .parquet")


class TableWriter:
    """Writes to `path`, whose suffix sets the format, or as CSV to standard output.

    Unless `verbatim`, CSV text that a spreadsheet would run as a formula gets a leading apostrophe.
    """

    def __init__(self, path: PathLike | None, verbatim: bool = False) -> None:
        check_format(path)
        self.path, self.verbatim, self.escaped_cell_count = path, verbatim, 0

    def write(self, tables: Iterable[pa.Table]) -> None:
        """Write one or more tables, each while the next is computed."""
        with ExitStack() as stack:
            stream: Any = (
                sys.stdout.buffer if self.path is None else stack.enter_context(open_atomic(self.path))
            )
            remaining = iter(tables)
            first = next(remaining)
            if is_parquet(self.path):
                writer = stack.enter_context(_open_parquet_writer(stream, first.schema))
                for _ in stack.enter_context(
                    closing(map_ordered(writer.write_table, chain([first], remaining), 1))
                ):
                    pass
            else:
                header = pa.Table.from_arrays([[name] for name in first.column_names], first.column_names)
                self._write_text(chain([header, first], remaining), stream)

    def _write_text(self, tables: Iterable[pa.Table], stream: Any) -> None:
        suffixes = [suffix.lower() for suffix in Path(self.path or "").suffixes[-2:]]
        delimiter, is_terminal = "\t" if ".tsv" in suffixes else ",", stream.isatty()

        def format_table(table: pa.Table) -> tuple[Any, int]:
            columns, escaped_count = [_decode_column(column) for column in table.columns], 0
            for index, column in enumerate(columns):
                if cells.is_text(column.type) and not self.verbatim:
                    columns[index], count = _escape_formulas(column)
                    escaped_count += count
                if cells.is_text(column.type) and is_terminal:
                    columns[index] = _escape_controls(columns[index])
            text = _format_csv(pa.Table.from_arrays(columns, table.column_names), delimiter)
            # Concatenated gzip members are one valid gzip file.
            return gzip.compress(text, 1, mtime=0) if suffixes[-1:] == [".gz"] else text, escaped_count

        for text, escaped_count in map_ordered(format_table, tables, FORMATTER_THREADS):
            stream.write(text)
            self.escaped_cell_count += escaped_count
        stream.flush()


def _open_parquet_writer(stream: Any, schema: pa.Schema) -> pq.ParquetWriter:
    # Dictionaries only where values repeat: building one for ids or distances costs more than writing them.
    dictionary_columns = [
        name for name in schema.names if name.startswith(("prediction", "confidence", "label_", "prob"))
    ]
    return pq.ParquetWriter(stream, schema, use_dictionary=dictionary_columns)


def _format_csv(table: pa.Table, delimiter: str) -> pa.Buffer:
    try:  # the style "needed" quotes all text, so it is used only where "none" fails
        return _write_csv(table, delimiter, "none")
    except pa.ArrowInvalid:
        return _write_csv(table, delimiter, "needed")


def _write_csv(table: pa.Table, delimiter: str, quoting: str) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    csv.write_csv(
        table, sink, csv.WriteOptions(include_header=False, delimiter=delimiter, quoting_style=quoting)
    )
    return sink.getvalue()


def _decode_column(column: pa.ChunkedArray) -> pa.Array:
    values = cells.normalize_array(column)
    is_bytes = values.type in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(values.type)
    return values.cast(pa.string()) if is_bytes else values


def _escape_formulas(text: pa.Array) -> tuple[pa.Array, int]:
    """Prefix each formula with an apostrophe, and count them. A signed number is no formula."""
    is_formula = pc.match_substring_regex(text, _FORMULA)
    if not is_formula.true_count:
        return text, 0
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(text, f"^{cells.NUMBER}$"))
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text), is_formula.true_count


def _escape_controls(text: pa.Array) -> pa.Array:
    return pa.array([value and value.translate(CONTROL_ESCAPES) for value in text.to_pylist()], pa.string())

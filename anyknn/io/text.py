"""Delimited text input, split into chunks of whole lines that Arrow parses in parallel."""

import codecs
import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ..backends.runtime.threads import resolve_thread_count
from . import cells
from .columns import Schema
from .errors import InputError, Option, join_alternatives
from .layout import detect_decimal, iter_records, sniff_layout
from .pipeline import map_ordered
from .quoting import make_quote_error, normalize_quotes
from .source import Block, ReadOptions, Source

CHUNK_CHARACTERS = 4 << 20
MAX_LINE_LENGTH = 1 << 28
MAX_PARSER_THREADS = 16


class _Chunk(NamedTuple):
    text: str
    lines_before: int
    line_count: int
    fraction_read: float


class TextSource(Source):
    is_text = True

    def __init__(
        self, path: str, options: ReadOptions, expected_names: Collection[str], schema: Schema | None
    ) -> None:
        self.name = "standard input" if path == "-" else path
        self._options = options
        self._raw_chunks = self._read_chunks(path)
        self._first_chunk = next(self._raw_chunks, ("", 1.0))
        self.layout = layout = sniff_layout(self._first_chunk[0], self.name, options, expected_names, schema)
        self.is_named = layout.names is not None
        self.columns = layout.names or [str(column) for column in range(layout.width)]
        self.widths, self.auxiliary, self.description = {}, layout.empty_columns, str(layout)
        self._field_names = [str(column) for column in range(layout.width)]
        # Each chunk is parsed as the first of these types that fits; uint8 suits pixels and counts.
        self._number_types = [pa.uint8(), pa.float64()]

    def sample_column(self, column: int) -> list[str]:
        return [row[column] for row in self.layout.sample]

    def detect_decimal(self, numeric_columns: Sequence[int]) -> None:
        self.decimal = self._options.decimal or detect_decimal(self.layout, numeric_columns, self.name)
        if self.decimal == ",":
            self.description += ", decimal commas"

    def read_blocks(self, numeric_columns: Sequence[int], raw_columns: Sequence[int]) -> Iterator[Block]:
        thread_count = min(MAX_PARSER_THREADS, resolve_thread_count(self._options.threads))
        return map_ordered(
            lambda chunk: self._parse_chunk(chunk, numeric_columns, raw_columns),
            self._iter_data_chunks(),
            thread_count,
        )

    def _read_chunks(self, path: str) -> Iterator[tuple[str, float]]:
        """Yield chunks of lines that end outside quotes, each with the fraction of the file read."""
        encoding = self._options.encoding
        try:
            codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        except LookupError:
            raise InputError(
                Option("encoding", encoding), " is unknown; try cp1252, latin-1 or utf-16"
            ) from None
        # Standard input gets a reader of its own: the interpreter locks sys.stdin when it exits.
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as raw:
            size = os.fstat(raw.fileno()).st_size if raw.seekable() else 0
            stream: Any = gzip.open(raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw  # noqa: SIM115
            reader = io.TextIOWrapper(stream, codec)
            while text := self._read_chunk(reader):
                yield text, raw.tell() / size if size else 0.0

    def _read_chunk(self, reader: IO[str]) -> str:
        try:
            text = reader.read(CHUNK_CHARACTERS) + reader.readline(MAX_LINE_LENGTH)
            quotes = text.count('"') if self._options.quotes is not False and '"' in text else 0
            extra_lines = []
            remaining = max(CHUNK_CHARACTERS, 1 << 20)  # bounded, since a stray quote never closes
            while quotes % 2 and remaining > 0 and (line := reader.readline(MAX_LINE_LENGTH)):
                extra_lines.append(line)
                quotes, remaining = quotes + line.count('"'), remaining - len(line)
            if "\0" in text:
                raise UnicodeError("it contains NUL bytes")
        except UnicodeError as error:
            raise InputError(
                f"{self.name} is not {self._options.encoding.upper()} text "
                f"({getattr(error, 'reason', error)}); save it as UTF-8, or set its encoding, as in ",
                *join_alternatives([Option("encoding", "cp1252"), Option("encoding", "utf-16")]),
            ) from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{self.name} is a truncated or damaged gzip file: {error}") from None
        return text + "".join(extra_lines)

    def _iter_data_chunks(self) -> Iterator[_Chunk]:
        """Yield the data lines, without the empty rows that end the file."""
        (text, fraction_read), lines_before = self._first_chunk, self.layout.first_line
        head = text.split("\n", lines_before)
        self._encode_for_arrow("\n".join(head[:lines_before]), 0)  # raises for a stray quote in the header
        text, self._first_chunk = "".join(head[lines_before:]), ("", 1.0)
        is_empty_row = re.compile(rf'(?:[\s{re.escape(self.layout.delimiter)}]|""(?!"))*+').fullmatch
        empty_rows = ""
        while True:
            end = len(text)
            while end and is_empty_row(text, start := text.rfind("\n", 0, end - 1) + 1, end):
                end = start
            if end:
                lines, empty_rows = empty_rows + text[:end], ""
                line_count = lines.count("\n") + (not lines.endswith("\n"))
                yield _Chunk(lines, lines_before, line_count, fraction_read)
                lines_before += line_count
            empty_rows += text[end:]
            if (next_chunk := next(self._raw_chunks, None)) is None:
                return
            text, fraction_read = next_chunk

    def _encode_for_arrow(self, text: str, lines_before: int) -> bytes:
        """Return `text` in the dialect that Arrow parses."""
        delimiter = self.layout.delimiter.encode()
        if self._options.quotes is False:
            return _collapse_spaces(f"\n{text}\n".encode())[1:] if delimiter == b" " else text.encode()
        return normalize_quotes(_strip_padding(text.encode(), delimiter), delimiter, self.name, lines_before)

    def _parse_chunk(
        self, chunk: _Chunk, numeric_columns: Sequence[int], raw_columns: Sequence[int]
    ) -> Block:
        data = self._encode_for_arrow(chunk.text, chunk.lines_before)
        numeric_names, raw_names = [str(c) for c in numeric_columns], [str(c) for c in raw_columns]
        matrix = is_empty = None
        for data_type in [] if set(numeric_names) & set(raw_names) else self._number_types:
            if data_type == pa.uint8() and any(x in data and b"0" + x in data for x in (b"x", b"X")):
                continue  # Arrow would read hexadecimal
            try:
                table = self._read_table(
                    data, dict.fromkeys(numeric_names, data_type) | dict.fromkeys(raw_names, pa.string())
                )
            except pa.ArrowInvalid:
                self._number_types = [pa.float64()]
                continue
            if table.num_rows:
                batch = table.select(numeric_names).combine_chunks().to_batches()[0]
                matrix = batch.to_tensor().to_numpy()
            break
        if matrix is None:
            table = self._read_text_table(data, chunk)
            is_empty = _find_empty_rows(table)
            matrix = self._parse_text_columns(table, numeric_names)
        if table.num_rows < chunk.line_count and self._options.quotes is None and b'"' in data:
            blank_line_count = data.startswith(b"\n") + data.count(b"\n\n")
            if table.num_rows + blank_line_count < chunk.line_count:
                self._check_multiline_cells(data, chunk, numeric_names, matrix)

        def get_line(row: int) -> int:
            parsed = iter_records(chunk.text, self.layout.delimiter, self._options.quotes)
            lines = (record.first_line for record in parsed if len(record.cells) == self.layout.width)
            return chunk.lines_before + next(islice(lines, row, None), row) + 1

        def get_cell(row: int, column: int) -> str:
            return str(table[numeric_names[column]][row].as_py()).strip()

        raw_values = [pc.utf8_trim_whitespace(cells.normalize_array(table[name])) for name in raw_names]
        return Block(matrix, raw_values, chunk.fraction_read, get_cell, get_line, is_empty)

    def _parse_text_columns(self, table: pa.Table, names: list[str]) -> np.ndarray:
        joined = pa.chunked_array([part for name in names for part in table[name].chunks], pa.string())
        by_column = cells.to_numbers(joined, self.decimal).reshape(len(names), table.num_rows)
        return np.ascontiguousarray(by_column.T)

    def _check_multiline_cells(
        self, data: bytes, chunk: _Chunk, names: list[str], matrix: np.ndarray
    ) -> None:
        """Raise if the lines inside quotes are also valid rows, as between two stray quotes."""
        try:
            table = self._read_table(
                data, dict.fromkeys(names, pa.string()), self._on_ragged_row, quotes=False
            )
        except pa.ArrowInvalid:
            return
        if np.isfinite(self._parse_text_columns(table, names)).sum() > np.isfinite(matrix).sum():
            parsed = iter_records(chunk.text, self.layout.delimiter, True)
            line = next(
                (record.first_line for record in parsed if record.end_line > record.first_line + 1), 0
            )
            problem = "opens a quote that encloses what could be further rows"
            raise make_quote_error(self.name, chunk.lines_before + line + 1, problem, may_be_valid=True)

    def _on_ragged_row(self, row: csv.InvalidRow) -> str:
        return "error" if row.text.replace(self.layout.delimiter, "").strip() else "skip"

    def _read_table(
        self, data: bytes, types: dict[str, pa.DataType], on_ragged: Any = None, quotes: bool = True
    ) -> pa.Table:
        return csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=self._field_names),
            csv.ParseOptions(
                delimiter=self.layout.delimiter,
                quote_char='"' if quotes and self._options.quotes is not False else False,
                newlines_in_values=True,
                invalid_row_handler=on_ragged,
            ),
            csv.ConvertOptions(
                check_utf8=False,
                column_types=types,
                null_values=[],
                decimal_point=self.decimal,
                include_columns=list(types),
            ),
        )

    def _read_text_table(self, data: bytes, chunk: _Chunk) -> pa.Table:
        """Parse every cell as text, and raise for a row with the wrong cell count."""
        delimiter, width = self.layout.delimiter, self.layout.width
        if width == 1:  # Arrow would read a line of spaces as a cell
            data = re.sub(rb"(?m)^[ \t]+$", b"", data)
        try:
            return self._read_table(data, dict.fromkeys(self._field_names, pa.string()), self._on_ragged_row)
        except pa.ArrowInvalid as error:
            for lines_before, _, row in iter_records(chunk.text, delimiter, self._options.quotes):
                if len(row) != width and any(row):
                    line = chunk.lines_before + lines_before + 1
                    raise InputError(
                        f"{self.name}, line {line} has {len(row)} cell{'s' if row[1:] else ''}, "
                        f"but the other rows have {width}: {delimiter.join(row)[:60]!r}. "
                        f"It was read with {self.layout}; correct or remove the line, or set ",
                        Option("delimiter"),
                        line=line,
                    ) from None
            raise ValueError(f"cannot read {self.name}: {error}") from None


def _find_empty_rows(table: pa.Table) -> np.ndarray | None:
    rows = np.arange(table.num_rows)
    for column in table.columns:
        rows = rows[pc.utf8_length(pc.utf8_trim_whitespace(column.take(rows))).to_numpy() == 0]
        if not len(rows):
            return None
    return np.isin(np.arange(table.num_rows), rows)


def _strip_padding(data: bytes, delimiter: bytes) -> bytes:
    """Remove spaces outside quotes that Arrow would take for cells, or that would hide an opening quote."""
    if delimiter == b" ":
        parts = (b"\n" + data + b"\n").split(b'"')
        parts[::2] = map(_collapse_spaces, parts[::2])
        parts[0] = parts[0][1:]
    elif b'"' in data and delimiter + b" " in data:
        parts = data.split(b'"')
        parts[:-1:2] = [
            stripped if (stripped := part.rstrip(b" ")).endswith((delimiter, b"\n")) else part
            for part in parts[:-1:2]
        ]
    else:
        return data
    return b'"'.join(parts)


def _collapse_spaces(data: bytes) -> bytes:
    data = data.replace(b"\t", b" ")
    while b"  " in data:
        data = data.replace(b"  ", b" ")
    return data.replace(b"\n ", b"\n").replace(b" \n", b"\n")

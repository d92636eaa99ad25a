"""Detection of a text table's delimiter, title, header and decimal mark from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from typing import NamedTuple

from .cells import NUMBER, is_counter, is_missing_marker, parse_sample
from .columns import Schema
from .errors import InputError, Option, join_alternatives
from .source import SAMPLE_ROWS, ReadOptions

DELIMITERS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", " ": "spaces"}
SAMPLE_CHARACTERS = 1 << 16
MIN_NUMBERED_HEADER = 5  # fewer cells than this may hold 0, 1, 2, ... as data
_is_number = re.compile(NUMBER.replace(r"\.", "[.,]")).fullmatch
_is_value = re.compile(NUMBER.replace(r"\.", "[.,]") + "|true|false", re.IGNORECASE).fullmatch
_is_fraction = re.compile(r"[+-]?\d*([.,])\d+([eE][+-]?\d+)?").fullmatch
may_be_thousands = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}").fullmatch
Row = list[str]
csv.field_size_limit(max(csv.field_size_limit(), 1 << 28))  # a cell may hold a whole document


class Record(NamedTuple):
    first_line: int
    """Lines count from 0."""
    end_line: int
    cells: Row


class Layout(NamedTuple):
    delimiter: str
    """A space stands for any run of spaces and tabs."""
    names: list[str] | None
    width: int
    first_line: int
    """The number of lines up to the end of the header or title."""
    title_lines: int
    empty_columns: frozenset[int]
    """Columns with no name and no values, such as those from trailing delimiters."""
    sample: list[Row]
    """The first data rows."""

    def __str__(self) -> str:
        details = [
            DELIMITERS.get(self.delimiter, repr(self.delimiter)),
            "header" if self.names else "no header",
        ]
        if self.title_lines:
            details.append(f"{self.title_lines} title line{'s' if self.title_lines > 1 else ''}")
        details += [f"empty column {column} excluded" for column in sorted(self.empty_columns)[:3]]
        return ", ".join(details)


def iter_records(text: str, delimiter: str, quotes: bool | None) -> Iterator[Record]:
    """Yield each record that is not a blank line."""
    lines = (match[0] for match in re.finditer(r".*\n|.+", text))
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    else:
        lines = (line if line.strip() or delimiter in line else "\n" for line in lines)
    reader = csv.reader(
        lines, delimiter=delimiter, skipinitialspace=True, quotechar=None if quotes is False else '"'
    )
    first_line = 0
    for cells in reader:
        if cells:
            yield Record(first_line, reader.line_num, [cell.strip() for cell in cells])
        first_line = reader.line_num


def sniff_layout(
    text: str, name: str, options: ReadOptions, expected_names: Collection[str], schema: Schema | None
) -> Layout:
    """Detect the layout of `text`. A row that contains `expected_names` or the schema's is the header."""
    delimiter, sample = _detect_delimiter(text, name, options, schema)
    rows = [record.cells for record in sample]
    width = _detect_width(rows)
    header, data_start = _HeaderDetector(sample, width, delimiter, expected_names, schema).locate_header(
        name, options.header
    )
    data = [row for row in rows[data_start:] if len(row) == width]
    names = None if header is None else _strip_comment_prefix(rows[header], delimiter)[:width]
    if names and len(names) < width:  # R omits the name of its index column
        names = ["", *names] if any(row[-1] for row in data) else [*names, ""]
    nonempty_columns = [c for c in range(width) if (names and names[c]) or any(row[c] for row in data)] or [0]
    empty_columns = set(range(width)) - set(
        nonempty_columns if names else range(nonempty_columns[0], nonempty_columns[-1] + 1)
    )
    first_line = sample[data_start - 1].end_line if data_start else 0
    return Layout(
        delimiter,
        names,
        width,
        first_line,
        data_start if header is None else header,
        frozenset(empty_columns),
        data,
    )


class _HeaderDetector:
    """Classifies rows as title, header or data by their cells in the numeric columns."""

    def __init__(
        self,
        sample: list[Record],
        width: int,
        delimiter: str,
        expected_names: Collection[str],
        schema: Schema | None,
    ) -> None:
        self.lines, self.width, self.schema = [record.first_line + 1 for record in sample], width, schema
        self.rows = [_strip_comment_prefix(record.cells, delimiter) for record in sample]
        self.is_comment = [record.cells != row for record, row in zip(sample, self.rows, strict=True)]
        self.data_rows = [row for row in self.rows[len(sample) // 2 :] if len(row) == width]
        numeric_columns = [c for c in range(width) if _is_mostly_numeric([row[c] for row in self.data_rows])]
        self.numeric_columns = numeric_columns or list(range(width))
        self.expected_names = {name.casefold() for name in expected_names if name and not _is_number(name)}

    def locate_header(self, name: str, has_header: bool | None) -> tuple[int | None, int]:
        """Return the indices of the header, or None, and of the first data row."""
        row_indices = range(len(self.rows))
        start = next(filter(self._is_data, row_indices), len(self.rows))
        header = max(filter(self._may_be_header, range(start)), key=self._score_header, default=None)
        if header is not None and self._count_expected_names(header):
            return header, header + 1  # header=False is then meant for the other input file
        if header is None or has_header is False:  # a row that may be data is never skipped as a title
            header = next((index for index in row_indices if not self._is_title(index)), len(self.rows))
            is_header = header < len(self.rows) and (
                self._classify_numeric_row(header) if has_header is None else has_header
            )
        else:
            is_header = has_header or self._classify_text_row(header)
        if is_header is None:
            line, preview = self.lines[header], ", ".join(self.rows[header][:6])
            raise InputError(
                f"{name}, line {line} ({preview}{', ...' if self.width > 6 else ''}) "
                "may or may not be a header; set ",
                *join_alternatives([Option("header", True), Option("header", False)]),
                line=line,
            )
        return (header, header + 1) if is_header else (None, header)

    def _classify_text_row(self, index: int) -> bool | None:
        """Return True if a row with text in numeric columns is a header, or None if that is ambiguous."""
        if any(map(_is_number, self._get_numeric_cells(index))):
            return None
        is_complete = len(self.rows[index]) >= self.width or not any(row[-1] for row in self.data_rows)
        # R omits the name of its index column, but a title can also be one cell short.
        return is_complete or self._has_index_column(index) or None

    def _classify_numeric_row(self, index: int) -> bool | None:
        """Return whether a row with numbers in numeric columns is a header, or None if that is ambiguous."""
        row, schema = self.rows[index], self.schema
        if schema and schema.is_named and set(schema.names) <= set(row):
            return True
        if not schema and self._count_expected_names(index):
            return True
        numbers = [cell for cell in self._get_numeric_cells(index) if cell]
        if len(numbers) < 2 or numbers != [str(number) for number in range(len(numbers))]:
            return False
        # pandas names unnamed columns 0, 1, 2, ..., but data can start with these values too.
        is_long = len(numbers) >= MIN_NUMBERED_HEADER
        has_index = not row[0] and self._has_index_column(index)
        if schema and schema.is_headerless_text:
            return None if is_long or has_index else False
        has_only_integers = all(cells[c].isdigit() for cells in self.data_rows for c in self.numeric_columns)
        has_numbered_text_column = len(numbers) < self.width and row == list(map(str, range(self.width)))
        return has_index or has_numbered_text_column or (is_long and not has_only_integers) or None

    def _has_index_column(self, header: int) -> bool:
        values = [row[0] for row in self.rows[header + 1 :]]
        numbers = parse_sample(values)
        return numbers is None or is_counter(numbers)

    def _get_numeric_cells(self, index: int) -> Row:
        return [self.rows[index][c] for c in self.numeric_columns if c < len(self.rows[index])]

    def _count_text_cells(self, index: int) -> int:
        return sum(
            not (_is_value(cell) or is_missing_marker(cell)) for cell in self._get_numeric_cells(index)
        )

    def _count_nonempty_cells(self, index: int) -> int:
        return sum(map(bool, self.rows[index]))

    def _count_expected_names(self, index: int) -> int:
        return sum(cell.casefold() in self.expected_names for cell in self.rows[index])

    def _is_data(self, index: int) -> bool:
        is_complete = len(self.rows[index]) == self.width and not self.is_comment[index]
        return (
            is_complete
            and not self._count_text_cells(index)
            and any(map(_is_value, self._get_numeric_cells(index)))
        )

    def _is_title(self, index: int) -> bool:
        row = self.rows[index]
        if self.is_comment[index] or any(map(_is_number, row)):
            return self.is_comment[index]
        return len(row) != self.width or (
            self._count_nonempty_cells(index) == 1 and self._count_text_cells(index) == 1
        )

    def _may_be_header(self, index: int) -> bool:
        row, nonempty = self.rows[index], self._count_nonempty_cells(index)
        has_valid_width = len(row) >= self.width - 1 and not any(row[self.width :])
        has_enough_names = (
            nonempty > 1 or self.width == 1 or (self.width == 2 and len(row) == 2 and not row[0])
        )
        return has_valid_width and bool(
            self._count_expected_names(index) or (has_enough_names and self._count_text_cells(index))
        )

    def _score_header(self, index: int) -> tuple[int, int, int]:
        return (
            self._count_expected_names(index),
            self._count_text_cells(index),
            self._count_nonempty_cells(index),
        )


def _detect_delimiter(
    text: str, name: str, options: ReadOptions, schema: Schema | None
) -> tuple[str, list[Record]]:
    """Return the delimiter that yields the schema's names, or else the most numbers, and its records."""
    sample_end = text.find("\n", SAMPLE_CHARACTERS) + 1 if len(text) >= 2 * SAMPLE_CHARACTERS else None
    n_rows = min(SAMPLE_ROWS, max(20, text.count("\n", 0, sample_end or None)))
    scores: dict[str, int] = {}
    delimiter, samples, failure = options.delimiter, {}, "it is empty"
    for candidate in [delimiter] if delimiter else DELIMITERS:
        if candidate == " " and scores:
            break
        try:
            nonempty = (
                record for record in iter_records(text, candidate, options.quotes) if any(record.cells)
            )
            samples[candidate] = list(islice(nonempty, n_rows))
        except csv.Error as error:
            failure = f"a quote is never closed, or it is not a table ({error})"
            continue
        rows = [record.cells for record in samples[candidate]]
        if schema and schema.is_named and any(len(row) > 1 and set(schema.names) <= set(row) for row in rows):
            return candidate, samples[candidate]
        if (width := _detect_width(rows)) > 1:
            scores[candidate] = sum(
                bool(_is_number(cell)) for row in rows if len(row) == width for cell in row
            )
    best = max(scores, key=scores.__getitem__, default=delimiter or ",")
    if best == " " and not scores.get(" ") and not delimiter:
        best = ","
    if not samples.get(best):
        raise ValueError(f"cannot read {name}: {failure}")
    return best, samples[best]


def _detect_width(rows: list[Row]) -> int:
    """Return the most common cell count. Rows with numbers have more weight than title rows."""
    weights: Counter[int] = Counter()
    for row in rows:
        weights[len(row)] += 10 if any(map(_is_number, row)) else 1
    return max(weights, key=lambda width: (weights[width], width), default=0)


def _is_mostly_numeric(cells: Row) -> bool:
    nonempty = [cell for cell in cells if not is_missing_marker(cell)]
    return 2 * sum(bool(_is_value(cell)) for cell in nonempty) >= len(nonempty) > 0


def _strip_comment_prefix(row: Row, delimiter: str) -> Row:
    """Remove the "# " that numpy.savetxt puts before a header."""
    if delimiter == " " and row[0] == "#" and row[1:]:
        return row[1:]
    return [row[0].removeprefix("# "), *row[1:]]


def detect_decimal(layout: Layout, columns: Collection[int], name: str) -> str:
    cells = (row[column] for row in layout.sample for column in columns)
    fractions = [match for cell in cells if (match := _is_fraction(cell))]
    unambiguous = Counter(match[1] for match in fractions if not may_be_thousands(match[0]))
    if unambiguous:
        return unambiguous.most_common(1)[0][0]
    default_mark = "," if layout.delimiter == ";" else "."
    for match in fractions:
        if match[1] != default_mark:
            raise InputError(
                f"{name} has {match[0]!r}, whose separator could mark decimals or thousands; set ",
                Option("decimal", match[1]),
                " for decimals, or save the file without thousands separators",
            )
    return default_mark

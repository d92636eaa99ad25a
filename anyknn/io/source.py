"""The interface that every input format implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

BATCH_BYTES = 16 << 20
BATCH_ROWS = 1 << 18
SAMPLE_ROWS = 200


class Fragment(str):
    """The path of one Parquet file of a dataset, with metadata that the file does not contain."""

    partition_keys: Mapping[str, str | None] = {}
    """The hive keys in the path below the dataset's directory."""
    row_groups: list[int] | None = None
    """Consecutive row groups to read instead of the whole file."""

    def select_row_groups(self, row_groups: list[int]) -> "Fragment":
        fragment = copy(self)
        fragment.row_groups = row_groups
        return fragment


@dataclass(frozen=True)
class ReadOptions:
    """How to read input files. None means detected from the first lines."""

    delimiter: str | None = None
    header: bool | None = None
    decimal: str | None = None
    encoding: str = "utf-8"
    missing: str = "error"
    """For a missing or non-numeric cell: "error", "skip" the row, the training "median", or "keep" a NaN."""
    threads: int | None = None
    quotes: bool | None = None
    """Whether a double quote at the start of a cell quotes it. None: yes, unless that is ambiguous."""


class Block(NamedTuple):
    """Consecutive rows of one file."""

    numbers: Any
    """The numeric columns, as a NumPy or CSR array. A missing or non-numeric cell is NaN."""
    raw_columns: list[pa.Array]
    """The label or id columns, unconverted."""
    fraction_read: float
    """The fraction of the file read so far; 0 if its size is unknown."""
    get_cell: Callable[[int, int], str] | None = None
    """Returns the original text at a row and column of `numbers`, for error messages."""
    get_line: Callable[[int], int] | None = None
    """Returns a row's line number in a text file."""
    is_empty: np.ndarray | None = None
    """For each row of a text file, whether all of its cells are empty; None if no row is."""


class Source(ABC):
    name: str
    columns: list[str]
    """Column names. Without a header they are "0", "1" and so on."""
    is_named: bool
    description: str
    """The detected format, for the summary."""
    widths: dict[int, int]
    """The list length of each list column; 0 if all its lists are empty."""
    auxiliary: frozenset[int] = frozenset()
    """Columns that are features only on request, such as the labels that come with an array."""
    default_label: int | None = None
    decimal = "."
    is_text = is_sparse = False
    first_row = 0
    """The number of rows in the file before those that are read."""

    @cached_property
    def column_indices(self) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
        """Column indices by exact name, and by casefolded name."""
        exact: dict[str, list[int]] = {}
        casefolded: dict[str, list[int]] = {}
        for column, name in enumerate(self.columns):
            exact.setdefault(name, []).append(column)
            casefolded.setdefault(name.strip().casefold(), []).append(column)
        return exact, casefolded

    def get_width(self, columns: Sequence[int]) -> int:
        return sum(self.widths.get(column, 1) for column in columns)

    @abstractmethod
    def read_blocks(self, numeric_columns: Sequence[int], raw_columns: Sequence[int]) -> Iterator[Block]:
        """Yield these columns in blocks of bounded size. May be called only once."""

    def sample_column(self, column: int) -> list[str]:
        """Return a column's values in the first rows, as text."""
        return []

    def detect_decimal(self, numeric_columns: Sequence[int]) -> None:  # noqa: B027
        """Set `decimal` from the first rows of the columns that hold numbers."""

    def get_raw_type(self, column: int) -> pa.DataType:
        return pa.string()

    def get_mapped_rows(self, numeric_columns: Sequence[int]) -> np.ndarray | None:
        """Return a zero-copy view of these columns, or None if the format has none."""
        return None


def compute_block_rows(width: int) -> int:
    return max(1, min(BATCH_ROWS, BATCH_BYTES // (4 * max(1, width))))

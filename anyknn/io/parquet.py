"""Parquet input. A list column, such as an embedding, gives one feature per element."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from . import cells
from .errors import InputError, Option
from .source import SAMPLE_ROWS, Block, Fragment, Source, compute_block_rows

BUFFER_BYTES = 1 << 16  # for each column. Without a buffer, Arrow loads a whole row group.


class ParquetSource(Source):
    """One file, with its hive partition keys and a named pandas RangeIndex as further columns."""

    def __init__(self, path: str) -> None:
        fragment = path if isinstance(path, Fragment) else Fragment(path)
        self.name, self.is_named, self.description = path, True, "Parquet"
        with self._open_file() as file:
            schema, self._metadata = file.schema_arrow, file.metadata
            list_columns = [column for column, data_type in enumerate(schema.types) if _is_list(data_type)]
            self.widths = {column: _read_list_length(file, schema.names[column]) for column in list_columns}
        self._row_groups, self._stored_names = fragment.row_groups, set(schema.names)
        first_group = self._row_groups[0] if self._row_groups else 0
        self.first_row = sum(self._metadata.row_group(group).num_rows for group in range(first_group))
        self._virtual_columns: dict[str, range | str | None] = dict(fragment.partition_keys)
        index_names = []
        for index in (schema.pandas_metadata or {}).get("index_columns", []):
            if isinstance(index, str):
                index_names.append(index)
            elif index["name"] is not None and str(index["name"]) not in self._stored_names:
                values = range(index["start"], index["stop"], index["step"])
                if len(values) == self._metadata.num_rows:  # Arrow keeps the metadata of a filtered table
                    index_names.append(str(index["name"]))
                    self._virtual_columns[index_names[-1]] = values
        self.columns = schema.names + [
            name for name in self._virtual_columns if name not in self._stored_names
        ]
        self.auxiliary = frozenset(c for c, name in enumerate(self.columns) if name in index_names)
        self._types = schema.types + [
            pa.int64() if column in self.auxiliary else pa.string()
            for column in range(len(schema), len(self.columns))
        ]

    @contextmanager
    def _open_file(self) -> Iterator[pq.ParquetFile]:
        try:
            with pq.ParquetFile(
                self.name, pre_buffer=False, buffer_size=BUFFER_BYTES, page_checksum_verification=True
            ) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"{self.name} is not a readable Parquet file: {error}") from None

    def get_raw_type(self, column: int) -> pa.DataType:
        return cells.normalize_array(pa.nulls(0, self._types[column])).type

    def sample_column(self, column: int) -> list[str]:
        name = self.columns[column]
        with self._open_file() as file:
            for batch in self._iter_batches(file, [name], SAMPLE_ROWS):
                return [str(value).strip() for value in batch[name].to_pylist()]
        return []

    def _iter_batches(
        self, file: pq.ParquetFile, names: list[str], batch_size: int
    ) -> Iterator[pa.RecordBatch]:
        first_row = self.first_row
        stored_names = [name for name in names if name in self._stored_names]
        for batch in file.iter_batches(batch_size, row_groups=self._row_groups, columns=stored_names):
            yield self._add_virtual_columns(batch, names, first_row)
            first_row += batch.num_rows

    def _add_virtual_columns(self, batch: pa.RecordBatch, names: list[str], first_row: int) -> pa.RecordBatch:
        for name in (name for name in names if name not in self._stored_names):
            if isinstance(values := self._virtual_columns[name], range):
                column = pa.array(values.start + values.step * np.arange(first_row, first_row + len(batch)))
            else:
                column = pa.repeat(pa.scalar(values, pa.string()), len(batch))
            batch = batch.append_column(name, column)
        return batch

    def read_blocks(self, numeric_columns: Sequence[int], raw_columns: Sequence[int]) -> Iterator[Block]:
        names = list(dict.fromkeys(self.columns[column] for column in [*numeric_columns, *raw_columns]))
        with self._open_file() as file:
            rows_read = 0
            for batch in self._iter_batches(file, names, compute_block_rows(self.get_width(numeric_columns))):
                parts = [
                    self._convert_column(batch, column, self.first_row + rows_read)
                    for column in numeric_columns
                ]
                raw_values = [cells.normalize_array(batch[self.columns[column]]) for column in raw_columns]
                rows_read += batch.num_rows
                get_cell = partial(self._get_cell, batch, numeric_columns)
                yield Block(
                    cells.stack_columns(parts), raw_values, rows_read / file.metadata.num_rows, get_cell
                )

    def _convert_column(self, batch: pa.RecordBatch, column: int, first_row: int) -> np.ndarray:
        values = batch[self.columns[column]]
        if column not in self.widths:
            return cells.to_numbers(values)
        if not (width := self.widths[column]):
            raise ValueError(f"{self.name}: every list in column {self.columns[column]!r} is empty")
        lengths = pc.list_value_length(values).fill_null(0).to_numpy()
        if len(mismatched := np.flatnonzero((lengths != width) & (lengths > 0))):
            row, name = first_row + int(mismatched[0]), self.columns[column]
            raise InputError(
                f"{self.name}, row {row}: column {name!r} holds {lengths[mismatched[0]]} values, "
                f"but the first row has {width}; if it is not a feature, set ",
                Option("drop", name),
                row=row,
                column=name,
            )
        present = cells.to_numbers(values.flatten()).reshape(-1, width)
        if lengths.all():
            return present
        matrix = np.full((len(values), width), np.nan, np.promote_types(present.dtype, np.float32))
        matrix[lengths > 0] = present
        return matrix

    def _get_cell(self, batch: pa.RecordBatch, numeric_columns: Sequence[int], row: int, offset: int) -> str:
        for column in numeric_columns:
            if offset < self.widths.get(column, 1):
                break
            offset -= self.widths.get(column, 1)
        value = batch[self.columns[column]][row].as_py()
        if column in self.widths:
            value = value[offset] if value else None
        return "" if value is None else str(value)


def _is_list(data_type: pa.DataType) -> bool:
    return type(data_type) in (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def _read_list_length(file: pq.ParquetFile, name: str) -> int:
    for batch in file.iter_batches(64, columns=[name], use_threads=False):
        for length in pc.list_value_length(batch[name]).to_pylist():
            if length:
                return length
    return 0

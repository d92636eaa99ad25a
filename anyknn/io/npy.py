"""`.npy` and `.npz` files: one matrix with unnamed columns, and related 1-D arrays such as its labels."""

import mmap
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from ..backends.runtime.threads import split_range
from . import cells
from .source import Block, Source, compute_block_rows

LOAD_ERRORS = (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error)
_SPLIT_SUFFIX = re.compile(r"_(train|test)$")


class NumpySource(Source):
    def __init__(self, path: str, key: str | None, is_training: bool, label_file: str | None) -> None:
        self.name, self.is_named, self.widths = f"{path}:{key}" if key else path, False, {}
        try:
            loaded = np.load(path, mmap_mode="r")
            if isinstance(loaded, np.ndarray):
                matrix, related_arrays, self.description = loaded, {}, f"NumPy {loaded.dtype}"
            else:
                with loaded:
                    key = key or _select_matrix_key(loaded, is_training)
                    matrix, related_arrays = loaded[key], _load_related_arrays(loaded, key)
                self.description = f"NumPy {matrix.dtype}, array {key}"
            if label_file:
                related_arrays[label_file] = labels = np.load(label_file)
                if np.shape(labels) != matrix.shape[:1]:
                    raise ValueError(
                        f"it has {len(matrix)} rows, but {label_file} has shape {np.shape(labels)}"
                    )
        except LOAD_ERRORS as error:
            reason = "it is damaged, or holds Python objects" if "pickle" in str(error) else error
            raise ValueError(f"cannot read {self.name}: {reason}") from None
        if matrix.ndim < 2 or matrix.dtype.kind not in "buif" or 0 in matrix.shape[1:]:
            raise ValueError(
                f"{self.name} holds {matrix.dtype} of shape {matrix.shape}, not a matrix of numbers"
            )
        self._memory_map = None if is_training else matrix.base
        if matrix.ndim > 2:
            self.description += f", each {' x '.join(map(str, matrix.shape[1:]))} item as a row"
        self._matrix = matrix.reshape(len(matrix), np.prod(matrix.shape[1:]))
        width = self._matrix.shape[1]
        related_arrays = {
            name: array for name, array in related_arrays.items() if array.shape == matrix.shape[:1]
        }
        self._related_arrays = dict(enumerate(related_arrays.values(), width))
        self.columns = [*map(str, range(width)), *related_arrays]
        self.auxiliary = frozenset(self._related_arrays)
        label_columns = (
            c for c in self._related_arrays if self.columns[c] in ("y", "label", "labels", "target")
        )
        self.default_label = next(label_columns, None)

    def get_raw_type(self, column: int) -> pa.DataType:
        return cells.to_arrow(self._get_column(column)[:1]).type

    def get_mapped_rows(self, numeric_columns: Sequence[int]) -> np.ndarray | None:
        column_range = range(numeric_columns[0], numeric_columns[0] + len(numeric_columns))
        if list(numeric_columns) == list(column_range) and column_range.stop <= self._matrix.shape[1]:
            return self._matrix[:, column_range.start : column_range.stop]
        return None

    def read_blocks(self, numeric_columns: Sequence[int], raw_columns: Sequence[int]) -> Iterator[Block]:
        mapped_rows = self.get_mapped_rows(numeric_columns)
        for row_slice in split_range(len(self._matrix), compute_block_rows(len(numeric_columns))):
            if mapped_rows is None:
                numbers = cells.stack_columns(
                    [self._get_column(column)[row_slice] for column in numeric_columns]
                )
            else:
                numbers = mapped_rows[row_slice]
            raw_values = [cells.to_arrow(self._get_column(column)[row_slice]) for column in raw_columns]
            yield Block(numbers, raw_values, row_slice.stop / len(self._matrix))
            if isinstance(self._memory_map, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
                self._memory_map.madvise(mmap.MADV_DONTNEED)  # queries are read only once

    def _get_column(self, column: int) -> np.ndarray:
        return self._related_arrays[column] if column in self._related_arrays else self._matrix[:, column]


def _select_matrix_key(archive: np.lib.npyio.NpzFile, is_training: bool) -> str:
    by_lower_case = {key.lower(): key for key in archive.files}
    for conventional_key in ("x_train", "train", "x") if is_training else ("x_test", "test", "x"):
        if conventional_key in by_lower_case:
            return by_lower_case[conventional_key]
    matrices = [key for key in archive.files if archive[key].ndim > 1]
    if len(matrices) != 1:
        raise ValueError(f"choose one of its arrays ({', '.join(archive.files)}) as FILE.npz:NAME")
    return matrices[0]


def _load_related_arrays(archive: np.lib.npyio.NpzFile, key: str) -> dict[str, np.ndarray]:
    """Return the arrays of the same split as `key`, without the suffix: y_test is the y of X_test."""

    def get_split(name: str) -> list[str]:
        return _SPLIT_SUFFIX.findall(name)

    related_keys = [name for name in archive.files if name != key and get_split(name) == get_split(key)]
    return {_SPLIT_SUFFIX.sub("", name): archive[name] for name in related_keys}

"""Validated input, still in the caller's memory and layout, and its conversion for the backends."""

from typing import Any, NamedTuple

import numpy as np

from ..backends.base import NEIGHBOR_BYTES, Dataset
from ..backends.metrics import is_sparse


class Table(NamedTuple):
    """A validated matrix."""

    source: Any
    """A NumPy array, a CSR matrix or a device array."""
    dtype: np.dtype
    """The type that backends receive dense rows in."""
    magnitude: float
    is_sparse: bool = False
    """Whether backends receive it as a CSR matrix, whatever `source` is."""

    @property
    def on_device(self) -> bool:
        """Whether `source` is a device array."""
        return not isinstance(self.source, np.ndarray) and not is_sparse(self.source)

    @property
    def is_ready(self) -> bool:
        """Whether `take` and `rows` make no copy."""
        if self.is_sparse or not isinstance(self.source, np.ndarray):
            return self.on_device
        flags = self.source.flags
        return self.source.dtype == self.dtype and flags.c_contiguous and flags.aligned

    @property
    def row_bytes(self) -> int:
        """The average size of a converted row."""
        row_count, column_count = self.source.shape
        if not self.is_sparse:
            return column_count * self.dtype.itemsize
        value_count = self.source.nnz // max(1, row_count) if is_sparse(self.source) else column_count
        return NEIGHBOR_BYTES * (1 + value_count)

    def take(self, selection: slice | np.ndarray) -> "Table":
        """Select rows.

        Parameters
        ----------
        selection : slice or ndarray of int
            A device array supports only slices.

        Returns
        -------
        Table
        """
        return Table(self.source[selection], self.dtype, self.magnitude, self.is_sparse)

    def to_dataset(self, copy: bool = False) -> Dataset:
        """Convert to the form that backends receive.

        Parameters
        ----------
        copy : bool, default=False
            Whether to copy even if nothing needs converting.

        Returns
        -------
        Dataset
        """
        values = self.source
        if self.is_sparse:
            values = (values.copy() if copy else values) if is_sparse(values) else _to_csr(values)
        elif isinstance(values, np.ndarray):
            values = (
                np.asarray(values) if self.is_ready and not copy else np.array(values, self.dtype, order="C")
            )
        elif is_sparse(values):
            values = values.toarray(order="C").astype(self.dtype, copy=False)
        elif copy:
            values = values.concatenate() or np.asarray(values)
        return Dataset(values, self.magnitude)

    def concatenate(self, other: "Table") -> "Table":
        """Append the rows of another table, in a type that holds both exactly.

        Parameters
        ----------
        other : Table

        Returns
        -------
        Table
        """
        dtype = np.promote_types(self.dtype, other.dtype)
        dtype = np.dtype(np.float32) if dtype == np.int32 else dtype  # from uint16 with a signed type
        if self.is_sparse:
            from scipy.sparse import vstack

            joined = type(self.source)(vstack([self.source, other.source], format="csr"))
        elif not self.on_device or (joined := self.source.concatenate(other.source)) is None:
            joined = np.concatenate([self.source, other.source], dtype=dtype, casting="unsafe")
        return Table(joined, dtype, max(self.magnitude, other.magnitude), self.is_sparse)


def _to_csr(values: np.ndarray) -> Any:
    from scipy.sparse import csr_array

    return csr_array(np.asarray(values, np.float64))

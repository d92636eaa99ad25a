"""A `.npz` file written by `scipy.sparse.save_npz`. Its rows are read as one list column."""

import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..backends.runtime.threads import split_range
from ..core.validation import sum_duplicates
from .npy import LOAD_ERRORS
from .source import Block, Source, compute_block_rows


def is_sparse_archive(path: str) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return {"format.npy", "shape.npy", "data.npy"} <= set(archive.namelist())
    except zipfile.BadZipFile:
        return False


class SparseSource(Source):
    """Yields CSR blocks if `keeps_sparse`, and otherwise dense ones."""

    is_sparse = True

    def __init__(self, path: str, keeps_sparse: bool) -> None:
        from scipy import sparse

        try:
            matrix = sparse.load_npz(path)
            if hasattr(matrix, "check_format"):  # an index out of bounds would crash SciPy's conversion
                matrix.check_format()
        except (*LOAD_ERRORS, TypeError, NotImplementedError) as error:
            raise ValueError(f"cannot read {path} as a SciPy sparse matrix: {error}") from None
        if matrix.ndim != 2 or matrix.dtype.kind not in "buif" or not matrix.shape[1]:
            raise ValueError(f"{path} holds {matrix.dtype} of shape {matrix.shape}, not a matrix of numbers")
        self._matrix, self._keeps_sparse = sum_duplicates(sparse.csr_array(matrix)), keeps_sparse
        self.name, self.columns, self.is_named, self.widths = path, ["0"], False, {0: matrix.shape[1]}
        self.description = f"SciPy sparse {matrix.dtype}, {self._matrix.nnz:,} stored values"

    def get_mapped_rows(self, numeric_columns: Sequence[int]) -> Any:
        return self._matrix

    def read_blocks(self, numeric_columns: Sequence[int], raw_columns: Sequence[int]) -> Iterator[Block]:
        row_count, width = self._matrix.shape
        if self._keeps_sparse:
            width = 3 * int(np.diff(self._matrix.indptr).mean()) if row_count else 0  # values and indices
        for row_slice in split_range(row_count, compute_block_rows(width)):
            rows = self._matrix[row_slice]
            yield Block(rows if self._keeps_sparse else rows.toarray(), [], row_slice.stop / row_count)

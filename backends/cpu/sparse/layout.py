"""The arrays that the sparse kernels take. Importing this module does not import Numba."""

from typing import NamedTuple

import numpy as np


class CompressedMatrix(NamedTuple):
    """CSR or CSC. Vector i holds data[indptr[i]:indptr[i + 1]] at ascending `indices`.

    Index arrays are unsigned, which saves Numba's wraparound check. `indices` and `data` end in a sentinel.
    """

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray


class SparseVectors(NamedTuple):
    """The rows, or the queries."""

    matrix: CompressedMatrix
    norms: np.ndarray
    """Squared L2 norms, or L1 norms for Manhattan."""


class Workspace(NamedTuple):
    overlaps: np.ndarray
    """Per row; all 0 between queries."""
    candidates: np.ndarray
    lower_bounds: np.ndarray
    partial_sums: np.ndarray

"""Statistics of a float32 sample of the rows. They only choose among filters, so they may be inexact."""

from typing import NamedTuple

import numpy as np

from ...metrics import EUCLIDEAN
from .. import refine
from . import quantizer
from .gemm import MatrixMultiplier

HELD_OUT_COUNT = 48
"""The leading rows of a sample, which act as queries against the rest."""
EPSILON = 1e-300
"""Keeps a denominator positive on constant data."""


class DimensionEstimate(NamedTuple):
    intrinsic_dimension: float
    """The participation ratio: the number of directions that the variance spreads over."""
    neighbor_distance_ratio: float
    """The median distance to the nearest neighbour, over the root mean square distance."""


def compute_held_out_distances(sample: np.ndarray) -> np.ndarray:
    """Return the squared distances from the held-out rows to the others."""
    queries, rows = sample[:HELD_OUT_COUNT], sample[HELD_OUT_COUNT:]
    return np.maximum(
        np.vecdot(queries, queries)[:, None] + np.vecdot(rows, rows) - 2 * (queries @ rows.T), 0
    )


def estimate_intrinsic_dimension(sample: np.ndarray) -> DimensionEstimate:
    sample = sample - sample.mean(axis=0)
    multiplier = MatrixMultiplier(quantizer.make_identity(sample.shape[1]), sample)
    gram, _ = multiplier.multiply_rows(refine.make_row_source(sample, EUCLIDEAN), np.arange(len(sample)))
    squared_norms = gram.diagonal().astype(np.float64)
    squared_distances = squared_norms[:, None] + squared_norms - 2 * gram
    np.fill_diagonal(squared_distances, np.inf)
    np.fill_diagonal(gram, 0)
    dimension = squared_norms.mean() ** 2 / (np.square(gram, dtype=np.float64).mean() + EPSILON)
    median_nearest = np.sort(squared_distances.min(axis=1))[len(sample) // 2]
    return DimensionEstimate(
        dimension, float(np.sqrt(max(median_nearest, 0) / (2 * squared_norms.mean() + EPSILON)))
    )

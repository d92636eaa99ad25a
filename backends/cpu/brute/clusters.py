"""Grouping rows into clusters, each encoded about its own center and pruned as a whole."""

import numpy as np

from ...base import Dataset
from ...metrics import Metric, to_column_major
from ...quantization import sample_row_indices
from ...runtime import threads
from .. import refine
from . import quantizer
from .bounds import QuantizerParams
from .gemm import MatrixMultiplier
from .sample import HELD_OUT_COUNT, compute_held_out_distances

MAX_CLUSTERS = 128  # an assignment is one byte
_CENTER_SAMPLES_PER_CLUSTER = 16
_RADIUS_MARGIN = 1.1  # a sample underestimates a cluster's radius


def select_seeds(sample: np.ndarray, n_clusters: int, max_scanned_fraction: float) -> np.ndarray | None:
    """Return k-means++ seeds as indices into `sample`, or None if a query would scan too many of the rows."""
    rng, squared_norms = np.random.default_rng(0), np.vecdot(sample, sample)
    seeds, squared_distances = [HELD_OUT_COUNT], np.empty((n_clusters, len(sample)), np.float32)
    min_squared_distances = np.full(len(sample), np.inf)
    for cluster in range(n_clusters):
        products = np.vecdot(sample, sample[seeds[-1]])
        squared_distances[cluster] = np.maximum(squared_norms + squared_norms[seeds[-1]] - 2 * products, 0)
        np.minimum(min_squared_distances, squared_distances[cluster], out=min_squared_distances)
        cumulative_weights = min_squared_distances.cumsum()
        seeds.append(int(np.searchsorted(cumulative_weights, rng.random() * cumulative_weights[-1])))
    assignments, radii = squared_distances.argmin(axis=0), np.zeros(n_clusters)
    np.maximum.at(radii, assignments, np.sqrt(min_squared_distances))
    pruning_radii = np.sqrt(compute_held_out_distances(sample).min(axis=1))
    is_scanned = (
        np.sqrt(squared_distances[:, :HELD_OUT_COUNT]) <= _RADIUS_MARGIN * radii[:, None] + pruning_radii
    )
    return np.array(seeds[:-1]) if is_scanned[assignments].mean() < max_scanned_fraction else None


class Clustering:
    """The rows assigned to their nearest seed. `assignments` has one cluster per row."""

    def __init__(
        self, rows: Dataset, metric: Metric, params: QuantizerParams, seed_rows: np.ndarray, n_threads: int
    ) -> None:
        seeds = quantizer.transform_rows(rows, metric, params, seed_rows)
        self._multiplier, self._half_squared_norms = (
            MatrixMultiplier(params, seeds),
            np.vecdot(seeds, seeds) / 2,
        )
        self._n_threads = n_threads
        source = refine.make_row_source(rows.values, metric)
        self.assignments = self.assign_points(source, np.arange(len(rows.values)))
        self.centers = self._estimate_centers(rows, metric, seed_rows)

    def assign_points(self, points: refine.RowSource, indices: np.ndarray) -> np.ndarray:
        def assign_batch(batch: slice) -> np.ndarray:
            products, _ = self._multiplier.multiply_rows(points, indices[batch])
            return (products - self._half_squared_norms).argmax(axis=1).astype(np.uint8)

        batches = self._multiplier.split_rows(len(indices))
        return np.concatenate(threads.run_tasks(assign_batch, batches, self._n_threads))

    def _estimate_centers(self, rows: Dataset, metric: Metric, seed_rows: np.ndarray) -> np.ndarray:
        """Average a few rows of each cluster. Any center is correct, but the mean prunes more."""
        sampled_rows = sample_row_indices(len(rows.values), _CENTER_SAMPLES_PER_CLUSTER * len(seed_rows))
        clusters = np.concatenate([np.arange(len(seed_rows)), self.assignments[sampled_rows]])
        sorted_rows, counts = (
            np.concatenate([seed_rows, sampled_rows])[clusters.argsort()],
            np.bincount(clusters),
        )
        sums = np.add.reduceat(
            to_column_major(metric, rows.values[sorted_rows]), counts.cumsum() - counts, axis=1
        )
        return (sums / counts).T

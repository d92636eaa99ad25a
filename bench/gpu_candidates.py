"""Count what the GPU's int8 filter passes, by a NumPy model of it at full size. It needs no GPU.

Run `python -m bench.gpu_candidates`. The model uses the backend's own center, sample rank and list capacity,
and follows kernels/pack_int8.cu and refine.cu for the Euclidean metric.
"""

from collections.abc import Callable, Iterator

import numpy as np

from anyknn.backends.gpu.block import sample_rows
from anyknn.backends.gpu.brute import bounds, int8_filter
from anyknn.backends.gpu.brute.cascade import INT8_MMA
from anyknn.backends.gpu.compile import GROUP_ROWS, INT8_TILE
from anyknn.backends.metrics import EUCLIDEAN

from .data import load_arrays

QUERY_COUNT = 64
BATCH_SIZE = 10_000
"""The batch that the sample rank is chosen for."""


def quantize(points: np.ndarray, is_integral: bool, axis: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the decoded points and their errors, with one scale in all or one along `axis`."""
    peak = np.abs(points).max(axis=axis, keepdims=True)
    scale = np.maximum(peak / 127, 2.0**-40)
    if is_integral:
        scale = np.where(peak == 128, 1, 2 ** np.ceil(np.log2(scale)))
    decoded = (np.clip(np.rint(points / scale), -128, 127) * scale).astype(np.float32)
    margins = bounds.Int8Margins()
    errors = margins.residual_factor * np.linalg.norm(points - decoded, axis=1)
    return decoded, errors + margins.slack * np.linalg.norm(decoded, axis=1)


def count_candidates(X: np.ndarray, queries: np.ndarray, ks: tuple[int, ...]) -> Iterator[list[float]]:
    """Yield for each k the mean hits and refined rows, and the fractions that repeat and that overflow."""
    sample = sample_rows(X, EUCLIDEAN, bounds.SAMPLE_ROWS)
    byte_center = bounds.choose_byte_center(sample, float(max(X.max(), -X.min())))
    center = bounds.choose_center_and_scale(sample, EUCLIDEAN)[0] if byte_center is None else byte_center
    X, queries = X - center.astype(np.float32), queries - center.astype(np.float32)
    tiles = np.argsort(np.einsum("ij,ij->i", X, X))[len(X) % INT8_TILE :].reshape(-1, INT8_TILE)
    decoded_queries, query_errors = quantize(queries, byte_center is not None, 1)
    exact, products = (np.empty((len(queries), *tiles.shape), np.float32) for _ in range(2))
    biases, errors = np.empty(tiles.shape), np.empty(tiles.shape)
    for tile, indices in enumerate(tiles):
        rows = X[indices].astype(np.float64)
        decoded, errors[tile] = quantize(rows, byte_center is not None, None)
        biases[tile], products[:, tile] = np.square(decoded).sum(axis=1), decoded_queries @ decoded.T
        exact[:, tile] = (rows**2).sum(axis=1) - 2 * queries @ rows.T + (queries**2).sum(axis=1)[:, None]

    slack = bounds.Int8Margins().slack
    for k in ks:
        sampled_tiles, rank = int8_filter.choose_sample(
            len(X), k, int8_filter.get_failure_probability(BATCH_SIZE), INT8_MMA.kernel.lanes_per_query
        )
        sample_step = len(tiles) // len(sampled_tiles) or 1
        counts = []
        for query, error, product, squares in zip(
            decoded_queries, query_errors, products, exact, strict=True
        ):
            query_bias, true_radius = query @ query, np.sqrt(np.partition(squares.ravel(), k - 1)[k - 1])
            sampled = (query_bias + biases - 2 * product).ravel()[::sample_step]
            radius = np.sqrt(max(0, np.partition(sampled, rank - 1)[rank - 1]))
            radius = max(radius + 3 * error / np.sqrt(len(query)), error)
            tile_bounds = (radius + error + errors.max(axis=1)) ** 2 - (1 - slack) * (
                query_bias + biases.min(axis=1)
            )
            is_hit = (-2 * product <= tile_bounds[:, None]).reshape(-1, GROUP_ROWS)
            group_products = product.reshape(-1, GROUP_ROWS).max(axis=1, keepdims=True)
            decoded_squares = (1 - slack) * (query_bias + biases.reshape(is_hit.shape)) - 2 * group_products
            lower_bounds = np.sqrt(np.maximum(decoded_squares, 0)) - error - errors.reshape(is_hit.shape)
            is_refined = (is_hit & (lower_bounds <= true_radius)).any(axis=1)
            hit_count = is_hit.any(axis=1).sum()
            is_overflowed = hit_count > INT8_MMA.get_hit_capacity(*X.shape, k)
            counts.append([hit_count, is_hit[is_refined].sum(), radius < true_radius, is_overflowed])
        yield np.mean(counts, axis=0).tolist()


def generate(column_count: int, cluster_count: int = 0) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    points = rng.standard_normal((10**6 + QUERY_COUNT, column_count), np.float32)
    if cluster_count:
        centers = 60 * rng.standard_normal((cluster_count, column_count), np.float32)
        points += centers[rng.integers(cluster_count, size=len(points))]
    return points[QUERY_COUNT:], points[:QUERY_COUNT]


def load(name: str) -> tuple[np.ndarray, np.ndarray]:
    data = load_arrays(name)
    return data["X"].astype(np.float32), data["X_test"][:QUERY_COUNT].astype(np.float32)


CASES: dict[str, tuple[Callable[[], tuple[np.ndarray, np.ndarray]], tuple[int, ...]]] = {
    "Gaussian 1M x 128": (lambda: generate(128), (10, 100, 1000)),
    "Gaussian 1M x 768": (lambda: generate(768), (10,)),
    "GloVe 100k x 50": (lambda: load("glove50"), (10,)),
    "SIFT 10k x 128": (lambda: load("siftsmall"), (10,)),
    "Fashion-MNIST 60k x 784": (lambda: load("fashion"), (10,)),
    "200 tight clusters, 1M x 128": (lambda: generate(128, 200), (10,)),
}


def main() -> None:
    print("| Data | k | Hits | Rows refined | Repeated | Overflowed |\n|---|---|---|---|---|---|")
    for name, (make_data, ks) in CASES.items():
        for k, (hits, refined, repeated, overflowed) in zip(
            ks, count_candidates(*make_data(), ks), strict=True
        ):
            print(
                f"| {name} | {k} | {hits:.0f} | {refined:.0f} | {repeated:.0%} | {overflowed:.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()

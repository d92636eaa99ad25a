"""Seeded synthetic data, and Fashion-MNIST."""

import gzip
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.error import URLError

import numpy as np
from numpy.random import Generator

from ..core.memory import check_result_fits
from .case import Data

__all__ = ["fashion_mnist", "generate"]


def _generate_gaussian(rng: Generator, n: int, d: int) -> np.ndarray:
    return rng.standard_normal(n * d, np.float32).reshape(n, d)


def generate_duplicates(rng: Generator, n: int, d: int, distinct_count: int | None = None) -> np.ndarray:
    distinct_count = distinct_count or n // 100 + 1
    return _generate_gaussian(rng, distinct_count, d)[rng.integers(distinct_count, size=n)]


def generate_clusters(rng: Generator, n: int, d: int, cluster_count: int, center_scale: float) -> np.ndarray:
    return center_scale * generate_duplicates(rng, n, d, cluster_count) + _generate_gaussian(rng, n, d)


def _generate_low_rank(rng: Generator, n: int, d: int, rank: int, noise: float) -> np.ndarray:
    signal = _generate_gaussian(rng, n, rank) @ _generate_gaussian(rng, rank, d)
    return signal + noise * _generate_gaussian(rng, n, d)


GENERATORS: dict[str, Callable[..., np.ndarray]] = {
    "gaussian": _generate_gaussian,
    "uniform": lambda rng, n, d: rng.random(n * d, np.float32).reshape(n, d),
    "clusters": partial(generate_clusters, cluster_count=100, center_scale=5),
    "tight-clusters": partial(generate_clusters, cluster_count=10, center_scale=1000),
    "heavy-tailed": lambda rng, n, d: rng.standard_t(2, (n, d)) * np.logspace(-2, 2, d),
    "duplicates": generate_duplicates,
    "low-rank": partial(_generate_low_rank, rank=16, noise=0.2),
    "flat": partial(_generate_low_rank, rank=3, noise=0.0),
    "sorted": _generate_gaussian,
    "bytes": lambda rng, n, d: rng.integers(256, size=(n, d), dtype=np.uint8),
    "bits": lambda rng, n, d: rng.integers(2, size=(n, d), dtype=np.uint8),
}


def generate(
    distribution: str, n_rows: int, n_columns: int, n_queries: int | None, dtype: str | None = None
) -> Data:
    """Draw rows and queries from one distribution, with a fixed seed.

    Parameters
    ----------
    distribution : str
        A key of `GENERATORS`, such as "gaussian" or "uniform".
    n_rows, n_columns : int
        The shape of the rows.
    n_queries : int or None
        The number of queries, or None for a self-query.
    dtype : str, optional
        Defaults to float32, or uint8 for "bytes" and "bits".

    Returns
    -------
    rows : ndarray of shape (n_rows, n_columns)
    queries : ndarray of shape (n_queries, n_columns), or None
    """
    if distribution not in GENERATORS:
        raise ValueError(f"unknown distribution {distribution!r}; choose from {', '.join(GENERATORS)}")
    total_count = n_rows + (n_queries or 0)
    check_result_fits(16 * total_count * n_columns, None, "use fewer rows or columns")
    rng = np.random.default_rng(0)
    values = GENERATORS[distribution](rng, total_count, n_columns)
    if dtype == "float64":  # with digits that float32 cannot represent
        values = values * (1 + 1e-7 * rng.random(values.shape))
    values = values.astype(dtype or (np.float32 if values.dtype.kind == "f" else values.dtype), copy=False)
    X, queries = values[:n_rows], values[n_rows:]
    if distribution == "sorted":  # by descending distance, so that every row improves the top k
        X, queries = X[np.argsort(-np.einsum("ij,ij->i", X, X))], queries / 10
    return X, None if n_queries is None else queries


def split_queries(X: np.ndarray, query_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Hold out random rows as queries. Both parts keep their order."""
    if not 0 < query_count < len(X):
        raise ValueError(f"cannot hold out {query_count:,} of {len(X):,} rows as queries")
    is_query = np.random.default_rng(0).permutation(len(X)) < query_count
    return X[~is_query], X[is_query]


FASHION_DEBIAN_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
FASHION_URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
FASHION_SHA256 = {
    "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
    "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
}


class LabelledData(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray


def fashion_mnist(directory: str | Path | None = None) -> LabelledData:
    """Load Fashion-MNIST.

    Parameters
    ----------
    directory : str or Path, optional
        Holds the four `.gz` files. Defaults to Debian's package, or else a cached download.

    Returns
    -------
    LabelledData
        `X`, `y`, `X_test` and `y_test`, as uint8 with one row per image.
    """
    if directory is None:
        is_installed = all((FASHION_DEBIAN_DIRECTORY / name).exists() for name in FASHION_SHA256)
        directory = FASHION_DEBIAN_DIRECTORY if is_installed else _download_fashion_mnist()
    return LabelledData(*(_read_idx(Path(directory, name)) for name in FASHION_SHA256))


def _download_fashion_mnist() -> Path:
    from sklearn.datasets import fetch_file

    directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "anyknn", "fashion-mnist")
    directory.mkdir(parents=True, exist_ok=True)
    for name, checksum in FASHION_SHA256.items():
        try:
            fetch_file(f"{FASHION_URL}/{name}", directory, name, checksum, n_retries=0)
        except URLError as error:
            remedy = "install Debian's dataset-fashion-mnist, or give a directory with the four files"
            raise OSError(f"cannot download {FASHION_URL}/{name} ({error}); {remedy}") from error
    return directory


def _read_idx(path: Path) -> np.ndarray:
    """Read labels, or images as rows. The header is 0, 0, 8, the number of axes, and each axis's length."""
    try:
        content = gzip.decompress(path.read_bytes())
        shape = np.frombuffer(content, ">u4", content[3], offset=4)
        values = np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (gzip.BadGzipFile, EOFError, IndexError, ValueError) as error:
        raise ValueError(f"{path} is not a complete gzipped IDX file: {error}") from error
    return values.reshape(len(values), -1) if values.ndim > 1 else values

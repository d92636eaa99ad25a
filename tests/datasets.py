"""Seeded data sets, each hard for some filter."""

import numpy as np


def _clusters(rng, n, d):
    return 1e4 * rng.normal(size=(4, d))[rng.integers(4, size=n)] + rng.normal(size=(n, d))


def _with_zero_rows(rng, n, d):
    return rng.normal(size=(n, d)) * (rng.random((n, 1)) < 0.8)


def _outliers(rng, n, d):
    return rng.normal(size=(n, d)) * np.where(rng.random((n, 1)) < 0.05, 1e30, 1.0)


MAKERS = {
    "normal": lambda rng, n, d: rng.normal(size=(n, d)),
    "float32": lambda rng, n, d: rng.normal(size=(n, d)).astype(np.float32),
    "float16": lambda rng, n, d: rng.normal(size=(n, d)).astype(np.float16),
    "bytes": lambda rng, n, d: rng.integers(256, size=(n, d), dtype=np.uint8),
    "shorts": lambda rng, n, d: rng.integers(-30000, 30000, size=(n, d), dtype=np.int16),
    "ties": lambda rng, n, d: rng.integers(-1, 2, size=(n, d)),
    "duplicates": lambda rng, n, d: rng.normal(size=(7, d)).astype(np.float32)[rng.integers(7, size=n)],
    "timestamp": lambda rng, n, d: rng.random((n, d)) + 1.7e9 * (np.arange(d) == 0),
    "clusters": _clusters,
    "heavy_tails": lambda rng, n, d: rng.standard_cauchy((n, d)) * np.logspace(-3, 3, d),
    "line": lambda rng, n, d: np.sort(rng.random((n, 1)), axis=0) * rng.normal(size=d),
    "zero_rows": _with_zero_rows,
    "outliers": _outliers,
    "huge": lambda rng, n, d: (1e20 * rng.normal(size=(n, d))).astype(np.float32),
    "tiny": lambda rng, n, d: (1e-25 * rng.normal(size=(n, d))).astype(np.float32),
    "subnormal": lambda rng, n, d: (1e-42 * rng.normal(size=(n, d))).astype(np.float32),
    "underflow": lambda rng, n, d: rng.normal(size=(n, d)) * np.where(np.arange(n)[:, None] % 9, 1e-200, 1),
}


def make(name, n, m, d, seed=0):
    """Rows and queries from one distribution."""
    rng = np.random.default_rng(seed)
    data = MAKERS[name](rng, n + m, d)
    is_query = np.zeros(n + m, bool)
    is_query[1 + rng.choice(n + m - 1, m, replace=False)] = True
    return data[~is_query], data[is_query]

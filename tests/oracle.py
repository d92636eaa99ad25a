"""The definition of an exact search, by brute force. It shares no code with the package."""

import numpy as np


def _sum_in_order(terms):
    s = [np.zeros(terms.shape[:-1]) for _ in range(8)]
    for column in range(terms.shape[-1]):
        s[column % 8] = s[column % 8] + terms[..., column]
    return ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]))


def _compute_norms(vectors):
    squares = _sum_in_order(vectors * vectors)
    with np.errstate(over="ignore"):
        magnified = np.sqrt(_sum_in_order((vectors * 2.0**600) ** 2)) / 2.0**600
    return np.where(squares < 2.0**-900, magnified, np.sqrt(squares))


def _compute_distances(X, query, metric, p):
    differences = np.abs(X - query)
    if metric == "euclidean":
        return _compute_norms(differences)
    if metric == "sqeuclidean":
        return _sum_in_order(differences * differences)
    if metric == "manhattan":
        return _sum_in_order(differences)
    if metric == "chebyshev":
        return differences.max(axis=1)
    if metric == "inner_product":
        return _sum_in_order(X * query)
    with np.errstate(invalid="ignore"):
        if metric == "cosine":
            differences = X / _compute_norms(X)[:, None] - query / _compute_norms(query)
            return np.nan_to_num(_sum_in_order(differences * differences) / 2, nan=1.0)
        largest = differences.max(axis=1)
        return np.nan_to_num(largest * _sum_in_order((differences / largest[:, None]) ** p) ** (1 / p))


def distance_matrix(X, queries, metric="euclidean", p=2):
    X, queries = np.asarray(X, np.float64), np.asarray(queries, np.float64)
    return np.array([_compute_distances(X, q, metric, p) for q in queries]).reshape(len(queries), len(X))


def ranking(X, queries, metric="euclidean", p=2):
    """Every row for every query, nearest first. With queries=None each row excludes itself."""
    matrix = distance_matrix(X, X if queries is None else queries, metric, p)
    order = np.argsort(-matrix if metric == "inner_product" else matrix, axis=1, kind="stable")
    if queries is None:
        order = order[order != np.arange(len(X))[:, None]].reshape(len(X), -1)
    return np.take_along_axis(matrix, order, axis=1), order


def search(X, queries, k, metric="euclidean", p=2):
    distances, indices = ranking(X, queries, metric, p)
    return distances[:, :k], indices[:, :k]


def assert_exact(result, X, queries, k, metric="euclidean", p=2):
    """Bit for bit, except that Minkowski may be off by 1e-12 and swap such near ties."""
    distances, indices = result
    assert (distances.dtype, indices.dtype) == (np.float64, np.int64)
    expected_distances, expected_indices = search(X, queries, k, metric, p)
    if metric != "minkowski":
        np.testing.assert_array_equal(indices, expected_indices)
        assert distances.tobytes() == expected_distances.tobytes()
        return
    np.testing.assert_allclose(distances, expected_distances, rtol=1e-12)
    matrix = distance_matrix(X, X if queries is None else queries, metric, p)
    np.testing.assert_allclose(np.take_along_axis(matrix, indices, axis=1), distances, rtol=1e-12)
    assert (np.diff(indices, axis=1)[np.diff(distances, axis=1) == 0] > 0).all()


def assert_exact_radius(result, X, queries, radius, metric="euclidean", p=2):
    all_distances, all_indices = ranking(X, queries, metric, p)
    is_match = all_distances >= radius if metric == "inner_product" else all_distances <= radius
    assert len(result[0]) == len(result[1]) == len(is_match)
    for i, (distances, indices) in enumerate(zip(*result, strict=True)):
        if metric == "minkowski":
            np.testing.assert_allclose(distances, all_distances[i, is_match[i]], rtol=1e-12)
            assert set(indices) == set(all_indices[i, is_match[i]])
        else:
            np.testing.assert_array_equal(distances, all_distances[i, is_match[i]])
            np.testing.assert_array_equal(indices, all_indices[i, is_match[i]])

"""Combining results by (distance, index): the one merge behind blocks, threads, devices and clusters."""

from collections.abc import Sequence

import numpy as np

from .base import KnnResult, RangeResult


def merge_knn_results(parts: Sequence[KnnResult], k: int) -> KnnResult:
    """Select the nearest of several neighbour lists of the same queries. NaN distances come last.

    Parameters
    ----------
    parts : sequence of KnnResult
        In any order, and of any widths.
    k : int

    Returns
    -------
    KnnResult
        The k nearest, or all if there are fewer.
    """
    distances = np.concatenate([part.distances for part in parts], axis=1)
    indices = np.concatenate([part.indices for part in parts], axis=1)
    rows = np.arange(len(distances))[:, None]
    order = distances.argsort(axis=1)[:, : k + 1]
    nearest = distances[rows, order]
    # Sorting on two keys is several times slower, so only queries with a tie or a NaN pay for it.
    has_tie = ~(nearest[:, 1:] > nearest[:, :-1]).all(axis=1)
    if has_tie.any():
        order[has_tie] = np.lexsort((indices[has_tie], distances[has_tie]))[:, : k + 1]
    return KnnResult(np.ascontiguousarray(nearest[:, :k]), indices[rows, order[:, :k]])


def get_query_indices(result: RangeResult) -> np.ndarray:
    """Return the query that each match belongs to.

    Parameters
    ----------
    result : RangeResult

    Returns
    -------
    ndarray of shape (n_matches,)
    """
    return np.repeat(np.arange(len(result.offsets) - 1), np.diff(result.offsets))


def counts_to_offsets(counts: np.ndarray) -> np.ndarray:
    """Compute the prefix sums of match counts.

    Parameters
    ----------
    counts : ndarray of shape (n_queries,)

    Returns
    -------
    ndarray of shape (n_queries + 1,)
    """
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def group_range_results(
    query_indices: np.ndarray, distances: np.ndarray, indices: np.ndarray, query_count: int
) -> RangeResult:
    """Sort (query, distance, index) triples into a result.

    Parameters
    ----------
    query_indices, distances, indices : ndarray of shape (n_matches,)
    query_count : int

    Returns
    -------
    RangeResult
    """
    order = np.lexsort((indices, distances, query_indices))
    offsets = counts_to_offsets(np.bincount(query_indices, minlength=query_count))
    return RangeResult(distances[order], indices[order], offsets)


def select_within_radii(
    query_indices: np.ndarray, distances: np.ndarray, indices: np.ndarray, radii: np.ndarray
) -> RangeResult:
    """Sort the (query, distance, index) triples that are within their query's radius into a result.

    Parameters
    ----------
    query_indices, distances, indices : ndarray of shape (n_candidates,)
    radii : ndarray of shape (n_queries,)

    Returns
    -------
    RangeResult
    """
    is_match = distances <= radii[query_indices]
    return group_range_results(query_indices[is_match], distances[is_match], indices[is_match], len(radii))


def merge_range_results(parts: Sequence[RangeResult]) -> RangeResult:
    """Join the matches of the same queries among different rows.

    Parameters
    ----------
    parts : sequence of RangeResult

    Returns
    -------
    RangeResult
    """
    if len(parts) == 1:
        return parts[0]
    triples = [(get_query_indices(part), part.distances, part.indices) for part in parts]
    query_indices, distances, indices = map(np.concatenate, zip(*triples, strict=True))
    return group_range_results(query_indices, distances, indices, len(parts[0].offsets) - 1)


def concatenate_range_results(parts: Sequence[RangeResult]) -> RangeResult:
    """Join the matches of consecutive batches of queries.

    Parameters
    ----------
    parts : sequence of RangeResult

    Returns
    -------
    RangeResult
    """
    if len(parts) == 1:
        return parts[0]
    return RangeResult(
        np.concatenate([np.empty(0), *(part.distances for part in parts)]),
        np.concatenate([np.empty(0, np.int64), *(part.indices for part in parts)]),
        counts_to_offsets(
            np.concatenate([np.empty(0, np.int64), *(np.diff(part.offsets) for part in parts)])
        ),
    )


def truncate_range_result(result: RangeResult, query_count: int) -> RangeResult:
    """Keep the matches of the leading queries.

    Parameters
    ----------
    result : RangeResult
    query_count : int

    Returns
    -------
    RangeResult
        A copy if anything is dropped, so that the rest can be freed.
    """
    if query_count == len(result.offsets) - 1:
        return result
    end = result.offsets[query_count]
    return RangeResult(
        result.distances[:end].copy(), result.indices[:end].copy(), result.offsets[: query_count + 1]
    )


def exclude_self_from_knn(result: KnnResult, self_indices: np.ndarray) -> KnnResult:
    """Drop each query's own row from k + 1 neighbours, or the last neighbour if its row is not among them.

    Parameters
    ----------
    result : KnnResult
        Modified where a query's own row is not its first neighbour.
    self_indices : ndarray of shape (n_queries,)

    Returns
    -------
    KnnResult
        A view of `result`.
    """
    displaced = np.flatnonzero(result.indices[:, 0] != self_indices)
    is_kept = result.indices[displaced] != self_indices[displaced, None]
    is_kept[:, -1] &= ~is_kept.all(axis=1)
    for array in result:
        array[displaced, 1:] = array[displaced][is_kept].reshape(len(displaced), is_kept.shape[1] - 1)
    return KnnResult(result.distances[:, 1:], result.indices[:, 1:])


def exclude_self_from_range(result: RangeResult, self_indices: np.ndarray) -> RangeResult:
    """Drop each query's own row from its matches.

    Parameters
    ----------
    result : RangeResult
    self_indices : ndarray of shape (n_queries,)

    Returns
    -------
    RangeResult
    """
    query_indices = get_query_indices(result)
    is_kept = result.indices != self_indices[query_indices]
    counts = np.bincount(query_indices[is_kept], minlength=len(self_indices))
    return RangeResult(result.distances[is_kept], result.indices[is_kept], counts_to_offsets(counts))

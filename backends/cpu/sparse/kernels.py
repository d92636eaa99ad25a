"""The compiled loops. They allocate nothing, so each thread passes its own `Workspace`.

For one query, the posting lists of its columns give its overlap with every row. The two norms less twice the
overlap estimate the sum behind the distance, and only rows that the estimate cannot exclude are refined.
"""

import math

import numpy as np

from ...metrics import MAGNIFIER, PARTIAL_SUMS, TINY_SUM, MetricType
from ..jit import compile_inline, compile_kernel
from .layout import CompressedMatrix, SparseVectors, Workspace

EUCLIDEAN, COSINE, MANHATTAN = int(MetricType.EUCLIDEAN), int(MetricType.COSINE), int(MetricType.MANHATTAN)
UNDERFLOW_ERROR = 2.0**-880
_END_COLUMN = 1 << 62


@compile_inline
def _sum_differences(
    a: CompressedMatrix,
    i: int,
    b: CompressedMatrix,
    j: int,
    metric_type: int,
    factor: float,
    sums: np.ndarray,
) -> float:
    """Sum over a[i] - b[j] in the metric's fixed order. A column that is 0 in both would add exactly 0."""
    sums[:] = 0.0
    entry_a, end_a, entry_b, end_b = a.indptr[i], a.indptr[i + 1], b.indptr[j], b.indptr[j + 1]
    while entry_a < end_a or entry_b < end_b:
        # The sentinels make these reads safe, and multiplying by the flags avoids unpredictable branches.
        column_a = np.int64(a.indices[entry_a]) if entry_a < end_a else _END_COLUMN
        column_b = np.int64(b.indices[entry_b]) if entry_b < end_b else _END_COLUMN
        in_a, in_b = column_a <= column_b, column_b <= column_a
        difference = (a.data[entry_a] * in_a - b.data[entry_b] * in_b) * factor
        sums[min(column_a, column_b) & (PARTIAL_SUMS - 1)] += (
            abs(difference) if metric_type == MANHATTAN else difference * difference
        )
        entry_a += np.uint64(in_a)
        entry_b += np.uint64(in_b)
    return ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]))


@compile_inline
def _compute_distance(
    a: CompressedMatrix, i: int, b: CompressedMatrix, j: int, metric_type: int, sums: np.ndarray
) -> float:
    if metric_type == COSINE and (a.indptr[i] == a.indptr[i + 1] or b.indptr[j] == b.indptr[j + 1]):
        return 1.0
    total = _sum_differences(a, i, b, j, metric_type, 1.0, sums)
    if metric_type != EUCLIDEAN:
        return total * 0.5 if metric_type == COSINE else total
    if total < TINY_SUM:
        return math.sqrt(_sum_differences(a, i, b, j, metric_type, MAGNIFIER, sums)) / MAGNIFIER
    return math.sqrt(total)


@compile_kernel
def compute_norms(
    matrix: CompressedMatrix, origin: CompressedMatrix, metric_type: int, sums: np.ndarray, out: np.ndarray
) -> None:
    for row in range(len(out)):
        out[row] = _compute_distance(matrix, row, origin, 0, metric_type, sums)


@compile_inline
def _accumulate_overlaps(
    postings: CompressedMatrix,
    queries: CompressedMatrix,
    posting_ids: np.ndarray,
    query: int,
    metric_type: int,
    overlaps: np.ndarray,
) -> None:
    """Add to each row half of what its columns in common with the query subtract from the two norms."""
    rows, values = postings.indices, postings.data
    for entry in range(queries.indptr[query], queries.indptr[query + 1]):
        value, posting_id = queries.data[entry], posting_ids[entry]
        start, stop = postings.indptr[posting_id], postings.indptr[posting_id + 1]
        if metric_type == MANHATTAN:
            sign, magnitude = math.copysign(1.0, value), abs(value)
            for posting in range(start, stop):
                overlaps[rows[posting]] += max(0.0, min(magnitude, values[posting] * sign))
        else:
            for posting in range(start, stop):
                overlaps[rows[posting]] += value * values[posting]


@compile_inline
def _replace_heap_top(keys: np.ndarray, ids: np.ndarray, count: int, key: float, row: int) -> None:
    """Replace the root of a max-heap of `count` entries, ordered by (key, id)."""
    parent = 0
    while 2 * parent + 1 < count:
        child = 2 * parent + 1
        if child + 1 < count and (keys[child + 1], ids[child + 1]) > (keys[child], ids[child]):
            child += 1
        if (keys[child], ids[child]) <= (key, row):
            break
        keys[parent], ids[parent] = keys[child], ids[child]
        parent = child
    keys[parent], ids[parent] = key, row


@compile_inline
def _collect_candidates(
    row_norms: np.ndarray,
    query_norm: float,
    margin: float,
    threshold: float,
    workspace: Workspace,
    keys: np.ndarray,
    ids: np.ndarray,
) -> tuple[int, float]:
    """List the rows whose sum may be within `threshold`. Return their count and the final threshold.

    If the heap (`keys`, `ids`) has k > 0 entries, the threshold falls to the k-th smallest upper bound.
    """
    overlaps, count, k = workspace.overlaps, 0, len(keys)
    for row in range(len(row_norms)):
        norm_sum = row_norms[row] + query_norm
        lower_bound = norm_sum * (1.0 - margin) - 2.0 * overlaps[row] - UNDERFLOW_ERROR
        if lower_bound <= threshold:
            workspace.candidates[count], workspace.lower_bounds[count] = row, lower_bound
            count += 1
            upper_bound = norm_sum * (1.0 + margin) - 2.0 * overlaps[row] + UNDERFLOW_ERROR
            if k and upper_bound < threshold:
                _replace_heap_top(keys, ids, k, upper_bound, row)
                threshold = keys[0]
        overlaps[row] = 0.0
    return count, threshold


@compile_kernel
def search_knn(
    rows: SparseVectors,
    postings: CompressedMatrix,
    queries: SparseVectors,
    posting_ids: np.ndarray,
    metric_type: int,
    margin: float,
    first_query: int,
    workspace: Workspace,
    distances: np.ndarray,
    indices: np.ndarray,
) -> None:
    """Fill `distances` and `indices` for the queries from `first_query` on."""
    k = distances.shape[1]
    for offset in range(len(distances)):
        query, keys, ids = first_query + offset, distances[offset], indices[offset]
        _accumulate_overlaps(postings, queries.matrix, posting_ids, query, metric_type, workspace.overlaps)
        keys[:] = np.inf
        ids[:] = 0
        count, threshold = _collect_candidates(
            rows.norms, queries.norms[query], margin, np.inf, workspace, keys, ids
        )
        keys[:] = np.inf
        for candidate in range(count):
            if workspace.lower_bounds[candidate] <= threshold:
                row = workspace.candidates[candidate]
                distance = _compute_distance(
                    queries.matrix, query, rows.matrix, row, metric_type, workspace.partial_sums
                )
                if distance < keys[0]:  # rows ascend, so a tie keeps the earlier row
                    _replace_heap_top(keys, ids, k, distance, row)
                    if keys[0] == 0.0:
                        break
        for last in range(k - 1, 0, -1):  # heapsort
            key, row = keys[last], ids[last]
            keys[last], ids[last] = keys[0], ids[0]
            _replace_heap_top(keys, ids, last, key, row)


@compile_kernel
def search_range(
    rows: SparseVectors,
    postings: CompressedMatrix,
    queries: SparseVectors,
    posting_ids: np.ndarray,
    metric_type: int,
    margin: float,
    first_query: int,
    workspace: Workspace,
    radii: np.ndarray,
    counts: np.ndarray,
    distances: np.ndarray,
    indices: np.ndarray,
) -> int:
    """Append the matches of the queries from `first_query` on while they fit. Return how many did."""
    match_count = 0
    for offset in range(len(radii)):
        if match_count + len(rows.norms) > len(distances):
            return offset
        query, radius, first_match = first_query + offset, radii[offset], match_count
        threshold = (
            radius * radius if metric_type == EUCLIDEAN else 2.0 * radius if metric_type == COSINE else radius
        )
        _accumulate_overlaps(postings, queries.matrix, posting_ids, query, metric_type, workspace.overlaps)
        count, _ = _collect_candidates(
            rows.norms, queries.norms[query], margin, threshold, workspace, distances[:0], indices[:0]
        )
        for row in workspace.candidates[:count]:
            distance = _compute_distance(
                queries.matrix, query, rows.matrix, row, metric_type, workspace.partial_sums
            )
            if distance <= radius:
                distances[match_count], indices[match_count] = distance, row
                match_count += 1
        counts[offset] = match_count - first_match
    return len(radii)

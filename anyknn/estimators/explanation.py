"""The neighbours, votes and feature contributions behind predictions."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from ..backends.metrics import compute_feature_contributions
from ..core.arrays import Array, to_numpy
from ..core.memory import check_result_fits, parse_limit
from ..preprocessing.arrays import take_rows

_MAX_PRINTED_QUERIES, _MAX_PRINTED_NEIGHBORS, _MAX_PRINTED_FEATURES = 10, 20, 3
_CONTRIBUTION_BYTES = 5 * 8  # one float64 and its temporaries


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """The result of `explain`. Print it, index it by query, or call `to_frame`.

    Parameters
    ----------
    queries : ndarray of shape (n_queries,)
        Each query's row index in X.
    predictions : ndarray
        As from `predict`.
    votes : list of dict, or None for a regressor
        For each query, the total vote of each class among its neighbours, highest first.
    indices, labels, distances, weights : ndarrays of shape (n_queries, k)
        The neighbours' row indices, labels or targets, distances and vote weights, nearest first.
    shares : ndarray of shape (n_queries, k, n_features), or None
        Each feature's contribution to the distance as a fraction, after scaling and weighting. For sparse
        rows, a CSR array of shape (n_queries * k, n_features). None if the metric is not a sum over features.
    feature_names : ndarray or None
        The column names seen by `fit`.
    """

    queries: np.ndarray
    predictions: np.ndarray
    votes: list[dict[Any, float]] | None
    indices: np.ndarray
    labels: np.ndarray
    distances: np.ndarray
    weights: np.ndarray
    shares: Array | None
    feature_names: np.ndarray | None

    def __len__(self) -> int:
        return len(self.queries)

    def __getitem__(self, key: int | slice | Array) -> "Explanation":
        rows, k = np.atleast_1d(np.arange(len(self))[key]), self.indices.shape[1]
        names = ("queries", "predictions", "indices", "labels", "distances", "weights")
        fields = {name: getattr(self, name)[rows] for name in names}
        if self.shares is not None:
            pairs = (rows[:, None] * k + np.arange(k)).ravel()
            fields["shares"] = self.shares[pairs if sparse.issparse(self.shares) else rows]
        return replace(self, votes=self.votes and [self.votes[row] for row in rows], **fields)

    def to_frame(self) -> Any:
        """Convert to a table.

        Returns
        -------
        pandas.DataFrame
            A row per query and neighbour. The column `votes` is the total of the neighbour's class.
        """
        import pandas as pd

        query_count, k = self.indices.shape
        columns = {"query": self.queries.repeat(k)}
        columns |= _split_outputs("prediction", self.predictions.repeat(k, axis=0))
        columns |= {"rank": np.tile(np.arange(1, k + 1), query_count), "index": self.indices.ravel()}
        columns |= _split_outputs("label", self.labels.reshape(query_count * k, *self.labels.shape[2:]))
        columns |= {"distance": self.distances.ravel(), "weight": self.weights.ravel()}
        if self.votes is not None:
            pairs = zip(self.votes, self.labels.tolist(), strict=True)
            columns["votes"] = np.array([votes[label] for votes, labels in pairs for label in labels], float)
        frame = pd.DataFrame(columns)
        if self.shares is None:
            return frame
        shares = self._flatten_shares()
        is_sparse = sparse.issparse(shares)
        features = np.unique(shares.indices) if is_sparse else np.arange(shares.shape[1])  # no empty columns
        names = [f"share_{self._get_feature_name(column)}" for column in features]
        if not is_sparse:
            return frame.join(pd.DataFrame(shares, columns=names))
        return frame.join(pd.DataFrame.sparse.from_spmatrix(shares[:, features], columns=names).fillna(0.0))

    def __repr__(self) -> str:
        blocks = [self._format_query(query) for query in range(min(len(self), _MAX_PRINTED_QUERIES))]
        if (omitted_count := len(self) - _MAX_PRINTED_QUERIES) > 0:
            blocks.append(f"... and {omitted_count} more queries; index this or call to_frame()")
        return "\n\n".join(blocks) or "no queries"

    def _format_query(self, query: int) -> str:
        title = f"query {self.queries[query]}: {_format_value(self.predictions[query])}"
        if self.votes is not None:
            title += (
                f" (votes: {', '.join(f'{name} {vote:.4g}' for name, vote in self.votes[query].items())})"
            )
        k, arrays = self.indices.shape[1], (self.indices, self.labels, self.distances, self.weights)
        table = [["index", "label", "distance", "weight", "" if self.shares is None else "largest shares"]]
        for rank in range(min(k, _MAX_PRINTED_NEIGHBORS)):
            cells = [_format_value(array[query, rank]) for array in arrays]
            table.append([*cells, self._format_largest_shares(query * k + rank)])
        widths = [*(max(len(row[column]) for row in table) for column in range(len(arrays))), 0]
        lines = [title, *("  " + "  ".join(map(str.rjust, row, widths)).rstrip() for row in table)]
        if k > _MAX_PRINTED_NEIGHBORS:
            lines.append(f"  ... and {k - _MAX_PRINTED_NEIGHBORS} more")
        return "\n".join(lines)

    def _flatten_shares(self) -> Any:
        shares: Any = self.shares
        return shares if sparse.issparse(shares) else shares.reshape(-1, shares.shape[2])

    def _format_largest_shares(self, pair: int) -> str:
        if self.shares is None:
            return ""
        row = sparse.csr_array(self._flatten_shares()[[pair]])
        order = np.argsort(-row.data, kind="stable")[:_MAX_PRINTED_FEATURES]
        entries = zip(row.indices[order], row.data[order], strict=True)
        return ", ".join(
            f"{self._get_feature_name(column)} {value:.0%}" for column, value in entries if value
        )

    def _get_feature_name(self, column: int) -> str:
        return f"x{column}" if self.feature_names is None else self.feature_names[column]


def _format_value(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"[{', '.join(map(_format_value, value))}]"
    return f"{value:.6g}" if isinstance(value, np.floating) else str(value)


def _split_outputs(name: str, values: np.ndarray) -> dict[str, np.ndarray]:
    return (
        {name: values} if values.ndim == 1 else {f"{name}_{i}": column for i, column in enumerate(values.T)}
    )


def sum_votes_by_label(labels: list[Any], weights: list[float]) -> dict[Any, float]:
    totals: dict[Any, float] = {}
    for label, weight in zip(labels, weights, strict=True):
        totals[label] = totals.get(label, 0.0) + weight
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def search_for_explanation(model: Any, X: Array | None) -> dict[str, Any]:
    """Return the fields of an `Explanation` that do not depend on the targets."""
    queries = model._check_queries(X)
    k, query_count, rows = model._check_k(None, queries), model._count_queries(queries), model._fit_X
    has_features = not model._metric.is_precomputed
    if has_features and not sparse.issparse(rows):
        size = _CONTRIBUTION_BYTES * query_count * k * rows.shape[1]
        check_result_fits(size, parse_limit(model.memory_limit), "explain fewer queries at a time")
    distances, indices = map(to_numpy, model._search_knn(queries, k))
    query_indices, shares = np.arange(query_count), None

    def take_scaled(source: Array, row_indices: np.ndarray) -> Array:
        selected: Array = take_rows(source, row_indices)
        selected = selected if sparse.issparse(selected) else to_numpy(selected)
        if sparse.issparse(rows):
            return model._scale_rows(sparse.csr_array(selected.astype(np.float64)))
        return model._scale_rows(selected.toarray() if sparse.issparse(selected) else selected)

    if has_features and query_count:
        repeated_queries = take_scaled(rows if queries is None else queries, query_indices.repeat(k))
        neighbors = take_scaled(rows, indices.ravel())
        shares = compute_feature_contributions(model._get_index().metric, repeated_queries, neighbors)
    return {
        "queries": query_indices,
        "indices": indices,
        "distances": distances,
        "shares": shares.reshape(query_count, k, -1) if isinstance(shares, np.ndarray) else shares,
        "feature_names": getattr(model, "feature_names_in_", None),
    }

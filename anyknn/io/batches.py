"""Batches of validated rows, with slicing and concatenation."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..backends.metrics import is_sparse
from .source import BATCH_BYTES


class Batch(NamedTuple):
    features: Any
    """The rows that are not skipped, as a NumPy or CSR array."""
    labels: pa.Array | None
    """Their labels, unconverted; float64 for regression."""
    ids: pa.Array | None
    """The ids of all the rows, skipped ones included."""
    keep_mask: np.ndarray | None
    """Whether each row is in `features`; None if all are."""
    first_row: int
    fraction_read: float

    @property
    def n_rows(self) -> int:
        return (self.features if self.keep_mask is None else self.keep_mask).shape[0]

    @property
    def row_numbers(self) -> np.ndarray:
        """The input row index of each row of `features`."""
        return self.first_row + np.flatnonzero(self.mask)

    @property
    def mask(self) -> np.ndarray:
        return np.ones(self.n_rows, bool) if self.keep_mask is None else self.keep_mask

    def slice_rows(self, row_slice: slice) -> "Batch":
        kept_slice, keep_mask = row_slice, self.keep_mask
        if keep_mask is not None:
            kept_slice = slice(
                int(keep_mask[: row_slice.start].sum()), int(keep_mask[: row_slice.stop].sum())
            )
            keep_mask = keep_mask[row_slice]
        labels = None if self.labels is None else self.labels[kept_slice]
        ids = None if self.ids is None else self.ids[row_slice]
        first_row = self.first_row + row_slice.start
        return Batch(self.features[kept_slice], labels, ids, keep_mask, first_row, self.fraction_read)


def coalesce_batches(batches: Iterable[Batch], min_rows: int) -> Iterator[Batch]:
    """Concatenate consecutive dense batches until they reach `min_rows` or `BATCH_BYTES`."""
    pending: list[Batch] = []
    n_rows = n_bytes = 0
    for batch in batches:
        if pending and _get_column_types(batch) != _get_column_types(pending[0]):
            yield _concatenate_batches(pending)
            pending, n_rows, n_bytes = [], 0, 0
        pending.append(batch)
        n_rows += batch.n_rows
        n_bytes += BATCH_BYTES if is_sparse(batch.features) else batch.features.nbytes
        if n_rows >= min_rows or n_bytes >= BATCH_BYTES:
            yield _concatenate_batches(pending)
            pending, n_rows, n_bytes = [], 0, 0
    if pending:
        yield _concatenate_batches(pending)


def _get_column_types(batch: Batch) -> list[Any]:
    raw_types = [column.type for column in (batch.labels, batch.ids) if column is not None]
    return [is_sparse(batch.features), *raw_types]


def _concatenate_batches(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    features, labels, ids, keep_masks, first_rows, fractions_read = zip(*batches, strict=True)
    has_skipped_rows = any(mask is not None for mask in keep_masks)
    return Batch(
        np.concatenate(features),
        None if labels[0] is None else pa.concat_arrays(labels),
        None if ids[0] is None else pa.concat_arrays(ids),
        np.concatenate([batch.mask for batch in batches]) if has_skipped_rows else None,
        first_rows[0],
        fractions_read[-1],
    )

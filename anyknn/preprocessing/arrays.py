"""Row operations that work alike on NumPy, SciPy sparse and array API arrays."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import issparse, vstack

from ..core.arrays import Array, convert_like, get_namespace, hide_memmap
from ..core.segments import append_geometric

# PyTorch has no indexing kernels for these unsigned types.
_TORCH_SIGNED_DTYPES = {f"torch.uint{bits}": f"int{bits}" for bits in (16, 32, 64)}


def has_array_namespace(data: Array) -> bool:
    """Return whether `data` has array API functions other than NumPy's, and so stays on its device."""
    return get_namespace(data) is not np


def gather(values: Array, indices: Array) -> Array:
    """Return `values[indices]`, which the array API standard defines only for 1-D indices."""
    if isinstance(values, np.ndarray):
        return values.take(indices, axis=0)
    xp = get_namespace(values)
    if str(values.dtype) in _TORCH_SIGNED_DTYPES:
        signed = values.view(getattr(xp, _TORCH_SIGNED_DTYPES[str(values.dtype)]))
        return gather(signed, indices).view(values.dtype)
    if indices.dtype == xp.int8:  # class codes, which PyTorch rejects as indices
        indices = xp.astype(indices, xp.int32)
    return xp.reshape(xp.take(values, xp.reshape(indices, (-1,)), axis=0), indices.shape + values.shape[1:])


def take_rows(rows: Array, indices: np.ndarray) -> Array:
    """Return the rows at the host array `indices`, on the device of `rows`."""
    if has_array_namespace(rows):
        return gather(rows, convert_like(indices, rows))
    return rows.tocsr()[indices] if issparse(rows) else rows[indices]


def concatenate_rows(chunks: Sequence[Array]) -> Array:
    """Return the rows of all chunks, in the array type of the first. A single chunk is not copied."""
    if len(chunks) == 1:
        return chunks[0]
    if issparse(chunks[0]):
        return vstack(chunks, format="csr")
    return get_namespace(chunks[0]).concat(list(chunks), axis=0)


class ChunkedArray:
    """An immutable array whose `append` copies each row O(log n) times in total."""

    def __init__(self, *chunks: Array) -> None:
        self._chunks = chunks
        self._pickled_chunks: tuple[Array, ...] | None = None
        self._device_copies: dict[tuple[type, str], Array] = {}

    def __reduce__(self) -> tuple[type, tuple[Array, ...]]:
        # Cached because joblib shares one dump among its tasks only if they pickle the same array object.
        self._pickled_chunks = self._pickled_chunks or tuple(map(hide_memmap, self._chunks))
        return ChunkedArray, self._pickled_chunks  # device copies belong to one process

    @property
    def first_chunk(self) -> Array:
        return self._chunks[0]

    @property
    def values(self) -> Array:
        """All rows as one array. The chunks are concatenated on first access."""
        if len(self._chunks) > 1:
            self._chunks, self._pickled_chunks = (concatenate_rows(self._chunks),), None
        return self._chunks[0]

    def append(self, rows: Array) -> "ChunkedArray":
        chunks = append_geometric(
            self._chunks, rows, lambda chunk: chunk.shape[0], lambda *pair: concatenate_rows(pair)
        )
        return ChunkedArray(*chunks)

    def gather(self, indices: Array) -> Array:
        """Return the rows at `indices`, on their device. The array is copied to each device once."""
        if isinstance(indices, np.ndarray):
            return self.values.take(indices, axis=0)
        return gather(self.get_device_copy(indices), indices)

    def get_device_copy(self, template: Array) -> Array:
        """Return all rows in the library and on the device of `template`."""
        device_key = (type(template), str(template.device))
        if device_key not in self._device_copies:
            self._device_copies[device_key] = convert_like(self.values, template)
        return self._device_copies[device_key]

"""Memory-mapped files: when to map one, detecting that it changed, and spilling an array to one."""

import mmap
import os
import weakref
from collections.abc import Iterable
from typing import Any, BinaryIO, cast

import numpy as np

from ..backends.runtime.resources import get_available_memory
from .arrays import hide_memmap
from .memory import format_size

MAX_READ_BYTES = 256 << 20
"""The size above which `read_or_map` maps a file, however much memory is free."""
CAN_REPLACE_MAPPED_FILE = os.name != "nt"
_HEADER_BYTES = 64
_GUARD_ATTRIBUTE = "_anyknn_guard"


class FileGuard:
    """Detects in-place writes to a mapped file, which change the mapped values or cause SIGBUS.

    It holds a descriptor, so renaming, unlinking or atomically replacing the path is not a change.

    Parameters
    ----------
    file : binary file
    mapped : numpy.memmap
    """

    def __init__(self, file: BinaryIO, mapped: np.memmap) -> None:
        self._path, self._descriptor = file.name, os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._buffer = cast(mmap.mmap, mapped.base)
        self._signature, self._header = self._get_signature(), self._buffer[:_HEADER_BYTES]

    def _get_signature(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def check_unchanged(self) -> None:
        """Raise ValueError if the file was modified since it was mapped."""
        # A model file's header holds its checksum, which exposes a copy that preserves size and mtime.
        if self._get_signature() != self._signature or self._buffer[:_HEADER_BYTES] != self._header:
            raise ValueError(
                f"{self._path} was modified in place while memory-mapped; load it again. To update a file "
                "that is in use, write a new file and rename it over the old one, as anyknn.save does"
            )


def _find_memmap(array: Any) -> np.memmap | None:
    """Return the `np.memmap` that owns the memory of `array`, or None."""
    while array is not None:
        base = getattr(array, "base", getattr(array, "owner", None))  # `hide_memmap` sets `owner`
        if isinstance(array, np.memmap) and isinstance(base, mmap.mmap):
            return array
        array = base
    return None


def find_guards(arrays: Iterable[Any]) -> frozenset[FileGuard]:
    """Return the guards of the files that this module mapped and that back any of `arrays`.

    Parameters
    ----------
    arrays : iterable
        Items that are not NumPy arrays are ignored.

    Returns
    -------
    frozenset of FileGuard
    """
    memmaps = (_find_memmap(array) for array in arrays if isinstance(array, np.ndarray))
    guards = (getattr(mapped, _GUARD_ATTRIBUTE, None) for mapped in memmaps)
    return frozenset(guard for guard in guards if guard is not None)


def map_npy_file(path: str | os.PathLike[str]) -> np.ndarray:
    """Map a .npy file read-only, with a guard.

    Parameters
    ----------
    path : str or path-like

    Returns
    -------
    numpy.memmap
    """
    with open(path, "rb") as file:
        mapped = np.load(path, mmap_mode="r")
        if isinstance(mapped, np.memmap):
            setattr(mapped, _GUARD_ATTRIBUTE, FileGuard(file, mapped))
    return mapped


def read_or_map(file: BinaryIO, memory_limit: int | None) -> np.ndarray:
    """Return the read-only bytes of `file`: in memory if it is small, otherwise mapped with a guard.

    Parameters
    ----------
    file : binary file
    memory_limit : int or None

    Returns
    -------
    ndarray of uint8
    """
    file.seek(0)
    if os.fstat(file.fileno()).st_size <= min(MAX_READ_BYTES, (memory_limit or get_available_memory()) // 4):
        data = np.fromfile(file, np.uint8)
        data.flags.writeable = False
        return data
    if not CAN_REPLACE_MAPPED_FILE:
        import shutil
        import tempfile

        with tempfile.TemporaryFile() as private_copy:
            shutil.copyfileobj(file, private_copy)
            private_copy.flush()
            return hide_memmap(np.memmap(private_copy, np.uint8, "r"))
    mapped = np.memmap(file, np.uint8, "r")
    setattr(mapped, _GUARD_ATTRIBUTE, FileGuard(file, mapped))
    return hide_memmap(mapped)


def spill_to_disk(blocks: Iterable[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Write C-contiguous float64 blocks to a temporary file, and map it as an array of `shape`.

    The file is filled before it is mapped: on a full disk `write` raises, while a store to a map is SIGBUS.

    Parameters
    ----------
    blocks : iterable of ndarray
    shape : tuple of int

    Returns
    -------
    numpy.memmap
    """
    import tempfile  # with its dependencies, several milliseconds that most searches do not need

    try:
        with tempfile.TemporaryFile() as file:
            for block in blocks:
                file.write(block.data)
            file.flush()
            return np.memmap(file, np.float64, "r+", shape=shape)
    except OSError as error:
        raise OSError(
            error.errno,
            f"cannot write {format_size(8.0 * np.prod(shape))} to the temporary directory "
            f"{tempfile.gettempdir()}: {error.strerror}; free space, set TMPDIR or raise memory_limit",
        ) from error

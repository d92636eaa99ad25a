"""The model file's bytes: a fixed preamble, aligned arrays, and a JSON index. See docs/model-file.md."""

import json
import math
import os
import struct
import zlib
from collections.abc import Collection
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..backends.runtime.threads import split_range
from ..core.mappings import read_or_map
from .atomic import PathLike, open_atomic

MAGIC = b"\x89ANYKNN\n"
VERSION = 1
ALIGNMENT = 64
_PREAMBLE = struct.Struct("<8sIIQQ")  # magic, version, checksum, size of the file, offset of the index
_BLOCK_BYTES = 4 << 20
_STORED_KINDS = "buifmMS"


def write_container(path: PathLike, content: dict[str, Any]) -> None:
    """Store nested lists, dicts, plain values and arrays."""
    with open_atomic(path) as file:
        file.write(bytes(_PREAMBLE.size))
        encoder = _Encoder(file)
        index = json.dumps({key: encoder.encode(value) for key, value in content.items()}, allow_nan=False)
        offset = file.tell()
        encoder.append(zlib.compress(index.encode()))
        size = file.tell()
        file.seek(0)
        file.write(_PREAMBLE.pack(MAGIC, VERSION, encoder.checksum, size, offset))


def read_container(
    path: PathLike, verify: bool = True, memory_limit: int | None = None, mapped_keys: Collection[str] = ()
) -> dict[str, Any]:
    """Return the content that `write_container` stored.

    If the file is too large to read into memory, the arrays under `mapped_keys` are views of a memory map.
    """
    with open(path, "rb") as file:
        preamble, file_size = file.read(_PREAMBLE.size), os.fstat(file.fileno()).st_size
        if not preamble or not MAGIC.startswith(preamble[: len(MAGIC)]):
            raise ValueError(f"{path} is {'not an anyknn model file' if preamble else 'empty'}")
        if len(preamble) < _PREAMBLE.size:
            raise ValueError(f"{path} is truncated: it has only {file_size} bytes")
        _, version, checksum, size, offset = _PREAMBLE.unpack(preamble)
        if version > VERSION:
            raise ValueError(
                f"{path} has format version {version}, newer than this anyknn's {VERSION}; upgrade anyknn"
            )
        if file_size < size:
            raise ValueError(f"{path} is truncated: it has {file_size:,} of its {size:,} bytes")
        data = read_or_map(file, memory_limit)
    is_intact = len(data) == size and version >= 1 and offset < size
    if not is_intact or (verify and zlib.crc32(data[_PREAMBLE.size :].data) != checksum):
        raise ValueError(f"{path} is damaged: its contents do not match its size and checksum")
    try:
        index = json.loads(zlib.decompress(data[offset:].data))
        return {key: _decode(value, data, copy=key not in mapped_keys) for key, value in index.items()}
    except (ValueError, TypeError, KeyError, AttributeError, zlib.error) as error:
        raise ValueError(f"{path} is damaged: {error}") from None


class _Encoder:
    def __init__(self, file: BinaryIO) -> None:
        self.file, self.checksum = file, 0

    def append(self, data: Any) -> None:
        self.checksum = zlib.crc32(data, self.checksum)
        self.file.write(data)

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, list | tuple | range):
            return [self.encode(item) for item in value]
        if isinstance(value, dict):
            return {"pairs": [self.encode(pair) for pair in value.items()]}
        if isinstance(value, np.ndarray):
            return self._encode_strings(value) if value.dtype.kind in "UOT" else self._encode_array(value)
        raise TypeError(f"a {type(value).__name__} cannot be stored without pickle")

    def _encode_array(self, array: np.ndarray) -> dict[str, Any]:
        if array.dtype.kind not in _STORED_KINDS:
            raise TypeError(f"an array of {array.dtype} cannot be stored")
        # Long double differs between processors, and a search rounds it to float64 anyway.
        is_long_double = array.dtype.kind == "f" and array.itemsize > 8
        dtype = np.dtype("<f8") if is_long_double else array.dtype.newbyteorder("<")
        self.append(bytes(-self.file.tell() % ALIGNMENT))
        entry = {"dtype": dtype.str, "shape": array.shape, "offset": self.file.tell()}
        rows = np.atleast_1d(array)
        for block in split_range(len(rows), _BLOCK_BYTES // max(1, rows[:1].nbytes)):
            self.append(np.ascontiguousarray(rows[block], dtype).reshape(-1).view(np.uint8))
        return entry

    def _encode_strings(self, array: np.ndarray) -> dict[str, Any]:
        items = array.ravel().astype(object, copy=False)
        if set(map(type, items)) - {str, np.str_}:
            return {"objects": self.encode(array.tolist())}
        text = pa.array(items, pa.large_string())
        lengths = pc.binary_length(text).to_numpy()
        return {
            "utf8": self._encode_array(np.frombuffer(text.buffers()[2], np.uint8, lengths.sum())),
            "lengths": self._encode_array(lengths.astype(np.min_scalar_type(lengths.max(initial=0)))),
            "shape": array.shape,
            "fixed": array.dtype.kind == "U",
        }


def _decode(value: Any, data: np.ndarray, copy: bool = False) -> Any:
    if isinstance(value, list):
        return [_decode(item, data, copy) for item in value]
    if not isinstance(value, dict):
        return value
    if "float" in value:
        return float(value["float"])
    if "pairs" in value:
        return dict(_decode(value["pairs"], data, copy))
    if "objects" in value:
        return np.array(_decode(value["objects"], data, copy), object)
    if "utf8" in value:
        offsets = np.concatenate([[0], np.cumsum(_decode(value["lengths"], data), dtype=np.int64)])
        buffers = pa.py_buffer(offsets), pa.py_buffer(_decode(value["utf8"], data))
        text = pa.LargeStringArray.from_buffers(len(offsets) - 1, *buffers)
        text.validate(full=True)
        items = text.to_numpy(zero_copy_only=False).reshape(value["shape"])
        return items.astype(str) if value["fixed"] else items
    dtype = np.dtype(value["dtype"])
    if dtype.kind not in _STORED_KINDS:
        raise ValueError(f"it holds an array of {dtype}")
    size = math.prod(value["shape"]) * dtype.itemsize
    array = data[value["offset"] :][:size].view(dtype).reshape(value["shape"])
    return array.copy() if copy else array

"""File discovery and format detection."""

import glob
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from .atomic import PathLike
from .columns import Schema
from .npy import NumpySource
from .parquet import ParquetSource
from .source import Fragment, ReadOptions, Source
from .sparse import SparseSource, is_sparse_archive
from .text import TextSource

_TEXT_SUFFIXES = ("", ".csv", ".tsv", ".gz")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_ARRAY_IN_ARCHIVE = re.compile(r"(.*\.npz):(.+)")


def expand_paths(names: Sequence[PathLike]) -> list[str]:
    """Expand directories and glob patterns into file paths, each in natural sort order."""
    files = []
    for name in [os.fspath(name) for name in names]:
        if os.path.isdir(name):
            paths = _discover_files(name)
        elif name == "-" or os.path.exists(strip_array_selector(name)):
            paths = [name]
        else:
            paths = glob.glob(name, recursive=True)
        if not paths:
            raise ValueError(f"{name} contains no tables" if os.path.isdir(name) else f"{name}: no such file")
        files += sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path))
    return files


def _discover_files(directory: str) -> list[str]:
    """Return the tables among the files that `pyarrow.dataset` finds below `directory`."""
    from pyarrow.dataset import dataset  # slow to import

    root = Path(directory).resolve()
    files: list[str] = []
    for path in dataset(root, pa.schema([])).files:  # given a schema, Arrow opens no file
        relative_path = Path(path).relative_to(root)
        file = Fragment(os.path.join(directory, relative_path))
        # Keys stay text: Arrow's type inference would turn 007 into 7.
        pairs = (map(unquote, part.split("=", 1)) for part in relative_path.parent.parts if "=" in part)
        file.partition_keys = {key: None if value == _HIVE_NULL else value for key, value in pairs}
        if Path(file).suffix.lower() in _TEXT_SUFFIXES or detect_format(file) is not TextSource:
            files.append(file)
    return files


def strip_array_selector(name: str) -> str:
    """Return the path without an array selector: data.npz for data.npz:X_test."""
    match = _ARRAY_IN_ARCHIVE.fullmatch(name)
    return match[1] if match else name


def get_input_paths(files: Sequence[str]) -> list[str]:
    """Return the paths that reading `files` opens."""
    return ["/dev/stdin" if name == "-" else strip_array_selector(name) for name in files]


def read_magic(name: str) -> bytes:
    """Return a file's first bytes, or none for a pipe, which cannot be rewound."""
    if not os.path.isfile(name):
        return b""
    with open(name, "rb") as file:
        return file.read(8)


def detect_format(name: str) -> type[Source]:
    path = strip_array_selector(name)
    magic, suffix = read_magic(path), Path(path).suffix.lower()
    if magic.startswith(b"PAR1") or suffix in (".parquet", ".pq"):
        return ParquetSource
    return NumpySource if magic.startswith(b"\x93NUMPY") or suffix in (".npy", ".npz") else TextSource


def open_source(
    name: str,
    options: ReadOptions,
    expected_names: Collection[str] = (),
    is_training: bool = False,
    label: str | None = None,
    schema: Schema | None = None,
    keeps_sparse: bool = False,
) -> Source:
    """`expected_names` and `schema` give column names that identify a header. `label` may be a .npy file."""
    path, source_type = strip_array_selector(name), detect_format(name)
    if source_type is ParquetSource:
        return ParquetSource(path)
    if source_type is NumpySource:
        if path == name and is_sparse_archive(path):
            return SparseSource(path, keeps_sparse)
        label_file = label if label and label.endswith(".npy") else None
        return NumpySource(path, name[len(path) + 1 :] or None, is_training, label_file)
    if read_magic(path).startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError(f"{name} is a workbook or a zip archive; save the table as CSV or Parquet")
    return TextSource(name, options, expected_names, schema)

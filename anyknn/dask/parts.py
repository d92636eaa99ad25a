"""The worker tasks of `anyknn predict --scheduler`: each reads some row groups and writes one part."""

import hashlib
import threading
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import pyarrow.parquet as pq

from ..io.model_file import load
from ..io.parquet import ParquetSource
from ..io.predict import Predictor, predict_file
from ..io.source import Fragment
from .inputs import get_file_signature
from .tasks import get_worker_memory_limit

_load_lock = threading.Lock()


class Job(NamedTuple):
    model: Path
    model_digest: str
    runtime_options: dict[str, Any]
    """The keywords of `anyknn.load`."""
    options: dict[str, Any]
    """The keywords of `predict_file`."""


class FileInfo(NamedTuple):
    digest: str
    row_group_sizes: list[int]
    id_column: str


class Part(NamedTuple):
    fragment: Fragment
    """Consecutive row groups of one file."""
    row_count: int


def compute_digest(path: str | Path) -> str:
    """Hash the contents, since a different file can have the same size and timestamp."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def inspect_file(file: str, job: Job) -> FileInfo:
    """Check a file's columns against the model, and describe it."""
    ParquetSource(file)  # refuses any other format
    reader = _get_predictor(job, get_file_signature(job.model)).open_reader(
        [file], job.options["reading"], id=job.options.get("id")
    )
    ids, metadata = reader.make_empty_ids(), pq.read_metadata(file)
    row_counts = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
    return FileInfo(
        compute_digest(file), row_counts, "no id" if ids is None else f"the id {reader.id_name} ({ids.type})"
    )


def split_into_parts(file: str, row_group_sizes: list[int], min_rows: int) -> Iterator[Part]:
    """Yield consecutive whole row groups. A file with no rows still gets a part, which holds the columns."""
    fragment, row_count = file if isinstance(file, Fragment) else Fragment(file), 0
    groups: list[int] = []
    for group, group_size in enumerate(row_group_sizes):
        if row_count >= min_rows:
            yield Part(fragment.select_row_groups(groups), row_count)
            groups, row_count = [], 0
        groups.append(group)
        row_count += group_size
    yield Part(fragment.select_row_groups(groups), row_count)


def predict_part(part: Part, output: Path, job: Job) -> tuple[int, int]:
    """Write one part atomically, and return how many rows it has and how many of them were skipped."""
    signature = get_file_signature(job.model)
    # The model may be memory-mapped, so the part counts as finished only if the file is still unchanged.
    unverified = output.with_name(f".{uuid4().hex}-{output.name}")
    reader = predict_file(_get_predictor(job, signature), part.fragment, unverified, **job.options)
    _check_model_unchanged(job.model, get_file_signature(job.model) == signature)
    unverified.replace(output)
    return reader.n_rows, reader.skipped_row_count


def _get_predictor(job: Job, signature: tuple[int, ...]) -> Predictor:
    with _load_lock:
        runtime_options = {
            **job.runtime_options,
            "memory_limit": job.runtime_options["memory_limit"] or get_worker_memory_limit(),
        }
        return _load_predictor(job.model, job.model_digest, signature, tuple(runtime_options.items()))


@lru_cache(maxsize=1)
def _load_predictor(
    model: Path, model_digest: str, signature: tuple[int, ...], runtime_options: tuple[tuple[str, Any], ...]
) -> Predictor:
    """Load one model, with one index, per worker process."""
    _check_model_unchanged(model, compute_digest(model) == model_digest)
    estimator = load(model, **dict(runtime_options))
    _check_model_unchanged(model, get_file_signature(model) == signature)  # `load` opens the path again
    return Predictor(estimator)


def _check_model_unchanged(model: Path, is_unchanged: bool) -> None:
    if not is_unchanged:
        raise ValueError(
            f"{model} changed during the run, or differs between hosts; "
            "put the same file on every host and run the command again"
        )


def clear_model_cache() -> None:
    _load_predictor.cache_clear()

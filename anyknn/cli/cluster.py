"""`anyknn predict --scheduler`: a Parquet data set on a Dask cluster, in parts that a rerun can skip."""

import hashlib
import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import anyknn

from ..backends.runtime.resources import get_available_memory
from ..backends.runtime.threads import resolve_thread_count
from ..core.memory import MIN_LIMIT, parse_limit
from ..io.atomic import open_atomic
from ..io.discovery import expand_paths
from ..io.source import ReadOptions
from .options import RuntimeOptions
from .report import Report, format_count

MIN_PART_ROWS = 1 << 16
METADATA_PREFIX = "_anyknn"  # Parquet readers ignore names that start with an underscore
JOB_FILE = f"{METADATA_PREFIX}_job"
PART_PATTERN = "part-" + "[0-9]" * 6 + ".parquet"


def predict_on_cluster(
    model: Path,
    source: Path,
    output: Path,
    scheduler: str,
    *,
    running: RuntimeOptions | None = None,
    report: Report | None = None,
    **options: Any,
) -> None:
    """Predict the Parquet file or directory `source` with the model file `model` into the directory `output`.

    `scheduler` is an address, or "local" to start a cluster here. `running` and `report` are the command's.
    `options` are the keywords of `predict_file`. Dask is imported only when this is called.
    """
    from ..dask import parts

    running = running or RuntimeOptions()
    report = report or Report(running.quiet)
    files = expand_paths([source.absolute()])
    _check_output(output, source, files)
    options["reading"] = replace(options.get("reading", ReadOptions()), threads=1)
    with _connect_cluster(scheduler, running, report) as (client, runtime_options):
        job = parts.Job(model.absolute(), parts.compute_digest(model), runtime_options, options)
        with report.progress("Checking the inputs"):
            file_infos = client.gather(client.map(parts.inspect_file, files, job=job, pure=False))
        for file, file_info in zip(files, file_infos, strict=True):
            if file_info.id_column != file_infos[0].id_column:
                raise ValueError(
                    f"{files[0]} has {file_infos[0].id_column}, but {file} has {file_info.id_column}"
                )
        all_parts = [
            part
            for file, file_info in zip(files, file_infos, strict=True)
            for part in parts.split_into_parts(file, file_info.row_group_sizes, MIN_PART_ROWS)
        ]
        inputs = [
            (info.digest, getattr(file, "partition_keys", {}))
            for file, info in zip(files, file_infos, strict=True)
        ]
        identity = (anyknn.__version__, job.model_digest, sorted(options.items()), inputs, MIN_PART_ROWS)
        directory = OutputDirectory(output.absolute(), hashlib.sha256(repr(identity).encode()).hexdigest())
        pending = {
            directory.get_staged_path(part_index): part
            for part_index, part in enumerate(all_parts)
            if not directory.has_part(part_index)
        }
        if len(pending) < len(all_parts):
            report.note(
                "Resumed",
                f"{len(all_parts) - len(pending):,} of {format_count(len(all_parts), 'part')} already done",
            )
        _run_parts(client, job, pending, report)
    directory.publish()
    rows = format_count(sum(part.row_count for part in all_parts), "row")
    report.note("Wrote", f"{rows} in {format_count(len(all_parts), 'part')} to {output} in {report.elapsed}")


def _run_parts(client: Any, job: Any, pending: dict[Path, Any], report: Report) -> None:
    from distributed import as_completed

    from ..dask.parts import predict_part

    futures = client.map(predict_part, list(pending.values()), list(pending), job=job, pure=False)
    done, skipped, total = 0, 0, max(1, sum(part.row_count for part in pending.values()))
    with report.progress("Predicting") as progress:
        for future in as_completed(futures, loop=client.loop):
            row_count, skipped_count = future.result()
            done, skipped = done + row_count, skipped + skipped_count
            progress(done, done / total)
    if skipped:
        report.warn(f"{format_count(skipped, 'row')} with missing values got no prediction")


@contextmanager
def _connect_cluster(
    scheduler: str, running: RuntimeOptions, report: Report
) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield a client, and the keywords with which its workers load the model."""
    from distributed import Client, KilledWorker

    from ..dask.local import local_cluster
    from ..dask.parts import clear_model_cache

    limit = parse_limit(running.memory_limit)
    runtime_options = {**running.parameters, "n_jobs": running.threads or 1, "memory_limit": limit}
    if isinstance(runtime_options.get("device"), list):
        runtime_options["device"] = tuple(runtime_options["device"])  # part of the key of the workers' cache
    with ExitStack() as stack:
        address: Any = scheduler
        if scheduler == "local":
            worker_count = resolve_thread_count(running.threads)
            runtime_options |= {
                "n_jobs": 1,
                "memory_limit": max(MIN_LIMIT, (limit or get_available_memory()) // worker_count),
            }
            # Dask's own limit would count the pages of the mapped model, which all the workers share.
            cluster = local_cluster(worker_count, memory_limit=0, silence_logs=logging.CRITICAL)
            address = stack.enter_context(cluster)
        client = stack.enter_context(Client(address, set_as_default=False))
        worker_count = len(client.nthreads())
        report.note(
            "Cluster", format_count(worker_count, "worker") + ("" if worker_count else "; waiting for one")
        )
        try:
            yield client, runtime_options
        except KilledWorker:
            raise MemoryError(
                "workers died repeatedly on one part, probably out of memory; finished parts are kept, "
                "so rerun with a lower --memory-limit or larger workers"
            ) from None
        finally:
            with suppress(OSError):  # the cluster may be gone
                client.run(clear_model_cache, on_error="ignore")


def _check_output(output: Path, source: Path, files: list[str]) -> None:
    directory = output.resolve()
    is_among_inputs = source.is_dir() and directory.is_relative_to(source.resolve())
    if is_among_inputs or any(Path(file).resolve().is_relative_to(directory) for file in files):
        raise ValueError(f"{output} overlaps the input {source}; choose another directory")
    if not directory.parent.is_dir():
        raise ValueError(f"cannot write {output}: the directory {output.parent} does not exist")
    if directory.exists() and not directory.is_dir():
        raise ValueError(f"{output} is a file; with --scheduler, -o names a directory")
    parts = set(directory.glob(PART_PATTERN) if (directory / JOB_FILE).exists() else ())
    if any(not path.name.startswith((METADATA_PREFIX, ".")) for path in set(directory.glob("*")) - parts):
        raise ValueError(
            f"{output} holds files that are not anyknn's results; choose a new or empty directory"
        )


class OutputDirectory:
    """An output directory. Parts are staged in a hidden subdirectory, and published when all are done.

    `job` is a digest of everything that decides the results, so another job's parts never count as finished.
    """

    def __init__(self, path: Path, job: str) -> None:
        self.path, self.job = path, job
        self._job_file, self._staging_directory = path / JOB_FILE, path / f"{METADATA_PREFIX}_drafts_{job}"
        self._has_current_job = self._job_file.exists() and self._job_file.read_text() == job
        self._staging_directory.mkdir(parents=True, exist_ok=True)

    def get_staged_path(self, part_index: int) -> Path:
        return self._staging_directory / f"part-{part_index:06}.parquet"

    def has_part(self, part_index: int) -> bool:
        staged_part = self.get_staged_path(part_index)
        return staged_part.exists() or (self._has_current_job and (self.path / staged_part.name).exists())

    def publish(self) -> None:
        """Replace earlier results with the staged parts, in steps that a rerun can resume."""
        if not self._has_current_job:
            for stale in list(self.path.glob(PART_PATTERN)):
                stale.unlink()
            with open_atomic(self._job_file) as record:
                record.write(self.job.encode())
        for staged_part in list(self._staging_directory.glob(PART_PATTERN)):
            staged_part.replace(self.path / staged_part.name)
        for staging_directory in list(self.path.glob(f"{METADATA_PREFIX}_drafts_*")):
            shutil.rmtree(staging_directory)

"""Searching a file in blocks, and on a cluster, against one process. The results must have the same bits."""

import resource
import tempfile
import weakref
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import anyknn
from anyknn.bench import Workload, datasets

from .data import Sizer

K, THREAD_COUNT = 10, 2


def prepare_local(path: Path, queries: np.ndarray, source: str) -> Any:
    if source == "index":
        return partial(anyknn.Index(path, n_jobs=THREAD_COUNT).query, queries, K)
    return partial(
        anyknn.search, np.load(path) if source == "memory" else path, queries, K, n_jobs=THREAD_COUNT
    )


def prepare_blocks(path: Path, queries: np.ndarray) -> Any:
    """Limit the process to its current size plus a quarter of the file's."""
    memory_limit = path.stat().st_size // 4
    prepare_local(path, queries, "memory")()  # loads the kernels
    max_bytes = psutil.Process().memory_info().data + memory_limit
    resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))
    return partial(anyknn.search, path, queries, K, n_jobs=THREAD_COUNT, memory_limit=memory_limit)


def prepare_cluster(path: Path, queries: np.ndarray, source: str, shard_count: int) -> Any:
    import dask

    from anyknn.dask import Index
    from anyknn.dask.local import local_cluster

    cluster = local_cluster(THREAD_COUNT)
    client = cluster.get_client()
    index = Index(path, shard_size=path.stat().st_size // shard_count)
    index = index.persist() if source == "index" else index
    weakref.finalize(
        search := lambda: dask.compute(*index.query(queries, K), scheduler=client), cluster.close
    )
    weakref.finalize(search, client.close)
    return search


def is_identical(actual: Any, expected: Any) -> bool:
    return all(map(np.array_equal, actual, expected))


def define_suite(size: Sizer) -> Iterator[Workload]:
    X, queries = datasets.generate("gaussian", max(150_000, size(1_000_000)), 128, size(10_000))
    with tempfile.TemporaryDirectory() as directory:
        np.save(path := Path(directory, "X.npy"), X)
        del X
        setups = {
            "blocks": partial(prepare_blocks, path, queries),
            "in memory": partial(prepare_local, path, queries, "memory"),
        }
        yield Workload("a file of 4x memory_limit, under RLIMIT_DATA", setups, is_identical)
        for shard_count, source in product((1, 4), ("file", "index")):
            setups = {
                "cluster": partial(prepare_cluster, path, queries, source, shard_count),
                "one process": partial(prepare_local, path, queries, source),
            }
            layout = "replicated rows" if shard_count == 1 else f"{shard_count} shards"
            yield Workload(f"{THREAD_COUNT} workers, {layout}, from the {source}", setups, is_identical)

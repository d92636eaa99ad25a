"""Assigning shards to workers, through task annotations.

By default, Dask transfers a shard to the worker that holds a batch of queries and drops the replica
afterwards, so its index would be rebuilt repeatedly. An assignment is only a preference: an idle worker may
still steal a busy worker's tasks, and any worker may run those of a lost one.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import dask.array as da
from dask.blockwise import optimize_blockwise
from dask.core import flatten
from distributed import futures_of, get_client

from ..backends.runtime.threads import resolve_thread_count


class Replica(NamedTuple):
    shard: int
    worker: str | None
    threads: int


def get_worker_threads() -> dict[str | None, int]:
    """Return each worker's thread count by address, or one entry for this process if there are none."""
    with suppress(ValueError):  # no client
        if threads := get_client().nthreads():
            return threads
    return {None: resolve_thread_count(None)}


def get_chunk_workers(rows: da.Array) -> dict[Any, list[str]]:
    """Return the workers that already hold each chunk."""
    futures = futures_of(rows)
    return get_client().who_has(futures) if futures else {}


def assign_replicas(
    sizes: list[int], chunk_workers: list[list[str]], threads: dict[str | None, int]
) -> list[Replica]:
    """Return one replica of each shard, in order, and then another for each worker that has none."""
    target_load = sum(sizes) / sum(threads.values())
    loads = dict.fromkeys(threads, 0.0)
    assigned_workers: dict[int, str | None] = {}
    for shard in sorted(range(len(sizes)), key=lambda shard: -sizes[shard]):
        candidates = [
            worker for worker in chunk_workers[shard] if loads.get(worker, target_load) < target_load
        ]
        assigned_workers[shard] = worker = min(candidates or loads, key=loads.__getitem__)
        loads[worker] += sizes[shard] / threads[worker]
    replicas = [Replica(shard, worker, threads[worker]) for shard, worker in sorted(assigned_workers.items())]
    serving_threads = [replica.threads for replica in replicas]
    for idle in (worker for worker, load in loads.items() if not load):
        shard = max(range(len(sizes)), key=lambda shard: sizes[shard] / serving_threads[shard])
        replicas.append(Replica(shard, idle, threads[idle]))
        serving_threads[shard] += threads[idle]
    return replicas


def build_schedule(replicas: list[Replica]) -> list[list[int]]:
    """Return each shard's round-robin order of replicas, with one entry per worker thread."""
    order: list[list[int]] = [[] for _ in {replica.shard for replica in replicas}]
    for thread in range(max(replica.threads for replica in replicas)):
        for replica_index, replica in enumerate(replicas):
            if thread < replica.threads:
                order[replica.shard].append(replica_index)
    return order


def set_preferred_workers(collection: Any, assigned_workers: dict[Any, str | None]) -> None:
    """Annotate tasks of the collection's last layer with their preferred workers."""
    layer = collection.dask.layers[collection.name]
    layer.annotations = {
        **(layer.annotations or {}),
        "workers": assigned_workers.get,
        "allow_other_workers": True,
    }


class PlacedArray(da.Array):
    """A Dask array that keeps its worker annotations, which low-level task fusion would erase."""

    @staticmethod
    def __dask_optimize__(graph: Any, keys: Any, **_: Any) -> Any:
        keys = list(flatten([keys]))
        return optimize_blockwise(graph, keys).cull(set(keys))

    @classmethod
    def from_array(cls, array: da.Array) -> "PlacedArray":
        return cls(array.dask, array.name, array.chunks, meta=array._meta)

"""The cases of `anyknn bench --gpu`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import psutil

from . import gpu
from .case import Case, Data, Device, Job, Timed
from .contenders import GPU_BRUTE_PEERS, GPU_TREE_PEERS, Anyknn
from .datasets import GENERATORS, generate_clusters, generate_duplicates

ROW_COUNT = 1_000_000
_BYTES_PER_VALUE = 20  # the float32 rows, a contender's copies of them, and its workspace
_BRUTE_FORCE = ("cupy", *GPU_BRUTE_PEERS)
_TREES = ("cupy_tree", "cupy", *GPU_TREE_PEERS, *GPU_BRUTE_PEERS)
_GENERATORS: dict[str, Callable[..., Any]] = {
    **GENERATORS,
    "tight-clusters": partial(generate_clusters, cluster_count=200, center_scale=60),
    "duplicates": partial(generate_duplicates, distinct_count=500),
}


class _Definition(NamedTuple):
    distribution: str = "gaussian"
    column_count: int = 128
    query_count: int = 10_000
    k: int = 10
    timed: Timed = "queries"
    device: Device = "gpu"
    contenders: Sequence[str] = _BRUTE_FORCE


DEFINITIONS = {
    "gaussian-128": _Definition(),
    "gaussian-768": _Definition(column_count=768),
    "k100": _Definition(k=100),
    "k1000": _Definition(k=1000),
    "single-query": _Definition(query_count=1),
    "tight-clusters": _Definition("tight-clusters"),
    "duplicates": _Definition("duplicates"),
    "uniform-3": _Definition("uniform", 3, 1_000_000, timed="search", contenders=_TREES),
    "from-numpy": _Definition(timed="search", device="gpu-from-host"),
    "predict": _Definition(contenders=("cupy-predict", "cupy")),
}


def create_cases(
    names: Sequence[str] | None = None,
    contenders: Sequence[str] | None = None,
    n_rows: int | None = None,
    n_queries: int | None = None,
) -> list[Case]:
    """Define the GPU cases, with fewer rows where the free memory requires it.

    Parameters
    ----------
    names : sequence of str, optional
        Keys of `DEFINITIONS`. Defaults to all.
    contenders : sequence of str, optional
        A built-in GPU contender runs in the cases that it suits, any other in all. Defaults to the former.
    n_rows : int, optional
        The number of rows, instead of the largest that fits up to 1,000,000.
    n_queries : int, optional
        The maximum number of queries.

    Returns
    -------
    list of Case
        The cases that have a contender.
    """
    if unknown := [name for name in names or () if name not in DEFINITIONS]:
        raise ValueError(f"unknown GPU case {unknown[0]!r}; choose from {', '.join(DEFINITIONS)}")
    if reason := Anyknn("cupy").find_skip_reason(Job(1)):
        raise OSError(reason[1])
    try:
        free_bytes = min(gpu.get_free_bytes(), psutil.virtual_memory().available)
    except RuntimeError as error:
        raise OSError(f"cannot use the GPU ({error}); check nvidia-smi and CUDA_VISIBLE_DEVICES") from error
    built_in = {name for definition in DEFINITIONS.values() for name in definition.contenders}
    cases = []
    for name in names or DEFINITIONS:
        distribution, column_count, query_count, k, timed, device, defaults = DEFINITIONS[name]
        capacity = free_bytes // (_BYTES_PER_VALUE * column_count)
        row_count = n_rows or min(ROW_COUNT, max(1000, capacity // 1000 * 1000))
        shape = row_count, column_count, min(query_count, n_queries or query_count)
        if selected := [each for each in contenders or defaults if each in defaults or each not in built_in]:
            label = f"{name}: {row_count:,} x {column_count}"
            data = partial(generate_on_device, distribution, *shape)
            cases.append(
                Case(label, data, min(k, row_count), contenders=selected, timed=timed, device=device)
            )
    if not cases:
        raise ValueError(f"contenders={contenders} run in none of the selected GPU cases")
    return cases


def generate_on_device(distribution: str, row_count: int, column_count: int, query_count: int) -> Data:
    import cupy

    values = _GENERATORS[distribution](cupy.random.default_rng(0), row_count + query_count, column_count)
    gpu.release_memory()  # the temporaries, which other libraries could not allocate from CuPy's pool
    return values[:row_count], values[row_count:]

"""The two int8 filter kernels: their shapes, and how a launch is laid out."""

from functools import cache
from typing import NamedTuple

from ...runtime.batching import ceil_div, round_up
from ..compile import INT8_TILE, MAX_LISTS, MAX_WGMMA_STAGES, MMA_STAGES, Module

COLUMN_MULTIPLE = 64
STATIC_SHARED_BYTES_PER_QUERY = 32
BARRIER_BYTES = 256
BLOCK_STARTUP_TILES = 4
"""What starting a block costs, in the time of one tile of 128 columns."""
MAX_BALANCING_SPLITS = 24


class Pipeline(NamedTuple):
    """How a kernel streams rows of one width through shared memory."""

    module: Module
    chunks_per_tile: int
    stage_count: int
    are_queries_resident: bool
    shared_bytes: int


class Int8Kernel(NamedTuple):
    files: tuple[str, ...]
    block_queries: int
    block_threads: int
    lanes_per_query: int
    stage_counts: range
    chunk_sizes: tuple[int, ...]
    """Columns in a stage, in order of preference."""
    options: tuple[str, ...] = ()

    def get_module(self, chunk_columns: int) -> Module:
        shape = {
            "BLOCK_QUERIES": self.block_queries,
            "BLOCK_THREADS": self.block_threads,
            "LANES_PER_QUERY": self.lanes_per_query,
            "CHUNK_COLUMNS": chunk_columns,
        }
        return Module(
            ("hits", "async_copy", "int8_epilogue", *self.files), tuple(shape.items()), self.options
        )

    def plan_pipeline(self, column_count: int, max_shared_bytes: int) -> Pipeline | None:
        """Keep the queries in shared memory if they fit: streaming them nearly doubles the traffic."""
        padded = round_up(column_count, COLUMN_MULTIPLE)
        available = max_shared_bytes - STATIC_SHARED_BYTES_PER_QUERY * self.block_queries - BARRIER_BYTES
        for are_resident in (True, False):
            for chunk in (size for size in self.chunk_sizes if padded % size == 0):
                for stages in reversed(self.stage_counts):
                    query_columns = padded if are_resident else stages * chunk
                    size = stages * chunk * INT8_TILE + query_columns * self.block_queries
                    if size <= available:
                        return Pipeline(self.get_module(chunk), padded // chunk, stages, are_resident, size)
        return None


MMA = Int8Kernel(("int8_mma",), 128, 256, 8, range(MMA_STAGES, MMA_STAGES + 1), (64,))
WGMMA = Int8Kernel(("int8_wgmma",), 192, 384, 4, range(4, MAX_WGMMA_STAGES + 1), (128, 64), ("-arch=sm_90a",))


@cache
def choose_split_count(
    query_blocks: int, tile_count: int, multiprocessor_count: int, minimum: int = 1
) -> int:
    """Return the number of blocks per query block that wastes least of the last wave."""

    def estimate_time(split_count: int) -> int:
        wave_count = ceil_div(query_blocks * split_count, multiprocessor_count)
        return wave_count * (ceil_div(tile_count, split_count) + BLOCK_STARTUP_TILES)

    maximum = min(max(MAX_BALANCING_SPLITS, multiprocessor_count // query_blocks), MAX_LISTS, tile_count)
    return min(range(minimum, max(minimum, maximum) + 1), key=estimate_time)

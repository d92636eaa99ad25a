"""The float16 and float32 filters, and the unfiltered scan. They read the rows in rounds of growing size."""

from dataclasses import dataclass

import numpy as np

from ...runtime.batching import ceil_div, round_up
from ..block import Output, RowBlock, get_group_grid
from ..compile import FILTER_THREADS, FLOAT16_CHUNK, FLOAT16_STAGES, FLOAT_TILE, GROUP_ROWS, THREADS, Module
from ..device import Buffer, Struct
from . import bounds
from .stage import NO_HIT_LISTS, NO_INT8_QUERIES, FilterStage, FilterType, HitLists, QueryBatch, RangePass

FLOAT16_MODULE = Module(("hits", "async_copy", "filter_float16"))
FLOAT16_SHARED_BYTES = FLOAT16_STAGES * 3 * FLOAT_TILE * FLOAT16_CHUNK * 2
ROUND_GROWTH = 4
"""Each round ends this many times further into the rows, and so yields about 3 k hits per query."""
SPARE_HITS = 512
MAX_GRID_HEIGHT = 65535
MAX_TILES_PER_BLOCK = 32


@dataclass(frozen=True)
class FloatFilter(FilterType):
    name: str
    terms_per_second: float
    dtype: type
    column_multiple: int

    def get_row_bytes(self, column_count: int) -> int:
        return round_up(column_count, self.column_multiple) * np.dtype(self.dtype).itemsize + 4

    def get_hit_capacity(self, row_count: int, column_count: int, k: int) -> int:
        return min(round_up(row_count, FLOAT_TILE) // GROUP_ROWS, 2 * (ROUND_GROWTH - 1) * k + SPARE_HITS)

    def build_stage(self, block: RowBlock, sample: np.ndarray, magnitude: float) -> FilterStage:
        return FloatStage(self, block, sample)


class Scan(FilterType):
    name, terms_per_second = "scan", 2e10

    def get_row_bytes(self, column_count: int) -> int:
        return 0

    def get_hit_capacity(self, row_count: int, column_count: int, k: int) -> int:
        return 0

    def build_stage(self, block: RowBlock, sample: np.ndarray, magnitude: float) -> FilterStage:
        return ScanStage()


FLOAT16 = FloatFilter("float16", 3e13, np.float16, FLOAT16_CHUNK)
FLOAT32 = FloatFilter("float32", 2e12, np.float32, 1)
SCAN = Scan()


def _scan_rows(batch: QueryBatch, stride: int, end: int, output: Output) -> None:
    """Refine every position before `end`."""
    batch.refine(Struct(None, 1.0), NO_HIT_LISTS, Struct(None, None, stride, 0, end), NO_INT8_QUERIES, output)


class ScanStage(FilterStage):
    def search_knn(self, batch: QueryBatch, output: Output) -> None:
        _scan_rows(batch, 1, batch.block.row_count, output)

    def prepare_range_pass(self, batch: QueryBatch) -> RangePass:
        raise NotImplementedError("a scan has no hit lists")


class FloatStage(FilterStage):
    def __init__(self, filter_type: FloatFilter, block: RowBlock, sample: np.ndarray) -> None:
        device, self._type, self._is_float16 = block.device, filter_type, filter_type.dtype is np.float16
        self._padded_columns = round_up(block.column_count, filter_type.column_multiple)
        center, scale = bounds.choose_center_and_scale(sample, block.metric)
        self._quantizer = Struct(device.upload(center), scale)
        self._margins = bounds.compute_float_margins(self._is_float16, block.metric, self._padded_columns)
        self._stride = bounds.choose_shuffle_stride(block.row_count)
        self._positions = Struct(None, None, self._stride, 0, 0)
        padded_rows = round_up(block.row_count, FLOAT_TILE)
        self._codes, target = self._allocate_codes(block, padded_rows)
        self._biases = device.allocate(padded_rows, np.float32)
        arguments = block.matrix, self._stride, self._quantizer, Struct(*self._margins), target, self._biases
        block.launch("pack_float_rows", get_group_grid(padded_rows), *arguments)

    def search_knn(self, batch: QueryBatch, output: Output) -> None:
        block, row_count = batch.block, batch.block.row_count
        # Only the last round writes results. The first has k rows besides the query's own.
        partial_output, end = (
            Output(first_self_index=output.first_self_index),
            round_up(batch.k + 1, FLOAT_TILE),
        )
        _scan_rows(batch, self._stride, min(end, row_count), partial_output if end < row_count else output)
        packed = self._pack_queries(batch)
        capacity = self._type.get_hit_capacity(row_count, block.column_count, batch.k)
        lists = HitLists(block.device, batch.count, 1, capacity)
        while end < row_count:
            begin, end = end, min(row_count, ROUND_GROWTH * end)
            self._run_filter(batch, packed, begin, end, lists)
            self._refine(batch, lists, partial_output if end < row_count else output)

    def prepare_range_pass(self, batch: QueryBatch) -> RangePass:
        block, packed = batch.block, self._pack_queries(batch)
        return RangePass(
            1,
            self._type.get_hit_capacity(block.row_count, block.column_count, 0),
            lambda lists: self._run_filter(batch, packed, 0, block.row_count, lists),
            lambda lists, output: self._refine(batch, lists, output),
        )

    def _refine(self, batch: QueryBatch, lists: HitLists, output: Output) -> None:
        batch.refine(self._quantizer, lists.struct, self._positions, NO_INT8_QUERIES, output)

    def _allocate_codes(self, block: RowBlock, count: int) -> tuple[Buffer, Struct]:
        codes = block.device.allocate((count, self._padded_columns), self._type.dtype)
        return codes, Struct(codes, self._is_float16, self._padded_columns)

    def _pack_queries(self, batch: QueryBatch) -> tuple[Buffer, Buffer]:
        """Return the queries' codes and norms."""
        block, padded_count = batch.block, round_up(batch.count, 2 * FLOAT_TILE)
        codes, target = self._allocate_codes(block, padded_count)
        norms = block.device.allocate((batch.count, 2), np.float64)
        arguments = batch.matrix, block.column_count, self._quantizer, target, norms
        block.launch("pack_float_queries", get_group_grid(padded_count), *arguments)
        return codes, norms

    def _run_filter(
        self, batch: QueryBatch, packed: tuple[Buffer, Buffer], begin: int, end: int, lists: HitLists
    ) -> None:
        """List the positions from `begin` to `end` that may be within each query's radius."""
        block, device, (query_codes, norms) = batch.block, batch.block.device, packed
        thresholds = device.allocate(batch.count, np.float32)
        bound = block.metric.p, self._quantizer, Struct(*self._margins), self._is_float16
        grid: tuple[int, ...] = (ceil_div(batch.count, THREADS),)
        block.launch(
            "set_float_thresholds", grid, batch.matrix, batch.state, norms, *bound, thresholds, lists.counts
        )

        begin_tile, end_tile = begin // FLOAT_TILE, ceil_div(end, FLOAT_TILE)
        query_blocks = ceil_div(batch.count, 2 * FLOAT_TILE if self._is_float16 else FLOAT_TILE)
        tile_count = end_tile - begin_tile
        # Long runs keep the pipeline full, as long as every multiprocessor still gets several blocks.
        run_length = min(MAX_TILES_PER_BLOCK, query_blocks * tile_count // (8 * device.multiprocessor_count))
        run_length = max(run_length, ceil_div(tile_count, MAX_GRID_HEIGHT))
        grid = query_blocks, ceil_div(tile_count, run_length)
        operands = thresholds, batch.count, query_codes, self._codes, self._biases, self._padded_columns
        arguments = *operands, begin_tile, end_tile, run_length, lists.struct
        if self._is_float16:
            options = {"block_size": FILTER_THREADS, "shared_bytes": FLOAT16_SHARED_BYTES}
            device.launch(FLOAT16_MODULE, "filter_float16", grid, *arguments, **options)
        else:
            p, max_power_sum = min(max(block.metric.p, 2.0**-60), 2.0**24), 1 + self._margins.gamma
            powers = np.float32(p), np.float32(max_power_sum)
            block.launch("filter_float32", grid, *arguments, *powers, block_size=FILTER_THREADS)

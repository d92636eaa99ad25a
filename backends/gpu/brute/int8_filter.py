"""The int8 tensor-core filter.

A kNN search is a range search with an estimated radius. A pass over a sample of the rows estimates it, one
pass over all rows lists the hits, and refinement verifies that the radius held k rows.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from ...metrics import MetricType
from ...runtime.batching import ceil_div, round_up
from ..block import Output, RowBlock, get_group_grid
from ..compile import GROUP_ROWS, INT8_TILE
from ..device import Buffer, Struct
from . import bounds
from .int8_kernels import COLUMN_MULTIPLE, Int8Kernel, Pipeline, choose_split_count
from .stage import NO_HIT_LISTS, FilterStage, FilterType, HitLists, QueryBatch, RangePass

SAMPLE_DIVISOR = 16
RETRY_PROBABILITY = 0.05
"""The chance that some query of a batch gets too small a radius, which costs a second pass."""
SAMPLES_PER_RANK = 4
"""A sample is the nearest of many rows, so with fewer of them near rows would often hide each other."""
MIN_SAMPLES_PER_RANK = 2
MIN_HITS = 4096
ROWS_PER_HIT = 160
"""With more hits than this, refining them would cost about as much as a float16 pass."""
LIST_SPARE_HITS = 64
MAX_SAMPLE_SPLITS = 65535


@cache
def choose_sample_rank(k: int, fraction: float, failure_probability: float) -> int:
    """Return the least rank in a random sample of `fraction` of the rows that is rarely above rank k in all.

    It fails if that many of the k - 1 nearest rows are sampled, whose count is binomial.
    """
    tail = 1.0
    for rank in range(1, k):
        count = rank - 1
        log_choices = math.lgamma(k) - math.lgamma(count + 1) - math.lgamma(k - count)
        tail -= math.exp(log_choices + count * math.log(fraction) + (k - 1 - count) * math.log1p(-fraction))
        if tail <= failure_probability:
            return rank
    return k


def get_failure_probability(query_count: int) -> float:
    """Return each query's part of RETRY_PROBABILITY. Few distinct values keep the cache of ranks small."""
    return RETRY_PROBABILITY / 2 ** query_count.bit_length()


def choose_sample(
    row_count: int, k: int, failure_probability: float, samples_per_tile: int
) -> tuple[range, int]:
    """Return the tiles to sample, and the rank among their rows to take as the radius.

    The sample tiles follow those of all the rows. If they give too few samples, all rows are sampled.
    """
    tile_count = ceil_div(row_count, INT8_TILE)
    if sample_tile_count := tile_count // SAMPLE_DIVISOR:
        fraction = sample_tile_count * INT8_TILE / row_count
        rank = choose_sample_rank(k, fraction, failure_probability) if failure_probability else k
        if sample_tile_count * samples_per_tile >= SAMPLES_PER_RANK * rank:
            return range(tile_count, tile_count + sample_tile_count), rank
    return range(tile_count), k


@dataclass(frozen=True)
class Int8Filter(FilterType):
    name: str
    kernel: Int8Kernel
    terms_per_second = 6e13

    def get_row_bytes(self, column_count: int) -> int:
        stored = round_up(column_count, COLUMN_MULTIPLE) + 16
        return stored + ceil_div(stored, SAMPLE_DIVISOR) + 32  # sorting needs the rest

    def get_hit_capacity(self, row_count: int, column_count: int, k: int) -> int:
        # Wider rows have more false positives.
        capacity = max(MIN_HITS * max(512, column_count) // 512, row_count // ROWS_PER_HIT) + 12 * k
        return min(capacity, round_up(row_count, INT8_TILE) // GROUP_ROWS)

    def build_stage(self, block: RowBlock, sample: np.ndarray, magnitude: float) -> FilterStage:
        return Int8Stage(self, block, sample, magnitude)


class PackedQueries(NamedTuple):
    codes: Buffer
    thresholds: Buffer
    struct: Struct
    """The kernels' `Int8Queries`."""


class Int8Stage(FilterStage):
    def __init__(
        self, filter_type: Int8Filter, block: RowBlock, sample: np.ndarray, magnitude: float
    ) -> None:
        device, row_count, metric_type = block.device, block.row_count, block.metric.metric_type
        self._type, self._kernel = filter_type, filter_type.kernel
        pipeline = self._kernel.plan_pipeline(block.column_count, device.max_shared_bytes)
        assert pipeline
        self._pipeline: Pipeline = pipeline
        self._padded_columns = round_up(block.column_count, COLUMN_MULTIPLE)
        center, scale = bounds.choose_center_and_scale(sample, block.metric)
        byte_center = (
            None if metric_type == MetricType.COSINE else bounds.choose_byte_center(sample, magnitude)
        )
        center = center if byte_center is None else byte_center
        center_length = (
            float(np.linalg.norm(center)) * scale if metric_type == MetricType.INNER_PRODUCT else 0.0
        )
        self._quantizer = Struct(device.upload(center), scale)
        columns = block.column_count, self._padded_columns
        self._format = Struct(self._quantizer, center_length, *columns, byte_center is not None)

        keys, peaks = (device.allocate(row_count, np.float32) for _ in range(2))
        block.launch("measure_int8_rows", get_group_grid(row_count), block.matrix, self._format, keys, peaks)
        order = keys.argsort()  # before the codes are allocated, to lower the peak of memory
        self._tile_count = ceil_div(row_count, INT8_TILE)
        tile_count = self._tile_count + self._tile_count // SAMPLE_DIVISOR
        self._codes = device.allocate((tile_count * INT8_TILE, self._padded_columns), np.int8)
        self._vectors = device.allocate((tile_count * INT8_TILE, 4), np.float32)
        self._tiles = device.allocate((tile_count, 4), np.float32)
        source = block.matrix, self._format, Struct(*bounds.INT8_ROW_MARGINS), order, peaks
        target = self._tile_count, self._codes, self._vectors, self._tiles
        block.launch("pack_int8_rows", (tile_count,), *source, *target, block_size=INT8_TILE)
        self._positions = Struct(self._vectors, self._tiles, 0, 0, 0)

    def search_knn(self, batch: QueryBatch, output: Output) -> None:
        packed = self._pack_queries(batch)
        self._estimate_radii(batch, packed, batch.k + (output.first_self_index is not None))
        full_pass = self._prepare_pass(batch, packed)
        lists = HitLists(batch.block.device, batch.count, full_pass.lists_per_query, full_pass.capacity)
        full_pass.run_filter(lists)
        full_pass.refine(lists, output)

    def prepare_range_pass(self, batch: QueryBatch) -> RangePass:
        return self._prepare_pass(batch, self._pack_queries(batch))

    def _prepare_pass(self, batch: QueryBatch, packed: PackedQueries) -> RangePass:
        block, tiles = batch.block, range(self._tile_count)
        split_count = self._choose_split_count(batch, len(tiles))
        hit_count = self._type.get_hit_capacity(block.row_count, block.column_count, batch.k)
        group_count = ceil_div(len(tiles), split_count) * INT8_TILE // GROUP_ROWS
        return RangePass(
            split_count,
            min(hit_count // split_count + LIST_SPARE_HITS, group_count),
            lambda lists: self._launch("filter_int8", batch, packed, tiles, split_count, None, lists.struct),
            lambda lists, output: batch.refine(
                self._quantizer, lists.struct, self._positions, packed.struct, output
            ),
        )

    def _pack_queries(self, batch: QueryBatch) -> PackedQueries:
        block, device, block_queries = batch.block, batch.block.device, self._kernel.block_queries
        padded_count, margins = round_up(batch.count, block_queries), bounds.INT8_QUERY_MARGINS
        codes = device.allocate((padded_count, self._padded_columns), np.int8)
        vectors, thresholds, radii = (device.allocate((batch.count, size), np.float32) for size in (4, 4, 1))
        packed = Struct(vectors, thresholds, radii, margins.slack)
        arguments = batch.matrix, batch.state, self._format, Struct(*margins), block_queries, codes, packed
        block.launch("pack_int8_queries", get_group_grid(padded_count), *arguments)
        return PackedQueries(codes, thresholds, packed)

    def _estimate_radii(self, batch: QueryBatch, packed: PackedQueries, k: int) -> None:
        """If all the tiles give too few samples, the radii stay infinite."""
        block, lanes = batch.block, self._kernel.lanes_per_query
        # A second attempt needs an estimate only where the first found fewer than k rows, and takes no risk.
        failure_probability = 0.0 if batch.has_radii else get_failure_probability(batch.count)
        tiles, rank = choose_sample(block.row_count, k, failure_probability, lanes)
        max_splits = min(len(tiles), MAX_SAMPLE_SPLITS)
        if max_splits * lanes < MIN_SAMPLES_PER_RANK * rank:
            return
        min_splits = min(max_splits, ceil_div(SAMPLES_PER_RANK * rank, lanes))
        split_count = self._choose_split_count(batch, len(tiles), min_splits)
        samples = block.device.allocate((batch.count, split_count * lanes), np.float32)
        self._launch("sample_int8", batch, packed, tiles, split_count, samples, NO_HIT_LISTS)
        arguments = samples, split_count * lanes, rank, block.column_count, packed.struct
        block.launch("estimate_radii", (batch.count,), *arguments, block_size=64)

    def _choose_split_count(self, batch: QueryBatch, tile_count: int, minimum: int = 1) -> int:
        query_blocks = ceil_div(batch.count, self._kernel.block_queries)
        return choose_split_count(query_blocks, tile_count, batch.block.device.multiprocessor_count, minimum)

    def _launch(
        self,
        name: str,
        batch: QueryBatch,
        packed: PackedQueries,
        tiles: range,
        split_count: int,
        samples: Buffer | None,
        lists: Struct,
    ) -> None:
        pipeline, grid = self._pipeline, (ceil_div(batch.count, self._kernel.block_queries), split_count)
        operands = packed.codes, self._codes, packed.thresholds, self._tiles, self._vectors
        stages = pipeline.chunks_per_tile, pipeline.stage_count, pipeline.are_queries_resident
        arguments = Struct(*operands, samples, lists, batch.count, tiles.start, tiles.stop, *stages)
        options = {"block_size": self._kernel.block_threads, "shared_bytes": pipeline.shared_bytes}
        batch.block.device.launch(pipeline.module, name, grid, arguments, **options)

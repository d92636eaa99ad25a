"""Packing rows into panels, in the layout that filters.py defines."""

from functools import cache
from typing import NamedTuple

import numpy as np

from .. import arch, refine, workspace
from ..filters import BIAS, ROW_TERM_COUNT, FilterType
from ..jit import Compiled, compile_kernel, name_variant
from ..simd.memory import advance, allocate, cast_pointer, to_pointers
from . import bounds
from .bounds import CodeTerms, QuantizerParams

PANEL_ROWS = arch.get_host_arch().panel_rows
PADDING_ROW = -1
_MAX_BATCH_ROWS = 8
_MAX_BATCH_VALUES = 2048


class FilterInput(NamedTuple):
    """Points as a filter reads them: the original ones, or their projections with an error bound each."""

    points: refine.RowSource
    errors: np.ndarray
    has_errors: bool


class PackedBlock(NamedTuple):
    """A range of rows, packed cluster by cluster."""

    panels: np.ndarray
    row_indices: np.ndarray
    """The row in each lane of each panel, or PADDING_ROW."""
    cluster_starts: np.ndarray
    """Cluster c has the panels cluster_starts[c]:cluster_starts[c + 1]."""
    cluster_radii: np.ndarray
    """No row of the cluster is farther from its center, in the filter's units."""


@cache
def compile_pack_kernel(filter_type: FilterType) -> Compiled:
    encode_point, write_row_terms, _, _ = bounds.compile_filter_functions(filter_type)
    max_coordinate = bounds.get_max_coordinate(filter_type)

    @compile_kernel
    @name_variant(filter_type.name)
    def pack_panels(
        arena: np.ndarray,
        input_arrays: FilterInput,
        params_arrays: QuantizerParams,
        block_arrays: PackedBlock,
        start: int,
        stop: int,
        radii_array: np.ndarray,
    ) -> int:
        """Fill the panels start:stop, and write each one's radius about its cluster's center."""
        rows, params, block, panel_radii = to_pointers(
            (input_arrays, params_arrays, block_arrays, radii_array)
        )
        word_count, cluster = params.word_count, 0
        width = workspace.round_up(params.n_columns, workspace.POINT_PADDING)
        batch_size = max(1, min(_MAX_BATCH_ROWS, _MAX_BATCH_VALUES // width))
        point, cursor = workspace.allocate_point(
            workspace.get_base_address(arena), params.n_columns, np.float64
        )
        transformed, cursor = allocate(cursor, batch_size * width, np.float32)
        norms, cursor = allocate(cursor, 2 * batch_size, np.float64)  # L-infinity and L2, interleaved
        if workspace.get_resize_request(arena, cursor):
            return workspace.get_resize_request(arena, cursor)
        workspace.clear_padding(point, params.n_columns)
        for panel_index in range(start, stop):
            while block.cluster_starts[cluster + 1] <= panel_index:
                cluster += 1
            row_indices = advance(block.row_indices, panel_index * PANEL_ROWS)
            panel = advance(block.panels, panel_index * (word_count + ROW_TERM_COUNT) * PANEL_ROWS)
            terms, radius = cast_pointer(advance(panel, word_count * PANEL_ROWS), np.float32), 0.0
            # One step at a time over a batch of rows, because each step of one row depends on the last.
            for first_lane in range(0, PANEL_ROWS, batch_size):
                count = min(batch_size, PANEL_ROWS - first_lane)
                for i in range(count):
                    ahead = min(panel_index * PANEL_ROWS + first_lane + i + batch_size, stop * PANEL_ROWS - 1)
                    refine.prefetch_row(rows.points, block.row_indices[ahead])
                    refine.read_point(rows.points, max(row_indices[first_lane + i], 0), point)
                    norms[2 * i], norms[2 * i + 1] = bounds.transform_point(
                        params, cluster, point, max_coordinate, advance(transformed, i * width)
                    )
                for i in range(count):
                    lane, max_abs, norm = first_lane + i, norms[2 * i], norms[2 * i + 1]
                    input_error = (
                        rows.errors[max(row_indices[lane], 0)] * params.scale if rows.has_errors else 0.0
                    )
                    step, norm_term, error, initial_sum = encode_point(
                        params, advance(transformed, i * width), max_abs, norm, True
                    )
                    code = CodeTerms(step, norm_term, error + input_error, initial_sum)
                    write_row_terms(params, code, advance(terms, lane), PANEL_ROWS)
                    if row_indices[lane] == PADDING_ROW:
                        terms[BIAS * PANEL_ROWS + lane] = np.nan  # fails every comparison
                    else:
                        radius = max(radius, norm + input_error if max_abs < max_coordinate else np.inf)
                words = cast_pointer(transformed, np.int32)
                for i in range(count):
                    for word in range(word_count):
                        panel[word * PANEL_ROWS + first_lane + i] = words[i * width + word]
            panel_radii[panel_index] = radius
        return 0

    return pack_panels

"""The filters of the brute-force backend, and the memory layout that they share.

A panel holds `panel_rows` rows, and a tile `tile_queries` queries, as 32-bit words of packed coordinates:

    panel   word 0 of row 0, 1, 2, ...        tile   word 0 of query 0, 1, ...
            word 1 of row 0, 1, 2, ...               word 1 of query 0, 1, ...
            ...                                      ...
            STEP, BIAS, ERROR (a line each)          INITIAL_SUM, BIAS_GAIN, ERROR_GAIN, THRESHOLD

Every filter accumulates the words of a (query, row) pair into one sum, starting from INITIAL_SUM. The row
is a candidate if

    sum * STEP + BIAS_GAIN * BIAS + ERROR_GAIN * ERROR >= THRESHOLD

docs/exactness.md derives these terms for each filter.
"""

from enum import IntEnum

from ..runtime.batching import ceil_div

STEP, BIAS, ERROR = range(3)
ROW_TERM_COUNT = 3
INITIAL_SUM, BIAS_GAIN, ERROR_GAIN, THRESHOLD = range(4)
QUERY_TERM_COUNT = 4


class FilterType(IntEnum):
    INT8_DOT = 0
    INT16_DOT = 1
    FLOAT_DOT = 2
    BYTE_L1 = 3
    """Manhattan on a byte grid, from the sum of minima."""
    BYTE_LINF = 4
    FLOAT_L2 = 5
    FLOAT_L1 = 6
    FLOAT_LINF = 7
    FLOAT_LP = 8

    @property
    def is_dot_product(self) -> bool:
        return self in (FilterType.INT8_DOT, FilterType.INT16_DOT, FilterType.FLOAT_DOT)

    @property
    def is_byte_grid(self) -> bool:
        return self in (FilterType.BYTE_L1, FilterType.BYTE_LINF)

    @property
    def columns_per_word(self) -> int:
        if self == FilterType.INT8_DOT or self.is_byte_grid:
            return 4
        return 2 if self == FilterType.INT16_DOT else 1

    def count_words(self, n_columns: int) -> int:
        return ceil_div(n_columns, self.columns_per_word)

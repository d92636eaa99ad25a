"""Column statistics whose bits do not depend on the memory layout, the block size or the device."""

import operator
from collections.abc import Callable
from functools import reduce

import numpy as np

from ..backends.ops import RUN_LENGTH
from ..backends.runtime.threads import split_range
from ..core.arrays import Array, convert_like, get_namespace, to_numpy

QUARTILES = (0.25, 0.5, 0.75)
_BLOCK_VALUES, _DEVICE_BLOCK_VALUES, _SORT_BLOCK_VALUES = 1 << 16, 1 << 24, 1 << 20

Statistics = tuple[Array, Array]
"""An offset and a spread per column."""


class ColumnReducer:
    """The passes over `rows` that scaling needs. `anyknn.dask` overrides them to run on the workers."""

    def __init__(self, rows: Array) -> None:
        self.rows = rows

    def compute_min_and_range(self) -> Statistics:
        rows, xp = self.rows, get_namespace(self.rows)
        low = high = to_float64(rows[0, :])
        for row_slice in split_rows(rows):
            block = to_float64(rows[row_slice, :])
            low, high = xp.minimum(low, xp.min(block, axis=0)), xp.maximum(high, xp.max(block, axis=0))
        return low, high - low

    def compute_mean_and_std(self) -> Statistics:
        # Measured from the minimum in units of the range, a constant column has a deviation of exactly 0 and
        # no square can underflow. The last steps run on the host: a device may divide by a scalar inexactly.
        low, value_range = map(to_numpy, self.compute_min_and_range())
        unit, row_count = np.where(value_range > 0, value_range, 1.0), self.rows.shape[0]
        mean = low + self.sum_deviations(low) / row_count
        return mean, np.sqrt(self.sum_deviations(mean, unit) / row_count) * unit

    def sum_deviations(self, center: np.ndarray, unit: np.ndarray | None = None) -> np.ndarray:
        """Return the column sums of x - center, or of ((x - center) / unit) ** 2."""
        if unit is None:
            return self.sum_columns(operator.sub, center)
        return self.sum_columns(_square_deviations, center, unit)

    def sum_columns(self, term: Callable[..., Array], *parameters: np.ndarray) -> np.ndarray:
        """Return the column sums of `term(float64 rows, *parameters)`. A parameter has a value per column.

        The order of summation is the same for every memory layout, block size, thread count and device:

        1. Run r is rows [r * RUN_LENGTH, (r + 1) * RUN_LENGTH); the last run may be shorter.
        2. Each run is summed sequentially in float64, in ascending row order, with no fused multiply-add.
        3. The run sums are summed sequentially, in ascending run order.

        Every (run, column) pair is independent, so a GPU kernel can give each its own thread.
        """
        rows, (row_count, column_count) = self.rows, self.rows.shape
        if not isinstance(rows, np.ndarray):
            arguments = [convert_like(values, rows) for values in parameters]
            return sum_sequentially(_sum_runs_on_device(rows, term, arguments))
        totals = np.zeros(column_count)
        for columns in split_range(column_count, 4 * _BLOCK_VALUES // RUN_LENGTH):
            arguments = [values[columns] for values in parameters]
            runs_per_block = max(1, _BLOCK_VALUES // (RUN_LENGTH * (columns.stop - columns.start)))
            for row_slice in split_range(row_count, runs_per_block * RUN_LENGTH):
                run_sums = sum_runs(term(to_float64(rows[row_slice, columns]), *arguments))
                totals[columns] = sum_sequentially(np.concatenate([totals[None, columns], run_sums]))
        return totals

    def map_columns(self, function: Callable[[Array], Statistics]) -> Statistics:
        """Return `function(rows)`, for a function that needs whole columns and treats each on its own."""
        return function(self.rows)


def sum_runs(terms: np.ndarray) -> np.ndarray:
    """Return the (runs, columns) sums of step 2 of `sum_columns`, for rows that start at a run boundary."""
    if 0 < len(terms) <= RUN_LENGTH:
        return sum_sequentially(terms[None])
    boundary = len(terms) // RUN_LENGTH * RUN_LENGTH
    run_sums = sum_sequentially(terms[:boundary].reshape(-1, RUN_LENGTH, terms.shape[1]))
    return np.concatenate([run_sums, sum_runs(terms[boundary:])]) if boundary < len(terms) else run_sums


def _sum_runs_on_device(rows: Array, term: Callable[..., Array], arguments: list[Array]) -> np.ndarray:
    """`sum_runs` in the array API, whose `sum` has no specified order: the runs advance in lockstep."""
    xp, (row_count, column_count) = get_namespace(rows), rows.shape
    boundary, run_sums = row_count // RUN_LENGTH * RUN_LENGTH, []
    for start, stop in (0, boundary), (boundary, row_count):
        if run_length := min(RUN_LENGTH, stop - start):
            runs = xp.reshape(rows[start:stop, :], (-1, run_length, column_count))
            terms = (term(to_float64(runs[:, offset, :]), *arguments) for offset in range(run_length))
            run_sums.append(to_numpy(reduce(operator.add, terms)))
    return np.vstack(run_sums)


def sum_sequentially(values: np.ndarray) -> np.ndarray:
    """Sum over axis -2 in index order. NumPy does that on any axis but the fastest, where it is pairwise."""
    if values.shape[-1] == 1:
        return values.cumsum(axis=-2)[..., -1, :]
    return np.add.reduce(np.ascontiguousarray(values), axis=-2)


def _square_deviations(rows: Array, mean: Array, unit: Array) -> Array:
    deviations = divide_columns(rows - mean, unit)
    return deviations * deviations


def compute_median_and_iqr(rows: Array) -> Statistics:
    xp, medians, ranges = get_namespace(rows), [], []
    for columns in split_range(rows.shape[1], _SORT_BLOCK_VALUES // rows.shape[0]):
        sorted_columns = xp.sort(to_float64(rows[:, columns]).T, axis=1, stable=False)
        lower, median, upper = (_interpolate_quantile(sorted_columns, fraction) for fraction in QUARTILES)
        medians.append(median)
        ranges.append(upper - lower)
    return xp.concat(medians), xp.concat(ranges)


def _interpolate_quantile(sorted_columns: Array, fraction: float) -> Array:
    last = sorted_columns.shape[1] - 1
    index, remainder = divmod(fraction * last, 1)
    below, above = sorted_columns[:, int(index)], sorted_columns[:, min(int(index) + 1, last)]
    return below + (above - below) * remainder


def compute_sparse_statistics(rows: Array, scale: str) -> Statistics:
    """Return zero offsets, which keep the rows sparse, and the spreads of `scale`."""
    from sklearn.preprocessing import RobustScaler, StandardScaler

    columns, zeros = rows.tocsc().astype(np.float64), np.zeros(rows.shape[1])
    if scale == "minmax":
        return zeros, (columns.max(axis=0) - columns.min(axis=0)).toarray().ravel()
    scaler = StandardScaler(with_mean=False) if scale == "standard" else RobustScaler(with_centering=False)
    return zeros, scaler.fit(columns).scale_


def divide_columns(values: Array, divisors: Array) -> Array:
    if isinstance(values, np.ndarray):
        return values / divisors
    # XLA multiplies by the reciprocal of an implicitly broadcast divisor, which rounds twice.
    return values / get_namespace(values).broadcast_to(divisors, values.shape)


def split_rows(rows: Array) -> list[slice]:
    block_values = _BLOCK_VALUES if isinstance(rows, np.ndarray) else _DEVICE_BLOCK_VALUES
    return split_range(rows.shape[0], block_values // rows.shape[1])


def to_float64(values: Array) -> Array:
    if isinstance(values, np.ndarray):
        return values.astype(np.float64, copy=False)
    xp = get_namespace(values)
    return xp.astype(values, xp.float64, copy=False)

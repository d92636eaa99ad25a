"""Checks for what conversion to a float64 array would lose: column names, time units and integer digits.

They take the caller's original object, and recognize pandas, Polars, Arrow and Dask frames by attribute, so
that none of these libraries is imported.
"""

import re
from collections.abc import Hashable, Iterator
from decimal import Decimal
from numbers import Integral
from typing import Any

import numpy as np

from ..backends.runtime.threads import split_range
from .arrays import Array
from .errors import InvalidValueError

ColumnNames = tuple[Hashable, ...]
EXACT_INTEGER_BOUND = 2**53
"""float64 represents every integer up to this magnitude."""
_VALUES_PER_BLOCK = 1 << 16
_TEMPORAL_DTYPE = re.compile(r"date|time|duration|period", re.IGNORECASE)
_TEMPORAL_REMEDY = "convert dates and durations to numbers, in the same unit for rows and queries"


def get_column_names(data: Array) -> ColumnNames | None:
    """Return the column labels of a data frame or Arrow table.

    Parameters
    ----------
    data : array-like

    Returns
    -------
    tuple or None
        None for any other input.
    """
    for attribute in ("column_names", "columns"):  # Arrow's `columns` holds the values
        if hasattr(type(data), attribute):
            labels = getattr(data, attribute)
            return tuple(labels.tolist() if hasattr(labels, "tolist") else labels)
    return None


def check_column_names(data: Array, name: str, expected: ColumnNames | None) -> None:
    """Raise ValueError if `data` has column names that differ from `expected`, in value or in order.

    Input without names is matched by position. So are pandas' default integer labels, unless they are a
    permutation of `expected`.

    Parameters
    ----------
    data : array-like
    name : str
        The argument, for the error message.
    expected : tuple or None
    """
    if expected is None or (actual := get_column_names(data)) is None or actual == expected:
        return
    is_positional = any(all(isinstance(label, Integral) for label in names) for names in (actual, expected))
    if len(actual) != len(expected) or (is_positional and set(actual) != set(expected)):
        return  # `check_table` reports a different column count
    column = next(i for i, label in enumerate(actual) if label != expected[i])
    raise ValueError(
        f"the column names of {name} must match those of the indexed rows, in the same order: column "
        f"{column} is {actual[column]!r}, expected {expected[column]!r}; reorder or rename the columns, or "
        "pass an array to match them by position"
    )


def check_no_temporal_columns(data: Array, name: str) -> None:
    """Raise TypeError for dates, times or durations in a data frame or an object array.

    Conversion would give each as a count of its own unit, such as days in one input and microseconds in
    another.

    Parameters
    ----------
    data : array-like
    name : str
        The argument, for the error message.
    """
    if isinstance(data, np.ndarray):
        if data.dtype.kind == "O" and {np.datetime64, np.timedelta64} & set(map(type, data.flat)):
            raise TypeError(f"{name} contains datetime64 or timedelta64 values; {_TEMPORAL_REMEDY}")
    elif (names := get_column_names(data)) is not None:
        dtypes = list(data.dtypes if hasattr(type(data), "dtypes") else data.schema.types)
        if temporal := {dtype for dtype in set(dtypes) if _TEMPORAL_DTYPE.match(str(dtype))}:
            column = next(i for i, dtype in enumerate(dtypes) if dtype in temporal)
            raise TypeError(
                f"column {names[column]!r} of {name} has dtype {dtypes[column]}; {_TEMPORAL_REMEDY}"
            )


def check_exact_integers(data: Array, converted: np.ndarray, name: str) -> None:
    """Raise InvalidValueError if `data` has an integer that float64 would round.

    Parameters
    ----------
    data : array-like
    converted : ndarray
        `data` as a numeric matrix. If it holds floats, the rounding has already happened, so its large
        values are compared with the originals.
    name : str
        The argument, for the error message.
    """
    for row, column, value in _find_large_values(data, converted):
        if isinstance(value, Integral | Decimal) and int(value) != int(float(value)):
            detail = (
                f", which float64 would round to {int(float(value))}; subtract a common offset from rows and "
                "queries, or convert them to float64 to accept the rounding"
            )
            raise InvalidValueError(name, row, column, f"has {value}", detail)


def _find_large_values(data: Array, converted: np.ndarray) -> Iterator[tuple[int, int, Any]]:
    """Yield the row, column and original value of each element that may have no exact float64."""
    if converted.dtype.itemsize < 8 or not converted.size:
        return
    if converted.dtype.kind in "iu":
        overflow = float(np.iinfo(converted.dtype).max)  # rounds up, and casting it back is undefined
        for span in split_range(len(converted), _VALUES_PER_BLOCK // converted.shape[1]):
            block = converted[span]
            rounded = np.minimum(block.astype(np.float64), np.nextafter(overflow, 0))
            for row, column in np.argwhere(rounded.astype(block.dtype) != block):
                yield span.start + row, column, block[row, column]
        return
    is_frame = get_column_names(data) is not None
    if not (is_frame or isinstance(data, list | tuple) or getattr(data, "dtype", None) == np.dtype(object)):
        return
    is_large = (converted >= EXACT_INTEGER_BOUND) | (converted <= -EXACT_INTEGER_BOUND)
    for column in np.flatnonzero(is_large.any(axis=0)).tolist():
        values = _get_frame_column(data, column) if is_frame else [row[column] for row in data]
        for row in np.flatnonzero(is_large[:, column]).tolist():
            yield row, column, values[row]


def _get_frame_column(frame: Array, column: int) -> list[Any]:
    if hasattr(type(frame), "column_names"):
        return frame.column(column).to_pylist()
    return (frame.iloc[:, column] if hasattr(type(frame), "iloc") else frame[:, column]).to_list()

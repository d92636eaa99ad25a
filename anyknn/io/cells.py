"""Conversion between Arrow columns and NumPy arrays."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
is_missing_marker = re.compile(
    r"|[?.]|-+|#?n[/.]?a\.?|<na>|\\n|[+-]?(nan|inf)|null|none|missing|#[a-z/0]+[!?]", re.IGNORECASE
).fullmatch


def is_text(data_type: pa.DataType) -> bool:
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def normalize_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return one contiguous array, with dictionaries decoded and any text type cast to string."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    return column.cast(pa.string()) if is_text(column.type) else column


def parse_numbers(text: pa.Array, decimal: str = ".") -> np.ndarray:
    """Parse text as float64, with NaN for non-numeric values. True and false are 1 and 0."""
    text = pc.utf8_trim_whitespace(text)
    if decimal == ",":  # a point is then a thousands separator, and must not parse
        text = pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")
    try:
        return text.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
        numbers = pc.if_else(pc.match_substring_regex(text, f"^{NUMBER}$"), text, None).cast(pa.float64())
        booleans = pc.index_in(pc.ascii_lower(text), pa.array(["false", "true"])).cast(pa.float64())
        return pc.coalesce(numbers, booleans).to_numpy(zero_copy_only=False)


def parse_sample(values: Sequence[str]) -> np.ndarray | None:
    """Return the numbers in a sample of one column, with either decimal mark; None if it is mostly text."""
    present = [value.replace(",", ".") for value in values if not is_missing_marker(value)]
    numbers = np.array([float(value) for value in present if re.fullmatch(NUMBER, value)])
    return numbers if 2 * len(numbers) > len(present) else None


def is_counter(numbers: np.ndarray) -> bool:
    return bool((np.diff(numbers) == 1).all() and (numbers % 1 == 0).all())


def to_numbers(column: pa.Array | pa.ChunkedArray, decimal: str = ".") -> np.ndarray:
    """Convert a column to numbers, keeping a numeric dtype. Non-numeric cells become NaN."""
    column = normalize_array(column)
    data_type = column.type
    if pa.types.is_boolean(data_type):
        column = column.cast(pa.uint8())
    elif is_text(data_type):
        return parse_numbers(column, decimal)
    elif pa.types.is_decimal(data_type):  # through text, since Arrow's direct cast does not round correctly
        return parse_numbers(column.cast(pa.string()))
    elif not (pa.types.is_integer(data_type) or pa.types.is_floating(data_type)):
        return np.full(len(column), np.nan)
    return column.to_numpy(zero_copy_only=False)


def stack_columns(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Stack 1-D and 2-D arrays into one C-ordered matrix of their common dtype."""
    if len(parts) == 1 and parts[0].ndim == 2:
        return parts[0]
    if len(parts) > 16 and all(part.ndim == 1 for part in parts):  # column-wise writes thrash the cache
        return np.ascontiguousarray(np.stack(parts).T)
    return np.column_stack(parts)


def to_arrow(values: np.ndarray) -> pa.Array:
    """Convert a 1-D array to Arrow. Objects of mixed types become text."""
    if values.dtype.kind == "S":
        values = np.char.decode(values)
    try:
        return pa.array(values.astype(values.dtype.newbyteorder("="), copy=False))
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return pa.array(values.astype(str))

"""Validation of CSV quoting. Arrow accepts any quote, so a stray one would silently enclose whole rows."""

import re

import numpy as np

from .errors import InputError, Option


def normalize_quotes(data: bytes, delimiter: bytes, name: str, lines_before: int) -> bytes:
    """Return `data` with each cell that starts with a quote well-formed, or raise InputError.

    A cell such as `"Weird Al" Yankovic` is literal text, and is quoted so that it keeps its quotes.
    """
    if b'"' not in data or _is_well_formed(data, delimiter):
        return data

    def normalize_cell(match: re.Match[bytes]) -> bytes:
        if match["closing"] and not match["suffix"].strip():
            return match[0]
        if match["closing"] and delimiter not in match[0] and b"\n" not in match[0]:
            return b'"' + match[0].replace(b'"', b'""') + b'"'
        line = lines_before + data.count(b"\n", 0, match.start()) + 1
        raise make_quote_error(name, line, "opens a quote that is not closed at the end of a cell")

    cell_byte = rb"[^\n" + re.escape(delimiter) + b"]"
    pattern = rb'"(?<!%b")(?:[^"]++|"")*+(?P<closing>"?)(?P<suffix>%b*)' % (cell_byte, cell_byte)
    return re.sub(pattern, normalize_cell, data)


def make_quote_error(name: str, line: int, problem: str, may_be_valid: bool = False) -> InputError:
    return InputError(
        f"{name}, line {line} {problem}; if quotes are ordinary text in this file, set ",
        Option("quotes", False),
        *(("; otherwise set ", Option("quotes", True)) if may_be_valid else ()),
        line=line,
    )


def _is_well_formed(data: bytes, delimiter: bytes) -> bool:
    """Return whether every quote opens a cell, closes one, or is doubled inside one."""
    codes = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(codes == ord('"'))
    is_boundary = np.zeros(256, bool)
    is_boundary[list(delimiter + b'\n"')] = True
    # At either end of the data, clipping selects the quote itself, which counts as a boundary.
    preceding, following = codes.take(quotes[::2] - 1, mode="clip"), codes.take(quotes[1::2] + 1, mode="clip")
    return bool(len(quotes) % 2 == 0 and is_boundary[preceding].all() and is_boundary[following].all())

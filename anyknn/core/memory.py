"""How much memory a search may use."""

import re
from numbers import Real

from ..backends.runtime.batching import get_batch_bytes
from ..backends.runtime.resources import MIN_AVAILABLE_BYTES, get_available_memory
from .errors import ResultTooLargeError

MIN_LIMIT = 1 << 16
_SIZE = re.compile(r"\s*((?:\d+(?:\.\d*)?|\.\d+)(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_ASSUMED_AVAILABLE_BYTES = 4 << 20  # asking the system would slow small searches


class MemoryBudget:
    """An index's `memory_limit`, or by default what the process could allocate when first asked.

    Parameters
    ----------
    limit : int or None
        Bytes.
    """

    def __init__(self, limit: int | None) -> None:
        self.limit = self._total_bytes = limit

    def __reduce__(self) -> tuple[type, tuple[int | None]]:
        return MemoryBudget, (self.limit,)  # another machine may have less memory

    @property
    def total_bytes(self) -> int:
        """The whole budget."""
        self._total_bytes = self._total_bytes or get_available_memory()
        return self._total_bytes

    def get_row_budget(self, required_bytes: int) -> int:
        """Return the memory for rows and their structures. The rest is for batches of queries.

        Parameters
        ----------
        required_bytes : int
            What the rows need.

        Returns
        -------
        int
            Bytes. It may be an underestimate if it is at least `required_bytes`.
        """
        budget = (self._total_bytes or _ASSUMED_AVAILABLE_BYTES) * 3 // 4
        return budget if required_bytes <= budget else self.total_bytes * 3 // 4

    def fits_one_batch(self, size: int) -> bool:
        """Compare working memory with the size of a batch.

        Parameters
        ----------
        size : int
            Bytes.

        Returns
        -------
        bool
        """
        if size <= get_batch_bytes(self._total_bytes or _ASSUMED_AVAILABLE_BYTES):
            return True
        return size <= get_batch_bytes(self.total_bytes)


def parse_limit(limit: int | str | None) -> int | None:
    """Parse the `memory_limit` argument.

    Parameters
    ----------
    limit : int, str or None
        Bytes, or text such as "2GB" or "512 MiB".

    Returns
    -------
    int or None
        Bytes.
    """
    return None if limit is None else parse_size(limit, "memory_limit", MIN_LIMIT)


def parse_size(size: int | str, name: str, minimum: int = 1) -> int:
    """Parse a size argument.

    Parameters
    ----------
    size : int or str
        Bytes, or text such as "2GB" or "512 MiB".
    name : str
        The argument, for error messages.
    minimum : int, default=1

    Returns
    -------
    int
        Bytes.
    """
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary = match.groups("")
        exponent = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        byte_count = float(number) * (1024 if binary else 1000) ** exponent
    elif isinstance(size, Real):
        byte_count = float(size)
    else:
        raise ValueError(f"{name} must be a number of bytes or text such as '2GB', got {size!r}")
    if not byte_count >= minimum:
        raise ValueError(f"{name} must be at least {format_size(minimum)}, got {size!r}")
    return int(min(byte_count, 2**62))


def format_size(size: float) -> str:
    """Format bytes with a decimal unit and three significant digits.

    Parameters
    ----------
    size : float

    Returns
    -------
    str
    """
    size = float(f"{size:.3g}")  # rounded first, so that 999,999 reads as 1 MB
    power = min(5, (len(str(int(size))) - 1) // 3)
    return f"{size / 1000**power:.3g} {['B', 'kB', 'MB', 'GB', 'TB', 'PB'][power]}"


def check_result_fits(size: float, limit: int | None, remedy: str) -> None:
    """Raise `ResultTooLargeError` if a result exceeds the memory limit.

    Parameters
    ----------
    size : float
        Bytes.
    limit : int or None
        None is what the process can still allocate.
    remedy : str
        The end of the error message.
    """
    if size <= (MIN_LIMIT if limit else MIN_AVAILABLE_BYTES):
        return
    allowed = limit or get_available_memory()
    if size > allowed:
        required, usable = format_size(size), format_size(allowed)
        raise ResultTooLargeError(
            f"the result needs about {required}, but only {usable} may be used; {remedy}"
        )

"""Sizes of batches, blocks and tiles."""

MAX_BATCH_BYTES = 64 << 20
_BATCHES_PER_LIMIT = 8


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide, rounding up.

    Parameters
    ----------
    dividend, divisor : int

    Returns
    -------
    int
    """
    return (dividend + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    """Round up to a multiple.

    Parameters
    ----------
    value, multiple : int

    Returns
    -------
    int
    """
    return ceil_div(value, multiple) * multiple


def get_batch_bytes(memory_limit: int | None) -> int:
    """Return the memory that one batch of queries may use.

    Parameters
    ----------
    memory_limit : int or None
        Bytes.

    Returns
    -------
    int
    """
    return min(MAX_BATCH_BYTES, memory_limit // _BATCHES_PER_LIMIT) if memory_limit else MAX_BATCH_BYTES


def get_batch_size(item_bytes: int, memory_limit: int | None) -> int:
    """Return the number of queries, or other items, in one batch.

    Parameters
    ----------
    item_bytes : int
        The working memory of one item.
    memory_limit : int or None
        Bytes.

    Returns
    -------
    int
        At least 1.
    """
    return max(1, get_batch_bytes(memory_limit) // max(1, item_bytes))

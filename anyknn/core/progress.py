"""Reporting the progress of a long call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Progress = Callable[[float], None]
"""Called with the fraction done."""
_MIN_BATCH_SIZE = 2048
_REPORT_COUNT = 50


def limit_batch_size(batch_size: int, query_count: int, progress: Progress | None) -> int:
    """Reduce a batch size so that progress is reported often enough.

    Parameters
    ----------
    batch_size, query_count : int
    progress : callable or None

    Returns
    -------
    int
    """
    return min(batch_size, max(_MIN_BATCH_SIZE, query_count // _REPORT_COUNT)) if progress else batch_size


@contextmanager
def open_progress_reporter(progress: Progress | bool | None) -> Iterator[Progress | None]:
    """Resolve the `progress` argument.

    Parameters
    ----------
    progress : callable, bool or None
        True draws a bar on standard error.

    Yields
    ------
    callable or None
    """
    if not progress or callable(progress):
        yield progress or None
        return
    if progress is not True:
        raise TypeError(f"progress must be True or a function of the fraction done, got {progress!r}")
    import rich.console
    import rich.progress

    with rich.progress.Progress(console=rich.console.Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("Searching", total=1)
        yield lambda fraction: bar.update(task, completed=fraction)

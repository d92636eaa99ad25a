"""Concurrent pipeline stages. Each has a bounded number of items in flight, which bounds memory."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_END: Any = object()


def map_ordered(
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Generator[Result, None, None]:
    """Yield `map(function, items)` in order, computed on a thread pool while the caller produces items."""
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(thread_count, thread_name_prefix="anyknn-io")
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def submit_background(function: Callable[[], Result]) -> Future[Result]:
    """Run `function` on a daemon thread, so that a blocked read of standard input does not delay exit."""
    future: Future[Result] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_function, name="anyknn-io", daemon=True).start()
    return future


def prefetch(items: Iterator[Item]) -> Iterator[Item]:
    """Iterate over `items` one item ahead, on a background thread that starts immediately."""

    def iterate(next_item: Future[Item]) -> Iterator[Item]:
        while (item := next_item.result()) is not _END:
            next_item = submit_background(lambda: next(items, _END))
            yield item

    return iterate(submit_background(lambda: next(items, _END)))

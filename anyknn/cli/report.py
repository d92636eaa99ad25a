"""Diagnostics on standard error: summary lines, warnings and progress."""

import logging
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from ..io import CONTROL_ESCAPES

if TYPE_CHECKING:
    from ..core.planner import Plan


def escape_text(value: object, style: str = "") -> Text:
    """Return `value` as terminal text, with no markup parsed and control characters escaped."""
    return Text(str(value).translate(CONTROL_ESCAPES), style)


def format_count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def print_message(console: Console, topic: str, message: object, style: str) -> None:
    console.print(Text(f"{topic}: ", style) + escape_text(message), soft_wrap=True)


class Report(logging.Handler):
    """As a context manager, it also reports compilation and Python warnings."""

    def __init__(self, quiet: bool = False) -> None:
        super().__init__()
        self.console, self.quiet = Console(stderr=True), quiet
        self._start_time = time.perf_counter()
        self._reported_keys: set[str] = set()
        self._logger, self._warnings = logging.getLogger("anyknn"), warnings.catch_warnings()

    def __enter__(self) -> "Report":
        self._previous_level = self._logger.level
        self._logger.addHandler(self)
        self._logger.setLevel(logging.WARNING if self.quiet else logging.INFO)
        self._warnings.__enter__()
        warnings.showwarning = lambda message, *_, **__: self.warn(str(message))
        return self

    def __exit__(self, *_: object) -> None:
        self._warnings.__exit__(None, None, None)
        self._logger.removeHandler(self)
        self._logger.setLevel(self._previous_level)

    @property
    def elapsed(self) -> str:
        return f"{time.perf_counter() - self._start_time:,.1f} s"

    @property
    def has_compiled(self) -> bool:
        return "compiling" in self._reported_keys

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "compiling", False):
            if self._mark_reported("compiling"):
                self.note("Compiling", "code for this processor; later runs load it from a cache")
        elif record.levelno >= logging.WARNING:
            self.warn(record.getMessage())

    def note(self, topic: str, message: str) -> None:
        if not self.quiet:
            print_message(self.console, topic, message, "bold")

    def note_plan(self, plan: "Plan | None") -> None:
        """Report the backend of `plan`, once per backend."""
        if plan and self._mark_reported(plan.backend):
            self.note("Backend", f"{plan.backend} ({plan.reason})")

    def warn(self, message: str) -> None:
        if self._mark_reported(message):
            print_message(self.console, "Warning", message, "bold yellow")

    def _mark_reported(self, key: str) -> bool:
        """Record `key`, and return whether it is new."""
        is_new = key not in self._reported_keys
        self._reported_keys.add(key)
        return is_new

    def show_spinner(self, activity: str) -> AbstractContextManager[Any]:
        """Show a spinner, for work of unknown duration."""
        return nullcontext() if self.quiet else self.console.status(activity)

    @contextmanager
    def progress(
        self,
        activity: str,
        get_plan: Callable[[], "Plan | None"] = lambda: None,
        writes_to_stdout: bool = False,
    ) -> Iterator[Callable[[int, float], None]]:
        """Yield a callback of (row count, fraction read), which also reports the backend from `get_plan`.

        The bar is hidden if results go to the terminal.
        """
        from rich import progress

        is_hidden = self.quiet or not self.console.is_terminal or (writes_to_stdout and sys.stdout.isatty())
        columns: list[Any] = [activity, progress.BarColumn(24), progress.TaskProgressColumn()]
        columns += ["{task.fields[rate]}", progress.TimeRemainingColumn(), "left"]
        bar = progress.Progress(*columns, console=self.console, transient=True, redirect_stdout=False)
        task, start_time = bar.add_task(activity, total=None, rate=""), time.perf_counter()

        def update(row_count: int, fraction_read: float) -> None:
            self.note_plan(get_plan())
            rate = f"{row_count:,} rows, {row_count / (time.perf_counter() - start_time):,.0f} rows/s"
            bar.update(task, total=1.0 if fraction_read else None, completed=fraction_read, rate=rate)

        with nullcontext() if is_hidden else bar:
            yield update
            self.note_plan(get_plan())

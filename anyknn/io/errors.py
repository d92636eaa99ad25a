"""The error for invalid input. It refers to options as data, so that each front end formats them itself."""

from collections.abc import Callable, Iterable
from typing import NamedTuple


class Option(NamedTuple):
    """A keyword argument of this package's functions, with a value if the message suggests one."""

    name: str
    value: str | bool | None = None

    def __str__(self) -> str:
        return self.name if self.value is None else f"{self.name}={self.value!r}"


Message = list[str | Option]


def join_alternatives(options: Iterable[Option]) -> Message:
    parts: Message = [part for option in options for part in (" or ", option)]
    return parts[1:]


class InputError(ValueError):
    """A message made of text and `Option` parts, with the location of the fault where it is known.

    `row` counts data rows from 0, `line` counts text lines from 1, and `column` is a column name.
    """

    def __init__(
        self, *parts: str | Option, row: int | None = None, line: int | None = None, column: str | None = None
    ) -> None:
        super().__init__(*parts)
        self.row, self.line, self.column = row, line, column

    def format_message(self, format_option: Callable[[Option], str]) -> str:
        return "".join(format_option(part) if isinstance(part, Option) else part for part in self.args)

    def __str__(self) -> str:
        return self.format_message(str)

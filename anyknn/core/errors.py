"""The exceptions that callers may want to tell apart."""

from typing import Any


class InvalidValueError(ValueError):
    """One element of an input is not acceptable.

    Parameters
    ----------
    name : str
        The argument, such as "X" or "queries".
    row, column : int
        The position of the element.
    problem : str
        The part of the message before the position, such as "contains NaN".
    detail : str, default=""
        The part after it.

    Examples
    --------
    >>> import anyknn
    >>> try:
    ...     anyknn.Index([[0, 1], [2, float("nan")]])
    ... except anyknn.InvalidValueError as error:
    ...     print(error.name, error.row, error.column)
    X 1 1
    """

    def __init__(self, name: str, row: int, column: int, problem: str, detail: str = "") -> None:
        super().__init__(f"{name} {problem} at row {row}, column {column}{detail}")
        self.name, self.row, self.column, self.problem, self.detail = (
            name,
            int(row),
            int(column),
            problem,
            detail,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.row, self.column, self.problem, self.detail)

    def shift_rows(self, offset: int) -> "InvalidValueError":
        """Express the position within a larger input.

        Parameters
        ----------
        offset : int
            The row of the larger input at which the checked part begins.

        Returns
        -------
        InvalidValueError
        """
        return type(self)(self.name, self.row + offset, self.column, self.problem, self.detail)


class ResultTooLargeError(MemoryError, ValueError):
    """The requested result is larger than the memory that may be used."""

"""Options that several commands share, declared once as groups."""

import dataclasses
import functools
import inspect
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any

import typer

from ..io.errors import InputError, Option


def option(
    *names: str, help: str, panel: str | None = None, metavar: str | None = None, **keywords: Any
) -> Any:
    return typer.Option(
        *names, help=help, rich_help_panel=panel, metavar=metavar, show_default=False, **keywords
    )


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


def format_flag(option: Option) -> str:
    """Return the command-line form of a keyword argument that an `InputError` refers to."""
    flag = option.name.replace("_", "-")
    if isinstance(option.value, str):
        return f"--{flag} {shlex.quote(option.value)}"
    return f"--no-{flag}" if option.value is False else f"--{flag}"


_column_option = functools.partial(option, panel="Columns", metavar="COLUMN")
_model_option = functools.partial(option, panel="Model")
_reading_option = functools.partial(option, panel="Reading files")
_runtime_option = functools.partial(option, panel="Running")
Missing = StrEnum("Missing", ["error", "skip", "median", "keep"])
Edit = StrEnum("Edit", ["wilson", "hart", "both"])
TieBreak = StrEnum("TieBreak", ["first", "nearest"])

Model = Annotated[str, argument("MODEL", "A model file, or a labelled table to fit on.")]
Train = Annotated[
    list[str], argument("TRAIN...", "Labelled tables: files, directories or patterns; - for standard input.")
]
Queries = Annotated[
    list[str], argument("QUERIES...", "Files, directories or patterns; - for standard input.")
]
Output = Annotated[
    str | None,
    option(
        "-o",
        "--output",
        metavar="FILE",
        help="A .csv, .tsv, .csv.gz or .parquet file. Default: standard output.",
    ),
]
IdColumn = Annotated[
    str | None, _column_option("--id", help="Names each row; copied to the output, and not a feature.")
]
UsedColumns = Annotated[
    list[str] | None,
    _column_option("--columns", help="The features, in order: a,b,c. Default: all the others."),
]
DroppedColumns = Annotated[list[str] | None, _column_option("--drop", help="Columns to exclude: a,b,c.")]
MetricName = Annotated[
    str | None,
    _model_option(
        "--metric", metavar="NAME", help="euclidean (default), manhattan, cosine, or any from 'anyknn info'."
    ),
]
MetricParams = Annotated[
    str | None,
    _model_option("--metric-params", metavar="JSON", help='For metrics that take any: {"V": [1, 4]}.'),
]
MinkowskiOrder = Annotated[
    float | None,
    _model_option("-p", "--p", metavar="P", help="The order of the Minkowski metric. Default: 2."),
]
Verbatim = Annotated[
    bool, option("--verbatim", help="Do not escape text that a spreadsheet would run as a formula.")
]
AsJson = Annotated[bool, option("--json", help="Print JSON, for scripts.")]


@dataclass
class ColumnOptions:
    label: Annotated[
        str | None,
        _column_option("--label", help="What to predict: a name, or a position from 0 (-1 is the last)."),
    ] = None
    id: IdColumn = None
    columns: UsedColumns = None
    drop: DroppedColumns = None


@dataclass
class VoteOptions:
    """The parameters that `tune` selects. None leaves a parameter at the default of the Python class."""

    k: Annotated[
        int | None, _model_option("-k", metavar="N", min=1, help="How many neighbours vote. Default: 5.")
    ] = None
    weights: Annotated[
        str | None, _model_option("--weights", metavar="NAME", help="uniform (default) or distance.")
    ] = None
    p: MinkowskiOrder = None
    scale: Annotated[
        str | None,
        _model_option("--scale", metavar="NAME", help="none (default), minmax, standard or robust."),
    ] = None


@dataclass
class TuningOptions:
    ks: Annotated[
        str | None, _model_option("-k", metavar="LIST", help="To try: 1,5,15 or 1-50. Default: 1-20.")
    ] = None
    weights: Annotated[
        str, _model_option("--weights", metavar="LIST", help="To try, of uniform (default),distance.")
    ] = "uniform"
    ps: Annotated[
        str | None, _model_option("-p", "--p", metavar="LIST", help="Minkowski orders to try: 1,2.")
    ] = None
    scales: Annotated[
        str,
        _model_option("--scale", metavar="LIST", help="To try, of none (default),minmax,standard,robust."),
    ] = "none"
    folds: Annotated[
        int | None,
        _model_option("--folds", "--cv", metavar="N", min=2, help="Default: leave one row out at a time."),
    ] = None
    scoring: Annotated[
        str | None,
        _model_option(
            "--scoring", metavar="NAME", help="One of scikit-learn's. Default: accuracy, or r2 in regression."
        ),
    ] = None


@dataclass
class ModelOptions:
    regression: Annotated[bool, _model_option("--regression", help="Predict a number, not a class.")] = False
    metric: MetricName = None
    metric_params: MetricParams = None
    feature_weights: Annotated[
        list[str] | None,
        _model_option(
            "--feature-weights", metavar="COLUMN=X", help="Factors applied after scaling: age=2,height=0.5."
        ),
    ] = None
    class_weight: Annotated[
        list[str] | None,
        _model_option("--class-weight", metavar="LABEL=X", help="balanced, or factors: spam=3,ham=1."),
    ] = None
    sample_weight: Annotated[
        str | None,
        _model_option("--sample-weight", metavar="COLUMN", help="Multiplies each training row's vote."),
    ] = None
    tie_break: Annotated[
        TieBreak | None,
        _model_option(
            "--tie-break",
            metavar="NAME",
            help="A tied vote goes to the first class (default) or the nearest.",
        ),
    ] = None
    edit: Annotated[
        Edit | None,
        _model_option(
            "--edit",
            metavar="NAME",
            help="Drop noisy rows (wilson), rows that 1-NN does not need (hart), or both.",
        ),
    ] = None


@dataclass
class ReaderOptions:
    missing: Annotated[
        Missing,
        _reading_option(
            "--missing",
            metavar="RULE",
            help="For a missing cell: error (default), skip the row, use the training median, "
            "or keep it for --metric nan_euclidean.",
        ),
    ] = Missing.error
    delimiter: Annotated[
        str | None,
        _reading_option("--delimiter", metavar="CHAR", help="A character, tab or space. Default: detected."),
    ] = None
    header: Annotated[bool | None, _reading_option("--header/--no-header", help="Default: detected.")] = None
    quotes: Annotated[
        bool | None,
        _reading_option("--quotes/--no-quotes", help='Whether " quotes a cell (default) or is text.'),
    ] = None
    decimal: Annotated[
        str | None,
        _reading_option("--decimal", metavar="CHAR", help="A point or a comma. Default: detected."),
    ] = None
    encoding: Annotated[
        str, _reading_option("--encoding", metavar="NAME", help="Such as cp1252. Default: utf-8.")
    ] = "utf-8"

    def to_read_options(self, threads: int | None) -> Any:
        from ..io.source import ReadOptions

        delimiter = {"tab": "\t", "\\t": "\t", "space": " "}.get(self.delimiter or "", self.delimiter)
        if delimiter is not None and (len(delimiter.encode()) != 1 or delimiter in '"\r\n'):
            raise ValueError(f"--delimiter takes one character, tab or space, not {delimiter!r}")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"--decimal takes '.' or ',', not {self.decimal!r}")
        return ReadOptions(
            delimiter, self.header, self.decimal, self.encoding, self.missing.value, threads, self.quotes
        )


@dataclass
class RuntimeOptions:
    backend: Annotated[
        str, _runtime_option("--backend", metavar="NAME", help="auto (default), or one from 'anyknn info'.")
    ] = "auto"
    threads: Annotated[
        int | None, _runtime_option("--threads", metavar="N", min=1, help="Default: every core.")
    ] = None
    device: Annotated[
        list[int] | None, _runtime_option("--device", metavar="N", help="The GPU to use; repeat for several.")
    ] = None
    memory_limit: Annotated[
        str | None,
        _runtime_option("--memory-limit", metavar="SIZE", help="Working memory for the search, such as 2GB."),
    ] = None
    quiet: Annotated[bool, _runtime_option("-q", "--quiet", help="No progress and no summary.")] = False

    @property
    def parameters(self) -> dict[str, Any]:
        """The keyword arguments for `Index` and the estimators."""
        devices = {"device": self.device if self.device[1:] else self.device[0]} if self.device else {}
        return {"backend": self.backend, "n_jobs": self.threads, "memory_limit": self.memory_limit, **devices}


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Expose each dataclass parameter to Typer as its fields, and pass the dataclass to `command`.

    The options that an `InputError` refers to are reported as flags.
    """
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        parameter.name: parameter.annotation
        for parameter in parameters
        if dataclasses.is_dataclass(parameter.annotation)
    }

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{key: values.pop(key) for key in inspect.signature(group).parameters})
        try:
            command(**values)
        except InputError as error:
            raise ValueError(error.format_message(format_flag)) from error

    flattened = [parameter for parameter in parameters if parameter.name not in groups]
    flattened += [
        parameter for group in groups.values() for parameter in inspect.signature(group).parameters.values()
    ]
    flattened = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in flattened]
    vars(wrapper)["__signature__"] = inspect.Signature(flattened)
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in flattened}
    return wrapper

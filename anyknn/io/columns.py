"""Selection of the feature, label and id columns, and matching of query columns to them."""

import difflib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .cells import is_counter, parse_sample
from .errors import InputError, Option
from .source import Source

_is_unnamed = re.compile(r"|Unnamed: \d+|__index_level_\d+__").fullmatch
_is_id = re.compile(
    r"(?i:(.*[_ .-])?id|index|idx|row|row[_ .]?(names?|id|no|number)|no\.?|#)|.*[a-z]I[Dd]"
).fullmatch
is_ambiguous_id_name = re.compile(r"row|no", re.IGNORECASE).fullmatch  # a grid row, nitric oxide
_may_name_measurement = re.compile(r"id|index|row|no", re.IGNORECASE).fullmatch  # ID: inner diameter


@dataclass
class Schema:
    """The training file's columns. It is saved in the model file, whose keys are these field names."""

    columns: list[str]
    is_named: bool
    features: list[int]
    widths: list[int]
    """How many numbers each of `features` holds: more than one in a list column."""
    label: int | None = None
    id: int | None = None
    spellings: list[str] = field(default_factory=list)
    """The original text of each class, if the model stores the classes as numbers."""
    medians: list[float] = field(default_factory=list)
    """Each feature's median, if the model no longer holds every training row."""
    is_headerless_text: bool = False

    @property
    def names(self) -> list[str]:
        return [self.columns[column] for column in self.features]

    @property
    def feature_names(self) -> list[str]:
        """One name per feature, with list columns expanded."""
        return [
            name if width == 1 else f"{name}[{position}]"
            for name, width in zip(self.names, self.widths, strict=True)
            for position in range(width)
        ]

    def get_feature_name(self, feature: int) -> str:
        """Return one feature's name. The features of a sparse matrix, a sole unnamed list, are numbered."""
        if not self.is_named and sum(self.widths) > len(self.columns):
            return str(feature)
        return self.feature_names[feature]


class ColumnSelection(NamedTuple):
    """Column indices in one file."""

    features: list[int]
    label: int | None
    id: int | None


def build_schema(
    source: Source,
    label: str | None = None,
    id: str | None = None,
    columns: Sequence[str] = (),
    drop: Sequence[str] = (),
    requires_label: bool = False,
) -> Schema:
    """Select the features, label and id of a training file. `columns` lists the features in order."""
    label_index = source.default_label if label is None else require_column(source, label, "label")
    if label_index is None and requires_label:
        raise _make_missing_label_error(source)
    used, dropped = require_columns(source, columns, "columns"), require_columns(source, drop, "drop")
    if label_index in used:
        name = source.columns[label_index]
        raise InputError(f"column {name!r} is the label, so it cannot be in ", Option("columns"), column=name)
    id_index = (
        find_column(source, id) if id is not None and (source.is_named or id.lstrip("-").isdigit()) else None
    )
    assigned = {label_index, id_index, *used, *dropped}
    guesses = {column: is_id for column, is_id in _guess_ids(source).items() if column not in assigned}
    ambiguous = [column for column, is_id in guesses.items() if not is_id]
    if ambiguous and not used:
        raise make_ambiguous_id_error(source, ambiguous[0])
    ids = [column for column, is_id in guesses.items() if is_id]
    if id_index is None:
        id_index = min(ids, key=lambda column: bool(_is_unnamed(source.columns[column])), default=None)
    excluded = {label_index, id_index, *ids, *source.auxiliary}
    candidates = list(dict.fromkeys(used)) or [c for c in range(len(source.columns)) if c not in excluded]
    features = [column for column in candidates if column not in dropped]
    if not features:
        raise ValueError(f"no feature columns remain. {_describe_columns(source)}")
    for column in features:
        find_column(source, source.columns[column])  # raises for a duplicate name
    widths = [source.widths.get(column, 1) for column in features]
    schema = Schema(list(source.columns), source.is_named, features, widths, label_index, id_index)
    schema.is_headerless_text = source.is_text and not source.is_named
    return schema


def make_ambiguous_id_error(source: Source, column: int) -> InputError:
    name = source.columns[column] or str(column)
    return InputError(
        f"{source.name}: column {name!r} could be an id or a feature; set ",
        Option("id", name),
        " or ",
        Option("drop", name),
        ", or list the features in ",
        Option("columns"),
        column=name,
    )


def match_columns(
    schema: Schema, source: Source, label: str | None, id: str | None, requires_label: bool
) -> ColumnSelection:
    """Find the schema's columns in `source`: by name if both have names, and otherwise by position."""
    label_index = source.default_label if label is None else require_column(source, label, "label")
    id_index = None if id is None else require_column(source, id, "id")
    if schema.is_named and source.is_named:
        indices = [find_column(source, name, by_position=False) for name in schema.names]
        if missing := [name for name, index in zip(schema.names, indices, strict=True) if index is None]:
            raise InputError(
                f"{source.name} lacks the training column{'s' if missing[1:] else ''} "
                f"{format_names(missing)}. {_describe_columns(source)} Exclude a column when training with ",
                Option("drop"),
                column=missing[0],
            )
        features = [index for index in indices if index is not None]
        for name, width, index in zip(schema.names, schema.widths, features, strict=True):
            if (length := source.get_width([index])) not in (width, 0):
                raise ValueError(
                    f"{source.name}: column {name!r} has {length} values per row, expected {width}"
                )
        default_label, default_id = (
            None if index is None else find_column(source, schema.columns[index], by_position=False)
            for index in (schema.label, schema.id)
        )
    else:
        features, default_label, default_id = _match_by_position(schema, source, label_index, id_index)
    label_index = default_label if label_index is None else label_index
    if requires_label and label_index is None:
        raise _make_missing_label_error(source)
    guessed_ids = (
        column for column in _guess_ids(source) if column not in features and column != label_index
    )
    id_index = next((index for index in (id_index, default_id, *guessed_ids) if index is not None), None)
    return ColumnSelection(features, label_index if requires_label else None, id_index)


def _match_by_position(
    schema: Schema, source: Source, label_index: int | None, id_index: int | None
) -> ColumnSelection:
    """Match a file that has only the features, or the training columns with or without the label."""
    regular_columns = [column for column in range(len(source.columns)) if column not in source.auxiliary]
    assigned = {label_index, id_index, *_guess_ids(source)}
    unassigned = [column for column in regular_columns if column not in assigned]
    has_training_positions = not schema.is_named and len(source.columns) == len(schema.columns)
    if source.get_width(unassigned) == sum(schema.widths):
        if schema.features == sorted(schema.features):
            return ColumnSelection(unassigned, None, None)
        if not has_training_positions:
            raise InputError(
                f"{source.name} matches by position, so its columns could be in the training file's order or "
                f"in the model's ({format_names(schema.names)}); give both files column names, or list ",
                Option("columns"),
                " in the training file's order",
            )
    training_columns = list(range(len(schema.columns)))
    for layout in (training_columns, [column for column in training_columns if column != schema.label]):
        for columns in (regular_columns, list(range(len(source.columns)))):
            position: dict[int | None, int] = dict(zip(layout, columns, strict=False))
            if len(layout) == len(columns):
                features = [position[column] for column in schema.features]
                has_width = source.get_width(features) == sum(schema.widths)
                if has_width and label_index not in features and id_index not in features:
                    return ColumnSelection(features, position.get(schema.label), position.get(schema.id))
    raise ValueError(
        f"{source.name} has {source.get_width(unassigned)} columns, but the training rows have "
        f"{sum(schema.widths)} features. Without names on both sides, columns match by position: give only "
        "the features, or the training file's columns in its order"
    )


def find_column(source: Source, name: str, by_position: bool = True) -> int | None:
    """Return the index of the column with this name, else this casefolded name, else this position."""
    exact, casefolded = source.column_indices
    indices = exact.get(name) or casefolded.get(name.strip().casefold(), [])
    if len(indices) > 1:
        raise ValueError(f"{source.name} has {len(indices)} columns called {name!r}; give each its own name")
    if indices:
        return indices[0]
    if not (by_position and re.fullmatch(r"-?\d+", name)):
        return None
    columns = [column for column in range(len(source.columns)) if column not in source.auxiliary]
    return columns[int(name)] if -len(columns) <= int(name) < len(columns) else None


def require_column(source: Source, name: str, option: str) -> int:
    if source.is_sparse:
        raise InputError(Option(option, name), f": columns cannot be selected in the sparse {source.name}")
    index = find_column(source, name)
    if index is None:
        close_matches = difflib.get_close_matches(name, source.columns, 1, 0.75) if source.is_named else []
        hint = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
        raise InputError(
            Option(option, name), f": no such column.{hint} {_describe_columns(source)}", column=name
        )
    return index


def require_columns(source: Source, names: Sequence[str], option: str) -> list[int]:
    """Each of `names` is a column name or a comma-separated list of them."""
    split = [[name] if name in source.columns else name.split(",") for name in names]
    return [require_column(source, name, option) for parts in split for name in parts]


def format_names(items: Any, max_count: int = 12, get_name: Callable[[Any], str] = str) -> str:
    """List the names of `items`, with the middle elided if there are more than `max_count`."""
    if len(items) <= max_count:
        return ", ".join(get_name(item) or "(unnamed)" for item in items)
    return ", ..., ".join(
        format_names(part, max_count, get_name) for part in (items[: max_count - 3], items[-2:])
    )


def _make_missing_label_error(source: Source) -> InputError:
    expected = "name" if source.is_named else "position from 0, or -1 for the last"
    return InputError(
        "set ", Option("label"), f" to the label column's {expected}. {_describe_columns(source)}"
    )


def _describe_columns(source: Source) -> str:
    if source.is_named:
        return f"{source.name} has the columns {format_names(source.columns)}."
    return f"{source.name} has no column names, so its columns are {format_names(source.columns, 6)}."


def _guess_ids(source: Source) -> dict[int, bool]:
    """Map each column that may be an id to True, or to False if it may equally be a feature.

    The candidates are a pandas index, any column called "id", and leading columns that are unnamed or named
    like an id. Their first values decide.
    """
    guesses: dict[int, bool] = {}
    for column, name in enumerate(source.columns if source.is_named else ()):
        is_leading = len(guesses) == column
        if column in source.auxiliary:
            guesses[column] = True
        elif name.casefold() == "id" or (is_leading and (_is_id(name) or _is_unnamed(name))):
            numbers = parse_sample(source.sample_column(column))
            if numbers is None:
                guesses[column] = True
                continue
            has_fractions = bool((numbers != np.floor(numbers)).any())
            # Distinct ids beyond 2**53 can round to one float64.
            has_repeats = len(set(numbers)) < len(numbers) and abs(numbers).max() < 2**53
            if is_ambiguous_id_name(name):
                if not (has_fractions or has_repeats):
                    guesses[column] = is_counter(numbers)
            elif not (has_fractions and _may_name_measurement(name)):
                guesses[column] = not (has_fractions or has_repeats)
    return {c: is_id for c, is_id in guesses.items() if source.columns[c] or c not in source.auxiliary}

"""Summaries of how the input was read, and warnings about likely mistakes."""

import shlex
import unicodedata
from typing import Any

import numpy as np

from ..io.columns import Schema, format_names
from ..io.reader import Reader
from ..io.training import TrainingTable
from .report import Report, format_count

SAMPLE_VALUES = 1 << 18
DOMINANT_FRACTION = 0.85
_LP_METRICS = ("euclidean", "l2", "sqeuclidean", "manhattan", "l1", "cityblock", "chebyshev", "minkowski")


def describe_reading(report: Report, topic: str, reader: Reader, *extra_details: str) -> None:
    other_files = f" and {format_count(len(reader.files) - 1, 'more file')}" if reader.files[1:] else ""
    details = [format_count(reader.n_rows, "row"), *extra_details]
    if reader.selection.id is not None:
        details.append(f"ids from {reader.source.columns[reader.selection.id] or '(unnamed column)'}")
    if not (reader.is_training or (reader.schema.is_named and reader.source.is_named)):
        details.append("columns matched by position")
    report.note(
        topic, f"{reader.source.name}{other_files} ({reader.source.description}): {', '.join(details)}"
    )
    if not reader.is_training and reader.selection.id in reader.selection.features:
        report.warn("the id column is one of the model's features; to exclude it, fit with --id")
    affected_columns = format_names(
        np.flatnonzero(reader.missing_counts), get_name=reader.schema.get_feature_name
    )
    if reader.skipped_row_count:
        skipped_rows = format_count(reader.skipped_row_count, "row")
        report.note("Skipped", f"{skipped_rows} with missing values in {affected_columns or 'the label'}")
    missing_cells = format_count(int(reader.missing_counts.sum()), "cell")
    if reader.options.missing == "median" and affected_columns:
        report.note("Filled", f"{missing_cells} with the training median, in {affected_columns}")
    if reader.options.missing == "keep" and affected_columns:
        report.note("Kept", f"{missing_cells} as NaN, in {affected_columns}")


def describe_training(report: Report, training: TrainingTable, topic: str = "Training") -> None:
    schema, reader = training.schema, training.reader
    details = [format_count(sum(schema.widths), "feature")]
    if schema.label is not None and training.targets is not None:
        target_description = (
            "a number"
            if training.classes is None
            else format_count(len(training.classes), "class", "classes")
        )
        name = schema.columns[schema.label]
        details.append(f"label {'in column ' if name.isdigit() else ''}{name} ({target_description})")
    describe_reading(report, topic, reader, *details)
    if schema.is_named:
        used_columns = {*schema.features, schema.label, schema.id}
        unused = [name for column, name in enumerate(schema.columns) if column not in used_columns]
        report.note(
            "Features", format_names(schema.names) + (f"; excluded: {format_names(unused)}" if unused else "")
        )
    if isinstance(training.rows, np.ndarray):
        _warn_of_row_numbers(report, training.rows, schema)
    if training.classes is not None and training.classes.dtype == object:
        _warn_of_similar_labels(report, training.classes)


def describe_model(report: Report, model: Any, source: str | None = None) -> None:
    is_classifier = hasattr(model, "classes_")
    details = ["classifier" if is_classifier else "regressor", f"k = {model.n_neighbors}"]
    metric, p = model.effective_metric_, model.effective_metric_params_.get("p")
    details += [f"{metric} p = {p:g}" if metric == "minkowski" else str(metric), f"{model.weights} weights"]
    details.append(f"{model.scale} scaling" if model.scale else "no scaling")
    if source:
        rows = format_count(model.n_samples_fit_, "row")
        details.append(f"{rows} x {format_count(model.n_features_in_, 'feature')} from {source}")
    report.note("Model", ", ".join(details))


def warn_of_dominant_column(
    report: Report, rows: np.ndarray, schema: Schema, metric: Any, scaling: Any
) -> None:
    if metric not in _LP_METRICS or rows.shape[1] < 2 or (scaling and (scaling.weights != 1).any()):
        return
    sample = rows[:: 1 + len(rows) // max(64, SAMPLE_VALUES // rows.shape[1])].astype(np.float64)
    variances = (scaling.apply(sample) if scaling else sample).var(axis=0)
    dominant = int(variances.argmax())
    if (
        np.count_nonzero(variances) > 1
        and (fraction := variances[dominant] / variances.sum()) >= DOMINANT_FRACTION
    ):
        report.warn(
            f"column {schema.feature_names[dominant]!r} makes up {min(fraction, 0.999):.1%} of the squared "
            "distance between rows, so it dominates the others; --scale standard equalizes them"
        )


def warn_of_escaped_cells(report: Report, cell_count: int) -> None:
    if cell_count:
        report.warn(
            f"added a leading apostrophe to {format_count(cell_count, 'cell')} that a spreadsheet would "
            "run as a formula; --verbatim or Parquet output leaves text unchanged"
        )


def _warn_of_similar_labels(report: Report, classes: np.ndarray) -> None:
    seen: dict[str, str] = {}
    for label in classes:
        similar = seen.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        if similar != label and len(label) > 1:  # single letters often differ only by case
            report.warn(f"the labels {similar!r} and {label!r} are similar, but are two classes")
            return


def _warn_of_row_numbers(report: Report, rows: np.ndarray, schema: Schema) -> None:
    first_column = rows[:1000, 0].astype(np.float64)
    if len(first_column) > 2 and schema.features[0] == 0 and (np.diff(first_column) == 1).all():
        name = shlex.quote(schema.names[0])
        report.warn(
            f"column {name} is a row counter, but is used as a feature; give --id {name} if it is an id"
        )

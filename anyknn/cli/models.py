"""Construction of a fitted estimator from command-line options."""

import json
from dataclasses import asdict
from importlib import import_module
from typing import Any

import numpy as np

import anyknn

from ..backends.metrics import get_metric_names, make_metric
from ..io.cells import to_arrow, to_numbers
from ..io.columns import Schema, format_names
from ..io.container import MAGIC
from ..io.discovery import read_magic
from ..io.pipeline import submit_background
from ..io.predict import get_schema
from ..io.training import TrainingTable, read_training
from . import summary
from .options import ColumnOptions, Edit, ModelOptions, ReaderOptions, RuntimeOptions, VoteOptions
from .report import Report, format_count


def is_model_file(name: str) -> bool:
    return name.lower().endswith(".anyknn") or read_magic(name) == MAGIC


def load_or_fit(
    name: str,
    column_options: ColumnOptions,
    vote: VoteOptions,
    model_options: ModelOptions,
    reading: ReaderOptions,
    running: RuntimeOptions,
    report: Report,
) -> Any:
    """Load the model file `name`, or fit a model on the labelled table `name`."""
    if not is_model_file(name):
        return fit_model(
            read_training_table([name], column_options, model_options, reading, running, report),
            vote,
            model_options,
            running,
            report,
        )
    fit_only_options: dict[str, object] = {
        "--columns": column_options.columns,
        "--drop": column_options.drop,
        "--scale": vote.scale,
        "--feature-weights": model_options.feature_weights,
        "--sample-weight": model_options.sample_weight,
        "--edit": model_options.edit,
    }
    model = anyknn.load(name, **running.parameters)
    if not hasattr(model, "predict_from_neighbors"):
        raise ValueError(f"{name} holds a {type(model).__name__}; use it from Python, with anyknn.load")
    classes = getattr(model, "classes_", None)
    fit_only_options["--regression"] = model_options.regression and classes is not None
    if given := [option for option, value in fit_only_options.items() if value]:
        raise ValueError(f"{given[0]} was fixed when {name} was fitted; give it to 'anyknn fit' instead")
    spellings = get_schema(model).spellings
    if changes := get_vote_parameters(vote) | get_model_parameters(model_options, classes, spellings):
        state = model.fitted_state()
        model.set_params(**resolve_minkowski_metric(changes, vote.p)).restore(state)
    _check_k(model.n_neighbors, model.n_samples_fit_)
    summary.describe_model(report, model, name)
    return model


def read_training_table(
    names: list[str],
    column_options: ColumnOptions,
    model_options: ModelOptions,
    reading: ReaderOptions,
    running: RuntimeOptions,
    report: Report,
    requires_id: bool = False,
) -> TrainingTable:
    if model_file := next(filter(is_model_file, names), None):
        raise ValueError(f"{model_file} is a model file, and this command needs a labelled table")
    # scikit-learn is slow to import, so that overlaps with reading.
    import_future = submit_background(lambda: import_module("anyknn.estimators.kneighbors"))
    with report.progress("Reading") as progress:
        training = read_training(
            names,
            reading.to_read_options(running.threads),
            target="number" if model_options.regression else "class",
            label=column_options.label,
            id=column_options.id,
            columns=column_options.columns or (),
            drop=column_options.drop or (),
            sample_weight=model_options.sample_weight,
            requires_id=requires_id,
            progress=progress,
        )
    import_future.result()
    summary.describe_training(report, training)
    _check_labels_are_classes(training, report)
    return training


def fit_model(
    training: TrainingTable,
    vote: VoteOptions,
    model_options: ModelOptions,
    running: RuntimeOptions,
    report: Report,
) -> Any:
    from ..estimators.base import FittedState
    from ..preprocessing.scaling import learn_scaling

    schema = training.schema
    parameters = resolve_minkowski_metric(
        get_vote_parameters(vote) | get_table_parameters(training, model_options), vote.p
    )
    estimator_class = anyknn.KNeighborsRegressor if model_options.regression else anyknn.KNeighborsClassifier
    model = estimator_class(**parameters, **running.parameters)
    check_missing_policy(training.reader.options.missing, model.metric)
    # Learned before editing, since editing selects rows under this scaling.
    with training.locate_errors():
        scaling = learn_scaling(training.rows, model.scale, model.feature_weights)

    def restore_state() -> None:  # and not `fit`, which would copy the rows and sort the labels again
        classes = None if training.classes is None else [training.classes]
        names = np.array(schema.feature_names, object) if schema.is_named else None
        model.restore(FittedState(training.rows, training.targets, classes, training.weights, names, scaling))

    with training.locate_errors():
        restore_state()
        if model_options.edit:
            _edit_training_rows(training, model, model_options.edit, running, report)
            restore_state()
        _check_k(model.n_neighbors, len(training.rows))
        model.plan(1)  # checks the metric, the backend and the values now, and not at the first prediction
    model.schema_, model.ids_ = asdict(schema), training.ids
    summary.describe_model(report, model)
    summary.warn_of_dominant_column(report, training.rows, schema, model.effective_metric_, scaling)
    return model


def get_vote_parameters(vote: VoteOptions) -> dict[str, Any]:
    if vote.weights not in (None, "uniform", "distance"):
        raise ValueError(f"--weights takes uniform or distance, not {vote.weights!r}")
    if vote.scale not in (None, "none", "minmax", "standard", "robust"):
        raise ValueError(f"--scale takes none, minmax, standard or robust, not {vote.scale!r}")
    scale = None if vote.scale == "none" else vote.scale
    given = {"n_neighbors": vote.k, "weights": vote.weights, "p": vote.p, "scale": scale}
    return {name: value for name, value in given.items() if value is not None}


def get_table_parameters(training: TrainingTable, model_options: ModelOptions) -> dict[str, Any]:
    parameters = get_model_parameters(model_options, training.classes, training.schema.spellings)
    if model_options.feature_weights:
        parameters["feature_weights"] = _parse_feature_weights(model_options.feature_weights, training.schema)
    return parameters


def get_model_parameters(
    model_options: ModelOptions, classes: Any, spellings: list[str] | None
) -> dict[str, Any]:
    classifier_options = {
        "--class-weight": model_options.class_weight,
        "--tie-break": model_options.tie_break,
        "--edit": model_options.edit,
    }
    if classes is None and (given := [option for option, value in classifier_options.items() if value]):
        raise ValueError(f"{given[0]} applies only to classification")
    if model_options.metric == "precomputed":
        raise ValueError("--metric precomputed applies only to 'anyknn search'")
    parameters = parse_metric_options(model_options.metric, model_options.metric_params)
    if model_options.tie_break:
        parameters["tie_break"] = model_options.tie_break.value
    if model_options.class_weight == ["balanced"]:
        parameters["class_weight"] = "balanced"
    elif model_options.class_weight:
        labels = classes.tolist()
        label_names = spellings or list(map(str, labels))
        factors = _parse_factors(model_options.class_weight, "--class-weight", label_names)
        parameters["class_weight"] = {
            labels[label_names.index(name)]: factor for name, factor in factors.items()
        }
    return parameters


def parse_metric_options(metric: str | None, metric_params: str | None) -> dict[str, Any]:
    """Return the keyword arguments that --metric and --metric-params set."""
    parameters: dict[str, Any] = {}
    if metric:
        if metric not in (names := get_metric_names()):
            raise ValueError(f"--metric {metric} is unknown; choose from {', '.join(sorted(names))}")
        parameters = {"metric": metric, "metric_params": None}
    if metric_params:
        try:
            parameters["metric_params"] = {
                key: np.array(value, np.float64) if isinstance(value, list) else value
                for key, value in json.loads(metric_params).items()
            }
        except (ValueError, TypeError, AttributeError):
            raise ValueError(
                '--metric-params takes a JSON object of numbers or rectangular lists, such as {"V": [1, 4]}'
            ) from None
    return parameters


def check_missing_policy(policy: str, metric: Any) -> None:
    if policy == "keep" and not make_metric(metric).allows_nan:
        raise ValueError("--missing keep requires --metric nan_euclidean")


def resolve_minkowski_metric(parameters: dict[str, Any], p: float | None) -> dict[str, Any]:
    if p is None:
        return parameters
    if parameters.get("metric", "minkowski") != "minkowski":
        raise ValueError(
            f"-p is the order of the Minkowski metric, so it cannot go with --metric {parameters['metric']}"
        )
    return parameters | {"metric": "minkowski"}


def _parse_feature_weights(entries: list[str], schema: Schema) -> np.ndarray:
    factors = _parse_factors(entries, "--feature-weights", schema.names)
    return np.repeat([factors.get(name, 1.0) for name in schema.names], schema.widths)


def _parse_factors(entries: list[str], option: str, valid_names: list[str]) -> dict[str, float]:
    """Parse NAME=FACTOR entries, repeated or comma-separated."""
    casefolded, factors = {name.casefold(): name for name in valid_names}, {}
    for entry in entries:
        for pair in entry.split(",") if entry.rpartition("=")[0] not in valid_names else [entry]:
            name, _, factor = (part.strip() for part in pair.rpartition("="))
            if name not in valid_names and name.casefold() not in casefolded:
                raise ValueError(
                    f"{option} takes NAME=FACTOR, not {pair!r}; the names are {format_names(valid_names)}"
                )
            try:
                value = float(factor)
            except ValueError:
                value = np.nan
            if not 0 <= value < np.inf:
                raise ValueError(f"{option} {pair}: the factor must be a number, 0 or more")
            factors[name if name in valid_names else casefolded[name.casefold()]] = value
    return factors


def _check_k(k: int, n_rows: int) -> None:
    if k > n_rows:
        raise ValueError(f"-k must be at most the {format_count(n_rows, 'training row')}, got {k}")


def _check_labels_are_classes(training: TrainingTable, report: Report) -> None:
    classes = training.classes
    if classes is None or len(classes) <= 20:
        return
    numbers = to_numbers(to_arrow(classes), training.reader.source.decimal)
    if np.isfinite(numbers).all() and ((numbers % 1).any() or 10 * len(classes) > len(training.rows)):
        report.warn(
            f"the label has {len(classes):,} different numbers; for a numeric target, give --regression"
        )


def _edit_training_rows(
    training: TrainingTable, model: Any, method: Edit, running: RuntimeOptions, report: Report
) -> None:
    editor_classes = {Edit.wilson: anyknn.EditedNearestNeighbors, Edit.hart: anyknn.CondensedNearestNeighbors}
    metric_parameters = {"metric": model.metric, "p": model.p, "metric_params": model.metric_params}
    scaling, original_count = model.scaling_, len(training.rows)
    rows = scaling.apply(training.rows) if scaling else training.rows
    kept_indices, targets = np.arange(original_count), training.targets
    for name, editor_class in editor_classes.items():
        if method in (name, Edit.both):
            editor = editor_class(**metric_parameters, **running.parameters)
            rows, targets = editor.fit_resample(rows, targets)
            kept_indices = kept_indices[editor.sample_indices_]
    training.keep_rows(kept_indices)
    report.note("Edited", f"kept {len(kept_indices):,} of {format_count(original_count, 'row')}")
    if method != Edit.wilson and model.n_neighbors > 1:
        report.warn(
            f"condensing keeps the rows that 1-NN needs, so k = {model.n_neighbors} may be inaccurate; "
            "give -k 1"
        )

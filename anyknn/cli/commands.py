"""The commands that work on files."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console

import anyknn

from .options import (
    AsJson,
    ColumnOptions,
    DroppedColumns,
    IdColumn,
    MetricName,
    MetricParams,
    MinkowskiOrder,
    Missing,
    Model,
    ModelOptions,
    Output,
    Queries,
    ReaderOptions,
    RuntimeOptions,
    Train,
    TuningOptions,
    UsedColumns,
    Verbatim,
    VoteOptions,
    argument,
    option,
)
from .report import Report, format_count


def predict(
    model: Model,
    queries: Queries,
    column_options: ColumnOptions,
    vote: VoteOptions,
    model_options: ModelOptions,
    reading: ReaderOptions,
    running: RuntimeOptions,
    output: Output = None,
    verbatim: Verbatim = False,
    probabilities: Annotated[
        bool, option("--probabilities", "--proba", help="Add each class's fraction of the vote.")
    ] = False,
    neighbors: Annotated[
        bool, option("--neighbors", "--neighbours", help="Add each neighbour, its distance and its label.")
    ] = False,
    scheduler: Annotated[
        str | None,
        option(
            "--scheduler",
            metavar="ADDRESS",
            panel="Running",
            help="Run Parquet on this Dask cluster, or on a new one: local. -o is then a directory.",
        ),
    ] = None,
) -> None:
    """Predict each row of the queries, in order: its id, the prediction and the confidence."""
    from ..io.predict import get_last_plan, predict_file
    from ..io.writer import TableWriter
    from . import models

    options: dict[str, Any] = {
        "id": column_options.id,
        "probabilities": probabilities,
        "neighbors": neighbors,
    }
    options["reading"] = reading.to_read_options(running.threads)
    with Report(running.quiet) as report:
        if scheduler:
            default_options = VoteOptions(), ModelOptions(), ColumnOptions(id=column_options.id)
            if not models.is_model_file(model) or (vote, model_options, column_options) != default_options:
                raise ValueError(
                    "--scheduler requires a model file and no model options; pass them to 'anyknn fit'"
                )
            if len(queries) > 1 or output is None:
                raise ValueError(
                    "--scheduler needs one Parquet file or directory of queries, and a directory after -o"
                )
            from .cluster import predict_on_cluster

            predict_on_cluster(
                Path(model),
                Path(queries[0]),
                Path(output),
                scheduler,
                running=running,
                report=report,
                **options,
            )
            return
        _check_files(output, [model, *queries], column_options)
        fitted = models.load_or_fit(model, column_options, vote, model_options, reading, running, report)
        writer = TableWriter(output, verbatim)
        with report.progress("Predicting", lambda: get_last_plan(fitted), output is None) as progress:
            reader = predict_file(fitted, queries, writer, progress=progress, **options)
        _report_results(report, reader, writer)


def fit(
    train: Train,
    output: Annotated[
        str, option("-o", "--output", metavar="FILE", help="The model file to write, such as model.anyknn.")
    ],
    column_options: ColumnOptions,
    vote: VoteOptions,
    model_options: ModelOptions,
    reading: ReaderOptions,
    running: RuntimeOptions,
) -> None:
    """Turn a labelled table into a model file."""
    from . import models

    _check_files(None, train, column_options, other_outputs=[output])
    with Report(running.quiet) as report:
        training = models.read_training_table(
            train, column_options, model_options, reading, running, report, requires_id=True
        )
        _save_model(models.fit_model(training, vote, model_options, running, report), output, report)


def tune(
    train: Train,
    column_options: ColumnOptions,
    tuning_options: TuningOptions,
    model_options: ModelOptions,
    reading: ReaderOptions,
    running: RuntimeOptions,
    output: Annotated[
        str | None, option("-o", "--output", metavar="FILE", help="Write the best model here.")
    ] = None,
    plot: Annotated[
        str | None, option("--plot", metavar="FILE", help="Draw score against k: a .png, .svg or .pdf file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Choose k, and optionally the weights, p and the scaling, by cross-validation."""
    from . import models, tuning

    _check_files(None, train, column_options, other_outputs=[output, plot])
    grid = tuning.build_grid(tuning_options, model_options)
    tuning.check_plot(plot)
    with Report(running.quiet) as report:
        training = models.read_training_table(
            train, column_options, model_options, reading, running, report, requires_id=True
        )
        with report.show_spinner("Tuning"):
            search_cv = tuning.cross_validate(training, grid, tuning_options, model_options, running)
        if as_json:
            _print_json(tuning.summarize_results(search_cv))
        else:
            tuning.print_results(search_cv, Console(highlight=False))
        best_model = models.fit_model(
            training, tuning.get_best_vote(search_cv), model_options, running, report
        )
        if plot:
            tuning.save_plot(search_cv, plot)
            _report_written(report, "the plot", plot)
        if output:
            _save_model(best_model, output, report)


def evaluate(
    model: Model,
    column_options: ColumnOptions,
    vote: VoteOptions,
    model_options: ModelOptions,
    reading: ReaderOptions,
    running: RuntimeOptions,
    test: Annotated[
        list[str] | None,
        argument("[TEST]...", "Labelled tables. Default: each training row is predicted from the others."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Score a model: accuracy, recall and a confusion matrix, or regression errors."""
    from ..io.predict import Predictor, get_last_plan
    from . import models, summary
    from .evaluation import ClassificationScores, RegressionScores

    _check_files(None, [model, *(test or [])], column_options)
    with Report(running.quiet) as report:
        predictor = Predictor(
            models.load_or_fit(model, column_options, vote, model_options, reading, running, report)
        )
        scores = RegressionScores() if predictor.labels is None else ClassificationScores(predictor.labels)
        with report.progress("Evaluating", lambda: get_last_plan(predictor.model)) as progress:
            if test:
                target = "number" if predictor.labels is None else "class"
                options = reading.to_read_options(running.threads)
                reader = predictor.open_reader(test, options, label=column_options.label, target=target)
                for result in predictor.search(reader, progress=progress):
                    if len(result.indices):
                        scores.add(result.batch.labels, predictor.vote(result)[0])
                summary.describe_reading(report, "Test", reader)
                if reader.n_rows == reader.skipped_row_count:
                    raise ValueError(f"{reader.source.name} has no rows to score")
            else:
                report.note("Test", "each training row, predicted from the others")
                if predictor.schema.medians:
                    report.warn("--edit selected these rows, so this score is biased; give a test file")
                scores.add(
                    predictor.decode_targets(predictor.state.targets), predictor.predict_leave_one_out()
                )
    if as_json:
        _print_json(scores.summarize())
    else:
        scores.print_summary(Console(highlight=False))


def explain(
    model: Model,
    queries: Queries,
    column_options: ColumnOptions,
    vote: VoteOptions,
    model_options: ModelOptions,
    reading: ReaderOptions,
    running: RuntimeOptions,
    row: Annotated[
        list[int] | None,
        option(
            "--row", metavar="N", min=0, help="A query row, counted from 0 (the default). Repeat for several."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show why a row gets its prediction: the votes, the neighbours, and each feature's contribution."""
    from ..io.predict import Predictor, get_last_plan
    from . import explanation, models

    _check_files(None, [model, *queries], column_options)
    with Report(running.quiet) as report:
        predictor = Predictor(
            models.load_or_fit(model, column_options, vote, model_options, reading, running, report)
        )
        # A missing value in a row that is not explained is no error.
        if reading.missing == Missing.error:
            reading = dataclasses.replace(reading, missing=Missing.skip)
        reader = predictor.open_reader(
            queries, reading.to_read_options(running.threads), id=column_options.id
        )
        explanations = explanation.explain_rows(predictor, reader, row or [0])
        report.note_plan(get_last_plan(predictor.model))
    if as_json:
        _print_json(explanations)
    else:
        explanation.print_explanations(explanations, Console(highlight=False))


def search(
    base: Annotated[str, argument("BASE", "The rows to search: a file, a directory or a pattern.")],
    reading: ReaderOptions,
    running: RuntimeOptions,
    queries: Annotated[
        list[str] | None, argument("[QUERIES]...", "Default: each row of BASE, with itself left out.")
    ] = None,
    output: Output = None,
    verbatim: Verbatim = False,
    k: Annotated[int, option("-k", metavar="N", min=1, help="How many neighbours. Default: 5.")] = 5,
    metric: MetricName = None,
    metric_params: MetricParams = None,
    p: MinkowskiOrder = None,
    id: IdColumn = None,
    columns: UsedColumns = None,
    drop: DroppedColumns = None,
) -> None:
    """Find each query's nearest rows and their distances."""
    from ..backends.metrics import make_metric
    from ..io.search import search_file
    from ..io.training import read_training
    from ..io.writer import TableWriter
    from . import models, summary

    _check_files(output, [base, *(queries or [])], ColumnOptions())
    if models.is_model_file(base):
        raise ValueError(f"{base} is a model file; for its neighbours, use 'anyknn predict --neighbors'")
    metric_options = models.resolve_minkowski_metric(models.parse_metric_options(metric, metric_params), p)
    metric_object = make_metric(
        metric or "minkowski", 2 if p is None else p, metric_options.get("metric_params")
    )
    models.check_missing_policy(reading.missing, metric_object)
    options = reading.to_read_options(running.threads)
    with Report(running.quiet) as report:
        with report.progress("Reading") as progress:
            rows = read_training(
                [base],
                options,
                target=None,
                id=id,
                columns=columns or (),
                drop=drop or (),
                requires_id=not queries,
                keeps_sparse=True,
                progress=progress,
            )
        summary.describe_training(report, rows, "Base")
        with rows.locate_errors():
            index = anyknn.Index(rows.rows, metric_object, **running.parameters, copy=False)
        writer = TableWriter(output, verbatim)
        with report.progress("Searching", lambda: index.last_plan, output is None) as progress:
            reader = search_file(index, rows, queries, writer, k, id=id, progress=progress)
        _report_results(report, reader, writer)


def _check_files(
    table: str | None,
    inputs: list[str],
    column_options: ColumnOptions,
    other_outputs: Sequence[str | None] = (),
) -> None:
    """Validate the input and output paths before reading anything."""
    from ..io.atomic import check_writable
    from ..io.discovery import expand_paths, get_input_paths
    from ..io.writer import check_format

    if inputs.count("-") > 1:
        raise ValueError("standard input (-) can be given only once")
    label = column_options.label or ""
    files = [*get_input_paths(expand_paths(inputs)), label if label.endswith(".npy") else ""]
    check_format(table)
    outputs = [name for name in (table, *other_outputs) if name is not None]
    if len({Path(name).resolve() for name in outputs}) < len(outputs):
        raise ValueError(f"{outputs[0]} is given for two outputs")
    for name in outputs:
        check_writable(name, files)


def _save_model(model: Any, output: str, report: Report) -> None:
    from ..core.memory import format_size

    anyknn.save(model, output)
    _report_written(report, f"the model ({format_size(Path(output).stat().st_size)})", output)


def _report_results(report: Report, reader: Any, writer: Any) -> None:
    from . import summary

    if not reader.is_training:
        summary.describe_reading(report, "Queries", reader)
    summary.warn_of_escaped_cells(report, writer.escaped_cell_count)
    _report_written(report, format_count(reader.n_rows, "row"), writer.path)


def _report_written(report: Report, description: str, output: str | None) -> None:
    report.note("Wrote", f"{description} to {output or 'standard output'} in {report.elapsed}")


def _print_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False, default=str))

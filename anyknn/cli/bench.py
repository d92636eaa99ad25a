"""`anyknn bench`: compare the backends and the installed peers, on a table or on generated data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from .options import ColumnOptions, ReaderOptions, argument, expand_option_groups, option
from .report import escape_text

if TYPE_CHECKING:
    from ..bench.case import Case, Data, Result

DEFAULT_ROWS, DEFAULT_COLUMNS, DEFAULT_QUERIES = [1000, 10_000, 100_000], [3, 16, 128], 1000
_data, _search, _method = (partial(option, panel=name) for name in ("Data", "Search", "Method"))


@dataclass
class Sizes:
    n_rows: Annotated[
        str | None, _data("--n-rows", metavar="N,...", help="Rows to generate, or to sample from the table.")
    ] = None
    n_columns: Annotated[str | None, _data("--n-columns", metavar="N,...", help="Columns to generate.")] = (
        None
    )
    n_queries: Annotated[
        int | None, _data("--n-queries", metavar="N", min=1, help="Queries to generate, hold out or keep.")
    ] = None
    self_query: Annotated[bool, _data("--self", help="Find each row's neighbours instead.")] = False


@dataclass
class Search:
    k: Annotated[int, _search("-k", metavar="N", min=1, help="Neighbours to find. Default: 10.")] = 10
    radius: Annotated[float | None, _search("--radius", metavar="R", help="Search a radius instead.")] = None
    metric: Annotated[str, _search("--metric", metavar="NAME", help="Default: euclidean.")] = "euclidean"
    p: Annotated[float, _search("-p", "--p", metavar="P", help="The order of the Minkowski metric.")] = 2
    threads: Annotated[int | None, _search("--threads", metavar="N", min=1, help="Default: every core.")] = (
        None
    )


@expand_option_groups
def bench(
    sizes: Sizes,
    search: Search,
    column_options: ColumnOptions,
    reading: ReaderOptions,
    tables: Annotated[
        list[str] | None, argument("TABLE", "Rows to search. Without any, data is generated.")
    ] = None,
    queries: Annotated[
        str | None, _data("--queries", metavar="FILE", help="Default: rows held out of the table.")
    ] = None,
    data: Annotated[
        str | None,
        _data(
            "--data",
            metavar="NAME",
            help="gaussian (default), uniform, clusters, ..., or fashion-mnist[:DIRECTORY].",
        ),
    ] = None,
    gpu: Annotated[
        bool, _data("--gpu", help="Check the GPU backends against the CPU, and time them against GPU peers.")
    ] = False,
    gpu_cases: Annotated[
        str | None, _data("--cases", metavar="NAME,...", help="With --gpu, such as k100. Default: all.")
    ] = None,
    contenders: Annotated[
        str | None, _method("--contenders", metavar="NAME,...", help="Such as auto,faiss. Default: all.")
    ] = None,
    repeats: Annotated[int, _method("--repeats", metavar="N", min=1, help="Timed runs. Default: 3.")] = 3,
    timeout: Annotated[float, _method("--timeout", metavar="SECONDS", help="For one run. Default: 30.")] = 30,
    json_file: Annotated[
        Path | None, option("--json", metavar="FILE", help="Also write every figure as JSON.")
    ] = None,
    plot_directory: Annotated[
        Path | None, option("--plots", metavar="DIRECTORY", help="Also plot ratios, times and winners.")
    ] = None,
) -> None:
    """Compare every backend and installed peer for speed, memory and wrong neighbours."""
    from ..bench import Settings, datasets, gpu_suite, report, run
    from ..io.atomic import check_writable, open_atomic
    from ..io.discovery import expand_paths, strip_array_selector

    settings = Settings(repeats, timeout, economical=gpu)
    if search.p != 2 and search.metric not in ("minkowski", "p"):
        raise ValueError("-p is the order of the Minkowski metric; give --metric minkowski with it")
    if tables and data:
        raise ValueError("give either a table or --data")
    if queries and (sizes.self_query or not tables):
        raise ValueError("--queries requires a table to search, and cannot be combined with --self")
    if gpu and (tables or data or sizes.n_columns or sizes.self_query or search != Search()):
        raise ValueError("--gpu defines its own data and searches; use --cases, --n-rows and --n-queries")
    if gpu_cases and not gpu:
        raise ValueError("--cases requires --gpu")
    if json_file:
        check_writable(
            json_file, map(strip_array_selector, expand_paths([*(tables or []), *filter(None, [queries])]))
        )
    if plot_directory:
        plot_directory.mkdir(parents=True, exist_ok=True)
        check_writable(plot_directory / "ratios.png")

    console, names = Console(), _parse_names(contenders)
    options = {**vars(search), "contenders": names}
    if gpu:
        cases = [
            case
            for row_count in _parse_counts(sizes.n_rows, "--n-rows", [0])
            for case in gpu_suite.create_cases(_parse_names(gpu_cases), names, row_count, sizes.n_queries)
        ]
        console.print(escape_text("{gpu}; {processor}\n".format_map(report.describe_machine(has_gpu=True))))
    elif tables:
        arrays = _read_tables(tables, queries, column_options, reading.to_read_options(search.threads))
        cases = _create_sampled_cases(Path(tables[0]).name, arrays, sizes, options)
    elif data and data.partition(":")[0] == "fashion-mnist":
        images = datasets.fashion_mnist(data.partition(":")[2] or None)
        cases = _create_sampled_cases("Fashion-MNIST", (images.X, images.X_test), sizes, options)
    else:
        cases = _create_generated_cases(data or "gaussian", sizes, options)

    results: list[Result] = []
    for result in run(cases, settings):
        _print_result(console, result, results)
        results.append(result)
        if json_file:  # after every case, so that an interrupted run keeps its measurements
            with open_atomic(json_file) as stream:
                stream.write(report.format_json(results).encode())
    if len(results) > 1:
        console.print(_create_table(report.SUMMARY_COLUMNS, list(map(report.format_summary_row, results))))
        if not gpu and (mean := report.compute_mean_ratio(results)):
            console.print(f"Geometric mean of the ratios: {mean:.2f}x", highlight=False)
    if plot_directory:
        from ..bench.plots import PLOTS

        for name, plot in PLOTS.items():
            if figure := plot(results):
                figure.savefig(path := plot_directory / f"{name}.png")
                console.print(escape_text(f"Wrote {path}"))
    if any(result.has_fault for result in results):
        raise typer.Exit(1)


def _parse_names(text: str | None) -> list[str] | None:
    return text.replace(",", " ").split() if text else None


def _parse_counts(text: str | None, flag: str, default: list[int]) -> list[int]:
    if text is None:
        return default
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and not word.startswith("0") for word in words):
        raise ValueError(f"{flag} must be positive integers, such as 1000,50000, got {text!r}")
    return sorted(set(map(int, words)))


def _read_tables(
    tables: list[str], queries: str | None, column_options: ColumnOptions, options: Any
) -> "Data":
    import numpy as np

    from ..io.reader import Reader
    from ..io.training import compute_column_medians, read_training

    selection: dict[str, Any] = {"columns": column_options.columns or (), "drop": column_options.drop or ()}
    table = read_training(
        tables, options, target=None, label=column_options.label, id=column_options.id, **selection
    )
    if queries is None:
        return table.rows, None
    batches = Reader([queries], table.schema, options, medians=partial(compute_column_medians, table.rows))
    return table.rows, np.concatenate([table.rows[:0], *(batch.features for batch in batches)])


def _create_sampled_cases(name: str, arrays: "Data", sizes: Sizes, options: dict[str, Any]) -> list["Case"]:
    from ..bench import Case
    from ..bench.datasets import split_queries

    if sizes.n_columns:
        raise ValueError("--n-columns is for generated data; choose a table's columns with --columns")
    X, queries = arrays
    if sizes.self_query:
        queries = None
    elif queries is None:
        X, queries = split_queries(X, sizes.n_queries or max(1, min(10_000, len(X) // 5)))
    else:
        queries = queries[: sizes.n_queries]
    counts = _parse_counts(sizes.n_rows, "--n-rows", [len(X)])
    if counts[-1] > len(X):
        raise ValueError(
            f"--n-rows must be at most {len(X):,}, the rows to search in {name}, got {counts[-1]}"
        )

    def sample_rows(count: int) -> "Data":
        return X if count == len(X) else split_queries(X, count)[1], queries

    return [
        Case(f"{name} {count:,} x {X.shape[1]}", partial(sample_rows, count), series=name, **options)
        for count in counts
    ]


def _create_generated_cases(distribution: str, sizes: Sizes, options: dict[str, Any]) -> list["Case"]:
    from ..bench import Case
    from ..bench.datasets import generate

    query_count = None if sizes.self_query else sizes.n_queries or DEFAULT_QUERIES
    rows = _parse_counts(sizes.n_rows, "--n-rows", DEFAULT_ROWS)
    return [
        Case(
            f"{distribution} {n:,} x {d}",
            partial(generate, distribution, n, d, query_count),
            series=distribution,
            **options,
        )
        for n, d in product(rows, _parse_counts(sizes.n_columns, "--n-columns", DEFAULT_COLUMNS))
    ]


def _create_table(columns: Sequence[str], rows: list[list[str]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for index, column in enumerate(columns):
        table.add_column(column, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(escape_text, row))
    return table


def _print_result(console: Console, result: "Result", earlier_results: list["Result"]) -> None:
    """A missing contender is listed only in the first case that has it."""
    from ..bench import report

    job, shape, subject, baseline = result.job, result.shape, result.subject, result.baseline
    assert job and shape
    listed = {entry.contender for earlier in earlier_results for entry in earlier.measurements}
    entries = [
        each for each in result.measurements if each.status != "missing" or each.contender not in listed
    ]
    entries.sort(key=lambda entry: entry.seconds)
    search = f"k = {job.k}" if job.radius is None else f"radius {job.radius:g}"
    title = f"{result.case.name}, {shape.queries:,} queries, {search}, {job.metric}"
    lines = [f"{entry.contender}: {entry.note}" for entry in entries if entry.note]
    if job.device != "cpu" and (
        exact := [each.contender for each in entries if each.is_anyknn and each.best]
    ):
        lines.append(f"Identical to the CPU on {shape.queries_checked} sampled queries: {', '.join(exact)}")
    if result.plan[0]:
        lines.append("The planner chose {}: {}".format(*result.plan))
    if subject and baseline and result.ratio:
        lines.append(f"Ratio: {result.ratio:.2f}x ({baseline.contender} / {subject.contender})")
    console.print(escape_text(title + (", on a built index" if job.timed == "queries" else ""), "bold"))
    console.print(_create_table(report.DETAIL_COLUMNS, list(map(report.format_detail_row, entries))))
    console.print(escape_text("\n".join([*lines, ""])))

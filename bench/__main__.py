"""Run the project's benchmark suites. Prints Markdown tables, and writes JSON to bench/results/."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from anyknn.bench import Case, Result, Settings, Workload, plots, report, run
from anyknn.core.memory import format_size

from . import estimators, files, scale, search, startup
from .data import MissingDataError, Sizer

ROOT = Path(__file__).resolve().parent.parent
MAX_SLOWDOWN = 1.05


def define_regression(size: Sizer) -> Iterator[Case | Workload]:
    """A cross-section of the other suites, for `--against`."""
    for name in ("brute", "tree", "latency"):
        yield from search.SUITES[name]()
    yield from (case for case in search.define_sweep() if case.radius)
    yield from estimators.define_small_jobs(size)
    yield from files.define_small_job(size)
    yield from startup.define_imports(size)


SUITES = {
    **{name: lambda size, define=define: define() for name, define in search.SUITES.items()},
    "startup": startup.define_suite,
    "estimators": estimators.define_suite,
    "files": files.define_suite,
    "scale": scale.define_suite,
}
COMPANIONS = {"tree": ["build"], "latency": ["startup", "memory"], "all": list(SUITES)}


def select_cases(suite: str, options: argparse.Namespace) -> Iterator[Case | Workload]:
    """Yield the cases to run, loading each one's data in turn, and report those whose data is missing."""
    define = define_regression if suite == "regression" else SUITES[suite]
    cases = define(lambda count: max(count // 200, min(count // 20, 100)) if options.quick else count)
    for index, case in enumerate(case for case in cases if options.only in case.name):
        if options.quick and suite == "planner" and index % 17:
            continue
        first, *others = case.contenders
        if options.against:
            others = [f"{first}@{options.against}"]
        names = [first] if options.alone else [first, *others]
        if isinstance(case, Workload):
            setups = {name: case.contenders[name.partition("@")[0]] for name in names}
            yield replace(
                case, contenders=setups, is_equivalent=None if options.against else case.is_equivalent
            )
            continue
        try:
            X, queries = case.data()
        except MissingDataError as error:
            print_row([case.name, f"skipped: {error}"])
            continue
        if options.quick:
            X, queries = X[: max(100 + len(X) // 2000, 2 * case.k)], None if queries is None else queries[:20]
        yield replace(case, data=lambda data=(X, queries): data, contenders=names)


def print_row(cells: Sequence[str]) -> None:
    print("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")


def format_memory_row(result: Result) -> list[str]:
    entry, result_bytes = result.measurements[0], 16 * result.shape.queries * result.job.k
    size = entry.status if entry.peak_bytes is None else format_size(max(0, entry.peak_bytes - result_bytes))
    return [result.case.name, result.plan[0] or "", size]


def run_suite(suite: str, options: argparse.Namespace) -> list[Result]:
    is_memory = suite == "memory" and not options.against
    # A partial run never overwrites the figures of a complete one.
    is_partial = bool(options.quick or options.only or options.alone or options.against)
    path = options.results / f"{suite}{'-partial' if is_partial else ''}.json"
    columns = ("Case", "Backend", "Beyond input and result") if is_memory else report.SUMMARY_COLUMNS
    print(f"\n## {suite}\n")
    print_row(columns)
    print("|---" * len(columns) + "|")
    settings, results = Settings(1 if is_memory else options.repeats, options.timeout, economical=True), []
    for result in run(select_cases(suite, options), settings):
        results.append(result)
        print_row(format_memory_row(result) if is_memory else report.format_summary_row(result))
        for entry in result.measurements:
            is_routine = entry.status in ("unsupported", "too slow") or (
                entry.status == "missing" and entry.is_anyknn
            )
            if options.verbose or (entry.note and not is_routine):
                cells = filter(None, [*report.format_detail_row(entry), entry.note, *(entry.plan or ())])
                print("    " + ", ".join(cells), file=sys.stderr)
        path.write_text(report.format_json(results))
    if mean := report.compute_mean_ratio(results):
        count = sum(bool(result.ratio) for result in results)
        print_row([f"**Geometric mean of {count}**", "", "", "", "", f"**{mean:.2f}x**"])
    entries = [
        entry for result in results if result.job and not result.case.avx2 for entry in result.measurements
    ]
    print(*{f"\n- {entry.contender}: {entry.software}": None for entry in entries if entry.software}, sep="")
    if suite == "planner" and (figure := plots.plot_winners(results)):
        figure.savefig(path.with_suffix(".png") if is_partial else ROOT / "docs" / "winners.png")
    if suite == "logn" and (figure := plots.plot_times(results)):
        figure.savefig(path.with_suffix(".png"))
    return results


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="+", choices=[*SUITES, "regression", "all"])
    parser.add_argument("--only", default="", metavar="SUBSTRING", help="only cases with this in their name")
    parser.add_argument("--repeats", type=int, help="timed runs (default 3, or 21 with --against)")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one run")
    parser.add_argument("--quick", action="store_true", help="tiny data, to check that the suite runs")
    others = parser.add_mutually_exclusive_group()
    others.add_argument("--alone", action="store_true", help="time anyknn without its peers")
    others.add_argument("--against", type=Path, metavar="DIRECTORY", help="compare with another checkout")
    parser.add_argument("--verbose", "-v", action="store_true", help="show every contender, and the plan")
    parser.add_argument("--results", type=Path, default=ROOT / "bench" / "results", metavar="DIRECTORY")
    options = parser.parse_args()
    if options.against and not (options.against / "anyknn" / "__init__.py").exists():
        parser.error(f"--against must be a checkout of anyknn, got {options.against}")
    if options.repeats is None:
        options.repeats = 1 if options.quick else 21 if options.against else 3
    return options


def main() -> int:
    options = parse_options()
    sys.stdout.reconfigure(line_buffering=True)
    options.results.mkdir(parents=True, exist_ok=True)
    machine = report.describe_machine()
    print(f"{machine['processor']}, {machine['cores']} cores, {' '.join(machine['vector_extensions'])}")
    if options.quick:
        print("Quick run on tiny data: the figures mean nothing.")
    suites = dict.fromkeys(each for name in options.suites for each in (name, *COMPANIONS.get(name, ())))
    results = [result for suite in suites if suite != "all" for result in run_suite(suite, options)]
    if options.against:
        slower = [result for result in results if not result.ratio or 1 / result.ratio > MAX_SLOWDOWN]
        print(f"\nOver {MAX_SLOWDOWN}x the other checkout's time, or failed: {len(slower)} of {len(results)}")
        for result in slower:
            print(f"- {result.case.name}" + (f": {1 / result.ratio:.2f}x" if result.ratio else ""))
    if faults := [result.case.name for result in results if result.has_fault]:
        print(f"\nanyknn failed or was wrong in: {'; '.join(faults)}", file=sys.stderr)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())

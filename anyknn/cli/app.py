"""Command registration and error reporting."""

import os
from collections.abc import Sequence
from typing import Annotated

import typer

import anyknn

from . import bench, commands, system
from .options import expand_option_groups, option

INTERRUPTED = 130

app = typer.Typer(
    help="Exact k-nearest-neighbour prediction and search on CSV, Parquet and NumPy files.",
    epilog="Start with: anyknn predict train.csv queries.csv --label kind -o out.csv",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    commands.predict,
    commands.fit,
    commands.tune,
    commands.evaluate,
    commands.explain,
    commands.search,
    system.demo,
    system.info,
    system.warmup,
):
    app.command()(expand_option_groups(command))
app.command()(bench.bench)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"anyknn {anyknn.__version__}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[
        bool, option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Declare --version."""


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) or "out of memory"


def run(arguments: Sequence[str]) -> int:
    """Run a command and return its exit status. With ANYKNN_TRACEBACK=1, exceptions propagate."""
    try:
        app(list(arguments), prog_name="anyknn")
    except SystemExit as exit_request:
        return int(exit_request.code or 0)
    except KeyboardInterrupt:
        return INTERRUPTED
    except (ValueError, TypeError, OSError, MemoryError, ImportError, NotImplementedError) as error:
        if os.environ.get("ANYKNN_TRACEBACK"):
            raise
        from rich.console import Console

        from .report import print_message

        print_message(Console(stderr=True), "Error", _format_error(error), "bold red")
        return 1
    return 0

"""`anyknn bench` on the CPU."""

import json

import numpy as np
import pytest

from tests.bench.common import invoke_command


@pytest.fixture
def table(tmp_path):
    rows = np.random.default_rng(0).integers(100, size=(50, 2))
    lines = [f"{i},{a},{b},{'xy'[i % 2]}" for i, (a, b) in enumerate(rows)]
    (path := tmp_path / "[red]$t^$.csv").write_text("\n".join(["id,a,b,kind", *lines]))
    return path


def test_command_on_a_table_with_queries(table, tmp_path):
    (queries := tmp_path / "queries.csv").write_text("b,a\n1.5,2\n3,4\n5,6\n")
    options = ["--contenders", "numpy,scipy", "--repeats", 1, "--json", output := tmp_path / "out.json"]
    outcome = invoke_command(table, "--label", "kind", "--queries", queries, "--radius", 30, *options)
    assert outcome.exit_code == 0 and table.name in outcome.output and "Ratio" in outcome.output
    (case,) = json.loads(output.read_text())["cases"]
    assert [case[key] for key in ("rows", "columns", "queries", "radius")] == [50, 2, 3, 30]
    assert [(each["status"], each["wrong_share"]) for each in case["contenders"].values()] == [("ok", 0)] * 2


def test_command_on_a_grid_draws_three_plots(tmp_path):
    options = ["--contenders", "auto,numpy", "--repeats", 1, "--json", tmp_path / "out.json"]
    outcome = invoke_command("--n-rows", "30,60", "--n-columns", 3, "--self", "--plots", tmp_path, *options)
    assert outcome.exit_code == 0 and "Geometric mean" in outcome.output
    assert {path.stem for path in tmp_path.glob("*.png")} == {"ratios", "times", "winners"}
    cases = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert [(case["rows"], case["queries"]) for case in cases] == [(30, 30), (60, 60)]
    assert all(case["planner"]["backend"] in outcome.output for case in cases)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--contenders fais", "unknown contender 'fais'"),
        ("--data normal", "unknown distribution"),
        ("--n-rows 10,000", "positive integers"),
        ("--n-rows 5", "10"),
        ("--n-rows 1000000000000000", "fewer rows"),
        ("--radius -1", "negative"),
        ("--timeout 0", "timeout"),
        ("-p 3", "minkowski"),
        ("--gpu -k 5", "--gpu defines its own"),
        ("--gpu --cases k10", "unknown GPU case"),
        ("--cases k100", "requires --gpu"),
        ("TABLE", "--drop kind"),
        ("TABLE --label kind --n-rows 41", "at most 40"),
        ("TABLE --label kind --n-queries 50", "cannot hold out"),
        ("TABLE --json TABLE", "never overwritten"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message, table):
    error = invoke_command(*[table if word == "TABLE" else word for word in arguments.split()]).exception
    assert isinstance(error, ValueError) and message in str(error)

"""`python -m bench`, on tiny data."""

import json
import os
import subprocess
import sys
from pathlib import Path

from bench.__main__ import SUITES

ROOT = Path(__file__).parents[2]


def run_suite(directory, suite, *arguments):
    variables = {**os.environ, "ANYKNN_DATA": str(directory), "ANYKNN_BENCH_CACHE": str(directory)}
    command = [sys.executable, "-m", "bench", suite, "--quick", "--results", directory, *arguments]
    output = subprocess.check_output(command, cwd=ROOT, env=variables, text=True)
    return output, json.loads((directory / f"{suite}-partial.json").read_text())["cases"]


def test_suite_runs_and_reports_missing_data(tmp_path):
    output, cases = run_suite(tmp_path, "uncompiled", "--alone")
    assert "skipped: no glove50.npz" in output
    statuses = [(case["columns"], case["contenders"]["numpy"]["status"]) for case in cases]
    assert statuses == [(32, "ok"), (128, "ok"), (768, "ok")]


def test_workload_is_compared_with_another_checkout(tmp_path):
    (package := tmp_path / "anyknn").mkdir()
    (package / "__init__.py").write_text("")
    (package / "__main__.py").write_text("open(__file__ + '.ran', 'w').close()")
    output, (case,) = run_suite(tmp_path, "regression", "--against", tmp_path, "--only", "anyknn --help")
    assert [entry["status"] for entry in case["contenders"].values()] == ["ok", "ok"]
    assert (package / "__main__.py.ran").exists() and "other checkout's time" in output


def test_no_case_is_in_two_suites():
    names = [
        case.name for suite in ("brute", "hard", "pruning", "tree", "sweep") for case in SUITES[suite](int)
    ]
    assert len(names) == len(set(names)) > 80

import csv
import io
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from anyknn.cli.app import run

ROOT = Path(__file__).parents[2]


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return list(csv.DictReader(io.StringIO(self.out)))

    def column(self, name):
        return [row[name] for row in self.rows]


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run a command in this process, in an empty directory. It must succeed, or with `fails` fail cleanly."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "110")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "ANYKNN_TRACEBACK"):
        monkeypatch.delenv(name, raising=False)

    def call(line, *arguments, fails=False):
        result = CommandResult(run([*line.split(), *map(str, arguments)]), *capsys.readouterr())
        assert bool(result.status) == fails, result.err
        return result

    return call


def start_process(line, **options):
    """Start the command in a subprocess."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "TERM": "xterm"}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(
        [sys.executable, "-m", "anyknn", *line.split()], env=environment, **pipes | options
    )


def write_csv(name, header, rows):
    with open(name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows] if header else rows)


class Dataset(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    queries: np.ndarray
    query_labels: np.ndarray


@pytest.fixture
def sample(cli):
    """Writes train.csv (a, b, kind, c) and queries.csv (ref, a, b, c, kind), with overlapping classes."""
    random = np.random.default_rng(0)
    codes = random.choice(3, 120, p=[0.55, 0.3, 0.15])
    X = (random.normal(codes[:, None], size=(120, 3)) * [1, 2, 3]).round(2)
    y = np.array(["pear", "fig", "apple"])[codes]
    train = [[*row[:2], kind, row[2]] for row, kind in zip(X[:90].tolist(), y[:90], strict=True)]
    write_csv("train.csv", ["a", "b", "kind", "c"], train)
    write_csv(
        "queries.csv",
        ["ref", "a", "b", "c", "kind"],
        [[f"{i:03}", *X[90 + i].tolist(), y[90 + i]] for i in range(30)],
    )
    return Dataset(X[:90], y[:90], X[90:], y[90:])


@pytest.fixture
def raw_data():
    if not os.environ.get("ANYKNN_DATA"):
        pytest.skip("ANYKNN_DATA does not name a directory of real data")
    return Path(os.environ["ANYKNN_DATA"], "raw").resolve()

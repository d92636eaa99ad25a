"""Behaviour that needs a subprocess: pipes, signals, a terminal and start-up."""

import gzip
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from anyknn.io.atomic import open_atomic
from anyknn.io.text import CHUNK_CHARACTERS
from tests.cli.conftest import ROOT, start_process, write_csv

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals and terminals")


def test_help_loads_no_numerical_library():
    code = "import sys; from anyknn.cli.app import run; run(['predict', '--help']); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert "Predict each row" in output
    assert not {"numpy", "pyarrow", "sklearn", "numba", "dask"} & set(output.splitlines()[-1].split())


def test_gzipped_standard_input_with_a_progress_bar_on_a_terminal(cli, sample):
    controller_file, terminal = os.openpty()
    process = start_process("predict train.csv - --label kind --id ref", stderr=terminal)
    os.close(terminal)
    process.stdin.write(gzip.compress(Path("queries.csv").read_bytes()))
    process.stdin.close()
    output = b""
    try:
        while chunk := os.read(controller_file, 4096):
            output += chunk
    except OSError:  # how Linux ends a terminal's output
        os.close(controller_file)
    with process:
        assert (
            process.stdout.read().decode() == cli("predict train.csv queries.csv --label kind --id ref").out
        )
    assert b"Predicting" in output and b"rows/s" in output


def test_files_need_no_pandas(cli, sample):
    Path("pandas.py").write_text("raise ImportError")  # `python -m` looks in the current directory first
    with start_process("predict train.csv queries.csv --label kind --id ref") as process:
        assert (
            process.communicate()[0].decode()
            == cli("predict train.csv queries.csv --label kind --id ref").out
        )


@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGHUP", "SIGKILL"])
def test_a_signal_leaves_the_old_output_and_no_lasting_temporary_file(cli, sample, signal_name):
    Path("out.csv").write_text("old")
    reset_hangup = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # pytest may run under nohup
    with start_process(
        "predict train.csv - --label kind --backend numpy -o out.csv", preexec_fn=reset_hangup
    ) as process:
        process.stdin.write(b"a,b,c\n" + b"1.00000000000000000000,2,3\n" * (CHUNK_CHARACTERS // 27 + 10))
        process.stdin.flush()
        while not list(Path().glob(".out.csv.*")):
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(getattr(signal, signal_name))
        assert process.wait(60) == (-signal.SIGKILL if signal_name == "SIGKILL" else 130)
        assert b"Traceback" not in process.stderr.read()
    assert Path("out.csv").read_text() == "old"
    if signal_name == "SIGKILL":
        cli("predict train.csv queries.csv --label kind -o out.csv")
    assert sorted(os.listdir()) == ["out.csv", "queries.csv", "train.csv"]


def test_a_live_writer_keeps_its_temporary_file(tmp_path):
    path = tmp_path / "out[1].csv"
    (tmp_path / ".out[1].csv.0123abcd.partial").touch()
    (unrelated := tmp_path / ".out[1].csv.gz.0123abcd.partial").touch()
    with open_atomic(path) as outer:
        outer.write(b"outer")
        with open_atomic(path) as inner:
            inner.write(b"inner")
    assert path.read_text() == "outer" and set(tmp_path.iterdir()) == {path, unrelated}


def test_output_to_an_open_descriptor_appends(cli, sample):
    command = "predict train.csv queries.csv --label kind"
    Path("all.csv").write_text("earlier\n")
    with open("all.csv", "ab") as file:
        cli(f"{command} -o /dev/fd/{file.fileno()}")
        with start_process(f"{command} -o /dev/stdout", stdout=file) as process:
            process.communicate()
    assert Path("all.csv").read_text() == "earlier\n" + 2 * cli(command).out


@pytest.mark.parametrize("option", ["", "--verbatim", "-o"])
def test_control_characters_are_escaped_on_a_terminal_only(cli, monkeypatch, option):
    label = "\x1b]0;title\x07\x9b2J"
    write_csv("train.csv", ["a", "kind"], [[0, label]])
    write_csv("queries.csv", ["id", "a"], [["p\x1b[2J", 0]])
    command = "predict train.csv queries.csv --label kind -k 1 --probabilities"
    assert cli(command).column("prediction") == [label]
    controller, terminal = os.openpty()
    with (
        open(controller, "rb", 0) as controller_file,
        open(terminal, "w") as stdout,
        monkeypatch.context() as patch,
    ):
        patch.setattr(sys, "stdout", stdout)
        cli(f"{command} {option} {os.ttyname(terminal) if option == '-o' else ''}")
        lines = controller_file.readline().decode() + controller_file.readline().decode()
    assert lines.count(r"\x1b]0;title\x07\x9b2J") == 2 and r"p\x1b[2J" in lines
    assert "".join(lines.splitlines()).isprintable()

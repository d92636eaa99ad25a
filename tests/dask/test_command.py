"""`anyknn predict --scheduler` writes what one process writes, and resumes only the same job."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import anyknn
from anyknn.cli.app import run
from tests import datasets, oracle

X, QUERIES = datasets.make("ties", 200, 90, 3)
LABELS = np.random.default_rng(0).choice(["007", "NA", "pear"], 200)
PART_NAMES = [f"part-{number:06}.parquet" for number in range(5)]


def write_queries(path, row_slice, queries=QUERIES, **options):
    columns = {
        "id": np.arange(len(queries))[row_slice],
        **dict(zip("abc", queries[row_slice].T, strict=True)),
    }
    pq.write_table(pa.table(columns), path, **options)


def fit(k=5):
    assert run(["fit", "train.parquet", "--label", "kind", "-k", str(k), "-o", "model.anyknn", "-q"]) == 0


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """A model, and three files of queries that make five parts: three, an empty one, and one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("anyknn.cli.cluster.MIN_PART_ROWS", 20)
    pq.write_table(pa.table({**dict(zip("abc", X.T, strict=True)), "kind": LABELS}), "train.parquet")
    fit()
    os.mkdir("in")
    write_queries("in/2.parquet", slice(0, 55), row_group_size=10)
    write_queries("in/9.parquet", slice(0, 0))
    write_queries("in/10.parquet", slice(55, 90))


@pytest.fixture
def predict(cluster, client):
    def predict(*options, source="in", output="out"):
        arguments = ["model.anyknn", source, "-o", output, "--scheduler", cluster.scheduler_address]
        return run(["predict", *arguments, "--id", "id", *options])

    return predict


def assert_matches_single_process(*options):
    assert run(["predict", "model.anyknn", "in", "-o", "single.parquet", "--id", "id", *options]) == 0
    assert pq.read_table("out").to_pydict() == pq.read_table("single.parquet").to_pydict()


def get_part_versions(directory="out"):
    return {
        path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path(directory).rglob("part-*")
    }


def test_parts_equal_one_process_and_the_oracle(predict):
    assert predict("--neighbors", "--proba") == 0
    assert sorted(os.listdir("out")) == ["_anyknn_job", *PART_NAMES]
    assert_matches_single_process("--neighbors", "--proba")
    table = pq.read_table("out")
    assert table["id"].to_pylist() == list(range(90))
    assert table["neighbor_5"].to_pylist() == oracle.search(X, QUERIES, 5)[1][:, 4].tolist()


def test_partition_keys_and_a_range_index_equal_one_process(predict, capsys):
    import pandas as pd

    shutil.rmtree("in")
    os.makedirs("in/c=1")
    frame = pd.DataFrame(QUERIES[:, :2], pd.RangeIndex(101, 191, name="id"), ["a", "b"])
    frame.to_parquet("in/c=1/0.parquet", row_group_size=30)
    for key in ("1", "-2"):
        next(Path("in").iterdir()).rename(f"in/c={key}")
        assert predict("--neighbors") == 0
        assert pq.read_table("out")["id"].to_pylist() == list(range(101, 191))
        assert_matches_single_process("--neighbors")
    next(Path("in").iterdir()).rename("in/c=text")
    assert predict() == 1
    assert "--missing skip" in capsys.readouterr().err


def test_a_rerun_does_only_the_missing_parts(predict, capsys):
    assert predict() == 0
    os.remove(f"out/{PART_NAMES[1]}")
    os.utime("in/2.parquet")  # a new time stamp is not a change
    before = get_part_versions()
    assert predict() == 0
    assert "4 of 5 parts already done" in capsys.readouterr().err
    assert before.items() < get_part_versions().items()
    assert_matches_single_process()


def test_an_interrupted_run_resumes_and_publishes_no_partial_result(predict, monkeypatch):
    from anyknn.cli import cluster

    def interrupted(client, job, pending, report, run_parts=cluster._run_parts):
        run_parts(client, job, dict(list(pending.items())[:2]), report)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(cluster, "_run_parts", interrupted)
        assert predict() == 130
    before = get_part_versions()
    assert sorted(before) == PART_NAMES[:2] and not list(Path("out").glob("part-*"))
    assert predict() == 0
    assert before.items() < get_part_versions().items()
    assert_matches_single_process()


def change_values_only():
    write_queries("in/10.parquet", slice(55, 90), -QUERIES)
    os.utime("in/10.parquet", ns=(0, 0))


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda: fit(1), []),
        (change_values_only, []),
        (lambda: os.remove("in/2.parquet"), []),
        (str, ["--proba"]),
    ],
    ids=["model", "values", "files", "options"],
)
def test_any_change_redoes_every_part(predict, change, options):
    os.utime("in/10.parquet", ns=(0, 0))
    assert predict() == 0
    before = get_part_versions()
    change()
    assert predict(*options) == 0
    assert not before.items() & get_part_versions().items()
    assert_matches_single_process(*options)


@pytest.mark.parametrize("step", ["load", "predict_file"])
@pytest.mark.parametrize("overwrite", [os.replace, shutil.copyfile])
def test_a_worker_refuses_a_model_file_that_changes(monkeypatch, step, overwrite):
    from anyknn.dask import parts
    from anyknn.io.source import ReadOptions

    os.rename("model.anyknn", "other.anyknn")
    fit(1)
    model, output = Path("model.anyknn").absolute(), Path(PART_NAMES[0])
    job = parts.Job(
        model, parts.compute_digest(model), {"memory_limit": None}, {"reading": ReadOptions(), "id": "id"}
    )
    original = getattr(parts, step)

    def run_after_overwrite(*args, **kwargs):
        overwrite("other.anyknn", model)
        return original(*args, **kwargs)

    monkeypatch.setattr(parts, step, run_after_overwrite)
    with pytest.raises(ValueError, match="changed"):
        parts.predict_part(next(parts.split_into_parts("in/10.parquet", [35], 1)), output, job)
    assert not output.exists()


def test_the_command_fails_if_the_model_is_replaced_after_the_workers_load_it(predict, monkeypatch, capsys):
    from anyknn.cli import cluster

    def run_after_replacement(*args, run_parts=cluster._run_parts):
        fit(1)
        run_parts(*args)

    monkeypatch.setattr(cluster, "_run_parts", run_after_replacement)
    assert predict() == 1
    assert "changed during the run" in capsys.readouterr().err
    assert not get_part_versions()


def test_a_bad_cell_is_named_and_earlier_results_survive(predict, capsys):
    assert predict() == 0
    before = pq.read_table("out")
    damaged = QUERIES.astype(float)
    damaged[47, 1] = np.nan
    write_queries("in/2.parquet", slice(0, 55), damaged, row_group_size=10)
    assert predict() == 1
    assert "row 47, column 'b'" in capsys.readouterr().err
    assert pq.read_table("out") == before
    assert predict("--missing", "skip") == 0
    assert_matches_single_process("--missing", "skip")


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"output": "in"}, "overlaps the input"),
        ({"output": "in/out"}, "overlaps the input"),
        ({"output": "unrelated"}, "not anyknn's results"),
        ({"output": "train.parquet"}, "names a directory"),
        ({"output": "no/out"}, "does not exist"),
        ({"source": "queries.csv"}, "not a readable Parquet file"),
        ({"source": "absent"}, "no such file"),
    ],
)
def test_refusals_change_nothing(predict, capsys, where, message):
    Path("queries.csv").write_text("id,a,b,c\n1,0,0,0\n")
    os.mkdir("unrelated")
    Path("unrelated", PART_NAMES[0]).write_text("user data")
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    assert predict(**where) == 1
    assert message in capsys.readouterr().err
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before


def test_the_command_starts_its_own_local_cluster(cluster):
    command = "predict model.anyknn in -o out --id id --scheduler local --threads 2"
    environment = {**os.environ, "PYTHONPATH": str(Path(anyknn.__file__).parents[1]), "OMP_NUM_THREADS": "2"}
    done = subprocess.run(
        [sys.executable, "-m", "anyknn", *command.split()],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert "90 rows in 3 parts" in done.stderr
    assert_matches_single_process()

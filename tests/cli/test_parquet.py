"""Parquet input gives the rows and columns that pyarrow and pandas read."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import anyknn
from anyknn.io import source
from anyknn.io.predict import predict_file
from tests.cli.conftest import write_csv
from tests.conftest import require

OPTIONS = "--label kind -k 1"


@pytest.fixture(autouse=True)
def training_file(cli):
    write_csv("train.csv", ["a", "kind"], [[row, row] for row in range(10)])


def test_a_directory_gives_the_rows_of_pyarrow_dataset(cli):
    for directory in ("data/site=007", "data/site=a%2Fb", "data/_temporary", "elsewhere"):
        Path(directory).mkdir(parents=True)
    Path("data/site=__HIVE_DEFAULT_PARTITION__").symlink_to(Path("elsewhere").resolve())
    names = ["data/site=007/000000_0", "data/site=007/part-0.parquet", "data/site=a%2Fb/part.c000"]
    for row, name in enumerate([*names, "elsewhere/part-0.parquet", "data/_temporary/part-0.parquet"]):
        pq.write_table(pa.table({"a": [2 * row, 2 * row + 1]}), name)
    expected = ds.dataset("data", partitioning="hive").to_table().sort_by("a")
    Path("data/README.md").write_text("Not a table")
    cli(f"predict train.csv data {OPTIONS} --id site -o out.parquet")
    result = pq.read_table("out.parquet").sort_by("prediction")
    assert len(result) == 8
    assert (result["prediction"], result["site"]) == (expected["a"], expected["site"])


def test_partition_keys_can_be_the_label_and_a_feature(cli):
    table = pa.table({"a": [0, 0, 0], "year": [2020, 2024, 2030], "kind": ["old", "new", "future"]})
    pq.write_to_dataset(table, "data", partition_cols=["kind", "year"])
    write_csv("queries.csv", ["year", "a"], [[2023, 0], [2019, 0]])
    assert cli(f"predict data queries.csv {OPTIONS}").column("prediction") == ["new", "old"]


def test_a_named_range_index_gives_the_ids(cli, monkeypatch):
    require(find_spec("pandas"), "pandas")
    import pandas as pd

    monkeypatch.setattr(source, "BATCH_ROWS", 2)
    frame = pd.DataFrame({"a": range(5)}, pd.RangeIndex(101, 111, 2, name="ref"))
    frame.to_parquet("queries.parquet", row_group_size=3)
    assert pq.read_schema("queries.parquet").names == ["a"]
    expected = ["101", "103", "105", "107", "109"]
    assert cli(f"predict train.csv queries.parquet {OPTIONS}").column("ref") == expected
    assert cli("search queries.parquet -k 1").column("neighbor_1") == ["103", *expected[:4]]

    model = anyknn.KNeighborsRegressor(1).fit([[0.0]], [0.0])
    predict_file(model, source.Fragment("queries.parquet").select_row_groups([1]), "out.parquet")
    assert pq.read_table("out.parquet")["ref"].to_pylist() == [107, 109]


def test_an_error_in_a_row_group_counts_rows_from_the_start_of_the_file(cli):
    pq.write_table(pa.table({"a": [0, 1, 2, None]}), "queries.parquet", row_group_size=2)
    model = anyknn.KNeighborsRegressor(1).fit([[0.0]], [0.0])
    with pytest.raises(ValueError, match="row 3, column"):
        predict_file(model, source.Fragment("queries.parquet").select_row_groups([1]), "out.parquet")


def test_ids_of_different_types_are_written_unchanged(cli):
    pq.write_table(pa.table({"id": pa.array([1, 2], pa.int8()), "a": [0, 1]}), "small.parquet")
    pq.write_table(pa.table({"id": [1000], "a": [0]}), "large.parquet")
    write_csv("text.csv", ["id", "a"], [["007", 2], ["0x10", 3]])
    for files, expected in [
        ("small.parquet text.csv", ["1", "2", "007", "0x10"]),
        ("text.csv small.parquet", ["007", "0x10", "1", "2"]),
        ("small.parquet large.parquet", [1, 2, 1000]),
    ]:
        assert cli(f"predict train.csv {files} {OPTIONS}").column("id") == list(map(str, expected))
        cli(f"predict train.csv {files} {OPTIONS} -o out.parquet")
        assert pq.read_table("out.parquet")["id"].to_pylist() == expected


def test_page_checksums_are_verified(cli):
    path, options = Path("queries.parquet"), {"compression": "none", "use_dictionary": False}
    pq.write_table(pa.table({"a": [1.0, 3, 9]}), path, write_page_checksum=True, **options)
    assert cli(f"predict train.csv {path} {OPTIONS}").column("prediction") == ["1", "3", "9"]
    path.write_bytes(path.read_bytes().replace(np.float64(3).tobytes(), np.float64(7).tobytes()))
    assert "checksum" in cli(f"predict train.csv {path} {OPTIONS}", fails=True).err

"""The reader guesses only when the other interpretation is implausible, and never drops a query."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import anyknn
from anyknn.io import text
from tests import oracle
from tests.cli.conftest import write_csv

PREDICT = "predict train.csv queries.csv --label kind -k 1"


@pytest.fixture(params=[1, 1 << 20], ids=["one line per chunk", "one chunk"])
def chunk_size(request, monkeypatch):
    """The first chunk is always long enough to detect the layout from."""

    def read(self, reader, original=text.TextSource._read_chunk):
        monkeypatch.setattr(text, "CHUNK_CHARACTERS", request.param if hasattr(self, "layout") else 12)
        return original(self, reader)

    if request.param == 1:
        monkeypatch.setattr(text.TextSource, "_read_chunk", read)


def test_columns_option_sets_the_feature_order(cli):
    latitudes, longitudes = [80, 70, 0], [0, 60, 10]
    write_csv(
        "train.csv",
        ["lon", "lat", "kind"],
        zip(np.radians(longitudes), np.radians(latitudes), "pqr", strict=True),
    )
    write_csv("queries.csv", ["lon", "lat"], [np.radians([180, 85])])
    command = f"{PREDICT} --columns lat,lon --metric haversine --neighbors"
    assert float(cli(command).column("distance_1")[0]) == pytest.approx(np.radians(15))

    write_csv("queries.csv", None, [np.radians([180, 85])])
    assert "--columns in the training file's order" in cli(command, fails=True).err
    write_csv("queries.csv", None, [[*np.radians([180, 85]), "?"]])
    assert float(cli(command).column("distance_1")[0]) == pytest.approx(np.radians(15))


def test_reordered_positions_apply_to_queries_of_the_same_layout(cli):
    np.save("base.npy", [[0.0, 10], [10, 0]])
    np.save("queries.npy", [[0.0, 9]])
    assert cli("search base.npy queries.npy --columns 1,0 -k 1").out.split()[1] == "0,1"


@pytest.mark.parametrize(
    ("queries", "empty_row"),
    [
        ("a,b\n0,0\n,\n9,9\n", 1),
        ("a,b\n,\n0,0\n9,9\n", 0),
        (",\n0,0\n9,9\n", 0),
        ("a\tb\n0\t0\n\t\n9\t9\n\t\n", 1),
        ('a,b\n\n0,0\n  \n"",""\n\n9,9\n,\n\n,\n', 1),
        ('a\n0\n""\n\n  \n9\n""\n', 1),
    ],
)
def test_an_empty_query_row_is_a_row_of_missing_cells(cli, chunk_size, queries, empty_row):
    write_csv("train.csv", ["a", "b", "kind"], [[0, 0, "low"], [5, 5, "median"], [9, 9, "high"]])
    Path("queries.csv").write_text(queries)
    command = PREDICT + (" --drop b" if queries.startswith("a\n") else "")
    assert f"row {empty_row} (line " in cli(command, fails=True).err
    for policy, prediction in [("skip", ""), ("median", "median")]:
        expected = ["low", "high"]
        expected.insert(empty_row, prediction)
        assert cli(f"{command} --missing {policy}").column("prediction") == expected


def test_an_empty_row_shifts_neither_ids_nor_neighbor_indices(cli):
    Path("train.csv").write_text("a,kind\n0,low\n,\n9,high\n")
    Path("queries.csv").write_text("id,a\np,9\n,\nq,0\n")
    result = cli(f"{PREDICT} --neighbors")
    assert (result.column("id"), result.column("neighbor_1")) == (["p", "q"], ["2", "0"])
    assert cli(f"{PREDICT} --missing skip").column("id") == ["p", "", "q"]
    Path("base.csv").write_text("a,b\n0,0\n,\n9,9\n")
    assert "row 1 (line 3)" in cli("search base.csv -k 1", fails=True).err


@pytest.mark.parametrize("delimiter", "\t,")
@pytest.mark.parametrize("last_note", ['a 5" pipe', 'a pipe of 5"', '"quoted"', "no quote"])
def test_stray_quotes_never_enclose_rows(cli, delimiter, last_note):
    write_csv("train.csv", ["a", "kind"], [[row, row] for row in range(5)])
    notes = ['"Great', "fine", "good", last_note, "end"]
    lines = [f"a{delimiter}note", *(f"{row}{delimiter}{note}" for row, note in enumerate(notes))]
    Path("queries.csv").write_text("\n".join(lines))
    message = cli(PREDICT, fails=True).err
    assert "line 2 opens a quote" in message and "--no-quotes" in message
    assert cli(f"{PREDICT} --no-quotes").column("prediction") == list("01234")


def test_quotes_option_confirms_a_cell_that_resembles_rows(cli):
    write_csv("train.csv", ["a", "kind"], [[0, "low"], [9, "high"]])
    write_csv("queries.csv", ["a", "note"], [[0, "x\n1,y"], [9, "z"]])
    assert "--quotes" in cli(PREDICT, fails=True).err
    assert cli(f"{PREDICT} --quotes").column("prediction") == ["low", "high"]


def test_a_stray_quote_in_the_header_is_refused(cli):
    Path("base.tsv").write_text('a\tb\t"note\n0\t0\tx\n1\t1\t5" pipe\n2\t2\ty\n3\t3\tz\n')
    assert "line 1 opens a quote" in cli("search base.tsv --columns a,b -k 1", fails=True).err


def test_ids_keep_quotes_that_do_not_enclose_the_cell(cli):
    ids = ['"Weird Al" Yankovic', 'a 5" pipe', 'the "best"']
    Path("base.tsv").write_text("id\ta\n" + "".join(f"{id}\t{row}\n" for row, id in enumerate(ids)))
    assert cli("search base.tsv -k 1").column("id") == ids


@pytest.mark.parametrize("first_column", [[0, 9, 0.5, *range(100, 120)], [0, 9, 1, *range(100, 120)]])
def test_a_title_one_cell_short_is_not_taken_for_a_header(cli, first_column):
    rows = np.column_stack([first_column, np.zeros(23), [0, 0.1, 1, *range(20)]])
    Path("base.txt").write_text("Scan one\n" + "".join(f"{x:g} {y:g} {z:g}\n" for x, y, z in rows))
    assert "--header or --no-header" in cli("search base.txt -k 1", fails=True).err
    distances = cli("search base.txt -k 1 --no-header").column("distance_1")
    assert list(map(float, distances)) == oracle.search(rows, None, 1)[0][:, 0].tolist()


@pytest.mark.parametrize("row_names", ["123", "pqr"])
def test_row_names_written_by_r_are_ids(cli, row_names):
    Path("base.txt").write_text(
        '"a" "b"\n' + "".join(f'"{name}" {row}.5 0\n' for row, name in enumerate(row_names))
    )
    assert cli("search base.txt -k 1").column("id") == list(row_names)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("columns", "expected_role"),
    [
        ({"row": [0, 0, 7, 7], "col": [0, 5, 1, 9]}, "feature"),
        ({"NO": [0.5, 30, 2.5, 9], "NO2": [1, 2, 8, 4]}, "feature"),
        ({"OD": [10, 12, 30, 31], "ID": [8.5, 2, 20.25, 28]}, "feature"),
        ({"NO": [12, 40, 7, 9], "NO2": [1, 2, 8, 4]}, "ambiguous"),
        ({"OD": [10, 12, 30, 31], "ID": [8, 8, 20, 28]}, "ambiguous"),
        ({"user_id": [1, 1, 2, 2], "a": [1, 2, 8, 4]}, "ambiguous"),
        ({"row": [*range(300), *range(300)], "col": [0] * 300 + [1] * 300}, "ambiguous"),
        ({"No": [1, 2, 3, 4], "a": [1, 2, 8, 4]}, "id"),
        ({"id": [2**60 + 3, 2**60, 2**60 + 1, 5], "a": [1, 2, 8, 4]}, "id"),
    ],
)
def test_a_column_is_guessed_to_be_an_id_by_name_and_values(cli, suffix, columns, expected_role):
    write_csv("base.csv", list(columns), zip(*columns.values(), strict=True))
    pq.write_table(pa.table(columns), "base.parquet")
    command, rows = f"search base.{suffix} -k 1", np.column_stack(list(columns.values()))
    if expected_role == "ambiguous":
        assert "could be an id or a feature; set --id" in cli(command, fails=True).err
        command += f" --columns {','.join(columns)}"
    expected = oracle.search(rows[:, 1:] if expected_role == "id" else rows, None, 1)[0][:, 0]
    assert list(map(float, cli(command).column("distance_1"))) == expected.tolist()


def test_headerless_queries_may_start_with_consecutive_integers(cli):
    write_csv("train.csv", None, [[0.5, 1.5, 2.5, "near"], [9.5, 9.5, 9.5, "far"]])
    Path("queries.csv").write_text("0,1,2\n9.5,8.5,9.5\n")
    cli("fit train.csv --label -1 -k 1 -o model.anyknn")
    assert cli("predict model.anyknn queries.csv").column("prediction") == ["near", "far"]

    # Nothing is known of this model's files, and pandas writes the same line as a header.
    anyknn.save(anyknn.KNeighborsClassifier(1).fit([[0, 1, 2], [9, 9, 9]], ["near", "far"]), "model.anyknn")
    assert "--header or --no-header" in cli("predict model.anyknn queries.csv", fails=True).err
    assert cli("predict model.anyknn queries.csv --header").column("prediction") == ["far"]


def test_a_header_of_numbers_is_recognized_from_the_training_file(cli):
    write_csv("train.csv", [400, 500, "kind"], [[0.5, 1, "low"], [9, 9, "high"]])
    write_csv("queries.csv", [500, 400], [[1, 0.5]])
    assert cli(PREDICT).column("prediction") == ["low"]


def test_only_numeric_columns_decide_the_decimal_mark(cli):
    write_csv("train.csv", ["a", "kind"], [[0, "low"], [9, "high"]])
    write_csv("queries.csv", ["id", "a"], [["1,5", 0], ["2,5", 0], ["3,5", 8.5]])
    assert cli(f"{PREDICT} --missing skip").column("prediction") == ["low", "low", "high"]


def test_the_training_column_names_decide_the_delimiter(cli):
    write_csv("train.csv", ["a", "kind"], [[0, "low"], [9, "high"]])
    Path("queries.csv").write_text("a\tnote\n9\tx,0,0\n8\ty,0,0\n")
    assert cli(PREDICT).column("prediction") == ["high", "high"]


def test_a_spreadsheet_error_in_the_first_row_is_not_a_header(cli):
    write_csv("train.csv", None, [[0, "low"], [9, "high"]])
    write_csv("queries.csv", None, [["#DIV/0!"], [9], [0]])
    result = cli("predict train.csv queries.csv --label -1 -k 1 --missing skip")
    assert result.column("prediction") == ["", "high", "low"]

import gzip
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import anyknn
from anyknn.io import predict, source, text
from tests import oracle
from tests.cli.conftest import write_csv
from tests.conftest import require

PREDICT = "predict train.csv queries.csv --label kind --id ref"


def vote_with_oracle(X, y, queries, k=5):
    """Return the oracle's predictions and confidences."""
    vote_counts = [Counter(y[row].tolist()) for row in oracle.search(X, queries, k)[1]]
    predictions = [max(sorted(counts), key=counts.get) for counts in vote_counts]
    return predictions, [
        counts[prediction] / k for counts, prediction in zip(vote_counts, predictions, strict=True)
    ]


@pytest.mark.parametrize("in_small_batches", [False, True])
def test_every_column_agrees_with_the_oracle(cli, sample, monkeypatch, in_small_batches):
    if in_small_batches:
        monkeypatch.setattr(text, "CHUNK_CHARACTERS", 200)
        monkeypatch.setattr(predict, "RESULT_BYTES", 700)
    result = cli(f"{PREDICT} --probabilities --neighbors")
    predictions, confidences = vote_with_oracle(sample.X, sample.y, sample.queries)
    distances, indices = oracle.search(sample.X, sample.queries, 5)
    assert result.out.startswith("ref,prediction,confidence,probability_apple,")
    assert result.column("ref") == [f"{row:03}" for row in range(30)]
    assert result.column("prediction") == predictions
    assert list(map(float, result.column("confidence"))) == confidences
    assert list(map(float, result.column("probability_fig"))) == (sample.y[indices] == "fig").mean(1).tolist()
    assert list(map(int, result.column("neighbor_5"))) == indices[:, 4].tolist()
    assert list(map(float, result.column("distance_2"))) == distances[:, 1].tolist()
    assert result.column("label_1") == sample.y[indices[:, 0]].tolist()
    assert "commas, header" in result.err and "Backend: " in result.err


@pytest.mark.parametrize(
    ("options", "parameters"),
    [
        ("-k 4 --tie-break nearest", {"n_neighbors": 4, "tie_break": "nearest"}),
        ("--metric cosine --weights distance", {"metric": "cosine", "weights": "distance"}),
        ("-p 3 --backend numpy --threads 1 --memory-limit 1MB", {"p": 3}),
        ("--scale robust --feature-weights A=3,c=0.5", {"scale": "robust", "feature_weights": [3, 1, 0.5]}),
        ("--class-weight balanced", {"class_weight": "balanced"}),
        ("--class-weight apple=4 --class-weight fig=2", {"class_weight": {"apple": 4, "fig": 2}}),
        (
            '--metric seuclidean --metric-params {"V":[1,9,2]}',
            {"metric": "seuclidean", "metric_params": {"V": np.array([1, 9, 2])}},
        ),
    ],
)
def test_options_match_the_python_parameters(cli, sample, options, parameters):
    model = anyknn.KNeighborsClassifier(**parameters).fit(sample.X, sample.y)
    direct = cli(f"{PREDICT} {options} --probabilities")
    assert direct.column("prediction") == model.predict(sample.queries).tolist()
    assert (
        list(map(float, direct.column("probability_fig")))
        == model.predict_proba(sample.queries)[:, 1].tolist()
    )
    cli(f"fit train.csv --label kind {options} -o model.anyknn")
    assert cli("predict model.anyknn queries.csv --id ref --probabilities").out == direct.out


def test_a_model_file_accepts_vote_options_but_not_column_options(cli, sample):
    cli("fit train.csv --label kind -o model.anyknn")
    changed = "-k 9 --metric manhattan --class-weight apple=3"
    assert cli(f"predict model.anyknn queries.csv --id ref {changed}").out == cli(f"{PREDICT} {changed}").out
    assert "--drop was fixed" in cli("predict model.anyknn queries.csv --drop a", fails=True).err


def test_regression_with_chosen_columns_and_sample_weights(cli, sample):
    result = cli("predict train.csv queries.csv --label c --regression --columns b,a")
    indices = oracle.search(sample.X[:, :2], sample.queries[:, :2], 5)[1]
    np.testing.assert_allclose(list(map(float, result.column("prediction"))), sample.X[indices, 2].mean(1))
    write_csv("weighted.csv", ["w", "a", "y"], [[3, 0, 10], [1, 1, 30], [1, 9, 0]])
    Path("one.csv").write_text("a\n0.5\n")
    assert (
        cli("predict weighted.csv one.csv --label y --regression -k 2 --sample-weight w").out
        == "prediction\n15\n"
    )


@pytest.mark.parametrize(
    ("labels", "prediction"),
    [(("10", "9"), "9"), (("+1", "-1"), "-1"), (("10.50", "9.5"), "9.5"), (("02", "01"), "01")],
)
def test_numeric_labels_tie_in_numeric_order_and_keep_their_spelling(cli, labels, prediction):
    write_csv("train.csv", ["a", "kind"], zip([0, 2], labels, strict=True))
    write_csv("queries.csv", ["a"], [[0]])
    cli("fit train.csv --label kind -k 2 -o model.anyknn")
    row = cli("predict model.anyknn queries.csv --neighbors").rows[0]
    assert (row["prediction"], row["label_1"]) == (prediction, labels[0])


def test_columns_match_by_name_or_else_by_position(cli, sample):
    expected = vote_with_oracle(sample.X, sample.y, sample.queries)[0]
    write_csv(
        "shuffled.csv",
        ["C", "note", "A", "b"],
        [[c, "hi, there", a, b] for a, b, c in sample.queries.tolist()],
    )
    write_csv("with_label.csv", None, [[a, b, "?", c] for a, b, c in sample.queries.tolist()])
    np.savetxt("bare.txt", sample.queries)
    np.save("bare.npy", sample.queries)
    for name in ("shuffled.csv", "with_label.csv", "bare.txt", "bare.npy"):
        assert cli(f"predict train.csv {name} --label kind").column("prediction") == expected
    write_csv("short.csv", ["a", "c"], [[1, 2]])
    assert "lacks the training column b" in cli("predict train.csv short.csv --label kind", fails=True).err
    np.save("short.npy", sample.queries[:, :2])
    assert "has 2 columns" in cli("predict train.csv short.npy --label kind", fails=True).err


def test_no_header_applies_only_to_the_ambiguous_file(cli, sample):
    Path("counts.csv").write_text("0,1,2\n3,4,5\n")
    command = "predict train.csv counts.csv --label kind"
    assert "--header or --no-header" in cli(command, fails=True).err
    assert (
        cli(f"{command} --no-header").column("prediction")
        == vote_with_oracle(sample.X, sample.y, [[0, 1, 2], [3, 4, 5]])[0]
    )


def test_parquet_directories_with_embeddings(cli, sample, monkeypatch):
    monkeypatch.setattr(source, "BATCH_ROWS", 2)
    X, queries = sample.X.astype(np.float32), sample.queries.astype(np.float32)
    vectors = pa.FixedSizeListArray.from_arrays(X.ravel(), 3)
    pq.write_table(
        pa.table({"vector": vectors, "kind": pa.array(sample.y).dictionary_encode()}), "train.parquet"
    )
    Path("parts").mkdir()
    Path("parts/_SUCCESS").touch()
    for part in range(11):
        rows = np.arange(30)[3 * part : 3 * part + 3]
        lists = pa.array(list(queries[rows]), pa.list_(pa.float32()))
        pq.write_table(pa.table({"ref": rows, "vector": lists}), f"parts/part-{part}.parquet")
    cli("fit train.parquet --label kind -o model.anyknn")
    assert anyknn.load("model.anyknn").fitted_state().rows.dtype == np.float32
    for pattern in ("parts", "parts/*.parquet"):
        cli(f"predict model.anyknn {pattern} --id ref -o out.parquet")
        result = pq.read_table("out.parquet").to_pydict()
        assert (result["ref"], result["prediction"]) == (
            list(range(30)),
            vote_with_oracle(X, sample.y, queries)[0],
        )
    for vectors, message in [
        ([[1, 2, 3], [1, 2]], "row 1: column 'vector' holds 2"),
        ([[1, 2, 3], None], "row 1, column 'vector[0]' is empty"),
    ]:
        pq.write_table(pa.table({"vector": vectors}), "odd.parquet")
        assert message in cli("predict model.anyknn odd.parquet", fails=True).err


def test_numpy_files(cli, sample):
    expected = vote_with_oracle(sample.X, sample.y, sample.queries)[0]
    np.savez("data.npz", X=sample.X, y=sample.y, X_test=sample.queries, y_test=sample.query_labels)
    np.save("X.npy", np.asfortranarray(sample.X).astype(">f8"))
    np.save("y.npy", sample.y)
    assert cli("predict data.npz data.npz").column("prediction") == expected
    assert cli("predict X.npy data.npz:X_test --label y.npy").column("prediction") == expected
    np.save("objects.npy", np.array([[{}]]))
    assert "objects" in cli("predict data.npz objects.npy", fails=True).err


def test_a_model_saved_from_a_dataframe_matches_by_name(cli, sample):
    require(find_spec("pandas"), "pandas")
    import pandas as pd

    frame = pd.DataFrame(sample.X, columns=list("abc"))[["c", "a", "b"]]
    anyknn.save(anyknn.KNeighborsClassifier().fit(frame, sample.y), "model.anyknn")
    result = cli("predict model.anyknn queries.csv")
    assert result.column("prediction") == vote_with_oracle(sample.X, sample.y, sample.queries)[0]
    assert "Warning" not in result.err
    frame.assign(kind=sample.y).set_axis(np.arange(90) ** 2).to_parquet("indexed.parquet")
    assert cli("predict indexed.parquet queries.csv --label kind").out == result.out


def test_missing_cells_are_skipped_or_filled_with_the_training_median(cli):
    write_csv("train.csv", ["a", "b", "y"], [[0, 0, 1], ["", 9, 2], [10, 0, 3], [50, 0, 4]])
    write_csv("queries.csv", ["id", "a", "b"], [["p", 49, 0], ["q", "n/a", 8], ["r", 1, 0]])
    command = "predict train.csv queries.csv --label y -k 1 --neighbors --missing"
    skipped = cli(f"{command} skip")
    assert skipped.out.split()[1:] == ["p,4,1,3,1,4", "q,,,,,", "r,1,1,0,1,1"]
    assert "Skipped: 1 row" in skipped.err
    assert cli(f"{command} median").out.split()[2] == "q,2,1,1,1,2"


@pytest.mark.parametrize("batch_size", [1, 3, 50])
def test_skipped_rows_keep_their_index_for_any_batch_size(cli, monkeypatch, batch_size):
    monkeypatch.setattr(source, "BATCH_ROWS", 2)
    monkeypatch.setattr(predict, "compute_batch_size", lambda *_: batch_size)
    values = [None if row % 7 < 3 else row for row in range(30)]
    write_csv("train.csv", ["a", "y"], [[row, row] for row in range(30)])
    pq.write_table(pa.table({"id": range(30), "a": values}), "queries.parquet")
    cli("predict train.csv queries.parquet --label y -k 1 --missing skip -o out.parquet")
    result = pq.read_table("out.parquet").to_pydict()
    assert (result["id"], result["prediction"]) == (list(range(30)), values)


def test_formulas_stay_text_in_csv_and_verbatim_in_parquet(cli):
    ids = ["=1+1", "@SUM(A1)", "-2+3", "+1", "-1.5e3", "007", 'a,"b"', "-"]
    write_csv("train.csv", ["a", "kind"], [[0, "=cmd()"]])
    write_csv("queries.csv", ["=ref", "a"], [[item, 0] for item in ids])
    command = "predict train.csv queries.csv --label kind --id =ref -k 1"
    result = cli(command)
    assert result.column("'=ref") == ["'=1+1", "'@SUM(A1)", "'-2+3", *ids[3:]]
    assert set(result.column("prediction")) == {"'=cmd()"}
    assert "apostrophe to 12 cells" in result.err and "--verbatim" in result.err
    verbatim = cli(f"{command} --verbatim")
    assert verbatim.column("=ref") == ids and "apostrophe" not in verbatim.err
    cli(f"{command} -o out.parquet")
    assert pq.read_table("out.parquet").to_pydict() == {
        "=ref": ids,
        "prediction": ["=cmd()"] * 8,
        "confidence": [1] * 8,
    }


def test_search_reports_escaped_formulas_even_when_quiet(cli):
    write_csv("base.csv", ["id", "a"], [["@bob", 0], ["al", 1]])
    assert "apostrophe to 2 cells" in cli("search base.csv -k 1 -q").err
    assert cli("search base.csv -k 1 --verbatim").column("id") == ["@bob", "al"]


def test_output_formats_and_a_file_with_no_rows(cli, sample):
    cli(f"{PREDICT} -o out.tsv.gz")
    assert gzip.decompress(Path("out.tsv.gz").read_bytes()).decode() == cli(PREDICT).out.replace(",", "\t")
    Path("queries.csv").write_text("ref,a,b,c\n")
    assert cli(PREDICT).out == "ref,prediction,confidence\n"
    assert cli(f"{PREDICT} -q").err == ""


def test_a_late_failure_preserves_the_old_output_and_the_inputs(cli, sample, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", 100)
    monkeypatch.setattr(predict, "MIN_COALESCED_ROWS", 1)
    Path("out.csv").write_text("old")
    Path("link.csv").symlink_to("train.csv")
    with open("queries.csv", "a") as file:
        file.write("bad,1,oops,3,fig\n")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert "row 30 (line 32), column 'b' has 'oops'" in cli(f"{PREDICT} -o out.csv", fails=True).err
    for name in ("train.csv", "./queries.csv", "link.csv"):
        assert "never overwritten" in cli(f"{PREDICT} -o {name}", fails=True).err
    assert "never overwritten" in cli("fit train.csv --label kind -o train.csv", fails=True).err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict train.csv queries.csv", "--label"),
        ("predict train.csv queries.csv --label kinds", "Did you mean 'kind'"),
        ("predict train.csv absent.csv --label kind", "absent.csv: no such file"),
        ("fit train.csv --label kind --id nope -o m.anyknn", "--id nope"),
        (f"{PREDICT} -k 91", "90 training rows"),
        (f"{PREDICT} --metric far", "--metric far is unknown"),
        (f"{PREDICT} --metric cosine -p 3", "Minkowski"),
        (f"{PREDICT} --backend abacus", "unknown backend"),
        (f"{PREDICT} --memory-limit lots", "2GB"),
        (f"{PREDICT} --class-weight plum=2", "apple, fig, pear"),
        (f"{PREDICT} --feature-weights a=-1", "0 or more"),
        (f"{PREDICT} --regression", "'kind' has"),
        (f"{PREDICT} -o nowhere/out.csv", "does not exist"),
        (f"{PREDICT} -o out.xlsx", ".parquet"),
        (f"{PREDICT} --scheduler local -o out", "anyknn fit"),
    ],
)
def test_user_errors_give_one_message(cli, sample, command, message):
    result = cli(command, fails=True)
    assert message in result.err and result.err.count("Error: ") == 1 and not result.out


def test_an_unnamed_counter_and_a_dominant_column_give_a_warning(cli, sample):
    write_csv("numbered.csv", None, [[row + 1, *sample.X[row].tolist(), sample.y[row]] for row in range(90)])
    stderr = cli("fit numbered.csv --label -1 -o model.anyknn").err
    assert "--id 0" in stderr and "column '0' makes up" in stderr
    assert "Warning" not in cli("fit numbered.csv --label -1 --id 0 -o model.anyknn").err


def test_reading_stays_a_few_batches_ahead_of_writing(cli, monkeypatch):
    """This bounds memory for any query file length."""
    monkeypatch.setattr(source, "BATCH_ROWS", 10)
    monkeypatch.setattr(predict, "MIN_COALESCED_ROWS", 10)
    pq.write_table(pa.table({"a": np.arange(1000.0)}), "queries.parquet")
    predictor = predict.Predictor(anyknn.KNeighborsRegressor(1).fit(np.zeros((1, 1)), [0.0]))
    reader, read_ahead_counts = predictor.open_reader(["queries.parquet"], source.ReadOptions(threads=1)), []

    def build_columns(result):
        read_ahead_counts.append(reader.n_rows - result.batch.first_row)
        return predictor.build_columns(result, False, False)

    predict.write_results(predictor.search(reader), build_columns, reader, predict.TableWriter("out.parquet"))
    assert len(read_ahead_counts) == 100 and max(read_ahead_counts) <= 40

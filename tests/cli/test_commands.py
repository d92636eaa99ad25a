"""Every command but `predict`."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn import metrics, model_selection, neighbors, pipeline, preprocessing

import anyknn
from anyknn.io import text
from tests import oracle
from tests.cli.conftest import write_csv


def test_evaluate_agrees_with_scikit_learn(cli, sample, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", 200)
    predicted = neighbors.KNeighborsClassifier().fit(sample.X, sample.y).predict(sample.queries)
    result = json.loads(cli("evaluate train.csv queries.csv --label kind --json").out)
    assert result["accuracy"] == metrics.accuracy_score(sample.query_labels, predicted)
    assert result["confusion_matrix"] == metrics.confusion_matrix(sample.query_labels, predicted).tolist()
    assert (
        list(result["recall"].values())
        == metrics.recall_score(sample.query_labels, predicted, average=None).tolist()
    )
    output = cli("evaluate train.csv queries.csv --label kind").out
    assert f"Accuracy {result['accuracy']:.2%}" in output and "Confusion matrix" in output

    predicted = (
        neighbors.KNeighborsRegressor().fit(sample.X[:, :2], sample.X[:, 2]).predict(sample.queries[:, :2])
    )
    cli("fit train.csv --label c --drop kind --regression -o model.anyknn")
    result = json.loads(cli("evaluate model.anyknn queries.csv --json").out)
    scores = {
        "mae": metrics.mean_absolute_error,
        "rmse": metrics.root_mean_squared_error,
        "r2": metrics.r2_score,
    }
    for name, score in scores.items():
        assert result[name] == pytest.approx(score(sample.queries[:, 2], predicted))
    assert "mean absolute error" in cli("evaluate model.anyknn queries.csv").out


def test_evaluate_without_a_test_file_is_leave_one_out(cli, sample):
    nearest = oracle.search(sample.X, None, 1)[1][:, 0]
    assert (
        json.loads(cli("evaluate train.csv --label kind -k 1 --json").out)["correct"]
        == (sample.y[nearest] == sample.y).sum()
    )


def test_evaluate_matches_numeric_labels_by_value_and_counts_new_classes(cli):
    write_csv("train.csv", ["a", "kind"], [[0, "1"], [9, "2"]])
    write_csv("test.csv", ["a", "kind"], [[0, "1.0"], [9, "02"], [9, "[red]new"]])
    result = json.loads(cli("evaluate train.csv test.csv --label kind -k 1 --json").out)
    assert result["recall"] == {"1": 1, "2": 1, "[red]new": 0}
    assert "[red]new" in cli("evaluate train.csv test.csv --label kind -k 1").out


def test_evaluate_with_many_classes_lists_the_worst(cli):
    write_csv("train.csv", ["a", "kind"], [[row * row, f"class{row // 3}"] for row in range(300)])
    output = cli("evaluate train.csv --label kind -k 1").out
    assert "lowest recalls" in output and "most frequent confusions" in output


def test_tune_agrees_with_a_grid_search(cli, sample):
    command = "tune train.csv --label kind -k 1,7-8 --scale minmax --weights uniform,distance --folds 3"
    result = json.loads(cli(f"{command} --json --plot k.png -o model.anyknn").out)
    folds = model_selection.StratifiedKFold(3, shuffle=True, random_state=0)
    assert len(result["candidates"]) == 6
    for trial in result["candidates"]:
        reference = neighbors.KNeighborsClassifier(trial["n_neighbors"], weights=trial["weights"])
        scaled = pipeline.make_pipeline(preprocessing.MinMaxScaler(), reference)
        assert trial["score"] == pytest.approx(
            model_selection.cross_val_score(scaled, sample.X, sample.y, cv=folds).mean()
        )
    best, model = result["best"], anyknn.load("model.anyknn")
    assert best["score"] == max(trial["score"] for trial in result["candidates"])
    assert (model.n_neighbors, model.weights, model.scale) == (best["n_neighbors"], best["weights"], "minmax")
    assert Path("k.png").read_bytes().startswith(b"\x89PNG")
    assert f"Best: -k {best['n_neighbors']} --weights {best['weights']}" in cli(command).out
    assert "1,5,10-20" in cli("tune train.csv --label kind -k 9-3", fails=True).err


def test_tune_and_evaluate_give_the_same_leave_one_out_score(cli, sample):
    options = "train.csv --label kind --class-weight apple=3 --feature-weights c=0.2 -p 1 -k 4 --json"
    tuned, evaluated = (json.loads(cli(f"{command} {options}").out) for command in ("tune", "evaluate"))
    assert tuned["best"]["score"] == pytest.approx(evaluated["accuracy"])
    assert "with r2" in cli("tune train.csv --label c --drop kind --regression").out


@pytest.mark.parametrize("method", ["wilson", "hart", "both"])
def test_edited_models_name_neighbours_by_their_rows_in_the_file(cli, sample, method):
    cli(f"fit train.csv --label kind --edit {method} --scale standard -k 1 -o model.anyknn")
    model = anyknn.load("model.anyknn")
    assert len(model.ids_) < 90
    np.testing.assert_array_equal(model.fitted_state().rows, sample.X[model.ids_])
    result = cli("predict model.anyknn train.csv --neighbors")
    assert sample.y[list(map(int, result.column("neighbor_1")))].tolist() == result.column("prediction")
    if method == "hart":
        assert result.column("prediction") == sample.y.tolist()


def test_explain(cli, sample):
    with open("queries.csv", "a") as file:
        file.write("030,1,,3,fig\n")
    command = "explain train.csv queries.csv --label kind --id ref --row"
    (result,) = json.loads(cli(f"{command} 17 --json").out)
    distances, indices = (result[0] for result in oracle.search(sample.X, sample.queries[17:18], 5))
    assert result["id"] == "017" and sum(result["votes"].values()) == 5
    assert [(item["id"], item["distance"]) for item in result["neighbors"]] == list(
        zip(indices, distances, strict=True)
    )
    squares = (sample.X[indices[0]] - sample.queries[17]) ** 2
    assert list(result["neighbors"][0]["shares"].values()) == pytest.approx(squares / squares.sum())
    assert f"Row 17 (017): {result['prediction']}" in cli(f"{command} 17").out
    assert "--missing median" in cli(f"{command} 30", fails=True).err
    assert "31 rows" in cli(f"{command} 31", fails=True).err


@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
@pytest.mark.parametrize("queries", ["queries.npy", ""])
def test_search(cli, sample, metric, queries):
    np.save("base.npy", sample.X)
    np.save("queries.npy", sample.queries)
    cli(f"search base.npy {queries} -k 3 --metric {metric} --memory-limit 70kB -o out.parquet")
    table = pq.read_table("out.parquet")
    result = [
        np.column_stack([table[f"{name}_{rank}"] for rank in (1, 2, 3)]) for name in ("distance", "neighbor")
    ]
    oracle.assert_exact(result, sample.X, sample.queries if queries else None, 3, metric)


def test_search_names_rows_by_their_ids(cli):
    write_csv("base.csv", ["name", "a"], [["p", 0], ["q", 5], ["r", 7]])
    assert cli("search base.csv --id name -k 1").out.split() == [
        "name,neighbor_1,distance_1",
        "p,q,5",
        "q,r,2",
        "r,q,2",
    ]


def test_similar_labels_give_a_warning(cli):
    write_csv("train.csv", ["a", "kind"], [[0, "Fig"], [9, "fig"]])
    assert "'Fig' and 'fig' are similar" in cli("fit train.csv --label kind -k 1 -o model.anyknn").err


def test_info_demo_and_version(cli):
    output = cli("info").out
    assert all(name in output for name in ["Threads", *anyknn.available_backends()])
    output = cli("demo --rows 2000 --backend numpy").out
    assert "433 of 449" in output and output.count("backend   numpy (asked for by name)") == 2
    assert cli("--version").out == f"anyknn {anyknn.__version__}\n"


def test_dating_error_counts(cli, raw_data):
    lines = (raw_data / "datingTestSet.txt").read_text().splitlines(keepends=True)
    assert (
        "1,000 rows, 3 features" in cli("fit --label -1 -o model.anyknn", raw_data / "datingTestSet.txt").err
    )
    Path("test.txt").write_text("".join(lines[:100]))
    Path("train.txt").write_text("".join(lines[100:]))
    for scale, errors in [("none", 24), ("minmax", 5)]:
        result = cli(f"evaluate train.txt test.txt --label 3 -k 3 --scale {scale} --json")
        assert json.loads(result.out)["errors"] == errors
        assert ("column '0' makes up" in result.err) == (scale == "none")


def test_housing_errors_name_missing_values_and_the_options_resolve_them(cli, raw_data):
    command = "fit --label median_house_value --regression -o model.anyknn", raw_data / "housing.csv"
    message = cli(*command, fails=True).err
    assert "row 290 (line 292), column 'total_bedrooms' is empty" in message
    assert "'NEAR BAY': set --drop ocean_proximity" in message
    assert "--drop ocean_proximity" in cli(*command, "--missing=median", fails=True).err
    assert "207 cells" in cli(*command, "--missing=median", "--drop=ocean_proximity").err
    assert "20,433 rows" in cli("evaluate model.anyknn --missing skip", command[1]).out

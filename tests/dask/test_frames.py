"""Columns of a Dask DataFrame, and its predictions, stay paired whatever the row order of an evaluation."""

import gc
import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

import anyknn
from tests.dask.test_search import anyknn_dask, dask

dd = pytest.importorskip("dask.dataframe")
pd = pytest.importorskip("pandas")

FEATURES = ["a", "b"]
OPERATIONS = ["merge", "broadcast_merge", "set_index", "sort_values", "shuffle", "repartition"]


def make_table(seed, row_count=120):
    """Features without distance ties, so that the predictions do not depend on the row order."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.random((row_count, 2)), columns=FEATURES)
    return table.assign(
        id=rng.permutation(row_count),
        group=rng.integers(7, size=row_count),
        kind=np.where(table["a"] > table["b"], "wide", "tall"),
        target=rng.normal(size=row_count),
        weight=rng.random(row_count) + 0.1,
        unused="text" * 50,
    )


def apply_operation(frame, table, operation):
    """Sort keys repeat, so that neither they nor the index identify a row."""
    if operation.endswith("merge"):
        labels = ["kind", "target", "weight"]
        right = dd.from_pandas(table[["id", *labels]].sort_values("id", ignore_index=True), 3)
        return frame.drop(columns=labels).merge(right, on="id", broadcast=operation != "merge")
    if operation == "set_index":
        return frame.assign(key=frame["group"]).set_index("key")
    return (
        frame.repartition(npartitions=3) if operation == "repartition" else getattr(frame, operation)("group")
    )


def make_frame(table, operations, partition_count=5):
    frame = dd.from_pandas(table, partition_count)
    for operation in operations:
        frame = apply_operation(frame, table, operation)
    return frame


@pytest.fixture(params=["threads", "client"])
def scheduler(request):
    return request.getfixturevalue("client") if request.param == "client" else None


def assert_matches_local(frame):
    table = frame.compute().reset_index(drop=True)
    params = {"n_neighbors": 3, "scale": "minmax"}
    model = anyknn_dask.KNeighborsClassifier(shard_size="1kB", **params)
    model.fit(frame[FEATURES], frame["kind"], frame["weight"])
    local = anyknn.KNeighborsClassifier(**params)
    local.fit(table[FEATURES], table["kind"], sample_weight=table["weight"])
    assert model.score(frame[FEATURES], frame["kind"], frame["weight"]) == pytest.approx(
        local.score(table[FEATURES], table["kind"], table["weight"])
    )
    frame["predicted"] = model.predict(frame[FEATURES])
    frame["probability"] = model.predict_proba(frame[FEATURES])["wide"]
    expected = table.assign(
        predicted=local.predict(table[FEATURES]), probability=local.predict_proba(table[FEATURES])[:, 1]
    ).sort_values("id")
    # A column selection changes the optimized graph.
    for result in (frame.compute(), frame[["id", "predicted"]].compute()):
        assert result.sort_values("id").to_dict("list") == expected[result.columns].to_dict("list")


@pytest.mark.parametrize("operation", OPERATIONS)
def test_fit_score_and_assignment_after_an_operation(scheduler, operation):
    assert_matches_local(make_frame(make_table(0), [operation]))


@pytest.mark.parametrize("seed", range(8))
def test_random_operations_predict_as_the_local_estimator(seed):
    rng = np.random.default_rng(seed)
    table = make_table(seed, rng.integers(30, 200))
    frame = make_frame(
        table, rng.choice(OPERATIONS, rng.integers(2, 4), replace=False), int(rng.integers(2, 7))
    )
    assert_matches_local(frame)


@pytest.mark.parametrize("operation", ["merge", "set_index"])
def test_regression_with_several_outputs(operation):
    table, outputs = make_table(1), ["target", "weight"]
    frame = make_frame(table, [operation])
    model = anyknn_dask.KNeighborsRegressor(3).fit(frame[FEATURES], frame[outputs])
    local = anyknn.KNeighborsRegressor(3).fit(table[FEATURES], table[outputs])
    expected_score = local.score(table[FEATURES], table[outputs])
    assert model.score(frame[FEATURES], frame[outputs]) == pytest.approx(expected_score)
    frame[["first", "second"]] = model.predict(frame[FEATURES])
    result = frame.compute()
    np.testing.assert_array_equal(result[["first", "second"]], local.predict(result[FEATURES]))


def test_columns_of_a_nondeterministic_source_are_evaluated_once():
    table, rng, evaluations = make_table(2), np.random.default_rng(0), []

    def permute_rows(partition):
        evaluations.append(len(partition))
        return partition.sample(frac=1, random_state=rng)

    source = dd.from_pandas(table, 4)
    frame = source.map_partitions(lambda partition: permute_rows(partition), meta=source._meta)
    model = anyknn_dask.KNeighborsClassifier(1, scale="standard").fit(frame[FEATURES], frame["kind"])
    assert evaluations == [30] * 4
    assert model.score(frame[FEATURES], frame["kind"]) == 1


def test_a_fitted_model_retains_only_its_shards(client):
    frame = make_frame(make_table(2), ["merge"])
    model = fit_model(frame[FEATURES], frame["kind"])
    gc.collect()
    assert {key[0].split("-")[0] for key in client.futures} == {"anyknn_shard"}
    assert model.n_samples_fit_ == 120


def fit_model(X, y, **options):
    return anyknn_dask.KNeighborsClassifier(1).fit(X, y, **options)


POSITIONAL_CALLS = {
    "local_labels": lambda frame, X, y: fit_model(frame[FEATURES], y),
    "local_rows": lambda frame, X, y: fit_model(X, frame["kind"]),
    "local_weights": lambda frame, X, y: fit_model(frame[FEATURES], frame["kind"], sample_weight=X["a"]),
    "arrays": lambda frame, X, y: fit_model(frame[FEATURES].values, frame["group"].values),
    "repartitioned_labels": lambda frame, X, y: fit_model(
        frame[FEATURES], frame["kind"].repartition(npartitions=2)
    ),
    "score": lambda frame, X, y: fit_model(X, y).score(frame[FEATURES], y),
    "self_score": lambda frame, X, y: fit_model(X, y).score(None, frame["kind"]),
    "self_prediction": lambda frame, X, y: fit_model(frame[FEATURES], frame["kind"]).predict(None),
    "training_indices": lambda frame, X, y: fit_model(frame[FEATURES], frame["kind"]).kneighbors(X),
    "kneighbors": lambda frame, X, y: fit_model(X, y).kneighbors(frame[FEATURES]),
    "array_prediction": lambda frame, X, y: fit_model(X.values, y).predict(frame[FEATURES].values),
    "index_rows": lambda frame, X, y: anyknn_dask.Index(frame[FEATURES]),
    "index_targets": lambda frame, X, y: anyknn_dask.Index(X, targets=frame["group"]),
    "index_queries": lambda frame, X, y: anyknn_dask.search(X, frame[FEATURES], 1),
}


@pytest.mark.parametrize("call", POSITIONAL_CALLS)
def test_positional_use_of_a_shuffled_frame_requires_persist(call):
    table = make_table(3)
    frame = make_frame(table, ["shuffle"])
    with pytest.raises(ValueError, match=r"row order differs.*frame\.persist\(\)"):
        POSITIONAL_CALLS[call](frame, table[FEATURES], table["kind"])
    assert POSITIONAL_CALLS[call](frame.persist(), table[FEATURES], table["kind"]) is not None


@pytest.mark.parametrize("method", ["disk", "tasks", "p2p"])
def test_every_shuffle_method_is_detected_until_persisted(client, method):
    from anyknn.dask.alignment import is_shuffled

    table = make_table(4)
    with dask.config.set({"dataframe.shuffle.method": method}):
        for operation in OPERATIONS:
            frame = make_frame(table, [operation])[FEATURES]
            assert is_shuffled(frame) == is_shuffled(frame.values) == (operation != "repartition")
            assert not is_shuffled(frame.persist())


def test_a_persisted_frame_keeps_its_row_indices(scheduler):
    frame = make_frame(make_table(5), ["merge"]).persist()
    table = frame.compute()
    model = fit_model(frame[FEATURES], frame["kind"])
    local = anyknn.KNeighborsClassifier(1).fit(table[FEATURES], table["kind"])
    np.testing.assert_array_equal(model.kneighbors()[1].compute(), local.kneighbors()[1])
    assert frame.assign(p=model.predict(None)).compute()["p"].tolist() == local.predict(None).tolist()


def test_predictions_for_large_and_empty_partitions():
    table = make_table(6, 3000).assign(row=range(3000))
    frame = dd.from_pandas(table, 3)
    model = fit_model(frame[FEATURES], frame["kind"])
    for selected in (frame[frame["row"] >= 1500], frame[frame["a"] > 2], frame.repartition(npartitions=1)):
        predicted = model.predict(selected[FEATURES])
        assert predicted.compute().to_dict() == selected["kind"].compute().to_dict()
    assert predicted.head(3).tolist() == table["kind"][:3].tolist()
    table.loc[2700, "b"] = np.nan
    with pytest.raises(ValueError, match="queries contains NaN at row 2700, column 1"):
        model.predict(dd.from_pandas(table, 3)[FEATURES]).compute()


def test_the_cluster_recipe_on_parquet_with_an_unused_column(client, cluster, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "scaling-out.md").read_text(encoding="utf-8")
    (recipe,) = re.findall(r"```python\n(# needs: a Dask cluster.*?)```", page, re.DOTALL)
    names = {"a": "width", "b": "height"}
    train, new = make_table(7).rename(columns=names), make_table(8).rename(columns=names).drop(columns="kind")
    dd.from_pandas(train, 6).to_parquet(tmp_path / "train")
    dd.from_pandas(new, 8).to_parquet(tmp_path / "new", write_index=False)
    recipe = recipe.replace("tcp://head:8786", cluster.scheduler_address).replace(
        "/data", tmp_path.as_posix()
    )
    namespace = {"anyknn": anyknn, "dd": dd}
    try:
        exec(recipe, namespace)
        columns, frame = namespace["columns"], namespace["new"]
        selected = frame.assign(kind=namespace["model"].predict(frame[columns]))[["id", "kind"]].compute()
    finally:
        namespace["client"].close()
    expected = new.assign(
        kind=anyknn.KNeighborsClassifier(10).fit(train[columns], train["kind"]).predict(new[columns])
    )
    assert pd.read_parquet(tmp_path / "predicted").to_dict("list") == expected.to_dict("list")
    assert selected.to_dict("list") == expected[["id", "kind"]].to_dict("list")


@pytest.mark.parametrize(
    "convert", [pd.DataFrame, lambda table: dd.from_pandas(table, 2)], ids=["pandas", "dask"]
)
def test_mismatched_column_names_are_refused(convert):
    table = make_table(9)
    with pytest.raises(ValueError, match="column 0 is 'b', expected 'a'"):
        anyknn_dask.search(convert(table[["a", "b"]]), convert(table[["b", "a"]]), 1)


@pytest.mark.parametrize(
    ("column", "error", "message"),
    [
        (pd.date_range("2024-01-01", periods=4), TypeError, "column 'b' of .* has dtype datetime"),
        (np.array([0, 1, 2, 17 * 10**17 + 100]), ValueError, "at row 3, column 1, which float64 would round"),
        (pd.array([0, 1, 2, 17 * 10**17 + 100], "Int64"), ValueError, "at row 3, column 1, which float64"),
    ],
    ids=["datetime", "int64", "nullable"],
)
def test_columns_that_float64_cannot_represent_are_refused(column, error, message):
    valid = pd.DataFrame({"a": [0.5] * 4, "b": 0.0, "kind": 1})
    frame = dd.from_pandas(valid.assign(b=column), 2)
    model = fit_model(valid[FEATURES], valid["kind"])
    for call in (
        lambda: anyknn_dask.Index(frame[FEATURES]).persist(),
        lambda: dask.compute(*anyknn_dask.search(valid[FEATURES], frame[FEATURES], 1)),
        lambda: clone(model).set_params(scale="minmax").fit(frame[FEATURES], frame["kind"]),
        lambda: model.predict(frame[FEATURES]).compute(),
    ):
        with pytest.raises(error, match=message):
            call()

"""A random table that pandas writes as CSV, TSV or Parquet gives the oracle's output, or an error."""

from importlib.util import find_spec

import numpy as np
import pyarrow.parquet as pq
import pytest

from anyknn.cli.app import run
from tests import oracle
from tests.conftest import require

CASE_COUNT = 60
ODD_TEXT = [
    *("007", "0x10", "1e5", "1,5", "1,234", "-3", "+1", "NA", "null", "true", "=1+1", "@bob", "#7", "é中"),
    *('"Great', 'a 5" pipe', '"', '""', '"a" b', "a,b", "a;b;c", "a|1|2", "a\tb", "a b", "two\nlines", "a\\"),
]


def make_table(random, row_count, feature_names, missing_rate):
    import pandas as pd

    values = random.normal(0, 50, (row_count, len(feature_names))).round(random.choice([0, 1, 3, 12]))
    values[random.random(values.shape) < missing_rate] = np.nan
    values[random.random(row_count) < missing_rate] = np.nan
    values[-1] = random.integers(9, size=len(feature_names))  # trailing empty rows are ignored
    return pd.DataFrame(values, columns=feature_names)


def add_text_column(random, table, name):
    values = [None if random.random() < 0.2 else str(random.choice(ODD_TEXT)) for _ in range(len(table))]
    table.insert(random.integers(table.shape[1] + 1), name, np.array(values, object))


def predict_with_oracle(rows, queries, policy):
    """Return each query's nearest training row, or None if it is skipped."""
    if policy == "median":
        medians = np.nanmedian(rows, axis=0)
        rows, queries = (np.where(np.isnan(matrix), medians, matrix) for matrix in (rows, queries))
    kept = np.flatnonzero(~np.isnan(rows).any(axis=1))
    nearest = kept[oracle.search(rows[kept], np.nan_to_num(queries), 1)[1][:, 0]].tolist()
    return [None if np.isnan(query).any() else row for query, row in zip(queries, nearest, strict=True)]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet"])
def test_every_format_gives_the_same_rows_or_an_error(cli, capsys, suffix):
    require(find_spec("pandas"), "pandas")
    errors = []
    for seed in range(CASE_COUNT):
        random = np.random.default_rng(seed)
        names, policy = list("abcd")[: random.integers(1, 5)], random.choice(["error", "skip", "median"])
        missing_rate = 0 if policy == "error" else 0.2
        train, queries = (make_table(random, random.integers(1, 30), names, missing_rate) for _ in range(2))
        train["kind"] = random.choice(ODD_TEXT, len(train))
        for name in ("ref", "note"):
            if random.random() < 0.6:
                add_text_column(random, queries, name)
        for name, table in {"train": train, "queries": queries}.items():
            if suffix == "parquet":
                table.to_parquet(f"{name}.{suffix}")
            else:
                table.to_csv(f"{name}.{suffix}", sep="," if suffix == "csv" else "\t", index=False)

        command = f"predict train.{suffix} queries.{suffix} --label kind -k 1 --neighbors --missing {policy}"
        command += " --backend numpy -q -o out.parquet" + (" --id ref" if "ref" in queries else "")
        if run(command.split()):
            errors.append((seed, capsys.readouterr().err))
            continue
        result = pq.read_table("out.parquet").to_pydict()
        nearest = predict_with_oracle(train[names].to_numpy(), queries[names].to_numpy(), policy)
        assert result["neighbor_1"] == nearest, seed
        predictions = [None if label is None else str(label) for label in result["prediction"]]
        assert predictions == [None if row is None else train["kind"][row] for row in nearest], seed
        if "ref" in queries:
            assert [id or "" for id in result["ref"]] == queries["ref"].fillna("").tolist(), seed
    assert all("--" in message for _, message in errors), errors
    assert len(errors) <= CASE_COUNT // 20, errors

"""Input whose meaning conversion to float64 would change is rejected by every entry point."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import anyknn

FRAME_LIBRARIES = ["pandas", "polars", "arrow"]
TIMESTAMP = 1_700_000_000_000_000_000  # exact in float64, whose spacing here is 256
ENTRY_POINTS = {
    "query": lambda X, other: anyknn.Index(X).query(other, 1),
    "query_radius": lambda X, other: anyknn.Index(X).query_radius(other, 1),
    "query_batches": lambda X, other: anyknn.Index(X).query_batches(other, 1),
    "add": lambda X, other: anyknn.Index(X).add(other),
    "search": lambda X, other: anyknn.search(X, other, 1),
    "pairwise_distances": lambda X, other: anyknn.pairwise_distances(other, X),
}


def make_frame(library, **columns):
    if library == "polars":
        return pytest.importorskip("polars").DataFrame(columns)
    return pd.DataFrame(columns) if library == "pandas" else pa.table(columns)


def assert_rejected(X, other, error, message):
    for call in ENTRY_POINTS.values():
        with pytest.raises(error, match=message):
            call(X, other)


@pytest.mark.parametrize("library", FRAME_LIBRARIES)
def test_column_names_must_match(library):
    X = pd.DataFrame({"lat": [0.0, 9.0], "lon": [9.0, 0.0]})
    assert_rejected(X, make_frame(library, lon=[9.0], lat=[0.0]), ValueError, "0 is 'lon', expected 'lat'")
    assert_rejected(X, make_frame(library, lat=[0.0], x=[9.0]), ValueError, "1 is 'x', expected 'lon'")
    assert_rejected(X, make_frame(library, lat=[0.0]), ValueError, "1 columns")
    assert anyknn.search(make_frame(library, lat=[9.0, 0.0], lon=[0.0, 9.0]), X, 1)[1].tolist() == [[1], [0]]


def test_input_without_names_is_matched_by_position():
    named, unnamed = pd.DataFrame(np.eye(2), columns=["a", "b"]), pd.DataFrame(np.eye(2))
    for other in (np.eye(2), unnamed):
        assert anyknn.search(named, other, 1)[1].tolist() == [[0], [1]]
        assert anyknn.search(other, named, 1)[1].tolist() == [[0], [1]]
    assert_rejected(unnamed, unnamed[[1, 0]], ValueError, "0 is 1, expected 0")


def test_names_of_added_rows_are_checked():
    index = anyknn.Index(np.eye(2))
    index.add(make_frame("pandas", a=[1], b=[2]))
    with pytest.raises(ValueError, match="column names"):
        index.query(make_frame("pandas", b=[2], a=[1]), 1)


@pytest.mark.parametrize("library", FRAME_LIBRARIES)
@pytest.mark.parametrize("value", [datetime(2024, 12, 1), date(2024, 11, 30), timedelta(1), time(9)], ids=str)
def test_temporal_columns_are_rejected(library, value):
    frame = make_frame(library, x=[0.5], when=[value])
    assert_rejected(np.eye(2), frame, (TypeError, ValueError), "column 'when' .* same unit|not a number")
    with pytest.raises((TypeError, ValueError), match=r"same unit|not a number"):
        anyknn.Index(frame)


@pytest.mark.parametrize("value", [np.datetime64("2024-11-30"), np.timedelta64(3, "ns")], ids=str)
def test_temporal_scalars_are_rejected(value):
    assert_rejected(np.eye(2), np.array([[0.5, value]], object), TypeError, "same unit")


@pytest.mark.parametrize(
    "convert",
    [
        lambda value: np.array([[0, 0], [1, value]]),
        lambda value: np.array([[0, 0], [1, -value]], ">i8"),
        lambda value: np.array([[0, 0], [1, value]], np.uint64),
        lambda value: np.array([[0, 0], [0.5, Decimal(value)]], object),
        lambda value: [[0, 0], [0.5, value]],
        lambda value: [[0, 0], [1, value << 40]],
        lambda value: pd.DataFrame({"a": [0, 0.5], "b": pd.array([0, value], "Int64")}),
        *(lambda value, name=name: make_frame(name, a=[0.0, 0.5], b=[0, value]) for name in FRAME_LIBRARIES),
    ],
)
def test_integers_are_exact_or_rejected(convert):
    assert_rejected(np.eye(2), convert(TIMESTAMP + 100), ValueError, "at row 1, column 1, which float64")
    with pytest.raises(ValueError, match="subtract a common offset"):
        anyknn.Index(convert(TIMESTAMP + 100))
    assert anyknn.search(convert(TIMESTAMP), convert(TIMESTAMP + 256), 1)[0][1, 0] in (256, 256 << 40)


@pytest.mark.parametrize("value", [2**53 + 1, -(2**53) - 1, 2**63 - 1, 2**64 - 1])
def test_integers_at_the_limits_are_rejected(value):
    X = np.zeros((70_000, 1), np.array(value).dtype)
    X[-1] = value
    with pytest.raises(ValueError, match=f"{value} at row 69999, column 0"):
        anyknn.Index(X)


def test_the_single_query_fast_path_rejects_a_rounded_integer():
    index = anyknn.Index(np.array([[TIMESTAMP], [TIMESTAMP + 256]]), backend="kdtree")
    for _ in range(40):
        index.query(np.array([[1]]), 1)
    assert 1 in index._prepared._entries
    with pytest.raises(ValueError, match="would round"):
        index.query(np.array([[TIMESTAMP + 100]]), 1)

"""Input whose meaning a conversion to a plain float64 array would change."""

from datetime import date, datetime

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import anyknn
from anyknn import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors
from tests import oracle

from .helpers import assert_same, import_required

ROWS, TARGETS = [[0.0], [1.0], [2.0]], [10, 20, 30]
MASKED = np.ma.masked_equal([10, 999, 30], 999)
PARAMS = [{}, {"scale": "standard"}, {"feature_weights": [1, 2]}, {"metric": "canberra"}]


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.fit(ROWS, MASKED),
        lambda model: model.fit(ROWS, np.ma.column_stack([TARGETS, MASKED])),
        lambda model: model.partial_fit(ROWS, MASKED),
        lambda model: model.fit(ROWS, TARGETS, sample_weight=MASKED),
        lambda model: model.score(ROWS, MASKED),
        lambda model: model.score(ROWS, TARGETS, MASKED),
        lambda model: model.set_params(feature_weights=MASKED).fit(np.eye(3), TARGETS),
        lambda model: model.set_params(metric_params={"w": MASKED}).fit(np.eye(3), TARGETS),
        lambda model: anyknn.KNeighborsRegressorCV([1]).fit(ROWS, MASKED),
        lambda model: anyknn.KNeighborsRegressorCV([1]).fit(ROWS, TARGETS).score(ROWS, MASKED),
        lambda model: anyknn.EditedNearestNeighbors(1).fit(ROWS, MASKED),
        lambda model: NearestNeighbors().fit(ROWS).radius_neighbors(ROWS, MASKED),
    ],
)
@pytest.mark.parametrize("estimator_type", [KNeighborsRegressor, KNeighborsClassifier])
def test_masked_values_are_refused(estimator_type, call):
    model = estimator_type(2).fit(ROWS, TARGETS)
    with pytest.raises(ValueError, match="masked value at index 1; drop or fill"):
        call(model)


def test_masked_array_without_masked_values_is_accepted():
    model = KNeighborsRegressor(2).fit(ROWS, np.ma.array(TARGETS), sample_weight=np.ma.ones(3))
    assert_array_equal(model.predict([[0]]), np.array([15.0]), strict=True)


@pytest.mark.parametrize("params", [{}, {"scale": "minmax"}])
@pytest.mark.parametrize(("dtype", "value"), [(bool, True), (np.uint8, 200), (np.float32, 0.1)])
@pytest.mark.parametrize("sparse_type", [sparse.csr_array, sparse.csc_matrix])
def test_duplicate_sparse_entries_mean_what_toarray_gives(sparse_type, dtype, value, params):
    matrix = sparse_type((np.full(5, value, dtype), [1, 1, 1, 0, 2], [0, 3, 4, 5]), shape=(3, 3))
    canonical = sparse.csr_array(matrix.toarray())
    model = NearestNeighbors(n_neighbors=3, **params)
    expected = model.fit(canonical).kneighbors(canonical)
    assert_same(model.kneighbors(matrix), expected)
    assert_same(model.fit(matrix).kneighbors(canonical), expected)
    assert_same(
        model.restore(model.fitted_state()._replace(rows=matrix.tocsr())).kneighbors(canonical), expected
    )
    assert matrix.nnz == 5
    if not params:
        oracle.assert_exact(expected, matrix.toarray(), matrix.toarray(), 3)


@pytest.mark.parametrize("params", PARAMS)
def test_temporal_columns_are_refused(params):
    polars = import_required("polars")
    rows = {"time": [datetime(2024, 1, 1), datetime(2024, 12, 1)], "x": [0, 0]}
    queries = {"time": [date(2024, 11, 30)], "x": [0]}
    model = NearestNeighbors(n_neighbors=1, **params)
    for temporal in polars.DataFrame(rows), pd.DataFrame(rows), np.zeros((2, 2), "M8[D]"):
        with pytest.raises(TypeError, match="convert dates and durations"):
            model.fit(temporal)
    model.fit(polars.DataFrame({"time": [0, 1], "x": [0, 0]}))
    with pytest.raises(TypeError, match=r"'time'.*convert dates and durations"):
        model.kneighbors(polars.DataFrame(queries))


CONVERTERS = {
    "numpy": np.array,
    "objects": lambda rows: np.array(rows, object),
    "mixed list": lambda rows: [[first, float(second)] for first, second in rows],
    "mixed frame": lambda rows: pd.DataFrame(rows).astype({1: float}),
    "sparse": sparse.csr_array,
    "torch": lambda rows: import_required("torch").tensor(rows),
}


@pytest.mark.parametrize("params", PARAMS[:3])
@pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
def test_integers_that_float64_would_round_are_refused(convert, params):
    exact, inexact = convert([[2**60, 0], [2**60 + 256, 1]]), convert([[2**60, 0], [2**60 + 100, 1]])
    model = NearestNeighbors(n_neighbors=1, **params).fit(exact)
    assert model.kneighbors(exact)[1].tolist() == [[0], [1]]
    for method in model.fit, model.partial_fit, model.kneighbors:
        with pytest.raises(ValueError, match=f"has {2**60 + 100} at row"):
            method(inexact)

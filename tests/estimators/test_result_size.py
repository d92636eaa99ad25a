"""Predictions with many values per query, under `memory_limit`."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import anyknn

CLASS_COUNT = 500
ROWS, LABELS = np.arange(2.0 * CLASS_COUNT)[:, None], np.arange(2 * CLASS_COUNT) // 2
QUERY_LABELS = np.random.default_rng(0).integers(CLASS_COUNT, size=4000)
QUERIES = 2.0 * QUERY_LABELS[:, None] + 0.5
ONE_HOT = np.eye(CLASS_COUNT)
CASES = ["k nearest", "from neighbors", "radius", "regressor", "radius regressor"]


def make_predictor(case, memory_limit):
    """Return a function without arguments whose result is ONE_HOT[QUERY_LABELS], which is 16 MB."""
    params = {"memory_limit": memory_limit, "backend": "kdtree", "n_jobs": 2}
    if "regressor" in case:
        model = anyknn.RadiusNeighborsRegressor(1) if "radius" in case else anyknn.KNeighborsRegressor(2)
        return partial(model.set_params(**params).fit(ROWS, ONE_HOT[LABELS]).predict, QUERIES)
    model = anyknn.RadiusNeighborsClassifier(1) if case == "radius" else anyknn.KNeighborsClassifier(2)
    model.set_params(**params).fit(ROWS, LABELS)
    if case == "from neighbors":
        return partial(model.predict_proba_from_neighbors, *model.kneighbors(QUERIES))
    return partial(model.predict_proba, QUERIES)


@pytest.mark.parametrize("case", CASES)
def test_result_above_the_limit_is_refused(case):
    predict = make_predictor(case, "8MB")
    with pytest.raises(anyknn.ResultTooLargeError, match=r"16 MB.*8 MB.*fewer queries"):
        predict()


@pytest.mark.parametrize("memory_limit", [None, "20MB"])
@pytest.mark.parametrize("case", CASES)
def test_result_is_allocated_once(case, memory_limit):
    predict = make_predictor(case, memory_limit)
    assert_array_equal(predict(), ONE_HOT[QUERY_LABELS])
    tracemalloc.start()
    try:
        predict()
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < (20e6 if memory_limit else 28e6)  # plus two 2 MiB temporaries per thread

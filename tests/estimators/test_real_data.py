"""Known results on public data sets."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neighbors
from sklearn.preprocessing import StandardScaler

from anyknn import KNeighborsClassifier, KNeighborsRegressor, search
from anyknn.bench import datasets
from tests.conftest import require

from .helpers import get_data_path

OPTDIGITS = [1761, 1750, 1758, 1754, 1759, 1757, 1755, 1755, 1756, 1753, 1759]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("letter", {1: 3826, 3: 3803, 5: 3779}),
        ("shuttle", {1: 14483, 3: 14475, 5: 14471}),
        ("optdigits", dict(enumerate(OPTDIGITS, 1))),
    ],
)
def test_correct_predictions(name, expected):
    data = np.load(get_data_path(f"{name}.npz"))
    model, queries, expected_labels = (
        KNeighborsClassifier().fit(data["X"], data["y"]),
        data["X_test"],
        data["y_test"],
    )
    assert {
        k: (model.set_params(n_neighbors=k).predict(queries) == expected_labels).sum() for k in expected
    } == expected


@pytest.mark.parametrize(("k", "expected"), [(1, 8497), (3, 8541), (5, 8554)])
def test_fashion_mnist(k, expected):
    require(datasets.FASHION_DEBIAN_DIRECTORY.exists(), "Debian's dataset-fashion-mnist")
    X, y, queries, expected_labels = datasets.fashion_mnist()
    assert (
        KNeighborsClassifier(k, backend="numba").fit(X, y).predict(queries) == expected_labels
    ).sum() == expected


@pytest.mark.parametrize("backend", ["numpy", "numba", "kdtree"])
def test_siftsmall_ground_truth(backend):
    data = np.load(get_data_path("siftsmall.npz"))
    X, queries, expected_labels = data["X"].astype(float), data["X_test"], data["groundtruth"]
    distances, indices = search(data["X"], queries, 100, backend=backend)
    assert_array_equal(indices[:, :10], expected_labels[:, :10])
    # Further out, the published list orders ties otherwise.
    assert_array_equal(distances, np.linalg.norm(X[expected_labels] - queries[:, None], axis=2))


@pytest.mark.parametrize(("scale", "errors"), [(None, 24), ("minmax", 5)])
def test_dating(scale, errors):
    table = pd.read_csv(get_data_path("raw/datingTestSet.txt"), sep="\t", header=None)
    X, y = table.iloc[:, :3], table[3]
    predicted = KNeighborsClassifier(3, scale=scale).fit(X[100:], y[100:]).predict(X[:100])
    assert (predicted != y[:100]).sum() == errors


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("scale", [None, "standard"])
def test_housing_equals_scikit_learn_where_no_tie_decides(scale, weights):
    X = pd.read_csv(get_data_path("raw/housing.csv")).drop(columns="ocean_proximity").dropna()
    y, is_query = X.pop("median_house_value"), np.arange(len(X)) % 20 == 0
    model = KNeighborsRegressor(weights=weights, scale=scale).fit(X[~is_query], y[~is_query])
    scaled = StandardScaler().fit(X[~is_query]).transform(X) if scale else X.to_numpy()
    reference = neighbors.KNeighborsRegressor(weights=weights).fit(scaled[~is_query], y[~is_query])
    distances = model.kneighbors(X[is_query], 6)[0]
    is_clear = distances[:, 5] > distances[:, 4] * (1 + 1e-9)
    assert is_clear.mean() > 0.99
    assert_allclose(
        model.predict(X[is_query])[is_clear], reference.predict(scaled[is_query])[is_clear], rtol=1e-9
    )

"""The estimators against scikit-learn, imbalanced-learn and the search that they wrap."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

import anyknn
from anyknn.bench import Workload

from .data import MissingDataError, Sizer, load_arrays

LIBRARIES = {"anyknn": "anyknn", "sklearn": "sklearn.neighbors"}


def generate_classes(n: int, d: int, dtype: type = np.float64) -> tuple[np.ndarray, np.ndarray]:
    """Return five overlapping Gaussians and their labels."""
    rng = np.random.default_rng(0)
    y = rng.integers(5, size=n)
    return (rng.normal(size=(n, d)) + 3 / d**0.5 * rng.normal(size=(5, d))[y]).astype(dtype), y


def import_library(name: str) -> Any:
    if name == "anyknn":  # the planner stays on NumPy for small jobs until the compiled backends are loaded
        for backend in ("numba", "kdtree"):
            anyknn.search(np.eye(20), None, 1, backend=backend)
    return import_module(LIBRARIES[name])


def bind_library(name: str, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Return a setup function for `function(library, *arguments, **options)`."""
    return lambda: partial(function, import_library(name), *arguments, **options)


def bind_libraries(function: Callable[..., Any], *arguments: Any, **options: Any) -> dict[str, Any]:
    return {name: bind_library(name, function, *arguments, **options) for name in LIBRARIES}


def fit_predict(library: Any, X: Any, y: np.ndarray, queries: Any, k: int = 5) -> np.ndarray:
    return library.KNeighborsClassifier(k).fit(X, y).predict(queries)


def find_distances(library: Any, X: Any, queries: Any, **options: Any) -> np.ndarray:
    return library.NearestNeighbors(n_neighbors=10, n_jobs=-1, **options).fit(X).kneighbors(queries)[0]


def define_overhead(size: Sizer) -> Iterator[Workload]:
    def is_plurality(y: np.ndarray, predictions: np.ndarray, neighbors: Any) -> bool:
        return predictions[:500].tolist() == [np.bincount(y[row]).argmax() for row in neighbors[1][:500]]

    for n, m, d, k in (100_000, 4000, 128, 10), (60_000, 10_000, 784, 5), (1_000_000, 500_000, 3, 10):
        n, m = size(n), size(m)
        X, y = generate_classes(n + m, d, np.float32)
        setups = {
            "anyknn": bind_library("anyknn", fit_predict, X[:n], y[:n], X[n:], k),
            "search": bind_library("anyknn", lambda library, *job: library.search(*job), X[:n], X[n:], k),
        }
        yield Workload(f"fit + predict, {n} x {d}, {m} queries", setups, partial(is_plurality, y))


def define_small_jobs(size: Sizer) -> Iterator[Workload]:
    from sklearn.datasets import load_iris

    def prepare_predict(name: str, X: np.ndarray, y: np.ndarray) -> Any:
        return partial(import_library(name).KNeighborsClassifier().fit(X[1:], y[1:]).predict, X[:1])

    X, y = load_iris(return_X_y=True)
    yield Workload("fit + predict, 150 rows", bind_libraries(fit_predict, X, y, X), np.array_equal)
    for n, d in (150, 4), (size(100_000), 3), (size(100_000), 64):
        setups = {name: partial(prepare_predict, name, *generate_classes(n + 1, d)) for name in LIBRARIES}
        yield Workload(f"predict one query, {n} x {d}", setups, np.array_equal)


def define_documents(size: Sizer) -> Iterator[Workload]:
    """TF-IDF of generated documents whose words follow Zipf's law."""
    from scipy.sparse import csr_matrix
    from sklearn.feature_extraction.text import TfidfTransformer

    n, m, vocabulary_size = size(20_000), size(2000), 50_000
    rng, frequencies = np.random.default_rng(0), 1 / np.arange(1, vocabulary_size + 1)
    for length in 150, 12:
        rows = np.arange(n + m).repeat(1 + rng.poisson(length, n + m))
        words = rng.choice(vocabulary_size, len(rows), p=frequencies / frequencies.sum())
        counts = csr_matrix((np.ones(len(words)), (rows, words)), shape=(n + m, vocabulary_size))
        X = TfidfTransformer().fit_transform(counts)
        for metric in "cosine", "euclidean", "manhattan":
            setups = bind_libraries(find_distances, X[:n], X[n:], metric=metric)
            yield Workload(f"{n} texts of {length} words, {metric}", setups, partial(np.allclose, atol=1e-6))


def define_metrics(size: Sizer) -> Iterator[Workload]:
    n, m = size(30_000), size(500)
    X = generate_classes(n + m, 24)[0]
    coordinates = np.random.default_rng(0).uniform(-1.5, 1.5, (200_000, 2))
    with suppress(MissingDataError):
        coordinates = np.radians(load_arrays("cities")["X"])
    for metric, rows, params in [
        ("seuclidean", X, {"V": X.var(axis=0)}),
        ("mahalanobis", X, {"VI": np.linalg.inv(np.cov(X.T))}),
        ("correlation", X, {}),
        ("minkowski", X, {"w": np.linspace(1, 2, 24)}),
        ("haversine", coordinates[: size(200_000)], {}),
    ]:
        is_query = np.arange(len(rows)) % (10 if metric == "haversine" else n // m + 1) == 0
        arrays = rows[~is_query], rows[is_query]
        setups = bind_libraries(find_distances, *arrays, metric=metric, metric_params=params)
        yield Workload(f"{metric}, {len(rows)} rows", setups, partial(np.allclose, atol=1e-6))


def define_cross_validation(size: Sizer) -> Iterator[Workload]:
    def compute_scores(library: Any, X: np.ndarray, y: np.ndarray) -> np.ndarray:
        from sklearn.model_selection import GridSearchCV

        if library is anyknn:
            model = library.KNeighborsClassifierCV(cv=5)
        else:
            model = GridSearchCV(library.KNeighborsClassifier(), {"n_neighbors": range(1, 21)}, cv=5)
        return model.fit(X, y).cv_results_["mean_test_score"]

    for n, d in (size(2000), 64), (size(20_000), 32), (size(20_000), 4):
        setups = bind_libraries(compute_scores, *generate_classes(n, d))
        yield Workload(f"20 values of k, 5 folds, {n} x {d}", setups, np.allclose)


def define_resampling(size: Sizer) -> Iterator[Workload]:
    def resample(library: Any, class_name: str, X: np.ndarray, y: np.ndarray) -> Any:
        return getattr(library, class_name)().fit_resample(X, y)

    def prepare_peer(X: np.ndarray, y: np.ndarray) -> Any:
        from imblearn.under_sampling import CondensedNearestNeighbour

        return partial(CondensedNearestNeighbour(random_state=0).fit_resample, X, y)

    def is_consistent(X: np.ndarray, y: np.ndarray, subset: Any, _: Any) -> bool:
        """The peer's rule gives another subset, so check that anyknn's classifies every row correctly."""
        return np.array_equal(fit_predict(anyknn, *subset, X, 1), y)

    for n, d in (2000, 16), (100_000, 3), (100_000, 16), (100_000, 128):
        data = generate_classes(size(n), d)
        setups = {"anyknn": bind_library("anyknn", resample, "CondensedNearestNeighbors", *data)}
        if n == 2000:
            setups["imblearn"] = partial(prepare_peer, *data)
        yield Workload(f"condensing {size(n)} x {d}", setups, partial(is_consistent, *data))
    setup = bind_library("anyknn", resample, "EditedNearestNeighbors", *generate_classes(size(100_000), 16))
    yield Workload(f"editing {size(100_000)} x 16", {"anyknn": setup})


def define_suite(size: Sizer) -> Iterator[Workload]:
    for define in (define_overhead, define_small_jobs, define_documents, define_metrics):
        yield from define(size)
    yield from define_cross_validation(size)
    yield from define_resampling(size)

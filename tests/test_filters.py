"""Each CPU filter on its own, with no later stage to fall back on, and each one's error margin."""

import numpy as np
import pytest

from anyknn.backends.base import Dataset
from anyknn.backends.cpu import refine
from anyknn.backends.cpu.brute import pca, preprocessing, quantizer, sq8
from anyknn.backends.cpu.brute.cascade import BruteSearcher, select_filters
from anyknn.backends.cpu.brute.preprocessing import Preprocessing
from anyknn.backends.cpu.brute.scan_state import ABORTED
from anyknn.backends.cpu.brute.stage import FilterStage
from anyknn.backends.cpu.filters import FilterType
from anyknn.backends.cpu.kdtree.searcher import TreeSearcher
from anyknn.backends.cpu.result_handler import KnnResultHandler, RangeResultHandler
from anyknn.backends.metrics import resolve_metric
from anyknn.backends.numpy import gemm
from tests import datasets, oracle
from tests.forced_filters import HOST_FILTERS, METRICS_BY_FILTER, force_filters

EUCLIDEAN = resolve_metric("euclidean")
FILTER_CASES = [
    pytest.param(filter_type, metric, p, id=f"{filter_type.name}-{metric}-{p}")
    for filter_type in HOST_FILTERS
    for metric, p in METRICS_BY_FILTER[filter_type]
]
# A searcher is never given a zero vector under cosine.
DATASET_NAMES = [name for name in datasets.MAKERS if name not in ("ties", "zero_rows")]
NEVER_ABORT = {"max_false_positive_ratio": 2, "max_cached_bytes": 0}


def make_dataset(values):
    return Dataset(np.ascontiguousarray(values), float(np.abs(values.astype(float)).max()))


def make_stage(filter_type, X, metric="euclidean", p=2):
    return FilterStage(filter_type, make_dataset(X), resolve_metric(metric, p), 1)


def count_false_negatives(search_range, X, queries, metric="euclidean", p=2):
    """Set each query's radius exactly on a row, and count the rows within it that the search omits."""
    matrix = oracle.distance_matrix(X, queries, metric, p)
    matrix = -matrix if metric == "inner_product" else matrix
    radii = np.sort(matrix, axis=1)[np.arange(len(queries)), np.arange(len(queries)) % 9]
    result = search_range(make_dataset(queries), radii * (1 + 1e-12) if metric == "minkowski" else radii)
    return int(np.maximum((matrix <= radii[:, None]).sum(axis=1) - np.diff(result.offsets), 0).sum())


def run_stage(stage, queries, handler):
    assert ABORTED not in stage.search(queries, np.arange(handler.n_queries), handler, **NEVER_ABORT)
    return handler.get_result()


def count_stage_false_negatives(stage, X, queries, metric="euclidean", p=2):
    def search_range(query_rows, radii):
        return run_stage(stage, query_rows, RangeResultHandler(radii, 1))

    return count_false_negatives(search_range, X, queries, metric, p)


def assert_stage_is_exact(stage, X, queries, metric="euclidean", p=2):
    distances, indices = run_stage(stage, make_dataset(queries), KnnResultHandler(len(queries), 6))
    distances = 0.0 - distances if metric == "inner_product" else distances
    oracle.assert_exact((distances, indices), X, queries, 6, metric, p)
    assert count_stage_false_negatives(stage, X, queries, metric, p) == 0


@pytest.mark.parametrize(("filter_type", "metric", "p"), FILTER_CASES)
def test_each_filter_alone_is_exact(filter_type, metric, p):
    for seed, data in enumerate(DATASET_NAMES):
        X, queries = datasets.make(data, 400, 20, [3, 17, 40][seed % 3], seed)
        assert_stage_is_exact(make_stage(filter_type, X, metric, p), X, queries, metric, p)


@pytest.mark.parametrize(("filter_type", "metric", "p"), FILTER_CASES)
def test_each_filter_omits_rows_without_its_margin(filter_type, metric, p):
    X, queries = datasets.make("clusters", 400, 200, 12)
    if filter_type.is_byte_grid or metric == "inner_product":
        X, queries = datasets.make("normal", 400, 200, 1 if p > 32 else 12)
    stage = make_stage(filter_type, X, metric, p)
    assert count_stage_false_negatives(stage, X, queries, metric, p) == 0
    rounding_error = -(2.0**-21) if metric == "inner_product" else 0.0
    stage.params = stage.params._replace(error_weight=0.0, rounding_error=rounding_error)
    if filter_type == FilterType.FLOAT_LP:  # its bound is seldom tight with more than one column
        X, queries = datasets.make("clusters", 400, 200, 1)
        X, queries = (np.sign(array - array.mean()) * 1e6 + array % 1 for array in (X, queries))
        stage = make_stage(filter_type, X, metric, p)
        assert count_stage_false_negatives(stage, X, queries, metric, p) == 0
        stage.params = stage.params._replace(error_weight=0.0)
    assert count_stage_false_negatives(stage, X, queries, metric, p) > 0


def test_the_tree_omits_rows_without_its_margin():
    X, queries = datasets.make("float32", 400, 200, 12)
    tree = TreeSearcher(make_dataset(X), EUCLIDEAN, 1)
    assert count_false_negatives(tree.search_range, X, queries) == 0
    tree.error_bounds = tree.error_bounds._replace(radius_factor=1 / refine.RADIUS_MARGIN)
    assert count_false_negatives(tree.search_range, X, queries) > 0


def test_the_matrix_product_omits_rows_without_its_margin(monkeypatch):
    X, queries = datasets.make("clusters", 1000, 200, 12)
    searcher = gemm.NumpySearcher(make_dataset(X), EUCLIDEAN)
    assert count_false_negatives(searcher.search_range, X, queries) == 0
    monkeypatch.setattr(gemm, "get_product_margin", lambda *_: 0.0)
    assert count_false_negatives(searcher.search_range, X, queries) > 0


def fit_projection(X, metric, rank):
    params = quantizer.fit_params(FilterType.FLOAT_DOT, make_dataset(X), metric)
    points = quantizer.transform_rows(make_dataset(X), metric, params, np.arange(len(X))).astype(float)
    return pca.Projection(params, np.linalg.svd(points, full_matrices=False)[2][:rank], 1.0)


def make_preprocessed_stage(X, metric, projection, cluster_seeds=None):
    filter_type = select_filters(EUCLIDEAN, X.shape[1])[0]
    return FilterStage(filter_type, make_dataset(X), metric, 2, Preprocessing(projection, cluster_seeds))


@pytest.mark.parametrize("data", DATASET_NAMES)
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine"])
def test_projections_and_clusters_are_exact(data, metric):
    X, queries = datasets.make(data, 500, 30, 24)
    projection, seeds = fit_projection(X, resolve_metric(metric), 7), np.arange(0, 500, 50)
    for methods in [(projection, None), (None, seeds), (projection, seeds)]:
        assert_stage_is_exact(
            make_preprocessed_stage(X, resolve_metric(metric), *methods), X, queries, metric
        )


def make_sq8_stage(X, metric):
    stage = make_preprocessed_stage(X, resolve_metric(metric), fit_projection(X, resolve_metric(metric), 2))
    stage.sq8_codes = sq8.encode_rows(stage.source, len(X), stage.projection.params, 2)
    return stage


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine"])
def test_sq8_codes_are_exact(metric):
    for seed, data in enumerate(DATASET_NAMES):
        X, queries = datasets.make(data, 500, 30, [5, 16, 24, 41][seed % 4], seed)
        assert_stage_is_exact(make_sq8_stage(X, metric), X, queries, metric)


def test_sq8_codes_omit_rows_without_their_margin():
    X, queries = datasets.make("normal", 400, 200, 12)
    stage = make_sq8_stage(X, "euclidean")
    assert count_stage_false_negatives(stage, X, queries) == 0
    stage.sq8_codes = sq8.encode_rows(
        stage.source, len(X), stage.sq8_codes.params._replace(error_weight=0.0), 1
    )
    assert count_stage_false_negatives(stage, X, queries) > 0


def test_sq8_codes_allow_for_float32_rounding():
    rng = np.random.default_rng(0)
    X = rng.integers(-127, 128, (400, 12)).astype(float)
    X[:, 0] = 127  # the codes are then exact, so no quantization error hides the rounding
    queries = rng.normal(size=(200, 12)) * 1e4
    stage = make_sq8_stage(X, "euclidean")
    params = quantizer.make_identity(12)._replace(rounding_error=stage.sq8_codes.params.rounding_error)
    stage.sq8_codes = sq8.encode_rows(stage.source, len(X), params, 1)
    assert count_stage_false_negatives(stage, X, queries) == 0


def test_sq8_codes_are_built_after_enough_false_positives():
    X, queries = datasets.make("normal", 400, 200, 24)
    stage = make_preprocessed_stage(X, EUCLIDEAN, fit_projection(X, EUCLIDEAN, 2))
    assert stage.sq8_codes is sq8.NO_CODES
    assert_stage_is_exact(stage, X, queries)
    assert stage.sq8_codes is not sq8.NO_CODES


@pytest.mark.parametrize("data_rank", [3, 40])
def test_a_projection_is_within_its_error_bound(data_rank):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, data_rank)) @ rng.normal(size=(data_rank, 40))
    projection = fit_projection(X, EUCLIDEAN, 7)
    points, errors = projection.project_rows(refine.make_row_source(X, EUCLIDEAN), np.arange(300), 1)
    expansion = (
        oracle.distance_matrix(points, points) - oracle.distance_matrix(X, X) * projection.params.scale
    )
    assert (expansion <= errors[:, None] + errors).all()
    assert expansion.max() > 0 or data_rank > 7  # so the error bounds are needed


@pytest.mark.parametrize("k", [3, 200])
def test_each_packed_block_resumes_from_the_previous_results(k, monkeypatch):
    monkeypatch.setattr("anyknn.backends.cpu.brute.stage.MAX_BLOCK_BYTES", 20_000)
    X, queries = datasets.make("bytes", 5000, 9, 5)
    searcher = BruteSearcher(make_dataset(X), EUCLIDEAN, 3)
    with force_filters() as answered_counts:
        oracle.assert_exact(searcher.search_knn(make_dataset(queries), k), X, queries, k)
    assert answered_counts.total() == len(queries)
    assert all(len(stage._cached_blocks) > 1 for stage in searcher._stages.values())


@pytest.mark.parametrize("k", [10, 24, 25, 300])
def test_a_query_whose_estimated_threshold_was_too_low_is_rescanned(k):
    X, queries = datasets.make("float32", 20_000, 12, 16)
    filter_type = select_filters(resolve_metric("manhattan"), 16)[0]
    # Nearly k close rows in the first panels extrapolate to far more of them than there are.
    scan_order = make_stage(filter_type, X, "manhattan")._assign_panels(slice(0, len(X)))[0].ravel()
    X[scan_order[scan_order >= 0][: k - 1]] *= 0.01
    queries *= 0.01
    stage = make_stage(filter_type, X, "manhattan")
    initial_mode = stage.threshold_mode
    result = run_stage(stage, make_dataset(queries), KnnResultHandler(12, k))
    assert stage.threshold_mode < initial_mode
    oracle.assert_exact(result, X, queries, k, "manhattan")


def fit_preprocessing(X):
    return preprocessing.fit_preprocessing(make_dataset(X), EUCLIDEAN, n_queries=10**6, k=5, n_threads=1)


def test_preprocessing_is_fitted_only_to_low_rank_or_clustered_rows():
    rng = np.random.default_rng(0)
    assert fit_preprocessing(rng.normal(size=(20_000, 96))) is None
    assert fit_preprocessing(rng.normal(size=(20_000, 9)) @ rng.normal(size=(9, 200))).projection.width == 16
    assert fit_preprocessing(datasets.make("clusters", 20_000, 0, 32)[0]).cluster_seeds is not None


@pytest.mark.parametrize(
    ("data", "expects_projection"),
    [
        *[(data, True) for data in ("clusters", "line", "duplicates", "constant")],
        *[(data, False) for data in ("outliers", "heavy_tails", "underflow")],
    ],
)
def test_the_whole_cascade_with_preprocessing(data, expects_projection, monkeypatch):
    for module in (preprocessing, pca):  # as if the search were large enough to repay it
        monkeypatch.setattr(
            module, "estimate_int8_scan", lambda n_rows, n_columns: 1e3 * n_rows * (n_columns + 16)
        )
    monkeypatch.setattr(preprocessing, "estimate_screening_cost", lambda n_columns: 0)
    X, queries = (
        datasets.make(data, 4200, 420, 50) if data != "constant" else (np.ones((4200, 50)), np.eye(50))
    )
    searcher = BruteSearcher(make_dataset(X), EUCLIDEAN, 2)
    distances, indices = searcher.search_knn(make_dataset(queries), 5)
    assert bool(searcher._preprocessing and searcher._preprocessing.projection) == expects_projection
    assert any(key.is_preprocessed for key, _ in searcher._stage_enabled) == expects_projection
    oracle.assert_exact((distances[::7], indices[::7]), X, queries[::7], 5)

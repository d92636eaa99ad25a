"""Known-answer tests, run the first time that a device uses a kernel for a metric."""

import copy
import logging
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from .. import metrics
from ..base import Dataset
from ..metrics import Metric, MetricType
from .block import Output, RowBlock
from .brute.cascade import BruteBlock
from .brute.float_filters import FLOAT32
from .brute.stage import FilterType
from .device import STAGING_BYTES, Device
from .device_array import DeviceArray
from .tree.block import TreeBlock

logger = logging.getLogger("anyknn")
ROW_COUNT = 2100
"""Enough to wrap every filter's ring of buffers, and for a tree of two levels."""
QUERY_COUNTS_BY_K = {5: 200, 40: 3}
"""Two blocks of queries in small thread blocks, then a reservoir in large ones."""
CHECKED_QUERY_STEP = 13
_ORDERS = {MetricType.MANHATTAN: 1.0, MetricType.CHEBYSHEV: np.inf, MetricType.MINKOWSKI: 3.0}
BuildBlock = Callable[[Device, Dataset, Metric, int], RowBlock]


@cache
def find_filter_fault(
    device: Device, metric_type: MetricType, filter_type: FilterType = FLOAT32
) -> str | None:
    """Return what is wrong with a filter. The default one needs only what every brute-force search does."""
    fault = _find_fault(device, metric_type, 70, partial(BruteBlock, filters=[filter_type]))
    if fault and filter_type is not FLOAT32:
        logger.warning("GPU %d: the %s filter %s, so it is not used", device.index, filter_type.name, fault)
    return fault


@cache
def find_tree_fault(device: Device, metric_type: MetricType) -> str | None:
    return _find_fault(device, metric_type, 3, TreeBlock)


def _find_fault(device: Device, metric_type: MetricType, column_count: int, build: BuildBlock) -> str | None:
    metric = Metric(metric_type, _ORDERS.get(metric_type, 2.0))
    try:
        with device.activate():
            is_correct = check_kernels(device, metric, column_count, build)
    except MemoryError:
        raise  # says nothing about the kernels, and so must not be cached
    except Exception as error:  # CuPy's compiler, driver and runtime errors share no base class
        return f"failed its self-test ({type(error).__name__}: {error})"
    return None if is_correct else "gave a wrong result in its self-test"


def _make_points(column_count: int) -> tuple[np.ndarray, np.ndarray]:
    rng, count = np.random.default_rng(0), ROW_COUNT + max(QUERY_COUNTS_BY_K.values())
    # Around 30 distant centers the order of neighbours is finer than float16, so the margins must hold.
    points = 40 * rng.normal(size=(30, column_count))[np.arange(count) % 30] + rng.normal(
        size=(count, column_count)
    )
    points[ROW_COUNT - 2 : ROW_COUNT + 1] *= 1e-42  # subnormal as float32
    return points[:ROW_COUNT].astype(np.float32), points[ROW_COUNT:].astype(np.float32)


def _check_transfers(device: Device) -> bool:
    values = np.arange(STAGING_BYTES // 4 + 1000, dtype=np.float32)[:, None]
    uploaded = device.upload(values, 2)
    is_range_correct = DeviceArray(device, uploaded[:9999]).compute_value_range() == (0, 9998)
    return is_range_correct and np.array_equal(device.download(uploaded, 2), values)


def check_kernels(device: Device, metric: Metric, column_count: int, build: BuildBlock) -> bool:
    """Return whether kNN and range searches give the distances that define the metric."""
    rows, queries = _make_points(column_count)
    checked = slice(None, None, CHECKED_QUERY_STEP)
    query_columns, row_columns = (metrics.to_column_major(metric, each) for each in (queries[checked], rows))
    expected = metrics.compute_distances(metric, query_columns[:, :, None], row_columns[:, None, :])
    sorted_expected = np.sort(expected)
    is_close = partial(
        np.allclose, rtol=1e-12 if metric.metric_type == MetricType.MINKOWSKI else 0.0, atol=0.0
    )
    # Planning for one multiprocessor gives each thread block many tiles, as a large search does.
    small_device = copy.copy(device)
    small_device.multiprocessor_count = 1
    block = build(small_device, Dataset(rows, float(np.abs(rows).max())), metric, 1)

    for k, count in QUERY_COUNTS_BY_K.items():
        result = device.allocate((count, k), np.float64), device.allocate((count, k), np.int64)
        block.search_knn(device.upload(queries[:count]), Output(*result))
        distances, indices = (device.download(buffer)[checked] for buffer in result)
        by_index = np.take_along_axis(expected[: len(indices)], indices, 1)
        if not (is_close(distances, sorted_expected[: len(indices), :k]) and is_close(distances, by_index)):
            return False

    radii = sorted_expected[1:, 6:8].mean(axis=1)
    in_range = block.search_range(device.upload(queries[checked][1:].copy()), radii, Output()).distances
    expected_in_range = sorted_expected[1:][sorted_expected[1:] <= radii[:, None]]
    is_range_correct = in_range.shape == expected_in_range.shape and is_close(
        device.download(in_range), expected_in_range
    )
    return is_range_correct and _check_transfers(device)

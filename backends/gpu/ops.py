"""The estimators' column statistics, scaling, voting and averaging on one GPU."""

from contextlib import AbstractContextManager
from functools import cache
from math import prod
from typing import Any

import numpy as np

from ..ops import MIN_INVERTIBLE_DISTANCE, RUN_LENGTH, DeviceOps, Neighbors
from ..runtime.batching import ceil_div
from .compile import THREADS, Module
from .device import Buffer, Device, Struct
from .device_array import DeviceArray, OwnedDeviceArray, describe_matrix

OPS_MODULE = Module(
    ("ops_columns", "ops_voting"), (("MIN_INVERTIBLE_DISTANCE", repr(MIN_INVERTIBLE_DISTANCE)),)
)
_WARP_SIZE = 32


class GpuOps(DeviceOps):
    """One kernel launch per operation, and two per column statistic.

    Parameters
    ----------
    device : Device
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        with device.activate():
            self.template = device.allocate(1, np.float64)

    def activate(self) -> AbstractContextManager[None]:
        return self._device.activate()

    def get_free_bytes(self) -> int:
        with self.activate():
            return self._device.get_free_bytes()

    def load_rows(self, rows: Any, thread_count: int) -> DeviceArray:
        if not isinstance(rows, np.ndarray):
            return DeviceArray.adopt(self._device, rows)
        with self.activate():
            return DeviceArray(self._device, self._device.upload(np.asarray(rows), thread_count))

    def own_rows(self, rows: DeviceArray) -> DeviceArray:
        return OwnedDeviceArray(self._device, rows.buffer)

    def download(self, buffer: Buffer, thread_count: int = 1) -> np.ndarray:
        return self._device.download(buffer, thread_count)

    def compute_column_bounds(self, rows: DeviceArray) -> np.ndarray:
        with self.activate():
            bounds = self._reduce_runs("compute_run_bounds", rows.buffer, RUN_LENGTH, 2)
            return self.download(self._reduce_runs("compute_run_bounds", bounds, bounds.shape[0], 2))

    def sum_deviations(self, rows: DeviceArray, center: np.ndarray, unit: np.ndarray | None) -> np.ndarray:
        with self.activate():
            parameters = (None if each is None else self._device.upload(each) for each in (center, unit))
            sums = self._reduce_runs("sum_runs", rows.buffer, RUN_LENGTH, 1, *parameters)
            return self.download(self._reduce_runs("sum_runs", sums, sums.shape[0], 1, None, None))[0]

    def scale_rows(
        self, rows: DeviceArray, offset: np.ndarray, spread: np.ndarray, weights: np.ndarray
    ) -> DeviceArray:
        with self.activate():
            scaling = self._device.upload(np.array([offset, spread, weights], np.float64))
            scaled = self._device.allocate(rows.shape, np.float64)
            self._launch("scale_rows", prod(rows.shape), describe_matrix(rows.buffer), scaling, scaled)
        return DeviceArray(self._device, scaled)

    def compute_weights(
        self, indices: Buffer, distances: Buffer, sample_weights: Buffer, codes: Buffer, class_weights: Buffer
    ) -> Buffer | None:
        # An inverse distance alone is never 0 for the nearest neighbour, which saves a synchronization.
        has_factors = sample_weights is not None or class_weights is not None
        has_zero_total = self._device.upload(np.zeros(1, np.int32)) if has_factors else None
        weights = self._device.allocate(indices.shape, np.float64)
        factors = distances, sample_weights, _describe_codes(codes), class_weights
        neighbors = _describe_neighbors(Neighbors(indices))
        self._launch("compute_weights", indices.shape[0], neighbors, *factors, weights, has_zero_total)
        return None if has_factors and self.download(has_zero_total)[0] else weights

    def predict_codes(
        self, neighbors: Neighbors, codes: Buffer, class_count: int, prefers_nearest: bool
    ) -> Buffer:
        query_count, k = neighbors.indices.shape
        lane_count = 1 << (min(class_count, k, _WARP_SIZE).bit_length() - 1)
        winners = self._device.allocate(query_count, np.int64)
        votes = _describe_neighbors(neighbors), _describe_codes(codes), class_count
        options = int(prefers_nearest), lane_count
        self._launch("predict_codes", query_count * lane_count, *votes, *options, winners)
        return winners

    def compute_probabilities(self, neighbors: Neighbors, codes: Buffer, class_count: int) -> Buffer:
        probabilities = self._device.allocate((neighbors.indices.shape[0], class_count), np.float64)
        votes = _describe_neighbors(neighbors), _describe_codes(codes), class_count
        self._launch("compute_probabilities", prod(probabilities.shape), *votes, probabilities)
        return probabilities

    def average_targets(self, neighbors: Neighbors, targets: Buffer) -> Buffer:
        shape = neighbors.indices.shape[0], *targets.shape[1:]
        means = self._device.allocate(shape, targets.dtype if neighbors.weights is None else np.float64)
        arguments = targets, bool(targets.dtype == np.float32), prod(shape[1:]), means
        self._launch("average_targets", prod(shape), _describe_neighbors(neighbors), *arguments)
        return means

    def _reduce_runs(
        self, name: str, rows: Buffer, run_length: int, rows_per_run: int, *parameters: Buffer | None
    ) -> Buffer:
        run_count, column_count = ceil_div(rows.shape[0], run_length), rows.shape[1]
        result = self._device.allocate((rows_per_run * run_count, column_count), np.float64)
        self._launch(name, run_count * column_count, describe_matrix(rows), run_length, *parameters, result)
        return result

    def _launch(self, name: str, thread_count: int, *arguments: Any) -> None:
        self._device.launch(OPS_MODULE, name, (ceil_div(thread_count, THREADS),), *arguments)


def _describe_neighbors(neighbors: Neighbors) -> Struct:
    return Struct(*neighbors, *neighbors.indices.shape)


def _describe_codes(codes: Buffer | None) -> Struct:
    return Struct(codes, 0 if codes is None else codes.dtype.itemsize)


@cache
def get_ops(device: Device) -> GpuOps:
    """Return a device's operations, which are created once.

    Parameters
    ----------
    device : Device

    Returns
    -------
    GpuOps
    """
    return GpuOps(device)

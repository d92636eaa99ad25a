import shutil
from collections import Counter
from contextlib import contextmanager

import pytest

from anyknn.backends.gpu import backend, device, self_test
from anyknn.backends.gpu.brute import cascade, float_filters
from anyknn.core import dispatcher
from tests.conftest import require
from tests.gpu.emulator import EmulatedCupy

FILTERS = {
    each.name: each
    for each in (cascade.INT8_MMA, cascade.INT8_WGMMA, float_filters.FLOAT16, float_filters.FLOAT32)
}


def clear_device_caches():
    for cached in (
        device.get_device,
        backend._count_devices,
        self_test.find_filter_fault,
        self_test.find_tree_fault,
    ):
        cached.cache_clear()
    dispatcher.reset_process_state()


@contextmanager
def install_emulator(cupy):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device, "import_cupy", lambda: cupy)
        patch.setattr(backend, "find_missing_software", lambda: None)
        patch.setattr(backend, "_device_bytes_by_process", {})
        clear_device_caches()
        yield cupy
        clear_device_caches()


def force_filter(monkeypatch, name):
    """Reduce the cascade to one filter and the scan. A metric that is not quadratic gets float32."""

    def select_filters(device, metric, column_count, is_working):
        return [FILTERS[name if metric.is_quadratic else "float32"], float_filters.SCAN]

    monkeypatch.setattr(cascade, "select_filters", select_filters)


@pytest.fixture(scope="session")
def build_directory(request, tmp_path_factory):
    require(shutil.which("g++"), "g++")
    cache = getattr(request.config, "cache", None)
    return cache.mkdir("gpu-emulator") if cache else tmp_path_factory.mktemp("gpu-emulator")


@pytest.fixture
def fresh_gpu(build_directory):
    """Two emulated devices that have not been used yet."""
    with install_emulator(EmulatedCupy(build_directory)) as cupy:
        yield cupy


@pytest.fixture
def gpu(fresh_gpu, monkeypatch):
    """The same without self-tests, which add to the counts and hide injected faults behind a fallback."""
    monkeypatch.setattr(self_test, "check_kernels", lambda *arguments: True)
    return fresh_gpu


@pytest.fixture
def filter_runs(monkeypatch):
    """The launches of each filter kernel, by the names of FILTERS. It works on hardware too."""
    counts, launch = Counter(), device.Device.launch

    def count_launch(self, module, name, *arguments, **options):
        if name.startswith("filter_"):
            counts[module.files[-1] if name == "filter_int8" else name.removeprefix("filter_")] += 1
        launch(self, module, name, *arguments, **options)

    monkeypatch.setattr(device.Device, "launch", count_launch)
    return counts

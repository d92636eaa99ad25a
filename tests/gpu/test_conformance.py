"""The suite that the CPU backends pass, on the emulator. test_hardware.py runs it on a GPU."""

import pytest

from tests.conformance import Conformance
from tests.gpu.conftest import FILTERS, force_filter

# A distance matrix needs no filter, and the float filters start after the first 128 rows, or the first k.
TESTS_WITHOUT_FILTER = ("pairwise", "test_cosine_", "test_large_p", "test_squares_that_underflow", "-2500]")


class TestForcedFilter(Conformance):
    @pytest.fixture(params=FILTERS)
    def backend(self, gpu, monkeypatch, filter_runs, request):
        gpu.major = 9
        force_filter(monkeypatch, request.param)
        yield "cupy"
        if not any(name in request.node.name for name in TESTS_WITHOUT_FILTER):
            assert filter_runs[request.param]


class TestTree(Conformance):
    @pytest.fixture
    def backend(self, gpu, request):
        yield "cupy_tree"
        if "pairwise" not in request.node.name:
            assert gpu.launches["search_tree"] + gpu.launches["search_tree_reservoir"]

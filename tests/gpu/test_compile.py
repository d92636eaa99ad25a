"""Every kernel compiles with NVRTC, as CuPy would compile it, and keeps its values in registers."""

import re
from functools import cache
from importlib.util import find_spec

import pytest

from anyknn.backends.gpu.brute.float_filters import FLOAT16_MODULE
from anyknn.backends.gpu.brute.int8_kernels import MMA, WGMMA
from anyknn.backends.gpu.brute.stage import get_metric_module
from anyknn.backends.gpu.device_array import VALUE_RANGE_MODULE
from anyknn.backends.gpu.tree.block import UNROLLED_COLUMN_COUNTS, get_tree_module
from anyknn.backends.metrics import MetricType
from tests.conftest import require

CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")
ARCHITECTURES = (75, 80, 90, 120)
TREE_METRICS = [each for each in MetricType if each != MetricType.INNER_PRODUCT]
TREE_SHAPES = [
    (is_float32, columns) for is_float32 in (True, False) for columns in (*UNROLLED_COLUMN_COUNTS, 0)
]
MODULES = {
    "value_range": (VALUE_RANGE_MODULE, ARCHITECTURES),
    "float16": (FLOAT16_MODULE, ARCHITECTURES[1:]),
    "int8_mma": (MMA.get_module(64), ARCHITECTURES[1:]),
    **{f"int8_wgmma_{size}": (WGMMA.get_module(size), (90,)) for size in WGMMA.chunk_sizes},
    **{each.name: (get_metric_module(each), ARCHITECTURES) for each in MetricType},
    # Each metric and each shape meets each architecture, though not in every combination.
    **{
        f"tree_{each.name}_{index}": (get_tree_module(each, *TREE_SHAPES[(row + index) % 6]), (architecture,))
        for row, each in enumerate(TREE_METRICS)
        for index, architecture in enumerate(ARCHITECTURES)
    },
}


@cache
def compile_module(module, architecture):
    """Return the compiler's log and the PTX."""
    require(find_spec("cuda") and find_spec("cuda.bindings"), "cuda-bindings and nvidia-cuda-nvrtc")
    from cuda.bindings import nvrtc

    try:
        _, program = nvrtc.nvrtcCreateProgram(module.read_source().encode(), b"kernels.cu", 0, [], [])
    except RuntimeError:  # the library itself did not load
        require(False, "nvidia-cuda-nvrtc")
    assert not set(module.options) & set(CUPY_OPTIONS)
    options = [*module.options, *CUPY_OPTIONS, f"-arch=sm_{architecture}", "--ptxas-options=-v"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcDestroyProgram(program)
    return log.decode(), ptx.decode()


@pytest.mark.parametrize(
    ("name", "architecture"), [(name, each) for name in MODULES for each in MODULES[name][1]]
)
def test_compiles_without_spills(name, architecture):
    module = MODULES[name][0]
    log, _ = compile_module(module, architecture)
    usage = re.findall(r"properties for (\w+)\n.*?(\d+) bytes stack frame, (\d+) bytes spill stores", log)
    assert len(usage) >= module.read_source().count("\nKERNEL ")
    assert [(kernel, stack, spills) for kernel, stack, spills in usage if (stack, spills) != ("0", "0")] == []
    assert "serialized" not in log  # ptxas would wait for each wgmma in turn


def get_kernel_ptx(module):
    return dict(
        re.findall(
            r"\.entry (\w+)\((.*?)^}\n\s*(?://|\.vis|\x00)", compile_module(module, 90)[1], re.S | re.M
        )
    )


@pytest.mark.parametrize("name", ["EUCLIDEAN", "SQEUCLIDEAN", "COSINE", "INNER_PRODUCT", "MANHATTAN"])
def test_exact_arithmetic_is_neither_fused_nor_flushed(name):
    kernels = get_kernel_ptx(MODULES[name][0])
    for kernel in ("refine_hits", "compute_pairwise", "compute_row_lengths", "gather_queries"):
        assert "cvt.f64.f32" in kernels[kernel]
        assert not re.search(r"fma\S*\.f64|cvt\S*\.ftz\.f64\.f32", kernels[kernel])

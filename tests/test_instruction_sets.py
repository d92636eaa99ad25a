"""One generator serves every instruction set: run each that this machine can, and compile them all."""

import os
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

from anyknn.backends.cpu import arch
from anyknn.backends.cpu.filters import FilterType
from anyknn.backends.cpu.simd import emit, tile

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = ["avx2", "fma", "f16c", "bmi", "bmi2", "popcnt"]
AVX512 = [*AVX2, "avx512f", "avx512vl", "avx512dq", "avx512bw"]
TARGETS = {
    arch.AVX512_VNNI: (X86, [*AVX512, "avx512vnni"], "vpdpbusd"),
    arch.AVX512: (X86, AVX512, "vpmaddubsw"),
    arch.AVX_VNNI: (X86, [*AVX2, "avxvnni"], "vpdpbusd"),
    arch.AVX2: (X86, AVX2, "vpmaddubsw"),
    arch.ARM_DOT: (ARM, ["neon", "dotprod"], "sdot"),
    arch.PORTABLE: (ARM, ["neon"], "fmla"),
}
RUN_ON_TARGET = """
import sys
import anyknn
from anyknn.backends.cpu import arch
from tests import datasets, forced_filters, oracle
assert arch.get_host_arch().name == sys.argv[1], arch.get_host_arch()
for filter_type in forced_filters.HOST_FILTERS:
    forced_filters.check_filter(filter_type)
    print(filter_type.name)
for backend in ["numba", "kdtree"]:  # the direct scan and the tree
    for data, k in [("float32", 5), ("float16", 40), ("bytes", 5)]:
        X, queries = datasets.make(data, 1500, 20, 21)
        oracle.assert_exact(anyknn.search(X, queries, k, backend=backend), X, queries, k)
"""


def format_features(features):
    return ",".join(f"+{feature}" for feature in features)


def compile_tile(target, filter_type):
    triple, features, _ = TARGETS[target]
    pointer = emit.I32.as_pointer()
    arguments = [pointer, pointer, emit.I64, emit.F32, pointer, pointer, emit.I64, emit.I64]
    function = ir.Function(ir.Module(), ir.FunctionType(emit.I64, arguments), "tile")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(tile.emit_tile(builder, target, filter_type, list(function.args)))
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module = llvm.parse_assembly(str(function.module))
    module.triple = triple
    module.verify()
    return (
        llvm.Target.from_triple(triple)
        .create_target_machine(features=format_features(features))
        .emit_assembly(module)
    )


@pytest.mark.parametrize("target", arch.ARCHS, ids=lambda target: target.name)
def test_every_tile_compiles_to_the_expected_instructions(target):
    filter_types = [filter_type for filter_type in FilterType if target.supports_filter(filter_type)]
    listings = [compile_tile(target, filter_type) for filter_type in filter_types]
    assert TARGETS[target][2] in listings[0]


@pytest.mark.parametrize(
    ("cpu_name", "feature_string", "has_instruction", "expected"),
    [
        ("neoverse-n1", "+crc,+fp-armv8,+lse,+neon", True, arch.ARM_DOT),  # Graviton 2, as LLVM reports it
        ("neoverse-v2", "+crc,+fp-armv8,+lse,+neon,+sve,+sve2", True, arch.ARM_DOT),
        ("apple-m1", "", True, arch.ARM_DOT),
        ("neoverse-n1", "+neon", False, arch.PORTABLE),
        ("neoverse-n1", "+neon,-dotprod", True, arch.PORTABLE),
        ("cortex-a72", "+neon", False, arch.PORTABLE),
        ("generic", "+neon", True, arch.PORTABLE),  # LLVM could not emit the instruction
    ],
)
def test_the_arm_dot_product_is_detected(cpu_name, feature_string, has_instruction, expected, monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    monkeypatch.setitem(arch.__cpu_features__, "ASIMDDP", has_instruction)
    assert arch.select_arch(arch.detect_features(ARM, cpu_name, feature_string)) == expected


@pytest.mark.parametrize(
    "target", [t for t in arch.ARCHS if t != arch.ARM_DOT], ids=lambda target: target.name
)
def test_each_path_that_this_machine_can_run_is_exact(target):
    features = [] if target == arch.PORTABLE else TARGETS[target][1]
    if target == arch.get_host_arch():
        pytest.skip("the other tests run this one")
    if not arch.get_target_features().issuperset(features):
        pytest.skip(f"this processor has no {target.name}")
    environment = {**os.environ, "NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": format_features(features)}
    command = [sys.executable, "-c", RUN_ON_TARGET, target.name]
    output = subprocess.check_output(command, env=environment, text=True, cwd=Path(__file__).parent.parent)
    assert output.split() == [
        filter_type.name for filter_type in FilterType if target.supports_filter(filter_type)
    ]

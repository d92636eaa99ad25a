"""Instruction sets, and the register tile that suits each."""

from functools import cache
from typing import NamedTuple

from numba.core.registry import cpu_target
from numpy._core._multiarray_umath import __cpu_features__

from .filters import FilterType
from .simd.target import can_emit_arm_dot_product


class Arch(NamedTuple):
    name: str
    feature: str
    """The LLVM feature that selects it."""
    lanes: int
    """32-bit lanes in a register."""
    tile_queries: int
    tile_vectors: int
    max_row_code: int = 127
    """The largest int8 code of a row."""
    row_code_offset: int = 128
    """x86 multiplies unsigned by signed bytes, so row codes are stored with this offset."""

    @property
    def panel_rows(self) -> int:
        return self.lanes * self.tile_vectors

    def supports_filter(self, filter_type: FilterType) -> bool:
        """Return whether it has the integer dot product that the filter needs."""
        if filter_type == FilterType.INT16_DOT:
            return self.feature.startswith("avx")
        return bool(self.feature) or filter_type not in (FilterType.INT8_DOT, FilterType.BYTE_L1)


AVX512_VNNI = Arch("AVX-512 VNNI", "avx512vnni", 16, 6, 4)
AVX_VNNI = Arch("AVX-VNNI", "avxvnni", 8, 6, 2)
# Without VNNI, pairs of byte products are summed in 16 bits: 2 * 127 * 127 fits, 2 * 255 * 127 does not.
AVX512 = Arch("AVX-512", "avx512bw", 16, 6, 4, max_row_code=63, row_code_offset=64)
AVX2 = Arch("AVX2", "avx2", 8, 5, 2, max_row_code=63, row_code_offset=64)
ARM_DOT = Arch("Arm dot product", "dotprod", 4, 5, 4, row_code_offset=0)
PORTABLE = Arch("portable vectors", "", 4, 2, 4)
ARCHS = (AVX512_VNNI, AVX512, AVX_VNNI, AVX2, ARM_DOT, PORTABLE)


def detect_features(triple: str, cpu_name: str, feature_string: str) -> frozenset[str]:
    """Return the features that the processor has and that LLVM can use for this target."""
    features = {flag[1:] for flag in feature_string.split(",") if flag.startswith("+")}
    # LLVM's host features omit dotprod, which it infers from the CPU name if it knows that name.
    if __cpu_features__.get("ASIMDDP") and can_emit_arm_dot_product(triple, cpu_name, feature_string):
        features.add(ARM_DOT.feature)
    return frozenset(features)


@cache
def get_target_features() -> frozenset[str]:
    """Return the features of Numba's target: this processor, or NUMBA_CPU_NAME and NUMBA_CPU_FEATURES."""
    return detect_features(*cpu_target.target_context.codegen().magic_tuple())


def select_arch(features: frozenset[str]) -> Arch:
    return next((arch for arch in ARCHS if arch.feature in features), PORTABLE)


@cache
def get_host_arch() -> Arch:
    return select_arch(get_target_features())

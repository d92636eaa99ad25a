"""The code generator itself: what it can emit for a processor, and the locks that it holds."""

import llvmlite.binding as llvm
from numba.core.compiler_lock import global_compiler_lock

COMPILER_LOCKS = (global_compiler_lock, llvm.ffi.lib._lock)
"""In the order of acquisition. Freeing an LLVM object takes the second without the first."""

_DOT_PRODUCT_IR = """
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
define i32 @multiply_bytes(<16 x i8> %x, <16 x i8> %y) {
  %wide_x = sext <16 x i8> %x to <16 x i32>
  %wide_y = sext <16 x i8> %y to <16 x i32>
  %products = mul <16 x i32> %wide_x, %wide_y
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}
"""


def can_emit_arm_dot_product(triple: str, cpu_name: str, features: str) -> bool:
    """Return whether LLVM selects `sdot` for this target. Its intrinsic aborts the process where not."""
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu_name, features=features)
    return "sdot" in machine.emit_assembly(llvm.parse_assembly(_DOT_PRODUCT_IR))

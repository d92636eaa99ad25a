"""Everything that emits LLVM IR: vector and memory intrinsics for kernels, and the register tile."""

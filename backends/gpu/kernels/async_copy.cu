// Asynchronous copies from global to shared memory, from sm_80 on.
#ifndef EMULATED
INLINE unsigned get_shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

INLINE void copy_async(void* shared, const void* global) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(get_shared_address(shared)), "l"(global) : "memory");
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> INLINE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }
#endif

// Order statistics of float32 values, by one thread block.

// Unsigned keys that order as the floats do.
INLINE unsigned float_to_key(float value) {
    const unsigned bits = __float_as_int(value);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

INLINE float key_to_float(unsigned key) { return __int_as_float(key >> 31 ? key & 0x7fffffffu : ~key); }

// The rank-th smallest (from 1) of get_key(0), ..., get_key(count - 1), with its low 8 bits set. A radix select.
template <class GetKey> INLINE unsigned select_key(int count, int rank, GetKey get_key) {
    __shared__ int histogram[256], selected_digit, remaining_rank;
    if (rank > count) return 0xffffffffu;
    unsigned prefix = 0;
    for (int shift = 24; shift; shift -= 8) {
        for (int i = threadIdx.x; i < 256; i += blockDim.x) histogram[i] = 0;
        __syncthreads();
        for (int i = threadIdx.x; i < count; i += blockDim.x) {
            const unsigned digits = get_key(i) >> shift;
            if (digits >> 8 == prefix) atomicAdd(histogram + digits % 256, 1);
        }
        __syncthreads();
        if (threadIdx.x < 32) {  // each lane takes 8 digits
            int total = 0;
            for (int i = 0; i < 8; i++) total += histogram[threadIdx.x * 8 + i];
            int cumulative = total;
            for (int offset = 1; offset < 32; offset *= 2) {
                const int lower = __shfl_up_sync(FULL_MASK, cumulative, offset);
                if (threadIdx.x >= offset) cumulative += lower;
            }
            int digit = threadIdx.x * 8, remaining = rank - (cumulative - total);
            if (0 < remaining && remaining <= total) {
                while (remaining > histogram[digit]) remaining -= histogram[digit++];
                selected_digit = digit, remaining_rank = remaining;
            }
        }
        __syncthreads();
        prefix = prefix << 8 | selected_digit, rank = remaining_rank;
    }
    return prefix << 8 | 255;
}

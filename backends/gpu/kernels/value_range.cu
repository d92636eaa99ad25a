// Each block's minimum and maximum, for validating input that is already on the device. NaN counts as +infinity.
KERNEL compute_value_range(const void* values, int type, i64 count, double* ranges) {
    __shared__ double minima[THREADS], maxima[THREADS];
    double minimum = FLOAT_INFINITY, maximum = -FLOAT_INFINITY;
    dispatch_type(values, type, [&](auto typed) {
#pragma unroll 8
        for (i64 i = get_thread_index(); i < count; i += (i64)gridDim.x * THREADS) {
            const double value = to_double(typed[i]);
            minimum = fmin(minimum, value);
            maximum = value == value ? fmax(maximum, value) : (double)FLOAT_INFINITY;
        }
    });
    minima[threadIdx.x] = minimum, maxima[threadIdx.x] = maximum;
    __syncthreads();
    if (threadIdx.x) return;
    for (int i = 1; i < THREADS; i++) minimum = fmin(minimum, minima[i]), maximum = fmax(maximum, maxima[i]);
    ranges[2 * blockIdx.x] = minimum, ranges[2 * blockIdx.x + 1] = maximum;
}

// The float32 filter, for every metric. A block takes FLOAT_TILE queries through a run of row tiles, and a thread holds
// 8 x 8 sums.
constexpr int CHUNK_COLUMNS = 16;

INLINE float accumulate_term(float sum, float query, float row, float threshold, float p) {
    if (METRIC == INNER_PRODUCT) return fmaf(-query, row, sum);
    const float difference = fabsf(query - row);
    if (METRIC == MANHATTAN) return sum + difference;
    if (METRIC == CHEBYSHEV) return fmaxf(sum, difference);
    // Here `threshold` is 1 / bound: only the powers of differences that already exceed the bound can overflow.
    if (METRIC == MINKOWSKI) return sum + exp2f(p * __log2f(difference * threshold));
    return fmaf(difference, difference, sum);
}

// Grid: (query tiles, runs of row tiles).
KERNEL __launch_bounds__(FILTER_THREADS, METRIC == MINKOWSKI ? 1 : 2)
filter_float32(const float* query_thresholds, int query_count, const float4* query_codes, const float4* row_codes, const float* biases,
               int column_count, int begin_tile, int end_tile, int tiles_per_block, HitLists lists, float p, float max_power_sum) {
    constexpr int QUADS = FLOAT_TILE / 4;
    __shared__ float4 query_chunk[CHUNK_COLUMNS * QUADS], row_chunk[CHUNK_COLUMNS * QUADS];
    __shared__ float thresholds[FLOAT_TILE];
    const int query_group = threadIdx.x / 16, row_group = threadIdx.x % 16, first_query = blockIdx.x * FLOAT_TILE;
    const bool has_queries = first_query + query_group * 8 < query_count;
    if (threadIdx.x < FLOAT_TILE)
        thresholds[threadIdx.x] = first_query + threadIdx.x < query_count ? query_thresholds[first_query + threadIdx.x] : FLOAT_NAN;

    const int first_tile = begin_tile + blockIdx.y * tiles_per_block;
    for (int tile = first_tile; tile < min(first_tile + tiles_per_block, end_tile); tile++) {
        float sums[8][8];
#pragma unroll
        for (int j = 0; j < 8; j++) {
            const float initial = METRIC == INNER_PRODUCT ? -biases[tile * FLOAT_TILE + row_group * 8 + j] : 0.0f;
#pragma unroll
            for (int i = 0; i < 8; i++) sums[i][j] = initial;
        }
        for (int first = 0; first < column_count; first += CHUNK_COLUMNS) {
            const int columns = min(CHUNK_COLUMNS, column_count - first);
            __syncthreads();  // the previous chunk has been read
#pragma unroll 1
            for (int i = threadIdx.x; i < columns * QUADS; i += FILTER_THREADS) {
                query_chunk[i] = query_codes[((i64)blockIdx.x * column_count + first) * QUADS + i];
                row_chunk[i] = row_codes[((i64)tile * column_count + first) * QUADS + i];
            }
            __syncthreads();  // this chunk has arrived
#pragma unroll 1
            for (int c = 0; has_queries && c < columns; c++) {
                const float4 a = query_chunk[c * QUADS + query_group], b = query_chunk[c * QUADS + QUADS / 2 + query_group];
                const float4 u = row_chunk[c * QUADS + row_group], v = row_chunk[c * QUADS + QUADS / 2 + row_group];
                const float query[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
                const float row[8] = {u.x, u.y, u.z, u.w, v.x, v.y, v.z, v.w};
#pragma unroll
                for (int i = 0; i < 8; i++)
#pragma unroll
                    for (int j = 0; j < 8; j++) sums[i][j] = accumulate_term(sums[i][j], query[i], row[j], thresholds[query_group * 8 + i], p);
            }
        }
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int query = first_query + query_group * 8 + i;
            // Under Minkowski a threshold of NaN has made the sums NaN.
            const float threshold = METRIC == MINKOWSKI ? max_power_sum : thresholds[query_group * 8 + i];
            float minimum = sums[i][0];
#pragma unroll
            for (int j = 1; j < 8; j++) minimum = fminf(minimum, sums[i][j]);
            if (!(minimum <= threshold) || query >= query_count) continue;
            unsigned mask = 0;
#pragma unroll
            for (int j = 0; j < 8; j++) mask |= (sums[i][j] <= threshold) << j;
            lists.append(query, tile * (FLOAT_TILE / GROUP_ROWS) + row_group, mask);
        }
    }
}

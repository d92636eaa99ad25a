// The float16 tensor-core filter: a row passes if bias + query . row >= threshold.
//
// A block takes 2 FLOAT_TILE queries through a run of row tiles, and each of its 8 warps holds 64 x 64 sums. A chunk is
// FLOAT16_CHUNK columns of one tile. Chunks pass through a ring of FLOAT16_STAGES buffers that does not drain between tiles.
#ifndef EMULATED
INLINE void multiply_add(float (&sums)[4], const uint4& a, unsigned b0, unsigned b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}
#endif

constexpr int CHUNK_WORDS = FLOAT_TILE * FLOAT16_CHUNK / 8;  // of 16 bytes
constexpr int STAGE_WORDS = 3 * CHUNK_WORDS;                 // two chunks of queries, then one of rows

// Grid: (pairs of query tiles, runs of row tiles). `column_count` is a multiple of FLOAT16_CHUNK.
KERNEL __launch_bounds__(FILTER_THREADS, 1)
filter_float16(const float* query_thresholds, int query_count, const uint4* query_codes, const uint4* row_codes, const float2* biases,
               int column_count, int begin_tile, int end_tile, int tiles_per_block, HitLists lists) {
    DYNAMIC_SHARED(shared);
    uint4* const ring = (uint4*)shared;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, query_warp = warp / 2, row_warp = warp % 2;
    const int first_query = blockIdx.x * 2 * FLOAT_TILE + query_warp * 64, chunks_per_tile = column_count / FLOAT16_CHUNK;
    const int first_tile = begin_tile + blockIdx.y * tiles_per_block, stop_tile = min(first_tile + tiles_per_block, end_tile);
    const int chunk_count = (stop_tile - first_tile) * chunks_per_tile;
    const bool has_queries = first_query < query_count;
    // When the ring holds whole tiles, each buffer always gets the same columns, so the queries are copied once.
    const bool are_queries_resident = FLOAT16_STAGES % chunks_per_tile == 0;

    const uint4* const query_source = query_codes + (i64)blockIdx.x * 2 * chunks_per_tile * CHUNK_WORDS + threadIdx.x;
    const uint4* row_source = row_codes + (i64)first_tile * chunks_per_tile * CHUNK_WORDS + threadIdx.x;
    int fetched_count = 0, next_chunk = 0;
    const auto fetch_chunk = [&] {
        if (fetched_count < chunk_count) {
            uint4* const stage = ring + fetched_count % FLOAT16_STAGES * STAGE_WORDS + threadIdx.x;
#pragma unroll
            for (int i = 0; i < CHUNK_WORDS; i += FILTER_THREADS) {
                copy_async(stage + 2 * CHUNK_WORDS + i, row_source + i);
                if (are_queries_resident && fetched_count >= FLOAT16_STAGES) continue;
                copy_async(stage + i, query_source + next_chunk * CHUNK_WORDS + i);
                copy_async(stage + CHUNK_WORDS + i, query_source + (chunks_per_tile + next_chunk) * CHUNK_WORDS + i);
            }
        }
        commit_copies();
        row_source += CHUNK_WORDS;
        fetched_count++;
        next_chunk = next_chunk + 1 < chunks_per_tile ? next_chunk + 1 : 0;
    };
    for (int i = 0; i < FLOAT16_STAGES - 1; i++) fetch_chunk();

    // Of each 16 x 8 fragment of sums, a lane holds two adjacent columns for query lane / 4 and for the query 8 later.
    float thresholds[8];
    float2 next_biases[8];
    const auto fetch_biases = [&](int tile) {
#pragma unroll
        for (int j = 0; j < 8; j++) next_biases[j] = biases[(tile * FLOAT_TILE + row_warp * 64 + j * 8) / 2 + lane % 4];
    };
    fetch_biases(first_tile);
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const int query = first_query + i * 8 + lane / 4;
        thresholds[i] = query < query_count ? query_thresholds[query] : FLOAT_NAN;
    }

    for (int tile = first_tile, consumed_count = 0; tile < stop_tile; tile++) {
        float sums[4][8][4];
#pragma unroll
        for (int i = 0; i < 4; i++)
#pragma unroll
            for (int j = 0; j < 8; j++) {
                sums[i][j][0] = sums[i][j][2] = next_biases[j].x;
                sums[i][j][1] = sums[i][j][3] = next_biases[j].y;
            }
        if (tile + 1 < stop_tile) fetch_biases(tile + 1);

#pragma unroll 1
        for (int chunk = 0; chunk < chunks_per_tile; chunk++, consumed_count++) {
            wait_for_copies<FLOAT16_STAGES - 2>();
            __syncthreads();  // this chunk has arrived, and the buffer of the previous one is free
            fetch_chunk();
            if (!has_queries) continue;
            const uint4* const stage = ring + consumed_count % FLOAT16_STAGES * STAGE_WORDS + lane;
#pragma unroll
            for (int step = 0; step < FLOAT16_CHUNK / 16; step++) {
                const uint4* const query_fragments = stage + query_warp / 2 * CHUNK_WORDS + (step * 8 + query_warp % 2 * 4) * 32;
                const uint4* const row_fragments = stage + 2 * CHUNK_WORDS + (step * 8 + row_warp * 4) * 32;
                uint4 a[4];
#pragma unroll
                for (int i = 0; i < 4; i++) a[i] = query_fragments[i * 32];
#pragma unroll
                for (int j = 0; j < 4; j++) {
                    const uint4 b = row_fragments[j * 32];
#pragma unroll
                    for (int i = 0; i < 4; i++) {
                        multiply_add(sums[i][2 * j], a[i], b.x, b.y);
                        multiply_add(sums[i][2 * j + 1], a[i], b.z, b.w);
                    }
                }
            }
        }

#pragma unroll
        for (int i = 0; i < 8; i++) {
            const auto get_sum = [&](int e) { return sums[i / 2][e / 2][i % 2 * 2 + e % 2]; };
            float maximum = get_sum(0);
#pragma unroll
            for (int e = 1; e < 16; e++) maximum = fmaxf(maximum, get_sum(e));
            if (!(maximum >= thresholds[i])) continue;
            unsigned mask = 0;
#pragma unroll
            for (int e = 0; e < 16; e++) mask |= (get_sum(e) >= thresholds[i]) << e;
#pragma unroll 1
            for (int group = (tile * FLOAT_TILE + row_warp * 64) / GROUP_ROWS + lane % 4; mask; group += 4, mask >>= 8)
                lists.append(first_query + i * 8 + lane / 4, group, mask & 255);
        }
    }
}

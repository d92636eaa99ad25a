// The int8 filter by mma.sync, from sm_80 on: 8 warps of 32 queries x 128 rows, fed through a ring of MMA_STAGES chunks.
#ifndef EMULATED
INLINE uint4 load_matrices(const void* row) {
    uint4 result;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(result.x), "=r"(result.y), "=r"(result.z), "=r"(result.w) : "r"(get_shared_address(row)) : "memory");
    return result;
}

INLINE void multiply_add(int (&sums)[4], const uint4& a, unsigned b0, unsigned b1) {
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}
#endif

template <int BYTES> INLINE void copy_chunk(unsigned char* target, const unsigned char* source) {
#pragma unroll
    for (int offset = 0; offset < BYTES; offset += BLOCK_THREADS * 16) copy_async(target + offset + threadIdx.x * 16, source + offset + threadIdx.x * 16);
}

template <bool IS_SAMPLING> INLINE void run_int8_filter(const Int8Arguments& arguments) {
    DYNAMIC_SHARED(row_ring);
    __shared__ Epilogue epilogue;
    unsigned char* const query_ring = row_ring + MMA_STAGES * ROW_CHUNK_BYTES;
    const int lane = threadIdx.x % 32, first_slot = threadIdx.x / 64 * 32, row_half = threadIdx.x / 32 % 2;
    const int tile_count = count_block_tiles(arguments), chunks_per_tile = arguments.chunks_per_tile;
    const bool has_queries = Epilogue::get_query(first_slot) < arguments.query_count;
    const unsigned char* const query_source = arguments.query_codes + (i64)blockIdx.x * chunks_per_tile * QUERY_CHUNK_BYTES;

    int fetched_count = 0, fetch_tile = arguments.begin_tile + blockIdx.y, fetch_chunk = 0;
    const auto fetch_next = [&] {
        if (fetch_tile < arguments.end_tile) {
            const int stage = fetched_count % MMA_STAGES;
            copy_chunk<ROW_CHUNK_BYTES>(row_ring + stage * ROW_CHUNK_BYTES, arguments.row_codes + ((i64)fetch_tile * chunks_per_tile + fetch_chunk) * ROW_CHUNK_BYTES);
            if (!arguments.are_queries_resident || fetched_count < chunks_per_tile)
                copy_chunk<QUERY_CHUNK_BYTES>(query_ring + (arguments.are_queries_resident ? fetch_chunk : stage) * QUERY_CHUNK_BYTES,
                                              query_source + fetch_chunk * QUERY_CHUNK_BYTES);
        }
        commit_copies();
        fetched_count++;
        if (++fetch_chunk == chunks_per_tile) fetch_chunk = 0, fetch_tile += gridDim.y;
    };
    for (int i = 0; i < MMA_STAGES - 1; i++) fetch_next();
    epilogue.initialize(arguments);

    float min_distances[4] = {FLOAT_INFINITY, FLOAT_INFINITY, FLOAT_INFINITY, FLOAT_INFINITY};
    for (int step = 0, consumed_count = 0; step < tile_count; step++) {
        const int tile_index = arguments.begin_tile + blockIdx.y + step * gridDim.y;
        const Int8Tile tile = arguments.tiles[tile_index];
        int sums[2][16][4] = {};
#pragma unroll 1
        for (int chunk = 0; chunk < chunks_per_tile; chunk++, consumed_count++) {
            wait_for_copies<MMA_STAGES - 2>();
            __syncthreads();  // this chunk has arrived, and the buffer of the previous one is free
            fetch_next();
            if (!has_queries) continue;
            const int stage = consumed_count % MMA_STAGES, query_stage = arguments.are_queries_resident ? chunk : stage;
            const unsigned char* const a = query_ring + query_stage * QUERY_CHUNK_BYTES + (lane / 16 * BLOCK_QUERIES + first_slot + lane % 16) * 16;
            const unsigned char* const b = row_ring + stage * ROW_CHUNK_BYTES + (lane / 8 % 2 * INT8_TILE + row_half * 128 + lane / 16 * 8 + lane % 8) * 16;
#pragma unroll
            for (int column = 0; column < CHUNK_COLUMNS; column += 32) {
                const uint4 queries[2] = {load_matrices(a + column * BLOCK_QUERIES), load_matrices(a + column * BLOCK_QUERIES + 256)};
#pragma unroll
                for (int j = 0; j < 8; j++) {
                    const uint4 rows = load_matrices(b + column * INT8_TILE + j * 256);
#pragma unroll
                    for (int i = 0; i < 2; i++) {
                        multiply_add(sums[i][2 * j], queries[i], rows.x, rows.y);
                        multiply_add(sums[i][2 * j + 1], queries[i], rows.z, rows.w);
                    }
                }
            }
        }
        if (!has_queries) continue;
        const int first_group = (tile_index * INT8_TILE + row_half * 128) / GROUP_ROWS + lane % 4;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int slot = first_slot + 8 * i + lane / 4;
            const auto get_product = [&](int e) { return sums[i / 2][e / 2][i % 2 * 2 + e % 2]; };
            if (IS_SAMPLING) min_distances[i] = fminf(min_distances[i], epilogue.sample_distance<4>(arguments, slot, get_product, tile, first_group));
            else epilogue.collect_hits<4>(slot, get_product, epilogue.compute_threshold(slot, tile), first_group);
        }
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; IS_SAMPLING && i < 4; i++) epilogue.store_sample(arguments, first_slot + 8 * i + lane / 4, row_half * 4 + lane % 4, min_distances[i]);
    if (!IS_SAMPLING && threadIdx.x < BLOCK_QUERIES) epilogue.store_count(arguments, threadIdx.x);
}

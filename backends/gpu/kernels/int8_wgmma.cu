// The int8 filter by wgmma, on sm_90a: three warpgroups of 64 queries x 256 rows, fed through a ring of bulk copies.
// A producer warp would cap every thread at 128 registers, too few for this shape, so the last warp to finish with a
// stage refills it.
#ifndef EMULATED
INLINE void initialize_barrier(u64& barrier) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(get_shared_address(&barrier)) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

INLINE void expect_bytes(u64& barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(get_shared_address(&barrier)), "r"(bytes) : "memory");
}

INLINE void copy_bulk(void* shared, const void* global, int bytes, u64& barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(get_shared_address(shared)), "l"(global), "r"(bytes), "r"(get_shared_address(&barrier)) : "memory");
}

INLINE void wait_for_phase(u64& barrier, int phase) {
    asm volatile("{ .reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra retry; }"
                 ::"r"(get_shared_address(&barrier)), "r"(phase) : "memory");
}

#define SUMS_1(i) "+r"(sums[i][0]), "+r"(sums[i][1]), "+r"(sums[i][2]), "+r"(sums[i][3])
#define SUMS_4(i) SUMS_1(i), SUMS_1(i + 1), SUMS_1(i + 2), SUMS_1(i + 3)
#define ALL_SUMS SUMS_4(0), SUMS_4(4), SUMS_4(8), SUMS_4(12), SUMS_4(16), SUMS_4(20), SUMS_4(24), SUMS_4(28)

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

INLINE void issue_product(int (&sums)[32][4], u64 queries, u64 rows, int accumulate) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %130, 0; wgmma.mma_async.sync.aligned.m64n256k32.s32.s8.s8 {"
                 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"
                 "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,"
                 "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,"
                 "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
                 "}, %128, %129, p; }" : ALL_SUMS : "l"(queries), "l"(rows), "r"(accumulate));
}

INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
INLINE void wait_for_previous_products() { asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory"); }
INLINE void wait_for_products(int (&sums)[32][4]) { asm volatile("wgmma.wait_group.sync.aligned 0;" : ALL_SUMS :: "memory"); }
#endif

// The address, then the strides to the next 16 columns and to the next 8 rows, all in units of 16 bytes.
INLINE u64 make_descriptor(const void* operand, int row_count) { return (get_shared_address(operand) >> 4 & 0x3fff) | (u64)row_count << 16 | 8ull << 32; }

template <bool IS_SAMPLING> INLINE void run_int8_filter(const Int8Arguments& arguments) {
    DYNAMIC_SHARED(row_ring);
    __shared__ Epilogue epilogue;
    __shared__ u64 barriers[MAX_WGMMA_STAGES];
    __shared__ unsigned finished_warps[MAX_WGMMA_STAGES];
    const int stage_count = arguments.stage_count, chunks_per_tile = arguments.chunks_per_tile;
    unsigned char* const query_ring = row_ring + stage_count * ROW_CHUNK_BYTES;
    // The shuffle tells the compiler that the value is uniform across the warp.
    const int warpgroup = __shfl_sync(FULL_MASK, (int)threadIdx.x / 128, 0), lane = threadIdx.x % 32;
    const int active_warps = 4 * ((min(BLOCK_QUERIES, arguments.query_count - (int)blockIdx.x * BLOCK_QUERIES) + 63) / 64);
    const int first_tile = arguments.begin_tile + blockIdx.y;

    // Every thread tracks the next chunk to fetch, since any warp may be the one to fetch it.
    int fetch_tile = first_tile, fetch_chunk = 0, fetch_stage = 0;
    const auto fetch_next = [&](bool is_issuer) {
        if (is_issuer && fetch_tile < arguments.end_tile) {
            const bool has_queries = !arguments.are_queries_resident || fetch_tile == first_tile;
            u64& barrier = barriers[fetch_stage];
            expect_bytes(barrier, ROW_CHUNK_BYTES + (has_queries ? QUERY_CHUNK_BYTES : 0));
            copy_bulk(row_ring + fetch_stage * ROW_CHUNK_BYTES, arguments.row_codes + ((i64)fetch_tile * chunks_per_tile + fetch_chunk) * ROW_CHUNK_BYTES,
                      ROW_CHUNK_BYTES, barrier);
            if (has_queries)
                copy_bulk(query_ring + (arguments.are_queries_resident ? fetch_chunk : fetch_stage) * QUERY_CHUNK_BYTES,
                          arguments.query_codes + ((i64)blockIdx.x * chunks_per_tile + fetch_chunk) * QUERY_CHUNK_BYTES, QUERY_CHUNK_BYTES, barrier);
        }
        if (++fetch_stage == stage_count) fetch_stage = 0;
        if (++fetch_chunk == chunks_per_tile) fetch_chunk = 0, fetch_tile += gridDim.y;
    };
    const auto release_stage = [&] {
        fetch_next(!lane && atomicInc(finished_warps + fetch_stage, active_warps - 1) == active_warps - 1);
        __syncwarp();
    };
    for (int stage = 0; stage < stage_count; stage++) {
        if (!threadIdx.x) finished_warps[stage] = 0, initialize_barrier(barriers[stage]);
        fetch_next(!threadIdx.x);
    }
    epilogue.initialize(arguments);
    __syncthreads();
    if (4 * warpgroup >= active_warps) return;

    const int first_slot = threadIdx.x / 32 * 16;
    const u64 query_descriptor = make_descriptor(query_ring + warpgroup * 64 * 16, BLOCK_QUERIES), row_descriptor = make_descriptor(row_ring, INT8_TILE);
    float min_distances[2] = {FLOAT_INFINITY, FLOAT_INFINITY};
    int sums[32][4], stage = 0, phase = 0;
    for (int tile_index = first_tile; tile_index < arguments.end_tile; tile_index += gridDim.y) {
        const Int8Tile tile = arguments.tiles[tile_index];
        const auto multiply_chunk = [&](int chunk) {
            wait_for_phase(barriers[stage], phase);
            const u64 queries = query_descriptor + (arguments.are_queries_resident ? chunk : stage) * (QUERY_CHUNK_BYTES / 16);
            const u64 rows = row_descriptor + stage * (ROW_CHUNK_BYTES / 16);
            begin_products();
#pragma unroll
            for (int step = 0; step < CHUNK_COLUMNS / 32; step++)
                issue_product(sums, queries + step * 2 * BLOCK_QUERIES, rows + step * 2 * INT8_TILE, chunk | step);
            commit_products();
            if (++stage == stage_count) stage = 0, phase ^= 1;
        };
        multiply_chunk(0);
#pragma unroll 1
        for (int chunk = 1; chunk < chunks_per_tile; chunk++) {
            multiply_chunk(chunk);
            wait_for_previous_products();
            release_stage();
        }
        const int slot = first_slot + lane / 4, first_group = tile_index * (INT8_TILE / GROUP_ROWS) + lane % 4;
        const int thresholds[2] = {epilogue.compute_threshold(slot, tile), epilogue.compute_threshold(slot + 8, tile)};
        wait_for_products(sums);
        release_stage();
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const auto get_product = [&](int e) { return sums[e / 2][2 * i + e % 2]; };
            if (IS_SAMPLING) min_distances[i] = fminf(min_distances[i], epilogue.sample_distance<8>(arguments, slot + 8 * i, get_product, tile, first_group));
            else epilogue.collect_hits<8>(slot + 8 * i, get_product, thresholds[i], first_group);
        }
        __syncwarp();
    }
#pragma unroll
    for (int i = 0; IS_SAMPLING && i < 2; i++) epilogue.store_sample(arguments, first_slot + 8 * i + lane / 4, lane % 4, min_distances[i]);
    if (!IS_SAMPLING && lane < 16) epilogue.store_count(arguments, first_slot + lane);
}

// What both int8 filters do with their products. Integer products are exact, so nothing depends on how tensor cores round.
//
// Grid: (blocks of BLOCK_QUERIES queries, splits). Split y reads every gridDim.y-th tile from begin_tile + y, and owns
// list y of each of its queries, so hits are counted in shared memory: a global atomic would stall the tensor cores.
struct Int8Arguments {
    const unsigned char *query_codes, *row_codes;
    const Int8Threshold* thresholds;
    const Int8Tile* tiles;
    const Int8Vector* vectors;
    float* samples;
    HitLists lists;
    int query_count, begin_tile, end_tile;
    int chunks_per_tile, stage_count;
    int are_queries_resident;  // otherwise each stage has a chunk of the queries too
};

constexpr int ROW_CHUNK_BYTES = INT8_TILE * CHUNK_COLUMNS, QUERY_CHUNK_BYTES = BLOCK_QUERIES * CHUNK_COLUMNS;

INLINE int max3(int a, int b, int c) { return max(max(a, b), c); }

INLINE int count_block_tiles(const Int8Arguments& arguments) {
    return (arguments.end_tile - arguments.begin_tile - (int)blockIdx.y + (int)gridDim.y - 1) / (int)gridDim.y;
}

// The block's queries, in shared memory.
struct Epilogue {
    Int8Threshold thresholds[BLOCK_QUERIES];
    Hit* lists[BLOCK_QUERIES];
    int counts[BLOCK_QUERIES], capacities[BLOCK_QUERIES];

    static INLINE i64 get_query(int slot) { return (i64)blockIdx.x * BLOCK_QUERIES + slot; }
    static INLINE i64 get_list(int slot) { return get_query(slot) * gridDim.y + blockIdx.y; }

    INLINE void initialize(const Int8Arguments& arguments) {
        const int slot = threadIdx.x;
        if (slot >= BLOCK_QUERIES) return;
        counts[slot] = capacities[slot] = 0, thresholds[slot] = {FLOAT_INFINITY, 0, 0, 1};
        if (get_query(slot) >= arguments.query_count) return;
        thresholds[slot] = arguments.thresholds[get_query(slot)];
        lists[slot] = arguments.lists.hits + arguments.lists.layout.get_start(get_list(slot));
        capacities[slot] = arguments.lists.layout.get_capacity(get_list(slot));
    }

    // NaN, from an infinite error and an infinite radius, passes every row. The conversion saturates.
    INLINE int compute_threshold(int slot, const Int8Tile& tile) const {
        const Int8Threshold query = thresholds[slot];
        const float difference = query.offset + tile.offset - query.error_weight * tile.error - query.length_weight * tile.length;
        return __float2int_rd(fmaxf(difference * (query.inverse_scale * tile.inverse_scale), -FLOAT_INFINITY));
    }

    // get_product(8 g + j) belongs to row j of group first_group + 4 g. A hit keeps the largest product of its group.
    template <int GROUPS, class GetProduct> INLINE void collect_hits(int slot, GetProduct get_product, int threshold, int first_group) {
        int maxima[GROUPS], maximum = -MAX_INT;
#pragma unroll
        for (int g = 0; g < GROUPS; g++) {
            const auto at = [&](int j) { return get_product(8 * g + j); };
            maxima[g] = max3(max3(at(0), at(1), at(2)), max3(at(3), at(4), at(5)), max(at(6), at(7)));
        }
#pragma unroll
        for (int g = 0; g < GROUPS; g += 2) maximum = max3(maximum, maxima[g], maxima[g + 1]);
        if (maximum < threshold) return;
#pragma unroll
        for (int g = 0; g < GROUPS; g++) {
            if (maxima[g] < threshold) continue;
            const int index = atomicAdd(counts + slot, 1);
            unsigned mask = 0;
#pragma unroll
            for (int j = 0; j < 8; j++) mask |= (get_product(8 * g + j) >= threshold) << j;
            if (index < capacities[slot]) lists[slot][index] = Hit::make(maxima[g] + Hit::LOW_BITS, first_group + 4 * g, mask);
        }
    }

    // The approximate distance, less the query's bias, of the row with the largest product. It needs no branch.
    template <int GROUPS, class GetProduct>
    INLINE float sample_distance(const Int8Arguments& arguments, int slot, GetProduct get_product, const Int8Tile& tile, int first_group) const {
        const auto get_key = [&](int e) { return (get_product(e) & ~63) | e; };
        int key = -MAX_INT;
#pragma unroll
        for (int e = 0; e < 8 * GROUPS; e += 2) key = max3(key, get_key(e), get_key(e + 1));
        const float bias = arguments.vectors[(first_group + (key & 56) / 2) * GROUP_ROWS + (key & 7)].bias;
        return bias - __fdividef(key & ~63, thresholds[slot].inverse_scale * tile.inverse_scale);
    }

    INLINE void store_sample(const Int8Arguments& arguments, int slot, int lane, float distance) const {
        if (get_query(slot) < arguments.query_count) arguments.samples[get_list(slot) * LANES_PER_QUERY + lane] = distance;
    }

    INLINE void store_count(const Int8Arguments& arguments, int slot) const {
        if (get_query(slot) < arguments.query_count) arguments.lists.counts[get_list(slot)] = counts[slot];
    }
};

template <bool IS_SAMPLING> INLINE void run_int8_filter(const Int8Arguments& arguments);

KERNEL __launch_bounds__(BLOCK_THREADS, 1)
sample_int8(const __grid_constant__ Int8Arguments arguments) { run_int8_filter<true>(arguments); }

KERNEL __launch_bounds__(BLOCK_THREADS, 1)
filter_int8(const __grid_constant__ Int8Arguments arguments) { run_int8_filter<false>(arguments); }

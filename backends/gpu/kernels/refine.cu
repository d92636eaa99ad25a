// Refinement: float64 distances for the rows that a filter passed, by one block per query.

// Which rows the positions in hits stand for.
struct Positions {
    const Int8Vector* vectors;  // null for the float filters, whose rows are shuffled by `stride`
    const Int8Tile* tiles;
    int stride, begin, end;     // with no hit lists, every position from `begin` to `end` is a candidate
};

// A query's hit lists, addressed as one array. Lives in shared memory.
struct HitView {
    int ends[MAX_LISTS], is_overflowed;

    INLINE void load(const HitLists& lists, i64 query) {
        if (!threadIdx.x) is_overflowed = 0;
        __syncthreads();
        for (int i = threadIdx.x; i < lists.lists_per_query; i += blockDim.x) {
            const i64 list = query * lists.lists_per_query + i;
            ends[i] = lists.counts[list];
            if (ends[i] > lists.layout.get_capacity(list)) atomicAdd(&is_overflowed, 1);
        }
        __syncthreads();
        for (int i = 1; !threadIdx.x && i < lists.lists_per_query; i++) ends[i] += ends[i - 1];
        __syncthreads();
    }

    INLINE Hit& get_hit(const HitLists& lists, i64 query, int index) const {
        int low = 0, high = lists.lists_per_query - 1;
        while (low < high) {
            const int middle = (low + high) / 2;
            if (ends[middle] <= index) low = middle + 1;
            else high = middle;
        }
        return lists.hits[lists.layout.get_start(query * lists.lists_per_query + low) + index - (low ? ends[low - 1] : 0)];
    }
};

// The number of rows in each query's hits, none of whose lists has overflowed. One block per query.
KERNEL count_candidates(HitLists lists, int* candidate_counts) {
    __shared__ HitView view;
    __shared__ int total;
    if (!threadIdx.x) total = 0;
    view.load(lists, blockIdx.x);
    int count = 0;
    for (int i = threadIdx.x; i < view.ends[lists.lists_per_query - 1]; i += blockDim.x) count += __popc(view.get_hit(lists, blockIdx.x, i).get_mask());
    atomicAdd(&total, count);
    __syncthreads();
    if (!threadIdx.x) candidate_counts[blockIdx.x] = total;
}

// Replaces a hit's product by the key of the least lower bound among its rows.
INLINE Hit bound_hit(Hit hit, const Int8Vector& query, const Positions& positions, float slack) {
    const int first = hit.get_group() * GROUP_ROWS;
    const float scaled_product = (int)hit.value * (query.scale / positions.tiles[first / INT8_TILE].inverse_scale);
    float bound = FLOAT_INFINITY;
    for (unsigned mask = hit.get_mask(); mask; mask &= mask - 1) {
        const Int8Vector row = positions.vectors[first + __ffs(mask) - 1];
        if (row.index >= 0) bound = fminf(bound, compute_int8_lower_bound(query, row, scaled_product, slack));
    }
    return Hit::make(float_to_key(bound), hit.get_group(), hit.get_mask());
}

// Int8 hits are refined in two phases. Those with the k least bounds give a radius that excludes most of the others.
// Results go to `output` if it is given, and otherwise stay in `storage`.
// Dynamic shared memory: the queue of (GROUP_ROWS + 2) blockDim.x positions, then the reservoir.
KERNEL __launch_bounds__(MAX_REFINE_THREADS, METRIC == MINKOWSKI || METRIC == COSINE ? 2 : 4)
refine_hits(QueryMatrix queries, SearchState state, Matrix rows, double p, Quantizer quantizer, HitLists lists, Positions positions,
            Int8Queries packed, ReservoirStorage storage, Output output) {
    DYNAMIC_SHARED(shared);
    __shared__ HitView view;
    __shared__ Reservoir reservoir;
    __shared__ int queue_size;
    int* const queue = (int*)shared;
    const i64 query = blockIdx.x, source = queries.get_source(query);
    const bool is_int8 = IS_QUADRATIC && positions.vectors;
    int hit_count = (positions.end - positions.begin + GROUP_ROWS - 1) / GROUP_ROWS;
    if (state.status[source] == OVERFLOWED) return;
    if (lists.hits) {
        view.load(lists, query);
        hit_count = view.ends[lists.lists_per_query - 1];
        if (view.is_overflowed) {
            if (!threadIdx.x) state.status[source] = OVERFLOWED;
            return;
        }
    }
    if (!threadIdx.x) queue_size = 0;
    unsigned char* const reservoir_memory = (unsigned char*)(queue + (GROUP_ROWS + 2) * blockDim.x);
    reservoir.load(storage, query, storage.counts[query], state.radii[source], output.get_self_index(source), reservoir_memory);

    const auto get_key = [&](int i) { return view.get_hit(lists, query, i).value & ~Hit::LOW_BITS; };
    const auto get_radius = [&] { return __double2float_ru(quantizer.transform_radius(reservoir.radius)); };
    unsigned min_key = 0, max_key = 0xffffffffu;
    if (is_int8) {
        const Int8Vector vector = packed.vectors[query];
        for (int i = threadIdx.x; i < hit_count; i += blockDim.x) {
            Hit& hit = view.get_hit(lists, query, i);
            hit = bound_hit(hit, vector, positions, packed.slack);
        }
        // One more than k, in case the query's own row is among them.
        if (storage.k) max_key = select_key(hit_count, storage.k + 1, get_key);
    }

    for (;;) {
        for (int first = 0; first < hit_count; first += blockDim.x) {
            const int i = first + threadIdx.x;
            Hit hit = Hit::make(0, positions.begin / GROUP_ROWS + i, i < hit_count ? 255 : 0);
            if (lists.hits && i < hit_count) hit = view.get_hit(lists, query, i);
            const unsigned key = hit.value & ~Hit::LOW_BITS;
            unsigned mask = hit.get_mask();
            if (is_int8 && (key < min_key || key > max_key || key_to_float(key) > get_radius())) mask = 0;
            for (int slot = mask ? atomicAdd(&queue_size, __popc(mask)) : 0; mask; mask &= mask - 1) {
                const int position = hit.get_group() * GROUP_ROWS + __ffs(mask) - 1;
                queue[slot++] = position >= rows.row_count ? -1
                                : is_int8                  ? positions.vectors[position].index
                                                           : get_shuffled_index(position, positions.stride, rows.row_count);
            }
            __syncthreads();
            const int size = queue_size;
            __syncthreads();
            if (size <= 2 * blockDim.x && first + blockDim.x < hit_count) continue;  // the next hits still fit
            if (!threadIdx.x) queue_size = 0;
            for (int done = 0; done < size;) {
                const int free_slots = reservoir.capacity - reservoir.read_count();
                if (storage.k && free_slots < min(size - done, MIN_FREE_SLOTS)) {
                    reservoir.shrink();
                    continue;
                }
                const int stop = storage.k ? min(size, done + free_slots) : size;
                // A warp's 4 lane groups advance together.
                for (int slot = done + threadIdx.x / 32 * 4; slot < stop; slot += blockDim.x / PARTIAL_SUMS) {
                    const int own_slot = slot + threadIdx.x % 32 / PARTIAL_SUMS, index = own_slot < stop ? queue[own_slot] : -1;
                    const double distance = compute_pair_distance(queries, query, rows, max(index, 0), p);
                    if (index >= 0 && !LaneGroup::get_lane()) reservoir.add_result(distance, index);
                }
                done = stop;
            }
            __syncthreads();  // the queue may be refilled
        }
        reservoir.shrink();
        if (max_key == 0xffffffffu) break;
        min_key = max_key + 1, max_key = 0xffffffffu;
    }

    if (output.distances) reservoir.write(output, source);
    else reservoir.store(storage, query);
    if (threadIdx.x) return;
    state.radii[source] = reservoir.radius;
    if (is_int8 && get_radius() > packed.radii[query]) state.status[source] = UNDERESTIMATED;
}

// Collecting one query's neighbours, by one thread block, and writing them out.

// The caller's result arrays.
struct Output {
    double* distances;
    i64* indices;
    int first_self_index;  // query i excludes row first_self_index + i; negative for none
    int negate;

    INLINE int get_self_index(i64 source) const { return first_self_index < 0 ? -1 : first_self_index + source; }
    INLINE void write(i64 slot, double distance, int index) const { distances[slot] = negate ? 0.0 - distance : distance, indices[slot] = index; }
};

// Each query's reservoir in global memory.
struct ReservoirStorage {
    double* distances;
    int *indices, *counts;
    ListLayout layout;
    int k;              // 0 for a range search
    int shared_slots;   // if not 0, the kernel works on a copy of this capacity in dynamic shared memory
};

INLINE bool precedes(double distance, int index, double other_distance, int other_index) {
    return distance < other_distance || (distance == other_distance && index < other_index);
}

// A bitonic sort by (distance, index) whose comparisons all point one way, so that any count will do.
INLINE void sort_neighbors(double* distances, int* indices, unsigned count) {
    for (unsigned run = 1; run < count; run *= 2) {
        for (unsigned step = run; step; step /= 2) {
            for (unsigned pair = threadIdx.x;; pair += blockDim.x) {
                const unsigned a = 2 * pair - (pair & (step - 1));
                if (a >= count) break;
                const unsigned b = step == run ? a ^ (2 * run - 1) : a + step;
                if (b >= count) continue;
                const double distance_a = distances[a], distance_b = distances[b];
                const int index_a = indices[a], index_b = indices[b];
                if (precedes(distance_b, index_b, distance_a, index_a)) {
                    distances[a] = distance_b, indices[a] = index_b;
                    distances[b] = distance_a, indices[b] = index_a;
                }
            }
            __syncthreads();
        }
    }
}

// Lives in shared memory. Every method but `add_result` is called by the whole block.
struct Reservoir {
    double* distances;
    int* indices;
    double radius;
    int index_limit;  // at exactly `radius`, only lower indices are accepted
    int self_index, count, capacity, k;

    // Resumes from the sorted `initial_count` results that `store` left.
    INLINE void load(const ReservoirStorage& storage, i64 query, int initial_count, double initial_radius, int excluded, unsigned char* shared) {
        const i64 start = storage.layout.get_start(query);
        double* const own_distances = storage.shared_slots ? (double*)shared : storage.distances + start;
        int* const own_indices = storage.shared_slots ? (int*)(own_distances + storage.shared_slots) : storage.indices + start;
        for (int i = threadIdx.x; storage.shared_slots && i < initial_count; i += blockDim.x)
            own_distances[i] = storage.distances[start + i], own_indices[i] = storage.indices[start + i];
        if (!threadIdx.x) {
            distances = own_distances, indices = own_indices, radius = initial_radius;
            self_index = excluded, count = initial_count, k = storage.k;
            capacity = storage.shared_slots ? storage.shared_slots : storage.layout.get_capacity(query);
            index_limit = k && count == k ? storage.indices[start + k - 1] : MAX_INT;
        }
        __syncthreads();
    }

    // Past the capacity, results are only counted.
    INLINE void add_result(double distance, int index) {
        if (!precedes(distance, index, radius, index_limit) || index == self_index) return;
        const int slot = atomicAdd(&count, 1);
        if (slot < capacity) distances[slot] = distance, indices[slot] = index;
    }

    // The count after all threads' additions.
    INLINE int read_count() const {
        __syncthreads();
        const int result = count;
        __syncthreads();
        return result;
    }

    // Sorts, and keeps the first k.
    INLINE void shrink() {
        const int size = min(read_count(), capacity);
        sort_neighbors(distances, indices, size);
        if (!threadIdx.x && k && size >= k) count = k, radius = distances[k - 1], index_limit = indices[k - 1];
        __syncthreads();
    }

    INLINE void store(const ReservoirStorage& storage, i64 query) const {
        const i64 start = storage.layout.get_start(query);
        for (int i = threadIdx.x; storage.shared_slots && i < count; i += blockDim.x)
            storage.distances[start + i] = distances[i], storage.indices[start + i] = indices[i];
        if (!threadIdx.x) storage.counts[query] = count;
    }

    INLINE void write(const Output& output, i64 source) const {
        for (int i = threadIdx.x; i < count; i += blockDim.x) output.write(source * k + i, distances[i], indices[i]);
    }
};

// Copies each query's range results to its offset in the output. One block per query.
KERNEL compact_ranges(ReservoirStorage storage, const i64* offsets, Output output) {
    const i64 start = storage.layout.get_start(blockIdx.x), target = offsets[blockIdx.x];
    for (int i = threadIdx.x; i < storage.counts[blockIdx.x]; i += blockDim.x)
        output.write(target + i, storage.distances[start + i], storage.indices[start + i]);
}

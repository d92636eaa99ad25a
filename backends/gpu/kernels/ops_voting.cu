// Voting and averaging, operation for operation as in anyknn/preprocessing/voting.py. One thread computes each sum,
// nearest neighbour first.

struct Neighbors {
    const i64* indices;
    const double* weights;  // null for one vote each
    int query_count, k;

    INLINE i64 get_index(i64 query, int rank) const { return indices[query * k + rank]; }
    INLINE double get_weight(i64 query, int rank) const { return weights ? weights[query * k + rank] : 1.0; }
};

// The class of each training row.
struct Codes {
    const void* values;
    int itemsize;

    INLINE int get(i64 row) const { return itemsize == 1 ? ((const signed char*)values)[row] : ((const int*)values)[row]; }
};

// One thread per query. Each of `distances`, `sample_weights` and `class_weights` may be null.
KERNEL compute_weights(Neighbors neighbors, const double* distances, const double* sample_weights, Codes codes,
                       const double* class_weights, double* weights, int* has_zero_total) {
    const i64 query = get_thread_index(), first = query * neighbors.k;
    if (query >= neighbors.query_count) return;
    double minimum = FLOAT_INFINITY;
    for (int rank = 0; rank < neighbors.k; rank++) {
        const i64 row = neighbors.get_index(query, rank);
        const double factor = __dmul_rn(class_weights ? class_weights[codes.get(row)] : 1.0, sample_weights ? sample_weights[row] : 1.0);
        if (distances && factor > 0) minimum = fmin(minimum, distances[first + rank]);
        weights[first + rank] = factor;
    }
    const double unit = minimum < MIN_INVERTIBLE_DISTANCE ? minimum : 1.0;
    bool is_zero = true;
    for (i64 position = first; position < first + neighbors.k; position++) {
        double weight = weights[position];
        if (distances && weight > 0 && distances[position] != 0) weights[position] = weight = __dmul_rn(unit / distances[position], weight);
        is_zero &= weight == 0;
    }
    if (is_zero && has_zero_total) *has_zero_total = 1;
}

struct ClassVote {
    double total, all_classes_total;
    int first_rank;  // k if no neighbour has the class
};

INLINE ClassVote sum_class_votes(const Neighbors& neighbors, const Codes& codes, i64 query, int code) {
    ClassVote vote = {0, 0, neighbors.k};
    for (int rank = 0; rank < neighbors.k; rank++) {
        const double weight = neighbors.get_weight(query, rank);
        vote.all_classes_total += weight;
        if (codes.get(neighbors.get_index(query, rank)) == code) vote.total += weight, vote.first_rank = min(vote.first_rank, rank);
    }
    return vote;
}

// `lane_count` lanes, a power of two, share a query's candidates: every class, or the neighbours' if those are fewer.
KERNEL predict_codes(Neighbors neighbors, Codes codes, int class_count, int prefers_nearest, int lane_count, i64* winners) {
    const i64 query = get_thread_index() / lane_count;
    const int lane = threadIdx.x % lane_count, candidate_count = query < neighbors.query_count ? min(class_count, neighbors.k) : 0;
    double best_total = -1;
    int best_priority = 0, best_code = 0;
    const auto update_best = [&](double total, int priority, int code) {
        if (total > best_total || (total == best_total && priority < best_priority)) best_total = total, best_priority = priority, best_code = code;
    };
    for (int candidate = lane; candidate < candidate_count; candidate += lane_count) {
        const int code = class_count <= neighbors.k ? candidate : codes.get(neighbors.get_index(query, candidate));
        const ClassVote vote = sum_class_votes(neighbors, codes, query, code);
        update_best(vote.total, prefers_nearest ? vote.first_rank : code, code);
    }
    for (int offset = lane_count / 2; offset; offset /= 2) {
        const double total = __shfl_xor_sync(FULL_MASK, best_total, offset);
        const int priority = __shfl_xor_sync(FULL_MASK, best_priority, offset);
        update_best(total, priority, __shfl_xor_sync(FULL_MASK, best_code, offset));
    }
    if (candidate_count && !lane) winners[query] = best_code;
}

// One thread per (query, class).
KERNEL compute_probabilities(Neighbors neighbors, Codes codes, int class_count, double* probabilities) {
    const i64 position = get_thread_index(), query = position / class_count;
    if (query >= neighbors.query_count) return;
    const ClassVote vote = sum_class_votes(neighbors, codes, query, position % class_count);
    probabilities[position] = vote.total / vote.all_classes_total;
}

// One thread per (query, output). An unweighted mean of float32 targets is computed in float32. Rounding each float64
// sum or quotient gives the same bits as float32 arithmetic, which would flush subnormals here.
KERNEL average_targets(Neighbors neighbors, const void* targets, int is_float32, int output_count, void* means) {
    const i64 position = get_thread_index(), query = position / output_count, output = position % output_count;
    if (query >= neighbors.query_count) return;
    const bool is_mean_float32 = is_float32 && !neighbors.weights;
    double sum = 0, total = 0;
    for (int rank = 0; rank < neighbors.k; rank++) {
        const i64 source = neighbors.get_index(query, rank) * output_count + output;
        const double target = is_float32 ? to_double(((const float*)targets)[source]) : ((const double*)targets)[source];
        const double weight = neighbors.get_weight(query, rank);
        sum += __dmul_rn(target, weight), total += weight;
        if (is_mean_float32) sum = to_double(double_to_float(sum));
    }
    if (is_mean_float32) ((float*)means)[position] = double_to_float(sum / total);
    else ((double*)means)[position] = sum / total;
}

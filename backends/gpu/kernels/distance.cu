// The float64 distances that define the metrics, operation for operation. __dmul_rn is never fused with an addition.

// PARTIAL_SUMS lanes share one pair, and lane j holds partial sum j. Whole warps must enter these functions together,
// so a lane group with no work repeats another's and discards the result.
struct LaneGroup {
    static constexpr int UNROLL = METRIC == MINKOWSKI || METRIC == COSINE ? 2 : 8;

    static INLINE int get_lane() { return threadIdx.x % PARTIAL_SUMS; }
    static INLINE i64 get_index() { return get_thread_index() / PARTIAL_SUMS; }
    static INLINE bool any(bool condition) { return __any_sync(FULL_MASK, condition); }

    template <class T> static INLINE T reduce_sum(T value) {
        for (int offset = PARTIAL_SUMS / 2; offset; offset /= 2) value += __shfl_xor_sync(FULL_MASK, value, offset);
        return value;
    }

    template <class T> static INLINE T reduce_max(T value) {
        for (int offset = PARTIAL_SUMS / 2; offset; offset /= 2) value = max(value, __shfl_xor_sync(FULL_MASK, value, offset));
        return value;
    }

    template <class Term> static INLINE double sum_terms(int count, Term term) {
        double sum = 0;
#pragma unroll UNROLL
        for (int column = get_lane(); column < count; column += PARTIAL_SUMS) sum += term(column);
        return reduce_sum(sum);
    }

    template <class Term> static INLINE double max_term(int count, Term term) {
        double maximum = 0;
        for (int column = get_lane(); column < count; column += PARTIAL_SUMS) maximum = fmax(maximum, (double)term(column));
        return reduce_max(maximum);
    }
};

// One thread computes a whole pair, of at most MAX_COUNT non-negative terms (0: any number).
template <int MAX_COUNT> struct SingleLane {
    static constexpr int SUM_COUNT = MAX_COUNT && MAX_COUNT < PARTIAL_SUMS ? MAX_COUNT : PARTIAL_SUMS;

    static INLINE bool any(bool condition) { return condition; }

    template <class Term> static INLINE double sum_terms(int count, Term term) {
        double sums[SUM_COUNT];
#pragma unroll
        for (int i = 0; i < SUM_COUNT; i++) sums[i] = i < count ? term(i) : 0;
#pragma unroll 1
        for (int first = SUM_COUNT; MAX_COUNT != SUM_COUNT && first < count; first += SUM_COUNT)
#pragma unroll
            for (int i = 0; i < SUM_COUNT; i++)
                if (first + i < count) sums[i] += term(first + i);
#pragma unroll
        for (int offset = PARTIAL_SUMS / 2; offset; offset /= 2)
#pragma unroll
            for (int i = 0; i < offset; i++)
                if (i + offset < SUM_COUNT) sums[i] += sums[i + offset];
        return sums[0];
    }

    template <class Term> static INLINE double max_term(int count, Term term) {
        double maximum = 0;
        for (int column = 0; column < count; column++) maximum = fmax(maximum, (double)term(column));
        return maximum;
    }
};

INLINE double square(double value) { return __dmul_rn(value, value); }

template <class Lanes, class Vector> INLINE double compute_length(int count, Vector vector) {
    const double total = Lanes::sum_terms(count, [&](int c) { return square(vector(c)); });
    if (!Lanes::any(total < TINY_SUM)) return sqrt(total);
    const double magnified = Lanes::sum_terms(count, [&](int c) { return square(vector(c) * MAGNIFIER); });
    return total < TINY_SUM ? sqrt(magnified) * (1 / MAGNIFIER) : sqrt(total);
}

// Under cosine both vectors are normalized, and the caller handles zero vectors. Inner products are negated.
template <class Lanes, class Row> INLINE double compute_distance(int count, const double* query, Row row, double p) {
    const auto difference = [&](int c) { return query[c] - row(c); };
    const auto absolute = [&](int c) { return fabs(difference(c)); };
    if constexpr (METRIC == EUCLIDEAN) {
        return compute_length<Lanes>(count, difference);
    } else if constexpr (METRIC == SQEUCLIDEAN || METRIC == COSINE) {
        return Lanes::sum_terms(count, [&](int c) { return square(difference(c)); }) * (METRIC == COSINE ? 0.5 : 1.0);
    } else if constexpr (METRIC == INNER_PRODUCT) {
        return 0.0 - Lanes::sum_terms(count, [&](int c) { return __dmul_rn(query[c], row(c)); });
    } else if constexpr (METRIC == MANHATTAN) {
        return Lanes::sum_terms(count, absolute);
    } else {
        const double maximum = Lanes::max_term(count, absolute);
        if (METRIC == CHEBYSHEV) return maximum;
        const double divisor = maximum > 0 ? maximum : 1.0;
        return maximum * pow(Lanes::sum_terms(count, [&](int c) { return pow(absolute(c) / divisor, p); }), 1 / p);
    }
}

// The length in the metric's norm of a difference whose distance is `distance`.
INLINE double distance_to_length(double distance) {
    return METRIC == COSINE ? sqrt(2 * distance) : METRIC == SQEUCLIDEAN ? sqrt(distance) : distance;
}

constexpr double ZERO_VECTOR_DISTANCE = 1;

// Under cosine a zero vector stays zero.
INLINE double normalize(double value, double length) { return METRIC == COSINE && length > 0 ? value / length : value; }

// Calls visit(row), where row(column) is a coordinate as float64, normalized under cosine.
template <class Visitor> INLINE void visit_row(const Matrix& rows, i64 index, Visitor visit) {
    const double length = METRIC == COSINE ? rows.lengths[index] : 1.0;
    dispatch_type(rows.values, rows.type, [&](auto typed) {
        const auto values = typed + index * rows.column_count;
        visit([&](int column) { return normalize(to_double(values[column]), length); });
    });
}

// A batch of queries as float64, normalized under cosine.
struct QueryMatrix {
    double *values, *lengths;  // lengths before normalizing, for cosine and inner products
    const int* sources;        // each one's index among the caller's queries, or null for the identity
    int count;

    INLINE i64 get_source(i64 query) const { return sources ? sources[query] : query; }
};

INLINE double compute_pair_distance(const QueryMatrix& queries, i64 query, const Matrix& rows, i64 index, double p) {
    double distance;
    visit_row(rows, index, [&](auto row) {
        distance = compute_distance<LaneGroup>(rows.column_count, queries.values + query * rows.column_count, row, p);
    });
    return METRIC == COSINE && (rows.lengths[index] == 0 || queries.lengths[query] == 0) ? ZERO_VECTOR_DISTANCE : distance;
}

KERNEL compute_row_lengths(Matrix rows, double* lengths) {
    const i64 group = LaneGroup::get_index(), index = group < rows.row_count ? group : 0;
    dispatch_type(rows.values, rows.type, [&](auto typed) {
        const auto row = [&](int c) { return to_double(typed[index * rows.column_count + c]); };
        const double length = compute_length<LaneGroup>(rows.column_count, row);
        if (group < rows.row_count && !LaneGroup::get_lane()) lengths[index] = length;
    });
}

KERNEL gather_queries(Matrix input, QueryMatrix queries) {
    const i64 group = LaneGroup::get_index(), query = group < queries.count ? group : 0;
    const int count = input.column_count;
    dispatch_type(input.values, input.type, [&](auto typed) {
        const auto values = typed + queries.get_source(query) * count;
        const auto row = [&](int c) { return to_double(values[c]); };
        const double length = METRIC == COSINE || METRIC == INNER_PRODUCT ? compute_length<LaneGroup>(count, row) : 1.0;
        if (group >= queries.count) return;
        for (int c = LaneGroup::get_lane(); c < count; c += PARTIAL_SUMS) queries.values[query * count + c] = normalize(row(c), length);
        if (!LaneGroup::get_lane()) queries.lengths[query] = length;
    });
}

// Rows and queries as the float filters read them: transformed, clamped, rounded, and in tiles of FLOAT_TILE rows.
// docs/exactness.md proves the bounds.
struct FloatMargins { double unit, floor, gamma, stretch; };

// float32: [tile][column][row]. A thread's 8 rows are two runs of 4, half a tile apart, which avoids bank conflicts.
INLINE i64 get_float32_offset(i64 position, int column, int column_count) {
    const int row = position % FLOAT_TILE / 8 * 4 + position % 4 + position % 8 / 4 * (FLOAT_TILE / 2);
    return (position / FLOAT_TILE * column_count + column) * FLOAT_TILE + row;
}

// float16: [tile][16 columns][16 rows][lane][register][2], so that one 16-byte load gives a lane its part of a
// 16 x 16 fragment. Queries follow the A operand of mma.m16n8k16; rows follow two of its B operands.
INLINE i64 get_float16_offset(i64 position, int column, int column_count, bool is_query) {
    if (!is_query) position = get_accumulator_column(position);
    const i64 fragment = (position / FLOAT_TILE * (column_count / 16) + column / 16) * (FLOAT_TILE / 16) + position % FLOAT_TILE / 16;
    const int lane = position % 8 * 4 + column % 8 / 2, row_half = position / 8 % 2, column_half = column / 8 % 2;
    const int word = is_query ? row_half + 2 * column_half : column_half + 2 * row_half;
    return ((fragment * 32 + lane) * 4 + word) * 2 + column % 2;
}

struct FloatCodes {
    void* values;
    int is_float16, column_count;
};

struct PackedNorms {
    double norm, rounded_square;  // the length before rounding, and the squared length after it
    bool was_clamped;
};

// `vector` has `count` coordinates, and zeros after them.
template <class Vector> INLINE PackedNorms pack_vector(const FloatCodes& codes, i64 position, bool is_query, int count, Vector vector) {
    const double limit = codes.is_float16 ? MAX_FLOAT16 : MAX_COORDINATE;
    double squares = 0, rounded_squares = 0;
    int clamped_count = 0;
    for (int c = LaneGroup::get_lane(); c < codes.column_count; c += PARTIAL_SUMS) {
        const double unclamped = c < count ? vector(c) : 0, value = clamp(unclamped, limit);
        double rounded;
        if (codes.is_float16) {  // no subnormals, so the bound does not depend on how tensor cores treat them
            const unsigned short bits = fabs(value) < MIN_FLOAT16 ? 0 : double_to_half(value);
            ((unsigned short*)codes.values)[get_float16_offset(position, c, codes.column_count, is_query)] = bits;
            rounded = half_to_double(bits);
        } else {
            rounded = ((float*)codes.values)[get_float32_offset(position, c, codes.column_count)] = value;
        }
        clamped_count += value != unclamped, squares += value * value, rounded_squares += rounded * rounded;
    }
    return {sqrt(LaneGroup::reduce_sum(squares)), LaneGroup::reduce_sum(rounded_squares), LaneGroup::reduce_sum(clamped_count) > 0};
}

// One lane group per position, padding included.
KERNEL pack_float_rows(Matrix rows, int stride, Quantizer quantizer, FloatMargins margins, FloatCodes codes, float* biases) {
    const i64 position = LaneGroup::get_index();
    const bool is_valid = position < rows.row_count;
    PackedNorms norms;
    visit_row(rows, is_valid ? get_shuffled_index(position, stride, rows.row_count) : 0, [&](auto row) {
        const auto vector = [&](int c) { return quantizer.transform(row(c), c, quantizer.scale); };
        norms = pack_vector(codes, position, false, is_valid ? rows.column_count : 0, vector);
    });
    double bias = -0.5 * norms.rounded_square;
    if (METRIC == INNER_PRODUCT) {  // the most that a filter can understate a product with this row by
        bias = QUERY_LENGTH * ((3 * margins.unit + 2 * margins.gamma) * norms.norm + margins.floor) * (1 + 2 * margins.gamma);
        if (norms.was_clamped) bias = FLOAT_INFINITY;
    }
    if (!LaneGroup::get_lane()) biases[codes.is_float16 ? get_accumulator_column(position) : position] = __double2float_ru(bias);
}

// For inner products each query has a scale of its own.
INLINE double get_query_scale(const QueryMatrix& queries, i64 query, const Quantizer& quantizer) {
    return METRIC == INNER_PRODUCT ? fmin(QUERY_LENGTH / queries.lengths[query], MAX_SCALE) : quantizer.scale;
}

KERNEL pack_float_queries(QueryMatrix queries, int column_count, Quantizer quantizer, FloatCodes codes, double2* query_norms) {
    const i64 query = LaneGroup::get_index();
    const bool is_valid = query < queries.count;
    const double scale = get_query_scale(queries, is_valid ? query : 0, quantizer);
    const auto vector = [&](int c) { return quantizer.transform(queries.values[query * column_count + c], c, scale); };
    const PackedNorms norms = pack_vector(codes, query, true, is_valid ? column_count : 0, vector);
    if (is_valid && !LaneGroup::get_lane()) query_norms[query] = {norms.norm, norms.rounded_square};
}

// The value that a filter compares with, such that every row within `radius` passes.
INLINE float compute_float_threshold(double radius, double norm, double rounded_square, double p, bool is_float16, const FloatMargins& margins) {
    const double query_error = margins.unit * margins.stretch * norm;
    double bound = (1 + margins.unit) * radius + 2 * query_error + margins.floor;
    if (METRIC == MINKOWSKI) {
        // Below p = 1 the triangle inequality holds only for p-th powers.
        if (p < 1) bound = pow((1 + pow(margins.unit, p)) * pow(radius, p) + 2 * pow(query_error, p) + pow(margins.floor, p), 1 / p);
        return __double2float_rd(1 / (bound * (1 + LOGARITHM_SLACK)));
    }
    if (!is_float16) return __double2float_ru((1 + margins.gamma) * (METRIC == MANHATTAN || METRIC == CHEBYSHEV ? bound : bound * bound));
    const double query_length = sqrt(rounded_square), max_row_length = query_length + bound;
    return __double2float_rd(0.5 * (rounded_square - bound * bound) - margins.gamma * max_row_length * (query_length + 0.5 * max_row_length));
}

// Starts a filter pass. One thread per query; NaN fails every comparison.
KERNEL set_float_thresholds(QueryMatrix queries, SearchState state, const double2* query_norms, double p, Quantizer quantizer,
                            FloatMargins margins, int is_float16, float* thresholds, int* hit_counts) {
    const i64 query = get_thread_index();
    if (query >= queries.count) return;
    const i64 source = queries.get_source(query);
    float threshold;
    if (METRIC == INNER_PRODUCT) {
        threshold = __double2float_ru(state.radii[source] * get_query_scale(queries, query, quantizer) * quantizer.scale);
        if (is_float16) threshold = -threshold;
    } else {
        const double radius = quantizer.transform_radius(state.radii[source]);
        threshold = compute_float_threshold(radius, query_norms[query].x, query_norms[query].y, p, is_float16, margins);
    }
    thresholds[query] = state.status[source] == OVERFLOWED ? FLOAT_NAN : threshold;
    hit_counts[query] = 0;
}

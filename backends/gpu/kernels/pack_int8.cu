// Quantization for the int8 filter, and its bounds. docs/exactness.md proves them.
//
// Rows are sorted by length and cut into tiles with one scale each, so a tile needs one integer threshold per query.
// Codes are stored [tile][16 columns][row][16 bytes], which wgmma reads unswizzled and ldmatrix without bank conflicts.
constexpr float MIN_INT8_SCALE = 0x1p-40f;

struct Int8Margins { double residual_factor, slack, floor; };

struct Int8Format {
    Quantizer quantizer;
    double center_length;  // in the scaled coordinates; 0 unless the metric is the inner product
    int column_count, padded_column_count;
    int is_integral;       // whether the rows appear to be integers that fit in a byte
};

// Under inner products only rows are centered, which changes all of a query's products by the same amount.
INLINE float transform_int8(const Int8Format& format, bool is_query, double value, int column) {
    const Quantizer& quantizer = format.quantizer;
    return clamp(METRIC == INNER_PRODUCT && is_query ? value * quantizer.scale : quantizer.transform(value, column, quantizer.scale), MAX_COORDINATE);
}

// A power of two keeps integers exact. A peak of exactly 128 steps is the code -128.
INLINE float choose_int8_scale(const Int8Format& format, float peak) {
    if (format.is_integral && peak == 128 * (float)format.quantizer.scale) return format.quantizer.scale;
    const float scale = fmaxf(peak / 127, MIN_INT8_SCALE);
    return format.is_integral ? __int_as_float((__float_as_int(scale) + 0x7fffff) & 0x7f800000) : scale;
}

// Writes one vector's codes, by a lane group. `vector` has `count` coordinates, and zeros after them.
template <class Vector>
INLINE Int8Vector quantize_vector(const Int8Format& format, const Int8Margins& margins, bool is_query, int count, Vector vector,
                                  float scale, unsigned* codes, int tile_size) {
    const float inverse_scale = 1 / scale;
    float residual_squares = 0, peak = 0;
    int code_squares = 0;
    double center_product = 0;
    for (int word = LaneGroup::get_lane(); word < format.padded_column_count / 4; word += PARTIAL_SUMS) {
        unsigned packed = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int column = 4 * word + i;
            if (column >= count) continue;
            const double original = vector(column);
            const float value = transform_int8(format, is_query, original, column);
            const int code = max(-128, min(127, __float2int_rn(value * inverse_scale)));
            const float residual = fmaf(-scale, code, value);
            residual_squares += residual * residual, code_squares += code * code, packed |= (code & 255u) << 8 * i;
            if (METRIC != INNER_PRODUCT) continue;
            if (is_query) center_product += format.quantizer.center[column] * original;
            peak = fmaxf(peak, fabsf(value));
        }
        codes[word / 4 * tile_size * 4 + word % 4] = packed;
    }
    const double decoded_square = square(scale) * LaneGroup::reduce_sum(code_squares);
    const double residual = margins.residual_factor * sqrt((double)LaneGroup::reduce_sum(residual_squares)) + margins.floor;
    const double length = sqrt(decoded_square) + residual, error = residual + margins.slack * (length + (is_query ? 0 : format.center_length));
    Int8Vector result = {(float)decoded_square, __double2float_ru(error), __double2float_ru(length)};
    if (METRIC == INNER_PRODUCT) {
        result.bias = -LaneGroup::reduce_sum(center_product) * format.quantizer.scale * format.quantizer.scale;
        if (LaneGroup::reduce_max(peak) >= MAX_COORDINATE) result.bias = 0, result.error = FLOAT_INFINITY;  // clamping changed its products
    }
    return result;
}

// Each row's sort key, which is its squared length, and its largest coordinate. One lane group per row.
KERNEL measure_int8_rows(Matrix rows, Int8Format format, float* keys, float* peaks) {
    const i64 group = LaneGroup::get_index();
    float key = 0, peak = 0;
    visit_row(rows, group < rows.row_count ? group : 0, [&](auto row) {
#pragma unroll 4
        for (int c = LaneGroup::get_lane(); c < rows.column_count; c += PARTIAL_SUMS) {
            const float value = transform_int8(format, false, row(c), c);
            key += value * value, peak = fmaxf(peak, fabsf(value));
        }
    });
    key = LaneGroup::reduce_sum(key), peak = LaneGroup::reduce_max(peak);
    if (group < rows.row_count && !LaneGroup::get_lane()) keys[group] = key, peaks[group] = peak;
}

// One block of INT8_TILE threads per tile. The tiles from `tile_count` on hold an evenly spaced sample of the sorted rows.
KERNEL __launch_bounds__(INT8_TILE, 2)
pack_int8_rows(Matrix rows, Int8Format format, Int8Margins margins, const i64* order, const float* peaks, int tile_count,
               unsigned* codes, Int8Vector* vectors, Int8Tile* tiles) {
    __shared__ int indices[INT8_TILE];
    __shared__ unsigned max_peak, min_bias, max_error, max_length;  // as keys
    const i64 tile = blockIdx.x;
    i64 rank = tile * INT8_TILE + threadIdx.x;
    if (tile >= tile_count) rank = (2 * (rank - (i64)tile_count * INT8_TILE) + 1) * rows.row_count / (2 * INT8_TILE * (i64)(gridDim.x - tile_count));
    const int own_index = indices[threadIdx.x] = rank < rows.row_count ? order[rank] : -1;
    if (!threadIdx.x) max_peak = max_error = max_length = 0, min_bias = 0xffffffffu;
    __syncthreads();
    if (own_index >= 0) atomicMax(&max_peak, float_to_key(peaks[own_index]));
    __syncthreads();
    const float scale = choose_int8_scale(format, key_to_float(max_peak));
    for (int position = threadIdx.x / PARTIAL_SUMS; position < INT8_TILE; position += INT8_TILE / PARTIAL_SUMS) {
        const int index = indices[position];
        unsigned* const target = codes + tile * INT8_TILE * (format.padded_column_count / 4) + get_accumulator_column(position) * 4;
        Int8Vector vector;
        visit_row(rows, max(index, 0), [&](auto row) {
            vector = quantize_vector(format, margins, false, index < 0 ? 0 : rows.column_count, row, scale, target, INT8_TILE);
        });
        if (LaneGroup::get_lane()) continue;
        vector.index = index;
        if (index < 0) vector.bias = FLOAT_INFINITY;
        vectors[tile * INT8_TILE + position] = vector;
        atomicMin(&min_bias, float_to_key(vector.bias));
        atomicMax(&max_error, float_to_key(vector.error)), atomicMax(&max_length, float_to_key(vector.length));
    }
    __syncthreads();
    if (threadIdx.x) return;
    const double bias = key_to_float(min_bias), error = key_to_float(max_error);
    const double offset = METRIC == INNER_PRODUCT ? 0 : bias * (1 - margins.slack) - square(error) * (1 + margins.slack);
    tiles[tile] = {(float)offset, (float)error, key_to_float(max_length), 1 / scale};
}

INLINE Int8Threshold make_int8_threshold(const Int8Vector& query, float radius, double slack) {
    if (METRIC == INNER_PRODUCT) return {query.bias - radius, query.length, query.error, 1 / query.scale};
    const double bound = (double)radius + query.error, offset = query.bias * (1 - slack) - square(bound) * (1 + slack);
    return {(float)offset, (float)(2 * bound * (1 + slack)), 0, 0.5f / query.scale};
}

// A lower bound on the transformed distance of a row whose codes have at most this product with the query's.
INLINE float compute_int8_lower_bound(const Int8Vector& query, const Int8Vector& row, float scaled_product, float slack) {
    if (METRIC == INNER_PRODUCT) return query.bias - scaled_product - query.error * row.length - query.length * row.error;
    const float decoded_square = (query.bias + row.bias) * (1 - slack) - 2 * scaled_product;
    return sqrtf(fmaxf(decoded_square, 0)) * (1 - slack) - query.error - row.error;
}

struct Int8Queries {
    Int8Vector* vectors;
    Int8Threshold* thresholds;
    float* radii;  // the transformed radius that each threshold guarantees
    double slack;

    INLINE void set_radius(i64 query, const Int8Vector& vector, float radius) const {
        radii[query] = radius, thresholds[query] = make_int8_threshold(vector, radius, slack);
    }
};

// One lane group per query, padding to a multiple of `block_queries` included. Each query has a scale of its own.
KERNEL pack_int8_queries(QueryMatrix queries, SearchState state, Int8Format format, Int8Margins margins, int block_queries,
                         unsigned* codes, Int8Queries packed) {
    const i64 query = LaneGroup::get_index();
    const int count = query < queries.count ? format.column_count : 0;
    const auto row = [&](int c) { return queries.values[query * count + c]; };
    const float scale = choose_int8_scale(format, LaneGroup::max_term(count, [&](int c) { return fabsf(transform_int8(format, true, row(c), c)); }));
    unsigned* const target = codes + query / block_queries * block_queries * (format.padded_column_count / 4) + query % block_queries * 4;
    Int8Vector vector = quantize_vector(format, margins, true, count, row, scale, target, block_queries);
    if (!count || LaneGroup::get_lane()) return;
    vector.scale = scale;
    packed.vectors[query] = vector;
    packed.set_radius(query, vector, __double2float_ru(format.quantizer.transform_radius(state.radii[queries.get_source(query)])));
}

// Sets each query's radius, if it is infinite, to the rank-th smallest of its sampled distances. Refinement verifies the estimate, so it
// affects only speed. One block per query.
KERNEL estimate_radii(const float* samples, int sample_count, int rank, int column_count, Int8Queries packed) {
    const i64 query = blockIdx.x;
    const unsigned key = select_key(sample_count, rank, [&](int i) { return float_to_key(samples[query * sample_count + i]); });
    if (threadIdx.x || key >= float_to_key(FLOAT_INFINITY) || packed.radii[query] < FLOAT_INFINITY) return;
    const Int8Vector vector = packed.vectors[query];
    float radius = vector.bias + key_to_float(key);
    if (METRIC != INNER_PRODUCT) {
        // Rows that tie are all within about two standard deviations of the quantization noise.
        radius = fmaxf(sqrtf(fmaxf(radius, 0)) + 3 * vector.error / sqrtf(column_count), vector.error);
    }
    packed.set_radius(query, vector, radius + fabsf(radius) * 0x1p-12f);
}

// The coordinates that the filters work in: centered, then scaled by a power of two.
struct Quantizer {
    const double* center;
    double scale;

    INLINE double transform(double value, int column, double factor) const { return (value - center[column]) * factor; }

    // A distance as a length in these coordinates, or a negated inner product as one in them.
    INLINE double transform_radius(double radius) const {
        return METRIC == INNER_PRODUCT ? radius * scale * scale : distance_to_length(radius) * scale * (1 + DISTANCE_SLACK);
    }
};

// The state of a search that is not in its reservoir. Indexed by a query's source.
struct SearchState {
    double* radii;          // no result is farther; infinite until k rows are known
    unsigned char* status;  // COMPLETE, UNDERESTIMATED or OVERFLOWED
};

// The float filters read the rows shuffled, so that every prefix is a fair sample even of sorted data.
INLINE int get_shuffled_index(int position, int stride, int row_count) { return (i64)position * stride % row_count; }

KERNEL reset_search(QueryMatrix queries, SearchState state, int has_radii, int* result_counts) {
    const i64 query = get_thread_index();
    if (query >= queries.count) return;
    if (!has_radii) state.radii[queries.get_source(query)] = FLOAT_INFINITY;
    state.status[queries.get_source(query)] = COMPLETE;
    result_counts[query] = 0;
}

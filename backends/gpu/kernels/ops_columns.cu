// Column statistics and scaling, operation for operation as in anyknn/preprocessing.

// One thread per (run, column) calls visit(value) for `run_length` consecutive rows, in order. The result of a launch has
// a row per run, so a second launch with a single run reduces it. Returns false if this thread has no run.
template <class Visitor> INLINE bool visit_run(const Matrix& rows, int run_length, Visitor visit) {
    const i64 first = get_thread_index() / rows.column_count * run_length, column = get_thread_index() % rows.column_count;
    const int count = min((i64)run_length, rows.row_count - first);
    dispatch_type(rows.values, rows.type, [&](auto typed) {
#pragma unroll 4
        for (int i = 0; i < count; i++) visit(to_double(typed[(first + i) * rows.column_count + column]));
    });
    return count > 0;
}

// Each run gives a row of minima and a row of maxima.
KERNEL compute_run_bounds(Matrix rows, int run_length, double* bounds) {
    double minimum = FLOAT_INFINITY, maximum = -FLOAT_INFINITY;
    if (!visit_run(rows, run_length, [&](double value) { minimum = fmin(minimum, value), maximum = fmax(maximum, value); })) return;
    const i64 position = 2 * get_thread_index() - get_thread_index() % rows.column_count;
    bounds[position] = minimum, bounds[position + rows.column_count] = maximum;
}

// Sums x, or x - center, or ((x - center) / unit)^2, depending on which pointers are null.
KERNEL sum_runs(Matrix rows, int run_length, const double* centers, const double* units, double* sums) {
    const int column = get_thread_index() % rows.column_count;
    const double center = centers ? centers[column] : 0, unit = units ? units[column] : 1;
    double sum = 0;
    const auto add_term = [&](double value) {
        double term = value - center;
        if (units) term /= unit, term = __dmul_rn(term, term);
        sum += term;
    };
    if (visit_run(rows, run_length, add_term)) sums[get_thread_index()] = sum;
}

// `scaling` has three rows: offsets, spreads and weights.
KERNEL scale_rows(Matrix rows, const double* scaling, double* scaled) {
    const i64 position = get_thread_index(), column_count = rows.column_count, column = position % column_count;
    if (position >= rows.row_count * column_count) return;
    double value;
    dispatch_type(rows.values, rows.type, [&](auto typed) { value = to_double(typed[position]); });
    scaled[position] = __dmul_rn((value - scaling[column]) / scaling[column_count + column], scaling[2 * column_count + column]);
}

// Grid: (queries, any).
KERNEL compute_pairwise(QueryMatrix queries, Matrix rows, double p, int negate, double* matrix) {
    constexpr int GROUPS = THREADS / PARTIAL_SUMS;
    for (int first = blockIdx.y * GROUPS; first < rows.row_count; first += gridDim.y * GROUPS) {
        const int index = first + threadIdx.x / PARTIAL_SUMS;
        const bool is_valid = index < rows.row_count;
        const double distance = compute_pair_distance(queries, blockIdx.x, rows, is_valid ? index : first, p);
        if (is_valid && !LaneGroup::get_lane()) matrix[(i64)blockIdx.x * rows.row_count + index] = negate ? 0.0 - distance : distance;
    }
}

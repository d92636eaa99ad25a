// One warp searches the tree for one query. Each lane tests one child or one row, so nothing diverges.
// Pruning compares float32 lower bounds, which docs/exactness.md proves. MAX_COLUMNS bounds the column count, or is 0.
struct TreeBounds {
    double p;
    double scale;    // of differences of float64 coordinates, before they are rounded to float32
    double stretch;  // the most that the pruning norm exceeds the metric's by, with a margin for rounding
    double floor;
    double query_error_factor;
};

// A key is a lower bound, truncated to make room for a flag and its lane. Non-negative floats order as integers.
constexpr unsigned LANE_BITS = 31, DUPLICATES_BIT = 32, BOUND_BITS = ~63u, VISITED = 0xffffffffu;
constexpr float MAX_BOUND = 3e38f;
constexpr bool IS_SQUARED = METRIC != MANHATTAN && METRIC != CHEBYSHEV;

// The k <= 32 nearest so far, in registers: lane i holds the i-th.
struct WarpList {
    double distance = FLOAT_INFINITY;
    int index = MAX_INT, k, self_index;

    INLINE double get_radius() const { return __shfl_sync(FULL_MASK, distance, k - 1); }
    INLINE int get_index_limit() const { return __shfl_sync(FULL_MASK, index, k - 1); }

    // Inserts the lanes' rows in order of their bounds, for as long as those are within the shrinking threshold.
    template <class Search> INLINE void add_leaf(Search& search, unsigned key, double row_distance, int row_index) {
        const int lane = threadIdx.x % 32;
        if (row_index == self_index) key = VISITED;
        for (unsigned least; search.is_within_threshold(least = reduce_warp_min(key));) {
            if (key == least) key = VISITED;
            const double new_distance = __shfl_sync(FULL_MASK, row_distance, least & LANE_BITS), left_distance = __shfl_up_sync(FULL_MASK, distance, 1);
            const int new_index = __shfl_sync(FULL_MASK, row_index, least & LANE_BITS), left_index = __shfl_up_sync(FULL_MASK, index, 1);
            const int rank = __popc(__ballot_sync(FULL_MASK, precedes(distance, index, new_distance, new_index)));
            if (lane >= rank) distance = lane == rank ? new_distance : left_distance, index = lane == rank ? new_index : left_index;
            search.set_radius(get_radius());
        }
    }
};

// Any k, or a range search. The block is one warp.
struct ReservoirList {
    Reservoir& reservoir;

    INLINE double get_radius() const { return reservoir.radius; }
    INLINE int get_index_limit() const { return reservoir.index_limit; }

    template <class Search> INLINE void add_leaf(Search& search, unsigned key, double row_distance, int row_index) {
        if (search.is_within_threshold(key)) reservoir.add_result(row_distance, row_index);
        if (!reservoir.k) return;
        const int count = reservoir.read_count();
        if (count + 32 <= reservoir.capacity && (count < reservoir.k || reservoir.index_limit != MAX_INT)) return;
        reservoir.shrink();
        search.set_radius(reservoir.radius);
    }
};

struct TreeSearch {
    const Tree& tree;
    const TreeBounds& bounds;
    const double* query;
    bool is_zero_query;
    Coordinate rounded_query[MAX_COLUMNS ? MAX_COLUMNS : 1];
    float query_error, radius_factor;
    unsigned threshold;

    template <class Visitor> INLINE void for_each_column(Visitor visit) const {
#pragma unroll
        for (int c = 0; c < MAX_COLUMNS; c++)
            if (c < tree.column_count) visit(c);
        for (int c = 0; !MAX_COLUMNS && c < tree.column_count; c++) visit(c);
    }

    // Rows lie within the clamping range, so clamping only brings the query closer to them.
    INLINE double clamp_query(int c) const { return sizeof(Coordinate) == 4 ? clamp(query[c], MAX_TREE_COORDINATE) : query[c]; }
    INLINE Coordinate get_coordinate(int c) const { return MAX_COLUMNS ? rounded_query[c] : (Coordinate)clamp_query(c); }

    INLINE TreeSearch(const Tree& tree, const TreeBounds& bounds, const QueryMatrix& queries, i64 index)
        : tree(tree), bounds(bounds), query(queries.values + index * tree.column_count) {
        is_zero_query = METRIC == COSINE && queries.lengths[index] == 0;
        double error = 0;
        for_each_column([&](int c) {
            if (MAX_COLUMNS) rounded_query[c] = clamp_query(c);
            error += fabs(clamp_query(c) - get_coordinate(c));
        });
        query_error = __double2float_ru(error * bounds.query_error_factor + bounds.floor);
        radius_factor = __double2float_ru(bounds.stretch);
    }

    INLINE void set_radius(double radius) {
        const double scale = sizeof(Coordinate) == 4 ? 1 : bounds.scale;
        float length;
        if (METRIC == SQEUCLIDEAN || METRIC == COSINE) length = sqrtf(__double2float_ru(radius * scale * scale * (METRIC == COSINE ? 2 : 1)));
        else length = __double2float_ru(radius * scale);
        length = fmaf(length, radius_factor, query_error);
        threshold = __float_as_int(fminf(IS_SQUARED ? length * length : length, MAX_BOUND));
    }

    INLINE bool is_within_threshold(unsigned key) const { return (key & BOUND_BITS) <= threshold; }

    template <class GetDifference> INLINE unsigned compute_key(GetDifference get_difference) const {
        float bound = 0;
        for_each_column([&](int c) {
            const float difference = fabsf(sizeof(Coordinate) == 4 ? (float)get_difference(c) : (float)(get_difference(c) * bounds.scale));
            bound = IS_SQUARED ? fmaf(difference, difference, bound) : METRIC == MANHATTAN ? bound + difference : fmaxf(bound, difference);
        });
        return (__float_as_int(fminf(bound, MAX_BOUND)) & BOUND_BITS) | threadIdx.x % 32;
    }

    // `point` has a stride of 32.
    INLINE double compute_exact_distance(const Coordinate* point) const {
        const auto row = [&](int c) { return to_double(point[c * 32]); };
        using Lanes = SingleLane<MAX_COLUMNS>;
        if (METRIC == COSINE && (is_zero_query || !Lanes::max_term(tree.column_count, [&](int c) { return fabs(row(c)); }))) return ZERO_VECTOR_DISTANCE;
        return compute_distance<Lanes>(tree.column_count, query, row, bounds.p);
    }

    INLINE const Coordinate* get_box(i64 node) const { return tree.boxes + node * (2 * 32 * tree.column_count) + threadIdx.x % 32; }

    INLINE unsigned compute_child_key(i64 node) const {
        const Coordinate *const low = get_box(node), *const high = low + 32 * tree.column_count;
        const int duplicate_index = tree.duplicate_indices[node * 32 + threadIdx.x % 32];
        const unsigned key = compute_key([&](int c) { return max((Coordinate)0, max(low[c * 32] - get_coordinate(c), get_coordinate(c) - high[c * 32])); });
        return duplicate_index == MAX_INT ? VISITED : duplicate_index < 0 ? key : key | DUPLICATES_BIT;
    }

    // Bounds cannot separate rows that tie with the k-th. A child of equal rows has an exact distance, which can.
    template <class List> INLINE void prune_duplicates(const List& list, i64 node, unsigned& key) const {
        const double radius = list.get_radius();
        const int index_limit = list.get_index_limit();
        if (key == VISITED || !(key & DUPLICATES_BIT)) return;
        if (!precedes(compute_exact_distance(get_box(node)), tree.duplicate_indices[node * 32 + threadIdx.x % 32], radius, index_limit)) key = VISITED;
    }

    template <class List> INLINE void scan_leaf(List& list, int leaf) {
        const int position = leaf * 32 + threadIdx.x % 32;
        const Coordinate* const point = tree.leaves + (i64)leaf * (32 * tree.column_count) + threadIdx.x % 32;
        const int index = tree.indices[position];
        unsigned key = compute_key([&](int c) { return get_coordinate(c) - point[c * 32]; });
        if (position >= tree.row_count) key = VISITED;
        if (__any_sync(FULL_MASK, is_within_threshold(key))) list.add_leaf(*this, key, compute_exact_distance(point), index);
    }

    // Depth first, nearest child first. Each thread keeps its key of every open node in `stack`.
    template <class List> INLINE void traverse(List& list) {
        __shared__ unsigned stack[MAX_LEVELS][TREE_THREADS];
        set_radius(list.get_radius());
        int level = tree.level_count - 1, node = 0;
        unsigned key = compute_child_key(tree.first_nodes[level]);
        for (;;) {
            unsigned least = reduce_warp_min(key);
            if ((least & DUPLICATES_BIT) && is_within_threshold(least)) {
                prune_duplicates(list, tree.first_nodes[level] + node, key);
                least = reduce_warp_min(key);
            }
            if (!is_within_threshold(least)) {
                if (++level == tree.level_count) return;
                node /= 32, key = stack[level][threadIdx.x];
                continue;
            }
            if (key == least) key = VISITED;
            const int child = node * 32 + (least & LANE_BITS);
            if (level) {
                stack[level--][threadIdx.x] = key;
                node = child, key = compute_child_key(tree.first_nodes[level] + node);
            } else {
                scan_leaf(list, child);
            }
        }
    }
};

// Left to itself, ptxas spills a few registers to reach the next occupancy.
KERNEL __launch_bounds__(TREE_THREADS, MAX_COLUMNS == 3 && METRIC != MINKOWSKI ? 16 : 8)
search_tree(const __grid_constant__ Tree tree, const __grid_constant__ TreeBounds bounds, QueryMatrix queries, int k, Output output) {
    const i64 query = get_thread_index() / 32;
    if (query >= queries.count) return;
    WarpList list;
    list.k = k, list.self_index = output.get_self_index(query);
    TreeSearch(tree, bounds, queries, query).traverse(list);
    if (threadIdx.x % 32 < k) output.write(query * k + threadIdx.x % 32, list.distance, list.index);
}

// One block of one warp per query. Results go to `output` if it is given, and otherwise stay in `storage`.
KERNEL __launch_bounds__(32)
search_tree_reservoir(const __grid_constant__ Tree tree, const __grid_constant__ TreeBounds bounds, QueryMatrix queries, const double* radii,
                      ReservoirStorage storage, Output output) {
    DYNAMIC_SHARED(shared);
    __shared__ Reservoir reservoir;
    const i64 query = blockIdx.x;
    reservoir.load(storage, query, 0, radii ? radii[query] : (double)FLOAT_INFINITY, output.get_self_index(query), shared);
    ReservoirList list = {reservoir};
    TreeSearch(tree, bounds, queries, query).traverse(list);
    reservoir.shrink();
    if (output.distances) reservoir.write(output, query);
    else reservoir.store(storage, query);
}

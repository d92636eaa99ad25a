// The tree: rows sorted along a Hilbert curve and cut into leaves of 32, under an implicit tree of boxes with 32 children
// a node. `Coordinate` holds every row exactly, normalized under cosine.
typedef COORDINATE_TYPE Coordinate;

struct Tree {
    Coordinate* leaves;       // [leaf][column][lane]
    int* indices;             // [leaf][lane]
    Coordinate* boxes;        // [node][low or high][column][lane]; an empty child's low exceeds its high
    int* duplicate_indices;   // [node][lane]: the lowest index below a child whose rows are all equal, or -1
    int row_count, column_count, level_count;
    int first_nodes[MAX_LEVELS];  // of each level; level 0 is just above the leaves
};

INLINE void assign(float& target, double value) { target = double_to_float(value); }
INLINE void assign(double& target, double value) { target = value; }

// Maps a coordinate to [0, 1], linearly within one extent of the center. Outliers cannot coarsen the cells of the rest.
INLINE double compress_coordinate(double offset) {
    return 0.5 + (fabs(offset) <= 1 ? 0.375 * offset : copysign(0.5 - 0.125 / fabs(offset), offset));
}

// Each row's index on a Hilbert curve through `key_columns`, by Skilling's transform. The order affects only speed.
KERNEL compute_curve_keys(Matrix rows, const int* key_columns, int count, const double* center, double inverse_extent, u64* keys) {
    const i64 index = get_thread_index();
    if (index >= rows.row_count) return;
    const int bits = min(64 / count, 24);
    unsigned cells[MAX_KEY_COLUMNS] = {};
#pragma unroll 1
    for (int c = 0; c < count; c++) {
        double value;
        visit_row(rows, index, [&](auto row) { value = row(key_columns[c]); });
        const unsigned cell = compress_coordinate((value - center[key_columns[c]]) * inverse_extent) * ((1 << bits) - 1);
#pragma unroll
        for (int i = 0; i < MAX_KEY_COLUMNS; i++) cells[i] = i == c ? cell : cells[i];
    }
    u64 key = 0;
    unsigned parity = 0;
    for (unsigned bit = 1 << (bits - 1); bit; bit /= 2) {
#pragma unroll
        for (int c = 0; c < MAX_KEY_COLUMNS; c++) {
            if (c == count) break;
            const bool is_set = cells[c] & bit;
            const unsigned exchanged = is_set ? 0 : (cells[0] ^ cells[c]) & (bit - 1);
            cells[0] ^= is_set ? bit - 1 : exchanged, cells[c] ^= exchanged;
            parity ^= is_set;  // decodes the Gray code
            key = key * 2 + parity;
        }
    }
    keys[index] = key;
}

// A warp merges its lanes' boxes into child `child` of the nodes from `first_node`. An empty lane has index MAX_INT.
template <class GetBox> INLINE void store_merged_box(const Tree& tree, int first_node, i64 child, int duplicate_index, GetBox get_box) {
    const i64 node = first_node + child / 32;
    bool are_equal = !__any_sync(FULL_MASK, duplicate_index < 0);
    for (int c = 0; c < tree.column_count; c++) {
        Coordinate low = FLOAT_INFINITY, high = -FLOAT_INFINITY;
        if (duplicate_index != MAX_INT) get_box(c, low, high);
        for (int offset = 16; offset; offset /= 2)
            low = min(low, __shfl_xor_sync(FULL_MASK, low, offset)), high = max(high, __shfl_xor_sync(FULL_MASK, high, offset));
        are_equal &= low >= high;
        Coordinate* const target = tree.boxes + (node * 2 * tree.column_count + c) * 32 + child % 32;
        if (threadIdx.x % 32 == 0) target[0] = low, target[tree.column_count * 32] = high;
    }
    const int lowest_index = reduce_warp_min(duplicate_index);
    if (threadIdx.x % 32 == 0) tree.duplicate_indices[node * 32 + child % 32] = are_equal ? lowest_index : -1;
}

// One warp per leaf, padding to whole nodes included.
KERNEL pack_leaves(Matrix rows, const i64* order, const __grid_constant__ Tree tree) {
    const i64 position = get_thread_index();
    const int index = tree.indices[position] = position < rows.row_count ? order[position] : MAX_INT;
    Coordinate* const target = tree.leaves + position / 32 * rows.column_count * 32 + position % 32;
    bool has_subnormal = false;  // float32 comparisons flush them, so they cannot show that rows are equal
    visit_row(rows, index == MAX_INT ? 0 : index, [&](auto row) {
        for (int c = 0; c < rows.column_count; c++) {
            const double value = row(c);
            assign(target[c * 32], value);
            has_subnormal |= sizeof(Coordinate) == 4 && value != 0 && fabs(value) < 0x1p-126;
        }
    });
    store_merged_box(tree, 0, position / 32, has_subnormal && index != MAX_INT ? -1 : index,
                     [&](int c, Coordinate& low, Coordinate& high) { low = high = target[c * 32]; });
}

// One warp per node of the level below `level`, padding to whole nodes included.
KERNEL merge_boxes(const __grid_constant__ Tree tree, int level) {
    const i64 child = get_thread_index() / 32, node = tree.first_nodes[level - 1] + child;
    const Coordinate* const box = tree.boxes + node * 2 * tree.column_count * 32 + threadIdx.x % 32;
    const int duplicate_index = node < tree.first_nodes[level] ? tree.duplicate_indices[node * 32 + threadIdx.x % 32] : MAX_INT;
    store_merged_box(tree, tree.first_nodes[level], child, duplicate_index,
                     [&](int c, Coordinate& low, Coordinate& high) { low = box[c * 32], high = box[(tree.column_count + c) * 32]; });
}

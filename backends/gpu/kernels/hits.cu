// What the filters and the refinement exchange.

// The rows that passed among the GROUP_ROWS consecutive positions of one group. The group index has 27 bits, and its
// top 3 displace the low bits of `value`, which each user rounds in its safe direction.
struct __align__(8) Hit {
    unsigned value, group_and_mask;

    static constexpr unsigned LOW_BITS = 7;
    static INLINE Hit make(unsigned value, unsigned group, unsigned mask) { return {(value & ~LOW_BITS) | group >> 24, group << 8 | mask}; }
    INLINE unsigned get_group() const { return (value & LOW_BITS) << 24 | group_and_mask >> 8; }
    INLINE unsigned get_mask() const { return group_and_mask & 255; }
};

// `lists_per_query` lists for each query. A full list only counts further hits.
struct HitLists {
    Hit* hits;
    int* counts;
    ListLayout layout;
    int lists_per_query;

    // For filters with one list per query, which all their blocks share.
    INLINE void append(i64 query, unsigned group, unsigned mask) const {
        if (!mask) return;
        const int slot = atomicAdd(counts + query, 1);
        if (slot < layout.get_capacity(query)) hits[layout.get_start(query) + slot] = Hit::make(0, group, mask);
    }
};

// Of each 32 columns of an MMA accumulator, a lane holds 4 pairs that are 8 apart. Packing a row at this column gives
// every lane GROUP_ROWS consecutive positions.
INLINE int get_accumulator_column(int position) { return (position & ~31) + position % 8 / 2 * 8 + position % 32 / 8 * 2 + position % 2; }

// Both the int8 filter's bounds, in the scaled coordinates. docs/exactness.md derives them.
struct __align__(16) Int8Vector {
    float bias;    // the part of a squared distance, or of a negated product, that depends on this vector alone
    float error;   // bounds the distance between the vector and its decoded codes
    float length;  // bounds the lengths of the vector and of its decoded codes
    union {
        int index;    // of a row; -1 for padding
        float scale;  // of a query
    };
};

// A row of this tile can be within a query's radius only if the product of their codes is at least
// (query.offset + tile.offset - query.error_weight * tile.error - query.length_weight * tile.length) * both inverse scales.
struct __align__(16) Int8Tile { float offset, error, length, inverse_scale; };
struct __align__(16) Int8Threshold { float offset, error_weight, length_weight, inverse_scale; };

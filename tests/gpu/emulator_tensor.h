// The instructions of the tensor-core filters, after the PTX manual. Asynchronous work happens only when awaited.
#include <vector>

#include "emulator.h"

namespace emulator {
// Terms are cut to 24 bits below the largest before they are added, and the sum is rounded towards zero.
inline float sum_like_tensor_core(const float (&terms)[17]) {
    float plain = 0, largest = 0x1p-100f;
    for (float term : terms) plain += term, largest = fabsf(term) > largest ? fabsf(term) : largest;
    if (!isfinite(plain)) return plain;
    const double step = __int_as_float(__builtin_bit_cast(int, largest) & 0x7f800000) * 0x1p-23, per_step = 1 / step;
    int total = 0;
    for (float term : terms) total += (int)(term * per_step);
    return total < 0 ? __double2float_ru(total * step) : __double2float_rd(total * step);
}

// Marks the target of a copy as not yet written.
inline bool begin_copy(void* shared, const void* global, int bytes) {
    const long offset = (unsigned char*)shared - dynamic_shared;
    if (offset < 0 || offset + bytes > shared_bytes || (offset | (size_t)global | bytes) % 16) fault = "invalid copy";
    else memset(shared, 0xff, bytes);
    return !fault;
}

// Each thread's unfinished operations, in the groups that it has committed.
template <class Operation> struct Pending {
    std::vector<Operation> operations[MAX_THREADS];

    void add(Operation operation) {
        operation.group = fibers[threadIdx.x].groups;
        operations[threadIdx.x].push_back(operation);
    }

    void finish_all_but(int groups) {
        auto& own = operations[threadIdx.x];
        size_t done = 0;
        for (; done < own.size() && own[done].group < fibers[threadIdx.x].groups - groups; done++) own[done].finish();
        own.erase(own.begin(), own.begin() + done);
    }
};

struct Copy {
    void* to;
    const void* from;
    int bytes, group;
    void finish() const { memcpy(to, from, bytes); }
};
static Pending<Copy> copies;
}  // namespace emulator

// Ampere

inline void copy_async(void* shared, const void* global) {
    if (emulator::begin_copy(shared, global, 16)) emulator::copies.add({shared, global, 16});
}

inline void commit_copies() { emulator::fibers[threadIdx.x].groups++; }

template <int PENDING> void wait_for_copies() { emulator::copies.finish_all_but(PENDING); }

// Lane 4 g + t gets word t of row g of each matrix.
inline uint4 load_matrices(const void* row) {
    const uint4* rows = emulator::exchange(*(const uint4*)row);
    const auto word = [&](int matrix) { return (&rows[8 * matrix + threadIdx.x % 32 / 4].x)[threadIdx.x % 4]; };
    return {word(0), word(1), word(2), word(3)};
}

// mma.m16n8k16. Lane 4 g + t holds, with two columns per register,
//   a: (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8);   b: (2t, g), (2t + 8, g);
//   sums: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1).
inline void multiply_add(float (&sums)[4], const uint4& a, unsigned b0, unsigned b1) {
    struct Operands { float a[4][2], b[2][2]; } own;
    const unsigned registers[6] = {a.x, a.y, a.z, a.w, b0, b1};
    for (int i = 0; i < 12; i++) (i < 8 ? own.a[i / 2] : own.b[i / 2 - 4])[i % 2] = emulator::halves[registers[i / 2] >> i % 2 * 16 & 0xffff];
    const Operands* lanes = emulator::exchange(own);
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int e = 0; e < 4; e++) {
        float terms[17];
        for (int k = 0; k < 16; k++)
            terms[k] = lanes[4 * g + k % 8 / 2].a[e / 2 + k / 8 * 2][k % 2] * lanes[4 * (2 * t + e % 2) + k % 8 / 2].b[k / 8][k % 2];
        terms[16] = sums[e];
        sums[e] = emulator::sum_like_tensor_core(terms);
    }
}

// mma.m16n8k32: the same layout with four columns per register.
inline void multiply_add(int (&sums)[4], const uint4& a, unsigned b0, unsigned b1) {
    struct Operands { unsigned a[4], b[2]; };
    const Operands* lanes = emulator::exchange(Operands{{a.x, a.y, a.z, a.w}, {b0, b1}});
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int e = 0; e < 4; e++)
        for (int word = 0; word < 8; word++) {
            const unsigned left = lanes[4 * g + word % 4].a[e / 2 + word / 4 * 2], right = lanes[4 * (2 * t + e % 2) + word % 4].b[word / 4];
            for (int shift = 0; left && shift < 32; shift += 8) sums[e] += (signed char)(left >> shift) * (signed char)(right >> shift);
        }
}

// Hopper

namespace emulator {
// An mbarrier that expects one arrival in each phase.
struct Barrier {
    int pending_bytes;
    bool has_arrival, phase;

    void update(int bytes) {
        pending_bytes += bytes, event_count++;
        if (has_arrival && !pending_bytes) phase = !phase, has_arrival = false;
    }
};
static std::vector<std::pair<Copy, Barrier*>> bulk_copies;

// wgmma.m64n256k32: warp w of a warpgroup has rows 16 w to 16 w + 15, as 32 fragments like those of mma.
struct Product {
    int (*sums)[4];
    unsigned long long a, b;
    int accumulate, group;

    static const signed char* get_columns(unsigned long long operand, int row, int half) {
        const int word = (operand & 0x3fff) + half * (operand >> 16 & 0x3fff) + row / 8 * (operand >> 32 & 0x3fff) + row % 8;
        return (signed char*)dynamic_shared + 16 * word;
    }

    void finish() const {
        const int lane = threadIdx.x % 32;
        if (!accumulate) memset(sums, 0, 32 * sizeof *sums);
        for (int part = 0; part < 4; part++) {
            const signed char padding[16] = {}, *query = get_columns(a, threadIdx.x / 32 % 4 * 16 + lane / 4 + 8 * (part / 2), part % 2);
            if (!memcmp(query, padding, 16)) continue;
            for (int e = 0; e < 64; e++) {
                const signed char* row = get_columns(b, e / 2 * 8 + lane % 4 * 2 + e % 2, part % 2);
                int sum = 0;
                for (int k = 0; k < 16; k++) sum += query[k] * row[k];
                sums[e / 2][part / 2 * 2 + e % 2] += sum;
            }
        }
    }
};
static Pending<Product> products;

static const bool is_registered = [] {
    before_block = [] {
        bulk_copies.clear();
        for (int t = 0; t < MAX_THREADS; t++) copies.operations[t].clear(), products.operations[t].clear();
    };
    return true;
}();
}  // namespace emulator

inline unsigned get_shared_address(const void* pointer) { return (unsigned char*)pointer - emulator::dynamic_shared; }

inline void initialize_barrier(unsigned long long& barrier) { (emulator::Barrier&)barrier = {}; }

inline void expect_bytes(unsigned long long& barrier, int bytes) {
    auto& state = (emulator::Barrier&)barrier;
    if (state.has_arrival) emulator::fault = "too many arrivals at a barrier";
    state.has_arrival = true;
    state.update(bytes);
}

inline void copy_bulk(void* shared, const void* global, int bytes, unsigned long long& barrier) {
    if (emulator::begin_copy(shared, global, bytes))
        emulator::bulk_copies.push_back({{shared, global, bytes}, (emulator::Barrier*)&barrier});
}

inline void wait_for_phase(unsigned long long& barrier, int phase) {
    auto& state = (emulator::Barrier&)barrier;
    auto& copies = emulator::bulk_copies;
    while (state.phase == phase) {
        size_t i = 0;
        while (i < copies.size() && copies[i].second != &state) i++;
        if (i == copies.size()) {
            emulator::suspend(emulator::SPINNING, 0);
        } else {
            copies[i].first.finish();
            state.update(-copies[i].first.bytes);
            copies.erase(copies.begin() + i);
        }
    }
}

inline void begin_products() { __syncwarp(); }  // faults unless the whole warp is here

inline void issue_product(int (&sums)[32][4], unsigned long long a, unsigned long long b, int accumulate) {
    emulator::products.add({sums, a, b, accumulate});
}

inline void commit_products() { commit_copies(); }
inline void wait_for_previous_products() { emulator::products.finish_all_but(1), __syncwarp(); }
inline void wait_for_products(int (&)[32][4]) { emulator::products.finish_all_but(0), __syncwarp(); }

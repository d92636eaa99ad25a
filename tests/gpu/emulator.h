// Enough of CUDA to run the shipped kernels under g++: one block at a time, one fiber per thread.
//
// It is adversarial where hardware is allowed to be. A warp runs as far ahead as barriers let it, the order of warps and
// blocks flips between launches, dynamic shared memory starts as NaN, and float32 subnormals are flushed as under
// -ftz=true. emulator_tensor.h adds the tensor cores.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <string>
#include <type_traits>
#include <utility>

#define EMULATED
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define __grid_constant__
#define __align__(bytes) alignas(bytes)
#define DYNAMIC_SHARED(name) unsigned char* const name = emulator::dynamic_shared
#define __syncthreads() emulator::suspend(emulator::AT_BARRIER, __LINE__)

struct uint3 { unsigned x, y, z; };
struct uint4 { unsigned x, y, z, w; };
struct float2 { float x, y; };
struct double2 { double x, y; };
struct float4 { float x, y, z, w; };
static uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
enum State { READY, IN_EXCHANGE, AT_BARRIER, SPINNING, FINISHED };
constexpr int MAX_THREADS = 512, STACK_BYTES = 1 << 15, MAX_SHARED = 227 << 10;

struct Fiber {
    jmp_buf resume;
    State state;
    int line, mailbox, groups;
    alignas(16) char stack[STACK_BYTES];
};

static Fiber fibers[MAX_THREADS];
static jmp_buf scheduler;
static void (*kernel)(void**);
static void** arguments;
static const char* fault;
static int shared_bytes;
alignas(16) static unsigned char dynamic_shared[MAX_SHARED + 64];
static long exchange_count;
static long event_count;  // anything that may let a spinning thread go on
static void (*before_block)() = [] {};

__attribute__((noinline)) static void suspend(State state, int line) {
    Fiber& self = fibers[threadIdx.x];
    self.state = state, self.line = line;
    if (!_setjmp(self.resume)) _longjmp(scheduler, 1);
}

__attribute__((noinline)) static void resume(unsigned thread) {
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) _longjmp(fibers[thread].resume, 1);
}

static void run_fiber() {
    for (;;) {
        suspend(FINISHED, 0);
        kernel(arguments);
    }
}

// makecontext only gives each fiber its stack. Switching by longjmp needs no system call.
__attribute__((noinline)) static void create_fiber(unsigned thread) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {fibers[thread].stack, 0, STACK_BYTES};
    makecontext(&context, run_fiber, 0);
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) setcontext(&context);
}

// Every lane's `value`. Two mailboxes alternate, since a lane may post again before the others have read.
template <class T> const T* exchange(const T& value) {
    static T mailboxes[MAX_THREADS / 32][2][32];
    T* mailbox = mailboxes[threadIdx.x / 32][fibers[threadIdx.x].mailbox ^= 1];
    mailbox[threadIdx.x % 32] = value;
    suspend(IN_EXCHANGE, sizeof(T));
    return mailbox;
}

// Readies `count` threads, which must all be waiting at the same line.
static void release(Fiber* first, int count, State state) {
    for (int i = 0; i < count; i++)
        if (first[i].state != state || first[i].line != first->line) fault = "threads diverged at a barrier or shuffle";
    for (int i = 0; i < count; i++) first[i].state = READY;
}

static int count_in_state(State state, int first, int count) {
    int total = 0;
    for (int t = first; t < first + count; t++) total += fibers[t].state == state;
    return total;
}

static void run_warp(int warp, bool backwards) {
    while (!fault) {
        for (int i = 0; i < 32; i++) {
            const int t = warp + (backwards ? 31 - i : i);
            if (fibers[t].state == READY || fibers[t].state == SPINNING) resume(t);
        }
        if (!count_in_state(IN_EXCHANGE, warp, 32) || count_in_state(SPINNING, warp, 32)) return;
        release(fibers + warp, 32, IN_EXCHANGE);
        exchange_count++;
    }
}

static void run_block(bool backwards) {
    const int threads = blockDim.x;
    memset(dynamic_shared, 0xff, shared_bytes + 64);
    if (shared_bytes) before_block();
    for (int t = 0; t < threads; t++) fibers[t].state = READY, fibers[t].mailbox = fibers[t].groups = 0;
    while (!fault) {
        const long previous_count = event_count;
        for (int w = 0; w < threads; w += 32) run_warp(backwards ? threads - 32 - w : w, backwards);
        if (fault || count_in_state(FINISHED, 0, threads) == threads) break;
        if (!count_in_state(SPINNING, 0, threads)) release(fibers, threads, AT_BARRIER);
        else if (event_count == previous_count) fault = "deadlock";
    }
    for (int i = 0; i < 64; i++)
        if (dynamic_shared[shared_bytes + i] != 0xff) fault = "wrote outside shared memory";
}

static const char* launch(void (*body)(void**), void** values, unsigned width, unsigned height, unsigned threads,
                          int shared, int mode) {
    const bool backwards = mode & 1, flushes = mode & 2;
    static bool has_fibers;
    if (!width || !height || height > 65535 || threads % 32 || threads > MAX_THREADS || shared > MAX_SHARED)
        return "invalid launch";
    for (unsigned t = 0; t < MAX_THREADS && !has_fibers; t++) create_fiber(t);
    kernel = body, arguments = values, shared_bytes = shared, fault = nullptr;
    gridDim = {width, height, 1}, blockDim = {threads, 1, 1};
#ifdef __SSE__
    // The filters' sums are float32, but this would flush float64 too, so only they ask for it.
    const unsigned saved = __builtin_ia32_stmxcsr();
    if (flushes) __builtin_ia32_ldmxcsr(saved | 0x8040);
#endif
    for (unsigned i = 0; i < width * height && !fault; i++) {
        const unsigned block = backwards ? width * height - 1 - i : i;
        blockIdx = {block % width, block / width, 0};
        run_block(backwards);
    }
#ifdef __SSE__
    __builtin_ia32_ldmxcsr(saved);
#endif
    has_fibers = !fault;  // after a fault some are stranded inside the kernel
    return fault;
}

// One word per parameter, so that the caller can check what CuPy would pass on unchecked. A struct gives its size.
template <class T> std::string describe_type() {
    if (std::is_pointer_v<T>) return "P";
    return (std::is_class_v<T> ? "V" : std::is_integral_v<T> ? "i" : "f") + std::to_string(sizeof(T));
}

template <class... T> const char* get_signature(void (*)(T...)) {
    static const std::string words = ((describe_type<T>() + " ") + ...);
    return words.c_str();
}

template <class... T> void call(void (*function)(T...), void** values) {
    struct InOrder {  // braces evaluate from left to right
        InOrder(void (*function)(T...), T... each) { function(each...); }
    };
    InOrder{function, *(T*)*values++...};
}

// IEEE binary16, by arithmetic, so that any g++ will do.
static double decode_half(unsigned bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                       : ldexp(exponent ? 1024 + fraction : 2 * fraction, exponent - 25);
    return bits & 0x8000 ? -size : size;
}

static float halves[1 << 16];
static const bool has_halves = [] {
    for (unsigned bits = 0; bits < 1 << 16; bits++) halves[bits] = decode_half(bits);
    return true;
}();
}  // namespace emulator

extern "C" long take_exchange_count() { return std::exchange(emulator::exchange_count, 0); }

#define EXPORT(name)                                                                                        \
    extern "C" const char* signature_##name() { return emulator::get_signature(name); }                     \
    extern "C" const char* launch_##name(void** values, unsigned x, unsigned y, unsigned threads, int shared, \
                                         int mode) {                                                        \
        return emulator::launch([](void** v) { emulator::call(name, v); }, values, x, y, threads, shared, mode); \
    }

template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
inline int atomicAdd(int* target, int amount) { return (*target += amount) - amount; }
inline void atomicMin(unsigned* target, unsigned value) { *target = min(*target, value); }
inline void atomicMax(unsigned* target, unsigned value) { *target = max(*target, value); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline double __dmul_rn(double a, double b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }
#define __log2f log2f
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline int __float2int_rd(float x) { return x != x ? 0 : floor(fmax(-0x1p31, fmin(x, 0x1p31 - 1))); }
inline int __float2int_rn(float x) { return __float2int_rd(rintf(x)); }
inline float flush_subnormal(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
inline float __double2float_ru(double x) { return flush_subnormal((float)x < x ? nextafterf(x, INFINITY) : (float)x); }
inline float __double2float_rd(double x) { return -__double2float_ru(-x); }
inline double float_to_double(float value) { return value; }
inline float double_to_float(double value) { return value; }
inline double half_to_double(unsigned short bits) { return emulator::halves[bits]; }

inline unsigned atomicInc(unsigned* target, unsigned limit) {
    const unsigned previous = *target;
    *target = previous < limit ? previous + 1 : 0;
    return previous;
}

// For normal numbers, which is all that the kernels round.
inline unsigned short double_to_half(double value) {
    int exponent;
    const int steps = nearbyint(frexp(fabs(value), &exponent) * 2048);
    return (value < 0) << 15 | (((exponent + 13) << 10) + steps);
}

inline void __syncwarp() { emulator::exchange(true); }
inline bool __any_sync(unsigned, bool vote) { return memchr(emulator::exchange(vote), true, 32); }
template <class T> T __shfl_sync(unsigned, T value, int lane) { return emulator::exchange(value)[lane]; }
template <class T> T __shfl_xor_sync(unsigned mask, T value, int offset) { return __shfl_sync(mask, value, threadIdx.x % 32 ^ offset); }

template <class T> T __shfl_up_sync(unsigned mask, T value, int offset) {
    const int lane = threadIdx.x % 32;
    return __shfl_sync(mask, value, lane < offset ? lane : lane - offset);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
    const bool* votes = emulator::exchange(vote);
    unsigned bits = 0;
    for (int lane = 0; lane < 32; lane++) bits |= (unsigned)votes[lane] << lane;
    return bits;
}

inline unsigned reduce_warp_min(unsigned value) {
    const unsigned* values = emulator::exchange(value);
    for (int lane = 0; lane < 32; lane++) value = min(value, values[lane]);
    return value;
}

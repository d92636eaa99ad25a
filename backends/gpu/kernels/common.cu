// Shared by every kernel. compile.py joins the files and prepends the constants of the Python side.
// No headers: NVRTC has none. The tests compile the same text with g++, which replaces the EMULATED blocks.
typedef long long i64;
typedef unsigned long long u64;
#define KERNEL extern "C" __global__ void
#define INLINE __device__ __forceinline__
#define FLOAT_INFINITY __int_as_float(0x7f800000)
#define FLOAT_NAN __int_as_float(0x7fc00000)
constexpr unsigned FULL_MASK = 0xffffffffu;
#define MAX_INT 0x7fffffff

#ifndef EMULATED
#define DYNAMIC_SHARED(name) extern __shared__ __align__(128) unsigned char name[]

// CuPy compiles with -ftz=true, under which a plain cast would flush subnormal floats to zero.
INLINE double float_to_double(float value) {
    double result;
    asm("cvt.f64.f32 %0, %1;" : "=d"(result) : "f"(value));
    return result;
}

INLINE float double_to_float(double value) {
    float result;
    asm("cvt.rn.f32.f64 %0, %1;" : "=f"(result) : "d"(value));
    return result;
}

INLINE double half_to_double(unsigned short bits) {
    double result;
    asm("cvt.f64.f16 %0, %1;" : "=d"(result) : "h"(bits));
    return result;
}

INLINE unsigned short double_to_half(double value) {
    unsigned short bits;
    asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(value));
    return bits;
}

INLINE unsigned reduce_warp_min(unsigned value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_min_sync(FULL_MASK, value);
#else
    for (int offset = 16; offset; offset /= 2) value = min(value, __shfl_xor_sync(FULL_MASK, value, offset));
    return value;
#endif
}
#endif

struct Half {
    unsigned short bits;
};

template <class T> INLINE double to_double(T value) { return value; }
INLINE double to_double(float value) { return float_to_double(value); }
INLINE double to_double(Half value) { return half_to_double(value.bits); }

// Calls visit(typed pointer). `type` is an index into STORED_DTYPES.
template <class Visitor> INLINE void dispatch_type(const void* values, int type, Visitor visit) {
    switch (type) {
        case 0: visit((const unsigned char*)values); break;
        case 1: visit((const signed char*)values); break;
        case 2: visit((const unsigned short*)values); break;
        case 3: visit((const short*)values); break;
        case 4: visit((const Half*)values); break;
        case 5: visit((const float*)values); break;
        default: visit((const double*)values);
    }
}

INLINE double clamp(double value, double limit) { return fmax(-limit, fmin(value, limit)); }
INLINE i64 get_thread_index() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }

// A row-major matrix. Each struct that a kernel takes by value is built by `pack_struct` with the same field order.
struct Matrix {
    const void* values;
    const double* lengths;  // each row's Euclidean length, or null if the metric needs none
    int type, row_count, column_count;
};

// Lists stored back to back: at `offsets`, or with a fixed `capacity` if that is null.
struct ListLayout {
    const i64* offsets;
    int capacity;

    INLINE i64 get_start(i64 list) const { return offsets ? offsets[list] : list * capacity; }
    INLINE int get_capacity(i64 list) const { return offsets ? offsets[list + 1] - offsets[list] : capacity; }
};

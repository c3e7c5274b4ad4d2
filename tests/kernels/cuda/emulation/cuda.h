// CUDA's built-ins and kernels/cuda/csrc/ptx.cuh for a host compiler, written from the PTX ISA manual.
#pragma once
#define HALFBYTE_PTX

#include "machine.h"

#define DEVICE inline
#define __device__
#define __global__
#define __noinline__ static
#define __launch_bounds__(...)
#define threadIdx machine::place.thread
#define blockIdx machine::place.block
#define blockDim machine::place.block_size
#define gridDim machine::place.grid_size
#define __syncthreads machine::barrier
#define __threadfence machine::fence
#define __expf __builtin_expf
#define expf __builtin_expf
#define exp2f __builtin_exp2f
#define log1pf __builtin_log1pf
#define tanhf __builtin_tanhf
#define erff __builtin_erff
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define sqrtf __builtin_sqrtf
#define copysignf __builtin_copysignf

struct float2 { float x, y; };
struct uint2 { unsigned x, y; };
struct float4 { float x, y, z, w; };
struct uint4 { unsigned x, y, z, w; };
struct int4 { int x, y, z, w; };

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float rsqrtf(float x) { return 1 / __builtin_sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }

inline char* shared_memory() {
    return reinterpret_cast<char*>((unsigned long long)kSharedRegion << kRegionShift | kRegionStart);
}

template <class T>
T load(const void* from) {
    return *static_cast<T*>(machine::reach(from, sizeof(T), false));
}

template <class T>
void store(void* to, T value) {
    *static_cast<T*>(machine::reach(to, sizeof(T), true)) = value;
}

inline float4 load_from_l2(const float* from) { return *static_cast<float4*>(machine::reach_past_l1(from, 16)); }
inline int atomic_increment(int* counter) { return machine::increment(counter); }
inline int take_place(int* count) { return (*static_cast<int*>(machine::reach(count, 4, true)))++; }

inline float shuffle_xor(float value, int lanes) {
    unsigned words[10] = {__builtin_bit_cast(unsigned, value), unsigned(lanes)};
    machine::collective(kShuffle, words);
    return __builtin_bit_cast(float, words[0]);
}

inline unsigned and_or(unsigned value, unsigned mask, unsigned bits) { return (value & mask) | bits; }

inline unsigned pick_bytes(unsigned low, unsigned high, unsigned selector) {
    const unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; ++i) result |= unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
    return result;
}

inline unsigned permute_bytes(unsigned low, unsigned high, unsigned selector) {
    unsigned result = pick_bytes(low, high, selector);
    for (int i = 0; i < 4; ++i) {
        const unsigned byte = 0xFFu << 8 * i;
        if (selector >> 4 * i & 8) result = result >> 8 * i & 0x80 ? result | byte : result & ~byte;
    }
    return result;
}

inline unsigned pair_repeat(unsigned pair, bool second) { return (second ? pair >> 16 : pair & 0xFFFF) * 0x00010001; }

inline float half_to_float(unsigned short half) { return __builtin_bit_cast(_Float16, half); }
inline unsigned short float_to_half(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
inline float2 pair_to_floats(unsigned pair) { return {half_to_float(pair), half_to_float(pair >> 16)}; }

inline unsigned floats_to_pair(float low, float high) {
    return float_to_half(low) | unsigned(float_to_half(high)) << 16;
}

// It rounds once, as the instruction does: going through float32 would round the sum twice.
static unsigned pair_fma(unsigned a, unsigned b, unsigned c) {
    const float2 x = pair_to_floats(a), y = pair_to_floats(b), z = pair_to_floats(c);
    const _Float16 halves[2] = {_Float16(double(x.x) * y.x + z.x), _Float16(double(x.y) * y.y + z.y)};
    unsigned pair;
    __builtin_memcpy(&pair, halves, sizeof pair);
    return pair;
}

inline unsigned pair_subtract(unsigned a, unsigned b) { return pair_fma(b, 0xBC00BC00, a); }
inline unsigned pair_multiply(unsigned a, unsigned b) { return pair_fma(a, b, 0x80008000); }

using machine::commit_copies;
using machine::copy_async;

template <int PENDING>
void wait_for_copies() {
    machine::wait_for_copies(PENDING);
}

__attribute__((noinline)) static void load_matrices(unsigned (&pairs)[4], const void* row,
                                                    Collective kind = kLoadMatrices) {
    const uint4 mine = load<uint4>(row);
    unsigned words[10] = {mine.x, mine.y, mine.z, mine.w};
    machine::collective(kind, words);
    __builtin_memcpy(pairs, words, 16);
}

inline void load_matrices_transposed(unsigned (&pairs)[4], const void* row) {
    load_matrices(pairs, row, kLoadTransposed);
}

__attribute__((noinline)) static void mma_k8(float (&c)[4], unsigned a0, unsigned a1, unsigned b) {
    unsigned words[10] = {0, 0, 0, 0, a0, a1, 0, 0, b, 0};
    __builtin_memcpy(words, c, 16);
    machine::collective(kMmaK8, words);
    __builtin_memcpy(c, words, 16);
}

__attribute__((noinline)) static void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    unsigned words[10] = {0, 0, 0, 0, a[0], a[1], a[2], a[3], b0, b1};
    __builtin_memcpy(words, c, 16);
    machine::collective(kMma, words);
    __builtin_memcpy(c, words, 16);
}

// The entry points that the tests call. A signature spells each parameter: i and f for scalars, and for a pointer
// the type of what it points to, in capitals.
template <class T> constexpr char kLetter = '?';
template <> constexpr char kLetter<int> = 'i';
template <> constexpr char kLetter<float> = 'f';
template <> constexpr char kLetter<int*> = 'I';
template <> constexpr char kLetter<float*> = 'F';
template <> constexpr char kLetter<unsigned short*> = 'H';
template <> constexpr char kLetter<char*> = 'B';
template <> constexpr char kLetter<void*> = 'V';
template <class T> constexpr char kLetter<const T*> = kLetter<T*>;

template <class... Parameters>
const char* signature(void (*)(Parameters...)) {
    static const char letters[] = {kLetter<Parameters>..., 0};
    return letters;
}

template <class... Parameters>
void call(void (*kernel)(Parameters...), const unsigned long long* words) {
    struct InOrder {  // braces evaluate from left to right, and parentheses do not
        InOrder(void (*kernel)(Parameters...), Parameters... arguments) { kernel(arguments...); }
    };
    InOrder{kernel, *reinterpret_cast<const Parameters*>(words++)...};
}

#define EXPORT(kernel)                                                       \
    extern "C" const char* signature_##kernel() { return signature(kernel); } \
    extern "C" void call_##kernel(const unsigned long long* words) { call(kernel, words); }

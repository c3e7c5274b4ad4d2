// AVX-512 with VNNI: Intel Xeons since Cascade Lake, AMD since Zen 4.
#include "isa.h"

#ifdef __x86_64__
#ifdef HALFBYTE_EMULATE_AVX512
#include HALFBYTE_EMULATE_AVX512  // the tests' stand-in for the intrinsics, on processors without them
#else
#ifndef __clang__  // GCC 12 warns about its own intrinsics
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
BEGIN_TARGET("avx512f,avx512bw,avx512vl,avx512dq,avx512vnni,fma,f16c,prfchw")
#endif

namespace halfbyte::avx512 {
namespace {

constexpr const char* kName = "avx512-vnni";
constexpr int kLanes = 16, kHeldVectors = 2, kFloatTileRows = 8, kSumRegisters = 24, kByteBias = 0;
constexpr int kPrefetchBytes = 1024;
constexpr bool kStaggered = false, kShortSums = false, kWords = true;
#include "vector/lanes.h"

HALFBYTE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
HALFBYTE_INLINE Floats minimum(Floats a, Floats b) { return _mm512_min_ps(a, b); }
HALFBYTE_INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
HALFBYTE_INLINE float reduce_sum(Floats values) { return _mm512_reduce_add_ps(values); }
HALFBYTE_INLINE float reduce_max(Floats values) { return _mm512_reduce_max_ps(values); }

HALFBYTE_INLINE Floats load_halves(const half* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
HALFBYTE_INLINE void store_halves(half* to, Floats values) {
    store(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
HALFBYTE_INLINE Ints load_bytes(const uint8_t* from) {
    return Ints(_mm512_cvtepu8_epi32(load<__m128i>(from)));
}
HALFBYTE_INLINE Ints load_signed_bytes(const uint8_t* from) {
    return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from)));
}
HALFBYTE_INLINE void store_low_bytes(int8_t* to, Ints values) {
    store(to, _mm512_cvtepi32_epi8(__m512i(values)));
}
HALFBYTE_INLINE Ints splat_word(const int8_t* from) { return Ints(_mm512_set1_epi32(load<int32_t>(from))); }

// vpdpbusd multiplies u8 by s8 into 32 bits, so codes of any width go in as they are.
HALFBYTE_INLINE Ints dot_bytes(Ints sums, Ints codes, Ints inputs) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(inputs)));
}
HALFBYTE_INLINE Ints dot_nibbles(Ints sums, Ints codes, Ints inputs) {
    return dot_bytes(sums, codes, inputs);
}
HALFBYTE_INLINE Floats scale_nibbles(Ints sums, Ints step) { return to_floats(sums) * Floats(step); }

HALFBYTE_INLINE Ints dot_words(Ints sums, Ints weights, Ints inputs) {
    return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(weights), __m512i(inputs)));
}

HALFBYTE_INLINE Ints dot_codes(Ints sums, Ints codes, Ints inputs) { return dot_bytes(sums, codes, inputs); }
HALFBYTE_INLINE Ints widen_sums(Ints sums, Ints) { return sums; }
HALFBYTE_INLINE Ints look_up_bytes(Ints table, Ints codes) {
    return Ints(_mm512_shuffle_epi8(__m512i(table), __m512i(codes)));
}

#include "vector/kernels.h"

}  // namespace
}  // namespace halfbyte::avx512

#ifdef HALFBYTE_EMULATE_AVX512
const halfbyte::Kernels* halfbyte::avx512_kernels() { return &avx512::kKernels; }
#else
END_TARGET

const halfbyte::Kernels* halfbyte::avx512_kernels() {
    const bool supported = __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
                           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
    return supported ? &avx512::kKernels : nullptr;
}
#endif
#else
const halfbyte::Kernels* halfbyte::avx512_kernels() { return nullptr; }
#endif

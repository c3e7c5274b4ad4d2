// AVX2 with FMA and F16C: Intel since Haswell, AMD since Zen.
#include "isa.h"

#ifdef __x86_64__
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,f16c,prfchw")
namespace halfbyte::avx2 {
namespace {

constexpr const char* kName = "avx2";
constexpr int kLanes = 8, kHeldVectors = 1, kFloatTileRows = 6, kSumRegisters = 12, kByteBias = 0;
constexpr int kPrefetchBytes = 512;
constexpr bool kStaggered = true, kShortSums = true, kWords = true;
#include "vector/lanes.h"

HALFBYTE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
HALFBYTE_INLINE Floats minimum(Floats a, Floats b) { return _mm256_min_ps(a, b); }
HALFBYTE_INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }

HALFBYTE_INLINE float reduce_sum(Floats values) {
    __m128 folded = _mm_add_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
    folded = _mm_add_ps(folded, _mm_movehl_ps(folded, folded));
    return folded[0] + folded[1];
}

HALFBYTE_INLINE float reduce_max(Floats values) {
    __m128 folded = _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
    folded = _mm_max_ps(folded, _mm_movehl_ps(folded, folded));
    return _mm_max_ss(folded, _mm_movehdup_ps(folded))[0];
}

HALFBYTE_INLINE Floats load_halves(const half* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
HALFBYTE_INLINE void store_halves(half* to, Floats values) {
    store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
HALFBYTE_INLINE Ints load_bytes(const uint8_t* from) {
    return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}
HALFBYTE_INLINE Ints load_signed_bytes(const uint8_t* from) {
    return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}
HALFBYTE_INLINE Ints splat_word(const int8_t* from) { return Ints(_mm256_set1_ps(load<float>(from))); }

HALFBYTE_INLINE void store_low_bytes(int8_t* to, Ints values) {
    const __m256i low = _mm256_shuffle_epi8(__m256i(values), _mm256_set1_epi32(0x0C080400));
    store(to, _mm_cvtsi128_si64(
                  _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1))));
}

// A block adds 16 products of at most 15 * 127 to each 16-bit half of a lane, which just fits.
HALFBYTE_INLINE Ints dot_nibbles(Ints sums, Ints codes, Ints inputs) {
    return Ints(_mm256_add_epi16(__m256i(sums), _mm256_maddubs_epi16(__m256i(codes), __m256i(inputs))));
}

// The instruction that adds the halves also multiplies them, so a step that is a whole number costs nothing.
HALFBYTE_INLINE Floats scale_nibbles(Ints sums, Ints whole_steps) {
    return to_floats(Ints(_mm256_madd_epi16(__m256i(sums), __m256i(whole_steps))));
}

HALFBYTE_INLINE Ints dot_bytes(Ints sums, Ints codes, Ints inputs) {
    const __m256i pairs = _mm256_maddubs_epi16(__m256i(codes), __m256i(inputs));
    return sums + Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

HALFBYTE_INLINE Ints dot_words(Ints sums, Ints weights, Ints inputs) {
    return Ints(_mm256_add_epi32(__m256i(sums), _mm256_madd_epi16(__m256i(weights), __m256i(inputs))));
}

HALFBYTE_INLINE Ints dot_codes(Ints sums, Ints codes, Ints inputs) {
    return dot_nibbles(sums, codes, inputs);
}
HALFBYTE_INLINE Ints widen_sums(Ints sums, Ints whole_steps) {
    return Ints(_mm256_madd_epi16(__m256i(sums), __m256i(whole_steps)));
}
HALFBYTE_INLINE Ints look_up_bytes(Ints table, Ints codes) {
    return Ints(_mm256_shuffle_epi8(__m256i(table), __m256i(codes)));
}

#include "vector/kernels.h"

}  // namespace
}  // namespace halfbyte::avx2
END_TARGET

const halfbyte::Kernels* halfbyte::avx2_kernels() {
    // Every processor with these two has F16C, which older compilers cannot ask about.
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? &avx2::kKernels : nullptr;
}
#else
const halfbyte::Kernels* halfbyte::avx2_kernels() { return nullptr; }
#endif

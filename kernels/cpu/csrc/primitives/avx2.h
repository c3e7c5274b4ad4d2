// The primitives of 8 lanes, other than the products of integers.

constexpr int kLanes = 8, kHeldVectors = 1, kFloatTileRows = 6, kSumRegisters = 12, kByteBias = 0;
constexpr int kPrefetchBytes = 512;
constexpr bool kWords = true;
#include "../vector/lanes.h"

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

HALFBYTE_INLINE Words load_shorts(const uint16_t* from) {
    return Words(_mm256_cvtepu16_epi32(load<__m128i>(from)));
}
HALFBYTE_INLINE Ints load_bytes_as_words(const int8_t* from) {
    return Ints(_mm256_cvtepi8_epi16(load<__m128i>(from)));
}
HALFBYTE_INLINE void store_low_words(void* to, Ints values) {
    const __m256i low = _mm256_shuffle_epi8(__m256i(values), _mm256_set1_epi64x(0x0D0C090805040100));
    store(to, _mm256_castsi256_si128(_mm256_permute4x64_epi64(low, 0x08)));
}
HALFBYTE_INLINE Ints look_up_bytes(Ints table, Ints codes) {
    return Ints(_mm256_shuffle_epi8(__m256i(table), __m256i(codes)));
}

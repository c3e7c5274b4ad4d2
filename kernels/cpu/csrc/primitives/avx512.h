// The primitives of 16 lanes, other than the products of integers.

constexpr int kLanes = 16, kHeldVectors = 2, kFloatTileRows = 8, kSumRegisters = 24, kByteBias = 0;
constexpr int kPrefetchBytes = 1024;
constexpr bool kWords = true;
#include "../vector/lanes.h"

HALFBYTE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
HALFBYTE_INLINE Floats minimum(Floats a, Floats b) { return _mm512_min_ps(a, b); }
HALFBYTE_INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
HALFBYTE_INLINE float reduce_sum(Floats values) { return _mm512_reduce_add_ps(values); }
HALFBYTE_INLINE float reduce_max(Floats values) { return _mm512_reduce_max_ps(values); }

HALFBYTE_INLINE Floats load_halves(const half* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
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
HALFBYTE_INLINE Words load_shorts(const uint16_t* from) {
    return Words(_mm512_cvtepu16_epi32(load<__m256i>(from)));
}
HALFBYTE_INLINE Ints load_bytes_as_words(const int8_t* from) {
    return Ints(_mm512_cvtepi8_epi16(load<__m256i>(from)));
}
HALFBYTE_INLINE void store_low_words(void* to, Ints values) {
    store(to, _mm512_cvtepi32_epi16(__m512i(values)));
}
HALFBYTE_INLINE Ints look_up_bytes(Ints table, Ints codes) {
    return Ints(_mm512_shuffle_epi8(__m512i(table), __m512i(codes)));
}

// The AVX-512 intrinsics that the kernels use, lane by lane, so that any x86-64 machine with F16C can
// test the 16-lane tiles. It says nothing about the instructions that the compiler really emits.
#include <immintrin.h>

#define EACH_LANE(Result, expression) \
    Result result;                    \
    for (int i = 0; i < 16; ++i) result[i] = (expression); \
    return result

namespace halfbyte::avx512 {

typedef uint16_t SixteenHalves __attribute__((vector_size(32)));

inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) { EACH_LANE(__m512, std::fma(a[i], b[i], c[i])); }
inline __m512 _mm512_min_ps(__m512 a, __m512 b) { EACH_LANE(__m512, a[i] < b[i] ? a[i] : b[i]); }
inline __m512 _mm512_max_ps(__m512 a, __m512 b) { EACH_LANE(__m512, a[i] > b[i] ? a[i] : b[i]); }
inline __v16si _mm512_set1_epi32(int value) { EACH_LANE(__v16si, value); }
inline __v16si _mm512_cvtepu8_epi32(__m128i bytes) { EACH_LANE(__v16si, __v16qu(bytes)[i]); }
inline __v16si _mm512_cvtepi8_epi32(__m128i bytes) { EACH_LANE(__v16si, int8_t(__v16qu(bytes)[i])); }
inline __v16qu _mm512_cvtepi32_epi8(__m512i words) { EACH_LANE(__v16qu, uint8_t(__v16si(words)[i])); }
inline __m512 _mm512_cvtph_ps(__m256i halves) { EACH_LANE(__m512, _cvtsh_ss(SixteenHalves(halves)[i])); }
#undef _mm512_cvtps_ph
inline SixteenHalves _mm512_cvtps_ph(__m512 values, int) { EACH_LANE(SixteenHalves, _cvtss_sh(values[i], 0)); }

inline float _mm512_reduce_add_ps(__m512 values) {
    for (int i = 1; i < 16; ++i) values[0] += values[i];
    return values[0];
}

inline float _mm512_reduce_max_ps(__m512 values) {
    for (int i = 1; i < 16; ++i) values[0] = values[0] > values[i] ? values[0] : values[i];
    return values[0];
}

inline __v16si _mm512_dpbusd_epi32(__m512i sums, __m512i unsigned_bytes, __m512i signed_bytes) {
    __v16si result = __v16si(sums);
    for (int i = 0; i < 64; ++i) result[i / 4] += __v64qu(unsigned_bytes)[i] * int8_t(__v64qu(signed_bytes)[i]);
    return result;
}

inline __v16si _mm512_dpwssd_epi32(__m512i sums, __m512i a, __m512i b) {
    __v16si result = __v16si(sums);
    for (int i = 0; i < 32; ++i) result[i / 2] += __v32hi(a)[i] * __v32hi(b)[i];
    return result;
}

inline __v64qu _mm512_shuffle_epi8(__m512i table, __m512i indices) {
    __v64qu result = __v64qu(indices);
    for (int i = 0; i < 64; ++i) result[i] = result[i] & 128 ? 0 : __v64qu(table)[i / 16 * 16 + result[i] % 16];
    return result;
}

}  // namespace halfbyte::avx512

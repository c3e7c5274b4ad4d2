// The AVX-512, AVX-VNNI and AMX intrinsics that the kernels use, lane by lane, so that any x86-64 machine with
// AVX2 can test them. It says nothing about the instructions that the compiler really emits.
#include <immintrin.h>

#include <cassert>

#define EACH_LANE(Result, expression) \
    Result result;                    \
    for (int i = 0; i < 16; ++i) result[i] = (expression); \
    return result

namespace halfbyte {
namespace {

typedef uint16_t SixteenHalves __attribute__((vector_size(32)));

inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) { EACH_LANE(__m512, std::fma(a[i], b[i], c[i])); }
inline __m512 _mm512_min_ps(__m512 a, __m512 b) { EACH_LANE(__m512, a[i] < b[i] ? a[i] : b[i]); }
inline __m512 _mm512_max_ps(__m512 a, __m512 b) { EACH_LANE(__m512, a[i] > b[i] ? a[i] : b[i]); }
inline __v16si _mm512_set1_epi32(int value) { EACH_LANE(__v16si, value); }
inline __v16si _mm512_cvtepu8_epi32(__m128i bytes) { EACH_LANE(__v16si, __v16qu(bytes)[i]); }
inline __v16si _mm512_cvtepi8_epi32(__m128i bytes) { EACH_LANE(__v16si, int8_t(__v16qu(bytes)[i])); }
inline __v16qu _mm512_cvtepi32_epi8(__m512i words) { EACH_LANE(__v16qu, uint8_t(__v16si(words)[i])); }
inline __m512 _mm512_cvtph_ps(__m256i halves) { EACH_LANE(__m512, _cvtsh_ss(SixteenHalves(halves)[i])); }
inline __v16si _mm512_cvtepu16_epi32(__m256i shorts) { EACH_LANE(__v16si, SixteenHalves(shorts)[i]); }
inline SixteenHalves _mm512_cvtepi32_epi16(__m512i words) { EACH_LANE(SixteenHalves, uint16_t(__v16si(words)[i])); }

inline __v32hi _mm512_cvtepi8_epi16(__m256i bytes) {
    __v32hi result;
    for (int i = 0; i < 32; ++i) result[i] = int8_t(__v32qu(bytes)[i]);
    return result;
}

inline float _mm512_reduce_add_ps(__m512 values) {
    for (int i = 1; i < 16; ++i) values[0] += values[i];
    return values[0];
}

inline float _mm512_reduce_max_ps(__m512 values) {
    for (int i = 1; i < 16; ++i) values[0] = values[0] > values[i] ? values[0] : values[i];
    return values[0];
}

// Adds each product of an A and a B to the lane that they lie in.
template <class A, class B, class Vector>
Vector add_products(Vector sums, Vector first, Vector second) {
    constexpr int count = sizeof(Vector) / sizeof(A);
    A a[count];
    B b[count];
    uint32_t lanes[sizeof(Vector) / 4];
    std::memcpy(a, &first, sizeof a), std::memcpy(b, &second, sizeof b), std::memcpy(lanes, &sums, sizeof lanes);
    for (int i = 0; i < count; ++i) lanes[i * sizeof(A) / 4] += uint32_t(a[i] * b[i]);
    std::memcpy(&sums, lanes, sizeof lanes);
    return sums;
}

#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpbusd_avx_epi32 add_products<uint8_t, int8_t>
#define _mm256_dpwssd_avx_epi32 add_products<int16_t, int16_t>
#define _mm512_dpbusd_epi32 add_products<uint8_t, int8_t>
#define _mm512_dpwssd_epi32 add_products<int16_t, int16_t>

inline __m512i _mm512_madd_epi16(__m512i a, __m512i b) { return add_products<int16_t, int16_t>(__m512i{}, a, b); }

inline __v32hi _mm512_maddubs_epi16(__m512i unsigned_bytes, __m512i signed_bytes) {
    const auto product = [&](int i) { return __v64qu(unsigned_bytes)[i] * int8_t(__v64qu(signed_bytes)[i]); };
    __v32hi result;
    for (int i = 0; i < 32; ++i) result[i] = short(std::clamp(product(2 * i) + product(2 * i + 1), -32768, 32767));
    return result;
}

inline __v64qu _mm512_shuffle_epi8(__m512i table, __m512i indices) {
    __v64qu result = __v64qu(indices);
    for (int i = 0; i < 64; ++i) result[i] = result[i] & 128 ? 0 : __v64qu(table)[i / 16 * 16 + result[i] % 16];
    return result;
}

// AMX, with the faults of Intel's manual as assertions.
struct Tiles {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
    uint8_t data[8][16][64];

    void configure(const void* shapes) {
        *this = {};
        std::memcpy(static_cast<void*>(this), shapes, 64);
        assert(palette == 1 && !start_row && std::count(reserved, reserved + 14, 0) == 14);
        for (int t = 0; t < 16; ++t)
            assert(row_bytes[t] <= 64 && rows[t] <= (t < 8 ? 16 : 0) && !rows[t] == !row_bytes[t]);
    }

    void zero(int t) {
        assert(palette && rows[t]);
        std::memset(data[t], 0, sizeof data[t]);
    }

    void load(int t, const void* from, size_t stride) {
        zero(t);
        for (int r = 0; r < rows[t]; ++r) std::memcpy(data[t][r], (const char*)from + r * stride, row_bytes[t]);
    }

    void store(int t, void* to, size_t stride) const {
        assert(palette && rows[t]);
        for (int r = 0; r < rows[t]; ++r) std::memcpy((char*)to + r * stride, data[t][r], row_bytes[t]);
    }

    // c += signed a times unsigned b
    void multiply(int c, int a, int b) {
        assert(palette && c != a && c != b && a != b);
        assert(rows[c] == rows[a] && row_bytes[a] == 4 * rows[b] && row_bytes[c] == row_bytes[b]);
        for (int r = 0; r < rows[c]; ++r) {
            int32_t sums[16];
            std::memcpy(sums, data[c][r], sizeof sums);
            for (int k = 0; k < row_bytes[a]; ++k)
                for (int n = 0; n < row_bytes[c] / 4; ++n)
                    sums[n] += int8_t(data[a][r][k]) * data[b][k / 4][4 * n + k % 4];
            std::memcpy(data[c][r], sums, sizeof sums);
        }
    }
};

[[maybe_unused]] thread_local Tiles tiles;

#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbsud
#define _tile_loadconfig tiles.configure
#define _tile_release() (tiles.palette = 0)
#define _tile_loadd tiles.load
#define _tile_stored tiles.store
#define _tile_zero tiles.zero
#define _tile_dpbsud tiles.multiply

}  // namespace
}  // namespace halfbyte

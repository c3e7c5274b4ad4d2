// How keys and values lie in their pages. Needs KV_BITS. `width` is head_dim padded with zeros to a multiple of 8.
//
// With 16 bits, the cache is float16 [slots][keys, then values][kv_heads][width].
// With 8 it is [pages][kv_heads], and each of those is int8 codes [tokens][key, value][width] and then their bfloat16
// steps [tokens][key, value]. So the codes of every head are aligned to 8 bytes with no padding.
#include "ptx.cuh"

constexpr int kPageTokens = 32;

DEVICE long long slot_of(const int* pages, unsigned token) {
    return (long long)load<int>(pages + token / kPageTokens) * kPageTokens + token % kPageTokens;
}

#if KV_BITS == 16
using Cache = unsigned short;
#else
using Cache = char;

// Where a token's key has its codes and its step. Its value's are `width` and 2 bytes further.
struct CodePlaces {
    long long codes, step;
};

DEVICE CodePlaces code_places(unsigned slot, int kv_head, int kv_heads, int width) {
    const long long start = (long long)int(slot / kPageTokens * kv_heads + kv_head) * (kPageTokens * (2 * width + 4));
    const int token = slot % kPageTokens;
    return {start + token * 2 * width, start + (kPageTokens * 2 * width + 4 * token)};
}

// Eight codes times their step, exactly, with none of the slow conversions from integers. A code + 128 that is put
// into the second byte of the float 32768 adds itself to that. 32896 has 9 significant bits, and a step has 8.
DEVICE void decode_codes(float* values, uint2 codes, unsigned short step_bits) {
    const float step = __int_as_float(unsigned(step_bits) << 16), offset = -32896.f * step;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const unsigned biased = (i < 4 ? codes.x : codes.y) ^ 0x80808080;
        values[i] = fmaf(__int_as_float(pick_bytes(biased, 0x47000000, 0x7404 | i % 4 << 4)), step, offset);
    }
}
#endif

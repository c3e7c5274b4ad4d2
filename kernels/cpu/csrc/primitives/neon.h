// NEON's primitives, other than the products of bytes.

constexpr int kLanes = 4, kHeldVectors = 2, kFloatTileRows = 5, kSumRegisters = 20, kByteBias = 128;
constexpr int kPrefetchBytes = 1024;
constexpr bool kWords = false;
#include "../vector/lanes.h"

HALFBYTE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
HALFBYTE_INLINE Floats minimum(Floats a, Floats b) { return vminq_f32(a, b); }
HALFBYTE_INLINE Floats maximum(Floats a, Floats b) { return vmaxq_f32(a, b); }
HALFBYTE_INLINE float reduce_sum(Floats values) { return vaddvq_f32(values); }
HALFBYTE_INLINE float reduce_max(Floats values) { return vmaxvq_f32(values); }

HALFBYTE_INLINE Floats load_halves(const half* from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}
HALFBYTE_INLINE Ints splat_word(const int8_t* from) { return load<int32_t>(from) + Ints{}; }

HALFBYTE_INLINE Ints load_bytes(const uint8_t* from) {
    return Ints(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from))))));
}

HALFBYTE_INLINE Ints load_signed_bytes(const uint8_t* from) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from)))));
}

HALFBYTE_INLINE void store_low_bytes(int8_t* to, Ints values) {
    const int16x4_t shorts = vmovn_s32(values);
    store(to, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

HALFBYTE_INLINE Words load_shorts(const uint16_t* from) { return vmovl_u16(vld1_u16(from)); }
HALFBYTE_INLINE Ints load_bytes_as_words(const int8_t* from) { return Ints(vmovl_s8(vld1_s8(from))); }
HALFBYTE_INLINE void store_low_words(void* to, Ints values) { store(to, vmovn_s32(values)); }
HALFBYTE_INLINE Ints look_up_bytes(Ints table, Ints codes) {
    return Ints(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(codes)));
}

// A lane's two products are summed apart until the end.
struct WordSums {
    Ints low, high;
};
HALFBYTE_INLINE WordSums dot_words(WordSums sums, Ints weights, Ints inputs) {
    const int16x8_t a = int16x8_t(weights), b = int16x8_t(inputs);
    return {vmlal_s16(sums.low, vget_low_s16(a), vget_low_s16(b)), vmlal_high_s16(sums.high, a, b)};
}
HALFBYTE_INLINE Floats word_totals(WordSums sums) { return to_floats(vpaddq_s32(sums.low, sums.high)); }

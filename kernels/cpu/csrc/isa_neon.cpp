// NEON with the dot-product extension: Apple silicon, Graviton 2 and later, the Raspberry Pi 5.
#include "isa.h"

// Before version 16, clang declares the dot products only if the whole build may use them.
#if defined(__aarch64__) && (defined(__ARM_FEATURE_DOTPROD) || \
                             (defined(__linux__) && (!defined(__clang__) || __clang_major__ >= 16)))
#include <arm_neon.h>

#ifndef __ARM_FEATURE_DOTPROD
#include <sys/auxv.h>
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif

namespace halfbyte::neon {
namespace {

constexpr const char* kName = "neon";
constexpr int kLanes = 4, kHeldVectors = 2, kFloatTileRows = 5, kSumRegisters = 20, kByteBias = 128;
constexpr int kPrefetchBytes = 1024;
constexpr bool kStaggered = false, kShortSums = false, kWords = false;
#include "vector/lanes.h"

HALFBYTE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
HALFBYTE_INLINE Floats minimum(Floats a, Floats b) { return vminq_f32(a, b); }
HALFBYTE_INLINE Floats maximum(Floats a, Floats b) { return vmaxq_f32(a, b); }
HALFBYTE_INLINE float reduce_sum(Floats values) { return vaddvq_f32(values); }
HALFBYTE_INLINE float reduce_max(Floats values) { return vmaxvq_f32(values); }

HALFBYTE_INLINE Floats load_halves(const half* from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}
HALFBYTE_INLINE void store_halves(half* to, Floats values) {
    vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(values)));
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

// sdot multiplies signed bytes, which nibbles are already.
HALFBYTE_INLINE Ints dot_nibbles(Ints sums, Ints codes, Ints inputs) {
    // Naming one lane spares the broadcast.
    return vdotq_lane_s32(sums, int8x16_t(codes), vcreate_s8(uint32_t(inputs[0])), 0);
}
HALFBYTE_INLINE Floats scale_nibbles(Ints sums, Ints step) { return to_floats(sums) * Floats(step); }
HALFBYTE_INLINE Ints dot_bytes(Ints sums, Ints codes, Ints inputs) {
    return dot_nibbles(sums, codes, inputs);
}

HALFBYTE_INLINE Ints dot_codes(Ints sums, Ints codes, Ints inputs) {
    return dot_nibbles(sums, codes, inputs);
}
HALFBYTE_INLINE Ints widen_sums(Ints sums, Ints) { return sums; }
HALFBYTE_INLINE Ints look_up_bytes(Ints table, Ints codes) {
    return Ints(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(codes)));
}

#include "vector/kernels.h"

}  // namespace
}  // namespace halfbyte::neon

#ifdef __ARM_FEATURE_DOTPROD
const halfbyte::Kernels* halfbyte::neon_kernels() { return &neon::kKernels; }
#else
END_TARGET

const halfbyte::Kernels* halfbyte::neon_kernels() {
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? &neon::kKernels : nullptr;
}
#endif
#else
const halfbyte::Kernels* halfbyte::neon_kernels() { return nullptr; }
#endif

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
#include "primitives/neon.h"

// sdot multiplies signed bytes, so codes of 8 bits come less their bias. Naming one lane spares the
// broadcast.
HALFBYTE_INLINE Ints dot_bytes(Ints sums, Ints codes, Ints inputs) {
    return vdotq_lane_s32(sums, int8x16_t(codes), vcreate_s8(uint32_t(inputs[0])), 0);
}

#include "primitives/long_sums.h"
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

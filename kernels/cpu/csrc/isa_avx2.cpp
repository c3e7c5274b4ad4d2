// AVX2 with FMA and F16C: Intel since Haswell, AMD since Zen.
#include "isa.h"

#ifdef __x86_64__
#include "primitives/x86.h"

BEGIN_X86("avx2,fma,f16c,prfchw")
namespace halfbyte::avx2 {
namespace {

constexpr const char* kName = "avx2";
constexpr bool kStaggered = true;
#include "primitives/avx2.h"

HALFBYTE_INLINE Ints multiply_bytes(Ints a, Ints b) {
    return Ints(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
}
HALFBYTE_INLINE Ints multiply_shorts(Ints a, Ints b) {
    return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

#include "primitives/short_sums.h"
#include "vector/kernels.h"

}  // namespace
}  // namespace halfbyte::avx2
END_X86

const halfbyte::Kernels* halfbyte::avx2_kernels() { return x86::has_avx2() ? &avx2::kKernels : nullptr; }
#else
const halfbyte::Kernels* halfbyte::avx2_kernels() { return nullptr; }
#endif

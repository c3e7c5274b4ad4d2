// AVX-512 without VNNI: Skylake Xeons.
#include "isa.h"

#ifdef __x86_64__
#include "primitives/x86.h"

BEGIN_X86("avx512f,avx512bw,avx512vl,avx512dq,fma,f16c,prfchw")
namespace halfbyte::avx512_bw {
namespace {

constexpr const char* kName = "avx512";
constexpr bool kStaggered = false;
#include "primitives/avx512.h"

HALFBYTE_INLINE Ints multiply_bytes(Ints a, Ints b) {
    return Ints(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
}
HALFBYTE_INLINE Ints multiply_shorts(Ints a, Ints b) {
    return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}

#include "primitives/short_sums.h"
#include "vector/kernels.h"

}  // namespace
}  // namespace halfbyte::avx512_bw
END_X86

const halfbyte::Kernels* halfbyte::avx512_bw_kernels() {
    return x86::has_avx512() || x86::kEmulated ? &avx512_bw::kKernels : nullptr;
}
#else
const halfbyte::Kernels* halfbyte::avx512_bw_kernels() { return nullptr; }
#endif

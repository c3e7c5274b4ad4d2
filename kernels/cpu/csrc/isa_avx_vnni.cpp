// AVX-VNNI: Intel's Core processors since Alder Lake, which have no AVX-512.
#include "isa.h"

#if defined(__x86_64__) && !defined(HALFBYTE_OLD_TOOLS)  // see setup.py
#include "primitives/x86.h"

BEGIN_X86("avx2,avxvnni,fma,f16c,prfchw")
namespace halfbyte::avx_vnni {
namespace {

constexpr const char* kName = "avx-vnni";
#include "primitives/avx2.h"

HALFBYTE_INLINE Ints dot_bytes(Ints sums, Ints codes, Ints inputs) {
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(codes), __m256i(inputs)));
}

using WordSums = Ints;
HALFBYTE_INLINE Ints dot_words(Ints sums, Ints weights, Ints inputs) {
    return pinned(Ints(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(weights), __m256i(inputs))));
}
HALFBYTE_INLINE Floats word_totals(Ints sums) { return to_floats(sums); }

#include "primitives/long_sums.h"
#include "vector/kernels.h"

}  // namespace
}  // namespace halfbyte::avx_vnni
END_X86

const halfbyte::Kernels* halfbyte::avx_vnni_kernels() {
    const bool supported = x86::has_avx2() && x86::extended_features(1).eax >> 4 & 1;
    return supported || x86::kEmulated ? &avx_vnni::kKernels : nullptr;
}
#else
const halfbyte::Kernels* halfbyte::avx_vnni_kernels() { return nullptr; }
#endif

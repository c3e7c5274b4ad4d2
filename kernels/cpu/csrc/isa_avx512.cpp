// AVX-512 with VNNI: Intel Xeons since Cascade Lake, AMD since Zen 4.
#include "isa.h"

#ifdef __x86_64__
#include "primitives/x86.h"

BEGIN_X86("avx512f,avx512bw,avx512vl,avx512dq,avx512vnni,fma,f16c,prfchw")
namespace halfbyte::avx512 {
namespace {

constexpr const char* kName = "avx512-vnni";
#include "primitives/avx512.h"

HALFBYTE_INLINE Ints dot_bytes(Ints sums, Ints codes, Ints inputs) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(inputs)));
}

using WordSums = Ints;
HALFBYTE_INLINE Ints dot_words(Ints sums, Ints weights, Ints inputs) {
    return pinned(Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(weights), __m512i(inputs))));
}
HALFBYTE_INLINE Floats word_totals(Ints sums) { return to_floats(sums); }

#include "primitives/long_sums.h"
#include "vector/kernels.h"

}  // namespace
}  // namespace halfbyte::avx512
END_X86

const halfbyte::Kernels* halfbyte::avx512_kernels() {
    const bool supported = x86::has_avx512() && __builtin_cpu_supports("avx512vnni");
    return supported || x86::kEmulated ? &avx512::kKernels : nullptr;
}
#else
const halfbyte::Kernels* halfbyte::avx512_kernels() { return nullptr; }
#endif

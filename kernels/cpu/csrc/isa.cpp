#include "isa.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace halfbyte {

std::vector<const Kernels*> supported_kernels() {
    std::vector<const Kernels*> supported;
    for (const Kernels* kernels : {amx_kernels(), avx512_kernels(), avx512_bw_kernels(), avx_vnni_kernels(),
                                   avx2_kernels(), i8mm_kernels(), neon_kernels(), portable_kernels()})
        if (kernels) supported.push_back(kernels);
    return supported;
}

Reading best_reading([[maybe_unused]] const Kernels& kernels) {
#ifdef __x86_64__
    unsigned signature, b, c, d;
    if (&kernels == avx512_kernels() && __builtin_cpu_is("amd") && __get_cpuid(1, &signature, &b, &c, &d)) {
        const unsigned family = (signature >> 8 & 0xF) + (signature >> 20 & 0xFF), zen4 = 0x19;
        return {true, family == zen4};
    }
    if (__builtin_cpu_is("intel")) return {false, false, true};
#endif
    return {};
}

}  // namespace halfbyte

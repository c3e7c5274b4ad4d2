#include "isa.h"

namespace halfbyte {

std::vector<const Kernels*> supported_kernels() {
    std::vector<const Kernels*> supported;
    for (const Kernels* kernels : {avx512_kernels(), avx2_kernels(), neon_kernels(), portable_kernels()})
        if (kernels) supported.push_back(kernels);
    return supported;
}

bool prefers_one_stream([[maybe_unused]] const Kernels& kernels) {
#ifdef __x86_64__
    return &kernels == avx512_kernels() && __builtin_cpu_is("amd");
#else
    return false;
#endif
}

}  // namespace halfbyte

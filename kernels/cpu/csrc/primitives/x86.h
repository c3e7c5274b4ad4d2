// What the files of x86's instruction sets start with.
#pragma once

#include <cpuid.h>

#include "../isa.h"

#ifdef HALFBYTE_EMULATE_X86
#include HALFBYTE_EMULATE_X86  // the tests' stand-in for the intrinsics, on processors without them
#define BEGIN_X86(features)
#define END_X86
#else
#ifndef __clang__  // GCC 12 warns about its own intrinsics
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#define BEGIN_X86 BEGIN_TARGET
#define END_X86 END_TARGET
#endif

namespace halfbyte::x86 {

#ifdef HALFBYTE_EMULATE_X86
constexpr bool kEmulated = true;
#else
constexpr bool kEmulated = false;
#endif

// Every processor with these two has F16C, which older compilers cannot ask about.
inline bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

inline bool has_avx512() {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512dq");
}

struct Features {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

// A part of CPUID's leaf 7.
inline Features extended_features(unsigned subleaf) {
    Features found;
    __get_cpuid_count(7, subleaf, &found.eax, &found.ebx, &found.ecx, &found.edx);
    return found;
}

}  // namespace halfbyte::x86

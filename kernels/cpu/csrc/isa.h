// The kernel table of each instruction set, and the means to compile one file for it.
#pragma once

#include "types.h"

#define HALFBYTE_PRAGMA(...) _Pragma(#__VA_ARGS__)
#ifdef __clang__
#define BEGIN_TARGET(features) \
    HALFBYTE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET HALFBYTE_PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) HALFBYTE_PRAGMA(GCC push_options) HALFBYTE_PRAGMA(GCC target(features))
#define END_TARGET HALFBYTE_PRAGMA(GCC pop_options)
#endif

namespace halfbyte {

// Each gives null on a processor that lacks its instructions.
const Kernels* amx_kernels();
const Kernels* avx512_kernels();
const Kernels* avx512_bw_kernels();
const Kernels* avx_vnni_kernels();
const Kernels* avx2_kernels();
const Kernels* i8mm_kernels();
const Kernels* neon_kernels();
const Kernels* portable_kernels();

}  // namespace halfbyte

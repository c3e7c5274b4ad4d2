// Any little-endian processor: no intrinsics, only the compiler's 128-bit vectors.
#include "isa.h"

namespace halfbyte::portable {
namespace {

constexpr const char* kName = "portable";
constexpr int kLanes = 4, kHeldVectors = 1, kFloatTileRows = 4, kSumRegisters = 8, kByteBias = 128;
constexpr int kPrefetchBytes = 1024;
constexpr bool kStaggered = false, kShortSums = false, kWords = false;
#define COLUMNS_FOR _Pragma("GCC unroll 1") for
#include "vector/lanes.h"

typedef int16_t Shorts __attribute__((vector_size(16)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(16)));
typedef uint16_t FourHalves __attribute__((vector_size(8)));
typedef uint8_t FourBytes __attribute__((vector_size(4)));

HALFBYTE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
HALFBYTE_INLINE Floats minimum(Floats a, Floats b) { return select(a < b, a, b); }
HALFBYTE_INLINE Floats maximum(Floats a, Floats b) { return select(a > b, a, b); }
HALFBYTE_INLINE float reduce_sum(Floats v) { return (v[0] + v[2]) + (v[1] + v[3]); }
HALFBYTE_INLINE float reduce_max(Floats v) { return std::max({v[0], v[1], v[2], v[3]}); }

HALFBYTE_INLINE Words load_shorts(const uint16_t* from) {
    return __builtin_convertvector(load<FourHalves>(from), Words);
}

// For finite values.
HALFBYTE_INLINE Floats load_halves(const half* from) {
    const Words bits = load_shorts(from);
    const Ints magnitude = Ints(bits & 0x7FFF);
    const Floats value =
        select(magnitude < 0x400, to_floats(magnitude) * 0x1p-24f, Floats((magnitude << 13) + (112 << 23)));
    return Floats(Words(value) | (bits & 0x8000) << 16);
}

HALFBYTE_INLINE Ints load_bytes_as_words(const int8_t* from) {
    typedef int8_t EightBytes __attribute__((vector_size(8)));
    return Ints(__builtin_convertvector(load<EightBytes>(from), Shorts));
}
HALFBYTE_INLINE void store_low_words(void* to, Ints values) {
    store(to, __builtin_convertvector(values, FourHalves));
}
HALFBYTE_INLINE Ints load_bytes(const uint8_t* from) {
    return __builtin_convertvector(load<FourBytes>(from), Ints);
}
HALFBYTE_INLINE Ints load_signed_bytes(const uint8_t* from) { return (load_bytes(from) ^ 128) - 128; }
HALFBYTE_INLINE void store_low_bytes(int8_t* to, Ints values) {
    store(to, __builtin_convertvector(values, FourBytes));
}
HALFBYTE_INLINE Ints splat_word(const int8_t* from) { return load<int32_t>(from) + Ints{}; }

// Sums of two adjacent (code - bias) * input, in 16 bits.
HALFBYTE_INLINE Shorts pair_products(Ints codes, Ints inputs, int16_t bias) {
    const Shorts even = Shorts(UnsignedShorts(codes) & 0xFF) - bias,
                 odd = Shorts(UnsignedShorts(codes) >> 8) - bias;
    return even * (Shorts(UnsignedShorts(inputs) << 8) >> 8) + odd * (Shorts(inputs) >> 8);
}

HALFBYTE_INLINE Ints dot_nibbles(Ints sums, Ints codes, Ints inputs) {
    return Ints(Shorts(sums) + pair_products(codes, inputs, 0));
}
HALFBYTE_INLINE Ints add_halves(Ints sums) { return (Ints(Words(sums) << 16) >> 16) + (sums >> 16); }
HALFBYTE_INLINE Floats scale_nibbles(Ints sums, Ints step) {
    return to_floats(add_halves(sums)) * Floats(step);
}
HALFBYTE_INLINE Ints dot_bytes(Ints sums, Ints codes, Ints inputs) {
    return sums + add_halves(Ints(pair_products(Ints(Words(codes) ^ 0x80808080), inputs, kByteBias)));
}

HALFBYTE_INLINE Ints dot_codes(Ints sums, Ints codes, Ints inputs) { return dot_bytes(sums, codes, inputs); }
HALFBYTE_INLINE Ints widen_sums(Ints sums, Ints) { return sums; }
__attribute__((noinline)) Ints look_up_bytes(Ints table, Ints codes) {
    typedef uint8_t Bytes __attribute__((vector_size(16)));
    const Bytes entries = Bytes(table);
    Bytes bytes = Bytes(codes);
    for (int i = 0; i < 16; ++i) bytes[i] = entries[bytes[i]];
    return Ints(bytes);
}

// Floats, since not every processor multiplies vectors of int32. Their sums have one order.
using WordSums = Floats;
HALFBYTE_INLINE Floats low_words(Ints pairs) { return to_floats(Ints(Words(pairs) << 16) >> 16); }
HALFBYTE_INLINE Floats dot_words(Floats sums, Ints weights, Ints inputs) {
    return sums +
           (low_words(weights) * low_words(inputs) + to_floats(weights >> 16) * to_floats(inputs >> 16));
}
HALFBYTE_INLINE Floats word_totals(Floats sums) { return sums; }

#include "vector/kernels.h"

}  // namespace
}  // namespace halfbyte::portable

const halfbyte::Kernels* halfbyte::portable_kernels() { return &portable::kKernels; }

// The products of integers, where dot_bytes adds four of them in 32 bits. Codes of any width go in as they
// are.

constexpr bool kStaggered = false, kShortSums = false;

HALFBYTE_INLINE Ints dot_nibbles(Ints sums, Ints codes, Ints inputs) {
    return dot_bytes(sums, codes, inputs);
}
HALFBYTE_INLINE Floats scale_nibbles(Ints sums, Ints step) { return to_floats(sums) * Floats(step); }
HALFBYTE_INLINE Ints dot_codes(Ints sums, Ints codes, Ints inputs) { return dot_bytes(sums, codes, inputs); }
HALFBYTE_INLINE Ints widen_sums(Ints sums, Ints) { return sums; }

// The products of integers, on x86 without VNNI. multiply_bytes adds two of them in 16 bits, and
// multiply_shorts two in 32.

constexpr bool kShortSums = true;
typedef uint16_t Shorts __attribute__((vector_size(sizeof(Ints))));

// A block adds 16 products of at most 15 * 127 to each 16-bit half of a lane, which just fits.
HALFBYTE_INLINE Ints dot_nibbles(Ints sums, Ints codes, Ints inputs) {
    return Ints(Shorts(sums) + Shorts(multiply_bytes(codes, inputs)));
}
HALFBYTE_INLINE Ints dot_codes(Ints sums, Ints codes, Ints inputs) {
    return dot_nibbles(sums, codes, inputs);
}

// The instruction that adds the halves also multiplies them, so a step that is a whole number costs nothing.
HALFBYTE_INLINE Ints widen_sums(Ints sums, Ints whole_steps) { return multiply_shorts(sums, whole_steps); }
HALFBYTE_INLINE Floats scale_nibbles(Ints sums, Ints whole_steps) {
    return to_floats(widen_sums(sums, whole_steps));
}

HALFBYTE_INLINE Ints dot_bytes(Ints sums, Ints codes, Ints inputs) {
    return sums + multiply_shorts(multiply_bytes(codes, inputs), Ints{} + 0x10001);
}

using WordSums = Ints;
HALFBYTE_INLINE Ints dot_words(Ints sums, Ints weights, Ints inputs) {
    return pinned(Ints(Words(sums) + Words(multiply_shorts(weights, inputs))));
}
HALFBYTE_INLINE Floats word_totals(Ints sums) { return to_floats(sums); }

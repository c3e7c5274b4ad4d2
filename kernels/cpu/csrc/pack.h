// Repacks weights into the panels of Matrix.
#pragma once

#include "memory.h"
#include "pool.h"
#include "types.h"

namespace halfbyte {

// Nibbles 0 1 2 3 4 5 6 7 become 0 4 1 5 2 6 3 7.
inline uint32_t interleave_nibbles(uint32_t word) {
    uint32_t swapped = (word ^ word >> 8) & 0x0000FF00;
    word ^= swapped | swapped << 8;
    swapped = (word ^ word >> 4) & 0x00F000F0;
    return word ^ (swapped | swapped << 4);
}

// Moves code `Input` of a block, and those after it, from the packed words to their pieces.
template <int Bits, int StoredBits, int Input = 0>
inline void place_codes(const uint32_t (&words)[Bits][kPanel], uint32_t (&lines)[StoredBits][kPanel]) {
    constexpr int word = Input * Bits / 32, shift = Input * Bits % 32;
    constexpr Pieces to = pieces_of(StoredBits, Input / 4);
    for (int n = 0; n < kPanel; ++n) {
        uint32_t code = words[word][n] >> shift;
        if constexpr (shift + Bits > 32) code |= words[word + 1][n] << (32 - shift);
        code &= (1u << Bits) - 1;
        for (int i = 0; i < to.count; ++i) {
            const Piece piece = to.pieces[i];
            lines[piece.line][n] |= (code >> piece.first_bit & ((1u << piece.count) - 1))
                                    << (Input % 4 * 8 + piece.shift);
        }
    }
    if constexpr (Input + 1 < kBlock) place_codes<Bits, StoredBits, Input + 1>(words, lines);
}

template <int Bits>
void store_block(const Matrix& matrix, const uint32_t (&lines)[Bits][kPanel], uint8_t* to) {
    for (int line = 0; line < Bits; ++line)
        for (int half = 0; half < 2; ++half) {
            uint8_t* at = to + line / plane_lines(Bits) * matrix.plane_stride +
                          line % plane_lines(Bits) * kLineBytes + half * matrix.half_stride;
            __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(at) + matrix.block_stride), 1);
            std::memcpy(at, lines[line] + half * kHalfPanel, kLineBytes / 2);
        }
}

// Sets the matrix's data and strides, and gives the bytes that its codes take.
size_t allocate_planes(Matrix& matrix, Arena& arena);

// The tensors of a QuantizedWeight with zero-points, with the outputs padded to whole panels.
struct QuantizedSource {
    const uint32_t* codes;  // [words][outputs]
    const half* scales;     // [groups][outputs]
    const uint8_t* zeros;   // [groups][outputs]
    int bits;
};

// `matrix` arrives with its inputs, panels, gain, group_blocks, order and staggered set.
void pack_quantized(Matrix& matrix, const QuantizedSource& source, Arena& arena, Pool& pool);

// The tensors of a QuantizedWeight with a table. Those that it lacks are null.
struct TablePart {
    int outputs;
    const uint8_t* codes;                   // uint32 [words][outputs]
    const uint8_t *scales, *offsets;        // [records][outputs], of the table's scale type
    const uint8_t *subscales, *suboffsets;  // [groups][outputs]
};

// Weights of one layout that become one matrix. If gated, they are the gates and as many values.
struct TableSource {
    std::vector<TablePart> parts;
    bool gated;
    int bits;
    const int8_t* values;  // 2**bits
};

// `matrix` arrives with its inputs, blocks, gain and reading set, and its table's sizes and scale type.
void pack_table(Matrix& matrix, const TableSource& source, Arena& arena, Pool& pool);

// `source` is [panels * 32][inputs], of half or float.
template <class Value>
void pack_floats(Matrix& matrix, const Value* source, Arena& arena, Pool& pool);

// `source` is [panels * 32][pairs], each of two int16.
void pack_words(Matrix& matrix, const uint32_t* source, Arena& arena, Pool& pool);

}  // namespace halfbyte

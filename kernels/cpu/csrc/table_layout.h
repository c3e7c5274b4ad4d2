// How a matrix with a table is stored: W = scale * (byte + base) + offset, where a code gives the byte.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace halfbyte {

// LONGEST_BLOCK in weight.py: scales are expanded this many inputs at a time.
constexpr int kChunkInputs = 256;
constexpr int kChunkBlocks = kChunkInputs / 32;
constexpr int kSmallestGroup = 16;

// As TABLE_SCALE_TYPES in weight.py.
enum class ScaleType { float16, bfloat16, float8 };

// Some bits of four codes: `count` bits at `shift` in each byte of a stored line, which go to `first_bit`.
struct Piece {
    int line, shift, count, first_bit;
};

struct Pieces {
    int count;
    Piece pieces[3];
};

// A block's 32 codes take as many lines as a code has bits. This gives where codes 4 * quad to 4 * quad + 3
// lie. Most are the low bits of a line, which one instruction unpacks; the rest fill the bits left over.
constexpr Pieces pieces_of(int bits, int quad) {
    if (8 % bits == 0) return {1, {{quad * bits / 8, quad * bits % 8, bits, 0}}};
    if (bits == 3) {
        if (quad < 6) return {1, {{quad / 2, quad % 2 * 3, 3, 0}}};
        return {2, {{quad - 6, 6, 2, 0}, {2, quad, 1, 2}}};
    }
    if (quad < bits) return {1, {{quad, 0, bits, 0}}};
    if (bits == 6) {
        const int first = (quad - 6) * 3;
        return {3, {{first, 6, 2, 0}, {first + 1, 6, 2, 2}, {first + 2, 6, 2, 4}}};
    }
    if (quad < 7) return {2, {{quad - 5, 5, 3, 0}, {quad - 2, 5, 2, 3}}};
    return {3, {{2, 5, 3, 0}, {3, 7, 1, 3}, {4, 7, 1, 4}}};
}

// The lines of a block are spread over planes, as Matrix describes.
constexpr int plane_lines(int bits) { return bits == 8 ? 2 : 1; }

struct Table {
    bool looked_up;     // a byte is bytes[code], and otherwise the code
    uint8_t bytes[16];  // each value less the lowest
    int lowest, highest;

    // In one stream (see Reading), all of a matrix lies in the order that it is read: for each chunk its
    // levels, and then its blocks, in which the planes take turns. Otherwise the levels and each plane lie
    // apart.
    size_t chunk_stride;  // of the codes, in bytes
    int short_chunk;      // the number that a last chunk has if it is short
    size_t shortfall;     // how much earlier its codes start, since it has fewer levels

    // A panel's levels are a record for each `block_groups` groups, of the parts that the matrix has:
    //   scales [32 outputs], offsets [32], int8 subscales [block_groups][32], suboffsets [block_groups][32]
    int group_size, block_groups;
    ScaleType scale_type;
    bool subscales, offsets, suboffsets;
    bool paired;  // each suboffset is the high nibble of its subscale's byte
    uint8_t* levels;
    size_t panel_level_stride, chunk_level_stride;
    size_t block_level_bytes;  // a block's share of its panel's levels

    size_t scale_bytes() const { return scale_type == ScaleType::float8 ? 1 : 2; }
    // For one output.
    size_t record_bytes() const {
        return scale_bytes() * (1 + offsets) + size_t(block_groups) * (subscales + suboffsets - paired);
    }
};

}  // namespace halfbyte

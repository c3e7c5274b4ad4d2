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

// Sets the matrix's data and strides, and gives the bytes that its codes take.
size_t allocate_planes(Matrix& matrix, int bits, Arena& arena);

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

// `matrix` arrives with its inputs, gain and reading set, and its table's sizes and scale type.
void pack_table(Matrix& matrix, const TableSource& source, Arena& arena, Pool& pool);

// `source` is [panels * 32][inputs], of half or float.
template <class Value>
void pack_floats(Matrix& matrix, const Value* source, Arena& arena, Pool& pool);

// `source` is [panels * 32][pairs], each of two int16.
void pack_words(Matrix& matrix, const uint32_t* source, Arena& arena, Pool& pool);

}  // namespace halfbyte

// Repacks weights into the panels of Matrix.
#pragma once

#include "memory.h"
#include "pool.h"
#include "types.h"

namespace halfbyte {

// QuantizedWeight's tensors, with the outputs padded to whole panels.
struct QuantizedSource {
    const uint32_t* codes;  // [words][outputs]
    const half* scales;     // [groups][outputs]
    const uint8_t* zeros;   // [groups][outputs]
    int bits;
};

// `matrix` arrives with its inputs, panels, gain, group_blocks, order and staggered set.
void pack_quantized(Matrix& matrix, const QuantizedSource& source, Arena& arena, Pool& pool);

// The tensors of a QuantizedWeight with a table, likewise. Those that it lacks are null.
struct TableSource {
    const uint32_t* codes;                  // [words][outputs]
    const uint8_t *scales, *offsets;        // [records][outputs], of the table's scale type
    const uint8_t *subscales, *suboffsets;  // [groups][outputs]
    int bits;
    const int8_t* values;  // 2**bits
};

// `matrix` arrives with its inputs, panels and gain set, and its table's sizes and scale type.
void pack_table(Matrix& matrix, const TableSource& source, Arena& arena, Pool& pool);

// `source` is [panels * 32][inputs], of half or float.
template <class Value>
void pack_floats(Matrix& matrix, const Value* source, Arena& arena, Pool& pool);

}  // namespace halfbyte

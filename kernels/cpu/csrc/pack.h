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

// `source` is [panels * 32][inputs].
void pack_halves(Matrix& matrix, const half* source, Arena& arena, Pool& pool);

}  // namespace halfbyte

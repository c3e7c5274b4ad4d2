// Every kernel, compiled for the instruction set of the file that includes this. That file provides:
//
//   kName            as HALFBYTE_CPU_ISA spells it
//   kHeldVectors     vectors of outputs whose codes for a block, eight registers each, are held at once
//   kStaggered       see InputBlock in kernel_rows.h; it needs 8 lanes
//   kShortSums       products are summed in 16 bits first
//   kPrefetchBytes   how far ahead each plane is fetched
//   kFloatTileRows   rows of a tile of 16-bit weights
//   kSumRegisters    vectors of sums that such a tile may hold
//   dot_nibbles      adds, in each lane, four codes below 16 times four int8; good for one block
//   scale_nibbles    turns such a sum into floats, times the block's step
//   dot_bytes        adds, in int32, four (code - kByteBias) times four int8
//   minimum, maximum, which pass on a NaN second argument
//   multiply_add, reduce_sum, reduce_max, load_halves, store_halves, load_bytes, store_low_bytes, splat_word

#include "vector_math.h"
// The rest build on each other in this order.
#include "kernel_rows.h"
#include "kernel_codes.h"
#include "kernel_halves.h"
#include "kernel_linear.h"
#include "kernel_attention.h"

constexpr Kernels kKernels{kName,        kStaggered,  sizeof(InputBlock),
                           normalize,    prepare_row, multiply_panel,
                           append_token, attend,      finish_tile};

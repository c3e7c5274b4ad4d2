// Every kernel, compiled for the instruction set of the file that includes this. That file provides:
//
//   kName            as HALFBYTE_CPU_ISA spells it
//   kHeldVectors     vectors of outputs whose codes for a block, eight registers each, are held at once
//   kStaggered       see InputBlock in rows.h; it needs 8 lanes
//   kShortSums       products are summed in 16 bits first
//   kWords           words are multiplied faster than floats
//   kPrefetchBytes   how far ahead each plane is fetched
//   kFloatTileRows   rows of a tile of 16-bit weights
//   kSumRegisters    vectors of sums that such a tile may hold
//   dot_nibbles      adds, in each lane, four codes below 16 times four int8; good for one block
//   scale_nibbles    turns such a sum into floats, times the block's step
//   dot_bytes        adds, in int32, four bytes times four int8; the bytes are signed if there is a kByteBias
//   dot_codes        the same, as fast as it can be done; with kShortSums the sums wrap around in 16 bits
//   dot_words        adds to WordSums, in each lane, two int16 times two int16; word_totals makes them floats
//   widen_sums       makes such a sum an int32; with kShortSums, times the block's step
//   look_up_bytes    replaces each byte below 16 with that entry of a table, which repeats every 16 bytes
//   minimum, maximum, which pass on a NaN second argument
//   multiply_add, reduce_sum, reduce_max, load_halves, load_shorts, load_bytes, load_signed_bytes,
//   load_bytes_as_words, store_low_bytes, store_low_words, splat_word
//
// primitives/ has what several instruction sets share.

// These build on each other in this order.
#include "products.h"
#include "table_bands.h"
#include "floats.h"
#include "words.h"
#include "low_rank.h"
#include "linear.h"
#include "pointwise.h"
#include "kv_pages.h"
#include "pair_products.h"
#include "attention.h"
#include "encoder_attention.h"
#include "routing.h"
#include "recurrent.h"
#include "grid_search.h"

constexpr Kernels kKernels{
    kName,        kStaggered,  kWords,      kBands,           sizeof(InputBlock), sizeof(TableInputs),
    normalize,    prepare_row, copy_row,    multiply_panels,  reduce_ranks,       read_row,
    append_token, attend,      finish_tile, attend_both_ways, add_scaled,         scale,
    multiply,     route,       convolve,    delta_rule,       search_grids};

// The data that the program and the kernels of every instruction set share.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <vector>

#include "table_layout.h"

namespace halfbyte {

using half = uint16_t;  // the bits of an IEEE binary16

constexpr int kPanel = 32;          // outputs that are stored and computed together
constexpr int kBlock = 32;          // inputs that share one activation scale
constexpr int kTileRows = 64;       // the most rows that are multiplied in one pass over a panel
constexpr int kTableTileRows = 96;  // the same, for a matrix with a table or of words
constexpr int kMostTileRows = std::max(kTileRows, kTableTileRows);
// See vector/table_bands.h. With lower tiles, many threads need every panel as a task of its own.
constexpr int kBandPanels = 2, kFewestBandedRows = 25;
constexpr int kPageTokens = 32;        // PAGE_TOKENS in batch.py; a page of keys is one panel
constexpr int kSegmentTokens = 256;    // attention takes a softmax of each segment, then merges them in order
constexpr int kPairLine = 2 * kPanel;  // codes of a panel's two inputs
constexpr int kLineBytes = 4 * kPanel;
constexpr int kMaxHeadDim = 512;
constexpr int kQueryStride = kMaxHeadDim / 2 + 48;  // floats in a row of a query's words, or of its scores
constexpr int kDeltaRows = 16;          // tokens that pass by one panel of the delta rule's state at a time
constexpr int kConvolvedColumns = 512;  // in one task
constexpr int kCacheLine = 64;

constexpr size_t ceil_div(size_t count, size_t step) { return (count + step - 1) / step; }
constexpr size_t round_up(size_t count, size_t step) { return ceil_div(count, step) * step; }

// Nibbles, which are codes of up to 4 bits, and bytes have zero-points. Words are int16, with a step for each
// output.
enum class Coding { nibbles, bytes, table, halves, floats, words };

// One group of one panel.
struct GroupHeader {
    half scales[kPanel];
    uint8_t zeros[kPanel];
};

// How weights are best read from memory. It changes no result.
struct Reading {
    // A matrix with a table is one stream and not several, which gains 5 to 12% on Zen 5.
    bool one_stream = false;
    // Decode fetches only kNearBytes ahead. On Zen 4 that gains 15 to 20%: a fetch beyond the reach of the
    // processor's own prefetcher holds one of a few buffers for all of memory's latency.
    bool fetch_near = false;
    // Each half of a panel has planes of its own, for codes of up to 4 bits. On Ice Lake, twice the streams
    // gain about 10%.
    bool halved = false;
};
constexpr int kNearBytes = 384;

struct Matrix;
struct RowTile;

// A matrix instruction's way to totals[rows][32], for a matrix of codes. It changes no result.
struct MatrixUnit {
    int fewest_rows = std::numeric_limits<int>::max();
    void (*multiply)(const Matrix&, int panel, const RowTile&, void* scratch, float* totals) = nullptr;
};

// A weight matrix as panels of 32 outputs. Halves and floats are [panels][inputs][32 outputs], and words
// [panels][pairs of inputs][32 outputs][2].
//
// Codes are in lines of [32 outputs][4 bytes], so that no sum ever crosses lanes, and pieces_of in
// table_layout.h says where in a block's lines each code lies. Each of those lines, or each two for bytes, is
// in a plane of its own, which is [panels][blocks][lines]. A thread that works through consecutive panels
// thus reads several long streams, which memory serves faster than one.
//
// In a staggered matrix, each block of output n is first rotated to start at input 4 * (n % 8). See
// InputBlock in vector/rows.h. A matrix with a table is never staggered.
struct Matrix {
    Coding coding;
    int bits = 0;  // of a stored code: 2 to 6, or 8
    bool staggered = false;
    bool banded = false;  // a tall tile passes by it in bands
    Reading reading;
    MatrixUnit unit;
    int inputs = 0;
    int panels = 0;
    int blocks = 0;
    std::vector<int32_t> group_blocks;  // each group is padded to whole blocks
    std::vector<int32_t> order;         // [blocks * 32] inputs, with `inputs` as padding; empty if in order
    float gain = 1;                     // a power of two, which keeps the stored halves in range
    GroupHeader* headers = nullptr;     // [panels][groups]
    std::vector<float> steps;           // [panels * 32], for words
    Table table{};
    uint8_t* data = nullptr;
    size_t panel_stride = 0, plane_stride = 0, block_stride = 0;
    size_t half_stride = kLineBytes / 2;  // from a line's first 16 outputs to the rest
    size_t bytes = 0;

    bool is_float() const { return coding == Coding::halves || coding == Coding::floats; }
    bool has_tall_tiles() const { return coding == Coding::table || coding == Coding::words; }
    bool has_bands(int rows) const { return banded && rows >= kFewestBandedRows; }
    int task_panels(int rows) const { return has_bands(rows) ? kBandPanels : 1; }
    int groups() const { return int(group_blocks.size()); }  // with zero-points
    int pairs() const { return (inputs + 1) / 2; }
    // See RowTile.
    int row_floats() const {
        return is_float() ? inputs : (coding == Coding::words ? pairs() : groups()) + 1;
    }
    uint8_t* panel(int index) const { return data + index * panel_stride; }
    // These two are for a matrix with a table.
    uint8_t* block_codes(int index, unsigned block) const {
        const int chunk = block / kChunkBlocks;
        return panel(index) + chunk * table.chunk_stride + block % kChunkBlocks * block_stride -
               (chunk == table.short_chunk ? table.shortfall : 0);
    }
    uint8_t* chunk_levels(int index, int chunk) const {
        return table.levels + index * table.panel_level_stride + chunk * table.chunk_level_stride;
    }
    GroupHeader* panel_headers(int index) const { return headers + size_t(index) * groups(); }
};

constexpr int kRankGroup = 4;           // ranks of an adapter that are stored and summed together
constexpr int kHalfPanel = kPanel / 2;  // outputs that read the same ranks

// What an adapter adds to a product's sums: x times A, and that times B. See JoinedUpdate in adapter.py.
struct LowRank {
    int ranks = 0;  // of A, in whole groups; 0 if the adapter leaves the product alone
    int window = 0;
    int blocks = 0;  // of inputs
    float gain = 1;
    const half* a = nullptr;          // [groups of ranks][blocks][kRankGroup][32 inputs]
    const half* b = nullptr;          // [panels][window][32 outputs]
    const int32_t* firsts = nullptr;  // [panels][2], the first rank that each half reads
};

struct RowUpdate {
    const LowRank* low_rank;  // null if the row has none
    float* reduced;           // [ranks], the row times A
};

// Consecutive rows of a linear's input, ready to multiply.
struct RowTile {
    int first_row, rows;
    void* blocks;  // [blocks][rows] of the instruction set's InputBlock, or TableInputs as in TableRow
    // [rows][float_stride]: the values; or the pairs of words, or the sum of each of groups(), then the unit
    float* floats;
    size_t float_stride;
    const RowUpdate* updates = nullptr;  // [rows], if any row has one
};

struct Buffer {
    float* data;
    int width;

    float* row(int index) const { return data + size_t(index) * width; }
};

struct Norm {
    std::vector<float> weight;  // empty: no norm
    std::vector<float> bias;    // may be empty
    bool centered = false;      // LayerNorm, not RMSNorm
    float eps = 0;
};

// The last two are the factors of an expert with a limit. A gated `limited_gate` has both.
enum class Activation { none, relu, gelu, gelu_tanh, silu, limited_gate, limited_up };
enum class Combine { store, add, multiply };  // what the result does to the output buffer

// A matrix, and what becomes of its sums.
struct Product {
    const Matrix* matrix;
    int columns;
    std::vector<float> bias;  // [panels * 32], or empty
    Activation activation;
    bool gated;  // a panel is 16 gates, then the 16 values that they multiply
    Combine combine;
    float limit = 0;

    int panel_outputs() const { return gated ? kPanel / 2 : kPanel; }
};

// As in ops.py.
struct Routing {
    int experts, chosen, groups, chosen_groups;
    bool sigmoid, normalize;
    float scale;
    std::vector<float> bias, expert_scales;  // each may be empty
};

struct Choice {
    int expert;
    float weight;
};

// A stretch is the segments that one task attends to at least, and that are merged with each other first.
// The early ones are short, so that a short context has enough tasks.
constexpr int kShortStretches = 8, kStretchSegments = 4;
constexpr int first_segment_of(int stretch) {
    return stretch + std::max(0, stretch - kShortStretches) * (kStretchSegments - 1);
}
constexpr int stretch_of(int position) {
    const int segment = position / kSegmentTokens;
    return std::min(segment, kShortStretches) + std::max(0, segment - kShortStretches) / kStretchSegments;
}

// One KV head's part of a page, in int8 or int16. A token's key and its value each have a bfloat16 step.
template <class Code>
struct HeadPage {
    uint16_t *key_steps, *value_steps;  // [32 tokens]
    Code* keys;                         // [pairs of dimensions][32 tokens][2]
    Code* values;                       // [panels of dimensions][16 pairs of tokens][32 dimensions][2]
};

struct Attention {
    Buffer qkv, out;
    int heads, kv_heads, head_dim;
    float scale;
    int window;           // tokens that a query sees
    const float* rotary;  // [positions][cosines, sines][pairs]
    int rotary_pairs;
    bool rotary_interleaved;
    Norm query_norm, key_norm, value_norm;
    float softcap;             // 0 is none
    std::vector<float> sinks;  // one for each head, or none
    float growth_rate;         // see QueryGrowth in ops.py; 0 is none
    int growth_period;
    bool windowed;      // its pages are those of the batch's window table
    int lender;         // the op of the program whose pages it reads, or -1 if it has its own
    int grid_pairs[3];  // by axis; see Rotary in ops.py
    bool both_ways;
    int kv_bits;
    uint8_t* cache = nullptr;  // this op's part of page 0
    size_t page_stride = 0;

    int padded_dim() const { return int(round_up(head_dim, kPanel)); }
    int key_pairs() const { return (head_dim + 1) / 2; }
    int group_heads() const { return heads / kv_heads; }
    size_t head_bytes() const {
        return kPageTokens * (2 * sizeof(uint16_t) + (2 * key_pairs() + padded_dim()) * kv_bits / 8);
    }
    template <class Code>
    HeadPage<Code> page(int number, int head) const {
        auto* steps = reinterpret_cast<uint16_t*>(cache + number * page_stride + head * head_bytes());
        auto* keys = reinterpret_cast<Code*>(steps + 2 * kPageTokens);
        return {steps, steps + kPageTokens, keys, keys + key_pairs() * kPairLine};
    }
    // A query's softmax so far: padded_dim weighted sums, then the power of two that they are
    // relative to, and the sum of weights.
    int state_floats() const { return padded_dim() + 16; }
    int first_seen(int position) const { return std::max(0, position + 1 - window); }
};

// Consecutive tokens of one sequence, with the query heads of one KV head.
struct QueryTile {
    int first_row, tokens, first_position, kv_head;
    const int32_t* pages;
    const int32_t *rotary_positions, *last_seen;  // the batch's, or null

    // The position after the last that one of its tokens sees.
    int seen_end(int token) const {
        return 1 + (last_seen ? last_seen[first_row + token] : first_position + token);
    }
};

struct EncoderAttention {
    Buffer qkv, out;
    int heads, head_dim;
    float scale;

    // A head's keys and values, a panel of scores for each key, and a panel of queries.
    size_t scratch_floats(size_t tokens) const {
        return tokens * (2 * head_dim + kPanel) + head_dim * kPanel;
    }
};

// One head of some consecutive queries, and the rows of their whole sequence.
struct EncoderTile {
    int head, first_query, end_query, first_row, end_row;
};

// One op's part of every slot of recurrent state.
struct States {
    float* first = nullptr;
    size_t stride = 0;

    float* slot(int index) const { return first + index * stride; }
};

// One sequence's rows, for an op with a recurrent state.
struct Span {
    int first_row, end_row;
    int slot;              // holds the state before the first row; -1 if that is zero
    const int32_t* saves;  // by row of the batch, the slot that gets the state after it, or -1
};

struct Convolve {
    Buffer x, out;
    int taps;
    std::vector<float> weight;  // [taps][out.width]
    std::vector<float> bias;    // may be empty
    Activation activation;
    States states{};  // each [taps - 1][out.width], oldest first

    size_t state_floats() const { return size_t(taps - 1) * out.width; }
};

struct DeltaRule {
    Buffer qkv, gates, out;
    int key_heads, value_heads, key_dim, value_dim;
    std::vector<float> decay, decay_bias;
    Norm norm;
    bool cycled;
    States states{};  // each [value_heads][panels of values][padded_keys][32 values]

    int padded_keys() const { return int(round_up(key_dim, 4)); }
    int padded_values() const { return int(round_up(value_dim, kPanel)); }
    size_t head_floats() const { return size_t(padded_keys()) * padded_values(); }
    size_t state_floats() const { return value_heads * head_floats(); }
    // A head's state, then the values, queries and keys of kDeltaRows tokens.
    size_t scratch_floats() const {
        return head_floats() + kDeltaRows * (padded_values() + 2 * padded_keys());
    }
};

// `Trials` and `Found` in grid_search.py say what these are.
struct GridSearch {
    static constexpr int kScratchPerInput = 160;
    int inputs, outputs, grids, entries;
    const float *values, *costs, *spread, *scales, *offsets, *table;
    const float* middles;  // between the table's neighbouring entries
    float *found, *scratch;
};

// One instruction set's kernels. Each call runs on one thread, with scratch memory of its own.
struct Kernels {
    const char* name;
    bool staggered;
    bool words;  // it multiplies them faster than floats
    bool bands;  // it takes a tall tile by a matrix with a table in bands
    size_t input_block_bytes, table_input_bytes;
    void (*normalize)(const Norm&, const float* x, int width, float* out);
    void (*prepare_row)(const Matrix&, const Norm&, const float* x, const RowTile&, int row, void* scratch);
    // Copies a tile of one row into a row of another.
    void (*copy_row)(const Matrix&, const RowTile& from, const RowTile& to, int row);
    // Multiplies `count` panels, or those of them that there are: at most kBandPanels.
    void (*multiply_panels)(const Product&, int first, int count, const RowTile&, Buffer out, void* scratch);
    // Fills in some of an update's `reduced`, from x and the zeros that pad it to whole blocks.
    void (*reduce_ranks)(const RowUpdate&, const float* x, int first_rank, int end_rank);
    void (*read_row)(const Matrix&, int output, float* out);
    void (*append_token)(const Attention&, const QueryTile&, int token);
    // Leaves the states of the tile's queries, over the given stretches, in `states`.
    void (*attend)(const Attention&, const QueryTile&, int first_stretch, int end_stretch, float* states,
                   void* scratch);
    // Merges `parts` consecutive sets of states and writes the tile's output.
    void (*finish_tile)(const Attention&, const QueryTile&, float* states, int parts);
    void (*attend_both_ways)(const EncoderAttention&, const EncoderTile&, void* scratch);
    void (*add_scaled)(const float* x, float factor, int count, float* out);
    void (*scale)(float factor, float cap, int count, float* out);  // a cap of 0 is none
    // `by` is one value unless it is `wide`.
    void (*multiply)(const float* by, bool wide, bool sigmoid, int count, float* out);
    // Writes `chosen` choices, best first.
    void (*route)(const Routing&, const float* logits, Choice* choices, void* scratch);
    void (*convolve)(const Convolve&, const Span&, int first_column, void* scratch);
    void (*delta_rule)(const DeltaRule&, const Span&, int head, void* scratch);
    void (*search_grids)(const GridSearch&);
    MatrixUnit unit{};

    Kernels with_unit(const char* own_name, MatrixUnit own_unit) const {
        Kernels copy = *this;
        copy.name = own_name, copy.unit = own_unit, copy.bands = false;
        return copy;
    }
};

// The kernels that this processor can run, fastest first.
std::vector<const Kernels*> supported_kernels();

// The way of reading that this processor's memory serves these kernels fastest.
Reading best_reading(const Kernels&);

}  // namespace halfbyte

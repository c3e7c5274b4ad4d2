// The data that the program and the kernels of every instruction set share.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "table_layout.h"

namespace halfbyte {

using half = uint16_t;  // the bits of an IEEE binary16

constexpr int kPanel = 32;           // outputs that are stored and computed together
constexpr int kBlock = 32;           // inputs that share one activation scale
constexpr int kTileRows = 64;        // the most rows that are multiplied in one pass over a panel
constexpr int kTableTileRows = 96;   // the same, for a matrix with a table
constexpr int kPageTokens = 32;      // PAGE_TOKENS in batch.py; a page of keys is one panel
constexpr int kSegmentTokens = 256;  // attention takes a softmax of each segment, then merges them in order
constexpr int kPlanes = 4;
constexpr int kLineBytes = 4 * kPanel;
constexpr int kMaxHeadDim = 512;
constexpr int kCacheLine = 64;

constexpr size_t ceil_div(size_t count, size_t step) { return (count + step - 1) / step; }
constexpr size_t round_up(size_t count, size_t step) { return ceil_div(count, step) * step; }

// Nibbles and bytes have zero-points.
enum class Coding { nibbles, bytes, table, halves, floats };

// One group of one panel.
struct GroupHeader {
    half scales[kPanel];
    uint8_t zeros[kPanel];
};

// A weight matrix as panels of 32 outputs. Halves and floats are [panels][inputs][32 outputs].
//
// Codes are in lines of [32 outputs][4 bytes], so that no sum ever crosses lanes. Inputs 8p to 8p + 7 of
// every block lie in plane p, which is [panels][blocks][lines]:
//   nibbles  one line; byte b has input b of the eight in its low nibble, and 4 + b in its high one
//   bytes    two lines
// A thread that works through consecutive panels thus reads four long streams, which memory serves faster
// than one.
//
// In a staggered matrix, each block of output n is first rotated to start at input 4 * (n % 8). See
// InputBlock in vector/rows.h. A matrix with a table is never staggered, and table_layout.h has its lines.
struct Matrix {
    Coding coding;
    bool staggered = false;
    int inputs = 0;
    int panels = 0;
    int blocks = 0;
    std::vector<int32_t> group_blocks;  // each group is padded to whole blocks
    std::vector<int32_t> order;         // [blocks * 32] inputs, with `inputs` as padding; empty if in order
    float gain = 1;                     // a power of two, which keeps the stored halves in range
    GroupHeader* headers = nullptr;     // [panels][groups]
    Table table{};
    uint8_t* data = nullptr;
    size_t panel_stride = 0, plane_stride = 0;
    size_t bytes = 0;

    bool is_float() const { return coding == Coding::halves || coding == Coding::floats; }
    int groups() const { return int(group_blocks.size()); }  // with zero-points
    uint8_t* panel(int index) const { return data + index * panel_stride; }
    GroupHeader* panel_headers(int index) const { return headers + size_t(index) * groups(); }
};

// Consecutive rows of a linear's input, ready to multiply.
struct RowTile {
    int first_row, rows;
    void* blocks;  // [blocks][rows] of the instruction set's InputBlock or TableInputs
    float*
        floats;  // [rows][float_stride]: the values, or for codes the sum of each of groups(), then the unit
    size_t float_stride;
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

enum class Activation { none, relu, gelu, gelu_tanh, silu };
enum class Combine { store, add, multiply };  // what the result does to the output buffer

struct Linear {
    Buffer x, out;
    int first_column, columns;  // the part of `out` that this op writes
    const Matrix* matrix;
    Norm norm;
    std::vector<float> bias;  // [panels * 32], or empty
    Activation activation;
    bool gated;  // a panel is 16 gates, then the 16 values that they multiply
    Combine combine;

    int panel_outputs() const { return gated ? kPanel / 2 : kPanel; }
};

struct Attention {
    Buffer qkv, out;
    int heads, kv_heads, head_dim;
    float scale;
    int window;           // tokens that a query sees
    const float* rotary;  // [positions][cosines, sines][pairs]
    int rotary_pairs;
    bool rotary_interleaved;
    Norm query_norm, key_norm;
    float softcap;             // 0 is none
    std::vector<float> sinks;  // one for each head, or none
    half* cache = nullptr;     // this op's part of page 0
    size_t page_stride = 0;

    int padded_dim() const { return int(round_up(head_dim, kPanel)); }
    int group_heads() const { return heads / kv_heads; }
    size_t head_halves() const { return size_t(head_dim + padded_dim()) * kPageTokens; }
    // [head_dim][32 tokens]
    half* keys(int page, int head) const { return cache + page * page_stride + head * head_halves(); }
    // [32 tokens][padded_dim]
    half* values(int page, int head) const { return keys(page, head) + head_dim * kPageTokens; }
    // A query's softmax so far: padded_dim weighted sums, then the largest score and the sum of weights.
    int state_floats() const { return padded_dim() + 16; }
    int first_seen(int position) const { return std::max(0, position + 1 - window); }
};

// Consecutive tokens of one sequence, with the query heads of one KV head.
struct QueryTile {
    int first_row, tokens, first_position, kv_head;
    const int32_t* pages;
};

// One instruction set's kernels. Each call runs on one thread, with scratch memory of its own.
struct Kernels {
    const char* name;
    bool staggered;
    size_t input_block_bytes, table_input_bytes;
    void (*normalize)(const Norm&, const float* x, int width, float* out);
    void (*prepare_row)(const Linear&, const RowTile&, int row, void* scratch);
    void (*multiply_panel)(const Linear&, int panel, const RowTile&, void* scratch);
    void (*read_row)(const Matrix&, int output, float* out);
    void (*append_token)(const Attention&, int row, int position, int page, int kv_head);
    // Leaves the states of the tile's queries, over the given segments, in `states`.
    void (*attend)(const Attention&, const QueryTile&, int first_segment, int end_segment, float* states,
                   void* scratch);
    // Merges `parts` consecutive sets of states and writes the tile's output.
    void (*finish_tile)(const Attention&, const QueryTile&, float* states, int parts);
};

// The kernels that this processor can run, fastest first.
std::vector<const Kernels*> supported_kernels();

// Whether memory serves these kernels one stream faster than several, as it does on Zen 5, by 5 to 12%.
bool prefers_one_stream(const Kernels&);

}  // namespace halfbyte

#include "pack.h"

namespace halfbyte {
namespace {

// ORs one input's codes for a panel's outputs into `line`, at `position` bits.
void gather_input(const uint32_t* codes, size_t outputs, int bits, int input, int position, uint32_t* line) {
    const uint32_t* words = codes + size_t(input) * bits / 32 * outputs;
    const int shift = int(size_t(input) * bits % 32);
    const uint32_t mask = (1u << bits) - 1;
    for (int n = 0; n < kPanel; ++n) line[n] |= (words[n] >> shift & mask) << position;
    if (shift + bits > 32)
        for (int n = 0; n < kPanel; ++n) line[n] |= (words[outputs + n] << (32 - shift) & mask) << position;
}

// Rotates the block of each output n, a string of `Lines` words, by n % 8 eighths of its length.
template <int Lines>
void stagger(uint32_t (&lines)[Lines][kPanel]) {
    uint32_t plain[Lines][kPanel];
    std::memcpy(plain, lines, sizeof plain);
    for (unsigned eighths = 1; eighths < 8; ++eighths) {
        const unsigned words = eighths * Lines / 8, bits = eighths * Lines % 8 * 4;
        for (unsigned line = 0; line < Lines; ++line) {
            const uint32_t *low = plain[(line + words) % Lines], *high = plain[(line + words + 1) % Lines];
            for (int n = eighths; n < kPanel; n += 8)
                lines[line][n] = uint32_t((uint64_t(high[n]) << 32 | low[n]) >> bits);
        }
    }
}

// A block's 32 codes for one output take as many words, and so lines, as a code has bits.
// Codes of 2 and 3 bits are put in order as nibbles.
template <int Bits>
void pack_block(const Matrix& matrix, const QuantizedSource& source, int panel, int block) {
    const size_t outputs = size_t(matrix.panels) * kPanel;
    const uint32_t* codes = source.codes + size_t(panel) * kPanel;
    constexpr int wide = std::max(Bits, 4), per_word = 32 / wide;
    uint32_t words[wide][kPanel] = {};
    if (matrix.order.empty() && Bits == wide) {
        for (int line = 0; line < Bits; ++line)
            std::copy_n(codes + (block * Bits + line) * outputs, kPanel, words[line]);
    } else {
        for (int slot = 0; slot < kBlock; ++slot) {
            const int place = block * kBlock + slot,
                      input = matrix.order.empty() ? place : matrix.order[place];
            if (input < matrix.inputs)
                gather_input(codes, outputs, Bits, input, slot % per_word * wide, words[slot / per_word]);
        }
    }
    if (matrix.staggered) stagger(words);
    uint8_t* to = matrix.panel(panel) + block * matrix.block_stride;
    if constexpr (Bits < 4) {
        uint32_t narrow[Bits][kPanel] = {};
        place_codes(words, narrow);
        return store_block(matrix, narrow, to);
    }
    if constexpr (Bits == 4)
        for (auto& line : words)
            for (uint32_t& word : line) word = interleave_nibbles(word);
    store_block(matrix, words, to);
}

void pack_panel(const Matrix& matrix, const QuantizedSource& source, int panel) {
    const size_t outputs = size_t(matrix.panels) * kPanel, first = size_t(panel) * kPanel;
    GroupHeader* headers = matrix.panel_headers(panel);
    for (int group = 0; group < matrix.groups(); ++group) {
        std::copy_n(source.scales + group * outputs + first, kPanel, headers[group].scales);
        std::copy_n(source.zeros + group * outputs + first, kPanel, headers[group].zeros);
    }
    const auto pack = matrix.bits == 2   ? pack_block<2>
                      : matrix.bits == 3 ? pack_block<3>
                      : matrix.bits == 4 ? pack_block<4>
                                         : pack_block<8>;
    for (int block = 0; block < matrix.blocks; ++block) pack(matrix, source, panel, block);
}

}  // namespace

size_t allocate_planes(Matrix& matrix, Arena& arena) {
    const int bits = matrix.bits, halved = matrix.reading.halved && bits <= 4;
    const size_t planes = bits / plane_lines(bits) << halved;
    matrix.block_stride = kLineBytes * plane_lines(bits) >> halved;
    matrix.panel_stride = matrix.blocks * matrix.block_stride;
    const size_t plane_bytes = matrix.panels * matrix.panel_stride;
    // The extra lines put the planes in different cache sets.
    matrix.plane_stride = round_up(plane_bytes, 4096) + 17 * kCacheLine;
    if (halved) matrix.half_stride = bits * matrix.plane_stride;
    matrix.data = arena.allocate((planes - 1) * matrix.plane_stride + plane_bytes);
    return planes * plane_bytes;
}

void pack_quantized(Matrix& matrix, const QuantizedSource& source, Arena& arena, Pool& pool) {
    matrix.coding = source.bits <= 4 ? Coding::nibbles : Coding::bytes;
    matrix.bits = source.bits;
    const size_t header_bytes = size_t(matrix.panels) * matrix.groups() * sizeof(GroupHeader);
    matrix.headers = reinterpret_cast<GroupHeader*>(arena.allocate(header_bytes));
    matrix.bytes = header_bytes + allocate_planes(matrix, arena);
    pool.for_each(matrix.panels, [&](int panel, int) { pack_panel(matrix, source, panel); });
}

template <class Value>
static void transpose_panels(Matrix& matrix, const Value* source, size_t inputs, Arena& arena, Pool& pool) {
    matrix.panel_stride = inputs * kPanel * sizeof(Value);
    matrix.bytes = matrix.panels * matrix.panel_stride;
    matrix.data = arena.allocate(matrix.bytes);
    pool.for_each(matrix.panels, [&](int panel, int) {
        const Value* from = source + panel * inputs * kPanel;
        Value* to = reinterpret_cast<Value*>(matrix.panel(panel));
        for (size_t start = 0; start < inputs; start += kBlock)
            for (int n = 0; n < kPanel; ++n)
                for (size_t k = start; k < std::min(inputs, start + kBlock); ++k)
                    to[k * kPanel + n] = from[n * inputs + k];
    });
}

void pack_words(Matrix& matrix, const uint32_t* source, Arena& arena, Pool& pool) {
    matrix.coding = Coding::words;
    transpose_panels(matrix, source, matrix.pairs(), arena, pool);
}

template <class Value>
void pack_floats(Matrix& matrix, const Value* source, Arena& arena, Pool& pool) {
    matrix.coding = sizeof(Value) == sizeof(half) ? Coding::halves : Coding::floats;
    transpose_panels(matrix, source, matrix.inputs, arena, pool);
}

template void pack_floats(Matrix&, const half*, Arena&, Pool&);
template void pack_floats(Matrix&, const float*, Arena&, Pool&);

}  // namespace halfbyte

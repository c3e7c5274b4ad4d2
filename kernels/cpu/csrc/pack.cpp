#include "pack.h"

namespace halfbyte {
namespace {

// Nibbles 0 1 2 3 4 5 6 7 become 0 4 1 5 2 6 3 7.
uint32_t interleave_nibbles(uint32_t word) {
    uint32_t swapped = (word ^ word >> 8) & 0x0000FF00;
    word ^= swapped | swapped << 8;
    swapped = (word ^ word >> 4) & 0x00F000F0;
    return word ^ (swapped | swapped << 4);
}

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

// A block's 32 codes for one output take as many words, and so lines, as a stored code has bits.
template <int StoredBits>
void pack_block(const Matrix& matrix, const QuantizedSource& source, int panel, int block) {
    const size_t outputs = size_t(matrix.panels) * kPanel;
    const uint32_t* codes = source.codes + size_t(panel) * kPanel;
    constexpr int per_word = 32 / StoredBits, plane_lines = StoredBits / kPlanes;
    uint32_t lines[StoredBits][kPanel] = {};
    if (matrix.order.empty() && source.bits == StoredBits) {
        for (int line = 0; line < StoredBits; ++line)
            std::copy_n(codes + (block * StoredBits + line) * outputs, kPanel, lines[line]);
    } else {
        for (int slot = 0; slot < kBlock; ++slot) {
            const int place = block * kBlock + slot,
                      input = matrix.order.empty() ? place : matrix.order[place];
            if (input < matrix.inputs)
                gather_input(codes, outputs, source.bits, input, slot % per_word * StoredBits,
                             lines[slot / per_word]);
        }
    }
    if (matrix.staggered) stagger(lines);
    if (StoredBits == 4)
        for (auto& line : lines)
            for (uint32_t& word : line) word = interleave_nibbles(word);
    for (int plane = 0; plane < kPlanes; ++plane)
        std::memcpy(matrix.panel(panel) + plane * matrix.plane_stride + block * plane_lines * kLineBytes,
                    lines[plane * plane_lines], plane_lines * kLineBytes);
}

void pack_panel(const Matrix& matrix, const QuantizedSource& source, int panel) {
    const size_t outputs = size_t(matrix.panels) * kPanel, first = size_t(panel) * kPanel;
    GroupHeader* headers = matrix.panel_headers(panel);
    for (int group = 0; group < matrix.groups(); ++group) {
        std::copy_n(source.scales + group * outputs + first, kPanel, headers[group].scales);
        std::copy_n(source.zeros + group * outputs + first, kPanel, headers[group].zeros);
    }
    const auto pack = matrix.coding == Coding::nibbles ? pack_block<4> : pack_block<8>;
    for (int block = 0; block < matrix.blocks; ++block) pack(matrix, source, panel, block);
}

// For codes of 5 or 6 bits, which lie in pieces.
template <int Bits>
void pack_pieces(const Matrix& matrix, const QuantizedSource& source, int panel, int block) {
    const size_t outputs = size_t(matrix.panels) * kPanel;
    uint32_t words[Bits][kPanel], lines[Bits][kPanel] = {};
    for (int word = 0; word < Bits; ++word)
        std::copy_n(source.codes + (size_t(block) * Bits + word) * outputs + panel * kPanel, kPanel,
                    words[word]);
    for (int quad = 0; quad < kBlock / 4; ++quad) {
        uint32_t codes[kPanel] = {};
        for (int i = 0; i < 4; ++i) gather_input(words[0], kPanel, Bits, 4 * quad + i, 8 * i, codes);
        const Pieces to = pieces_of(Bits, quad);
        for (int i = 0; i < to.count; ++i) {
            const Piece piece = to.pieces[i];
            const uint32_t mask = ((1u << piece.count) - 1) * 0x01010101u;
            for (int n = 0; n < kPanel; ++n)
                lines[piece.line][n] |= (codes[n] >> piece.first_bit & mask) << piece.shift;
        }
    }
    for (int plane = 0; plane < Bits; ++plane)
        std::memcpy(matrix.panel(panel) + plane * matrix.plane_stride + block * kLineBytes, lines[plane],
                    kLineBytes);
}

void pack_record(const Matrix& matrix, const TableSource& source, int panel, int record) {
    const Table& table = matrix.table;
    const size_t outputs = size_t(matrix.panels) * kPanel;
    uint8_t* to = table.levels + panel * table.panel_level_bytes + record * table.record_bytes() * kPanel;
    const auto copy_row = [&](const uint8_t* from, size_t row, size_t size) {
        to = std::copy_n(from + (row * outputs + panel * kPanel) * size, kPanel * size, to);
    };
    for (const uint8_t* floats : {source.scales, source.offsets})
        if (floats) copy_row(floats, record, table.scale_bytes());
    // A short record repeats its last group.
    const int last = matrix.inputs / table.group_size - 1;
    for (const uint8_t* integers : {source.subscales, source.suboffsets})
        for (int i = 0; integers && i < table.block_groups; ++i)
            copy_row(integers, std::min(record * table.block_groups + i, last), 1);
}

void describe_values(Table& table, const int8_t* values, int bits) {
    const int count = 1 << bits;
    table.bits = std::max(bits, 4);
    table.lowest = *std::min_element(values, values + count);
    table.highest = *std::max_element(values, values + count);
    for (int code = 0; bits <= 4 && code < count; ++code) {
        table.bytes[code] = uint8_t(values[code] - table.lowest);
        table.looked_up |= table.bytes[code] != code;
    }
}

// Gives the bytes that the codes take.
size_t allocate_planes(Matrix& matrix, int bits, Arena& arena) {
    const size_t planes = bits / plane_lines(bits);
    matrix.panel_stride = size_t(matrix.blocks) * kLineBytes * plane_lines(bits);
    const size_t plane_bytes = matrix.panels * matrix.panel_stride;
    // The extra lines put the planes in different cache sets.
    matrix.plane_stride = round_up(plane_bytes, 4096) + 17 * kCacheLine;
    matrix.data = arena.allocate((planes - 1) * matrix.plane_stride + plane_bytes);
    return planes * plane_bytes;
}

}  // namespace

void pack_quantized(Matrix& matrix, const QuantizedSource& source, Arena& arena, Pool& pool) {
    matrix.coding = source.bits <= 4 ? Coding::nibbles : Coding::bytes;
    const size_t header_bytes = size_t(matrix.panels) * matrix.groups() * sizeof(GroupHeader);
    matrix.headers = reinterpret_cast<GroupHeader*>(arena.allocate(header_bytes));
    matrix.bytes = header_bytes + allocate_planes(matrix, std::max(source.bits, 4), arena);
    pool.for_each(matrix.panels, [&](int panel, int) { pack_panel(matrix, source, panel); });
}

void pack_table(Matrix& matrix, const TableSource& source, Arena& arena, Pool& pool) {
    Table& table = matrix.table;
    matrix.coding = Coding::table;
    matrix.blocks = matrix.inputs / kBlock;
    describe_values(table, source.values, source.bits);
    table.subscales = source.subscales, table.offsets = source.offsets, table.suboffsets = source.suboffsets;
    const int records = int(ceil_div(matrix.inputs, table.group_size * table.block_groups));
    table.panel_level_bytes = records * table.record_bytes() * kPanel;
    table.levels = arena.allocate(matrix.panels * table.panel_level_bytes);
    matrix.bytes = matrix.panels * table.panel_level_bytes + allocate_planes(matrix, table.bits, arena);

    const QuantizedSource codes{source.codes, nullptr, nullptr, source.bits};
    const auto pack = table.bits == 4   ? pack_block<4>
                      : table.bits == 5 ? pack_pieces<5>
                      : table.bits == 6 ? pack_pieces<6>
                                        : pack_block<8>;
    // Neighbouring panels lie side by side in the source, so a task takes several, a block at a time.
    constexpr int together = 8;
    pool.for_each(int(ceil_div(matrix.panels, together)), [&](int task, int) {
        const int first = task * together, end = std::min(matrix.panels, first + together);
        for (int record = 0; record < records; ++record)
            for (int panel = first; panel < end; ++panel) pack_record(matrix, source, panel, record);
        for (int block = 0; block < matrix.blocks; ++block)
            for (int panel = first; panel < end; ++panel) pack(matrix, codes, panel, block);
    });
}

template <class Value>
void pack_floats(Matrix& matrix, const Value* source, Arena& arena, Pool& pool) {
    const size_t inputs = matrix.inputs;
    matrix.coding = sizeof(Value) == sizeof(half) ? Coding::halves : Coding::floats;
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

template void pack_floats(Matrix&, const half*, Arena&, Pool&);
template void pack_floats(Matrix&, const float*, Arena&, Pool&);

}  // namespace halfbyte

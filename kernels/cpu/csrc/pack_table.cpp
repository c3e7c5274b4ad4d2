// Repacks weights with a table. They are read where they lie, since joining them first would cost a pass over
// the whole model.
#include "pack.h"

namespace halfbyte {
namespace {

// Consecutive outputs of a part, and where they go in a panel.
struct Segment {
    const TablePart* part;
    int first, count, column;
};

using Panel = std::vector<Segment>;

// Parts lie end to end, or if gated in alternating half panels.
std::vector<Panel> place_outputs(const TableSource& source) {
    std::vector<Panel> panels;
    int place = 0;
    for (const TablePart& part : source.parts) {
        if (source.gated) place = &part == &source.parts[0] ? 0 : kPanel / 2;
        for (int first = 0; first < part.outputs;) {
            const int room = source.gated ? kPanel / 2 : kPanel - place % kPanel;
            const int count = std::min(room, part.outputs - first);
            panels.resize(std::max<size_t>(panels.size(), place / kPanel + 1));
            panels[place / kPanel].push_back({&part, first, count, place % kPanel});
            first += count;
            place += source.gated ? kPanel : count;
        }
    }
    return panels;
}

// Copies a panel's share of one row of a tensor, and fetches that of the row `ahead` further on. Outputs that
// no part fills are left as they are.
template <int Size>
void copy_row(const Panel& panel, const uint8_t* TablePart::* tensor, size_t row, size_t ahead, void* to) {
    for (const Segment& segment : panel) {
        const size_t stride = size_t(segment.part->outputs) * Size;
        const uint8_t* from = segment.part->*tensor + row * stride + segment.first * Size;
        uint8_t* column = static_cast<uint8_t*>(to) + segment.column * Size;
        for (int byte = 0; byte < segment.count * Size; byte += kCacheLine)
            __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(from) + ahead * stride + byte));
        if (segment.count == kPanel)  // a constant size needs no call
            std::memcpy(column, from, kPanel * Size);
        else if (segment.count == kPanel / 2)
            std::memcpy(column, from, kPanel / 2 * Size);
        else
            std::memcpy(column, from, segment.count * Size);
    }
}

template <int Bits, int Stored = Bits>
void pack_block(const Matrix& matrix, const Panel& panel, int index, int block) {
    uint32_t words[Bits][kPanel] = {}, lines[Stored][kPanel] = {};
    for (int word = 0; word < Bits; ++word)
        copy_row<4>(panel, &TablePart::codes, size_t(block) * Bits + word, Bits, words[word]);
    if constexpr (Bits == 4 || Bits == 8) {
        for (int line = 0; line < Bits; ++line)
            for (int n = 0; n < kPanel; ++n)
                lines[line][n] = Bits == 4 ? interleave_nibbles(words[line][n]) : words[line][n];
    } else {
        place_codes(words, lines);
    }
    store_block(matrix, lines, matrix.block_codes(index, block));
}

void pack_record(const Matrix& matrix, const Panel& panel, int index, int record) {
    const Table& table = matrix.table;
    const TablePart& part = *panel[0].part;
    const int chunk_records = kChunkInputs / (table.group_size * table.block_groups);
    uint8_t* to = matrix.chunk_levels(index, record / chunk_records) +
                  record % chunk_records * table.record_bytes() * kPanel;
    std::memset(to, 0, table.record_bytes() * kPanel);
    for (const auto floats : {&TablePart::scales, &TablePart::offsets}) {
        if (!(part.*floats)) continue;
        (table.scale_bytes() == 1 ? copy_row<1> : copy_row<2>)(panel, floats, record, 1, to);
        to += table.scale_bytes() * kPanel;
    }
    const int first = record * table.block_groups;
    const int groups = std::min(table.block_groups, matrix.inputs / table.group_size - first);
    for (int i = 0; table.paired && i < groups; ++i, to += kPanel) {
        uint8_t suboffsets[kPanel] = {};
        copy_row<1>(panel, &TablePart::subscales, first + i, groups, to);
        copy_row<1>(panel, &TablePart::suboffsets, first + i, groups, suboffsets);
        for (int n = 0; n < kPanel; ++n) to[n] |= suboffsets[n] << 4;
    }
    if (table.paired) return;
    for (const auto integers : {&TablePart::subscales, &TablePart::suboffsets}) {
        if (!(part.*integers)) continue;
        for (int i = 0; i < groups; ++i) copy_row<1>(panel, integers, first + i, groups, to + i * kPanel);
        to += table.block_groups * kPanel;
    }
}

void describe_values(Table& table, const int8_t* values, int bits) {
    const int count = 1 << bits;
    table.lowest = *std::min_element(values, values + count);
    table.highest = *std::max_element(values, values + count);
    for (int code = 0; bits <= 4 && code < count; ++code) {
        table.bytes[code] = uint8_t(values[code] - table.lowest);
        table.looked_up |= table.bytes[code] != code;
    }
}

// Whether there are subscales and suboffsets, all from 0 to 15.
bool levels_fit_nibbles(const TableSource& source, size_t groups) {
    for (const TablePart& part : source.parts) {
        if (!part.subscales || !part.suboffsets) return false;
        for (size_t group = 0, outputs = part.outputs; group < groups; ++group) {
            uint8_t any = 0;
            for (size_t i = group * outputs; i < (group + 1) * outputs; ++i)
                any |= part.subscales[i] | part.suboffsets[i];
            if (any > 15) return false;
        }
    }
    return true;
}

// Sets the matrix's memory and strides.
void allocate_table(Matrix& matrix, Arena& arena) {
    Table& table = matrix.table;
    const auto level_bytes = [&](int blocks) {
        const size_t bytes =
            ceil_div(blocks * kBlock, table.group_size * table.block_groups) * table.record_bytes() * kPanel;
        return matrix.reading.one_stream ? round_up(bytes, kCacheLine) : bytes;
    };
    const size_t whole = level_bytes(kChunkBlocks), rest = level_bytes(matrix.blocks % kChunkBlocks);
    table.short_chunk = matrix.blocks / kChunkBlocks;
    const size_t panel_levels = table.short_chunk * whole + rest;
    table.block_level_bytes = panel_levels / matrix.blocks;
    if (!matrix.reading.one_stream) {
        table.panel_level_stride = panel_levels, table.chunk_level_stride = whole;
        table.levels = arena.allocate(matrix.panels * panel_levels);
        matrix.bytes = matrix.panels * panel_levels + allocate_planes(matrix, arena);
        table.chunk_stride = kChunkBlocks * matrix.block_stride;
        return;
    }
    matrix.block_stride = matrix.bits * kLineBytes;
    matrix.plane_stride = plane_lines(matrix.bits) * kLineBytes;
    table.panel_level_stride = matrix.panel_stride = panel_levels + matrix.blocks * matrix.block_stride;
    table.chunk_level_stride = table.chunk_stride = kChunkBlocks * matrix.block_stride + whole;
    matrix.bytes = matrix.panels * matrix.panel_stride;
    table.levels = arena.allocate(matrix.bytes);
    const size_t first_levels = table.short_chunk ? whole : rest;
    matrix.data = table.levels + first_levels;
    table.shortfall = first_levels - rest;
}

}  // namespace

void pack_table(Matrix& matrix, const TableSource& source, Arena& arena, Pool& pool) {
    const std::vector<Panel> panels = place_outputs(source);
    matrix.coding = Coding::table;
    matrix.panels = int(panels.size());
    Table& table = matrix.table;
    describe_values(table, source.values, source.bits);
    // No kernel reads 1 bit, or looks up 3.
    const bool widened = source.bits == 1 || (source.bits == 3 && table.looked_up);
    matrix.bits = source.bits + widened;
    table.paired = levels_fit_nibbles(source, matrix.inputs / table.group_size);
    const TablePart& part = source.parts[0];
    table.subscales = part.subscales, table.offsets = part.offsets, table.suboffsets = part.suboffsets;
    const int records = int(ceil_div(matrix.inputs, table.group_size * table.block_groups));
    allocate_table(matrix, arena);

    constexpr decltype(&pack_block<4>) by_bits[] = {pack_block<1, 2>, pack_block<2>, pack_block<3>,
                                                    pack_block<4>,    pack_block<5>, pack_block<6>,
                                                    nullptr,          pack_block<8>};
    const auto pack = widened && source.bits == 3 ? pack_block<3, 4> : by_bits[source.bits - 1];
    // Neighbouring panels lie side by side in the source, so a task takes several, a block at a time.
    constexpr int together = 8;
    pool.for_each(int(ceil_div(matrix.panels, together)), [&](int task, int) {
        const int first = task * together, end = std::min(matrix.panels, first + together);
        for (int record = 0; record < records; ++record)
            for (int panel = first; panel < end; ++panel) pack_record(matrix, panels[panel], panel, record);
        for (int block = 0; block < matrix.blocks; ++block)
            for (int panel = first; panel < end; ++panel) pack(matrix, panels[panel], panel, block);
    });
}

}  // namespace halfbyte

// A tile of rows times one panel of a matrix with a table. A lone row multiplies the codes as it unpacks
// them. For more, a block is unpacked into the cache once, and the rows pass by it. Both add up each output
// in the same order, so a row's result does not depend on the rows beside it.

constexpr bool kHoldsCodes = kHeldVectors > 1;  // there are registers for a block of two vectors

// Adds one block's products to totals[Rows][32], for `Vectors` vectors of outputs. `scales` and `offsets`
// are the block's first group's.
template <Sums Kind, bool Offsets, int Rows, int Vectors>
HALFBYTE_INLINE void add_block(const Ints (*lines)[kBlockLines], const TableInputs* x, const float* scales,
                               const float* offsets, float* totals) {
    constexpr int parts = Kind == Sums::whole ? 1 : 2, part_lines = kBlockLines / parts;
    Ints first_half[Rows][Vectors] = {};
    UNROLLED_FOR (int part = 0; part < parts; ++part) {
        Ints sums[Rows][Vectors];
        UNROLLED_FOR (int line = part * part_lines; line < (part + 1) * part_lines; ++line) {
            Ints codes[Vectors];
            UNROLLED_FOR (int v = 0; v < Vectors; ++v) codes[v] = pinned(lines[v][line]);
            UNROLLED_FOR (int r = 0; r < Rows; ++r) {
                const Ints inputs = splat_word(x[r].codes + 4 * line);
                const Ints start = Offsets ? Ints{} : splat_int(x[r].extras + part);
                UNROLLED_FOR (int v = 0; v < Vectors; ++v)
                    sums[r][v] = pinned(dot_codes(line % part_lines ? sums[r][v] : start, codes[v], inputs));
            }
        }
        const int level = Kind == Sums::groups ? part * kPanel : 0;
        UNROLLED_FOR (int r = 0; r < Rows; ++r) {
            const Ints step = splat_int(&x[r].step);
            UNROLLED_FOR (int v = 0; v < Vectors; ++v) {
                float* to = totals + r * kPanel + v * kLanes;
                const Ints widened = widen_sums(sums[r][v], step) + first_half[r][v];
                if (Kind == Sums::halves && part == 0) {
                    first_half[r][v] = pinned(widened);
                    continue;
                }
                const Floats value = kShortSums ? to_floats(widened) : to_floats(widened) * Floats(step);
                Floats total = load<Floats>(to);
                if constexpr (Offsets)  // first, since they need not wait for the sums
                    UNROLLED_FOR (int i = Kind == Sums::halves ? 0 : part; i <= part; ++i)
                        total = multiply_add(Floats(splat_int(x[r].extras + i)),
                                             load<Floats>(offsets + level + v * kLanes), total);
                total = multiply_add(value, load<Floats>(scales + level + v * kLanes), total);
                store(to, total);
            }
        }
    }
}

template <Sums Kind, bool Offsets>
struct TableProducts {
    static constexpr int kBlockGroups = Kind == Sums::groups ? 2 : 1;
    // Codes that come from the cache are loaded once for as many rows as there are registers for.
    static constexpr int kRows = kShortSums && Kind == Sums::whole ? 6 : kRowsAtOnce;

    template <class Reader>
    struct OneRow {
        // Inlined beside the other readers, it is 4% slower.
        __attribute__((noinline)) static void run(const Matrix& matrix, int panel, const RowTile& tile,
                                                  float* out) {
            const auto* x = static_cast<const TableInputs*>(tile.blocks);
            const int base = TableArithmetic(matrix.table).base;
            const size_t block_stride = matrix.table.block_stride;
            const Reader reader(matrix);
            Fetcher fetcher(matrix, panel, false);
            Levels levels;
            alignas(kCacheLine) float totals[kPanel] = {};
            for (int first = 0; first < matrix.blocks; first += kChunkBlocks) {
                const int blocks = std::min(matrix.blocks - first, kChunkBlocks);
                expand_levels(matrix.table, base, matrix.chunk_levels(panel, first / kChunkBlocks), blocks,
                              levels);
                const uint8_t* codes = matrix.block_codes(panel, first);
                for (int group = 0; group < blocks * kBlockGroups;
                     group += kBlockGroups, codes += block_stride, fetcher.advance(), ++x) {
                    COLUMNS_FOR (int column = 0; column < kPanel; column += kLanes) {
                        Ints lines[1][kBlockLines];
                        fetcher.fetch_codes<Reader::kBits>(column);
                        reader.unpack(codes, column, lines[0]);
                        if (!kHoldsCodes) hide(x);
                        add_block<Kind, Offsets, 1, 1>(lines, x, levels.scales[group] + column,
                                                       levels.offsets[group] + column, totals + column);
                    }
                }
            }
            std::memcpy(out, totals, sizeof totals);
        }
    };

    // Passes the rows by a block, `Rows` at a time, and then the rest.
    template <int Rows>
    static HALFBYTE_INLINE void add_rows(const UnpackedBlock& block, const TableInputs* x, int rows,
                                         const float* scales, const float* offsets, float* totals) {
        if (const int most = rows / Rows * Rows) {
            constexpr int Vectors = 2;
            for (int v = 0; v < kPanelVectors; v += Vectors) {
                Ints held[Vectors][kBlockLines];
                if (kHoldsCodes) std::memcpy(held, block.lines + v, sizeof held);
                const auto* lines = kHoldsCodes ? held : block.lines + v;
                const TableInputs* row = x;
                for (float* to = totals + v * kLanes; row != x + most; row += Rows, to += Rows * kPanel) {
                    if (!kHoldsCodes) hide(lines);
                    hide(row), hide(to);
                    add_block<Kind, Offsets, Rows, Vectors>(lines, row, scales + v * kLanes,
                                                            offsets + v * kLanes, to);
                }
            }
            x += most, totals += most * kPanel, rows -= most;
        }
        if constexpr (Rows > 1)
            if (rows) add_rows<std::min(Rows - 1, kRowsAtOnce)>(block, x, rows, scales, offsets, totals);
    }

    static void run(const Matrix& matrix, int panel, const RowTile& tile, float* totals) {
        const auto* x = static_cast<const TableInputs*>(tile.blocks);
        const int rows = tile.rows;
        if (rows == 1) return with_reader<OneRow>(matrix.table, matrix, panel, tile, totals);
        const int base = TableArithmetic(matrix.table).base;
        Fetcher fetcher(matrix, panel, true);
        Levels levels;
        UnpackedBlock unpacked;
        std::fill_n(totals, rows * kPanel, 0.f);
        for (int block = 0; block < matrix.blocks; ++block, x += rows) {
            const int group = block % kChunkBlocks * kBlockGroups;
            if (group == 0)
                expand_levels(matrix.table, base, matrix.chunk_levels(panel, block / kChunkBlocks),
                              std::min(matrix.blocks - block, kChunkBlocks), levels);
            with_reader<UnpackBlock>(matrix.table, matrix, matrix.block_codes(panel, block), fetcher,
                                     unpacked);
            fetcher.advance();
            add_rows<kRows>(unpacked, x, rows, levels.scales[group], levels.offsets[group], totals);
        }
    }
};

template <Sums Kind>
HALFBYTE_INLINE void multiply_table_by(const Matrix& matrix, int panel, const RowTile& tile, float* totals) {
    (matrix.table.offsets ? TableProducts<Kind, true>::run : TableProducts<Kind, false>::run)(matrix, panel,
                                                                                              tile, totals);
}

// totals[rows][32] = the tile times the panel, each row in its own unit.
void multiply_table(const Matrix& matrix, int panel, const RowTile& tile, float* totals) {
    const Sums sums = TableArithmetic(matrix.table).sums;
    if constexpr (kShortSums)
        if (sums == Sums::halves) return multiply_table_by<Sums::halves>(matrix, panel, tile, totals);
    if (sums == Sums::groups) return multiply_table_by<Sums::groups>(matrix, panel, tile, totals);
    multiply_table_by<Sums::whole>(matrix, panel, tile, totals);
}

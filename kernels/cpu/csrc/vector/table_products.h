// A tile of rows times one panel of a matrix with a table. A lone row multiplies the codes as it unpacks
// them. For more, a block is unpacked into the cache once, and the rows pass by it. Both add up each output
// in the same order, so a row's result does not depend on the rows beside it.

constexpr bool kHoldsCodes = kHeldVectors > 1;  // there are registers for a block of two vectors

template <Sums Kind, bool Offsets>
struct TableProducts {
    static constexpr int kParts = Kind == Sums::whole ? 1 : 2;  // sums of a block
    static constexpr int kBlockGroups = Kind == Sums::groups ? 2 : 1;
    // Rows that pass by two vectors of codes together.
    static constexpr int kRows = (kHoldsCodes ? 8 : kSumRegisters) / 2 / kParts;

    // What multiplies the sums of one block and one vector of outputs.
    struct Factors {
        Floats scales[kBlockGroups], offsets[kBlockGroups];

        HALFBYTE_INLINE void read(const Levels& levels, int first_group, int column) {
            UNROLLED_FOR (int i = 0; i < kBlockGroups; ++i) {
                scales[i] = load<Floats>(levels.scales[first_group + i] + column);
                if (Offsets) offsets[i] = load<Floats>(levels.offsets[first_group + i] + column);
            }
        }
    };

    // Whether sums start from zero and not from kEmptySum. Offsets leave registers for that only to a lone
    // row.
    template <int Vectors>
    static constexpr bool kConverts = Offsets && Vectors > 1;

    template <int Vectors>
    static HALFBYTE_INLINE Ints first_sum(const TableInputs& x, int part) {
        return Offsets ? Ints{} + (kConverts<Vectors> ? 0 : kEmptySum) : splat_int(x.extras + part);
    }

    // Adds the sums of one row and one block to its totals.
    template <int Vectors>
    static HALFBYTE_INLINE void add_sums(const Ints (&sums)[Vectors][kParts], const TableInputs& x,
                                         const Factors* factors, float* totals) {
        const Ints step = splat_int(&x.step);
        Floats input_sums[kParts];
        if constexpr (Offsets)
            UNROLLED_FOR (int part = 0; part < kParts; ++part)
                input_sums[part] = Floats(splat_int(x.extras + part));
        UNROLLED_FOR (int v = 0; v < Vectors; ++v) {
            const Floats* scales = factors[v].scales;
            Floats total = load<Floats>(totals + v * kLanes);
            if constexpr (Offsets)  // first, since they need not wait for the sums
                UNROLLED_FOR (int part = 0; part < kParts; ++part)
                    total = multiply_add(input_sums[part], factors[v].offsets[part % kBlockGroups], total);
            const Ints first = widen_sums(sums[v][0], step), last = widen_sums(sums[v][kParts - 1], step);
            if constexpr (kBands) {
                UNROLLED_FOR (int part = 0; part < kParts; ++part) {
                    const Floats sum = kConverts<Vectors> ? to_floats(sums[v][part]) * Floats(step)
                                                          : multiply_add(Floats(sums[v][part]), Floats(step),
                                                                         Floats(step) * -kRounder);
                    total = multiply_add(sum, scales[part], total);
                }
            } else if constexpr (Kind != Sums::groups) {
                const Floats sum = to_floats(Kind == Sums::halves ? first + last : first);
                total = multiply_add(kShortSums ? sum : sum * Floats(step), scales[0], total);
            } else if constexpr (kShortSums) {
                total = multiply_add(to_floats(last), scales[1],
                                     multiply_add(to_floats(first), scales[0], total));
            } else {
                const Floats sum = multiply_add(to_floats(last), scales[1], to_floats(first) * scales[0]);
                total = multiply_add(sum, Floats(step), total);
            }
            store(totals + v * kLanes, total);
        }
    }

    // Adds one block's products to totals[Rows][32], for `Vectors` vectors of outputs.
    template <int Rows, int Vectors>
    static HALFBYTE_INLINE void add_block(const Ints (*lines)[kBlockLines], const TableInputs* x,
                                          const Factors* factors, float* totals) {
        Ints sums[Rows][Vectors][kParts];
        UNROLLED_FOR (int turn = 0; turn < kBlockLines; ++turn) {
            const int part = turn % kParts, line = part * kBlockLines / kParts + turn / kParts;
            Ints codes[Vectors];
            UNROLLED_FOR (int v = 0; v < Vectors; ++v)
                codes[v] = kHoldsCodes ? lines[v][line] : pinned(lines[v][line]);
            UNROLLED_FOR (int r = 0; r < Rows; ++r) {
                const Ints inputs = splat_word(x[r].codes + 4 * line), start = first_sum<Vectors>(x[r], part);
                UNROLLED_FOR (int v = 0; v < Vectors; ++v)
                    sums[r][v][part] =
                        pinned(dot_codes(turn < kParts ? start : sums[r][v][part], codes[v], inputs));
            }
        }
        UNROLLED_FOR (int r = 0; r < Rows; ++r) add_sums(sums[r], x[r], factors, totals + r * kPanel);
    }

    template <class Reader>
    struct OneRow {
        static void run(const Matrix& matrix, int panel, const RowTile& tile, float* out) {
            const auto* x = static_cast<const TableInputs*>(tile.blocks);
            const int base = TableArithmetic(matrix).base;
            const size_t block_stride = matrix.block_stride;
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
                        reader.fetch(fetcher.codes(), column);
                        reader.unpack(codes, column, lines[0]);
                        if (!kHoldsCodes) hide(x);
                        Factors factors;
                        factors.read(levels, group, column);
                        add_block<1, 1>(lines, x, &factors, totals + column);
                    }
                }
            }
            std::memcpy(out, totals, sizeof totals);
        }
    };

    // Passes the rows by two vectors of a block, `Rows` at a time, and then the rest.
    template <int Rows>
    static HALFBYTE_INLINE void add_rows(const Ints (*lines)[kBlockLines], const TableInputs* x,
                                         const TableInputs* end, const Factors* factors, float* totals) {
        for (; x + Rows <= end; x += Rows, totals += Rows * kPanel) {
            if (!kHoldsCodes) hide(lines), hide(factors);
            hide(x), hide(totals);
            add_block<Rows, 2>(lines, x, factors, totals);
        }
        if constexpr (Rows > 1)
            if (x != end) add_rows<(Rows + 1) / 2>(lines, x, end, factors, totals);
    }

    static HALFBYTE_INLINE void add_unpacked(const UnpackedBlock& block, const TableInputs* x, int rows,
                                             const Levels& levels, int group, float* totals) {
        for (int first = 0; first < kPanelVectors; first += 2) {
            Factors factors[2];
            Ints held[2][kBlockLines];
            UNROLLED_FOR (int v = 0; v < 2; ++v) {
                factors[v].read(levels, group, (first + v) * kLanes);
                if constexpr (kHoldsCodes)
                    UNROLLED_FOR (int line = 0; line < kBlockLines; ++line)
                        held[v][line] = pinned(block.lines[first + v][line]);
            }
            add_rows<kRows>(kHoldsCodes ? held : block.lines + first, x, x + rows, factors,
                            totals + first * kLanes);
        }
    }

    // Calls add(an unpacked block, its inputs, the levels, its first group there) for each block.
    template <class Add>
    static HALFBYTE_INLINE void for_each_block(const Matrix& matrix, int panel, const RowTile& tile,
                                               float* totals, const Add& add) {
        const auto* x = static_cast<const TableInputs*>(tile.blocks);
        const int rows = tile.rows, base = TableArithmetic(matrix).base;
        const size_t block_stride = matrix.block_stride;
        const auto unpack = for_reader<UnpackBlock>(matrix);
        Fetcher fetcher(matrix, panel, true);
        Levels levels;
        UnpackedBlock unpacked;
        std::fill_n(totals, rows * kPanel, 0.f);
        for (int first = 0; first < matrix.blocks; first += kChunkBlocks) {
            const int blocks = std::min(matrix.blocks - first, kChunkBlocks);
            expand_levels(matrix.table, base, matrix.chunk_levels(panel, first / kChunkBlocks), blocks,
                          levels);
            const uint8_t* codes = matrix.block_codes(panel, first);
            for (int block = 0; block < blocks;
                 ++block, codes += block_stride, fetcher.advance(), x += rows) {
                unpack(matrix, codes, fetcher.codes(), unpacked);
                add(unpacked, x, levels, block * kBlockGroups);
            }
        }
    }

    static void run(const Matrix& matrix, int panel, const RowTile& tile, float* totals) {
        const int rows = tile.rows;
        if (rows == 1) return for_reader<OneRow>(matrix)(matrix, panel, tile, totals);
        for_each_block(matrix, panel, tile, totals,
                       [=](const UnpackedBlock& block, const TableInputs* x, const Levels& levels,
                           int group) { add_unpacked(block, x, rows, levels, group, totals); });
    }
};

// Gives Products<the matrix's kind of sums, whether it has offsets>::run.
template <template <Sums, bool> class Products>
HALFBYTE_INLINE auto for_table(const Matrix& matrix) {
    const Table& table = matrix.table;
    const Sums sums = TableArithmetic(matrix).sums;
    if constexpr (kShortSums)
        if (sums == Sums::halves)
            return table.offsets ? Products<Sums::halves, true>::run : Products<Sums::halves, false>::run;
    if (sums == Sums::groups)
        return table.offsets ? Products<Sums::groups, true>::run : Products<Sums::groups, false>::run;
    return table.offsets ? Products<Sums::whole, true>::run : Products<Sums::whole, false>::run;
}

// A tall tile of rows times two panels of a matrix with a table. A chunk of both panels is unpacked into the
// cache, and bands of three rows pass by it with their totals in registers. Unlike holding a block's codes,
// that stores nothing for each block and loads less, and Ice Lake moves only about one whole vector a cycle.
// Each output is added up exactly as in table_products.h.

constexpr int kBandVectors = kBandPanels * kPanelVectors;

struct BandTotals {
    alignas(kCacheLine) float panels[kBandPanels][kMostTileRows * kPanel];

    HALFBYTE_INLINE float* at(int row, int vector) {
        return panels[vector / kPanelVectors] + row * kPanel + vector % kPanelVectors * kLanes;
    }
};

struct UnpackedChunk {
    UnpackedBlock blocks[kChunkBlocks];
    Levels levels;
};

template <class Reader>
struct UnpackChunk {
    static void run(const Matrix& matrix, const uint8_t* codes, int blocks, UnpackedChunk& chunk) {
        const Reader reader(matrix);
        const size_t block_stride = matrix.block_stride;
        for (int block = 0; block < blocks; ++block, codes += block_stride)
            COLUMNS_FOR (int v = 0; v < kPanelVectors; ++v)
                reader.unpack(codes, v * kLanes, chunk.blocks[block].lines[v]);
    }
};

// Fetches a block's codes, and its share of the levels.
template <class Reader>
struct FetchBlock {
    static void run(const Matrix& matrix, int panel, unsigned block) {
        const Reader reader(matrix);
        const auto codes = uintptr_t(matrix.block_codes(panel, block));
        COLUMNS_FOR (int v = 0; v < kPanelVectors; ++v) reader.fetch(codes, v * kLanes);
        const size_t share = matrix.table.block_level_bytes;
        const auto levels = uintptr_t(matrix.chunk_levels(panel, block / kChunkBlocks));
        prefetch(levels + block % kChunkBlocks * share);
        prefetch(levels + block % kChunkBlocks * share + share / 2);
    }
};

template <Sums Kind, bool Offsets>
struct BandProducts {
    static constexpr int kParts = TableProducts<Kind, Offsets>::kParts, kPartLines = kBlockLines / kParts;

    // The band's scales or offsets of one group. Pinned, or the compiler would load them for each row.
    static HALFBYTE_INLINE void read_factors(const UnpackedChunk* chunks, bool offsets, int group,
                                             Floats (&factors)[kBandVectors]) {
        UNROLLED_FOR (int v = 0; v < kBandVectors; ++v) {
            const Levels& levels = chunks[v / kPanelVectors].levels;
            factors[v] = pinned(
                load<Floats>((offsets ? levels.offsets : levels.scales)[group] + v % kPanelVectors * kLanes));
        }
    }

    template <int Rows>
    static HALFBYTE_INLINE void add_block(const UnpackedChunk* chunks, int block, const TableInputs* x,
                                          Floats (&totals)[Rows][kBandVectors]) {
        UNROLLED_FOR (size_t byte = 0; byte < Rows * sizeof *x; byte += kCacheLine)
            prefetch(uintptr_t(x) + kPrefetchBytes + byte);
        Floats factors[kBandVectors];
        if constexpr (Offsets)
            UNROLLED_FOR (int part = 0; part < kParts; ++part) {
                read_factors(chunks, true, block * kParts + part, factors);
                UNROLLED_FOR (int r = 0; r < Rows; ++r)
                    UNROLLED_FOR (int v = 0; v < kBandVectors; ++v)
                        totals[r][v] = pinned(
                            multiply_add(Floats(splat_int(x[r].extras + part)), factors[v], totals[r][v]));
            }
        UNROLLED_FOR (int part = 0; part < kParts; ++part) {
            Ints sums[Rows][kBandVectors];
            UNROLLED_FOR (int turn = 0; turn < kPartLines; ++turn) {
                const int line = part * kPartLines + turn;
                Ints codes[kBandVectors];
                UNROLLED_FOR (int v = 0; v < kBandVectors; ++v)
                    codes[v] = pinned(chunks[v / kPanelVectors].blocks[block].lines[v % kPanelVectors][line]);
                UNROLLED_FOR (int r = 0; r < Rows; ++r) {
                    const Ints inputs = splat_word(x[r].codes + 4 * line);
                    const Ints start = Offsets ? Ints{} + kEmptySum : splat_int(x[r].extras + part);
                    UNROLLED_FOR (int v = 0; v < kBandVectors; ++v)
                        sums[r][v] = pinned(dot_codes(turn ? sums[r][v] : start, codes[v], inputs));
                }
            }
            hide(x);
            read_factors(chunks, false, block * kParts + part, factors);
            UNROLLED_FOR (int r = 0; r < Rows; ++r) {
                const Floats step = Floats(splat_int(&x[r].step));
                const Floats excess = kParts == 1 ? Floats(splat_int(x[r].extras + 1)) : step * -kRounder;
                UNROLLED_FOR (int v = 0; v < kBandVectors; ++v) {
                    const Floats sum = multiply_add(Floats(sums[r][v]), step, excess);
                    totals[r][v] = pinned(multiply_add(sum, factors[v], totals[r][v]));
                }
            }
        }
    }

    // Adds a chunk's products to the totals of `rows` from `first_row` on.
    template <int Rows = kBandRows>
    static HALFBYTE_INLINE void add_band(const UnpackedChunk* chunks, int blocks, const TableInputs* x,
                                         int first_row, int rows, BandTotals& totals) {
        if constexpr (Rows > 1)
            if (rows < Rows) return add_band<Rows - 1>(chunks, blocks, x, first_row, rows, totals);
        Floats held[Rows][kBandVectors];
        UNROLLED_FOR (int r = 0; r < Rows; ++r)
            UNROLLED_FOR (int v = 0; v < kBandVectors; ++v)
                held[r][v] = load<Floats>(totals.at(first_row + r, v));
        for (int block = 0; block < blocks; ++block, x += Rows) add_block(chunks, block, x, held);
        UNROLLED_FOR (int r = 0; r < Rows; ++r)
            UNROLLED_FOR (int v = 0; v < kBandVectors; ++v) store(totals.at(first_row + r, v), held[r][v]);
    }

    static void run(const Matrix& matrix, int first_panel, const RowTile& tile, BandTotals& totals) {
        const int rows = tile.rows, base = TableArithmetic(matrix).base, last_panel = matrix.panels - 1;
        const auto unpack = for_reader<UnpackChunk>(matrix);
        const auto fetch = for_reader<FetchBlock>(matrix);
        UnpackedChunk chunks[kBandPanels];
        for (float* panel : totals.panels) std::fill_n(panel, rows * kPanel, 0.f);
        for (int first = 0; first < matrix.blocks; first += kChunkBlocks) {
            const int blocks = std::min(matrix.blocks - first, kChunkBlocks);
            for (int i = 0; i < kBandPanels; ++i) {
                const int panel = std::min(first_panel + i, last_panel);  // an odd one out is its own partner
                expand_levels(matrix.table, base, matrix.chunk_levels(panel, first / kChunkBlocks), blocks,
                              chunks[i].levels);
                unpack(matrix, matrix.block_codes(panel, first), blocks, chunks[i]);
            }
            // The bands share out the fetching of the next chunk, since a burst would wait for free buffers.
            // After the last comes the first of the next panels, which are usually the thread's next task.
            const bool is_last = first + blocks == matrix.blocks;
            const int next = is_last ? 0 : first + blocks, next_panel = first_panel + is_last * kBandPanels;
            const int fetches = kBandPanels * std::min(matrix.blocks - next, kChunkBlocks);
            const auto* x = static_cast<const TableInputs*>(tile.blocks) + size_t(first) * rows;
            for (int row = 0, fetched = 0; row < rows; row += kBandRows, x += kBandRows * blocks) {
                const int band_rows = std::min(kBandRows, rows - row);
                for (; fetched * rows < fetches * (row + band_rows); ++fetched)
                    fetch(matrix, std::min(next_panel + fetched % kBandPanels, last_panel),
                          next + fetched / kBandPanels);
                add_band(chunks, blocks, x, row, band_rows, totals);
            }
        }
    }
};

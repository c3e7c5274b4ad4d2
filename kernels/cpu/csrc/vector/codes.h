// A tile of rows times one panel of weights with zero-points. A block's codes are unpacked into registers
// once, and the rows pass by them. Each output is summed in the same order whatever the tile's height, so a
// row's result does not depend on the rows beside it.
//
// Codes stay unsigned, as the multiply instructions want; zero-points are taken out once for each group.

constexpr int kRowsAtOnce = 4;  // enough independent sums to hide an instruction's latency

template <int Bits>
struct Nibbles {
    using Reader = CodeReader<Bits, false>;

    static HALFBYTE_INLINE Ints dot(Ints sums, Ints codes, Ints inputs) {
        return dot_nibbles(sums, codes, inputs);
    }
    static HALFBYTE_INLINE Floats scale(Ints sums, Ints step) { return scale_nibbles(sums, step); }
};

struct Bytes {
    using Reader = CodeReader<8, false>;

    static HALFBYTE_INLINE Ints dot(Ints sums, Ints codes, Ints inputs) {
        return dot_bytes(sums, codes, inputs);
    }
    static HALFBYTE_INLINE Floats scale(Ints sums, Ints step) { return to_floats(sums) * Floats(step); }
};

// One block of a few outputs.
template <class Codes>
struct HeldBlock {
    Ints lines[kHeldVectors][kBlockLines];
    Floats scales[kHeldVectors];

    // It also fetches its share of the block at `ahead`.
    HALFBYTE_INLINE HeldBlock(const typename Codes::Reader& reader, const uint8_t* block, uintptr_t ahead,
                              int column, const GroupHeader& header) {
        UNROLLED_FOR (int v = 0; v < kHeldVectors; ++v, column += kLanes) {
            reader.fetch(ahead, column);
            reader.unpack(block, column, lines[v]);
            UNROLLED_FOR (Ints& line : lines[v]) line = pinned(line);
            scales[v] = load_halves(header.scales + column);
        }
    }

    template <int Rows>
    HALFBYTE_INLINE void add_products(const InputBlock* x, float* totals) const {
        if constexpr (Rows > 0) {
            Ints sums[Rows][kHeldVectors] = {};
            UNROLLED_FOR (int line = 0; line < kBlockLines; ++line)
                UNROLLED_FOR (int r = 0; r < Rows; ++r)
                    UNROLLED_FOR (int v = 0; v < kHeldVectors; ++v)
                        sums[r][v] = pinned(Codes::dot(sums[r][v], lines[v][line], x[r].operand(line)));
            UNROLLED_FOR (int r = 0; r < Rows; ++r) {
                const Ints step = splat_word(reinterpret_cast<const int8_t*>(&x[r].step));
                UNROLLED_FOR (int v = 0; v < kHeldVectors; ++v) {
                    float* total = totals + r * kPanel + v * kLanes;
                    store(total,
                          multiply_add(Codes::scale(sums[r][v], step), scales[v], load<Floats>(total)));
                }
            }
        }
    }
};

// totals[Rows][32] = the rows' group sums times offsets[groups][32].
template <int Rows>
HALFBYTE_INLINE void sum_offsets(const float* group_sums, size_t stride, const float* offsets, int groups,
                                 float* totals) {
    Floats sums[Rows][kPanelVectors] = {};
    for (int group = 0; group < groups; ++group, offsets += kPanel)
        UNROLLED_FOR (int r = 0; r < Rows; ++r)
            UNROLLED_FOR (int v = 0; v < kPanelVectors; ++v)
                sums[r][v] = multiply_add(load<Floats>(offsets + v * kLanes),
                                          splat(group_sums[r * stride + group]), sums[r][v]);
    UNROLLED_FOR (int r = 0; r < Rows; ++r)
        UNROLLED_FOR (int v = 0; v < kPanelVectors; ++v) store(totals + r * kPanel + v * kLanes, sums[r][v]);
}

// Sets totals[rows][32] to what the zero-points contribute.
void start_totals(const Matrix& matrix, int panel, const RowTile& tile, float* offsets, float* totals) {
    const GroupHeader* headers = matrix.panel_headers(panel);
    const int groups = matrix.groups(), bias = matrix.coding == Coding::bytes ? kByteBias : 0;
    for (int group = 0; group < groups; ++group) {
        const GroupHeader& header = headers[group];
        UNROLLED_FOR (int column = 0; column < kPanel; column += kLanes)
            store(offsets + group * kPanel + column,
                  load_halves(header.scales + column) * to_floats(bias - load_bytes(header.zeros + column)));
    }
    const size_t stride = tile.float_stride;
    int row = 0;
    for (; row + 2 <= tile.rows; row += 2)
        sum_offsets<2>(tile.floats + row * stride, stride, offsets, groups, totals + row * kPanel);
    if (row < tile.rows)
        sum_offsets<1>(tile.floats + row * stride, stride, offsets, groups, totals + row * kPanel);
}

// Adds the rows times the codes to totals[rows][32]. The tile has `Rest` rows, then some sets of kRowsAtOnce
// if it is `Tall`.
template <class Codes, bool Tall, int Rest = kRowsAtOnce - 1>
__attribute__((noinline)) void add_code_products(const Matrix& matrix, int panel, const RowTile& tile,
                                                 float* totals) {
    if constexpr (Rest > 0)
        if (tile.rows % kRowsAtOnce < Rest)
            return add_code_products<Codes, Tall, Rest - 1>(matrix, panel, tile, totals);
    const size_t block_bytes = matrix.block_stride;
    // Near a panel's end this reaches into the next, which is usually the thread's next task.
    const int distance = Tall ? 2 * kPrefetchBytes : matrix.reading.fetch_near ? kNearBytes : kPrefetchBytes;
    const size_t rows = Tall ? tile.rows : Rest;
    const typename Codes::Reader reader(matrix);
    const GroupHeader* header = matrix.panel_headers(panel);
    const uint8_t* codes = matrix.panel(panel);
    const auto* x = static_cast<const InputBlock*>(tile.blocks);

    const size_t panel_header_bytes = matrix.groups() * sizeof(GroupHeader);
    for (int blocks : matrix.group_blocks) {
        for (; blocks > 0; --blocks, codes += block_bytes, x += rows) {
            COLUMNS_FOR (int column = 0; column < kPanel; column += kHeldVectors * kLanes) {
                const HeldBlock<Codes> held(reader, codes, uintptr_t(codes) + distance, column, *header);
                const InputBlock* row = x;
                float* row_totals = totals + column;
                hide(row);
                hide(row_totals);
                held.template add_products<Rest>(row, row_totals);
                row += Rest, row_totals += Rest * kPanel;
                if constexpr (Tall) {
                    do {
                        held.template add_products<kRowsAtOnce>(row, row_totals);
                        row += kRowsAtOnce, row_totals += kRowsAtOnce * kPanel;
                    } while (row != x + rows);
                }
            }
        }
        prefetch(uintptr_t(header) + panel_header_bytes);
        prefetch(uintptr_t(header) + panel_header_bytes + kCacheLine);
        ++header;
    }
}

// totals[rows][32] = the tile times the panel, each row in its own unit.
template <class Codes>
void multiply_codes(const Matrix& matrix, int panel, const RowTile& tile, void* scratch, float* totals) {
    start_totals(matrix, panel, tile, static_cast<float*>(scratch), totals);
    if (tile.rows < kRowsAtOnce)
        add_code_products<Codes, false>(matrix, panel, tile, totals);
    else
        add_code_products<Codes, true>(matrix, panel, tile, totals);
}

void multiply_nibbles(const Matrix& matrix, int panel, const RowTile& tile, void* scratch, float* totals) {
    const auto multiply = matrix.bits == 4   ? multiply_codes<Nibbles<4>>
                          : matrix.bits == 3 ? multiply_codes<Nibbles<3>>
                                             : multiply_codes<Nibbles<2>>;
    multiply(matrix, panel, tile, scratch, totals);
}

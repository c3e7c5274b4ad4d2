// A tile of rows times one panel of weights with zero-points. A block's codes are unpacked into registers
// once, and the rows pass by them. Each output is summed in the same order whatever the tile's height, so a
// row's result does not depend on the rows beside it.
//
// Codes stay unsigned, as the multiply instructions want; zero-points are taken out once for each group.

constexpr int kBlockLines = kBlock / 4;  // multiplications of four inputs
constexpr int kRowsAtOnce = 4;           // enough independent sums to hide an instruction's latency

struct Nibbles {
    static constexpr int kPlaneLines = 1, kBias = 0;

    static HALFBYTE_INLINE void unpack(const uint8_t* plane, Ints& first, Ints& second) {
        const Words both = pinned(load<Words>(plane));
        first = pinned(Ints(both & 0x0F0F0F0F));
        second = pinned(Ints(both >> 4 & 0x0F0F0F0F));
    }
    static HALFBYTE_INLINE Ints dot(Ints sums, Ints codes, Ints inputs) {
        return dot_nibbles(sums, codes, inputs);
    }
    static HALFBYTE_INLINE Floats scale(Ints sums, Ints step) { return scale_nibbles(sums, step); }
};

struct Bytes {
    static constexpr int kPlaneLines = 2, kBias = kByteBias;

    static HALFBYTE_INLINE void unpack(const uint8_t* plane, Ints& first, Ints& second) {
        first = pinned(load<Ints>(plane));
        second = pinned(load<Ints>(plane + kLineBytes));
    }
    static HALFBYTE_INLINE Ints dot(Ints sums, Ints codes, Ints inputs) {
        return dot_bytes(sums, codes, inputs);
    }
    static HALFBYTE_INLINE Floats scale(Ints sums, Ints step) { return to_floats(sums) * Floats(step); }
};

// One block of a few outputs.
template <class Codes>
struct HeldBlock {
    Ints lines[kBlockLines][kHeldVectors];
    Floats scales[kHeldVectors];

    HALFBYTE_INLINE HeldBlock(const uint8_t* codes, size_t plane_stride, const half* group_scales) {
        UNROLLED_FOR (int v = 0; v < kHeldVectors; ++v) {
            UNROLLED_FOR (int plane = 0; plane < kPlanes; ++plane)
                Codes::unpack(codes + plane * plane_stride + v * sizeof(Ints), lines[2 * plane][v],
                              lines[2 * plane + 1][v]);
            scales[v] = load_halves(group_scales + v * kLanes);
        }
    }

    template <int Rows>
    HALFBYTE_INLINE void add_products(const InputBlock* x, float* totals) const {
        if constexpr (Rows > 0) {
            Ints sums[Rows][kHeldVectors] = {};
            UNROLLED_FOR (int line = 0; line < kBlockLines; ++line)
                UNROLLED_FOR (int r = 0; r < Rows; ++r)
                    UNROLLED_FOR (int v = 0; v < kHeldVectors; ++v)
                        sums[r][v] = pinned(Codes::dot(sums[r][v], lines[line][v], x[r].operand(line)));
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
template <class Codes>
void start_totals(const Matrix& matrix, int panel, const RowTile& tile, float* offsets, float* totals) {
    const GroupHeader* headers = matrix.panel_headers(panel);
    const int groups = matrix.groups();
    for (int group = 0; group < groups; ++group) {
        const GroupHeader& header = headers[group];
        UNROLLED_FOR (int column = 0; column < kPanel; column += kLanes)
            store(offsets + group * kPanel + column,
                  load_halves(header.scales + column) *
                      to_floats(Codes::kBias - load_bytes(header.zeros + column)));
    }
    const size_t stride = tile.float_stride;
    int row = 0;
    for (; row + 2 <= tile.rows; row += 2)
        sum_offsets<2>(tile.floats + row * stride, stride, offsets, groups, totals + row * kPanel);
    if (row < tile.rows)
        sum_offsets<1>(tile.floats + row * stride, stride, offsets, groups, totals + row * kPanel);
}

// Fetches the share of a block that falls to `column`, since a burst of fetches would wait for free buffers.
// Near a panel's end that is the next panel's block, which is usually the thread's next task.
template <int BlockBytes>
HALFBYTE_INLINE void prefetch_share(uintptr_t block, size_t plane_stride, int column) {
    constexpr int column_bytes = kPlanes * BlockBytes / kPanel;
    UNROLLED_FOR (int i = 0; i < kHeldVectors * kLanes * column_bytes; i += kCacheLine) {
        const int byte = column * column_bytes + i;
        prefetch(block + byte / BlockBytes * plane_stride + byte % BlockBytes);
    }
}

// Adds the rows times the codes to totals[rows][32]. The tile has `Rest` rows, then some sets of kRowsAtOnce
// if it is `Tall`.
template <class Codes, bool Tall, int Rest = kRowsAtOnce - 1>
__attribute__((noinline)) void add_code_products(const Matrix& matrix, int panel, const RowTile& tile,
                                                 float* totals) {
    if constexpr (Rest > 0)
        if (tile.rows % kRowsAtOnce < Rest)
            return add_code_products<Codes, Tall, Rest - 1>(matrix, panel, tile, totals);
    constexpr int block_bytes = Codes::kPlaneLines * kLineBytes;
    const int distance = Tall ? 2 * kPrefetchBytes : matrix.reading.fetch_near ? kNearBytes : kPrefetchBytes;
    const size_t plane_stride = matrix.plane_stride, rows = Tall ? tile.rows : Rest;
    const GroupHeader* header = matrix.panel_headers(panel);
    const uint8_t* codes = matrix.panel(panel);
    const auto* x = static_cast<const InputBlock*>(tile.blocks);

    const size_t panel_header_bytes = matrix.groups() * sizeof(GroupHeader);
    for (int blocks : matrix.group_blocks) {
        for (; blocks > 0; --blocks, codes += block_bytes, x += rows) {
            UNROLLED_FOR (int column = 0; column < kPanel; column += kHeldVectors * kLanes) {
                prefetch_share<block_bytes>(uintptr_t(codes) + distance, plane_stride, column);
                const HeldBlock<Codes> held(codes + 4 * column, plane_stride, header->scales + column);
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
    start_totals<Codes>(matrix, panel, tile, static_cast<float*>(scratch), totals);
    if (tile.rows < kRowsAtOnce)
        add_code_products<Codes, false>(matrix, panel, tile, totals);
    else
        add_code_products<Codes, true>(matrix, panel, tile, totals);
}

// An adapter's two thin products. Each takes one row at a time, so no sum depends on the row's company.

constexpr int kAdapterAheadBytes = 1024;

void reduce_ranks(const RowUpdate& update, const float* x, int first_rank, int end_rank) {
    const LowRank& own = *update.low_rank;
    const half* weights = own.a + size_t(first_rank) * own.blocks * kBlock;
    for (int rank = first_rank; rank < end_rank; rank += kRankGroup) {
        Floats sums[kRankGroup][2] = {};  // two for each, so that a sum does not wait for the one before
        for (int block = 0; block < own.blocks; ++block)
            UNROLLED_FOR (int r = 0; r < kRankGroup; ++r, weights += kBlock) {
                prefetch(uintptr_t(weights) + kAdapterAheadBytes);
                UNROLLED_FOR (int v = 0; v < kBlock / kLanes; ++v)
                    sums[r][v % 2] = multiply_add(load<Floats>(x + block * kBlock + v * kLanes),
                                                  load_halves(weights + v * kLanes), sums[r][v % 2]);
            }
        UNROLLED_FOR (int r = 0; r < kRankGroup; ++r)
            update.reduced[rank + r] = reduce_sum(sums[r][0] + sums[r][1]) * own.gain;
    }
}

// Starts to fetch what add_updates will read.
HALFBYTE_INLINE void fetch_updates(int panel, const RowTile& tile) {
    const LowRank* previous = nullptr;
    for (int row = 0; row < tile.rows; ++row) {
        const LowRank* own = tile.updates[row].low_rank;
        if (!own || own == previous) continue;
        previous = own;
        const half* weights = own->b + size_t(panel) * own->window * kPanel;
        for (int rank = 0; rank < own->window; ++rank) prefetch(uintptr_t(weights + rank * kPanel));
    }
}

// Adds to totals[rows][32].
void add_updates(int panel, const RowTile& tile, float* totals) {
    for (int row = 0; row < tile.rows; ++row, totals += kPanel) {
        const auto [own, reduced] = tile.updates[row];
        if (!own) continue;
        const float* halves[] = {reduced + own->firsts[2 * panel], reduced + own->firsts[2 * panel + 1]};
        const half* weights = own->b + size_t(panel) * own->window * kPanel;
        Floats sums[kPanelVectors] = {};
        for (int rank = 0; rank < own->window; ++rank, weights += kPanel)
            UNROLLED_FOR (int v = 0; v < kPanelVectors; ++v)
                sums[v] = multiply_add(splat(halves[v * kLanes / kHalfPanel][rank]),
                                       load_halves(weights + v * kLanes), sums[v]);
        UNROLLED_FOR (int v = 0; v < kPanelVectors; ++v)
            store(totals + v * kLanes, load<Floats>(totals + v * kLanes) + sums[v]);
    }
}

// A few rows of floats times one panel of 16-bit weights, keys or values.

// The most vectors of a panel for which `rows` rows of sums fit in registers.
constexpr int tile_vectors(int rows) {
    int vectors = kPanelVectors;
    while (vectors > 1 && rows * vectors > kSumRegisters) vectors /= 2;
    return vectors;
}

template <class Value>
struct Strided {
    Value* data;
    size_t stride;
};

// Four streams to fetch a cache line from in turn, each of which then moves on by `step` bytes.
struct Ahead {
    uintptr_t streams[4];
    size_t step;
};

// out[rows][32] = x[rows][count] times weights[count][32], added to `out` if `resume`. It also fetches
// `count` cache lines from `ahead`.
template <int Rows = kFloatTileRows>
void multiply_halves(int rows, Strided<const float> x, Strided<const half> weights, int count,
                     Strided<float> out, bool resume, const Ahead& ahead) {
    if constexpr (Rows > 1)
        if (rows < Rows) return multiply_halves<Rows - 1>(rows, x, weights, count, out, resume, ahead);
    constexpr int Vectors = tile_vectors(Rows);
    for (int column = 0; column < kPanel; column += Vectors * kLanes) {
        Floats totals[Rows][Vectors];
        UNROLLED_FOR (int r = 0; r < Rows; ++r)
            UNROLLED_FOR (int v = 0; v < Vectors; ++v)
                totals[r][v] =
                    resume ? load<Floats>(out.data + r * out.stride + column + v * kLanes) : Floats{};
        for (size_t k = 0; k < size_t(count); ++k) {
            prefetch(ahead.streams[k % 4] + k / 4 * ahead.step);
            const half* line = weights.data + k * weights.stride + column;
            // The shorter side of the tile is the one that stays in registers.
            UNROLLED_FOR (int i = 0; i < Rows * Vectors; ++i) {
                const int r = Rows < Vectors ? i % Rows : i / Vectors,
                          v = Rows < Vectors ? i / Rows : i % Vectors;
                totals[r][v] = multiply_add(splat(x.data[r * x.stride + k]), load_halves(line + v * kLanes),
                                            totals[r][v]);
                pin(totals[r][v]);
            }
        }
        UNROLLED_FOR (int r = 0; r < Rows; ++r)
            UNROLLED_FOR (int v = 0; v < Vectors; ++v)
                store(out.data + r * out.stride + column + v * kLanes, totals[r][v]);
    }
}

// A few rows of floats times one panel of float weights.

HALFBYTE_INLINE Floats load_floats(const half* from) { return load_halves(from); }
HALFBYTE_INLINE Floats load_floats(const float* from) { return load<Floats>(from); }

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

// The shorter side of the tile is the one that stays in registers.
template <int Rows, int Vectors, class Weight>
HALFBYTE_INLINE void add_line(Floats (&totals)[Rows][Vectors], Strided<const float> x, const Weight* line) {
    UNROLLED_FOR (int i = 0; i < Rows * Vectors; ++i) {
        const int r = Rows < Vectors ? i % Rows : i / Vectors, v = Rows < Vectors ? i / Rows : i % Vectors;
        totals[r][v] =
            pinned(multiply_add(splat(x.data[r * x.stride]), load_floats(line + v * kLanes), totals[r][v]));
    }
}

// out[rows][32] = x[rows][count] times weights[count][32], added to `out` if `resume`. It also fetches
// `count` cache lines from `ahead`.
template <class Weight, int Rows = kFloatTileRows>
void multiply_floats(int rows, Strided<const float> x, Strided<const Weight> weights, int count,
                     Strided<float> out, bool resume, const Ahead& ahead) {
    if constexpr (Rows > 1)
        if (rows < Rows)
            return multiply_floats<Weight, Rows - 1>(rows, x, weights, count, out, resume, ahead);
    constexpr int Vectors = tile_vectors(Rows);
    for (int column = 0; column < kPanel; column += Vectors * kLanes) {
        Floats totals[Rows][Vectors];
        UNROLLED_FOR (int r = 0; r < Rows; ++r)
            UNROLLED_FOR (int v = 0; v < Vectors; ++v)
                totals[r][v] =
                    resume ? load<Floats>(out.data + r * out.stride + column + v * kLanes) : Floats{};
        const float *input = x.data, *const end = input + count;
        const Weight* line = weights.data + column;
        for (size_t fetched = 0; end - input >= 4; fetched += ahead.step)
            UNROLLED_FOR (uintptr_t stream : ahead.streams) {
                prefetch(stream + fetched);
                add_line(totals, {input++, x.stride}, line);
                line += weights.stride;
            }
        for (; input != end; line += weights.stride) add_line(totals, {input++, x.stride}, line);
        UNROLLED_FOR (int r = 0; r < Rows; ++r)
            UNROLLED_FOR (int v = 0; v < Vectors; ++v)
                store(out.data + r * out.stride + column + v * kLanes, totals[r][v]);
    }
}

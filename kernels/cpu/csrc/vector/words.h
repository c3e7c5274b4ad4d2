// Float weights and inputs as 16-bit integers, which x86 multiplies faster than floats. They are about as
// precise as float16.
//
// A row is scaled to the Euclidean length kRowLength, and an output's weights to WORD_LENGTH in matrices.py.
// The product of those bounds every sum and is below 2^31, so a sum is exact and takes no scale on its way.

constexpr float kRowLength = 32700;
constexpr int kWordRows = kLanes / 2;  // AVX2 has registers for 6, which on Zen 3 is no faster

// Writes the row's pairs, and then its unit.
void round_to_words(const float* x, int inputs, float* out) {
    const int pairs = (inputs + 1) / 2;
    Floats squares[kPanelVectors] = {};
    int i = 0;
    for (; i + kPanel <= inputs; i += kPanel)
        UNROLLED_FOR (int v = 0; v < kPanelVectors; ++v) {
            const Floats values = load<Floats>(x + i + v * kLanes);
            squares[v] = multiply_add(values, values, squares[v]);
        }
    float total = 1e-30f;  // more than the squares that underflow
    for (; i < inputs; ++i) total += x[i] * x[i];
    UNROLLED_FOR (int v = 1; v < kPanelVectors; ++v) squares[0] += squares[v];
    const float unit = std::sqrt(total + reduce_sum(squares[0])) / kRowLength;

    const Floats factor = splat(1 / unit);
    const auto rounded = [&](Floats values) { return Ints(multiply_add(values, factor, splat(kRounder))); };
    for (i = 0; i + kLanes <= inputs; i += kLanes) store_low_words(out + i / 2, rounded(load<Floats>(x + i)));
    if (i < inputs) {
        float rest[kLanes / 2];
        store_low_words(rest, rounded(load_some(x + i, inputs - i)));
        std::copy_n(rest, pairs - i / 2, out + i / 2);
    }
    out[pairs] = unit;
}

// totals[rows][32] = some rows times a panel, each row in its own unit.
template <int Rows = kWordRows>
void multiply_words(int rows, Strided<const float> x, const uint8_t* panel, int pairs, const float* steps,
                    float* totals) {
    if constexpr (Rows > 1)
        if (rows < Rows) return multiply_words<Rows - 1>(rows, x, panel, pairs, steps, totals);
    constexpr int Vectors = 2;
    for (int column = 0; column < kPanel; column += Vectors * kLanes) {
        WordSums sums[Rows][Vectors] = {};
        const uint8_t* line = panel + 4 * column;
        for (const float *input = x.data, *end = input + pairs; input != end; ++input, line += kLineBytes) {
            Ints weights[Vectors];
            UNROLLED_FOR (int v = 0; v < Vectors; ++v)
                weights[v] = pinned(load<Ints>(line + v * sizeof(Ints)));
            UNROLLED_FOR (int r = 0; r < Rows; ++r) {
                const Ints pair = splat_word(reinterpret_cast<const int8_t*>(input + r * x.stride));
                UNROLLED_FOR (int v = 0; v < Vectors; ++v)
                    sums[r][v] = dot_words(sums[r][v], weights[v], pair);
            }
        }
        UNROLLED_FOR (int r = 0; r < Rows; ++r)
            UNROLLED_FOR (int v = 0; v < Vectors; ++v)
                store(totals + r * kPanel + column + v * kLanes,
                      word_totals(sums[r][v]) * load<Floats>(steps + column + v * kLanes));
    }
}

template <bool Supported = kWords>
void multiply_word_rows(const Matrix& matrix, int panel, const RowTile& tile, float* totals) {
    if constexpr (Supported)
        for (int row = 0; row < tile.rows; row += kWordRows)
            multiply_words(tile.rows - row, {tile.floats + row * tile.float_stride, tile.float_stride},
                           matrix.panel(panel), matrix.pairs(), &matrix.steps[panel * kPanel],
                           totals + row * kPanel);
}

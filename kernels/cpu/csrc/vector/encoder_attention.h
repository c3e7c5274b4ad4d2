// Attention both ways, with no cache. Each lane is one query, so a softmax never crosses lanes, keys need no
// padding or mask, and only the queries and the results are transposed.

// out[Rows][Vectors] = a[Rows][count] times lines[count][Vectors], where `a` may have any strides.
// `seen` is given each vector of results.
template <int Vectors, int Rows, class Seen>
HALFBYTE_INLINE void multiply_lines(int rows, const float* a, size_t row_stride, size_t step,
                                    const float* lines, int count, float* out, const Seen& seen) {
    if constexpr (Rows > 1)
        if (rows < Rows)
            return multiply_lines<Vectors, Rows - 1>(rows, a, row_stride, step, lines, count, out, seen);
    Floats totals[Rows][Vectors] = {};
    for (; count > 0; --count, a += step, lines += Vectors * kLanes)
        UNROLLED_FOR (int r = 0; r < Rows; ++r)
            UNROLLED_FOR (int v = 0; v < Vectors; ++v)
                totals[r][v] = pinned(
                    multiply_add(splat(a[r * row_stride]), load<Floats>(lines + v * kLanes), totals[r][v]));
    UNROLLED_FOR (int r = 0; r < Rows; ++r)
        UNROLLED_FOR (int v = 0; v < Vectors; ++v) {
            store(out + (r * Vectors + v) * kLanes, totals[r][v]);
            seen(v, totals[r][v]);
        }
}

// One head's keys and values, each [tokens][head_dim], and room for a few vectors of queries.
struct HeadMemory {
    float *keys, *values, *scores, *lines;
};

template <int Vectors>
void attend_queries(const EncoderAttention& op, const EncoderTile& tile, const HeadMemory& memory,
                    int first_row, int count) {
    constexpr int width = Vectors * kLanes;
    const int dim = op.head_dim, tokens = tile.end_row - tile.first_row;
    float *const lines = memory.lines, *const scores = memory.scores;
    const float factor = op.scale * 1.44269504f;  // scores are in powers of two
    if (count < width) std::fill_n(lines, dim * width, 0.f);
    for (int q = 0; q < count; ++q) {
        const float* query = op.qkv.row(first_row + q) + tile.head * dim;
        for (int i = 0; i < dim; ++i) lines[i * width + q] = query[i] * factor;
    }

    Floats peaks[Vectors], sums[Vectors] = {};
    UNROLLED_FOR (int v = 0; v < Vectors; ++v) peaks[v] = splat(-3e38f);
    for (int key = 0; key < tokens; key += kFloatTileRows)
        multiply_lines<Vectors, kFloatTileRows>(
            tokens - key, memory.keys + size_t(key) * dim, dim, 1, lines, dim, scores + size_t(key) * width,
            [&](int v, Floats score) { peaks[v] = maximum(peaks[v], score); });
    for (float *line = scores, *end = scores + size_t(tokens) * width; line != end; line += width)
        UNROLLED_FOR (int v = 0; v < Vectors; ++v) {
            const Floats weights = power_of_two(load<Floats>(line + v * kLanes) - peaks[v]);
            store(line + v * kLanes, weights);
            sums[v] += weights;
        }
    for (int i = 0; i < dim; i += kFloatTileRows)
        multiply_lines<Vectors, kFloatTileRows>(dim - i, memory.values + i, 1, dim, scores, tokens,
                                                lines + i * width, [](int, Floats) {});

    float inverses[width];
    UNROLLED_FOR (int v = 0; v < Vectors; ++v) store(inverses + v * kLanes, 1.f / sums[v]);
    for (int q = 0; q < count; ++q) {
        float* out = op.out.row(first_row + q) + tile.head * dim;
        for (int i = 0; i < dim; ++i) out[i] = lines[i * width + q] * inverses[q];
    }
}

void attend_both_ways(const EncoderAttention& op, const EncoderTile& tile, void* scratch) {
    const size_t dim = op.head_dim, tokens = tile.end_row - tile.first_row;
    HeadMemory memory;
    memory.scores = static_cast<float*>(scratch);
    memory.lines = memory.scores + tokens * kPanel;
    memory.keys = memory.lines + dim * kPanel;
    memory.values = memory.keys + tokens * dim;
    // In the buffer a head's rows lie so far apart that they would share a few of the cache's sets.
    for (size_t token = 0; token < tokens; ++token) {
        const float* key = op.qkv.row(tile.first_row + token) + (op.heads + tile.head) * dim;
        for (size_t i = 0; i < dim; ++i) memory.keys[token * dim + i] = key[i];
        for (size_t i = 0; i < dim; ++i) memory.values[token * dim + i] = key[op.heads * dim + i];
    }
    for (int row = tile.first_query; row < tile.end_query; row += 2 * kLanes) {
        const int count = std::min(2 * kLanes, tile.end_query - row);
        (count > kLanes ? attend_queries<2> : attend_queries<1>)(op, tile, memory, row, count);
    }
}

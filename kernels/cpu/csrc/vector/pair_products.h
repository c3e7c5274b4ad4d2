// A few rows of 16-bit integers times two panels of keys or values.

constexpr int kWordSums = kSumRegisters * sizeof(Ints) / sizeof(WordSums);
constexpr int kQueryRows = kWordSums / 2;  // the most at a time

HALFBYTE_INLINE Ints load_pairs(const int16_t* from) { return load<Ints>(from); }
HALFBYTE_INLINE Ints load_pairs(const int8_t* from) { return load_bytes_as_words(from); }

// Fetches the next segment's pages while this one is computed. They take turns, since memory serves several
// streams faster than one, and the pace is even, since a burst of fetches would wait for free buffers.
struct PageFetcher {
    const uintptr_t* pages;
    int count = 0;  // 0 fetches nothing
    int turn = 0;
    size_t pace = 0, place = 0;  // within each page, in 256ths of a byte; the pace is for each line

    template <int Lines>
    HALFBYTE_INLINE void fetch() {
        if (!count) return;
        const uintptr_t first = pages[turn] + place / 256;
        UNROLLED_FOR (int line = 0; line < Lines; ++line) prefetch(first + line * kCacheLine);
        if (++turn == count) turn = 0, place += pace * Lines;
    }
};

// Two panels, each [pairs of inputs][32 outputs][2].
template <class Code>
struct TwoPanels {
    const Code* codes[2];
};

// out[rows][64] = x[rows][parts * pairs] times the parts, one after the other, times the factors.
template <class Code>
struct PairProduct {
    const float* x;  // pairs of words, in rows of kQueryStride
    const TwoPanels<Code>* parts;
    int part_count, pairs;
    const float* row_factors;     // in rows of kQueryStride
    const float* column_factors;  // or null
    Strided<float> out;
};

// The most vectors of the two panels for which `rows` rows of sums fit in registers.
constexpr int pair_vectors(int rows) {
    int vectors = std::min(2 * kPanelVectors, 8);
    while (vectors > 1 && rows * vectors > kWordSums) vectors /= 2;
    return vectors;
}

// The cache lines that are fetched for each pair of inputs: as many as are read.
template <class Code>
constexpr int fetched_lines(int vectors) {
    return int(ceil_div(vectors * kLanes * 2 * sizeof(Code), kCacheLine));
}

template <int Rows, int Vectors, class Code>
HALFBYTE_INLINE void add_pairs(WordSums (&sums)[Rows][Vectors], const float* x, int pairs,
                               const TwoPanels<Code>& part, int column, PageFetcher& fetcher) {
    constexpr int panel_vectors = std::min(Vectors, kPanelVectors), panels = Vectors / panel_vectors;
    const int first = column / kPanel;
    const Code* codes[panels];
    UNROLLED_FOR (int i = 0; i < panels; ++i) codes[i] = part.codes[first + i];
    size_t at = 2 * (column % kPanel);
    for (const float* end = x + pairs; x != end; ++x, at += kPairLine) {
        fetcher.fetch<fetched_lines<Code>(Vectors)>();
        Ints line[Vectors];
        UNROLLED_FOR (int v = 0; v < Vectors; ++v)
            line[v] = pinned(load_pairs(codes[v / panel_vectors] + at + v % panel_vectors * 2 * kLanes));
        UNROLLED_FOR (int r = 0; r < Rows; ++r) {
            const Ints pair = splat_word(reinterpret_cast<const int8_t*>(x + r * kQueryStride));
            UNROLLED_FOR (int v = 0; v < Vectors; ++v) sums[r][v] = dot_words(sums[r][v], line[v], pair);
        }
    }
}

template <class Code, int Rows = kQueryRows>
void multiply_pairs(int rows, const PairProduct<Code>& product, PageFetcher& shared) {
    if constexpr (Rows > 1)
        if (rows < Rows) return multiply_pairs<Code, Rows - 1>(rows, product, shared);
    constexpr int Vectors = pair_vectors(Rows);
    const auto [x, parts, part_count, pairs, row_factors, column_factors, out] = product;
    PageFetcher fetcher = shared;  // in registers
    _Pragma("GCC unroll 1") for (int column = 0; column < 2 * kPanel; column += Vectors * kLanes) {
        WordSums sums[Rows][Vectors];
        UNROLLED_FOR (int r = 0; r < Rows; ++r)
            UNROLLED_FOR (int v = 0; v < Vectors; ++v) sums[r][v] = WordSums{};
        for (int part = 0; part < part_count; ++part)
            add_pairs(sums, x + part * pairs, pairs, parts[part], column, fetcher);
        Floats factors[Vectors];
        UNROLLED_FOR (int v = 0; v < Vectors; ++v)
            factors[v] = column_factors ? load<Floats>(column_factors + column + v * kLanes) : splat(1);
        UNROLLED_FOR (int r = 0; r < Rows; ++r) {
            const Floats factor = splat(row_factors[r * kQueryStride]);
            UNROLLED_FOR (int v = 0; v < Vectors; ++v)
                store(out.data + r * out.stride + column + v * kLanes,
                      word_totals(sums[r][v]) * factor * factors[v]);
        }
    }
    shared = fetcher;
}

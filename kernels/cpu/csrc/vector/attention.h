// Attention over pages. Both of its products are in 16-bit integers, whose sums are exact. Scores are in
// powers of two, and a softmax is relative to a whole power, so that rescaling it is exact too.

constexpr float kNoPeak = -1e30f;
constexpr float kWeightSum =
    32600;  // of a segment's weights as words; rounded and times a value, it fits 31 bits
constexpr int kSegmentPages = kSegmentTokens / kPageTokens;
constexpr int kSoftmaxLines = 2;  // that are fetched beside a page of one query's softmax

struct Range {
    int first, end;
};

HALFBYTE_INLINE float whole_power_of_two(float x) {
    const uint32_t bits = x > -60 ? uint32_t(127 + int(x)) << 23 : 0;
    return load<float>(&bits);
}

HALFBYTE_INLINE void merge_state(int dim, const float* part, float* state) {
    const float peak = std::max(state[dim], part[dim]);
    const float old_factor = whole_power_of_two(state[dim] - peak),
                new_factor = whole_power_of_two(part[dim] - peak);
    for (int i = 0; i < dim; i += kLanes)
        store(state + i,
              multiply_add(load<Floats>(part + i), splat(new_factor), load<Floats>(state + i) * old_factor));
    state[dim + 1] = state[dim + 1] * old_factor + part[dim + 1] * new_factor;
    state[dim] = peak;
}

HALFBYTE_INLINE void clear_states(const Attention& op, int count, float* states) {
    std::fill_n(states, count * op.state_floats(), 0.f);
    for (int q = 0; q < count; ++q) states[q * op.state_floats() + op.padded_dim()] = kNoPeak;
}

// A softmax over one segment. Its steps are apart so that several queries' can overlap.
struct Softmax {
    float* row;
    Range seen;
    float peak, sum, size;

    HALFBYTE_INLINE void find_peak(Range computed) {
        if (seen.first >= seen.end) seen = {computed.first, computed.first};
        for (int i = computed.first; i < seen.first; ++i) row[i] = -INFINITY;
        for (int i = seen.end; i < computed.end; ++i) row[i] = -INFINITY;
        Floats peaks[kPanelVectors];
        UNROLLED_FOR (Floats& one : peaks) one = splat(kNoPeak);
        for (int i = computed.first; i < computed.end; i += kPanel)
            UNROLLED_FOR (int v = 0; v < kPanelVectors; ++v)
                peaks[v] = maximum(peaks[v], load<Floats>(row + i + v * kLanes));
        UNROLLED_FOR (int v = 1; v < kPanelVectors; ++v) peaks[0] = maximum(peaks[0], peaks[v]);
        peak = std::floor(reduce_max(peaks[0]));
    }

    // Scores become weights, times their values' steps.
    HALFBYTE_INLINE void weigh(Range computed, const float* steps, PageFetcher& fetcher) {
        Floats sums{}, sizes{};
        const Floats top = splat(peak);
        float* const scores = row;
        for (ptrdiff_t page = computed.first; page < computed.end; page += kPageTokens) {
            fetcher.fetch<kSoftmaxLines>();
            UNROLLED_FOR (int i = 0; i < kPageTokens; i += kLanes) {
                const Floats weights = power_of_two(load<Floats>(scores + page + i) - top);
                const Floats scaled = weights * load<Floats>(steps + page + i);
                store(scores + page + i, scaled);
                sums += weights, sizes += scaled;
            }
        }
        sum = reduce_sum(sums), size = reduce_sum(sizes) + 1e-30f;
    }

    // Those become words in the row's first half, and their unit follows the row.
    HALFBYTE_INLINE void round(Range computed, PageFetcher& fetcher) const {
        const Floats factor = splat(kWeightSum / size);
        const float* from = row + computed.first;
        for (float *to = row + computed.first / 2, *end = row + computed.end / 2; to != end;
             to += kPageTokens / 2, from += kPageTokens) {
            fetcher.fetch<kSoftmaxLines>();
            UNROLLED_FOR (int i = 0; i < kPageTokens; i += kLanes)
                store_low_words(to + i / 2,
                                Ints(multiply_add(load<Floats>(from + i), factor, splat(kRounder))));
        }
        row[kSegmentTokens] = size * (1 / kWeightSum);
    }
};

// The positions that a query sees in the segment that starts at `base`, counted from there.
HALFBYTE_INLINE Range seen_by(const Attention& op, const QueryTile& tile, int token, int base) {
    return {std::max(0, op.first_seen(tile.first_position + token) - base),
            std::min(kSegmentTokens, tile.seen_end(token) - base)};
}

// The pages of one segment that a tile of queries sees.
template <class Code>
class Segment {
  public:
    Segment(const Attention& op, const QueryTile& tile, int number)
        : op_(op), tile_(tile), base_(number * kSegmentTokens) {
        const Range any{seen_by(op, tile, 0, base_).first, seen_by(op, tile, tile.tokens - 1, base_).end};
        const int first_page = any.first / kPageTokens, end_page = int(ceil_div(any.end, kPageTokens));
        for (int index = first_page; index < end_page; ++index) {
            pages_[index] = op.page<Code>(tile.pages[base_ / kPageTokens + index], tile.kv_head);
            UNROLLED_FOR (int i = 0; i < kPageTokens; i += kLanes) {
                store(key_steps_ + index * kPageTokens + i, load_brain_halves(pages_[index].key_steps + i));
                store(value_steps_ + index * kPageTokens + i,
                      load_brain_halves(pages_[index].value_steps + i));
            }
        }
        // What this sequence did not write may be NaN, which a weight of zero would not hide.
        for (int i = first_page * kPageTokens; i < any.first; ++i) value_steps_[i] = 0;
        for (int i = any.end; i < end_page * kPageTokens; ++i) value_steps_[i] = 0;
        std::fill_n(key_steps_ + end_page * kPageTokens, kPageTokens, 0.f);
    }

    // Merges a register tile of queries' softmax over the segment into their states. Each key and value is
    // read once for all of them.
    void attend(const float* queries, int first_query, int count, float* states) const {
        Softmax softmaxes[kQueryRows];
        alignas(kCacheLine) float scores[kQueryRows][kQueryStride];
        const int heads = op_.group_heads();
        for (int q = 0, token = first_query / heads, head = first_query % heads; q < count; ++q) {
            softmaxes[q] = {scores[q], seen_by(op_, tile_, token, base_), 0, 0, 0};
            if (++head == heads) head = 0, ++token;
        }
        const Range any{softmaxes[0].seen.first, softmaxes[count - 1].seen.end};
        if (any.first >= any.end) return;
        const Range pages{any.first / kPageTokens, int(ceil_div(any.end, kPageTokens))};
        const Range computed{pages.first * kPageTokens, pages.end * kPageTokens};
        uintptr_t next[kSegmentPages];
        PageFetcher fetcher{next};
        if (first_query == 0)
            fetcher.count = find_next(next), fetcher.pace = pace(count, pages, fetcher.count);

        score(queries + first_query * kQueryStride, count, pages, fetcher, scores[0]);
        if (op_.softcap > 0)
            for (int q = 0; q < count; ++q)
                scale(1, op_.softcap * kLog2e, computed.end - computed.first, scores[q] + computed.first);
        for (int q = 0; q < count; ++q) softmaxes[q].find_peak(computed);
        for (int q = 0; q < count; ++q) softmaxes[q].weigh(computed, value_steps_, fetcher);
        for (int q = 0; q < count; ++q) softmaxes[q].round(computed, fetcher);

        const int dim = op_.padded_dim();
        alignas(kCacheLine) float parts[kQueryRows][kMaxHeadDim + 16];
        sum_values(scores[0], count, pages, fetcher, {parts[0], std::size(parts[0])});
        for (int q = 0; q < count; ++q) {
            parts[q][dim] = softmaxes[q].peak, parts[q][dim + 1] = softmaxes[q].sum;
            merge_state(dim, parts[q], states + (first_query + q) * op_.state_floats());
        }
    }

  private:
    // The pages that this thread is likely to read next: the next segment's, or the next head's first.
    int find_next(uintptr_t* next) const {
        const int end = int(ceil_div(tile_.seen_end(tile_.tokens - 1), kPageTokens));
        int first = base_ / kPageTokens + kSegmentPages, head = tile_.kv_head;
        if (first >= end) first = op_.first_seen(tile_.first_position) / kPageTokens, ++head;
        const int count = head < op_.kv_heads ? std::min(end - first, kSegmentPages) : 0;
        for (int i = 0; i < count; ++i)
            next[i] = uintptr_t(op_.page<Code>(tile_.pages[first + i], head).key_steps);
        return count;
    }

    // The pace at which `attend` gets through so many next pages, if it can.
    size_t pace(int count, Range pages, int next_pages) const {
        const int own = pages.end - pages.first, vectors = pair_vectors(count);
        const size_t pairs =
            ceil_div(own, 2) * op_.key_pairs() + ceil_div(op_.head_dim, 2 * kPanel) * own * kPageTokens / 2;
        const size_t lines = pairs * (2 * kPanelVectors / vectors) * fetched_lines<Code>(vectors) +
                             2 * kSoftmaxLines * count * own;
        return std::min<size_t>(256 * kCacheLine, 256 * op_.head_bytes() * next_pages / lines);
    }

    // An odd panel is multiplied twice, here and below, and the second result lands in spare room.
    void score(const float* queries, int count, Range pages, PageFetcher& fetcher, float* scores) const {
        const int pairs = op_.key_pairs();
        for (int index = pages.first; index < pages.end; index += 2) {
            const HeadPage<Code>&one = pages_[index], &other = pages_[std::min(index + 1, pages.end - 1)];
            const TwoPanels<Code> keys{{one.keys, other.keys}};
            multiply_pairs<Code>(count,
                                 {queries,
                                  &keys,
                                  1,
                                  pairs,
                                  queries + pairs,
                                  key_steps_ + index * kPageTokens,
                                  {scores + index * kPageTokens, kQueryStride}},
                                 fetcher);
        }
    }

    void sum_values(const float* weights, int count, Range pages, PageFetcher& fetcher,
                    Strided<float> out) const {
        const int dim = op_.padded_dim(), pairs = kPageTokens / 2;
        for (int column = 0; column < dim; column += 2 * kPanel) {
            const int one = column * kPageTokens,
                      other = std::min(column + kPanel, dim - kPanel) * kPageTokens;
            TwoPanels<Code> values[kSegmentPages];
            for (int index = pages.first; index < pages.end; ++index)
                values[index] = {{pages_[index].values + one, pages_[index].values + other}};
            multiply_pairs<Code>(count,
                                 {weights + pages.first * pairs,
                                  values + pages.first,
                                  pages.end - pages.first,
                                  pairs,
                                  weights + kSegmentTokens,
                                  nullptr,
                                  {out.data + column, out.stride}},
                                 fetcher);
        }
    }

    const Attention& op_;
    const QueryTile& tile_;
    const int base_;
    HeadPage<Code> pages_[kSegmentPages];
    alignas(kCacheLine) float key_steps_[kSegmentTokens + kPageTokens];
    alignas(kCacheLine) float value_steps_[kSegmentTokens];
};

template <class Code>
void attend_segment(const Attention& op, const QueryTile& tile, int number, const float* queries,
                    float* states) {
    const Segment<Code> segment(op, tile, number);
    const int count = tile.tokens * op.group_heads(),
              rows = int(ceil_div(count, ceil_div(count, kQueryRows)));
    for (int q = 0; q < count; q += rows) segment.attend(queries, q, std::min(rows, count - q), states);
}

void attend(const Attention& op, const QueryTile& tile, int first_stretch, int end_stretch, float* states,
            void* scratch) {
    const int count = tile.tokens * op.group_heads(), stride = op.state_floats();
    float *queries = static_cast<float*>(scratch), *partial = queries + count * kQueryStride;
    for (int q = 0; q < count; ++q) prepare_query(op, tile, q, queries + q * kQueryStride);
    clear_states(op, count, states);
    const int lowest = op.first_seen(tile.first_position) / kSegmentTokens;
    const int highest = (tile.seen_end(tile.tokens - 1) - 1) / kSegmentTokens;
    for (int stretch = first_stretch; stretch < end_stretch; ++stretch) {
        const int first = std::max(lowest, first_segment_of(stretch));
        const int end = std::min(highest + 1, first_segment_of(stretch + 1));
        // A merge into empty states changes no value, so these two cases need no states of their own.
        const bool direct = stretch == first_stretch || end - first == 1;
        if (!direct) clear_states(op, count, partial);
        for (int segment = first; segment < end; ++segment)
            (op.kv_bits == 8 ? attend_segment<int8_t> : attend_segment<int16_t>)(op, tile, segment, queries,
                                                                                 direct ? states : partial);
        for (int q = 0; !direct && q < count; ++q)
            merge_state(op.padded_dim(), partial + q * stride, states + q * stride);
    }
}

void finish_tile(const Attention& op, const QueryTile& tile, float* states, int parts) {
    const int heads = op.group_heads(), count = tile.tokens * heads, dim = op.head_dim,
              padded = op.padded_dim();
    for (size_t part = 1, stride = op.state_floats(); part < size_t(parts); ++part)
        for (int q = 0; q < count; ++q)
            merge_state(padded, states + (part * count + q) * stride, states + q * stride);
    for (int q = 0; q < count; ++q) {
        const float* state = states + q * op.state_floats();
        const int head = tile.kv_head * heads + q % heads;
        float* out = op.out.row(tile.first_row + q / heads) + head * dim;
        float total = state[padded + 1];
        if (!op.sinks.empty()) total += exponential(splat(op.sinks[head] - state[padded] / kLog2e))[0];
        const float inverse = 1 / total;
        for (int i = 0; i < dim; ++i) out[i] = state[i] * inverse;
    }
}

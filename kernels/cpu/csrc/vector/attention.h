// Attention over pages. Both of its products are in 16-bit integers, whose sums are exact. Scores are in
// powers of two, and a softmax is relative to a whole power, so that rescaling it is exact too.

constexpr float kNoPeak = -1e30f;
constexpr float kWeightSum = 32700;  // of a segment's weights as words; times a value, it fits 32 bits
constexpr int kSegmentPages = kSegmentTokens / kPageTokens;
constexpr int kTallQueries = std::min(kFloatTileRows, 6);  // at a time, where there are many

struct Range {
    int first, end;
};

HALFBYTE_INLINE float whole_power_of_two(float x) {
    const uint32_t bits = x > -60 ? uint32_t(127 + int(x)) << 23 : 0;
    return load<float>(&bits);
}

HALFBYTE_INLINE void merge_state(int dim, const float* part, float* state) {
    const float peak = std::max(state[dim], part[dim]);
    const float old_factor = whole_power_of_two(state[dim] - peak), new_factor = whole_power_of_two(part[dim] - peak);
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
    HALFBYTE_INLINE void weigh(Range computed, const float* steps) {
        Floats sums{}, sizes{};
        const Floats top = splat(peak);
        float* const scores = row;
        for (int i = computed.first; i < computed.end; i += kLanes) {
            const Floats weights = power_of_two(load<Floats>(scores + i) - top);
            const Floats scaled = weights * load<Floats>(steps + i);
            store(scores + i, scaled);
            sums += weights, sizes += scaled;
        }
        sum = reduce_sum(sums), size = reduce_sum(sizes) + 1e-30f;
    }

    // Those become words in the row's first half, and their unit follows the row.
    HALFBYTE_INLINE void round(Range computed) const {
        const Floats factor = splat((kWeightSum - kSegmentTokens / 2) / size);
        float* const weights = row;
        for (int i = computed.first; i < computed.end; i += kLanes)
            store_low_words(weights + i / 2, Ints(multiply_add(load<Floats>(weights + i), factor, splat(kRounder))));
        weights[kSegmentTokens] = size * (1 / (kWeightSum - kSegmentTokens / 2));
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
        const int first = base_ / kPageTokens, last = (tile.seen_end(tile.tokens - 1) - 1) / kPageTokens;
        const int first_page = any.first / kPageTokens, end_page = int(ceil_div(any.end, kPageTokens));
        for (int index = first_page; index < end_page; ++index) {
            const int next = first + index + kSegmentPages;
            pages_[index] = op.page<Code>(tile.pages[first + index], tile.kv_head);
            // After the last segment, the thread usually goes on to the next head.
            next_keys_[index] = next <= last ? op.page<Code>(tile.pages[next], tile.kv_head).keys
                                             : op.page<Code>(tile.pages[first + index], tile.kv_head + 1).keys;
            if (next <= last) prefetch_far(uintptr_t(next_keys_[index]) - kCacheLine), prefetch_far(uintptr_t(next_keys_[index]) - 2 * kCacheLine);
            UNROLLED_FOR (int i = 0; i < kPageTokens; i += kLanes) {
                store(key_steps_ + index * kPageTokens + i, load_brain_halves(pages_[index].key_steps + i));
                store(value_steps_ + index * kPageTokens + i, load_brain_halves(pages_[index].value_steps + i));
            }
        }
        // What this sequence did not write may be NaN, which a weight of zero would not hide.
        for (int i = first_page * kPageTokens; i < any.first; ++i) value_steps_[i] = 0;
        for (int i = any.end; i < end_page * kPageTokens; ++i) value_steps_[i] = 0;
        std::fill_n(key_steps_ + end_page * kPageTokens, kPageTokens, 0.f);
    }

    // Merges a register tile of queries' softmax over the segment into their states. Each key and value is
    // read once for all of them. The first such tile fetches the values, and then the next keys.
    void attend(const float* queries, int first_query, int count, float* states) const {
        Softmax softmaxes[kFloatTileRows];
        alignas(kCacheLine) float scores[kFloatTileRows][kQueryStride];
        for (int q = 0; q < count; ++q)
            softmaxes[q] = {scores[q], seen_by(op_, tile_, (first_query + q) / op_.group_heads(), base_), 0, 0, 0};
        const Range any{softmaxes[0].seen.first, softmaxes[count - 1].seen.end};
        if (any.first >= any.end) return;
        const Range pages{any.first / kPageTokens, int(ceil_div(any.end, kPageTokens))};
        const Range computed{pages.first * kPageTokens, pages.end * kPageTokens};
        const bool fetches = first_query == 0;

        score(queries + first_query * kQueryStride, count, pages, fetches, scores[0]);
        if (op_.softcap > 0)
            for (int q = 0; q < count; ++q)
                scale(1, op_.softcap * kLog2e, computed.end - computed.first, scores[q] + computed.first);
        for (int q = 0; q < count; ++q) softmaxes[q].find_peak(computed);
        for (int q = 0; q < count; ++q) softmaxes[q].weigh(computed, value_steps_);
        for (int q = 0; q < count; ++q) softmaxes[q].round(computed);

        const int dim = op_.padded_dim();
        alignas(kCacheLine) float parts[kFloatTileRows][kMaxHeadDim + 16];
        sum_values(scores[0], count, pages, fetches, {parts[0], std::size(parts[0])});
        for (int q = 0; q < count; ++q) {
            parts[q][dim] = softmaxes[q].peak, parts[q][dim + 1] = softmaxes[q].sum;
            merge_state(dim, parts[q], states + (first_query + q) * op_.state_floats());
        }
    }

  private:
    // An odd panel is multiplied twice, here and below, and the second result lands in spare room.
    void score(const float* queries, int count, Range pages, bool fetches, float* scores) const {
        const int pairs = op_.key_pairs();
        for (int index = pages.first; index < pages.end; index += 2) {
            const HeadPage<Code>&one = pages_[index], &other = pages_[std::min(index + 1, pages.end - 1)];
            const TwoPanels<Code> keys{{one.keys, other.keys}, {one.values, other.values}};
            multiply_pairs<Code>(count, {queries, &keys, 1, pairs, fetches, queries + pairs,
                                         key_steps_ + index * kPageTokens,
                                         {scores + index * kPageTokens, kQueryStride}});
        }
    }

    void sum_values(const float* weights, int count, Range pages, bool fetches, Strided<float> out) const {
        const int dim = op_.padded_dim(), pairs = kPageTokens / 2;
        for (int column = 0; column < dim; column += 2 * kPanel) {
            const int one = column * kPageTokens, other = std::min(column + kPanel, dim - kPanel) * kPageTokens;
            TwoPanels<Code> values[kSegmentPages];
            for (int index = pages.first; index < pages.end; ++index)
                values[index] = {{pages_[index].values + one, pages_[index].values + other},
                                 {next_keys_[index] + one, next_keys_[index] + other}};
            multiply_pairs<Code>(count, {weights + pages.first * pairs, values + pages.first,
                                         pages.end - pages.first, pairs, fetches, weights + kSegmentTokens,
                                         nullptr, {out.data + column, out.stride}});
        }
    }

    const Attention& op_;
    const QueryTile& tile_;
    const int base_;
    HeadPage<Code> pages_[kSegmentPages];
    const Code* next_keys_[kSegmentPages];
    alignas(kCacheLine) float key_steps_[kSegmentTokens + kPageTokens];
    alignas(kCacheLine) float value_steps_[kSegmentTokens];
};

template <class Code>
void attend_segment(const Attention& op, const QueryTile& tile, int number, const float* queries, float* states) {
    const Segment<Code> segment(op, tile, number);
    const int count = tile.tokens * op.group_heads(), rows = count <= kFloatTileRows ? count : kTallQueries;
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
    const int heads = op.group_heads(), count = tile.tokens * heads, dim = op.head_dim, padded = op.padded_dim();
    for (size_t part = 1, stride = op.state_floats(); part < size_t(parts); ++part)
        for (int q = 0; q < count; ++q) merge_state(padded, states + (part * count + q) * stride, states + q * stride);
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

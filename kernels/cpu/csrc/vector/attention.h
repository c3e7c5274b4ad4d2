// Rotary embeddings, the KV cache, and attention over its pages.

constexpr float kMasked = -1e30f;

void rotate(const Attention& op, const QueryTile& tile, int token, float* head) {
    const int pairs = op.rotary_pairs;
    const float* cosines = op.rotary + size_t(tile.first_position + token) * 2 * pairs;
    float gathered[kMaxHeadDim];
    if (tile.rotary_positions) {
        const int32_t* by_axis = tile.rotary_positions + 3 * (tile.first_row + token);
        for (int i = 0; i < pairs; ++i) {
            const size_t position = by_axis[i / 3 < op.grid_pairs[i % 3] ? i % 3 : 0];
            gathered[i] = op.rotary[position * 2 * pairs + i];
            gathered[pairs + i] = op.rotary[position * 2 * pairs + pairs + i];
        }
        cosines = gathered;
    }
    const float* sines = cosines + pairs;
    if (op.rotary_interleaved) {
        for (int i = 0; i < pairs; ++i) {
            const float first = head[2 * i], second = head[2 * i + 1];
            head[2 * i] = first * cosines[i] - second * sines[i];
            head[2 * i + 1] = second * cosines[i] + first * sines[i];
        }
    } else {
        for (int i = 0; i < pairs; ++i) {
            const float first = head[i], second = head[pairs + i];
            head[i] = first * cosines[i] - second * sines[i];
            head[pairs + i] = second * cosines[i] + first * sines[i];
        }
    }
}

// Writes a whole vector of halves, saturated, of which the first `count` come from x.
HALFBYTE_INLINE void narrow(const float* x, int count, half* out) {
    store_halves(out, minimum(splat(65504), maximum(splat(-65504), load_some(x, count))));
}

void append_token(const Attention& op, const QueryTile& tile, int token) {
    const int row = tile.first_row + token, position = tile.first_position + token;
    const int page = tile.pages[position / kPageTokens], kv_head = tile.kv_head;
    const int dim = op.head_dim, slot = position % kPageTokens;
    float* key = op.qkv.row(row) + (op.heads + kv_head) * dim;
    float* value = key + op.kv_heads * dim;
    if (!op.key_norm.weight.empty()) normalize(op.key_norm, key, dim, key);
    if (!op.value_norm.weight.empty()) normalize(op.value_norm, value, dim, value);
    rotate(op, tile, token, key);

    half *keys = op.keys(page, kv_head) + slot, *values = op.values(page, kv_head) + slot * op.padded_dim();
    for (int i = 0; i < dim; i += kLanes) {
        half narrowed[kLanes];
        narrow(key + i, dim - i, narrowed);
        for (int lane = 0; lane < std::min(kLanes, dim - i); ++lane)
            keys[(i + lane) * kPageTokens] = narrowed[lane];
        narrow(value + i, dim - i, values + i);
    }
}

void merge_state(const Attention& op, const float* part, float* state) {
    const int dim = op.padded_dim();
    const float peak = std::max(state[dim], part[dim]);
    Floats gaps = splat(part[dim] - peak);
    gaps[0] = state[dim] - peak;
    const Floats factors = exponential(gaps);
    const float old_factor = factors[0], new_factor = factors[1];
    for (int i = 0; i < dim; i += kLanes)
        store(state + i,
              multiply_add(load<Floats>(part + i), splat(new_factor), load<Floats>(state + i) * old_factor));
    state[dim + 1] = state[dim + 1] * old_factor + part[dim + 1] * new_factor;
    state[dim] = peak;
}

struct Range {
    int first, end;
};

// Turns scores into softmax weights over `seen`, and into zeros over the rest of `computed`, which is whole
// vectors. Writes the largest score and the sum of weights to `summary`.
HALFBYTE_INLINE void weigh_scores(float* scores, Range computed, Range seen, float* summary) {
    if (seen.first >= seen.end) {
        std::fill(scores + computed.first, scores + computed.end, 0.f);
        summary[0] = kMasked, summary[1] = 0;
        return;
    }
    std::fill(scores + computed.first, scores + seen.first, kMasked);
    std::fill(scores + seen.end, scores + computed.end, kMasked);
    Floats peaks = splat(kMasked), sums{};
    for (int i = computed.first; i < computed.end; i += kLanes)
        peaks = maximum(peaks, load<Floats>(scores + i));
    const float peak = reduce_max(peaks);
    for (int i = computed.first; i < computed.end; i += kLanes) {
        const Floats weights = exponential(load<Floats>(scores + i) - peak);
        store(scores + i, weights);
        sums += weights;
    }
    summary[0] = peak, summary[1] = reduce_sum(sums);
}

// The positions that a query sees in the segment that starts at `base`, counted from there.
HALFBYTE_INLINE Range seen_by(const Attention& op, const QueryTile& tile, int query, int base) {
    const int token = query / op.group_heads();
    return {std::max(0, op.first_seen(tile.first_position + token) - base),
            std::min(kSegmentTokens, tile.seen_end(token) - base)};
}

// The order in which a segment's pages are read: its keys, its values, then the next segment's keys.
// While four of them are multiplied, the next four are fetched side by side.
struct ReadingOrder {
    uintptr_t pages[2 * kSegmentTokens / kPageTokens + 4];
    size_t quarter_bytes;

    ReadingOrder(const Attention& op, const QueryTile& tile, int first_page, int end_page)
        : quarter_bytes(op.head_dim * kCacheLine / 4) {
        const int count = end_page - first_page,
                  last_page = (tile.seen_end(tile.tokens - 1) - 1) / kPageTokens;
        for (int i = 0; i < int(std::size(pages)); ++i) {
            const int page = tile.pages[std::min(last_page, first_page + (i < count ? i : i - count))];
            pages[i] = uintptr_t(count <= i && i < 2 * count ? op.values(page, tile.kv_head)
                                                             : op.keys(page, tile.kv_head));
        }
    }

    Ahead ahead_of(int index, size_t lines_done) const {
        const uintptr_t* next = pages + index / 4 * 4 + 4;
        const size_t offset = index % 4 * quarter_bytes + lines_done / 4 * kCacheLine;
        return {{next[0] + offset, next[1] + offset, next[2] + offset, next[3] + offset}, kCacheLine};
    }
};

// A register tile of queries against one segment. Each key and value is read once for all of them.
void attend_segment(const Attention& op, const QueryTile& tile, int segment, const float* queries,
                    int first_query, int count, float* states) {
    const int base = segment * kSegmentTokens;
    const Range any{seen_by(op, tile, first_query, base).first,
                    seen_by(op, tile, first_query + count - 1, base).end};
    if (any.first >= any.end) return;
    const int first_page = any.first / kPageTokens, end_page = int(ceil_div(any.end, kPageTokens));
    const int32_t* pages = tile.pages + base / kPageTokens;
    const size_t dim = op.head_dim, padded = op.padded_dim(), stride = op.state_floats();

    alignas(kCacheLine) float scores[kFloatTileRows][kSegmentTokens];
    alignas(kCacheLine) float parts[kFloatTileRows * (kMaxHeadDim + 16)];
    const ReadingOrder order(op, tile, base / kPageTokens + first_page, base / kPageTokens + end_page);
    for (int page = first_page; page < end_page; ++page) {
        multiply_floats<half>(count, {queries + first_query * dim, dim},
                              {op.keys(pages[page], tile.kv_head), kPageTokens}, op.head_dim,
                              {scores[0] + page * kPageTokens, kSegmentTokens}, false,
                              order.ahead_of(page - first_page, 0));
    }
    const Range computed{first_page * kPageTokens, end_page * kPageTokens};
    if (op.softcap > 0)
        for (int q = 0; q < count; ++q)
            scale(1, op.softcap, computed.end - computed.first, scores[q] + computed.first);
    for (int q = 0; q < count; ++q)
        weigh_scores(scores[q], computed, seen_by(op, tile, first_query + q, base),
                     parts + q * stride + padded);
    // Only tokens that this sequence wrote are read: a stale infinity times a zero weight would be NaN.
    for (int page = first_page; page < end_page; ++page) {
        const int first = std::max(any.first, page * kPageTokens),
                  end = std::min(any.end, (page + 1) * kPageTokens);
        const half* values = op.values(pages[page], tile.kv_head) + first % kPageTokens * padded;
        for (size_t column = 0; column < padded; column += kPanel)
            multiply_floats<half>(count, {scores[0] + first, kSegmentTokens}, {values + column, padded},
                                  end - first, {parts + column, stride}, page > first_page,
                                  order.ahead_of(end_page - 2 * first_page + page, column));
    }
    for (int q = 0; q < count; ++q) merge_state(op, parts + q * stride, states + (first_query + q) * stride);
}

void attend(const Attention& op, const QueryTile& tile, int first_segment, int end_segment, float* states,
            void* scratch) {
    const int heads = op.group_heads(), count = tile.tokens * heads, dim = op.head_dim;
    auto* queries = static_cast<float*>(scratch);
    for (int q = 0; q < count; ++q) {
        const float* source =
            op.qkv.row(tile.first_row + q / heads) + (tile.kv_head * heads + q % heads) * dim;
        float *query = queries + q * dim, *state = states + q * op.state_floats();
        if (op.query_norm.weight.empty())
            std::copy_n(source, dim, query);
        else
            normalize(op.query_norm, source, dim, query);
        const int position = tile.first_position + q / heads;
        rotate(op, tile, q / heads, query);
        float factor = op.scale;
        if (op.growth_rate != 0)
            factor *= 1 + op.growth_rate * std::log1p(float(position / op.growth_period));
        for (int i = 0; i < dim; ++i) query[i] *= factor;
        std::fill_n(state, op.state_floats(), 0.f);
        state[op.padded_dim()] = kMasked;
    }
    for (int segment = first_segment; segment < end_segment; ++segment)
        for (int q = 0; q < count; q += kFloatTileRows)
            attend_segment(op, tile, segment, queries, q, std::min(kFloatTileRows, count - q), states);
}

void finish_tile(const Attention& op, const QueryTile& tile, float* states, int parts) {
    const int heads = op.group_heads(), count = tile.tokens * heads, dim = op.head_dim;
    for (int q = 0; q < count; ++q) {
        float* state = states + q * op.state_floats();
        for (size_t part = 1; part < size_t(parts); ++part)
            merge_state(op, state + part * count * op.state_floats(), state);
        const int head = tile.kv_head * heads + q % heads;
        float* out = op.out.row(tile.first_row + q / heads) + head * dim;
        float total = state[op.padded_dim() + 1];
        if (!op.sinks.empty()) total += exponential(splat(op.sinks[head] - state[op.padded_dim()]))[0];
        const float inverse = 1 / total;
        for (int i = 0; i < dim; ++i) out[i] = state[i] * inverse;
    }
}

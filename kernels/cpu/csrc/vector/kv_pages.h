// Turns queries, keys and values into integers, and writes the last two into their pages.

constexpr float kKeyLength = 65000;       // times kRowLength, it bounds a score's sum; see words.h
constexpr float kSmallestStep = 1e-12f;   // times the smallest weight of a softmax, it is no denormal
constexpr uint16_t kNotANumber = 0x7FC0;  // as a bfloat16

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

// The butterflies of a Walsh-Hadamard transform that lie within one vector.
template <int Distance = 1>
HALFBYTE_INLINE Floats mix_lanes(Floats values, int size) {
    if constexpr (Distance < kLanes) {
        if (Distance >= size) return values;
        Floats signs;
        UNROLLED_FOR (int lane = 0; lane < kLanes; ++lane) signs[lane] = lane & Distance ? -1.f : 1.f;
        values = mix_lanes<2 * Distance>(multiply_add(values, signs, swap_lanes<Distance>(values)), size);
    }
    return values;
}

// The transform that Attention in ops.py describes for 8 bits. `head` is padded to whole vectors.
void mix_channels(int dim, float* head) {
    const int size = dim & -dim;
    const float factor = 1 / std::sqrt(float(size));
    for (int i = 0; i < dim; i += kLanes) store(head + i, mix_lanes(load<Floats>(head + i) * factor, size));
    for (int distance = kLanes; distance < size; distance *= 2)
        for (int i = 0; i < dim; i += kLanes) {
            if (i & distance) continue;
            const Floats first = load<Floats>(head + i), second = load<Floats>(head + i + distance);
            store(head + i, first + second);
            store(head + i + distance, first - second);
        }
}

// Copies a head through its norm, if it has one, and pads it with zeros.
HALFBYTE_INLINE void read_head(const Attention& op, const Norm& norm, const float* from, float* head) {
    const int dim = op.head_dim;
    if (!norm.weight.empty()) normalize(norm, from, dim, head), from = head;
    for (int i = 0; i < op.padded_dim(); i += kLanes)
        store(head + i, load_some(from + i, std::max(0, dim - i)));
}

HALFBYTE_INLINE void read_turned_head(const Attention& op, const QueryTile& tile, int token, const Norm& norm,
                                      const float* from, float* head) {
    read_head(op, norm, from, head);
    rotate(op, tile, token, head);
    if (op.kv_bits == 8) mix_channels(op.head_dim, head);
}

// Writes a query's pairs of words, and then their unit, which gives scores in powers of two.
void prepare_query(const Attention& op, const QueryTile& tile, int query, float* out) {
    const int token = query / op.group_heads(), position = tile.first_position + token;
    const int head = tile.kv_head * op.group_heads() + query % op.group_heads();
    alignas(kCacheLine) float values[kMaxHeadDim];
    read_turned_head(op, tile, token, op.query_norm, op.qkv.row(tile.first_row + token) + head * op.head_dim,
                     values);
    round_to_words(values, op.head_dim, out);
    float factor = op.scale * kLog2e;
    if (op.growth_rate != 0) factor *= 1 + op.growth_rate * std::log1p(float(position / op.growth_period));
    out[op.key_pairs()] *= factor;
}

// Rounds a padded head to integers of at most `largest`, with a Euclidean length of at most `length`. Gives
// their step, as a bfloat16.
HALFBYTE_INLINE uint16_t round_head(const float* head, int dim, float largest, float length, int32_t* codes) {
    Floats peaks{}, squares{};
    for (int i = 0; i < dim; i += kLanes) {
        const Floats values = load<Floats>(head + i);
        peaks = maximum(peaks, absolute(values));
        squares = multiply_add(values, values, squares);
    }
    const float size = std::sqrt(reduce_sum(squares));
    const float least = std::max({reduce_max(peaks) / largest, size / length, kSmallestStep});
    const uint32_t bits =
        std::isfinite(size) ? (load<uint32_t>(&least) + 0xFFFF) & 0xFFFF0000 : kNotANumber << 16;
    const Floats inverse = splat(1 / load<float>(&bits));
    for (int i = 0; i < dim; i += kLanes)  // only their low bits count
        store(codes + i, multiply_add(load<Floats>(head + i), inverse, splat(kRounder)));
    return uint16_t(bits >> 16);
}

template <class Code>
void append_codes(const Attention& op, const QueryTile& tile, int token) {
    constexpr float largest = std::numeric_limits<Code>::max();
    const int position = tile.first_position + token, slot = position % kPageTokens, padded = op.padded_dim();
    const HeadPage<Code> page = op.page<Code>(tile.pages[position / kPageTokens], tile.kv_head);
    const float* key = op.qkv.row(tile.first_row + token) + (op.heads + tile.kv_head) * op.head_dim;
    alignas(kCacheLine) float head[kMaxHeadDim];
    alignas(kCacheLine) int32_t codes[kMaxHeadDim];

    read_turned_head(op, tile, token, op.key_norm, key, head);
    page.key_steps[slot] = round_head(head, padded, largest, kKeyLength, codes);
    Code* to = page.keys + 2 * slot;
    for (int pair = 0, pairs = op.key_pairs(); pair < pairs; ++pair, to += kPairLine)
        to[0] = Code(codes[2 * pair]), to[1] = Code(codes[2 * pair + 1]);

    read_head(op, op.value_norm, key + op.kv_heads * op.head_dim, head);
    page.value_steps[slot] = round_head(head, padded, largest, INFINITY, codes);
    // The key carries a value's NaN, since it is masked for earlier queries and a weight of zero hides none.
    if (page.value_steps[slot] == kNotANumber) page.key_steps[slot] = kNotANumber, page.value_steps[slot] = 0;
    to = page.values + slot / 2 * kPairLine + slot % 2;
    for (int column = 0; column < padded; column += kPanel, to += kPanel * kPageTokens)
        for (int n = 0; n < kPanel; ++n) to[2 * n] = Code(codes[column + n]);
}

void append_token(const Attention& op, const QueryTile& tile, int token) {
    (op.kv_bits == 8 ? append_codes<int8_t> : append_codes<int16_t>)(op, tile, token);
}

// The ops with a recurrent state. Both go a token at a time, so no result depends on where a chunk ends.

// Up to kConvolvedColumns columns. `scratch` is room for that many floats and a pointer, for each tap.
void convolve(const Convolve& op, const Span& span, int first_column, void* scratch) {
    const int taps = op.taps, count = std::min(kConvolvedColumns, op.out.width - first_column);
    const size_t width = op.out.width;
    float* earlier = static_cast<float*>(scratch);  // a copy, since the slot may be written
    auto** inputs = reinterpret_cast<const float**>(earlier + taps * kConvolvedColumns);
    for (int tap = 1; tap < taps; ++tap, earlier += kConvolvedColumns) {
        if (span.slot < 0)
            std::fill_n(earlier, count, 0.f);
        else
            std::copy_n(op.states.slot(span.slot) + (tap - 1) * width + first_column, count, earlier);
        inputs[tap] = earlier;
    }
    const float *weight = op.weight.data() + first_column,
                *bias = op.bias.empty() ? nullptr : &op.bias[first_column];
    const Activation activation = op.activation;
    for (int row = span.first_row; row < span.end_row; ++row) {
        std::copy(inputs + 1, inputs + taps, inputs);
        inputs[taps - 1] = op.x.row(row) + first_column;
        float* out = op.out.row(row) + first_column;
        for (int i = 0; i < count; i += kLanes) {
            prefetch(uintptr_t(inputs[taps - 1] + i) + 2 * sizeof(float) * op.x.width);
            Floats sum = bias ? load_some(bias + i, count - i) : Floats{};
            for (int tap = 0; tap < taps; ++tap)
                sum = multiply_add(load_some(inputs[tap] + i, count - i),
                                   load_some(weight + tap * width + i, count - i), sum);
            store_some(out + i, activate(activation, sum), count - i);
        }
        if (span.saves[row] >= 0)
            for (int tap = 1; tap < taps; ++tap)
                std::copy_n(inputs[tap], count,
                            op.states.slot(span.saves[row]) + (tap - 1) * width + first_column);
    }
}

// Keys that are summed apart, which gives enough independent sums to hide an instruction's latency.
constexpr int kKeysAtOnce = kPanelVectors < 8 ? 8 / kPanelVectors : 1;

struct DeltaToken {
    float *query, *key, *values;  // padded with zeros; the values are replaced by the results
    float decay, rate;
};

HALFBYTE_INLINE Floats total_of(const Floats (&sums)[kKeysAtOnce][kPanelVectors], int vector) {
    Floats total = sums[0][vector];
    UNROLLED_FOR (int j = 1; j < kKeysAtOnce; ++j) total += sums[j][vector];
    return total;
}

// One token on one panel of a state, [keys][32 values]. Columns do not meet, so a panel can stay in the
// nearest cache while tokens pass by it. `to` may be `from`. With `Fetch`, the next panel is fetched.
template <bool Fetch>
void update_panel(const DeltaToken token, int column, int keys, const float* from, float* to) {
    Floats recalled[kKeysAtOnce][kPanelVectors] = {}, changes[kPanelVectors];
    for (int first = 0; first < keys; first += kKeysAtOnce)
        UNROLLED_FOR (int j = 0; j < kKeysAtOnce; ++j) {
            const float* line = from + size_t(first + j) * kPanel;
            const Floats key = splat(token.key[first + j]);
            if (Fetch) prefetch(uintptr_t(line) + keys * kPanel * sizeof(float));
            UNROLLED_FOR (int v = 0; v < kPanelVectors; ++v)
                recalled[j][v] = multiply_add(key, load<Floats>(line + v * kLanes), recalled[j][v]);
        }
    UNROLLED_FOR (int v = 0; v < kPanelVectors; ++v)
        changes[v] =
            (load<Floats>(token.values + column + v * kLanes) - total_of(recalled, v) * token.decay) *
            token.rate;

    Floats results[kKeysAtOnce][kPanelVectors] = {};
    for (int first = 0; first < keys; first += kKeysAtOnce)
        UNROLLED_FOR (int j = 0; j < kKeysAtOnce; ++j) {
            const size_t line = size_t(first + j) * kPanel;
            const Floats key = splat(token.key[first + j]), query = splat(token.query[first + j]);
            if (Fetch) prefetch(uintptr_t(from + line) + keys * kPanel * sizeof(float) + kCacheLine);
            UNROLLED_FOR (int v = 0; v < kPanelVectors; ++v) {
                const Floats state =
                    multiply_add(key, changes[v], load<Floats>(from + line + v * kLanes) * token.decay);
                store(to + line + v * kLanes, state);
                results[j][v] = multiply_add(query, state, results[j][v]);
            }
        }
    UNROLLED_FOR (int v = 0; v < kPanelVectors; ++v)
        store(token.values + column + v * kLanes, total_of(results, v));
}

void copy_with_length(const float* x, int count, float length, float* out) {
    Floats squares{};
    for (int i = 0; i < count; i += kLanes) {
        const Floats values = load_some(x + i, count - i);
        squares = multiply_add(values, values, squares);
    }
    const float factor = length / std::sqrt(reduce_sum(squares) + 1e-6f);
    for (int i = 0; i < count; ++i) out[i] = x[i] * factor;
}

void read_token(const DeltaRule& op, int row, int head, DeltaToken& token) {
    const int key_head = op.cycled ? head % op.key_heads : head / (op.value_heads / op.key_heads);
    const int keys = op.key_heads * op.key_dim;
    const float* qkv = op.qkv.row(row);
    copy_with_length(qkv + key_head * op.key_dim, op.key_dim, 1 / std::sqrt(float(op.key_dim)), token.query);
    copy_with_length(qkv + keys + key_head * op.key_dim, op.key_dim, 1, token.key);
    std::fill(std::copy_n(qkv + 2 * keys + head * op.value_dim, op.value_dim, token.values),
              token.values + op.padded_values(), 0.f);
    const float* b = op.gates.row(row) + op.gates.width - 2 * op.value_heads + head;
    const float a = b[op.value_heads] + op.decay_bias[head];
    const float softplus = a > 20 ? a : std::log1p(std::exp(a));
    token.decay = exponential(splat(op.decay[head] * softplus))[0];
    token.rate = logistic(splat(*b))[0];
}

void write_token(const DeltaRule& op, int row, int head, float* results) {
    const int count = op.value_dim;
    const float* z = op.gates.row(row) + op.gates.width - 2 * op.value_heads - op.out.width + head * count;
    float* out = op.out.row(row) + head * count;
    normalize(op.norm, results, count, results);
    for (int i = 0; i < count; i += kLanes)
        store_some(out + i,
                   load<Floats>(results + i) * activate(Activation::silu, load_some(z + i, count - i)),
                   count - i);
}

// The state after a token goes straight to the slot that saves it, and otherwise to the scratch memory.
void delta_rule(const DeltaRule& op, const Span& span, int head, void* scratch) {
    const int keys = op.padded_keys(), values = op.padded_values();
    float* const own = static_cast<float*>(scratch);
    DeltaToken tokens[kDeltaRows];
    for (int i = 0; i < std::min(kDeltaRows, span.end_row - span.first_row); ++i) {
        tokens[i].values = own + op.head_floats() + i * (values + 2 * keys);
        tokens[i].query = tokens[i].values + values, tokens[i].key = tokens[i].query + keys;
        for (int key = op.key_dim; key < keys; ++key) tokens[i].query[key] = tokens[i].key[key] = 0;
    }
    const auto state_in = [&](int slot) {
        return slot < 0 ? own : op.states.slot(slot) + head * op.head_floats();
    };
    if (span.slot < 0) std::fill_n(own, op.head_floats(), 0.f);
    for (int first = span.first_row; first < span.end_row; first += kDeltaRows) {
        const int count = std::min(kDeltaRows, span.end_row - first);
        for (int i = 0; i < count; ++i) read_token(op, first + i, head, tokens[i]);
        for (int column = 0; column < values; column += kPanel)
            for (int row = first; row < first + count; ++row) {
                const float* from = state_in(row == span.first_row ? span.slot : span.saves[row - 1]);
                const size_t panel = size_t(column) * keys;
                (row == span.first_row ? update_panel<true>
                                       : update_panel<false>)(tokens[row - first], column, keys, from + panel,
                                                              state_in(span.saves[row]) + panel);
            }
        for (int i = 0; i < count; ++i) write_token(op, first + i, head, tokens[i].values);
    }
}

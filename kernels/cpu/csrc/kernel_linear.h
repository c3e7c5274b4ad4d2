// One panel of a linear for a tile of rows: the sums, and what follows them.

// Starts to fetch the output's cache lines, which another core has usually read last.
HALFBYTE_INLINE void claim_outputs(const Linear& op, int panel, const RowTile& tile) {
    const float* out = op.out.row(tile.first_row) + op.first_column + panel * op.panel_outputs();
    for (int row = 0; row < tile.rows; ++row, out += op.out.width) {
        __builtin_prefetch(out, 1);
        if (!op.gated) __builtin_prefetch(out + kCacheLine / sizeof(float), 1);
    }
}

// Turns totals[rows][32] from the units of the matrix and of each row into true values, and adds the bias.
HALFBYTE_INLINE void scale_totals(const Linear& op, int panel, const RowTile& tile, float* totals) {
    const Matrix& matrix = *op.matrix;
    const float gain = matrix.gain;
    const float* units = matrix.coding == Coding::halves ? nullptr : tile.floats + matrix.groups();
    Floats bias[kPanelVectors] = {};
    if (!op.bias.empty())
        UNROLLED_FOR (int v = 0; v < kPanelVectors; ++v)
            bias[v] = load<Floats>(&op.bias[panel * kPanel + v * kLanes]);
    for (size_t row = 0, rows = tile.rows, stride = tile.float_stride; row < rows; ++row, totals += kPanel) {
        const Floats factor = splat(units ? gain * units[row * stride] : gain);
        UNROLLED_FOR (int v = 0; v < kPanelVectors; ++v)
            store(totals + v * kLanes, multiply_add(load<Floats>(totals + v * kLanes), factor, bias[v]));
    }
}

template <Activation Kind, bool Gated>
void activate_totals(int rows, float* totals) {
    for (int row = 0; row < rows; ++row, totals += kPanel)
        UNROLLED_FOR (int i = 0; i < (Gated ? kPanel / 2 : kPanel); i += kLanes) {
            const Floats result = activate<Kind>(load<Floats>(totals + i));
            store(totals + i, Gated ? result * load<Floats>(totals + kPanel / 2 + i) : result);
        }
}

template <bool Gated>
HALFBYTE_INLINE void activate_totals(Activation kind, int rows, float* totals) {
    switch (kind) {
        case Activation::relu: return activate_totals<Activation::relu, Gated>(rows, totals);
        case Activation::gelu: return activate_totals<Activation::gelu, Gated>(rows, totals);
        case Activation::gelu_tanh: return activate_totals<Activation::gelu_tanh, Gated>(rows, totals);
        case Activation::silu: return activate_totals<Activation::silu, Gated>(rows, totals);
        case Activation::none:
            if (Gated) activate_totals<Activation::none, Gated>(rows, totals);
    }
}

template <Combine How, class Value>
HALFBYTE_INLINE void combine(const float* result, float* out) {
    const Value value = load<Value>(result);
    store(out, How == Combine::store ? value
               : How == Combine::add ? value + load<Value>(out)
                                     : value * load<Value>(out));
}

template <Combine How>
void write_results(const Linear& op, int panel, const RowTile& tile, const float* results) {
    const int first = panel * op.panel_outputs(), columns = std::min(op.panel_outputs(), op.columns - first);
    const size_t stride = op.out.width;
    float* out = op.out.row(tile.first_row) + op.first_column + first;
    const int whole = columns / kLanes * kLanes;
    for (int rows = tile.rows; rows > 0; --rows, results += kPanel, out += stride) {
        UNROLLED_FOR (int i = 0; i < kPanel; i += kLanes)
            if (i < whole) combine<How, Floats>(results + i, out + i);
        for (int i = whole; i < columns; ++i) combine<How, float>(results + i, out + i);
    }
}

void multiply_half_rows(const Matrix& matrix, int panel, const RowTile& tile, float* totals) {
    const auto* weights = reinterpret_cast<const half*>(matrix.panel(panel));
    const uintptr_t next = uintptr_t(weights) + 4096;
    const Ahead ahead{{next, next + kCacheLine, next + 2 * kCacheLine, next + 3 * kCacheLine},
                      4 * kCacheLine};
    for (int row = 0; row < tile.rows; row += kFloatTileRows)
        multiply_halves(std::min(kFloatTileRows, tile.rows - row),
                        {tile.floats + row * tile.float_stride, tile.float_stride}, {weights, kPanel},
                        matrix.inputs, {totals + row * kPanel, kPanel}, false, ahead);
}

void multiply_panel(const Linear& op, int panel, const RowTile& tile, void* scratch) {
    const Matrix& matrix = *op.matrix;
    alignas(kCacheLine) float totals[kTileRows * kPanel];
    claim_outputs(op, panel, tile);
    switch (matrix.coding) {
        case Coding::nibbles: multiply_codes<Nibbles>(matrix, panel, tile, scratch, totals); break;
        case Coding::bytes: multiply_codes<Bytes>(matrix, panel, tile, scratch, totals); break;
        case Coding::halves: multiply_half_rows(matrix, panel, tile, totals);
    }
    scale_totals(op, panel, tile, totals);
    if (op.gated)
        activate_totals<true>(op.activation, tile.rows, totals);
    else
        activate_totals<false>(op.activation, tile.rows, totals);
    switch (op.combine) {
        case Combine::store: return write_results<Combine::store>(op, panel, tile, totals);
        case Combine::add: return write_results<Combine::add>(op, panel, tile, totals);
        case Combine::multiply: return write_results<Combine::multiply>(op, panel, tile, totals);
    }
}

// A linear's input, and one panel of it for a tile of rows: the sums, and what follows them.

// `row` counts from the tile's first.
void prepare_row(const Linear& op, const RowTile& tile, int row, void* scratch) {
    const Matrix& matrix = *op.matrix;
    const bool floats = matrix.is_float(), reordered = !matrix.order.empty();
    const float* x = op.x.row(tile.first_row + row);
    float* copy = floats ? tile.floats + row * tile.float_stride : static_cast<float*>(scratch);
    if (!op.norm.weight.empty()) {
        normalize(op.norm, x, matrix.inputs, copy);
        x = copy;
    } else if (floats || reordered) {
        std::memcpy(copy, x, matrix.inputs * sizeof(float));
        x = copy;
    }
    if (floats) return;

    float* rest = copy + round_up(matrix.inputs + 1, kBlock);
    if (matrix.coding == Coding::table) return quantize_table_row(matrix, x, tile, row, rest);
    if (reordered) {
        copy[matrix.inputs] = 0;  // what padding reads
        x = rest;
        for (int input : matrix.order) *rest++ = copy[input];
    }
    quantize_row(matrix, x, tile, row, rest);
}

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
    const float* units = matrix.is_float() ? nullptr : tile.floats + matrix.groups();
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

template <class Weight>
void multiply_float_rows(const Matrix& matrix, int panel, const RowTile& tile, float* totals) {
    const auto* weights = reinterpret_cast<const Weight*>(matrix.panel(panel));
    const uintptr_t next = uintptr_t(weights) + 4096;
    constexpr size_t line = kPanel * sizeof(Weight);
    const Ahead ahead{{next, next + line, next + 2 * line, next + 3 * line}, 4 * line};
    for (int row = 0; row < tile.rows; row += kFloatTileRows)
        multiply_floats<Weight>(std::min(kFloatTileRows, tile.rows - row),
                                {tile.floats + row * tile.float_stride, tile.float_stride}, {weights, kPanel},
                                matrix.inputs, {totals + row * kPanel, kPanel}, false, ahead);
}

template <class Weight>
void read_float_row(const Matrix& matrix, int output, float* out) {
    const int n = output % kPanel;
    const auto* weights =
        reinterpret_cast<const Weight*>(matrix.panel(output / kPanel)) + n / kLanes * kLanes;
    for (int i = 0; i < matrix.inputs; ++i)
        out[i] = load_floats(weights + i * kPanel)[n % kLanes] * matrix.gain;
}

// `matrix` has a table, or is floats.
void read_row(const Matrix& matrix, int output, float* out) {
    if (matrix.coding == Coding::table) return read_table_row(matrix, output, out);
    (matrix.coding == Coding::halves ? read_float_row<half> : read_float_row<float>)(matrix, output, out);
}

void multiply_panel(const Linear& op, int panel, const RowTile& tile, void* scratch) {
    const Matrix& matrix = *op.matrix;
    alignas(kCacheLine) float totals[std::max(kTileRows, kTableTileRows) * kPanel];
    claim_outputs(op, panel, tile);
    switch (matrix.coding) {
        case Coding::nibbles: multiply_codes<Nibbles>(matrix, panel, tile, scratch, totals); break;
        case Coding::bytes: multiply_codes<Bytes>(matrix, panel, tile, scratch, totals); break;
        case Coding::table: multiply_table(matrix, panel, tile, totals); break;
        case Coding::halves: multiply_float_rows<half>(matrix, panel, tile, totals); break;
        case Coding::floats: multiply_float_rows<float>(matrix, panel, tile, totals);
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

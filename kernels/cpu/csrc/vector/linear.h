// A linear's input, and one panel of it for a tile of rows: the sums, and what follows them.

// `row` counts from the tile's first.
void prepare_row(const Matrix& matrix, const Norm& norm, const float* x, const RowTile& tile, int row,
                 void* scratch) {
    const bool floats = matrix.is_float(), reordered = !matrix.order.empty();
    float* copy = floats ? tile.floats + row * tile.float_stride : static_cast<float*>(scratch);
    if (!norm.weight.empty()) {
        normalize(norm, x, matrix.inputs, copy);
        x = copy;
    } else if (floats || reordered) {
        std::memcpy(copy, x, matrix.inputs * sizeof(float));
        x = copy;
    }
    if (floats) return;
    if (matrix.coding == Coding::words)
        return round_to_words(x, matrix.inputs, tile.floats + row * tile.float_stride);

    float* rest = copy + round_up(matrix.inputs + 1, kBlock);
    if (matrix.coding == Coding::table) return quantize_table_row(matrix, x, tile, row, rest);
    if (reordered) {
        copy[matrix.inputs] = 0;  // what padding reads
        x = rest;
        for (int input : matrix.order) *rest++ = copy[input];
    }
    quantize_row(matrix, x, tile, row, rest);
}

void copy_row(const Matrix& matrix, const RowTile& from, const RowTile& to, int row) {
    std::copy_n(from.floats, matrix.row_floats(), to.floats + row * to.float_stride);
    const size_t blocks = matrix.blocks, rows = to.rows;
    if (matrix.coding == Coding::table) {
        const auto* source = static_cast<const TableInputs*>(from.blocks);
        const TableRow target(matrix, to, row);
        for (size_t block = 0; block < blocks; ++block) target[block] = source[block];
    } else {
        const auto* source = static_cast<const InputBlock*>(from.blocks);
        auto* target = static_cast<InputBlock*>(to.blocks) + row;
        for (size_t block = 0; block < blocks; ++block) target[block * rows] = source[block];
    }
}

// Starts to fetch the output's cache lines, which another core has usually read last.
HALFBYTE_INLINE void claim_outputs(const Product& op, int panel, const RowTile& tile, Buffer to) {
    const float* out = to.row(tile.first_row) + panel * op.panel_outputs();
    for (int row = 0; row < tile.rows; ++row, out += to.width) {
        __builtin_prefetch(out, 1);
        if (!op.gated) __builtin_prefetch(out + kCacheLine / sizeof(float), 1);
    }
}

// Turns totals[rows][32] from the units of the matrix and of each row into true values, and adds the bias.
HALFBYTE_INLINE void scale_totals(const Product& op, int panel, const RowTile& tile, float* totals) {
    const Matrix& matrix = *op.matrix;
    const float gain = matrix.gain;
    const float* units = matrix.is_float() ? nullptr : tile.floats + matrix.row_floats() - 1;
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
void activate_totals(float limit, int rows, float* totals) {
    constexpr Activation second =
        Kind == Activation::limited_gate ? Activation::limited_up : Activation::none;
    for (int row = 0; row < rows; ++row, totals += kPanel)
        UNROLLED_FOR (int i = 0; i < (Gated ? kPanel / 2 : kPanel); i += kLanes) {
            const Floats result = activate(Kind, load<Floats>(totals + i), limit);
            store(totals + i,
                  Gated ? result * activate(second, load<Floats>(totals + kPanel / 2 + i), limit) : result);
        }
}

template <bool Gated>
HALFBYTE_INLINE void activate_totals(const Product& op, int rows, float* totals) {
    switch (op.activation) {
        case Activation::relu: return activate_totals<Activation::relu, Gated>(op.limit, rows, totals);
        case Activation::gelu: return activate_totals<Activation::gelu, Gated>(op.limit, rows, totals);
        case Activation::gelu_tanh:
            return activate_totals<Activation::gelu_tanh, Gated>(op.limit, rows, totals);
        case Activation::silu: return activate_totals<Activation::silu, Gated>(op.limit, rows, totals);
        case Activation::limited_gate:
            return activate_totals<Activation::limited_gate, Gated>(op.limit, rows, totals);
        case Activation::limited_up:
            return activate_totals<Activation::limited_up, false>(op.limit, rows, totals);
        case Activation::none:
            if (Gated) activate_totals<Activation::none, Gated>(op.limit, rows, totals);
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
void write_results(const Product& op, int panel, const RowTile& tile, const float* results, Buffer to) {
    const int first = panel * op.panel_outputs(), columns = std::min(op.panel_outputs(), op.columns - first);
    const size_t stride = to.width;
    float* out = to.row(tile.first_row) + first;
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

void multiply_on_vectors(const Matrix& matrix, int panel, const RowTile& tile, void* scratch, float* totals) {
    switch (matrix.coding) {
        case Coding::nibbles: multiply_nibbles(matrix, panel, tile, scratch, totals); break;
        case Coding::bytes: multiply_codes<Bytes>(matrix, panel, tile, scratch, totals); break;
        case Coding::table: for_table<TableProducts>(matrix)(matrix, panel, tile, totals); break;
        case Coding::words: multiply_word_rows(matrix, panel, tile, totals); break;
        case Coding::halves: multiply_float_rows<half>(matrix, panel, tile, totals); break;
        case Coding::floats: multiply_float_rows<float>(matrix, panel, tile, totals);
    }
}

// Turns totals[rows][32] into the panel's outputs.
void finish_panel(const Product& op, int panel, const RowTile& tile, float* totals, Buffer out) {
    scale_totals(op, panel, tile, totals);
    if (tile.updates) add_updates(panel, tile, totals);
    if (op.gated)
        activate_totals<true>(op, tile.rows, totals);
    else
        activate_totals<false>(op, tile.rows, totals);
    switch (op.combine) {
        case Combine::store: return write_results<Combine::store>(op, panel, tile, totals, out);
        case Combine::add: return write_results<Combine::add>(op, panel, tile, totals, out);
        case Combine::multiply: return write_results<Combine::multiply>(op, panel, tile, totals, out);
    }
}

void multiply_panels(const Product& op, int first, int count, const RowTile& tile, Buffer out,
                     void* scratch) {
    const Matrix& matrix = *op.matrix;
    const int end = std::min(first + count, matrix.panels);
    const auto fetch = [&](int panel) {
        claim_outputs(op, panel, tile, out);
        if (tile.updates) fetch_updates(panel, tile);
    };
    if constexpr (kBands)
        if (matrix.has_bands(tile.rows)) {
            BandTotals totals;
            for (int panel = first; panel < end; ++panel) fetch(panel);
            for_table<BandProducts>(matrix)(matrix, first, tile, totals);
            for (int panel = first; panel < end; ++panel)
                finish_panel(op, panel, tile, totals.panels[panel - first], out);
            return;
        }
    const auto multiply = tile.rows < matrix.unit.fewest_rows ? multiply_on_vectors : matrix.unit.multiply;
    for (int panel = first; panel < end; ++panel) {
        alignas(kCacheLine) float totals[kMostTileRows * kPanel];
        fetch(panel);
        multiply(matrix, panel, tile, scratch, totals);
        finish_panel(op, panel, tile, totals, out);
    }
}

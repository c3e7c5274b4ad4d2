// Norms, and the quantization of a linear's input to 8 bits.

void normalize(const Norm& norm, const float* x, int width, float* out) {
    const int whole = width / kLanes * kLanes;
    float mean = 0;
    if (norm.centered) {
        Floats sums{};
        for (int i = 0; i < whole; i += kLanes) sums += load<Floats>(x + i);
        mean = reduce_sum(sums);
        for (int i = whole; i < width; ++i) mean += x[i];
        mean /= float(width);
    }
    Floats squares{};
    for (int i = 0; i < whole; i += kLanes) {
        const Floats centered = load<Floats>(x + i) - mean;
        squares += centered * centered;
    }
    float total = reduce_sum(squares);
    for (int i = whole; i < width; ++i) total += (x[i] - mean) * (x[i] - mean);
    const float factor = 1 / std::sqrt(total / float(width) + norm.eps);

    const float *weight = norm.weight.data(), *bias = norm.bias.data();
    if (norm.bias.empty())
        for (int i = 0; i < width; ++i) out[i] = (x[i] - mean) * factor * weight[i];
    else
        for (int i = 0; i < width; ++i) out[i] = (x[i] - mean) * factor * weight[i] + bias[i];
}

// 32 inputs of one row. Input i is codes[i] * step * the row's unit.
//
// A multiplication takes four inputs in each lane. With plain weights all lanes want the same four, which
// costs a broadcast. With staggered weights lane j wants those 4 * j further on, so the operand is just the
// memory there, if the codes start over after the last.
struct InputBlock {
    int8_t codes[kStaggered ? 2 * kBlock - 4 : kBlock];
    union {
        float step;
        int16_t whole_steps[2];  // twice the same, for nibbles with kShortSums
    };

    HALFBYTE_INLINE Ints operand(int line) const {
        return kStaggered ? load<Ints>(codes + 4 * line) : splat_word(codes + 4 * line);
    }
};

constexpr int kMostWholeSteps = 32767;

HALFBYTE_INLINE float largest_size(const float* x, int count) {
    Floats peaks = splat(1e-20f);
    int i = 0;
    for (; i + kLanes <= count; i += kLanes) peaks = maximum(peaks, absolute(load<Floats>(x + i)));
    for (; i < count; ++i) peaks = maximum(peaks, splat(std::abs(x[i])));
    return reduce_max(peaks);
}

// Of the sums x[2i] + x[2i + 1] in a block.
HALFBYTE_INLINE float largest_pair(const float* x) {
    float pairs[kBlock / 2];
    for (int i = 0; i < kBlock / 2; ++i) pairs[i] = x[2 * i] + x[2 * i + 1];
    return largest_size(pairs, kBlock / 2);
}

// Returns lane-wise sums of the values as quantized, in units.
HALFBYTE_INLINE Floats quantize_block(const float* x, Coding coding, float per_unit, InputBlock& block) {
    float step = largest_size(x, kBlock) * (per_unit / 127);
    if (!kShortSums) {
        block.step = step;
    } else if (coding == Coding::bytes) {
        // Two codes of 255 times two inputs fit in 16 bits, if the inputs add up to 128 or less.
        block.step = step = std::max(step, largest_pair(x) * (per_unit / 126));
    } else {
        const int whole = step < kMostWholeSteps ? int(step) + 1 : kMostWholeSteps;
        block.whole_steps[0] = block.whole_steps[1] = int16_t(whole);
        step = float(whole);
    }
    const Floats inverse = splat(per_unit / step);
    Floats sums{};
    UNROLLED_FOR (int i = 0; i < kBlock; i += kLanes) {
        const Floats shifted = multiply_add(load<Floats>(x + i), inverse, splat(kRounder));
        int8_t codes[kLanes];
        store_low_bytes(codes, Ints(shifted));
        std::memcpy(block.codes + i, codes, kLanes);
        if (kStaggered) std::memcpy(block.codes + kBlock + i, codes, std::min(kLanes, kBlock - 4 - i));
        sums += shifted - kRounder;
    }
    return sums * step;
}

// `row` counts from the tile's first.
void prepare_row(const Linear& op, const RowTile& tile, int row, void* scratch) {
    const Matrix& matrix = *op.matrix;
    const Coding coding = matrix.coding;
    const bool halves = coding == Coding::halves, reordered = !matrix.order.empty();
    const float* x = op.x.row(tile.first_row + row);
    float* floats = tile.floats + row * tile.float_stride;
    float* copy = halves ? floats : static_cast<float*>(scratch);
    if (!op.norm.weight.empty()) {
        normalize(op.norm, x, matrix.inputs, copy);
        x = copy;
    } else if (halves || reordered) {
        std::memcpy(copy, x, matrix.inputs * sizeof(float));
        x = copy;
    }
    if (halves) return;
    copy[matrix.inputs] = 0;  // what padding reads

    const bool whole_steps = kShortSums && coding == Coding::nibbles;
    const float unit = whole_steps ? largest_size(x, matrix.inputs) / (127 * kMostWholeSteps) : 1;
    const float per_unit = 1 / unit;
    const int groups = matrix.groups(), rows = tile.rows;
    InputBlock* blocks = static_cast<InputBlock*>(tile.blocks) + row;
    const int32_t* order = matrix.order.data();
    for (int group = 0, block = 0; group < groups; ++group) {
        Floats sums{};
        for (const int end = block + matrix.group_blocks[group]; block < end; ++block) {
            float gathered[kBlock];
            if (reordered)
                for (int i = 0; i < kBlock; ++i) gathered[i] = x[order[block * kBlock + i]];
            sums += quantize_block(reordered ? gathered : x + block * kBlock, coding, per_unit,
                                   blocks[block * rows]);
        }
        floats[group] = reduce_sum(sums);
    }
    floats[groups] = unit;
}

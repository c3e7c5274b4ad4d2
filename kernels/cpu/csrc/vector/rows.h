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
        int32_t whole_steps;  // for nibbles with kShortSums: an integer, in both 16-bit halves
    };

    HALFBYTE_INLINE Ints operand(int line) const {
        return kStaggered ? load<Ints>(codes + 4 * line) : splat_word(codes + 4 * line);
    }
};

constexpr int kMostWholeSteps = 32767;

template <int Count>
HALFBYTE_INLINE float largest_size(const float* x) {
    Floats peaks = splat(1e-20f);
    UNROLLED_FOR (int i = 0; i < Count; i += kLanes) peaks = maximum(peaks, absolute(load<Floats>(x + i)));
    return reduce_max(peaks);
}

// The smallest step that a block's codes may have.
HALFBYTE_INLINE float finest_step(const float* x, Coding coding) {
    const float step = largest_size<kBlock>(x) * (1.f / 127);
    if (!kShortSums || coding == Coding::nibbles) return step;
    // Two weight codes of 255 times two inputs fit in 16 bits only if the inputs add up to 128 or less.
    float pairs[kBlock / 2];
    for (int i = 0; i < kBlock / 2; ++i) pairs[i] = x[2 * i] + x[2 * i + 1];
    return std::max(step, largest_size<kBlock / 2>(pairs) * (1.f / 126));
}

// Rounds steps up to whole multiples of a unit, in which they are then counted. Gives the unit.
// A block whose inputs are 30,000 times smaller than the row's largest starts to lose bits.
HALFBYTE_INLINE float make_steps_whole(float* steps, int count, int most = kMostWholeSteps) {
    const float unit = *std::max_element(steps, steps + count) / float(most), per_unit = 1 / unit;
    for (int i = 0; i < count; ++i) steps[i] = float(int(std::min(float(most - 1), steps[i] * per_unit)) + 1);
    return unit;
}

// Returns lane-wise sums of the codes.
HALFBYTE_INLINE Floats round_block(const float* x, float step, InputBlock& block) {
    const Floats inverse = splat(1 / step);
    Floats sums{};
    UNROLLED_FOR (int i = 0; i < kBlock; i += kLanes) {
        const Floats shifted = multiply_add(load<Floats>(x + i), inverse, splat(kRounder));
        int8_t codes[kLanes];
        store_low_bytes(codes, Ints(shifted));
        std::memcpy(block.codes + i, codes, kLanes);
        if (kStaggered) std::memcpy(block.codes + kBlock + i, codes, std::min(kLanes, kBlock - 4 - i));
        sums += shifted - kRounder;
    }
    return sums;
}

// `x` is whole blocks in the matrix's order, and `steps` is room for a float for each.
void quantize_row(const Matrix& matrix, const float* x, const RowTile& tile, int row, float* steps) {
    const Coding coding = matrix.coding;
    const int blocks = matrix.blocks, rows = tile.rows;
    for (int index = 0; index < blocks; ++index) steps[index] = finest_step(x + index * kBlock, coding);
    const bool whole = kShortSums && coding == Coding::nibbles;
    const float unit = whole ? make_steps_whole(steps, blocks) : 1;

    InputBlock* block = static_cast<InputBlock*>(tile.blocks) + row;
    float* summary = tile.floats + row * tile.float_stride;
    for (int left : matrix.group_blocks) {
        Floats sums{};
        for (; left > 0; --left, x += kBlock, block += rows) {
            const float step = *steps++;
            if (whole)
                block->whole_steps = int32_t(step) * 0x10001;
            else
                block->step = step;
            sums += round_block(x, step * unit, *block) * step;
        }
        *summary++ = reduce_sum(sums);
    }
    *summary = unit;
}

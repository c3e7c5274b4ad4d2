// The quantization of a linear's input to 8 bits, for a matrix with a table.

HALFBYTE_INLINE Ints splat_int(const int32_t* from) {
    return splat_word(reinterpret_cast<const int8_t*>(from));
}

// There are 32 registers of 16 lanes, and sums are 32 bits from the start. See table_bands.h.
constexpr bool kBands = kLanes == 16 && !kShortSums;
constexpr int kBandRows = 3;

// With bands a sum starts from the bits of kRounder, and so ends as the float kRounder + the sum. Times the
// step, less kRounder * step, that is what converting and multiplying give, in one instruction.
constexpr int32_t kEmptySum = kBands ? 0x4B400000 : 0;

// The products that share one integer sum, and what becomes of it.
enum class Sums {
    whole,   // a block's 32
    halves,  // 16, since more would overflow 16 bits; the two are added once they are widened
    groups,  // 16, each with its own scale
};

// 32 inputs of one row. Input i is codes[i] * step * the row's unit.
struct TableInputs {
    int8_t codes[kBlock];
    int32_t step;  // with kShortSums an integer, in both 16-bit halves; otherwise a float's bits
    // One for each sum. With offsets, it is the float that multiplies the offset. Without, it is the sum's
    // first value, kEmptySum + base * codes, so that unsigned bytes give the sum of the table's signed
    // values. With bands, a block of one sum has the float -kRounder * step in the second.
    int32_t extras[2];
};

// One row's blocks in a tile, which is [chunks][bands][blocks][rows of the band]. Without bands, all the rows
// are one.
class TableRow {
  public:
    HALFBYTE_INLINE TableRow(const Matrix& matrix, const RowTile& tile, int row)
        : tile_(static_cast<TableInputs*>(tile.blocks)), blocks_(matrix.blocks), rows_(tile.rows) {
        const bool bands = matrix.has_bands(tile.rows);
        within_ = bands ? row % kBandRows : row, above_ = row - within_;
        height_ = bands ? std::min<size_t>(kBandRows, rows_ - above_) : rows_;
    }

    HALFBYTE_INLINE TableInputs& operator[](size_t block) const {
        if constexpr (!kBands) return tile_[block * rows_ + within_];
        const size_t first = block - block % kChunkBlocks;
        const size_t chunk_blocks = std::min<size_t>(kChunkBlocks, blocks_ - first);
        return tile_[first * rows_ + above_ * chunk_blocks + (block - first) * height_ + within_];
    }

  private:
    TableInputs* tile_;
    size_t blocks_, rows_, above_, within_, height_;
};

// How this instruction set multiplies by a table.
struct TableArithmetic {
    int base;  // a value, less the byte that multiplies in its place
    Sums sums;
    // A sum of products is at most radius * (the sum of the inputs' sizes) + centre * (the size of their
    // sum).
    float radius, centre;

    explicit TableArithmetic(const Matrix& matrix) {
        const Table& table = matrix.table;
        const int range = table.highest - table.lowest;
        base = table.lowest + (table.looked_up || matrix.bits == 8 ? kByteBias : 0);
        radius = 0.5f * float(range);
        centre = table.offsets ? radius : 0.5f * float(std::abs(table.highest + table.lowest));
        sums = table.group_size < kBlock            ? Sums::groups
               : kShortSums && radius + centre > 32 ? Sums::halves
                                                    : Sums::whole;
    }

    int sum_inputs() const { return sums == Sums::whole ? kBlock : kBlock / 2; }
    // Whether codes of up to 127 could overflow a 16-bit sum, which takes half of `sum_inputs`.
    bool may_overflow() const {
        return kShortSums && (radius + centre) * 127 * float(sum_inputs() / 2) > 32767;
    }
};

// Of each 4 lanes, 0 and 1 feed one 16-bit sum and the rest the other. Gives each lane the total of its sum.
HALFBYTE_INLINE Floats short_totals(Floats values) {
    const Floats pairs = values + swap_lanes<1>(values);
    const Floats fours = pairs + swap_lanes<4>(pairs);
    return kLanes > 8 ? fours + swap_lanes<8>(fours) : fours;
}

// The smallest step at which no 16-bit sum overflows, whatever the weights. A block with one large input,
// which is the kind that brings most of the error, keeps about the step that it would have anyway.
template <int SumInputs>
HALFBYTE_INLINE float safe_step(const float* x, const TableArithmetic& arithmetic) {
    // Rounding may add a half to each input.
    const float room = 32767 - (arithmetic.radius + arithmetic.centre) * (SumInputs / 4 + 1);
    const float per_size = arithmetic.radius / room, per_sum = arithmetic.centre / room;
    // A pair of products saturates where a sum would wrap around, so it has to fit by itself.
    const float per_pair = 1 / (32767 / (2 * arithmetic.radius) - 2);
    Floats steps = splat(1e-22f);
    UNROLLED_FOR (int first = 0; first < kBlock; first += SumInputs) {
        Floats sums{}, sizes{};
        UNROLLED_FOR (int i = 0; i < SumInputs; i += kLanes) {
            const Floats values = load<Floats>(x + first + i);
            sums += values;
            sizes += absolute(values);
            steps = maximum(steps, absolute(values) * (1.f / 127));
            if (SumInputs < kBlock)
                steps = maximum(steps, absolute(values + swap_lanes<1>(values)) * per_pair);
        }
        steps = maximum(steps, short_totals(sizes) * per_size + absolute(short_totals(sums)) * per_sum);
    }
    return reduce_max(steps);
}

// The low 16 bits of a small whole float.
HALFBYTE_INLINE uint32_t low_bits(float whole) {
    const float shifted = whole + kRounder;
    return load<uint32_t>(&shifted) & 0xFFFF;
}

// Rounds whole blocks into a row of the tile. Gives 0, or NaN if an input is not finite.
template <int SumInputs, bool Offsets>
float round_table_inputs(const float* x, const float* steps, float unit, int base, int blocks, TableRow row) {
    Floats all{};
    for (int index = 0; index < blocks; ++index, x += kBlock) {
        TableInputs* block = &row[index];
        float step = steps[index];
        if constexpr (kBands) {
            store(&step, load<uint32_t>(&step) & ~3u);  // two bits less make kRounder * step exact
            store(block->extras + 1, -kRounder * step);
            all += -kRounder * step * 0;  // if that overflows, the row is NaN in any tile
        }
        block->step = kShortSums ? int32_t(step) * 0x10001 : load<int32_t>(&step);
        const Floats inverse = splat(1 / (step * unit));
        UNROLLED_FOR (int part = 0; part < kBlock / SumInputs; ++part) {
            Floats sums{};
            UNROLLED_FOR (int i = part * SumInputs; i < (part + 1) * SumInputs; i += kLanes) {
                const Floats shifted = multiply_add(load<Floats>(x + i), inverse, splat(kRounder));
                store_low_bytes(block->codes + i, Ints(shifted));
                sums += shifted - kRounder;
            }
            all += sums;
            if constexpr (Offsets) {
                store(block->extras + part, reduce_sum(sums) * step);
            } else if constexpr (kShortSums) {
                const Floats starts = short_totals(sums) * float(base);
                store(block->extras + part, low_bits(starts[0]) | low_bits(starts[2]) << 16);
            } else {
                block->extras[part] = kEmptySum + int16_t(low_bits(reduce_sum(sums))) * base;
            }
        }
    }
    return reduce_sum(all) * 0;
}

// `steps` is room for a float for each block.
void quantize_table_row(const Matrix& matrix, const float* x, const RowTile& tile, int row, float* steps) {
    const TableArithmetic arithmetic(matrix);
    const int blocks = matrix.blocks;
    const bool whole = arithmetic.sums == Sums::whole;
    if (!arithmetic.may_overflow())
        for (int i = 0; i < blocks; ++i) steps[i] = largest_size<kBlock>(x + i * kBlock) * (1.f / 127);
    else if (whole)
        for (int i = 0; i < blocks; ++i) steps[i] = safe_step<kBlock>(x + i * kBlock, arithmetic);
    else
        for (int i = 0; i < blocks; ++i) steps[i] = safe_step<kBlock / 2>(x + i * kBlock, arithmetic);
    // Two halves, each times the step, have to fit 32 bits together.
    const int most_steps = arithmetic.sums == Sums::halves ? kMostWholeSteps / 2 : kMostWholeSteps;
    const float unit = kShortSums ? make_steps_whole(steps, blocks, most_steps) : 1;

    const auto round = matrix.table.offsets
                           ? whole ? round_table_inputs<kBlock, true> : round_table_inputs<kBlock / 2, true>
                       : whole ? round_table_inputs<kBlock, false>
                               : round_table_inputs<kBlock / 2, false>;
    tile.floats[row * tile.float_stride] =
        unit + round(x, steps, unit, arithmetic.base, blocks, TableRow(matrix, tile, row));
}

// Reads a panel of a matrix with a table: its scales and offsets as floats, and what lies ahead.

// The scales and offsets of one chunk of a panel, for each group.
struct Levels {
    alignas(kCacheLine) float scales[kChunkInputs / kSmallestGroup][kPanel];
    float offsets[kChunkInputs / kSmallestGroup][kPanel];
};

template <ScaleType Type>
HALFBYTE_INLINE Floats load_scales(const uint8_t* scales, int column) {
    if constexpr (Type == ScaleType::float16) {
        return load_halves(reinterpret_cast<const half*>(scales) + column);
    } else if constexpr (Type == ScaleType::bfloat16) {
        return load_brain_halves(reinterpret_cast<const uint16_t*>(scales) + column);
    } else {  // a sign, 4 bits of exponent and 3 of fraction
        const Ints bits = load_bytes(scales + column), size = bits & 0x7F;
        const Floats value = select(size < 8, to_floats(size) * 0x1p-9f, Floats((size << 20) + (120 << 23)));
        return Floats(Words(value) | Words(bits & 0x80) << 24);
    }
}

// to[groups][32] = floats[32] * integers[groups][32], where the integers may be null.
template <ScaleType Type>
HALFBYTE_INLINE void expand_level(const uint8_t* floats, const uint8_t* integers, int groups, float* to) {
    Floats values[kPanelVectors];
    UNROLLED_FOR (int v = 0; v < kPanelVectors; ++v) values[v] = load_scales<Type>(floats, v * kLanes);
    if (integers)
        for (; groups > 0; --groups, integers += kPanel, to += kPanel)
            UNROLLED_FOR (int v = 0; v < kPanelVectors; ++v)
                store(to + v * kLanes, values[v] * to_floats(load_signed_bytes(integers + v * kLanes)));
    else
        for (; groups > 0; --groups, to += kPanel)
            UNROLLED_FOR (int v = 0; v < kPanelVectors; ++v) store(to + v * kLanes, values[v]);
}

// The same for scales and offsets at once, whose integers share bytes.
template <ScaleType Type>
HALFBYTE_INLINE void expand_paired(const uint8_t* scales, const uint8_t* offsets, const uint8_t* pairs,
                                   int first, int end, Levels& levels) {
    UNROLLED_FOR (int column = 0; column < kPanel; column += kLanes) {
        const Floats scale = load_scales<Type>(scales, column), offset = load_scales<Type>(offsets, column);
        for (int group = first; group < end; ++group) {
            const Ints both = load_bytes(pairs + (group - first) * kPanel + column);
            store(levels.scales[group] + column, scale * to_floats(both & 15));
            store(levels.offsets[group] + column, offset * to_floats(both >> 4));
        }
    }
}

template <ScaleType Type>
void expand_records(const Table& table, const uint8_t* record, int groups, Levels& levels) {
    constexpr int float_bytes = kPanel * (Type == ScaleType::float8 ? 1 : 2);
    const size_t record_bytes = table.record_bytes() * kPanel;
    const int count = table.block_groups;
    if (count == 1 && !table.subscales && !table.offsets) {
        for (int group = 0; group < groups; ++group, record += float_bytes)
            expand_level<Type>(record, nullptr, 1, levels.scales[group]);
        return;
    }
    for (int group = 0; group < groups; group += count, record += record_bytes) {
        const uint8_t* subscales = record + float_bytes * (1 + table.offsets);
        if (table.paired) {
            expand_paired<Type>(record, record + float_bytes, subscales, group, group + count, levels);
            continue;
        }
        const uint8_t* suboffsets = subscales + table.subscales * count * kPanel;
        expand_level<Type>(record, table.subscales ? subscales : nullptr, count, levels.scales[group]);
        if (table.offsets)
            expand_level<Type>(record + float_bytes, table.suboffsets ? suboffsets : nullptr, count,
                               levels.offsets[group]);
    }
}

// Expands the levels of a chunk of `blocks`. The offsets take in `base`, so that
// they go with bytes and not with the table's values.
HALFBYTE_INLINE void expand_levels(const Table& table, int base, const uint8_t* record, int blocks,
                                   Levels& levels) {
    const int groups = table.group_size < kBlock ? 2 * blocks : blocks;
    const auto expand = table.scale_type == ScaleType::float16    ? expand_records<ScaleType::float16>
                        : table.scale_type == ScaleType::bfloat16 ? expand_records<ScaleType::bfloat16>
                                                                  : expand_records<ScaleType::float8>;
    expand(table, record, groups, levels);
    if (table.offsets && base)
        for (int group = 0; group < groups; ++group)
            for (int n = 0; n < kPanel; ++n)
                levels.offsets[group][n] += levels.scales[group][n] * float(base);
}

// Fetches what lies some way past a panel's present block, a little at a time, since a burst of fetches would
// wait for free buffers. Near a panel's end that is the next panel, which is usually the thread's next task.
class Fetcher {
  public:
    // `tall` says that several rows pass by each block.
    HALFBYTE_INLINE Fetcher(const Matrix& matrix, int panel, bool tall)
        : share_(matrix.table.block_level_bytes) {
        levels_ = uintptr_t(matrix.chunk_levels(panel, 0));
        if (matrix.reading.one_stream) {
            // A longer block's own lines already reach further ahead.
            const int near = kNearBytes / plane_lines(matrix.bits);
            codes_ = levels_ + (matrix.reading.fetch_near && !tall ? near : kStreamAheadBytes);
            levels_ = codes_ + matrix.block_stride;
            code_step_ = level_step_ = matrix.block_stride + share_;
        } else {
            codes_ = uintptr_t(matrix.panel(panel)) + kPrefetchBytes * (tall ? 2 : 1);
            levels_ += 2 * kChunkBlocks * share_;
            code_step_ = matrix.block_stride, level_step_ = share_;
        }
    }

    uintptr_t codes() const { return codes_; }

    // Fetches a block's share of the levels, and moves on to the next block.
    HALFBYTE_INLINE void advance() {
        prefetch(levels_);
        prefetch(levels_ + share_ / 2);
        codes_ += code_step_, levels_ += level_step_;
    }

  private:
    static constexpr int kStreamAheadBytes = 8192;

    uintptr_t codes_, levels_;
    size_t share_, code_step_, level_step_;
};

// The weights of one output, as floats.
void read_table_row(const Matrix& matrix, int output, float* out) {
    const Table& table = matrix.table;
    const int panel = output / kPanel, n = output % kPanel, base = TableArithmetic(matrix).base;
    Fetcher fetcher(matrix, panel, true);
    Levels levels;
    UnpackedBlock unpacked;
    for (int block = 0; block < matrix.blocks; ++block, fetcher.advance()) {
        const int first = block * kBlock % kChunkInputs;
        if (first == 0)
            expand_levels(table, 0, matrix.chunk_levels(panel, block / kChunkBlocks),
                          std::min(kChunkBlocks, matrix.blocks - block), levels);
        for_reader<UnpackBlock>(matrix)(matrix, matrix.block_codes(panel, block), fetcher.codes(), unpacked);
        for (int line = 0; line < kBlockLines; ++line) {
            const int group = (first + 4 * line) / table.group_size;
            const float offset = table.offsets ? levels.offsets[group][n] : 0;
            const uint32_t bytes = unpacked.lines[n / kLanes][line][n % kLanes];
            for (int i = 0; i < 4; ++i) {
                const int byte = kByteBias ? int8_t(bytes >> 8 * i) : uint8_t(bytes >> 8 * i);
                *out++ = (float(byte + base) * levels.scales[group][n] + offset) * matrix.gain;
            }
        }
    }
}

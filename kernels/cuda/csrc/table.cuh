// The layout of weights with a table, as tables.py writes it, and their conversion to float16.
//
// Tiles and stages are those of weights.cuh, and a stage has 128 owners: owner = 64 half + 32 panel + 4 g + t holds the
// inputs 64 half + 16 t + (0 to 15) of the outputs 64 panel + 8 i + g, for i up to 7. An mma may take its inputs in any
// order. In this one an owner's inputs lie in one group, so it finds 8 scales for 128 weights. That is cheap enough for
// the form of the scales to be an argument, and not a compiled variant.
//   codes   [tile][stage][bits][owner][4 words]
//   floats  [tile][stage >> block_shift][level][panel][g][block][i], float16; level 0 is scales, and 1 offsets
//   bytes   [tile][stage][level][panel][g][group][i]: integers plus 128, or with no floats, unsigned E4M3 scales
//
// A unit is 8 inputs of one output; unit 8 q + i has the owner's inputs 8 q + (0 to 7). At 8 bits it is two words of
// bytes in order. Otherwise word u has the low four bits of unit u: in order if they are looked up, and else with
// inputs 2 v and 2 v + 1 in nibbles v and v + 4. The words from 16 on have the higher bits in the same nibbles, with
// four units side by side in a nibble at 5 bits, and two at 6.
#include "ptx.cuh"

constexpr int kStageInputs = 128;
constexpr int kChunkBytes = 128 * 16;  // four words of each owner

// In float16, 1024 has a last place of 1: or-ing a small integer into its bits adds that integer.
constexpr unsigned kPair1024 = 0x64006400;
constexpr unsigned kPair1152 = 0x64806480;
constexpr unsigned kPair960 = 0x63806380;
constexpr unsigned kPairOne = 0x3C003C00;
constexpr unsigned kPairSixteenth = 0x2C002C00;

// A code stands for code - zero + center. If `looks_up`, it is first replaced by that byte of the four table words. The
// sizes in bytes are a stage's; as arguments they take no registers.
#define MATRIX_PARAMETERS \
    const char *codes, const char *floats, const char *bytes, int code_bytes, int float_bytes, int byte_bytes, \
        int levels, int stage_blocks, int block_shift, int stage_groups, int bits, int looks_up, int table0, \
        int table1, int table2, int table3, float zero, float center
#define MATRIX \
    Matrix{codes, floats, bytes, code_bytes, float_bytes, byte_bytes, levels, stage_blocks, block_shift, stage_groups, \
           bits, looks_up, {table0, table1, table2, table3}, zero, center}

struct Matrix {
    const char *codes, *floats, *bytes;
    int code_bytes, float_bytes, byte_bytes, levels, stage_blocks, block_shift, stage_groups, bits, looks_up, table[4];
    float zero, center;

    // Stages are counted through all tiles.
    DEVICE const char* codes_of(unsigned stage) const { return codes + times(stage, code_bytes); }
    DEVICE const char* floats_of(unsigned stage) const { return floats + times(stage >> block_shift, float_bytes); }
    DEVICE const char* bytes_of(unsigned stage) const { return bytes + times(stage, byte_bytes); }
    static DEVICE unsigned long long times(unsigned a, unsigned b) { return (unsigned long long)a * b; }

    // The table's bytes for the four lowest nibbles of `indices` (each code & 7) and of `sides` (4 (code / 8) + place).
    DEVICE unsigned look_up(unsigned indices, unsigned sides) const {
        const unsigned low = permute_bytes(table[0], table[1], indices);
        return permute_bytes(low, permute_bytes(table[2], table[3], indices), sides);
    }
};

DEVICE int first_input_of(int owner) { return owner / 64 * 64 + owner % 4 * 16; }

// Which of a level's runs of eight values is an owner's, if a stage has `count` for each output.
DEVICE int level_index(int owner, int count) {
    return owner % 64 / 4 * count + unsigned(first_input_of(owner) * count) / kStageInputs;
}

DEVICE void load_words(unsigned* words, const char* from) {
    const uint4 v = load<uint4>(from);
    words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
}

// Eight bytes as pairs, each byte with `above` as its high byte.
DEVICE void load_byte_pairs(unsigned (&pairs)[4], const char* from, unsigned above) {
    const uint2 v = load<uint2>(from);
#pragma unroll
    for (int j = 0; j < 4; ++j) pairs[j] = pick_bytes(j < 2 ? v.x : v.y, above, j % 2 ? 0x5352 : 0x5150);
}

// The scales and offsets of an owner's eight outputs, two to a pair.
struct Levels {
    unsigned scale[4], offset[4];

    // `floats` and `bytes` are a stage's.
    DEVICE Levels(const Matrix& matrix, const char* floats, const char* bytes, int owner) {
        floats += 16 * level_index(owner, matrix.stage_blocks), bytes += 8 * level_index(owner, matrix.stage_groups);
#pragma unroll
        for (int j = 0; j < 4; ++j) offset[j] = 0;
        if (!matrix.stage_blocks) {
            load_byte_pairs(scale, bytes, 0);
#pragma unroll
            for (int j = 0; j < 4; ++j) scale[j] <<= 7;  // E4M3 in float16's fields is 1/256 of its value
            return;
        }
        unsigned d[4], s[4];
        read(d, s, floats, bytes, matrix.stage_groups);
#pragma unroll
        for (int j = 0; j < 4; ++j) scale[j] = pair_multiply(d[j], s[j]);
        if (matrix.levels == 1) return;

        // scale * code and the offset nearly cancel, which would magnify their roundings. So codes are taken about
        // their center, and the offset becomes the weight there, from the scale and from what its rounding lost.
        unsigned m[4], t[4];
        read(m, t, floats + 256 * matrix.stage_blocks, bytes + 128 * matrix.stage_groups, matrix.stage_groups);
        const unsigned center = floats_to_pair(matrix.center, matrix.center);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const unsigned lost = pair_fma(d[j], s[j], scale[j] ^ 0x80008000);
            offset[j] = pair_fma(lost, center, pair_fma(m[j], t[j], pair_multiply(scale[j], center)));
        }
    }

    static DEVICE void read(unsigned (&blocks)[4], unsigned (&groups)[4], const char* floats, const char* bytes,
                            bool has_bytes) {
        load_words(blocks, floats);
#pragma unroll
        for (int j = 0; j < 4; ++j) groups[j] = kPairOne;
        if (!has_bytes) return;
        load_byte_pairs(groups, bytes, kPair1024);
#pragma unroll
        for (int j = 0; j < 4; ++j) groups[j] = pair_subtract(groups[j], kPair1152);
    }
};

// The units 8 q + (0 to 7) of an owner.
template <int BITS, bool LOOKS_UP = false>
struct Codes {
    unsigned words[2 * BITS];

    DEVICE void read(const char* stage, int owner, int q) {
        constexpr int kChunks = BITS == 8 ? 4 : 2;
        stage += 16 * owner;
#pragma unroll
        for (int i = 0; i < kChunks; ++i) load_words(words + 4 * i, stage + (kChunks * q + i) * kChunkBytes);
        if constexpr (BITS == 6) load_words(words + 8, stage + (4 + q) * kChunkBytes);
        if constexpr (BITS == 5) {
            const uint2 v = load<uint2>(stage + 4 * kChunkBytes + 8 * q);
            words[8] = v.x, words[9] = v.y;
        }
    }

    // The eight weights of output i, in order.
    DEVICE void dequantize(unsigned (&pairs)[4], const Matrix& matrix, const Levels& levels, int i) const {
        const unsigned zero = floats_to_pair(1024 + matrix.zero, 1024 + matrix.zero);
#pragma unroll
        for (int c = 0; c < 2; ++c) {
            unsigned &first = pairs[2 * c], &second = pairs[2 * c + 1];
            if constexpr (BITS == 8 || LOOKS_UP) {
                const unsigned values = four_bytes(matrix, i, c);
                first = pair_subtract(pick_bytes(values, kPair1024, 0x5150), zero);
                second = pair_subtract(pick_bytes(values, kPair1024, 0x5352), zero);
            } else {
                // An odd nibble is left in place, where it reads as 1024 + 16 code.
                const unsigned word = words[i] >> 8 * c;
                first = pair_subtract(and_or(word, 0x000F000F, high_bits(i, c, 4)), zero);
                second = and_or(word, 0x00F000F0, high_bits(i, c, 8));
                second = pair_fma(second, kPairSixteenth, pair_subtract(kPair960, zero));
            }
        }
        const unsigned scale = pair_repeat(levels.scale[i / 2], i % 2);
        const unsigned offset = pair_repeat(levels.offset[i / 2], i % 2);
#pragma unroll
        for (int v = 0; v < 4; ++v) pairs[v] = pair_fma(pairs[v], scale, offset);
    }

    // Of inputs 4 c + (0 to 3).
    DEVICE unsigned four_bytes(const Matrix& matrix, int i, int c) const {
        if constexpr (LOOKS_UP) {
            const unsigned indices = and_or(words[i], 0x77777777, 0);
            return matrix.look_up(indices >> 16 * c, and_or(words[i] >> 1, 0x44444444, 0x32103210) >> 16 * c);
        } else {
            return words[2 * i + c];
        }
    }

    // A pair of 1024, with the higher bits of pair 2 c at bit 4 or those of pair 2 c + 1 at bit 8.
    DEVICE unsigned high_bits(int i, int c, int at) const {
        if constexpr (BITS == 4) {
            return kPair1024;
        } else {
            constexpr int kHigh = BITS - 4, kUnits = 4 / kHigh;
            const unsigned word = words[8 + i / kUnits];
            const int shift = i % kUnits * kHigh;
            const unsigned mask = ((1 << kHigh) - 1) * 0x00010001 << at;
            return and_or(c ? word >> (4 + shift) : word << (4 - shift), mask, kPair1024);
        }
    }
};

// Calls `work` with an empty Codes of the matrix's kind. All threads take the same branch.
template <class Work>
DEVICE void with_codes(const Matrix& matrix, Work work) {
    if (matrix.looks_up) work(Codes<4, true>{});
    else if (matrix.bits == 4) work(Codes<4>{});
    else if (matrix.bits == 5) work(Codes<5>{});
    else if (matrix.bits == 6) work(Codes<6>{});
    else work(Codes<8>{});
}

// The layout of weights with zero-points, as matrices.py writes it, and their conversion to float16.
// Needs BITS: 4, 8, or 16 for float experts, whose codes are the weights themselves and which have no groups.
//
// A tile is 128 outputs, and is one stream in memory. A stage is 128 inputs of a tile: two panels of 64 outputs,
// each eight steps of 16 inputs. A step holds four 16 x 16 fragments, each the A operand of one mma:
//   codes   [tile][stage][panel][step][BITS / 4][lane][16 bytes]
//   groups  [tile][span][panel]{ float16 scales[g][fragment][2], uint8 zeros[g][fragment][2] }
// A span is 32, 64 or 128 inputs that share their scales. The lanes with lane / 4 = g hold outputs g and g + 8 of
// each fragment.
#include "ptx.cuh"

constexpr int kStageInputs = 128;
constexpr int kStepBytes = 16 * 64 * BITS / 8;
constexpr int kPanelBytes = 8 * kStepBytes;
constexpr int kStageCodeBytes = 2 * kPanelBytes;
constexpr int kGroupBytes = BITS == 16 ? 0 : 64 * 3;
constexpr int kSpanBytes = 2 * kGroupBytes;

// Where the scales for an input of a stage lie, from the stage's first. `spans` is 1, 2 or 4 to a stage.
DEVICE int group_offset(int input, int spans, int panel) {
    return input * spans / kStageInputs * kSpanBytes + panel * kGroupBytes;
}

// One lane's codes for one step.
struct Codes {
    unsigned words[BITS];

    DEVICE void read(const char* step, int lane) {
#pragma unroll
        for (int i = 0; i < BITS / 4; ++i) {
            const uint4 v = load<uint4>(step + (32 * i + lane) * 16);
            words[4 * i] = v.x, words[4 * i + 1] = v.y, words[4 * i + 2] = v.z, words[4 * i + 3] = v.w;
        }
    }
};

#if BITS == 16

struct Group {
    DEVICE void read(const char*, int) {}

    DEVICE void dequantize(unsigned (&a)[4], const Codes& codes, int fragment) const {
#pragma unroll
        for (int i = 0; i < 4; ++i) a[i] = codes.words[4 * fragment + i];
    }
};

#else

// In float16, 1024 has a last place of 1: or-ing a small integer into its bits adds that integer.
constexpr unsigned kPair1024 = 0x64006400;
constexpr unsigned kPair960 = 0x63806380;

// The scales and zero-points of one lane's eight outputs, each twice in a pair.
struct Group {
    unsigned scale[8];
    unsigned zero[8];       // 1024 + z
    unsigned high_zero[8];  // -(64 + z)

    DEVICE void read(const char* group, int g) {
        const uint4 s = load<uint4>(group + 16 * g);
        const uint2 z = load<uint2>(group + 128 + 8 * g);
        const unsigned scales[4] = {s.x, s.y, s.z, s.w};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            scale[i] = pick_bytes(scales[i / 2], 0, i % 2 ? 0x3232 : 0x1010);
            zero[i] = pick_bytes(i < 4 ? z.x : z.y, kPair1024, 0x5050 + i % 4 * 0x0101);
            high_zero[i] = pair_subtract(kPair960, zero[i]);
        }
    }

    // scale * (code - zero), in the order of mma's A. The subtraction is exact, so each weight is rounded once.
    DEVICE void dequantize(unsigned (&a)[4], const Codes& codes, int fragment) const {
#pragma unroll
        for (int lower = 0; lower < 2; ++lower) {  // output g, then g + 8
            const int i = 2 * fragment + lower;
#if BITS == 4
            constexpr unsigned kPairSixteenth = 0x2C002C00;
            // Nibbles v and v + 4 make a pair. An odd nibble is left in place, where it reads as 1024 + 16 code.
            const unsigned word = codes.words[fragment] >> (8 * lower);
            const unsigned first = pair_subtract(and_or(word, 0x000F000F, kPair1024), zero[i]);
            const unsigned second = pair_fma(and_or(word, 0x00F000F0, kPair1024), kPairSixteenth, high_zero[i]);
#else
            const unsigned first = pair_subtract(pick_bytes(codes.words[i], kPair1024, 0x5150), zero[i]);
            const unsigned second = pair_subtract(pick_bytes(codes.words[i], kPair1024, 0x5352), zero[i]);
#endif
            a[lower] = pair_multiply(first, scale[i]);
            a[lower + 2] = pair_multiply(second, scale[i]);
        }
    }
};

#endif

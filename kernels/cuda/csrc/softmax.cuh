// What the two attention kernels share. Their logits are in powers of two.
#include "ptx.cuh"

constexpr float kLog2E = 1.44269504f;
constexpr float kLowest = -1e30f, kHidden = -3e38f;  // finite, so that their differences are too

// A softcap of 0 is none, and so is a null `sinks`.
#define SOFTMAX_PARAMETERS int window, float scale, float softcap, const float *sinks

// From products of queries and keys to logits.
template <int ROWS, int COLUMNS>
DEVICE void to_logits(float (&scores)[ROWS][COLUMNS], float scale, float softcap) {
    if (softcap > 0) {
        // tanh u is 1 - 2 / (e^2u + 1). An infinite divisor gives zero.
        const float inner = __fdividef(2 * kLog2E * scale, softcap), outer = kLog2E * softcap;
#pragma unroll
        for (int i = 0; i < ROWS * COLUMNS; ++i) {
            float& score = scores[i / COLUMNS][i % COLUMNS];
            score = outer - __fdividef(2 * outer, exp2f(score * inner) + 1);
        }
    } else {
        // This product must not be fused into the subtraction of the peak: for a huge score, its rounding error alone
        // would make the weight infinite.
#pragma unroll
        for (int i = 0; i < ROWS * COLUMNS; ++i) {
            float& score = scores[i / COLUMNS][i % COLUMNS];
            score = __fmul_rn(score, kLog2E * scale);
        }
    }
}

// What turns a head's weighted sums into its result. A sink that outweighs all else makes it zero.
DEVICE float normalizer(float peak, float total, const float* sinks, int head) {
    return __fdividef(1, sinks ? total + exp2f(load<float>(sinks + head) * kLog2E - peak) : total);
}

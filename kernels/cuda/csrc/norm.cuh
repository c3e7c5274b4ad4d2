// RMS and layer norms. A null weight means no norm, and a null bias no bias.
#include "reduce.cuh"

#define NORM_PARAMETERS(name) \
    const float *name##_weight, const float *name##_bias, int name##_centered, float name##_eps
#define NORM_ARGUMENTS(name) name##_weight, name##_bias, name##_centered, name##_eps
#define NORM(name) Norm{NORM_ARGUMENTS(name)}

struct Norm {
    const float* weight;
    const float* bias;
    int centered;
    float eps;
    float mean = 0;  // these two are measured for each row
    float factor = 1;

    DEVICE float weight_at(int i) const { return weight ? load<float>(weight + i) : 1; }

    DEVICE float apply(const float* x, int i) const {
        return (load<float>(x + i) - mean) * factor * weight_at(i) + (bias ? load<float>(bias + i) : 0);
    }
};

// A whole warp fills in the mean and the factor.
DEVICE void measure_head(Norm& norm, const float* x, int head_dim) {
    float sum = 0, squares = 0;
    if (norm.centered) {
#pragma unroll 4
        for (int i = threadIdx.x % 32; i < head_dim; i += 32) sum += load<float>(x + i);
        norm.mean = warp_sum(sum) / head_dim;
    }
#pragma unroll 4
    for (int i = threadIdx.x % 32; i < head_dim; i += 32) {
        const float value = load<float>(x + i) - norm.mean;
        squares += value * value;
    }
    norm.factor = rsqrtf(warp_sum(squares) / head_dim + norm.eps);
}

// From a linear's results to its output: activation, gate and residual.
#include "ptx.cuh"

enum Activation { kIdentity, kRelu, kGelu, kGeluTanh, kSilu };
enum Combine { kStore, kAdd, kMultiply, kGate };  // kGate: columns alternate between the gate and what it multiplies

// Kernels take scalars alone, the one kind of argument whose layout no binding can get wrong.
#define OUTPUT_PARAMETERS float *out, int out_stride, int outputs, int activation, int combine
#define OUTPUT_ARGUMENTS out, out_stride, outputs, activation, combine

DEVICE float4 add(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
DEVICE float4 times(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }

// The outputs that four adjacent columns of a matrix give. In its padding the width is 0 or less.
struct Columns {
    int first, width;

    DEVICE Columns(int column, int outputs, int combine)
        : first(combine == kGate ? column / 2 : column), width(min(outputs - first, combine == kGate ? 2 : 4)) {}
};

DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// Not inlined: a copy for each accumulator would be several times the size of the main loop.
__device__ __noinline__ float activate(float x, int activation) {
    if (activation == kRelu) return x < 0 ? 0 : x;
    if (activation == kGelu) return 0.5f * x * (1 + erff(0.70710678f * x));
    // 0.5 (1 + tanh(u)) is the sigmoid of 2u. An infinite divisor gives zero.
    const float logit = activation == kSilu ? x : 1.59576912f * x * (1 + 0.044715f * x * x);
    return __fdividef(x, 1 + __expf(-logit));
}

DEVICE float combined(float value, float previous, int combine) {
    return combine == kAdd ? previous + value : previous * value;
}

// Writes four adjacent columns of the rows first_row + i * row_step, as far as they exist, and leaves what it wrote in
// `results`. Every load comes before the first store, so that their latencies overlap.
template <int COUNT>
DEVICE void write_outputs(float4 (&results)[COUNT], int first_row, int row_step, int rows, int column,
                          OUTPUT_PARAMETERS) {
    const auto [first, width] = Columns(column, outputs, combine);
    if (width <= 0) return;
    const bool whole = width == 4 && out_stride % 4 == 0 && reinterpret_cast<unsigned long long>(out) % 16 == 0;
    const bool reads = combine == kAdd || combine == kMultiply;

    float4 previous[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
        const long long row = first_row + i * row_step;
        previous[i] = row < rows && whole && reads ? load<float4>(out + row * out_stride + first) : float4{};
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
        const long long row = first_row + i * row_step;
        if (row >= rows) break;
        const float4 p = previous[i];
        float v[4] = {results[i].x, results[i].y, results[i].z, results[i].w};
        if (activation != kIdentity) {
            v[0] = activate(v[0], activation), v[2] = activate(v[2], activation);
            if (combine != kGate) v[1] = activate(v[1], activation), v[3] = activate(v[3], activation);
        }
        if (combine == kGate) v[0] *= v[1], v[1] = v[2] * v[3];

        float* to = out + row * out_stride + first;
        if (whole) {
            if (reads) {
                v[0] = combined(v[0], p.x, combine), v[1] = combined(v[1], p.y, combine);
                v[2] = combined(v[2], p.z, combine), v[3] = combined(v[3], p.w, combine);
            }
            store<float4>(to, {v[0], v[1], v[2], v[3]});
        } else {
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                if (j < width && reads) v[j] = combined(v[j], load<float>(to + j), combine);
                if (j < width) store<float>(to + j, v[j]);
            }
        }
        results[i] = {v[0], v[1], v[2], v[3]};
    }
}

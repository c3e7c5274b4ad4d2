// A head of a new token on its way from a linear's output to float16: normed, rotated and saturated.
//
// `cache` is float16 [slots][keys, then values][kv_heads][width], where width is head_dim padded with zeros to a
// multiple of 8. `rotary` is [positions][cosines, then sines][pairs].
#include "norm.cuh"
#include "reduce.cuh"

#define HEAD_PARAMETERS \
    const float *qkv, unsigned short *cache, int heads, int kv_heads, int head_dim, int width, const float *rotary, \
        int pairs, int interleaved, NORM_PARAMETERS(query), NORM_PARAMETERS(key)
#define HEAD_ARGUMENTS \
    qkv, cache, heads, kv_heads, head_dim, width, rotary, pairs, interleaved, NORM_ARGUMENTS(query), NORM_ARGUMENTS(key)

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

// A whole warp converts one head of one row. `head` counts the queries, then the keys, then the values.
DEVICE void convert_head(unsigned short* to, long long row, long long position, int head, HEAD_PARAMETERS) {
    const float* x = qkv + (row * (heads + 2 * kv_heads) + head) * head_dim;
    const bool is_value = head >= heads + kv_heads;
    Norm norm = head < heads ? NORM(query) : is_value ? Norm{} : NORM(key);
    if (norm.weight) measure_head(norm, x, head_dim);

    constexpr int kAtOnce = 4;  // dimensions whose loads overlap: two pairs
#pragma unroll 1
    for (int first = threadIdx.x % 32 * 2; first < width; first += 32 * kAtOnce) {
        float values[kAtOnce];
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) {
            const int wanted = first + j / 2 * 64 + j % 2, i = min(wanted, head_dim - 1);
            const bool turns = !is_value && i < 2 * pairs, second = interleaved ? i % 2 : i >= pairs;
            const int partner = !turns ? i : interleaved ? i ^ 1 : second ? i - pairs : i + pairs;
            const float* angle = rotary + position * 2 * pairs + (interleaved ? i / 2 : second ? i - pairs : i);
            const float cosine = turns ? load<float>(angle) : 1, sine = turns ? load<float>(angle + pairs) : 0;
            const float own = norm.apply(x, i), other = norm.apply(x, partner);
            const float value = turns ? own * cosine + other * (second ? sine : -sine) : own;
            values[j] = wanted >= head_dim ? 0 : fabsf(value) > 65504.f ? copysignf(65504.f, value) : value;
        }
#pragma unroll
        for (int j = 0; j < kAtOnce; j += 2)
            if (first + 32 * j < width) store<unsigned>(to + first + 32 * j, floats_to_pair(values[j], values[j + 1]));
    }
}

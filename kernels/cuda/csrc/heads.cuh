// A head of a new token on its way from a linear's output to float16: normed, rotated and saturated.
//
// `cache` is float16 [slots][keys, then values][kv_heads][width], where width is head_dim padded with zeros to a
// multiple of 8. `rotary` is [positions][cosines, then sines][pairs]. Unless the op `appends`, `qkv` holds queries
// alone, and an earlier op has filled the cache. `by_axis` is null, or the rows' three rotary positions.
#include "norm.cuh"

#define HEAD_PARAMETERS \
    const float *qkv, unsigned short *cache, int heads, int kv_heads, int head_dim, int width, int appends, \
        const float *rotary, int pairs, int interleaved, const int *by_axis, int row_pairs, int column_pairs, \
        float growth_rate, int growth_period, NORM_PARAMETERS(query), NORM_PARAMETERS(key), NORM_PARAMETERS(value)
#define HEAD_ARGUMENTS \
    qkv, cache, heads, kv_heads, head_dim, width, appends, rotary, pairs, interleaved, by_axis, row_pairs, \
        column_pairs, growth_rate, growth_period, NORM_ARGUMENTS(query), NORM_ARGUMENTS(key), NORM_ARGUMENTS(value)

// A whole warp converts one head of one row. `head` counts the queries, then the keys, then the values.
DEVICE void convert_head(unsigned short* to, long long row, long long position, int head, HEAD_PARAMETERS) {
    const float* x = qkv + (row * (heads + 2 * kv_heads * appends) + head) * head_dim;
    const bool is_value = head >= heads + kv_heads;
    Norm norm = head < heads ? NORM(query) : is_value ? NORM(value) : NORM(key);
    if (norm.weight) measure_head(norm, x, head_dim);
    const float growth = growth_rate && head < heads ? 1 + growth_rate * log1pf(int(position) / growth_period) : 1;

    constexpr int kAtOnce = 4;  // dimensions whose loads overlap: two pairs
#pragma unroll 1
    for (int first = threadIdx.x % 32 * 2; first < width; first += 32 * kAtOnce) {
        float values[kAtOnce];
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) {
            const int wanted = first + j / 2 * 64 + j % 2, i = min(wanted, head_dim - 1);
            const bool turns = !is_value && i < 2 * pairs, second = interleaved ? i % 2 : i >= pairs;
            const int partner = !turns ? i : interleaved ? i ^ 1 : second ? i - pairs : i + pairs;
            const int pair = interleaved ? i / 2 : second ? i - pairs : i, axis = pair % 3;
            const int* own_axis = by_axis + 3 * row + (pair / 3 < (axis == 1 ? row_pairs : column_pairs) ? axis : 0);
            const float* angle = rotary + (by_axis ? load<int>(own_axis) : position) * 2 * pairs + pair;
            const float cosine = turns ? load<float>(angle) : 1, sine = turns ? load<float>(angle + pairs) : 0;
            const float own = norm.apply(x, i), other = norm.apply(x, partner);
            const float value = growth * (turns ? own * cosine + other * (second ? sine : -sine) : own);
            values[j] = wanted >= head_dim ? 0 : fabsf(value) > 65504.f ? copysignf(65504.f, value) : value;
        }
#pragma unroll
        for (int j = 0; j < kAtOnce; j += 2)
            if (first + 32 * j < width) store<unsigned>(to + first + 32 * j, floats_to_pair(values[j], values[j + 1]));
    }
}

// A head of a new token on its way from a linear's output: normed, rotated and saturated. A query becomes float16,
// and a key or a value goes to its page.
//
// `rotary` is [positions][cosines, then sines][pairs]. Unless the op `appends`, `qkv` holds queries alone, and an
// earlier op has filled the cache. `by_axis` is null, or the rows' three rotary positions.
#include "norm.cuh"
#include "pages.cuh"

#define HEAD_PARAMETERS \
    const float *qkv, Cache *cache, int heads, int kv_heads, int head_dim, int width, int appends, \
        const float *rotary, int pairs, int interleaved, const int *by_axis, int row_pairs, int column_pairs, \
        float growth_rate, int growth_period, NORM_PARAMETERS(query), NORM_PARAMETERS(key), NORM_PARAMETERS(value)
#define HEAD_ARGUMENTS \
    qkv, cache, heads, kv_heads, head_dim, width, appends, rotary, pairs, interleaved, by_axis, row_pairs, \
        column_pairs, growth_rate, growth_period, NORM_ARGUMENTS(query), NORM_ARGUMENTS(key), NORM_ARGUMENTS(value)

// float16's largest, or with 8 bits the largest whose codes times their step stay within float16.
constexpr float kLargest = KV_BITS == 16 ? 65504.f : 127 * 512.f;

DEVICE float saturated(float value) { return fabsf(value) > kLargest ? copysignf(kLargest, value) : value; }

#if KV_BITS == 8
// A whole head in a warp's registers: a lane has dimensions 64 * round + 2 * lane and the next.
template <int ROUNDS>
struct WarpHead {
    int width;
    float values[ROUNDS][2] = {};

    // Calls visit(the lane's first dimension, its two values) in each round that any lane has a part in.
    template <class Visit>
    DEVICE void each(Visit visit) {
#pragma unroll
        for (int round = 0; round < ROUNDS; ++round)
            if (64 * round < width) visit(64 * round + int(threadIdx.x) % 32 * 2, values[round]);
    }

    // The Walsh-Hadamard transform of each block of dimensions: within a lane, across lanes, and across rounds.
    DEVICE void mix(int block) {
        const auto butterfly = [](float& first, float& second) {
            const float sum = first + second;
            second = first - second, first = sum;
        };
        if (block > 1) each([&](int, float (&pair)[2]) { butterfly(pair[0], pair[1]); });
#pragma unroll 1
        for (int lanes = 1; lanes < min(block / 2, 32); lanes *= 2)
            each([&](int, float (&pair)[2]) {
                for (float& value : pair) value = shuffle_xor(value, lanes) + (threadIdx.x & lanes ? -value : value);
            });
#pragma unroll
        for (int distance = 1; distance < ROUNDS; distance *= 2)
#pragma unroll
            for (int i = 0; i < 2 * ROUNDS; ++i)
                if (64 * distance < block && !(i / 2 & distance))
                    butterfly(values[i / 2][i % 2], values[i / 2 | distance][i % 2]);
        const float factor = block > 1 ? rsqrtf(block) : 1;
        each([&](int, float (&pair)[2]) {
            for (float& value : pair) value = saturated(value * factor);
        });
    }

    DEVICE void write_halves(unsigned short* to) {
        each([&](int at, float (&pair)[2]) {
            if (at < width) store<unsigned>(to + at, floats_to_pair(pair[0], pair[1]));
        });
    }

    DEVICE void write_codes(char* codes, char* step_place) {
        float largest = 0;
        each([&](int, float (&pair)[2]) { largest = fmaxf(largest, fmaxf(fabsf(pair[0]), fabsf(pair[1]))); });
        const int step_bits = (__float_as_int(warp_max(largest) / 127) + 0xFFFF) >> 16;
        const float step = step_bits ? __int_as_float(step_bits << 16) : 1;
        // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
        const auto code = [=](float value) { return __float_as_int(value / step + 12582912.f); };
        each([&](int at, float (&pair)[2]) {
            if (at < width) store<unsigned short>(codes + at, pick_bytes(code(pair[0]), code(pair[1]), 0x40));
        });
        if (threadIdx.x % 32 == 0) store<unsigned short>(step_place, step_bits);
    }
};
#endif

// A whole warp converts one head of one row. `head` counts the queries, then the keys, then the values. A query goes
// to `query`, and the others to `slot`.
template <int MOST_WIDTH>
DEVICE void convert_head(unsigned short* query, long long slot, long long row, long long position, int head,
                         HEAD_PARAMETERS) {
    const float* x = qkv + (row * (heads + 2 * kv_heads * appends) + head) * head_dim;
    const bool is_value = head >= heads + kv_heads;
    Norm norm = head < heads ? NORM(query) : is_value ? NORM(value) : NORM(key);
    if (norm.weight) measure_head(norm, x, head_dim);
    const float growth = growth_rate && head < heads ? 1 + growth_rate * log1pf(int(position) / growth_period) : 1;
    const auto dimension = [&](int wanted) {
        const int i = min(wanted, head_dim - 1);
        const bool turns = !is_value && i < 2 * pairs, second = interleaved ? i % 2 : i >= pairs;
        const int partner = !turns ? i : interleaved ? i ^ 1 : second ? i - pairs : i + pairs;
        const int pair = interleaved ? i / 2 : second ? i - pairs : i, axis = pair % 3;
        const int* own_axis = by_axis + 3 * row + (pair / 3 < (axis == 1 ? row_pairs : column_pairs) ? axis : 0);
        const float* angle = rotary + (by_axis ? load<int>(own_axis) : position) * 2 * pairs + pair;
        const float cosine = turns ? load<float>(angle) : 1, sine = turns ? load<float>(angle + pairs) : 0;
        const float own = norm.apply(x, i), other = norm.apply(x, partner);
        const float value = growth * (turns ? own * cosine + other * (second ? sine : -sine) : own);
        return wanted >= head_dim ? 0 : value;
    };

#if KV_BITS == 16
    unsigned short* const to = head < heads ? query : cache + (slot * 2 * kv_heads + head - heads) * width;
    constexpr int kAtOnce = 4;  // dimensions whose loads overlap: two pairs
#pragma unroll 1
    for (int first = threadIdx.x % 32 * 2; first < width; first += 32 * kAtOnce) {
        float values[kAtOnce];
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) values[j] = saturated(dimension(first + j / 2 * 64 + j % 2));
#pragma unroll
        for (int j = 0; j < kAtOnce; j += 2)
            if (first + 32 * j < width) store<unsigned>(to + first + 32 * j, floats_to_pair(values[j], values[j + 1]));
    }
#else
    WarpHead<MOST_WIDTH / 64> whole{width};
    whole.each([&](int at, float (&pair)[2]) { pair[0] = dimension(at), pair[1] = dimension(at + 1); });
    whole.mix(is_value ? 1 : head_dim & -head_dim);
    if (head < heads) return whole.write_halves(query);
    const CodePlaces key = code_places(slot, head - heads - is_value * kv_heads, kv_heads, width);
    whole.write_codes(cache + key.codes + is_value * width, cache + key.step + 2 * is_value);
#endif
}

// The ops with a recurrent state, all in float32.
//
// A span is its first row, its count of rows (0 in padding), the slot that it starts from (-1 for a zero state), and
// the row of the span after which that very slot is overwritten (or -1). `saves` has each row's slot, or -1.
#include "norm.cuh"
#include "output.cuh"

constexpr int kThreads = 128;

// `states` are [slots][taps - 1][width], and `weights` [taps][width]. A thread takes one column of `chunk` rows, which
// is at least `taps`. So only a span's first chunk reads the old state, and that chunk is the one to overwrite it.
// The grid is (blocks of columns, spans, chunks).
extern "C" __global__ void __launch_bounds__(kThreads)
    convolve(const int* spans, const int* saves, float* states, const float* x, int x_width, float* out, int width,
             const float* weights, const float* bias, int taps, int activation, int chunk) {
    const int4 span = load<int4>(spans + 4 * blockIdx.y);
    const int column = blockIdx.x * kThreads + threadIdx.x, first = blockIdx.z * chunk, kept = taps - 1;
    if (column >= width || first >= span.y) return;
    const auto state = [=](long long slot, int i) { return states + (slot * kept + i) * width + column; };
    const auto input = [=](int row) {
        if (row >= 0) return load<float>(x + (long long)(span.x + row) * x_width + column);
        return span.z < 0 ? 0 : load<float>(state(span.z, kept + row));
    };
    // In place too: each value moves to a lower index.
    const auto save = [=](int slot, int row) {
        for (int i = 0; i < kept; ++i) store<float>(state(slot, i), input(row + 1 - kept + i));
    };

    const float own_bias = bias ? load<float>(bias + column) : 0;
#pragma unroll 1
    for (int row = first; row < min(first + chunk, span.y); ++row) {
        const int slot = load<int>(saves + span.x + row);
        float sum = 0;
#pragma unroll 4
        for (int tap = 0; tap < taps; ++tap)
            sum += load<float>(weights + tap * width + column) * input(row - kept + tap);
        sum = activation == kIdentity ? sum + own_bias : activate(sum + own_bias, activation);
        store<float>(out + (long long)(span.x + row) * width + column, sum);
        if (slot >= 0 && row != span.w) save(slot, row);
    }
    if (first == 0 && span.w >= 0) save(span.z, span.w);
}

constexpr int kLanes = 8;                  // in a team. Lane l holds the keys' dimensions 32 c + 4 l + (0 to 3)
constexpr int kChunks = 4;                 // values of c
constexpr int kTeams = kThreads / kLanes;  // and so the columns of a block, and the tokens that it stages at once
// A staged token is words: its query, key, values for the block's columns, decay, sigmoid(b) and slot.
constexpr int kKeyAt = 32 * kChunks, kValuesAt = 2 * kKeyAt, kScalarsAt = kValuesAt + kTeams;
constexpr int kTokenFloats = kScalarsAt + 4;

DEVICE float team_sum(float value) {
#pragma unroll
    for (int lanes = 1; lanes < kLanes; lanes *= 2) value += shuffle_xor(value, lanes);
    return value;
}

DEVICE float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

// A team stores a head at a length of `length`, padded with zeros.
DEVICE void stage_head(float* to, const float* head, int key_dim, float length) {
    const int first = threadIdx.x % kLanes * 4;
    const auto at = [=](int i) { return i < key_dim ? load<float>(head + i) : 0; };
    float4 values[kChunks];
    float squares = 0;
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
        const int i = 32 * c + first;
        values[c] = {at(i), at(i + 1), at(i + 2), at(i + 3)};
        squares += dot(values[c], values[c]);
    }
    const float factor = rsqrtf(team_sum(squares) + 1e-6f) * length;
#pragma unroll
    for (int c = 0; c < kChunks; ++c) store<float4>(to + 32 * c + first, times(values[c], factor));
}

// Writes q @ S for each token. The columns of S do not affect each other, so a team keeps one in its registers through a
// whole span. `states` are [slots][heads][value_dim][key_dim, padded to a multiple of 4], and `gates` start at b.
// The grid is (blocks of columns, spans, value heads).
extern "C" __global__ void __launch_bounds__(kThreads, 4)
    delta_rule(const int* spans, const int* saves, float* states, const float* qkv, const float* gates, int gates_width,
               float* out, int key_heads, int key_dim, int value_dim, int cycled, const float* decay,
               const float* decay_bias) {
    const int4 span = load<int4>(spans + 4 * blockIdx.y);
    if (!span.y) return;
    const int heads = gridDim.z, head = blockIdx.z, key_head = cycled ? head % key_heads : head / (heads / key_heads);
    const int team = threadIdx.x / kLanes, lane = threadIdx.x % kLanes, column = blockIdx.x * kTeams + team;
    const int keys = key_heads * key_dim, values = heads * value_dim, stride = (key_dim + 3) / 4 * 4;
    const auto holds = [=](int c) { return column < value_dim && 32 * c + 4 * lane < key_dim; };
    const auto state_at = [=](long long slot, int c) {
        return states + (slot * values + head * value_dim + column) * stride + 32 * c + 4 * lane;
    };
    float4 state[kChunks];
#pragma unroll
    for (int c = 0; c < kChunks; ++c)
        state[c] = span.z >= 0 && holds(c) ? load<float4>(state_at(span.z, c)) : float4{};

    float* const tokens = reinterpret_cast<float*>(shared_memory());
#pragma unroll 1
    for (int first = 0; first < span.y; first += kTeams) {
        const int count = min(kTeams, span.y - first);
        __syncthreads();  // every warp has left the last tokens
        if (int(threadIdx.x) / 32 * (32 / kLanes) < count) {  // whole warps, so a spare team repeats the last token
            const long long row = span.x + first + min(team, count - 1);
            const float* const own = qkv + row * (2 * keys + values);
            float* const to = tokens + team * kTokenFloats;
            const float b = load<float>(gates + row * gates_width + head);
            const float a = load<float>(gates + row * gates_width + heads + head) + load<float>(decay_bias + head);
            const float fade = expf(load<float>(decay + head) * (a > 20 ? a : log1pf(expf(a))));
            if (lane == 0) store<float2>(to + kScalarsAt, {fade, sigmoid(b)});
            if (lane == 1) store<int>(to + kScalarsAt + 2, load<int>(saves + row));
#pragma unroll
            for (int i = lane; i < kTeams; i += kLanes) {
                const int value = head * value_dim + min(int(blockIdx.x) * kTeams + i, value_dim - 1);
                store<float>(to + kValuesAt + i, load<float>(own + 2 * keys + value));
            }
            stage_head(to, own + key_head * key_dim, key_dim, rsqrtf(key_dim));
            stage_head(to + kKeyAt, own + keys + key_head * key_dim, key_dim, 1);
        }
        __syncthreads();  // the tokens are staged

#pragma unroll 1
        for (int i = 0; i < count; ++i) {
            const float* const token = tokens + i * kTokenFloats;
            const float2 scalars = load<float2>(token + kScalarsAt);
            const int slot = load<int>(token + kScalarsAt + 2);
            float4 key[kChunks];
            float recalled = 0, result = 0;
#pragma unroll
            for (int c = 0; c < kChunks; ++c) {
                key[c] = load<float4>(token + kKeyAt + 32 * c + 4 * lane), state[c] = times(state[c], scalars.x);
                recalled += dot(key[c], state[c]);
            }
            const float change = scalars.y * (load<float>(token + kValuesAt + team) - team_sum(recalled));
#pragma unroll
            for (int c = 0; c < kChunks; ++c) {
                state[c] = add(state[c], times(key[c], change));
                result += dot(load<float4>(token + 32 * c + 4 * lane), state[c]);
                if (slot >= 0 && holds(c)) store<float4>(state_at(slot, c), state[c]);
            }
            result = team_sum(result);
            if (lane == 0 && column < value_dim)
                store<float>(out + (long long)(span.x + first + i) * values + head * value_dim + column, result);
        }
    }
}

// out = norm(out) * silu(z), in place. A warp takes one head; the grid is (blocks of heads, rows).
extern "C" __global__ void __launch_bounds__(kThreads)
    gate_heads(float* out, const float* z, int z_width, int heads, int value_dim, NORM_PARAMETERS(head)) {
    const int head = blockIdx.x * (kThreads / 32) + threadIdx.x / 32;
    if (head >= heads) return;
    out += ((long long)blockIdx.y * heads + head) * value_dim, z += (long long)blockIdx.y * z_width + head * value_dim;
    Norm norm = NORM(head);
    measure_head(norm, out, value_dim);
    for (int i = threadIdx.x % 32; i < value_dim; i += 32)
        store<float>(out + i, norm.apply(out, i) * activate(load<float>(z + i), kSilu));
}

// Paged attention for single rows, split along the sequence. It converts its own queries, and appends the new keys
// and values. Needs KV_BITS; HEADS, the query heads that share one reading of their keys and values; and DIMS, the
// dimensions that a lane takes: 8, or 16 for a width above 256.
//
// The grid is (splits, kv_heads * blocks of HEADS, jobs). It does not depend on any length, so a CUDA graph can hold
// it: blocks that a short sequence does not need leave at once. In a block, each team of `lanes` lanes takes every
// so-manyth token, and keeps a running softmax.
#include "handoff.cuh"
#include "heads.cuh"
#include "softmax.cuh"

constexpr int kThreads = 128;
constexpr int kLeastTokens = 64;   // fewer are not worth a block
constexpr int kChunks = DIMS / 8;  // of 8 dimensions
// The tokens that a team has in flight. Codes are half as large, but each token's scores take registers too.
constexpr int kAtOnce = (KV_BITS == 16 ? 4 : HEADS == 1 ? 8 : 6) / kChunks;

DEVICE void to_floats(float (&values)[DIMS], const uint4 (&chunks)[kChunks]) {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
        const unsigned pairs[4] = {chunks[c].x, chunks[c].y, chunks[c].z, chunks[c].w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float2 pair = pair_to_floats(pairs[i]);
            values[8 * c + 2 * i] = pair.x, values[8 * c + 2 * i + 1] = pair.y;
        }
    }
}

// A lane's dimensions of one token's key and value, from `d` on. Past the width it reads the last chunk again.
#if KV_BITS == 16
struct Token {
    uint4 chunks[2][kChunks];

    DEVICE void fetch(const Cache* cache, long long slot, int kv_head, int kv_heads, int width, int d) {
#pragma unroll
        for (int c = 0; c < kChunks; ++c) {
            const Cache* key = cache + (slot * 2 * kv_heads + kv_head) * width + min(d + 8 * c, width - 8);
            chunks[0][c] = load<uint4>(key), chunks[1][c] = load<uint4>(key + kv_heads * width);
        }
    }

    DEVICE void read(float (&floats)[DIMS], bool is_value) const { to_floats(floats, chunks[is_value]); }
};
#else
struct Token {
    uint2 chunks[2][kChunks];
    unsigned steps;

    DEVICE void fetch(const Cache* cache, long long slot, int kv_head, int kv_heads, int width, int d) {
        const CodePlaces places = code_places(slot, kv_head, kv_heads, width);
#pragma unroll
        for (int c = 0; c < kChunks; ++c) {
            const Cache* key = cache + places.codes + min(d + 8 * c, width - 8);
            chunks[0][c] = load<uint2>(key), chunks[1][c] = load<uint2>(key + width);
        }
        steps = load<unsigned>(cache + places.step);
    }

    DEVICE void read(float (&floats)[DIMS], bool is_value) const {
#pragma unroll
        for (int c = 0; c < kChunks; ++c) decode_codes(floats + 8 * c, chunks[is_value][c], steps >> 16 * is_value);
    }
};
#endif

// Four dimensions of a softmax over some tokens. In memory, a head's is `width` sums, the peak, the total and two
// floats of padding.
struct Partial {
    float4 sums = {};
    float peak = kLowest, total = 0;

    DEVICE void merge(float4 other, float4 tail) {
        const float top = fmaxf(peak, tail.x), own = exp2f(peak - top), theirs = exp2f(tail.x - top);
        sums = {sums.x * own + other.x * theirs, sums.y * own + other.y * theirs, sums.z * own + other.z * theirs,
                sums.w * own + other.w * theirs};
        total = total * own + tail.y * theirs;
        peak = top;
    }
};

// A job is a row (-1 in padding), its position, where its pages start in `page_table`, and the position of its
// sequence's first new token.
extern "C" __global__ void __launch_bounds__(kThreads, HEADS == 1 ? 4 : DIMS == 8 ? 3 : 2)
    attend(const int* jobs, const int* page_table, float* out, int lanes, float* partials, int* tickets,
           SOFTMAX_PARAMETERS, HEAD_PARAMETERS, NEXT_PARAMETERS) {
    const int4 job = load<int4>(jobs + 4 * blockIdx.z);
    if (job.x < 0) return;
    const int length = min(job.y + 1, window), splits = gridDim.x;
    const int share = max(kLeastTokens, (length + 32 * splits - 1) / (32 * splits) * 32);
    const int active = (length + share - 1) / share;
    if (int(blockIdx.x) >= active) return;
    const int begin = job.y + 1 - length + blockIdx.x * share, end = min(begin + share, job.y + 1);

    const int group = heads / kv_heads, kv_head = blockIdx.y % kv_heads, in_group = blockIdx.y / kv_heads * HEADS;
    const int live_heads = min(HEADS, group - in_group), first_head = kv_head * group + in_group;
    const int teams = kThreads / lanes, team = threadIdx.x / lanes, d = threadIdx.x % lanes * DIMS;
    const int* const pages = page_table + job.z;

    // A block appends every new token that it is to read, so it waits for no other. Blocks that read the same token
    // all write the same bits.
    unsigned short* const queries = reinterpret_cast<unsigned short*>(shared_memory());
    const int first_new = appends ? max(begin, job.w) : end;
#pragma unroll 1
    for (int item = threadIdx.x / 32; item < live_heads + 2 * max(0, end - first_new); item += kThreads / 32) {
        int position = job.y, head = first_head + item;
        long long slot = 0;
        if (item >= live_heads) {
            const int in_slot = (item - live_heads) % 2 * kv_heads + kv_head;
            position = first_new + (item - live_heads) / 2, head = heads + in_slot;
            slot = slot_of(pages, position);
        }
        convert_head<32 * DIMS>(queries + item * width, slot, job.x - (job.y - position), position, head,
                                HEAD_ARGUMENTS);
    }
    __syncthreads();  // the queries, keys and values are in place

    float q[HEADS][DIMS], sums[HEADS][DIMS] = {}, peaks[HEADS], totals[HEADS] = {};
#pragma unroll
    for (int h = 0; h < HEADS; ++h) {
        uint4 chunks[kChunks];
#pragma unroll
        for (int c = 0; c < kChunks; ++c)
            chunks[c] = h < live_heads && d + 8 * c < width ? load<uint4>(queries + h * width + d + 8 * c) : uint4{};
        to_floats(q[h], chunks);
        peaks[h] = kLowest;
    }

#pragma unroll 1
    for (int first = begin; first < end; first += kAtOnce * teams) {
        Token tokens[kAtOnce];
#pragma unroll
        for (int u = 0; u < kAtOnce; ++u) {
            // Past the end a team reads the last token again, with no weight: a stale slot might hold a NaN.
            const long long slot = slot_of(pages, min(first + u * teams + team, end - 1));
            tokens[u].fetch(cache, slot, kv_head, kv_heads, width, d);
        }
        float scores[kAtOnce][HEADS] = {}, floats[DIMS];
#pragma unroll
        for (int u = 0; u < kAtOnce; ++u) {
            tokens[u].read(floats, false);
#pragma unroll
            for (int h = 0; h < HEADS; ++h)
#pragma unroll
                for (int i = 0; i < DIMS; ++i) scores[u][h] += q[h][i] * floats[i];
        }
#pragma unroll 1
        for (int distance = lanes / 2; distance; distance /= 2)
#pragma unroll
            for (int u = 0; u < kAtOnce; ++u)
#pragma unroll
                for (int h = 0; h < HEADS; ++h) scores[u][h] += shuffle_xor(scores[u][h], distance);
        to_logits(scores, scale, softcap);
#pragma unroll
        for (int h = 0; h < HEADS; ++h) {
            float peak = peaks[h];
#pragma unroll
            for (int u = 0; u < kAtOnce; ++u) {
                if (first + u * teams + team >= end) scores[u][h] = kHidden;
                peak = fmaxf(peak, scores[u][h]);
            }
            const float fade = exp2f(peaks[h] - peak);
            peaks[h] = peak, totals[h] *= fade;
#pragma unroll
            for (int i = 0; i < DIMS; ++i) sums[h][i] *= fade;
        }
#pragma unroll
        for (int u = 0; u < kAtOnce; ++u) {
            tokens[u].read(floats, true);
#pragma unroll
            for (int h = 0; h < HEADS; ++h) {
                const float weight = exp2f(scores[u][h] - peaks[h]);
                totals[h] += weight;
#pragma unroll
                for (int i = 0; i < DIMS; ++i) sums[h][i] += weight * floats[i];
            }
        }
    }

    // The teams' partials meet in shared memory, [team][head], and then the splits' in `partials`, [split][head].
    const int stride = width + 4, quads = width / 4;
    float* const shared = reinterpret_cast<float*>(queries + HEADS * width);
#pragma unroll
    for (int h = 0; h < HEADS; ++h) {
        float* to = shared + (team * HEADS + h) * stride;
#pragma unroll
        for (int i = 0; i < DIMS; i += 4)
            if (d + i < width) store<float4>(to + d + i, {sums[h][i], sums[h][i + 1], sums[h][i + 2], sums[h][i + 3]});
        if (d == 0) store<float4>(to + width, {peaks[h], totals[h], 0, 0});
    }
    __syncthreads();

    // A result lies among the values, which are within float16, so it is handed on in a unit of 1.
    float squares = 0;
    const auto write_result = [&](const Partial& partial, int head, int at) {
        const float factor = normalizer(partial.peak, partial.total, sinks, head);
        const float results[4] = {partial.sums.x, partial.sums.y, partial.sums.z, partial.sums.w};
        int places[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int column = head * head_dim + min(at + i, head_dim - 1);
            places[i] = next_places ? load<int>(next_places + column) : column;
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if (at + i >= head_dim) break;
            const float result = results[i] * factor;
            squares += result * result;
            store<float>(out + ((long long)job.x * heads + head) * head_dim + at + i, result);
            if (next_halves)
                store<unsigned short>(next_halves + job.x * next_stride + places[i], float_to_half(result));
        }
    };
    const int ticket = blockIdx.z * gridDim.y + blockIdx.y;
    partials += (long long)ticket * splits * HEADS * stride;
    for (int item = threadIdx.x; item < live_heads * quads; item += kThreads) {
        const int h = item / quads, at = item % quads * 4;
        Partial partial;
#pragma unroll 4
        for (int other = 0; other < teams; ++other) {
            const float* from = shared + (other * HEADS + h) * stride;
            partial.merge(load<float4>(from + at), load<float4>(from + width));
        }
        if (active == 1) {
            write_result(partial, first_head + h, at);
            continue;
        }
        float* to = partials + (blockIdx.x * HEADS + h) * stride;
        store<float4>(to + at, partial.sums);
        if (at == 0) store<float4>(to + width, {partial.peak, partial.total, 0, 0});
    }
    if (active > 1 && !arrives_last(tickets + ticket, active, shared)) return;

    for (int item = threadIdx.x; active > 1 && item < live_heads * quads; item += kThreads) {
        const int h = item / quads, at = item % quads * 4;
        Partial partial;
#pragma unroll 1
        for (int first = 0; first < active; first += 8) {
            float4 parts[8], tails[8];
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const float* from = partials + (min(first + i, active - 1) * HEADS + h) * stride;
                parts[i] = load_from_l2(from + at), tails[i] = load_from_l2(from + width);
            }
#pragma unroll
            for (int i = 0; i < 8; ++i)
                if (first + i < active) partial.merge(parts[i], tails[i]);
        }
        write_result(partial, first_head + h, at);
    }

    if (next_moments) {  // each warp has a part
        squares = warp_sum(squares);
        if (threadIdx.x % 32 == 0)
            store<float>(next_moments + squares_at(job.x, next_parts) + 4 * blockIdx.y + threadIdx.x / 32, squares);
        if (threadIdx.x == 0 && blockIdx.y == 0) write_unit(next_moments, next_parts, job.x, 1, 0);
    }
}

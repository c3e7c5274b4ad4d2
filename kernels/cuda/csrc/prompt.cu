// Paged attention for prompts on tensor cores, with an online softmax as in FlashAttention-2. The layouts are those
// of append.cu. Needs KV_BITS, and:
//   WIDTH   64, 128, 256 or 512: `width`, rounded up
//   TOKENS  the keys and values in a tile, a multiple of 16
//   SLICES  the warps that divide the dimensions of 16 queries' results, where one warp's registers would not do
//   PLAIN   as in plain.cuh
//
// A prompt's queries for one KV head are numbered token * group + head, so that a group shares each tile that is read.
// The grid is (blocks of kQueries times kv_heads, prompts); a block past the end of a shorter prompt leaves at once.
#include "pages.cuh"
#include "plain.cuh"
#include "softmax.cuh"

constexpr int kThreads = 128;
constexpr int kQueries = 64 / SLICES;
constexpr int kSlice = WIDTH / SLICES;
constexpr int kRowBytes = 2 * WIDTH;

// A row of a tile is chunks of 8 dimensions. Chunk c of row r lies in place c ^ (r % 8), which puts the eight rows
// that ldmatrix reads together in different banks. This is for the first 8 chunks.
DEVICE int chunk_offset(int row, int chunk) { return row * kRowBytes + (chunk ^ row % 8) * 16; }

// From a chunk_offset of chunk 0 or 1: 16 rows further for each `down`, and 16 dimensions for each `across`.
DEVICE int moved(int offset, int down, int across) {
    return (offset ^ across % 4 * 32) + across / 4 * 128 + down * 16 * kRowBytes;
}

// Brings the keys or the values of TOKENS tokens into a tile as float16. They are on their way between `start` and
// `finish`. Eight threads copy a row. A tile is filled up with the last token and the last chunk, which get no weight:
// what lies beyond them might be a NaN.
struct TileCopy {
    const Cache* cache;
    const int* pages;
    int kv_head, kv_heads, width, last;
    int row = threadIdx.x / 8, chunk = threadIdx.x % 8;

    DEVICE long long slot(int first, int i) const { return slot_of(pages, min(first + 16 * i + row, last)); }
    DEVICE int column(int d) const { return min(d + 8 * chunk, width - 8); }
    DEVICE int offset(int i, int d) const { return chunk_offset(row, chunk) + 16 * i * kRowBytes + 2 * d; }

#if KV_BITS == 16
    DEVICE void start(char* tile, bool is_value, int first) {
        const Cache *head = cache + (is_value * kv_heads + kv_head) * width, *rows[TOKENS / 16];
#pragma unroll
        for (int i = 0; i < TOKENS / 16; ++i) rows[i] = head + slot(first, i) * (2 * kv_heads * width);
#pragma unroll
        for (int i = 0; i < TOKENS / 16; ++i)
#pragma unroll
            for (int d = 0; d < WIDTH; d += 64) copy_chunk(tile + offset(i, d), rows[i] + column(d));
    }

    DEVICE void finish(char*) { await_chunks(); }
#else
    uint2 codes[TOKENS / 16][WIDTH / 64] = {};
    unsigned short steps[TOKENS / 16] = {};

    DEVICE void start(char*, bool is_value, int first) {
#pragma unroll
        for (int i = 0; i < TOKENS / 16; ++i) {
            const CodePlaces key = code_places(slot(first, i), kv_head, kv_heads, width);
            steps[i] = load<unsigned short>(cache + key.step + 2 * is_value);
#pragma unroll
            for (int d = 0; d < WIDTH; d += 64)
                codes[i][d / 64] = load<uint2>(cache + key.codes + (is_value * width + column(d)));
        }
    }

    DEVICE void finish(char* tile) {
#pragma unroll
        for (int i = 0; i < TOKENS / 16; ++i)
#pragma unroll
            for (int d = 0; d < WIDTH; d += 64) {
                float x[8];
                decode_codes(x, codes[i][d / 64], steps[i]);
                store<uint4>(tile + offset(i, d), {floats_to_pair(x[0], x[1]), floats_to_pair(x[2], x[3]),
                                                   floats_to_pair(x[4], x[5]), floats_to_pair(x[6], x[7])});
            }
        await_chunks();  // the queries
    }
#endif
};

// A lane's share of the softmax of two queries, which are rows g and g + 8 of its warp's fragments.
struct Softmax {
    float sums[kSlice / 8][4] = {};
    float peaks[2] = {kLowest, kLowest}, totals[2] = {};

    // Turns logits into weights, and fades what came before to match.
    DEVICE void weigh(float (&scores)[TOKENS / 8][4]) {
#pragma unroll
        for (int q = 0; q < 2; ++q) {
            float peak = peaks[q];
#pragma unroll
            for (int n = 0; n < TOKENS / 8; ++n) peak = fmaxf(peak, fmaxf(scores[n][2 * q], scores[n][2 * q + 1]));
            peak = fmaxf(peak, shuffle_xor(peak, 1));
            peak = fmaxf(peak, shuffle_xor(peak, 2));
            const float fade = exp2f(peaks[q] - peak);
            peaks[q] = peak, totals[q] *= fade;
#pragma unroll
            for (int n = 0; n < kSlice / 8; ++n) sums[n][2 * q] *= fade, sums[n][2 * q + 1] *= fade;
#pragma unroll
            for (int i = 0; i < TOKENS / 4; ++i) {
                float& score = scores[i / 2][2 * q + i % 2];
                score = exp2f(score - peak);
                totals[q] += score;
            }
        }
    }

    // Two neighbouring C fragments of weights are, lane for lane, one A fragment.
    DEVICE void add_values(const float (&weights)[TOKENS / 8][4], const char* values) {
        const int lane = threadIdx.x % 32, offset = chunk_offset(lane % 16, lane / 16);
#pragma unroll
        for (int n = 0; n < TOKENS / 16; ++n) {
            unsigned a[4], b[4];
#pragma unroll
            for (int i = 0; i < 4; ++i)
                a[i] = floats_to_pair(weights[2 * n + i / 2][i % 2 * 2], weights[2 * n + i / 2][i % 2 * 2 + 1]);
#pragma unroll
            for (int d = 0; d < kSlice / 16; ++d) {
                load_matrices_transposed(b, values + moved(offset, n, d));
                multiply(sums[2 * d], a, b[0], b[1]);
                multiply(sums[2 * d + 1], a, b[2], b[3]);
            }
        }
    }
};

// A warp's 16 queries times a tile's keys. scores[n] is the C fragment of tokens 8n to 8n + 7.
DEVICE void score_tile(float (&scores)[TOKENS / 8][4], const char* queries, const char* keys) {
    const int lane = threadIdx.x % 32;
    const int query = chunk_offset(lane % 16, lane / 16), key = chunk_offset(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
    for (int d = 0; d < WIDTH / 16; ++d) {
        unsigned a[4], b[4];
        load_matrices(a, queries + moved(query, 0, d));
#pragma unroll
        for (int n = 0; n < TOKENS / 16; ++n) {
            load_matrices(b, keys + moved(key, n, d));
            multiply(scores[2 * n], a, b[0], b[1]);
            multiply(scores[2 * n + 1], a, b[2], b[3]);
        }
    }
}

// A prompt is its first row, that row's position, where its pages start in `page_table`, and its count of rows.
// With a window of 0, every query sees its whole prompt and no more, as the last one would with a window that long.
// `last_seen` is null, or for each row the last position that it sees.
extern "C" __global__ void __launch_bounds__(kThreads, WIDTH == 64 ? 3 : 2)
    attend_prompts(const int* prompts, const int* page_table, const int* last_seen, const unsigned short* queries,
                   const Cache* cache, float* out, int heads, int kv_heads, int head_dim, int width,
                   SOFTMAX_PARAMETERS) {
    const int4 prompt = load<int4>(prompts + 4 * blockIdx.y);
    const int group = heads / kv_heads, kv_head = blockIdx.x % kv_heads, last_query = prompt.w * group - 1;
    const int first_query = (gridDim.x - 1 - blockIdx.x) / kv_heads * kQueries;  // the longest blocks start first
    if (first_query > last_query) return;
    const int least_query = window ? 0 : last_query;
    if (!window) window = prompt.w;
    const auto position_of = [=](int query) { return prompt.y + min(max(query, least_query), last_query) / group; };
    const auto last_seen_by = [=](int query) {
        return last_seen ? load<int>(last_seen + prompt.x + min(query, last_query) / group) : position_of(query);
    };
    const auto head_of = [=](int query) { return kv_head * group + query % group; };
    const auto place_of = [=](int query) { return (long long)(prompt.x + query / group) * heads + head_of(query); };

    char* const query_tile = shared_memory();
    char* const key_tile = query_tile + kQueries * kRowBytes;
    char* const value_tile = key_tile + TOKENS * kRowBytes;
#pragma unroll 1
    for (int row = threadIdx.x / 8; row < kQueries; row += 16) {
        const unsigned short* from = queries + place_of(min(first_query + row, last_query)) * width;
#pragma unroll
        for (int d = 0; d < WIDTH; d += 64) {
            char* to = query_tile + chunk_offset(row, threadIdx.x % 8) + 2 * d;
            if (d + threadIdx.x % 8 * 8 < width) copy_chunk(to, from + d + threadIdx.x % 8 * 8);
            else store<uint4>(to, uint4{});
        }
    }

    const int warp = threadIdx.x / 32, slice = warp % SLICES, t = threadIdx.x % 4;
    const int own_query = first_query + warp / SLICES * 16 + threadIdx.x % 32 / 4;  // and 8 further on
    const int positions[2] = {position_of(own_query), position_of(own_query + 8)};
    const int earliest = position_of(first_query), latest = last_seen_by(first_query + kQueries - 1);
    const int begin = max(0, earliest + 1 - window);
    TileCopy copy{cache, page_table + prompt.z, kv_head, kv_heads, width, latest};

    // The values arrive while the keys are multiplied, and the next keys while the values are.
    Softmax softmax;
    copy.start(key_tile, false, begin);
#pragma unroll 1
    for (int first = begin; first <= latest; first += TOKENS) {
        copy.finish(key_tile);
        __syncthreads();  // the keys have landed, and every warp has left the values
        copy.start(value_tile, true, first);
        float scores[TOKENS / 8][4] = {};
        score_tile(scores, query_tile + warp / SLICES * 16 * kRowBytes, key_tile);
        copy.finish(value_tile);
        __syncthreads();  // the values have landed, and every warp has left the keys
        if (first + TOKENS <= latest) copy.start(key_tile, false, first + TOKENS);

        to_logits(scores, scale, softcap);
        if (first + TOKENS - 1 > earliest || latest - first >= window) {
            const int lasts[2] = {last_seen_by(own_query), last_seen_by(own_query + 8)};
#pragma unroll
            for (int n = 0; n < TOKENS / 8; ++n)
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    const int key = first + 8 * n + 2 * t + i % 2;
                    if (key > lasts[i / 2] || positions[i / 2] - key >= window) scores[n][i] = kHidden;
                }
        }
        softmax.weigh(scores);
        softmax.add_values(scores, value_tile + slice * 2 * kSlice);
    }

#pragma unroll
    for (int q = 0; q < 2; ++q) {
        float total = softmax.totals[q];
        total += shuffle_xor(total, 1);
        total += shuffle_xor(total, 2);
        const int query = own_query + 8 * q, first = slice * kSlice + 2 * t;
        if (query > last_query) continue;
        const float factor = normalizer(softmax.peaks[q], total, sinks, head_of(query));
        float* to = out + place_of(query) * head_dim + first;
#pragma unroll
        for (int d = 0; d < kSlice; d += 8)
#pragma unroll
            for (int i = 0; i < 2; ++i)
                if (first + d + i < head_dim) store<float>(to + d + i, softmax.sums[d / 8][2 * q + i] * factor);
    }
}

// What the fused products share: how work is divided, and how it is summed again. Needs ROWS.
//
// The stages of all tiles, end to end as they lie in memory, are cut into stripes that differ by one stage at most. The
// grid is (blocks of ROWS rows, stripes). A block stores its sums for each tile that its stripe touches, and the block
// that does so last adds them up, in the order of the stripes.
//
// A block has four warps: warp % 2 is its panel, and warp / 2 its half of each stage.
#include "handoff.cuh"
#include "output.cuh"

constexpr int kThreads = 128;
// Shared memory starts with the Factors of each row and the flag of arrives_last.
constexpr int kHeaderBytes = (16 * ROWS + 16 + 127) / 128 * 128;

enum NormKind { kNoNorm, kRmsNorm, kLayerNorm };

// `row_scales` are those of `prepare`, or null if x was handed on. Then `in_moments` stand in for them, and
// `mean_weights` is the matrix times the weight of a layer norm. A product that hands on needs `in_moments` either way.
#define INPUT_PARAMETERS \
    const float *row_scales, float gain, const float *in_moments, int in_parts, int in_width, int in_norm, \
        float in_eps, const float *mean_weights, const float *bias
#define INPUT_ARGUMENTS row_scales, gain, in_moments, in_parts, in_width, in_norm, in_eps, mean_weights, bias

// With an input of length l, no result exceeds (bounds[0] l + bounds[1]) (bounds[2] l + bounds[3]). bounds[4] is the
// mean of the bias. `old_moments` are those of the rows that the results are added to, if they are.
#define BOUND_PARAMETERS \
    const float *bounds, const float *old_moments, int old_parts, int next_centered, const float *next_weights
#define BOUND_ARGUMENTS bounds, old_moments, old_parts, next_centered, next_weights

#define TILE_PARAMETERS \
    int rows, int tiles, int stages, float *partials, int *tickets, INPUT_PARAMETERS, OUTPUT_PARAMETERS, \
        NEXT_PARAMETERS, BOUND_PARAMETERS
#define TILE_ARGUMENTS \
    rows, tiles, stages, partials, tickets, INPUT_ARGUMENTS, OUTPUT_ARGUMENTS, NEXT_ARGUMENTS, BOUND_ARGUMENTS
#define PRODUCT_PARAMETERS const unsigned short *x, const char *codes, const char *groups, int spans, TILE_PARAMETERS

// The first `longer` stripes have one stage more. None is empty.
struct Stripes {
    unsigned length, longer;

    DEVICE Stripes(unsigned all_stages) : length(all_stages / gridDim.y), longer(all_stages % gridDim.y) {}
    DEVICE int start(int stripe) const { return stripe * length + min(stripe, int(longer)); }
    DEVICE int holding(unsigned stage) const {
        return stage < longer * (length + 1) ? stage / (length + 1) : (stage - longer) / length;
    }

    // Where a stripe's sums for a tile lie, [ROWS][128]. Its first tile has a place to itself, and the later ones share
    // another: of those, only the last can still be waiting for other blocks.
    DEVICE float* sums(float* partials, int stripe, int tile_start) const {
        return first_sums(partials, stripe) + (start(stripe) < tile_start ? ROWS * 128 : 0);
    }
    DEVICE float* first_sums(float* partials, int stripe) const {
        return partials + (blockIdx.x * gridDim.y + stripe) * (2 * ROWS * 128);
    }
};

DEVICE int live_rows(int rows) { return min(ROWS, rows - int(blockIdx.x) * ROWS); }

// Leaves each row's Factors in shared memory: x turns its sums into results, and y is the mean that they still hold. A
// result less w, times z, is in the unit of the next linear. Four lanes take a row.
DEVICE void find_factors(TILE_PARAMETERS) {
#pragma unroll 1
    for (int first = threadIdx.x / 32 * 8; first < live_rows(rows); first += 32) {
        const int own = first + threadIdx.x % 32 / 4, row = blockIdx.x * ROWS + min(own, live_rows(rows) - 1);
        const bool writes = threadIdx.x % 4 == 0 && own < live_rows(rows);
        float4 factors = {row_scales ? load<float>(row_scales + row) : 0, 0, 0, 0};
        if (in_moments) {
            const float4 b = next_moments ? load<float4>(bounds) : float4{};
            const float bias_mean = next_centered ? load<float>(bounds + 4) : 0;
            const Moments in = read_moments(in_moments, in_parts, row, in_norm == kLayerNorm);
            const float mean = __fdividef(in.sum, in_width);
            const float variance = fmaxf(__fdividef(in.squares, in_width) - mean * mean, 0);
            const float unit = in_norm ? in.unit * rsqrtf(variance * in.unit * in.unit + in_eps) : in.unit;
            if (!row_scales) factors.x = unit, factors.y = mean * unit;
            if (next_moments) {
                const Moments old = old_moments ? read_moments(old_moments, old_parts, row, next_centered) : Moments{};
                const float old_mean = next_centered ? old.origin + old.unit * __fdividef(old.sum, outputs) : 0;
                const float length = sqrtf(in.squares) * unit, origin = old_mean + bias_mean;
                // The last term is for the rounding of values that lie far from zero.
                const float bound = (b.x * length + b.y) * (b.z * length + b.w) + old.unit * sqrtf(old.squares) +
                                    fabsf(old.origin - origin) + fabsf(origin) * 1e-6f;
                const int exponent = unit_exponent(bound);
                factors.z = power_of_two(-exponent), factors.w = origin;
                if (writes && blockIdx.y == 0)
                    write_unit(next_moments, next_parts, row, power_of_two(exponent), origin);
            }
        }
        if (writes) store<float4>(shared_memory() + 16 * own, factors);
    }
}

// What a lane needs to hand its outputs on.
struct NextColumns {
    int width;
    int places[4];
    float weights[4];

    DEVICE NextColumns(Columns columns, const int* next_places, const float* next_weights) : width(columns.width) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            places[j] = next_places && j < width ? load<int>(next_places + columns.first + j) : columns.first + j;
            weights[j] = next_weights && j < width ? load<float>(next_weights + columns.first + j) : 1;
        }
    }

    // A whole warp hands on one row of a tile.
    DEVICE void hand_on(float4 results, float4 factors, int row, int tile, NEXT_PARAMETERS) const {
        const float values[4] = {results.x, results.y, results.z, results.w};
        float squares = 0, sum = 0;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const float value = j < width ? (values[j] - factors.w) * factors.z : 0;
            squares += value * value, sum += value;
            if (next_halves && j < width)
                store<unsigned short>(next_halves + row * next_stride + places[j], float_to_half(value * weights[j]));
        }
        // Even lanes add up the squares, and odd ones the sums.
        const int odd = threadIdx.x % 2;
        float total = (odd ? sum : squares) + shuffle_xor(odd ? squares : sum, 1);
#pragma unroll
        for (int lanes = 2; lanes < 32; lanes *= 2) total += shuffle_xor(total, lanes);
        if (threadIdx.x % 32 < 2)
            store<float>(next_moments + squares_at(row, next_parts) + odd * next_parts + tile, total);
    }
};

// Follows the storing of this block's sums for a tile. If they were the last, it writes the tile's output.
DEVICE void finish_tile(const Stripes& stripes, int tile, TILE_PARAMETERS) {
    constexpr int kRowsAtOnce = ROWS >= 32 ? 4 : ROWS >= 16 ? 2 : 1;
    constexpr int kStripesAtOnce = ROWS >= 32 ? 5 : ROWS >= 16 ? 6 : 10;
    const int first = stripes.holding(tile * stages), end = stripes.holding((tile + 1) * stages - 1) + 1;
    const int lane = threadIdx.x % 32, column = tile * 128 + 4 * lane, first_row = blockIdx.x * ROWS;
    // These come from main memory, so they are asked for while the ticket is drawn.
    const float4 b = bias ? load<float4>(bias + column) : float4{};
    const float4 m = mean_weights ? load<float4>(mean_weights + column) : float4{};
    const NextColumns next(Columns(column, outputs, combine), next_places, next_weights);

    if (end - first == 1) __syncthreads();  // the block reads its own sums back
    else if (!arrives_last(tickets + blockIdx.x * gridDim.y + first, end - first, shared_memory() + 16 * ROWS)) return;

#pragma unroll 1
    for (int row = threadIdx.x / 32; row < live_rows(rows); row += 4 * kRowsAtOnce) {
        float4 sums[kRowsAtOnce] = {};
#pragma unroll 1
        for (int stripe = first; stripe < end; stripe += kStripesAtOnce) {
            // For every stripe but the first, this is its first tile.
            const float* const leading = stripes.sums(partials, stripe, tile * stages) + row * 128 + 4 * lane;
            const float* const others = stripes.first_sums(partials, stripe) + row * 128 + 4 * lane;
            float4 parts[kStripesAtOnce][kRowsAtOnce];
#pragma unroll
            for (int s = 0; s < kStripesAtOnce; ++s) {
                const float* from = s ? others + s * (2 * ROWS * 128) : leading;
#pragma unroll
                for (int i = 0; i < kRowsAtOnce; ++i)
                    parts[s][i] =
                        stripe + s < end && row + 4 * i < live_rows(rows) ? load_from_l2(from + 4 * i * 128) : float4{};
            }
#pragma unroll
            for (int s = 0; s < kStripesAtOnce; ++s)
#pragma unroll
                for (int i = 0; i < kRowsAtOnce; ++i) sums[i] = add(sums[i], parts[s][i]);
        }
        float4 factors[kRowsAtOnce];
#pragma unroll
        for (int i = 0; i < kRowsAtOnce; ++i) {
            factors[i] = load<float4>(shared_memory() + 16 * min(row + 4 * i, live_rows(rows) - 1));
            sums[i] = add(add(times(times(sums[i], gain), factors[i].x), times(m, -factors[i].y)), b);
        }
        write_outputs(sums, first_row + row, 4, first_row + live_rows(rows), column, OUTPUT_ARGUMENTS);
#pragma unroll
        for (int i = 0; i < kRowsAtOnce; ++i)
            if (next_moments && row + 4 * i < live_rows(rows))
                next.hand_on(sums[i], factors[i], first_row + row + 4 * i, tile, NEXT_ARGUMENTS);
    }
}

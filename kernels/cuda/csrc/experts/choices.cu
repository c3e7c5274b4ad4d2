// All of an Experts op but its products: routing, the activation between the products, and the weighted sum.
//
// `experts_of` and `weights` have an entry for each choice (dispatch.cuh). The rows that pad a replayed step choose
// expert -1, and are left out of everything. A product's `results` are [splits][choices][stride], still to be added up.
#include "experts/dispatch.cuh"
#include "handoff.cuh"
#include "output.cuh"

DEVICE float infinity() { return __int_as_float(0x7F800000); }

// How many of `values` come before the one at `own`: the larger ones, and the earlier of its equals. They are padded
// with -infinity to a multiple of four.
DEVICE int rank_of(const float* values, int count, int own) {
    const float value = load<float>(values + own);
    const auto before = [=](float other, int i) { return int(other > value || (other == value && i < own)); };
    int rank = 0;
#pragma unroll 2
    for (int i = 0; i < count; i += 4) {
        const float4 others = load<float4>(values + i);
        rank += before(others.x, i) + before(others.y, i + 1) + before(others.z, i + 2) + before(others.w, i + 3);
    }
    return rank;
}

// Gives the experts outside the best groups a merit of -infinity.
DEVICE void drop_groups(float* merits, float* group_merits, int experts, int groups, int chosen_groups) {
    const int size = experts / groups;
    for (int group = threadIdx.x; group < (groups + 3) / 4 * 4; group += blockDim.x) {
        float best = -infinity(), second = best;
        for (int i = 0; group < groups && i < size; ++i) {
            const float merit = load<float>(merits + group * size + i);
            second = fmaxf(second, fminf(best, merit)), best = fmaxf(best, merit);
        }
        store<float>(group_merits + group, best + second);
    }
    __syncthreads();
    for (int expert = threadIdx.x; expert < experts; expert += blockDim.x)
        if (rank_of(group_merits, groups, expert / size) >= chosen_groups) store<float>(merits + expert, -infinity());
    __syncthreads();
}

// A block for each row, from `first_row` of the step's `live_rows`. Shared memory is four arrays of a word for each
// expert, padded to a multiple of four.
extern "C" __global__ void __launch_bounds__(512, 1)
    route(const float* logits, int experts, int chosen, int by_sigmoid, int normalizes, float scale, const float* bias,
          int groups, int chosen_groups, const float* expert_scales, const int* live_rows, int first_row,
          int block_rows, int* experts_of, float* weights, DISPATCH_PARAMETERS) {
    const int padded = (experts + 3) / 4 * 4, first_choice = blockIdx.x * chosen;
    if (first_row + int(blockIdx.x) >= load<int>(live_rows)) {
        for (int rank = threadIdx.x; rank < chosen; rank += blockDim.x)
            store<int>(experts_of + first_choice + rank, -1);
        return;
    }
    float* const scores = reinterpret_cast<float*>(shared_memory());
    float *const merits = scores + padded, *const group_merits = merits + padded, *const best = group_merits + padded;

    logits += blockIdx.x * experts;
    float peak = -infinity(), total = 0;
    if (!by_sigmoid) {  // each warp finds these for itself
        for (int i = threadIdx.x % 32; i < experts; i += 32) peak = fmaxf(peak, load<float>(logits + i));
        peak = warp_max(peak);
        for (int i = threadIdx.x % 32; i < experts; i += 32) total += expf(load<float>(logits + i) - peak);
        total = warp_sum(total);
    }
    for (int expert = threadIdx.x; expert < padded; expert += blockDim.x) {
        float merit = -infinity();
        if (expert < experts) {
            const float logit = load<float>(logits + expert);
            const float score = by_sigmoid ? sigmoid(logit) : expf(logit - peak) / total;
            store<float>(scores + expert, score);
            merit = bias ? score + load<float>(bias + expert) : score;
        }
        // A NaN comes first, so that it reaches the output and every rank still has one expert.
        store<float>(merits + expert, merit == merit ? merit : infinity());
    }
    __syncthreads();
    if (groups > 1) drop_groups(merits, group_merits, experts, groups, chosen_groups);
    for (int expert = threadIdx.x; expert < experts; expert += blockDim.x)
        if (const int rank = rank_of(merits, experts, expert); rank < chosen) store<int>(best + rank, expert);
    __syncthreads();  // the best are known

    for (int rank = threadIdx.x; rank < chosen; rank += blockDim.x) {
        const int expert = load<int>(best + rank), place = take_place(counts + 1 + expert);
        float sum = 0;
        for (int i = 0; i < chosen; ++i) sum += load<float>(scores + load<int>(best + i));
        float weight = load<float>(scores + expert) / (normalizes ? sum + 1e-20f : 1);
        if (expert_scales) weight *= load<float>(expert_scales + expert);
        store<float>(weights + first_choice + rank, weight * scale);
        store<int>(experts_of + first_choice + rank, expert);
        store<int>(lists + expert * list_length + place, first_choice + rank);
        if (place % block_rows == 0) store<int>(jobs + take_place(counts), expert * list_length + place);
    }
}

// Each choice's input in the order of its own expert's weights, where -1 is padding. `x` has a row for every
// `choices_per_row` choices. The grid is (choices, blocks of places).
extern "C" __global__ void reorder(const unsigned short* x, int stride, int choices_per_row, const int* experts_of,
                                   const int* members, const int* orders, int places, unsigned short* to) {
    const int choice = blockIdx.x, place = blockIdx.y * blockDim.x + threadIdx.x;
    const int expert = load<int>(experts_of + choice), member = expert < 0 ? -1 : load<int>(members + expert);
    if (member < 0 || place >= places) return;
    const int input = load<int>(orders + member * places + place);
    store<unsigned short>(to + choice * places + place,
                          input < 0 ? 0 : load<unsigned short>(x + choice / choices_per_row * stride + input));
}

DEVICE float sum_of_splits(const float* results, int splits, int split_stride) {
    float sum = 0;
#pragma unroll 4
    for (int split = 0; split < splits; ++split) sum += load<float>(results + split * split_stride);
    return sum;
}

// The input of an expert's last linear, from the results of its gate and, from `up_column` on, of its up. As in
// `prepare`, each is scaled by a power of two, so float16 cannot overflow. A block for each choice.
extern "C" __global__ void __launch_bounds__(1024, 1)
    expand(float* results, int splits, int stride, int up_column, int inner, int activation, int limited, float limit,
           const int* experts_of, unsigned short* halves, int padded_inner, float* scales) {
    const int choice = blockIdx.x, split_stride = gridDim.x * stride;
    if (load<int>(experts_of + choice) < 0) return;
    results += choice * stride, halves += choice * padded_inner;
    float peak = 0;
    for (int i = threadIdx.x; i < inner; i += blockDim.x) {
        float gate = sum_of_splits(results + i, splits, split_stride);
        float up = sum_of_splits(results + up_column + i, splits, split_stride);
        if (limited) {  // fminf would lose a NaN
            gate = gate > limit ? limit : gate;
            gate *= sigmoid(1.702f * gate), up = (fabsf(up) > limit ? copysignf(limit, up) : up) + 1;
        } else {
            gate = activate(gate, activation);
        }
        store<float>(results + i, gate * up);  // which only this thread reads back
        peak = fmaxf(peak, fabsf(gate * up));
    }
    const int exponent = unit_exponent(block_sum_and_max({0, peak}, shared_memory()).y);
    if (threadIdx.x == 0) store<float>(scales + choice, power_of_two(exponent));
    const float scale = power_of_two(-exponent);
    for (int i = threadIdx.x; i < padded_inner; i += blockDim.x)
        store<unsigned short>(halves + i, i < inner ? float_to_half(load<float>(results + i) * scale) : 0);
}

// Adds up each row's choices in the order of their ranks, and clears the counts. The grid is (blocks of columns, rows).
extern "C" __global__ void combine(const float* results, int splits, int stride, int chosen, const int* experts_of,
                                   const float* weights, float* out, int width, int adds, int* counts, int experts) {
    if (blockIdx.x == 0 && blockIdx.y == 0)
        for (int i = threadIdx.x; i <= experts; i += blockDim.x) store<int>(counts + i, 0);
    const int column = blockIdx.x * blockDim.x + threadIdx.x, first = blockIdx.y * chosen;
    if (column >= width || load<int>(experts_of + first) < 0) return;
    float sum = 0;
#pragma unroll 2
    for (int choice = first; choice < first + chosen; ++choice)
        sum += load<float>(weights + choice) *
               sum_of_splits(results + choice * stride + column, splits, gridDim.y * chosen * stride);
    out += (long long)blockIdx.y * width + column;
    store<float>(out, adds ? load<float>(out) + sum : sum);
}

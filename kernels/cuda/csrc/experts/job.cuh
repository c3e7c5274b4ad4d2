// What the experts' products share: one job (dispatch.cuh) times one tile of its expert. Needs ROWS and PLAIN.
//
// The grid is (the most jobs that so many rows can make, tiles of an expert, splits of the inputs). It does not depend
// on the routing, so a CUDA graph can hold it: a block with no job leaves at once, and reads no weight.
#include "experts/dispatch.cuh"
#include "mma_sums.cuh"

constexpr int kThreads = 128;

// `x` has a row for every `choices_per_row` choices, and `scales` its power of two for every `choices_per_scale`.
// `members` is each expert's place among the matrices of this launch, or -1. `gains` and `biases` are by member.
// `results` are [splits][choices][stride]. `slots` is 2, 3 or 4, and unused if PLAIN.
#define JOB_PARAMETERS \
    const unsigned short *x, int choices_per_row, const float *scales, int choices_per_scale, const int *members, \
        const float *gains, const float *biases, int stages, int slots, float *results, int choices, int stride, \
        DISPATCH_PARAMETERS
#define JOB_ARGUMENTS \
    x, choices_per_row, scales, choices_per_scale, members, gains, biases, stages, slots, results, choices, stride, \
        DISPATCH_ARGUMENTS

DEVICE void copy_bytes(char* to, const char* from, int count) {
#pragma unroll 4
    for (int at = 16 * threadIdx.x; at < count; at += 16 * kThreads) copy_chunk(to + at, from + at);
}

// `copy_weights(slot, stage)` counts stages through all members' tiles. A slot has its rows from `rows_at` on.
template <class Copy, class Multiply>
DEVICE void run_job(Copy copy_weights, Multiply multiply_slot, int rows_at, int slot_bytes, JOB_PARAMETERS) {
    if (int(blockIdx.x) >= load<int>(counts)) return;
    const int place = load<int>(jobs + blockIdx.x), expert = place / list_length, member = load<int>(members + expert);
    if (member < 0) return;
    const int rows = min(ROWS, load<int>(counts + 1 + expert) - place % list_length);
    const int tile = member * gridDim.y + blockIdx.y;
    const int first = blockIdx.z * stages / gridDim.z, end = (blockIdx.z + 1) * stages / gridDim.z;

    int sources[ROWS / 8];  // sixteen threads copy a row
#pragma unroll
    for (int i = 0; i < ROWS / 8; ++i) {
        const int choice = load<int>(lists + place + min(8 * i + int(threadIdx.x) / 16, rows - 1));
        sources[i] = choice / choices_per_row * stages * 128 + threadIdx.x % 16 * 8;
    }
    const auto copy_stage = [&](char* slot, int stage) {
        copy_weights(slot, tile * stages + stage);
        char* to = slot + rows_at + threadIdx.x / 16 * kRowBytes + threadIdx.x % 16 * 16;
#pragma unroll
        for (int i = 0; i < ROWS / 8; ++i)
            if (8 * i + int(threadIdx.x) / 16 < rows)
                copy_chunk(to + 8 * i * kRowBytes, x + (sources[i] + 128 * stage));
    };

    char* const memory = shared_memory();
    float sums[4][ROWS / 8][4] = {};
#if PLAIN
#pragma unroll 1
    for (int stage = first; stage < end; ++stage) {
        __syncthreads();  // all have left the slot
        copy_stage(memory, stage);
        __syncthreads();
        multiply_slot(sums, memory);
    }
#else
    // As in mma.cu, each turn commits a group. The first turns only fill the pipeline.
    int filling = 0;
#pragma unroll 1
    for (int stage = first - slots + 1; stage < end; ++stage) {
        if (slots == 4) wait_for_copies<2>();
        else if (slots == 3) wait_for_copies<1>();
        else wait_for_copies<0>();
        __syncthreads();  // this stage has landed for every thread, and all have left the slot that is refilled
        if (stage + slots - 1 < end) copy_stage(memory + filling, stage + slots - 1);
        commit_copies();
        filling = filling == (slots - 1) * slot_bytes ? 0 : filling + slot_bytes;
        if (stage >= first) multiply_slot(sums, memory + filling);
    }
#endif

    // The sums pass through shared memory, so that a warp writes a whole row of the tile.
    float* const totals = reinterpret_cast<float*>(memory + 256 * ROWS);
    store_sums(sums, memory, totals, rows);
    __syncthreads();
    const int column = threadIdx.x % 32 * 4;
    const float gain = load<float>(gains + member);
    const float4 b = biases && blockIdx.z == 0 ? load<float4>(biases + tile * 128 + column) : float4{};
#pragma unroll 2
    for (int row = threadIdx.x / 32; row < rows; row += 4) {
        const int choice = load<int>(lists + place + row);
        const float scale = load<float>(scales + choice / choices_per_scale);
        const float4 t = load<float4>(totals + row * 128 + column);
        store<float4>(results + (blockIdx.z * choices + choice) * stride + blockIdx.y * 128 + column,
                      {t.x * gain * scale + b.x, t.y * gain * scale + b.y, t.z * gain * scale + b.z,
                       t.w * gain * scale + b.w});
    }
}

// Quantized weights times float16 rows on tensor cores, for sm_80 and later.
// Needs BITS, ROWS (8, 16, 32 or 64), SLOTS (stages in shared memory) and BLOCKS (to a multiprocessor).
//
// The weights are mma's 16-row operand and the activations its 8-column one, so up to 8 rows cost one mma for each
// 256 weights. A column of the result depends on its own row alone, so rows past the batch are never even copied.
#include "mma_stage.cuh"
#include "tile.cuh"

// One thread's share of the copies, stage after stage.
struct Feed {
    const char* codes;
    const char* groups;
    const unsigned short* x;
    int group_bytes;  // in a stage
    int x_stride;
    int rows_left;  // from this thread's first
    int input;      // where the next stage starts in a row

    DEVICE void copy_stage(char* slot) {
        const int offset = 16 * threadIdx.x;
#pragma unroll
        for (int at = 0; at < kStageCodeBytes; at += 16 * kThreads) copy_async(slot + at + offset, codes + at);
        if (offset < group_bytes) copy_async(slot + kGroupsAt + offset, groups);
        char* to = slot + kRowsAt + threadIdx.x / 16 * kRowBytes + threadIdx.x % 16 * 16;
#pragma unroll
        for (int row = 0; row < ROWS; row += 8)
            if (row < rows_left) copy_async(to + row * kRowBytes, x + row * x_stride + input);
        codes += kStageCodeBytes, groups += group_bytes;
        input = input + kStageInputs == x_stride ? 0 : input + kStageInputs;
    }
};

// The copies run on across the end of a tile, so memory stays busy while that tile is finished.
extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS) product(PRODUCT_PARAMETERS) {
    char* const slots = shared_memory() + kHeaderBytes;
    const Stripes stripes(tiles * stages);
    const int first = stripes.start(blockIdx.y), end = stripes.start(blockIdx.y + 1);
    const int row = blockIdx.x * ROWS + threadIdx.x / 16, x_stride = stages * kStageInputs;
    Feed feed = {codes + (long long)first * kStageCodeBytes + 16 * threadIdx.x,
                 groups + (long long)first * spans * kSpanBytes + 16 * threadIdx.x,
                 x + (long long)row * x_stride + threadIdx.x % 16 * 8,
                 spans * kSpanBytes,
                 x_stride,
                 rows - row,
                 first % stages * kStageInputs};

    // Each turn commits a group, even an empty one, so that a fixed count of pending groups names a stage.
#pragma unroll
    for (int stage = 0; stage < SLOTS - 1; ++stage) {
        if (first + stage < end) feed.copy_stage(slots + stage * kSlotBytes);
        commit_copies();
    }
    find_factors(TILE_ARGUMENTS);  // while the first weights are on their way

    int reading = 0, filling = (SLOTS - 1) * kSlotBytes;
#pragma unroll 1
    for (int stage = first, tile = first / stages; stage < end; ++tile) {
        float sums[4][ROWS / 8][4] = {};
#pragma unroll 1
        for (const int stop = min(end, (tile + 1) * stages); stage < stop; ++stage) {
            wait_for_copies<SLOTS - 2>();
            __syncthreads();  // this stage has landed for every thread, and all have left the slot that is refilled
            if (stage + SLOTS - 1 < end) feed.copy_stage(slots + filling);
            commit_copies();
            multiply_stage(sums, slots + reading, spans);
            filling = reading;
            reading = reading == (SLOTS - 1) * kSlotBytes ? 0 : reading + kSlotBytes;
        }
        // The slot that was read last is free until the next turn.
        store_sums(sums, slots + filling, stripes.sums(partials, blockIdx.y, tile * stages), live_rows(rows));
        finish_tile(stripes, tile, TILE_ARGUMENTS);
    }
}

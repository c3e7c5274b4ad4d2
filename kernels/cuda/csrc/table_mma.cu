// mma.cu for weights with a table, of any form. Needs ROWS (8, 16, 32 or 64) and BLOCKS (to a multiprocessor).
#include "table_stage.cuh"
#include "tile.cuh"

// One thread's share of the copies, stage after stage.
struct Feed {
    const unsigned short* x;
    int x_stride;
    int rows_left;  // from this thread's first
    int input;      // where the next stage starts in a row

    DEVICE void copy_stage(const Matrix& matrix, char* slot, int stage) {
        const int offset = 16 * threadIdx.x;
        char* to = slot + kCodesAt + offset;
        const char* from = matrix.codes_of(stage) + offset;
#pragma unroll
        for (int i = 0; i < 8; ++i)
            if (i < 4 || i < matrix.bits) copy_async(to + i * kChunkBytes, from + i * kChunkBytes);
        to += matrix.code_bytes, from = matrix.floats_of(stage) + offset;
        if (offset < matrix.float_bytes) copy_async(to, from);
        if (offset + kChunkBytes < matrix.float_bytes) copy_async(to + kChunkBytes, from + kChunkBytes);
        if (offset < matrix.byte_bytes) copy_async(to + matrix.float_bytes, matrix.bytes_of(stage) + offset);

        to = slot + threadIdx.x / 16 * kRowBytes + threadIdx.x % 16 * 16;
#pragma unroll
        for (int row = 0; row < ROWS; row += 8)
            if (row < rows_left) copy_async(to + row * kRowBytes, x + row * x_stride + input);
        input = input + kStageInputs == x_stride ? 0 : input + kStageInputs;
    }
};

// `slots` is 2, 3 or 4.
extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS)
    table_product(const unsigned short* x, MATRIX_PARAMETERS, int slots, TILE_PARAMETERS) {
    const Matrix matrix = MATRIX;
    char* const memory = shared_memory() + kHeaderBytes;
    const int slot_bytes = kCodesAt + matrix.code_bytes + matrix.float_bytes + matrix.byte_bytes;
    const Stripes stripes(tiles * stages);
    const int first = stripes.start(blockIdx.y), end = stripes.start(blockIdx.y + 1);
    const int row = blockIdx.x * ROWS + threadIdx.x / 16, x_stride = stages * kStageInputs;
    x += (long long)row * x_stride + threadIdx.x % 16 * 8;
    Feed feed = {x, x_stride, rows - row, first % stages * kStageInputs};

    // Each turn commits a group, even an empty one, so that a fixed count of pending groups names a stage.
#pragma unroll 1
    for (int ahead = 0; ahead < slots - 1; ++ahead) {
        if (first + ahead < end) feed.copy_stage(matrix, memory + ahead * slot_bytes, first + ahead);
        commit_copies();
    }
    find_factors(TILE_ARGUMENTS);  // while the first weights are on their way

    int reading = 0, filling = (slots - 1) * slot_bytes;
#pragma unroll 1
    for (int stage = first, tile = first / stages; stage < end; ++tile) {
        float sums[4][ROWS / 8][4] = {};
#pragma unroll 1
        for (const int stop = min(end, (tile + 1) * stages); stage < stop; ++stage) {
            if (slots == 4) wait_for_copies<2>();
            else if (slots == 3) wait_for_copies<1>();
            else wait_for_copies<0>();
            __syncthreads();  // this stage has landed for every thread, and all have left the slot that is refilled
            if (stage + slots - 1 < end) feed.copy_stage(matrix, memory + filling, stage + slots - 1);
            commit_copies();
            multiply_stage(sums, matrix, memory + reading);
            filling = reading;
            reading = reading == (slots - 1) * slot_bytes ? 0 : reading + slot_bytes;
        }
        // The slot that was read last is free until the next turn.
        store_sums(sums, memory + filling, stripes.sums(partials, blockIdx.y, tile * stages), live_rows(rows));
        finish_tile(stripes, tile, TILE_ARGUMENTS);
    }
}

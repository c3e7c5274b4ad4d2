// Quantized weights times one or a few float16 rows, with plain float32 multiply-adds. It reads the same layout as
// mma.cu, straight from global memory. Needs BITS, ROWS (1 or 4) and BLOCKS (to a multiprocessor).
#include "gemv_sums.cuh"
#include "weights.cuh"

DEVICE void multiply_stage(float (&sums)[ROWS][8], const char* codes, const char* groups, int spans,
                           const unsigned short* const (&inputs)[ROWS], int first_input) {
    const int lane = threadIdx.x % 32, g = lane / 4, panel = threadIdx.x / 32 % 2, half = threadIdx.x / 64;
    Codes steps[4];  // all four are in flight before the first is used
#pragma unroll
    for (int step = 0; step < 4; ++step)
        steps[step].read(codes + panel * kPanelBytes + (4 * half + step) * kStepBytes, lane);
    Group group;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
        const int input = 64 * half + 16 * step;
        if (step == 0 || (step == 2 && spans == 4))
            group.read(groups + group_offset(input, spans, panel), g);
        float2 values[ROWS][2];
#pragma unroll
        for (int r = 0; r < ROWS; ++r)
#pragma unroll
            for (int i = 0; i < 2; ++i)
                values[r][i] = pair_to_floats(load<unsigned>(inputs[r] + first_input + input + 8 * i));
#pragma unroll
        for (int fragment = 0; fragment < 4; ++fragment) {
            unsigned a[4];
            group.dequantize(a, steps[step], fragment);
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const float2 w = pair_to_floats(a[i]);
#pragma unroll
                for (int r = 0; r < ROWS; ++r) {
                    float& sum = sums[r][2 * fragment + i % 2];
                    sum = fmaf(w.y, values[r][i / 2].y, fmaf(w.x, values[r][i / 2].x, sum));
                }
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS) product(PRODUCT_PARAMETERS) {
    const Stripes stripes(tiles * stages);
    const int first = stripes.start(blockIdx.y), end = stripes.start(blockIdx.y + 1);
    find_factors(TILE_ARGUMENTS);
#pragma unroll 1
    for (int stage = first, tile = first / stages; stage < end; ++tile) {
        const unsigned short* inputs[ROWS];
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {  // a row past the batch repeats the last, and is not written
            const long long row = min(int(blockIdx.x) * ROWS + r, rows - 1);
            inputs[r] = x + row * stages * kStageInputs + threadIdx.x % 4 * 2;
        }
        float sums[ROWS][8] = {};
#pragma unroll 1
        for (const int stop = min(end, (tile + 1) * stages); stage < stop; ++stage)
            multiply_stage(sums, codes + (long long)stage * kStageCodeBytes,
                           groups + (long long)stage * spans * kSpanBytes, spans, inputs,
                           (stage - tile * stages) * kStageInputs);
        store_sums(sums, stripes.sums(partials, blockIdx.y, tile * stages));
        finish_tile(stripes, tile, TILE_ARGUMENTS);
    }
}

// One stage of weights in the layout of weights.cuh, times ROWS rows. A slot of shared memory holds its codes, groups
// and rows. A block has four warps: warp % 2 is its panel, and warp / 2 its half of the stage.
#include "mma_sums.cuh"
#include "weights.cuh"

constexpr int kGroupsAt = kStageCodeBytes;
constexpr int kRowsAt = kGroupsAt + 4 * kSpanBytes;
constexpr int kSlotBytes = kRowsAt + ROWS * kRowBytes;

DEVICE void multiply_stage(float (&sums)[4][ROWS / 8][4], const char* slot, int spans) {
    const int lane = threadIdx.x % 32, panel = threadIdx.x / 32 % 2, half = threadIdx.x / 64;
    Group group;
#pragma unroll
    for (int quarter = 0; quarter < 2; ++quarter) {
        const int input = 64 * half + 32 * quarter;
        if (quarter == 0 || spans == 4) group.read(slot + kGroupsAt + group_offset(input, spans, panel), lane / 4);
        Codes codes[2];
#pragma unroll
        for (int step = 0; step < 2; ++step)
            codes[step].read(slot + panel * kPanelBytes + (input / 16 + step) * kStepBytes, lane);
        unsigned b[ROWS / 8][4];
#pragma unroll
        for (int r = 0; r < ROWS / 8; ++r)
            load_matrices(b[r], slot + kRowsAt + (8 * r + lane % 8) * kRowBytes + 2 * (input + lane / 8 * 8));
#pragma unroll
        for (int step = 0; step < 2; ++step)
#pragma unroll
            for (int fragment = 0; fragment < 4; ++fragment) {
                unsigned a[4];
                group.dequantize(a, codes[step], fragment);
#pragma unroll
                for (int r = 0; r < ROWS / 8; ++r) multiply(sums[fragment][r], a, b[r][2 * step], b[r][2 * step + 1]);
            }
    }
}

// How the products on tensor cores hold their rows in shared memory, and leave their sums. Needs ROWS.
#include "plain.cuh"

constexpr int kRowBytes = 2 * 128 + 16;  // a stage of one row; the padding puts eight rows in different banks

// Adds the sums of the two halves, and stores them as [row][128]. Each half adds up two of the four fragments, and gets
// the other's through `exchange`, which is 256 bytes for each row.
DEVICE void store_sums(const float (&sums)[4][ROWS / 8][4], char* exchange, float* to, int rows) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, panel = threadIdx.x / 32 % 2, half = threadIdx.x / 64;
    exchange += threadIdx.x % 64 * 16, to += 2 * t * 128 + 64 * panel + g;
#pragma unroll
    for (int adder = 0; adder < 2; ++adder) {
        __syncthreads();  // every warp has left what the exchange overwrites
        if (half != adder) {
#pragma unroll
            for (int i = 0; i < ROWS / 4; ++i) {
                const float(&own)[4] = sums[2 * adder + i % 2][i / 2];
                store<float4>(exchange + i * 1024, {own[0], own[1], own[2], own[3]});
            }
        }
        __syncthreads();
        if (half == adder) {
#pragma unroll
            for (int r = 0; r < ROWS / 8; ++r) {
                float totals[2][4];
#pragma unroll
                for (int f = 0; f < 2; ++f) {
                    const float4 other = load<float4>(exchange + (2 * r + f) * 1024);
                    const float(&own)[4] = sums[2 * adder + f][r];
                    totals[f][0] = own[0] + other.x, totals[f][1] = own[1] + other.y;
                    totals[f][2] = own[2] + other.z, totals[f][3] = own[3] + other.w;
                }
#pragma unroll
                for (int odd = 0; odd < 2; ++odd) {
                    if (8 * r + 2 * t + odd >= rows) break;
#pragma unroll
                    for (int i = 0; i < 4; ++i)
                        store<float>(to + (8 * r + odd) * 128 + 32 * adder + 8 * i, totals[i / 2][i % 2 * 2 + odd]);
                }
            }
        }
    }
}

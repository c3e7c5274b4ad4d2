// How the products without tensor cores leave their sums.
#include "tile.cuh"

// Adds the sums of four lanes and of the two halves, and stores them as [row][128].
DEVICE void store_sums(float (&sums)[ROWS][8], float* to) {
    float* const exchange = reinterpret_cast<float*>(shared_memory() + kHeaderBytes);
    const int column = threadIdx.x / 32 % 2 * 64 + threadIdx.x % 32 / 4, half = threadIdx.x / 64;
#pragma unroll
    for (int r = 0; r < ROWS; ++r)
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            float sum = sums[r][i];
            sum += shuffle_xor(sum, 1);
            sum += shuffle_xor(sum, 2);
            if (threadIdx.x % 4 == 0) store<float>(exchange + (half * ROWS + r) * 128 + 8 * i + column, sum);
        }
    __syncthreads();
#pragma unroll
    for (int at = threadIdx.x; at < ROWS * 128; at += kThreads)
        store<float>(to + at, load<float>(exchange + at) + load<float>(exchange + ROWS * 128 + at));
}

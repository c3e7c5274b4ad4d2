// Reductions over a warp, over a block and over blocks. Each has one fixed order, so results repeat exactly.
#include "ptx.cuh"

DEVICE float warp_sum(float value) {
#pragma unroll
    for (int lanes = 16; lanes; lanes /= 2) value += shuffle_xor(value, lanes);
    return value;
}

DEVICE float warp_max(float value) {
#pragma unroll
    for (int lanes = 16; lanes; lanes /= 2) value = fmaxf(value, shuffle_xor(value, lanes));
    return value;
}

// The block's sum of x and maximum of y, which is not negative. `scratch` is 32 float2 that no other call uses.
DEVICE float2 block_sum_and_max(float2 value, char* scratch) {
    const int lane = threadIdx.x % 32;
    value = {warp_sum(value.x), warp_max(value.y)};
    if (lane == 0) store<float2>(scratch + threadIdx.x / 32 * 8, value);
    __syncthreads();
    value = lane < blockDim.x / 32 ? load<float2>(scratch + lane * 8) : float2{};
    return {warp_sum(value.x), warp_max(value.y)};
}

// `blocks` blocks each store a partial result and then call this with the same ticket counter. It is true in the
// one that arrives last, which may then read every partial with load_from_l2. No block waits for another, so they
// need not be resident together. The counter is zero before and after. `flag` is a word of shared memory.
DEVICE bool arrives_last(int* counter, int blocks, void* flag) {
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
        const bool last = atomic_increment(counter) == blocks - 1;
        if (last) store<int>(counter, 0);
        store<int>(flag, last);
        __threadfence();
    }
    __syncthreads();
    return load<int>(flag);
}

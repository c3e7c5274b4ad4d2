// An adapter's two thin products, for the rows whose entry in `row_adapters` is `adapter`. The others' blocks leave at
// once. JoinedUpdate in adapter.py says what the matrices are.
#include "norm.cuh"

// reduced = norm(x) times A, [ranks, width]. The grid is (rows, groups of ranks), and a warp takes one rank.
extern "C" __global__ void __launch_bounds__(128)
    reduce_ranks(const float* x, int width, NORM_PARAMETERS(row), const int* row_adapters, int adapter,
                 const unsigned short* a, int ranks, float gain, float* reduced) {
    const long long row = blockIdx.x, rank = blockIdx.y * (blockDim.x / 32) + threadIdx.x / 32;
    if (load<int>(row_adapters + row) != adapter || rank >= ranks) return;
    x += row * width, a += rank * width;
    Norm norm = NORM(row);
    if (norm.weight) measure_head(norm, x, width);
    float sum = 0;
#pragma unroll 4
    for (int i = threadIdx.x % 32; i < width; i += 32)
        sum += norm.apply(x, i) * half_to_float(load<unsigned short>(a + i));
    sum = warp_sum(sum);
    if (threadIdx.x % 32 == 0) store<float>(reduced + row * ranks + rank, sum * gain);
}

// Adds reduced times B, [window, all_columns], to sums, [rows, columns], which are in the units that `finish` takes.
// The grid is (rows, blocks of columns).
extern "C" __global__ void __launch_bounds__(128)
    add_update(const float* reduced, int ranks, const int* row_adapters, int adapter, const unsigned short* b,
               const int* firsts, int window, int all_columns, float* sums, int columns, int first_column,
               const float* row_scales, float gain) {
    const long long row = blockIdx.x;
    const int column = blockIdx.y * blockDim.x + threadIdx.x, own = first_column + column;
    if (load<int>(row_adapters + row) != adapter || column >= columns || own >= all_columns) return;
    reduced += row * ranks + load<int>(firsts + own);
    float sum = 0;
#pragma unroll 4
    for (long long rank = 0; rank < window; ++rank)
        sum += load<float>(reduced + rank) * half_to_float(load<unsigned short>(b + rank * all_columns + own));
    sums += row * columns + column;
    store<float>(sums, load<float>(sums) + sum / gain / load<float>(row_scales + row));
}

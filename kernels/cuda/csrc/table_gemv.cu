// gemv.cu for weights with a table, of any form. Needs ROWS (1 or 4) and BLOCKS (to a multiprocessor).
// Each thread is an owner (table.cuh).
#include "gemv_sums.cuh"
#include "table.cuh"

template <class Kind>
DEVICE void multiply_stage(float (&sums)[ROWS][8], const Matrix& matrix, int stage,
                           const unsigned short* const (&inputs)[ROWS], int first_input) {
    Kind units[2];  // both are in flight before the levels are waited for
#pragma unroll
    for (int q = 0; q < 2; ++q) units[q].read(matrix.codes_of(stage), threadIdx.x, q);
    const Levels levels(matrix, matrix.floats_of(stage), matrix.bytes_of(stage), threadIdx.x);
#pragma unroll
    for (int q = 0; q < 2; ++q) {
        float2 values[ROWS][4];
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            unsigned pairs[4];
            load_words(pairs, reinterpret_cast<const char*>(inputs[r] + first_input + 8 * q));
#pragma unroll
            for (int v = 0; v < 4; ++v) values[r][v] = pair_to_floats(pairs[v]);
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            unsigned pairs[4];
            units[q].dequantize(pairs, matrix, levels, i);
#pragma unroll
            for (int v = 0; v < 4; ++v) {
                const float2 w = pair_to_floats(pairs[v]);
#pragma unroll
                for (int r = 0; r < ROWS; ++r)
                    sums[r][i] = fmaf(w.y, values[r][v].y, fmaf(w.x, values[r][v].x, sums[r][i]));
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS)
    table_product(const unsigned short* x, MATRIX_PARAMETERS, TILE_PARAMETERS) {
    const Matrix matrix = MATRIX;
    const Stripes stripes(tiles * stages);
    const int first = stripes.start(blockIdx.y), end = stripes.start(blockIdx.y + 1);
    find_factors(TILE_ARGUMENTS);
#pragma unroll 1
    for (int stage = first, tile = first / stages; stage < end; ++tile) {
        const unsigned short* inputs[ROWS];
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {  // a row past the batch repeats the last, and is not written
            const long long row = min(int(blockIdx.x) * ROWS + r, rows - 1);
            inputs[r] = x + row * stages * kStageInputs + first_input_of(threadIdx.x);
        }
        float sums[ROWS][8] = {};
#pragma unroll 1
        for (const int stop = min(end, (tile + 1) * stages); stage < stop; ++stage)
            with_codes(matrix, [&](auto kind) {
                multiply_stage<decltype(kind)>(sums, matrix, stage, inputs, (stage - tile * stages) * kStageInputs);
            });
        store_sums(sums, stripes.sums(partials, blockIdx.y, tile * stages));
        finish_tile(stripes, tile, TILE_ARGUMENTS);
    }
}

// One stage of weights with a table, times ROWS rows. Each thread is an owner (table.cuh). A slot of shared memory
// holds the stage's rows, codes, floats and bytes.
#include "mma_sums.cuh"
#include "table.cuh"

constexpr int kCodesAt = ROWS * kRowBytes;

DEVICE void multiply_stage(float (&sums)[4][ROWS / 8][4], const Matrix& matrix, const char* slot) {
    const int owner = threadIdx.x;
    const char* const floats = slot + kCodesAt + matrix.code_bytes;
    const char* const x = slot + owner % 32 / 4 * kRowBytes + 2 * first_input_of(owner);
    const Levels levels(matrix, floats, floats + matrix.float_bytes, owner);
    with_codes(matrix, [&](auto codes) {
#pragma unroll(ROWS < 32 ? 2 : 1)  // many rows leave no registers to look ahead
        for (int q = 0; q < 2; ++q) {
            codes.read(slot + kCodesAt, owner, q);
            unsigned b[ROWS / 8][4];
#pragma unroll
            for (int r = 0; r < ROWS / 8; ++r) load_words(b[r], x + 8 * r * kRowBytes + 16 * q);
#pragma unroll
            for (int fragment = 0; fragment < 4; ++fragment) {
                unsigned upper[4], lower[4];
                codes.dequantize(upper, matrix, levels, 2 * fragment);
                codes.dequantize(lower, matrix, levels, 2 * fragment + 1);
#pragma unroll
                for (int v = 0; v < 4; v += 2) {
                    const unsigned a[4] = {upper[v], lower[v], upper[v + 1], lower[v + 1]};
#pragma unroll
                    for (int r = 0; r < ROWS / 8; ++r) multiply(sums[fragment][r], a, b[r][v], b[r][v + 1]);
                }
            }
        }
    });
}

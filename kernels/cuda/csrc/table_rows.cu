// Reads whole rows of a matrix with a table: in float16 for cuBLAS, or in float32 as embeddings.
#include "table.cuh"

// To [outputs, padded inputs]. The grid is (stages, tiles). Writes are most of the traffic, so threads are arranged for
// them: each takes half of an owner's inputs, and sixteen neighbours write 256 bytes of a row.
extern "C" __global__ void __launch_bounds__(256)
    table_dequantize(MATRIX_PARAMETERS, int first_tile, unsigned short* weights) {
    const Matrix matrix = MATRIX;
    const int input = threadIdx.x % 16 * 8, g = threadIdx.x / 16 % 8, panel = threadIdx.x / 128;
    const int owner = input / 64 * 64 + 32 * panel + 4 * g + input % 64 / 16;
    const long long stages = gridDim.x, stage = (first_tile + blockIdx.y) * stages + blockIdx.x;
    with_codes(matrix, [&](auto units) {
        units.read(matrix.codes_of(stage), owner, threadIdx.x % 2);
        const Levels own(matrix, matrix.floats_of(stage), matrix.bytes_of(stage), owner);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            unsigned pairs[4];
            units.dequantize(pairs, matrix, own, i);
            const int output = 128 * blockIdx.y + 64 * panel + 8 * i + g;
            store<uint4>(weights + (output * stages + blockIdx.x) * kStageInputs + input,
                         {pairs[0], pairs[1], pairs[2], pairs[3]});
        }
    });
}

// The code of input k of a unit, after the table if it is looked up. `own` is the owner's first word.
DEVICE int code_of(const Matrix& matrix, const char* own, int unit, int k) {
    const auto word = [&](int index) { return load<unsigned>(own + index / 4 * kChunkBytes + index % 4 * 4); };
    if (matrix.bits == 8) return word(2 * unit + k / 4) >> k % 4 * 8 & 0xFF;
    const int at = 4 * (matrix.looks_up ? k : k / 2 + k % 2 * 4), high = matrix.bits - 4;
    const unsigned low = word(unit) >> at & 15;
    if (matrix.looks_up) return matrix.look_up(low & 7, low / 8 * 4) & 0xFF;
    return high ? low | (word(16 + unit * high / 4) >> (at + unit * high % 4) & ((1 << high) - 1)) << 4 : low;
}

// The grid is (blocks of columns, rows). Nothing is rounded to float16.
extern "C" __global__ void
    table_look_up(MATRIX_PARAMETERS, int stages, float gain, const int* entries, float* out, int width, int adds) {
    const Matrix matrix = MATRIX;
    const int column = blockIdx.x * blockDim.x + threadIdx.x;
    if (column >= width) return;
    const int entry = load<int>(entries + blockIdx.y), input = column % kStageInputs, i = entry % 64 / 8;
    const int owner = input / 64 * 64 + entry % 128 / 64 * 32 + entry % 8 * 4 + input % 64 / 16;
    const int stage = entry / 128 * stages + column / kStageInputs;
    floats = matrix.floats_of(stage) + 16 * level_index(owner, stage_blocks) + 2 * i;
    bytes = matrix.bytes_of(stage) + 8 * level_index(owner, stage_groups) + i;
    const auto level = [&](int index) {
        const int byte = stage_groups ? load<unsigned char>(bytes + index * 128 * stage_groups) : 128 + 1;
        if (!stage_blocks) return half_to_float(byte << 7);
        return half_to_float(load<unsigned short>(floats + index * 256 * stage_blocks)) * (byte - 128);
    };
    const int code = code_of(matrix, matrix.codes_of(stage) + 16 * owner, input % 16 / 8 * 8 + i, input % 8);
    const float value = gain * (level(0) * (code - zero + center) + (levels == 2 ? level(1) : 0));
    out += (long long)blockIdx.y * width + column;
    store<float>(out, adds ? load<float>(out) + value : value);
}

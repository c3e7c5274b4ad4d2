// Converts the heads of prompts' tokens: queries to `queries`, float16 [rows][heads][width], and keys and values to
// their pages. A warp takes one head; the grid is (blocks of heads, rows). Needs KV_BITS.
#include "heads.cuh"

// A slot of -1 marks a row of no prompt.
extern "C" __global__ void __launch_bounds__(128, 4)
    append(const int* positions, const int* slots, unsigned short* queries, HEAD_PARAMETERS) {
    const int head = blockIdx.x * 4 + threadIdx.x / 32;
    const long long row = blockIdx.y, slot = load<int>(slots + row), position = load<int>(positions + row);
    if (head >= heads + 2 * kv_heads * appends || slot < 0) return;
    convert_head<512>(queries + (row * heads + head) * width, slot, row, position, head, HEAD_ARGUMENTS);
}

// The memory that a product needs: its tiles of rows, and each thread's scratch.
#pragma once

#include "program.h"

namespace halfbyte {

// The height that cuts `rows` into even tiles, no fewer than `fewest_tiles` unless they would be too low.
inline int tile_height(int rows, bool tall, size_t fewest_tiles = 1) {
    const size_t tiles = std::max(ceil_div(rows, tall ? kTableTileRows : kTileRows), fewest_tiles);
    return int(round_up(ceil_div(rows, tiles), tall ? 12 : 4));  // the kernels take 4 or 6 at a time
}

// A row as it comes, the row in order and its steps; then a panel's offsets.
inline size_t scratch_bytes(const Matrix& matrix) {
    const size_t row_floats = round_up(matrix.inputs + 1, kBlock) + matrix.blocks * (kBlock + 1);
    return std::max<size_t>(row_floats, matrix.groups() * kPanel) * sizeof(float);
}

// A tile is its floats, then its blocks.
class TileLayout {
  public:
    TileLayout(const Kernels& kernels, const Matrix& matrix)
        : float_bytes_((ceil_div(matrix.row_floats() * sizeof(float), kCacheLine) | 1) * kCacheLine),
          block_bytes_(matrix.blocks * (matrix.coding == Coding::table ? kernels.table_input_bytes
                                                                       : kernels.input_block_bytes)) {}

    size_t bytes(int rows) const { return round_up(rows * (float_bytes_ + block_bytes_), kCacheLine); }
    RowTile tile(uint8_t* memory, int first_row, int rows) const {
        return {first_row, rows, memory + rows * float_bytes_, reinterpret_cast<float*>(memory),
                float_bytes_ / sizeof(float)};
    }

  private:
    size_t
        float_bytes_;  // of a row: an odd count of cache lines, which spreads the rows over the cache's sets
    size_t block_bytes_;
};

}  // namespace halfbyte

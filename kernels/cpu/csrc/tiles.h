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

// One loop over the panels of some products, each of one row. Every thread prepares a row for itself, which
// takes no longer than waiting for one that does.
class LoneRows {
  public:
    explicit LoneRows(Team& team) : team_(team), loop_(++team.lone_loops) {}

    // For each matrix, before the loop.
    void make_room(const Matrix& matrix) {
        tile_bytes_ = std::max(tile_bytes_, TileLayout(team_.kernels, matrix).bytes(1));
        work_bytes_ = std::max(work_bytes_, scratch_bytes(matrix));
        team_.reserve_scratch(tile_bytes_ + work_bytes_);
    }

    // A product has the same `x` throughout the loop.
    void multiply(const Product& product, int panel, const Norm& norm, const float* x, Buffer out, int row,
                  int thread) const {
        uint8_t* memory = team_.scratch[thread].data();
        const RowTile tile = TileLayout(team_.kernels, *product.matrix).tile(memory, row, 1);
        if (team_.prepared[thread].lacks(loop_, &product))
            team_.kernels.prepare_row(*product.matrix, norm, x, tile, 0, memory + tile_bytes_);
        team_.kernels.multiply_panels(product, panel, 1, tile, out, memory + tile_bytes_);
    }

  private:
    Team& team_;
    const uint64_t loop_;
    size_t tile_bytes_ = 0, work_bytes_ = 0;
};

}  // namespace halfbyte

// Cuts linears and attention into tasks. No cut changes the order of any float sum.
#include "program.h"

namespace halfbyte {
namespace {

constexpr int kTasksPerThread = 4;  // fewer leave threads idle at the end of a loop
constexpr int kFewestRows = 16;     // that are worth a pass over the weights of their own
constexpr int kQueriesPerTile = 48;

// A linear's rows in tiles of equal height but for the last, laid out in the team's shared scratch memory.
class RowTiles {
  public:
    RowTiles(Team& team, const Matrix& matrix, int rows) : rows_(rows) {
        // A narrow matrix on many threads has too few panels to go round.
        const size_t wanted = ceil_div(kTasksPerThread * team.pool.threads(), matrix.panels);
        const bool table = matrix.coding == Coding::table;
        const size_t tiles = std::max(ceil_div(rows, table ? kTableTileRows : kTileRows),
                                      std::min(wanted, ceil_div(rows, kFewestRows)));
        height = int(round_up(ceil_div(rows, tiles), table ? 12 : 4));  // the kernels take 4 or 6 at a time
        const size_t floats = matrix.is_float() ? matrix.inputs : matrix.groups() + 1;
        float_stride_ = (ceil_div(floats * sizeof(float), kCacheLine) | 1) * kCacheLine / sizeof(float);
        const size_t float_bytes = rows * float_stride_ * sizeof(float);
        row_block_bytes_ =
            matrix.blocks * (table ? team.kernels.table_input_bytes : team.kernels.input_block_bytes);
        uint8_t* memory = team.shared_scratch.at_least(float_bytes + rows * row_block_bytes_);
        floats_ = reinterpret_cast<float*>(memory);
        blocks_ = memory + float_bytes;
    }

    int count() const { return int(ceil_div(rows_, height)); }
    RowTile operator[](int index) const {
        const int first = index * height;
        return {first, std::min(height, rows_ - first), blocks_ + first * row_block_bytes_,
                floats_ + first * float_stride_, float_stride_};
    }

    int height;

  private:
    int rows_;
    size_t float_stride_;  // an odd count of cache lines, which spreads the rows over the cache's sets
    size_t row_block_bytes_;
    float* floats_;
    uint8_t* blocks_;
};

std::vector<QueryTile> query_tiles(const Attention& op, const Batch& batch, int tile_tokens) {
    std::vector<QueryTile> tiles;
    for (int head = 0; head < op.kv_heads; ++head)
        for (int sequence = 0; sequence < batch.sequences; ++sequence) {
            const int end = batch.starts[sequence + 1];
            for (int row = batch.starts[sequence]; row < end; row += tile_tokens)
                tiles.push_back({row, std::min(tile_tokens, end - row), batch.positions[row], head,
                                 batch.pages(sequence)});
        }
    return tiles;
}

int first_segment(const Attention& op, const QueryTile& tile) {
    return op.first_seen(tile.first_position) / kSegmentTokens;
}

int end_segment(const QueryTile& tile) {
    return (tile.first_position + tile.tokens - 1) / kSegmentTokens + 1;
}

size_t tile_floats(const Attention& op, int tokens) {
    return size_t(tokens) * op.group_heads() * op.state_floats();
}

// For a few queries over a long context: each segment is a task.
void attend_by_segment(Team& team, const Attention& op, const std::vector<QueryTile>& tiles) {
    struct Part {
        const QueryTile* tile;
        int segment;
        size_t offset;
    };
    std::vector<Part> parts;
    std::vector<size_t> tile_offsets;
    size_t floats = 0;
    for (const QueryTile& tile : tiles) {
        tile_offsets.push_back(floats);
        for (int segment = first_segment(op, tile); segment < end_segment(tile); ++segment) {
            parts.push_back({&tile, segment, floats});
            floats += tile_floats(op, tile.tokens);
        }
    }
    auto* states = reinterpret_cast<float*>(team.shared_scratch.at_least(floats * sizeof(float)));
    team.pool.for_each(int(parts.size()), [&](int task, int thread) {
        const Part& part = parts[task];
        team.kernels.attend(op, *part.tile, part.segment, part.segment + 1, states + part.offset,
                            team.scratch[thread].data());
    });
    team.pool.for_each(int(tiles.size()), [&](int task, int) {
        const QueryTile& tile = tiles[task];
        team.kernels.finish_tile(op, tile, states + tile_offsets[task],
                                 end_segment(tile) - first_segment(op, tile));
    });
}

}  // namespace

void run_linear(Team& team, const Linear& op, int rows) {
    const Matrix& matrix = *op.matrix;
    const Kernels& kernels = team.kernels;
    const RowTiles tiles(team, matrix, rows);
    // A row as it comes, the row in order and its steps; then a panel's offsets.
    const size_t row_floats = round_up(matrix.inputs + 1, kBlock) + matrix.blocks * (kBlock + 1);
    team.reserve_scratch(std::max<size_t>(row_floats, matrix.groups() * kPanel) * sizeof(float));

    team.pool.for_each(rows, [&](int row, int thread) {
        kernels.prepare_row(op, tiles[row / tiles.height], row % tiles.height, team.scratch[thread].data());
    });
    // A thread goes through the panels with one tile, which stays in its cache.
    team.pool.for_each(tiles.count() * matrix.panels, [&](int task, int thread) {
        kernels.multiply_panel(op, task % matrix.panels, tiles[task / matrix.panels],
                               team.scratch[thread].data());
    });
}

void run_attention(Team& team, const Attention& op, const Batch& batch) {
    const int tile_tokens = std::max(1, kQueriesPerTile / op.group_heads());
    const std::vector<QueryTile> tiles = query_tiles(op, batch, tile_tokens);
    const size_t state_bytes = tile_floats(op, tile_tokens) * sizeof(float);
    team.reserve_scratch(2 * state_bytes);  // the states, then the queries

    team.pool.for_each(int(tiles.size()), [&](int task, int) {
        const QueryTile& tile = tiles[task];
        for (int token = 0; token < tile.tokens; ++token) {
            const int position = tile.first_position + token;
            team.kernels.append_token(op, tile.first_row + token, position,
                                      tile.pages[position / kPageTokens], tile.kv_head);
        }
    });

    const auto is_long = [&](const QueryTile& tile) {
        return end_segment(tile) - first_segment(op, tile) > 1;
    };
    if (int(tiles.size()) < kTasksPerThread * team.pool.threads() &&
        std::any_of(tiles.begin(), tiles.end(), is_long))
        return attend_by_segment(team, op, tiles);

    team.pool.for_each(int(tiles.size()), [&](int task, int thread) {
        const QueryTile& tile = tiles[task];
        uint8_t* scratch = team.scratch[thread].data();
        auto* states = reinterpret_cast<float*>(scratch);
        team.kernels.attend(op, tile, first_segment(op, tile), end_segment(tile), states,
                            scratch + state_bytes);
        team.kernels.finish_tile(op, tile, states, 1);
    });
}

}  // namespace halfbyte

// Cuts ops into tasks. No cut changes the order of any float sum.
#include "tiles.h"
#include "updates.h"

namespace halfbyte {
namespace {

constexpr int kTasksPerThread = 4;  // fewer leave threads idle at the end of a loop
constexpr int kFewestRows = 16;     // that are worth a pass over the weights of their own
constexpr int kQueriesPerTile = 48;
constexpr int kEncoderQueries = 256;      // in one task, which copies its head's keys and values
constexpr int kPointwiseColumns = 8192;  // in one task

// A linear's rows in tiles of equal height but for the last, laid out in the team's shared scratch memory.
class RowTiles {
  public:
    RowTiles(Team& team, const Matrix& matrix, int rows) : rows_(rows), layout_(team.kernels, matrix) {
        // A narrow matrix on many threads has too few panels to go round.
        const size_t wanted = ceil_div(kTasksPerThread * team.pool.threads(), matrix.panels);
        height = tile_height(rows, matrix.has_tall_tiles(), std::min(wanted, ceil_div(rows, kFewestRows)));
        memory_ = team.shared_scratch.at_least(count() * layout_.bytes(height));
    }

    int count() const { return int(ceil_div(rows_, height)); }
    RowTile operator[](int index) const {
        const int first = index * height;
        return layout_.tile(memory_ + index * layout_.bytes(height), first, std::min(height, rows_ - first));
    }

    int height;

  private:
    int rows_;
    TileLayout layout_;
    uint8_t* memory_;
};

// Calls body(row, first column, columns) for each piece of each row.
template <class Body>
void for_each_piece(Team& team, int rows, int width, const Body& body) {
    const int pieces = int(ceil_div(width, kPointwiseColumns));
    team.pool.for_each(rows * pieces, [&](int task, int) {
        const int first = task % pieces * kPointwiseColumns;
        body(task / pieces, first, std::min(kPointwiseColumns, width - first));
    });
}

std::vector<QueryTile> query_tiles(const Attention& op, const Batch& batch, int tile_tokens) {
    std::vector<QueryTile> tiles;
    for (int head = 0; head < op.kv_heads; ++head)
        for (int sequence = 0; sequence < batch.sequences; ++sequence) {
            const int end = batch.starts[sequence + 1];
            for (int row = batch.starts[sequence]; row < end; row += tile_tokens)
                tiles.push_back({row, std::min(tile_tokens, end - row), batch.positions[row], head,
                                 batch.pages(sequence, op.windowed), batch.pictures.rotary_positions,
                                 op.both_ways ? batch.pictures.last_seen : nullptr});
        }
    return tiles;
}

int first_segment(const Attention& op, const QueryTile& tile) {
    return op.first_seen(tile.first_position) / kSegmentTokens;
}

int end_segment(const QueryTile& tile) {
    return (tile.seen_end(tile.tokens - 1) - 1) / kSegmentTokens + 1;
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

void run_op(Team& team, const Linear& op, const Batch& batch) {
    const Matrix& matrix = *op.product.matrix;
    const Kernels& kernels = team.kernels;
    const RowTiles tiles(team, matrix, batch.rows);
    team.reserve_scratch(scratch_bytes(matrix));

    const Updates updates(team, op, batch);
    team.pool.for_each(batch.rows + updates.tasks(), [&](int row, int thread) {
        if (row >= batch.rows) return updates.reduce(row - batch.rows, team.floats(thread));
        kernels.prepare_row(matrix, op.norm, op.x.row(row), tiles[row / tiles.height], row % tiles.height,
                            team.floats(thread));
    });
    // A thread goes through the panels with one tile, which stays in its cache.
    team.pool.for_each(tiles.count() * matrix.panels, [&](int task, int thread) {
        RowTile tile = tiles[task / matrix.panels];
        tile.updates = updates.from(tile.first_row);
        kernels.multiply_panel(op.product, task % matrix.panels, tile, op.out, team.floats(thread));
    });
}

void run_op(Team& team, const Normalize& op, const Batch& batch) {
    const int run = int(op.norm.weight.size());
    team.reserve_scratch(run * sizeof(float));
    team.pool.for_each(batch.rows, [&](int row, int thread) {
        for (int first = 0; first < op.x.width; first += run) {
            float *out = op.out.row(row) + first, *normed = op.accumulate ? team.floats(thread) : out;
            team.kernels.normalize(op.norm, op.x.row(row) + first, run, normed);
            if (op.accumulate) team.kernels.add_scaled(normed, 1, run, out);
        }
    });
}

void run_op(Team& team, const Scale& op, const Batch& batch) {
    for_each_piece(team, batch.rows, op.out.width, [&](int row, int first, int count) {
        team.kernels.scale(op.factor, op.cap, count, op.out.row(row) + first);
    });
}

void run_op(Team& team, const Multiply& op, const Batch& batch) {
    const bool wide = op.by.width > 1;
    for_each_piece(team, batch.rows, op.out.width, [&](int row, int first, int count) {
        team.kernels.multiply(op.by.row(row) + (wide ? first : 0), wide, op.sigmoid, count,
                              op.out.row(row) + first);
    });
}

void run_op(Team& team, const Convolve& op, const Batch& batch) {
    const int pieces = int(ceil_div(op.out.width, kConvolvedColumns));
    team.reserve_scratch(op.taps * (kConvolvedColumns * sizeof(float) + sizeof(float*)));
    team.pool.for_each(pieces * batch.sequences, [&](int task, int thread) {
        team.kernels.convolve(op, batch.span(task % batch.sequences),
                              task / batch.sequences * kConvolvedColumns, team.floats(thread));
    });
}

void run_op(Team& team, const DeltaRule& op, const Batch& batch) {
    team.reserve_scratch(op.scratch_floats() * sizeof(float));
    team.pool.for_each(op.value_heads * batch.sequences, [&](int task, int thread) {
        team.kernels.delta_rule(op, batch.span(task % batch.sequences), task / batch.sequences,
                                team.floats(thread));
    });
}

void run_op(Team& team, const Attention& op, const Batch& batch) {
    const int tile_tokens = std::max(1, kQueriesPerTile / op.group_heads());
    const std::vector<QueryTile> tiles = query_tiles(op, batch, tile_tokens);
    const size_t state_bytes = tile_floats(op, tile_tokens) * sizeof(float);
    team.reserve_scratch(2 * state_bytes);  // the states, then the queries

    team.pool.for_each(op.lender < 0 ? int(tiles.size()) : 0, [&](int task, int) {
        const QueryTile& tile = tiles[task];
        for (int token = 0; token < tile.tokens; ++token) team.kernels.append_token(op, tile, token);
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

void run_op(Team& team, const EncoderAttention& op, const Batch& batch) {
    std::vector<EncoderTile> tiles;
    int longest = 0;
    for (int head = 0; head < op.heads; ++head)
        for (int sequence = 0; sequence < batch.sequences; ++sequence) {
            const int first = batch.starts[sequence], end = batch.starts[sequence + 1];
            longest = std::max(longest, end - first);
            for (int row = first; row < end; row += kEncoderQueries)
                tiles.push_back({head, row, std::min(end, row + kEncoderQueries), first, end});
        }
    team.reserve_scratch(op.scratch_floats(longest) * sizeof(float));
    team.pool.for_each(int(tiles.size()), [&](int task, int thread) {
        team.kernels.attend_both_ways(op, tiles[task], team.floats(thread));
    });
}

}  // namespace halfbyte

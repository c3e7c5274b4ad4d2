// Cuts ops into tasks. No cut changes the order of any float sum.
#include "tiles.h"
#include "updates.h"

namespace halfbyte {
namespace {

constexpr int kFewestRows = 16;          // that are worth a pass over the weights of their own
constexpr int kEncoderQueries = 256;     // in one task, which copies its head's keys and values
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

// A lone row passes through a linear, and through those joined to it, in one loop.
void multiply_lone_row(Team& team, const Linear& first) {
    LoneRows rows(team);
    int panels = 0;
    for (const Linear* op = &first; op; op = op->next) {
        rows.make_room(*op->product.matrix);
        panels += op->product.matrix->panels;
    }
    team.pool.for_each(panels, [&](int panel, int thread) {
        const Linear* op = &first;
        for (; panel >= op->product.matrix->panels; op = op->next) panel -= op->product.matrix->panels;
        rows.multiply(op->product, panel, op->norm, op->x.row(0), op->out, 0, thread);
    });
}

}  // namespace

void run_op(Team& team, const Linear& op, const Batch& batch) {
    if (batch.rows == 1 && !batch.adapters && !op.in_place) {
        if (!op.joined) multiply_lone_row(team, op);
        return;
    }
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
    const int panels = matrix.task_panels(tiles[0].rows), tasks = int(ceil_div(matrix.panels, panels));
    team.pool.for_each(tiles.count() * tasks, [&](int task, int thread) {
        RowTile tile = tiles[task / tasks];
        tile.updates = updates.from(tile.first_row);
        kernels.multiply_panels(op.product, task % tasks * panels, panels, tile, op.out, team.floats(thread));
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

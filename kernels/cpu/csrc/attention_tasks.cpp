// Cuts attention into tasks. No cut changes the order of any float sum.
#include "program.h"

namespace halfbyte {
namespace {

constexpr int kQueriesPerTile = 96;

std::vector<QueryTile> query_tiles(const Attention& op, const Batch& batch, int tile_tokens) {
    std::vector<QueryTile> tiles;
    for (int sequence = 0; sequence < batch.sequences; ++sequence)
        for (int head = 0; head < op.kv_heads; ++head) {
            const int end = batch.starts[sequence + 1];
            for (int row = batch.starts[sequence]; row < end; row += tile_tokens)
                tiles.push_back({row, std::min(tile_tokens, end - row), batch.positions[row], head,
                                 batch.pages(sequence, op.windowed), batch.pictures.rotary_positions,
                                 op.both_ways ? batch.pictures.last_seen : nullptr});
        }
    return tiles;
}

class AttentionRun {
  public:
    AttentionRun(Team& team, const Attention& op, const Batch& batch)
        : team_(team),
          op_(op),
          tile_tokens_(std::max(1, kQueriesPerTile / op.group_heads())),
          tiles_(query_tiles(op, batch, tile_tokens_)),
          appends_(op.lender < 0) {
        const size_t query_bytes = size_t(tile_tokens_) * op.group_heads() * kQueryStride * sizeof(float);
        team.reserve_scratch(2 * state_floats(tile_tokens_) * sizeof(float) + query_bytes);
        // Where no tile sees another's tokens, as in decode, each task appends those that it attends to.
        if (!appends_ || int(tiles_.size()) == op.kv_heads * batch.sequences) return;
        team.pool.for_each(int(tiles_.size()),
                           [&](int task, int) { append(tiles_[task], stretches(tiles_[task])); });
        appends_ = false;
    }

    void run() const {
        const auto is_long = [&](const QueryTile& tile) { return stretches(tile).count() > 1; };
        if (int(tiles_.size()) < kTasksPerThread * team_.pool.threads() &&
            std::any_of(tiles_.begin(), tiles_.end(), is_long))
            return run_by_stretch();
        team_.pool.for_each(int(tiles_.size()), [&](int task, int thread) {
            attend(tiles_[task], stretches(tiles_[task]), team_.floats(thread), thread);
            team_.kernels.finish_tile(op_, tiles_[task], team_.floats(thread), 1);
        });
    }

  private:
    struct Stretches {
        int first, end;

        int count() const { return end - first; }
    };

    Stretches stretches(const QueryTile& tile) const {
        return {stretch_of(op_.first_seen(tile.first_position)),
                stretch_of(tile.seen_end(tile.tokens - 1) - 1) + 1};
    }

    size_t state_floats(int tokens) const { return size_t(tokens) * op_.group_heads() * op_.state_floats(); }

    void append(const QueryTile& tile, Stretches within) const {
        for (int token = 0; token < tile.tokens; ++token)
            if (const int stretch = stretch_of(tile.first_position + token);
                within.first <= stretch && stretch < within.end)
                team_.kernels.append_token(op_, tile, token);
    }

    void attend(const QueryTile& tile, Stretches within, float* states, int thread) const {
        if (appends_) append(tile, within);
        team_.kernels.attend(op_, tile, within.first, within.end, states,
                             team_.floats(thread) + state_floats(tile_tokens_));
    }

    // For a few queries over a long context, each stretch is a task. The last of a tile's to end merges them.
    void run_by_stretch() const {
        struct Task {
            int tile, stretch;
        };
        struct alignas(kCacheLine) Progress {
            std::atomic<int> left;
            size_t offset;
        };
        std::vector<Task> tasks;
        std::vector<Progress> progress(tiles_.size());
        size_t floats = 0;
        for (int index = 0; index < int(tiles_.size()); ++index) {
            const Stretches all = stretches(tiles_[index]);
            progress[index].left.store(all.count(), std::memory_order_relaxed);
            progress[index].offset =
                std::exchange(floats, floats + all.count() * state_floats(tiles_[index].tokens));
            for (int stretch = all.first; stretch < all.end; ++stretch) tasks.push_back({index, stretch});
        }
        auto* memory = reinterpret_cast<float*>(team_.shared_scratch.at_least(floats * sizeof(float)));
        team_.pool.for_each(int(tasks.size()), [&](int task, int thread) {
            const auto [index, stretch] = tasks[task];
            const QueryTile& tile = tiles_[index];
            const Stretches all = stretches(tile);
            float* states = memory + progress[index].offset;
            attend(tile, {stretch, stretch + 1}, states + (stretch - all.first) * state_floats(tile.tokens),
                   thread);
            if (progress[index].left.fetch_sub(1, std::memory_order_acq_rel) == 1)
                team_.kernels.finish_tile(op_, tile, states, all.count());
        });
    }

    Team& team_;
    const Attention& op_;
    const int tile_tokens_;
    const std::vector<QueryTile> tiles_;
    bool appends_;  // that is left to the tasks that attend
};

}  // namespace

void run_op(Team& team, const Attention& op, const Batch& batch) { AttentionRun(team, op, batch).run(); }

}  // namespace halfbyte

// The updates that a batch's adapters make to one linear, and the tasks that multiply its rows by their A.
#pragma once

#include "program.h"

namespace halfbyte {

class Updates {
  public:
    Updates(Team& team, const Linear& op, const Batch& batch) : team_(team), op_(op) {
        if (!batch.adapters) return;
        size_t floats = 0;
        rows_.resize(batch.rows);
        for (int row = 0; row < batch.rows; ++row) {
            const LowRank* own = batch.adapters[row] ? &(*batch.adapters[row])[op.number] : nullptr;
            if (!own || !own->ranks) continue;
            rows_[row].low_rank = own;
            order_.push_back(row);
            floats += padded(own->ranks);
        }
        auto* next = reinterpret_cast<float*>(team.reduced_scratch.at_least(floats * sizeof(float)));
        for (const int row : order_) rows_[row].reduced = std::exchange(next, next + padded(ranks_of(row)));
        cut_tasks();
    }

    int tasks() const { return int(tasks_.size()); }
    const RowUpdate* from(int row) const { return tasks_.empty() ? nullptr : &rows_[row]; }

    // `scratch` is room for a row of whole blocks.
    void reduce(int index, float* scratch) const {
        const Task& task = tasks_[index];
        const int width = op_.x.width;
        std::fill(scratch + width, scratch + round_up(width, kBlock), 0.0f);
        for (int at = task.first; at < task.end; ++at) {
            const float* x = op_.x.row(order_[at]);
            if (op_.norm.weight.empty())
                std::copy_n(x, width, scratch);
            else
                team_.kernels.normalize(op_.norm, x, width, scratch);
            team_.kernels.reduce_ranks(rows_[order_[at]], scratch, task.first_rank, task.end_rank);
        }
    }

  private:
    static constexpr int kTaskRows = 8;
    static constexpr int kTaskRanks = 16;  // whose part of A stays in a near cache while the rows pass by

    struct Task {
        int first, end;  // in `order_`
        int first_rank, end_rank;
    };

    static size_t padded(int ranks) { return round_up(ranks, kCacheLine / sizeof(float)); }
    int ranks_of(int row) const { return rows_[row].low_rank->ranks; }

    // An adapter's rows share tasks, so that its A is read from memory once.
    void cut_tasks() {
        const auto owner = [&](int row) { return std::pair(uintptr_t(rows_[row].low_rank), row); };
        std::sort(order_.begin(), order_.end(), [&](int one, int other) { return owner(one) < owner(other); });
        const int count = int(order_.size()), step = count < team_.pool.threads() ? kTaskRanks / 2 : kTaskRanks;
        for (int first = 0, end = 0; first < count; first = end) {
            const LowRank* own = rows_[order_[first]].low_rank;
            while (end < std::min(count, first + kTaskRows) && rows_[order_[end]].low_rank == own) ++end;
            for (int rank = 0; rank < own->ranks; rank += step)
                tasks_.push_back({first, end, rank, std::min(own->ranks, rank + step)});
        }
    }

    Team& team_;
    const Linear& op_;
    std::vector<RowUpdate> rows_;
    std::vector<int> order_;  // the rows that have an update, by adapter
    std::vector<Task> tasks_;
};

}  // namespace halfbyte

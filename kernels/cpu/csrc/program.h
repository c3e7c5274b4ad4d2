// A recorded list of ops, replayed for each batch.
#pragma once

#include <deque>
#include <memory>
#include <stdexcept>
#include <variant>

#include "memory.h"
#include "pool.h"
#include "types.h"

namespace halfbyte {

inline void require(bool condition, const char* fault) {
    if (!condition) throw std::invalid_argument(fault);
}

// Threads, kernels and scratch memory, which programs take turns to use.
struct Team {
    Team(const Kernels& chosen, int threads) : kernels(chosen), pool(threads), scratch(threads) {}

    void reserve_scratch(size_t bytes) {
        for (Mapping& own : scratch) own.at_least(bytes);
    }

    const Kernels& kernels;
    Pool pool;
    std::vector<Mapping> scratch;  // one for each thread
    Mapping shared_scratch;
    std::mutex turn;
};

struct Limits {
    int max_rows, max_positions, pages;
};

// The arrays of Batch in batch.py.
struct Batch {
    int rows, sequences, page_columns, outputs;
    const int32_t *tokens, *positions, *starts, *page_table, *output_rows;

    const int32_t* pages(int sequence) const { return page_table + size_t(sequence) * page_columns; }
};

enum class TableType { float16, bfloat16, float32 };

struct Lookup {
    Buffer out;
    const Matrix* matrix;  // whose outputs are the entries; if it is null, they are the rows of `table`
    const void* table;
    TableType type;
    int entries;
    bool by_position;
};

struct Normalize {
    Buffer x, out;
    Norm norm;
};

struct KeepOutputRows {
    std::vector<Buffer> buffers;
};

// Ends one stretch of ops and starts the next. The caller has its turn between them.
struct Pause {};

using Op = std::variant<Lookup, Linear, Normalize, Attention, KeepOutputRows, Pause>;

void run_linear(Team& team, const Linear& op, int rows);
void run_attention(Team& team, const Attention& op, const Batch& batch);

class Program {
  public:
    Program(std::shared_ptr<Team> shared, Limits chosen) : team(std::move(shared)), limits(chosen) {}

    // Runs the ops that follow `stretch` pauses, up to the next, and gives the rows that are left by then.
    // Throws std::invalid_argument, before it writes anything, if the batch is outside the limits.
    int run(const Batch& batch, int stretch);

    const std::shared_ptr<Team> team;
    const Limits limits;
    Arena arena;
    std::deque<Matrix> matrices;
    std::vector<Op> ops;  // all added before the first run

  private:
    void check(const Batch& batch) const;
    void allocate_cache();

    Mapping cache_;
    bool started_ = false;
};

}  // namespace halfbyte

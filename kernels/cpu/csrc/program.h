// A recorded list of ops, replayed for each batch.
#pragma once

#include <array>
#include <deque>
#include <memory>
#include <optional>
#include <stdexcept>
#include <variant>

#include "memory.h"
#include "pool.h"
#include "types.h"

namespace halfbyte {

inline void require(bool condition, const char* fault) {
    if (!condition) throw std::invalid_argument(fault);
}

constexpr int kTasksPerThread = 4;  // fewer leave threads idle at the end of a loop

// Which lone row lies prepared in a thread's scratch memory.
struct alignas(2 * kCacheLine) PreparedRow {
    uint64_t loop = 0;
    const void* source = nullptr;

    // Whether it is another one. The caller then prepares this.
    bool lacks(uint64_t in_loop, const void* of) {
        return (std::exchange(loop, in_loop) != in_loop) | (std::exchange(source, of) != of);
    }
};

// Threads, kernels and scratch memory, which programs take turns to use.
struct Team {
    Team(const Kernels& chosen, int threads)
        : kernels(chosen), pool(threads), scratch(threads), prepared(threads) {}

    void reserve_scratch(size_t bytes) {
        for (Mapping& own : scratch) own.at_least(bytes);
    }
    float* floats(int thread) const { return reinterpret_cast<float*>(scratch[thread].data()); }

    const Kernels& kernels;
    Pool pool;
    std::vector<Mapping> scratch;  // one for each thread
    std::vector<PreparedRow> prepared;
    uint64_t lone_loops = 0;  // numbers the loops in which threads prepare rows for themselves
    Mapping shared_scratch;
    Mapping experts_scratch;  // outlasts the products that use the other
    Mapping reduced_scratch;  // rows times their adapters' A
    std::mutex turn;
};

struct Limits {
    int max_rows, max_positions, pages, window_pages, slots;
};

// PictureRows in batch.py. What it lacks is null, or has a count of 0.
struct PictureRows {
    size_t count = 0, floats = 0;  // of `pasted` and of `values`
    const int32_t *pasted = nullptr, *rotary_positions = nullptr, *last_seen = nullptr;
    const float* values = nullptr;
};

using Adapter = std::vector<LowRank>;  // by the number of a program's op

// The arrays of Batch in batch.py.
struct Batch {
    int rows, sequences, page_columns, outputs;
    const int32_t *tokens, *positions, *starts, *page_table, *output_rows, *window_table, *slots, *saves;
    PictureRows pictures;
    const Adapter* const* adapters = nullptr;  // [rows], if any row has one

    const int32_t* pages(int sequence, bool windowed) const {
        return (windowed ? window_table : page_table) + size_t(sequence) * page_columns;
    }
    Span span(int sequence) const {
        const int first = starts[sequence];
        return {first, starts[sequence + 1], positions[first] ? slots[sequence] : -1, saves};
    }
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

struct Paste {
    Buffer out;
    int level;
};

struct Linear {
    Buffer x, out;  // `out` starts at the first column that this op writes
    Norm norm;
    Product product;
    int number = 0;  // among its program's ops
    bool in_place = false;
    // A joined linear has the input of the one before, and writes the columns after that one's.
    bool joined = false;
    const Linear* next = nullptr;  // the one that is joined to this
};

struct Normalize {
    Buffer x, out;
    Norm norm;
    bool accumulate;
};

struct Scale {
    Buffer out;
    float factor, cap;
};

struct Multiply {
    Buffer out, by;  // `by` starts at the first column that this op reads
    bool sigmoid;
};

// An expert's products, in the order that they run. It has no `up` if its gate is a gated product.
enum Role { kGate, kUp, kDown, kRoles };
using Expert = std::array<std::optional<Product>, kRoles>;

struct Experts {
    Buffer x, logits, out;
    Norm norm;
    Routing routing;
    std::vector<Expert> experts;
    bool accumulate;
    // For the gates and the ups: one of their matrices, if a row that is prepared for it suits them all.
    std::array<const Matrix*, kDown> shared_inputs{};
    bool prepares_for_each = false;  // some do not share

    void find_shared_inputs();
    int inner() const { return experts[0][kGate]->columns; }
};

struct KeepOutputRows {
    std::vector<Buffer> buffers;
};

// Ends one stretch of ops and starts the next. The caller has its turn between them.
struct Pause {};

using Op = std::variant<Lookup, Linear, Normalize, Scale, Multiply, Experts, Attention, EncoderAttention,
                        Convolve, DeltaRule, KeepOutputRows, Pause, Paste>;

// `batch.rows` is how many are left. The ops that keep state come before any are dropped.
void run_op(Team& team, const Linear& op, const Batch& batch);
void run_op(Team& team, const Normalize& op, const Batch& batch);
void run_op(Team& team, const Scale& op, const Batch& batch);
void run_op(Team& team, const Multiply& op, const Batch& batch);
void run_op(Team& team, const Experts& op, const Batch& batch);
void run_op(Team& team, const Attention& op, const Batch& batch);
void run_op(Team& team, const EncoderAttention& op, const Batch& batch);
void run_op(Team& team, const Convolve& op, const Batch& batch);
void run_op(Team& team, const DeltaRule& op, const Batch& batch);

// A program's pages of one kind, or its slots: `count` runs of `bytes`, end to end.
struct Items {
    uint8_t* first = nullptr;
    size_t bytes = 0;
    int count = 0;

    uint8_t* at(int index) const {
        require(unsigned(index) < unsigned(count), "no such page or slot");
        return first + index * bytes;
    }
};

class Program {
  public:
    Program(std::shared_ptr<Team> shared, Limits chosen) : team(std::move(shared)), limits(chosen) {}

    // Runs the ops that follow `stretch` pauses, up to the next, and gives the rows that are left by then.
    // Throws std::invalid_argument, before it writes anything, if the batch is outside the limits.
    int run(const Batch& batch, int stretch);

    // The pages of full attention (0), those of windows (1) or the slots (2). No op may be added afterwards.
    Items items(int kind);

    const std::shared_ptr<Team> team;
    const Limits limits;
    Arena arena;
    std::deque<Matrix> matrices;
    std::vector<Op> ops;  // all added before the first run

  private:
    void check(const Batch& batch) const;
    void start();
    void allocate_pages(bool windowed);
    void allocate_slots();
    void join_linears();

    Mapping pages_[2];  // by `windowed`
    int widest_window_[2] = {};
    Mapping slots_;
    std::array<Items, 3> items_;
    bool started_ = false;
};

}  // namespace halfbyte

// Routed experts. Each choice of an expert by a row is a pair, and pairs are sorted by expert, so that an
// expert's weights are read once for all its rows. They run in waves, whose activations stay in the cache.
// A row's results are added in the order of the experts' numbers, wherever the waves are cut.
#include <tuple>

#include "tiles.h"

namespace halfbyte {
namespace {

constexpr int kWavePairsPerThread = 64;
constexpr int kMostWavePairs = 1024;

// Whether a row that is prepared for one matrix is ready for the other.
bool same_inputs(const Matrix& a, const Matrix& b) {
    if (a.is_float() || b.is_float()) return a.is_float() && b.is_float();
    const auto form = [](const Matrix& matrix) {
        const Table& table = matrix.table;
        return std::tie(matrix.coding, matrix.group_blocks, matrix.order, matrix.bits, table.looked_up,
                        table.lowest, table.highest, table.group_size, table.offsets);
    };
    return form(a) == form(b);
}

struct Pair {
    int row;
    float weight;
};

// Consecutive pairs of one expert, which are one tile of rows.
struct Group {
    const Expert* expert;
    int first_pair, pairs;
    RowTile tile;  // the input of the product that is running
};

// Rows of floats that start on cache lines and fall in different sets of the cache.
int padded_width(int width) {
    constexpr int line = kCacheLine / sizeof(float);
    return int(ceil_div(width, line) | 1) * line;
}

class ExpertsRun {
  public:
    ExpertsRun(Team& team, const Experts& op, int rows)
        : team_(team),
          kernels_(team.kernels),
          op_(op),
          rows_(rows),
          chosen_(op.routing.chosen),
          wave_pairs_(std::min(
              {rows * chosen_, kMostWavePairs, kWavePairsPerThread * std::max(2, team.pool.threads())})) {}

    void run() {
        allocate();
        std::vector<Choice> choices(size_t(rows_) * chosen_);
        team_.pool.for_each(rows_,
                            [&](int row, int thread) { start_row(row, &choices[row * chosen_], thread); });
        sort_pairs(choices);
        for (wave_ = groups_.data(); wave_ != groups_.data() + groups_.size(); wave_ = wave_end_) {
            cut_wave();
            for (const Role role : {kGate, kUp, kDown})
                if (role == kDown && rows_ == 1)
                    multiply_lone_downs();
                else if (const int panels = prepare_tiles(role))
                    multiply(role, panels);
            team_.pool.for_each(rows_, [&](int row, int) { add_results(row); });
        }
    }

  private:
    void allocate() {
        size_t bytes = 0;
        const auto reserve = [&](size_t size) { return std::exchange(bytes, bytes + size); };
        const int widths[] = {padded_width(op_.x.width), padded_width(op_.inner()),
                              padded_width(op_.out.width)};
        const size_t normed = reserve(op_.prepares_for_each * sizeof(float) * rows_ * widths[0]),
                     inner = reserve(sizeof(float) * wave_pairs_ * widths[1]),
                     results = reserve(sizeof(float) * wave_pairs_ * widths[2]);
        size_t shared[kDown] = {};
        team_.reserve_scratch((2 * round_up(op_.routing.experts, kPanel)) * sizeof(float) +
                              op_.routing.groups * sizeof(Choice));
        for (const Role role : {kGate, kUp})
            if (const Matrix* matrix = op_.shared_inputs[role]) {
                shared[role] = reserve(rows_ * TileLayout(kernels_, *matrix).bytes(1));
                team_.reserve_scratch(scratch_bytes(*matrix));
            }
        uint8_t* memory = team_.experts_scratch.at_least(bytes);
        normed_ = {reinterpret_cast<float*>(memory + normed), widths[0]};
        inner_ = {reinterpret_cast<float*>(memory + inner), widths[1]};
        results_ = {reinterpret_cast<float*>(memory + results), widths[2]};
        for (const Role role : {kGate, kUp}) shared_rows_[role] = memory + shared[role];
    }

    // A row of x, prepared for every expert's gate or up.
    RowTile shared_row(Role role, int row) const {
        const TileLayout layout(kernels_, *op_.shared_inputs[role]);
        return layout.tile(shared_rows_[role] + row * layout.bytes(1), 0, 1);
    }

    // This is all that reads x, which may be `out`.
    void start_row(int row, Choice* choices, int thread) const {
        const float* x = op_.x.row(row);
        kernels_.route(op_.routing, op_.logits.row(row), choices, team_.floats(thread));
        for (const Role role : {kGate, kUp})
            if (const Matrix* matrix = op_.shared_inputs[role])
                kernels_.prepare_row(*matrix, op_.norm, x, shared_row(role, row), 0, team_.floats(thread));
        if (!op_.prepares_for_each) return;
        if (op_.norm.weight.empty())
            std::copy_n(x, op_.x.width, normed_.row(row));
        else
            kernels_.normalize(op_.norm, x, op_.x.width, normed_.row(row));
    }

    void sort_pairs(const std::vector<Choice>& choices) {
        // Each expert's count of pairs, and then the place of its next.
        std::vector<int> next(op_.experts.size());
        for (const Choice& choice : choices) ++next[choice.expert];
        groups_.reserve(std::min(choices.size(), next.size()));
        for (int index = 0, first = 0; index < int(next.size()); ++index) {
            const int count = std::exchange(next[index], first);
            if (count == 0) continue;
            const Expert& expert = op_.experts[index];
            const bool tables = std::all_of(expert.begin(), expert.end(), [](const auto& product) {
                return !product || product->matrix->coding == Coding::table;
            });
            for (const int end = first + count, height = tile_height(count, tables); first < end;
                 first += groups_.back().pairs)
                groups_.push_back({&expert, first, std::min(height, end - first), {}});
        }
        pairs_.resize(choices.size());
        for (size_t index = 0; index < choices.size(); ++index)
            pairs_[next[choices[index].expert]++] = {int(index) / chosen_, choices[index].weight};
        row_pairs_.resize(choices.size());
        std::vector<int> filled(rows_);
        for (int index = 0; index < int(pairs_.size()); ++index)
            row_pairs_[pairs_[index].row * chosen_ + filled[pairs_[index].row]++] = index;
    }

    void cut_wave() {
        wave_groups_.clear();
        for (wave_end_ = wave_; wave_end_ != groups_.data() + groups_.size() &&
                                int(wave_groups_.size()) + wave_end_->pairs <= wave_pairs_;
             ++wave_end_)
            wave_groups_.insert(wave_groups_.end(), wave_end_->pairs, wave_end_);
    }

    // Fills the tile of each group of the wave that has this product. Gives the most panels of any.
    int prepare_tiles(Role role) {
        const bool shared = role != kDown && op_.shared_inputs[role];
        const auto is_ready = [&](const Group& group) { return shared && group.pairs == 1; };
        size_t bytes = 0;
        int panels = 0;
        for (const Group* group = wave_; group != wave_end_; ++group)
            if (const auto& product = (*group->expert)[role]) {
                panels = std::max(panels, product->matrix->panels);
                team_.reserve_scratch(scratch_bytes(*product->matrix));
                if (!is_ready(*group)) bytes += TileLayout(kernels_, *product->matrix).bytes(group->pairs);
            }
        uint8_t* memory = team_.shared_scratch.at_least(bytes);
        for (Group* group = wave_; group != wave_end_; ++group)
            if (const auto& product = (*group->expert)[role]) {
                const TileLayout layout(kernels_, *product->matrix);
                group->tile = is_ready(*group)
                                  ? shared_row(role, pairs_[group->first_pair].row)
                                  : layout.tile(std::exchange(memory, memory + layout.bytes(group->pairs)), 0,
                                                group->pairs);
                group->tile.first_row = group->first_pair - wave_->first_pair;
            }
        team_.pool.for_each(bytes ? int(wave_groups_.size()) : 0, [&](int index, int thread) {
            const Group& group = *wave_groups_[index];
            const auto& product = (*group.expert)[role];
            if (!product || is_ready(group)) return;
            const int row = pairs_[wave_->first_pair + index].row, tile_row = index - group.tile.first_row;
            if (shared)
                return kernels_.copy_row(*product->matrix, shared_row(role, row), group.tile, tile_row);
            kernels_.prepare_row(*product->matrix, {}, role == kDown ? inner_.row(index) : normed_.row(row),
                                 group.tile, tile_row, team_.floats(thread));
        });
        return panels;
    }

    void multiply(Role role, int panels) const {
        const Buffer out = role == kDown ? results_ : inner_;
        int count = 1;
        for (const Group* group = wave_; group != wave_end_; ++group)
            if (const auto& product = (*group->expert)[role])
                count = std::max(count, product->matrix->task_panels(group->pairs));
        const int tasks = int(ceil_div(panels, count));
        team_.pool.for_each(int(wave_end_ - wave_) * tasks, [&](int task, int thread) {
            const Group& group = wave_[task / tasks];
            const auto& product = (*group.expert)[role];
            const int first = task % tasks * count;
            if (product && first < product->matrix->panels)
                kernels_.multiply_panels(*product, first, count, group.tile, out, team_.floats(thread));
        });
    }

    // Each group is one pair. A thread prepares those that it comes to, which spares a loop.
    void multiply_lone_downs() const {
        LoneRows rows(team_);
        for (const Group* group = wave_; group != wave_end_; ++group)
            rows.make_room(*(*group->expert)[kDown]->matrix);
        const int panels = int(ceil_div(op_.out.width, kPanel));
        team_.pool.for_each(int(wave_end_ - wave_) * panels, [&](int task, int thread) {
            const int index = task / panels;
            const Product& product = *(*wave_[index].expert)[kDown];
            rows.multiply(product, task % panels, {}, inner_.row(index), results_, index, thread);
        });
    }

    void add_results(int row) const {
        float* out = op_.out.row(row);
        if (!op_.accumulate && wave_->first_pair == 0) std::fill_n(out, op_.out.width, 0.f);
        for (int rank = 0; rank < chosen_; ++rank) {
            const int pair = row_pairs_[row * chosen_ + rank], index = pair - wave_->first_pair;
            if (0 <= index && index < int(wave_groups_.size()))
                kernels_.add_scaled(results_.row(index), pairs_[pair].weight, op_.out.width, out);
        }
    }

    Team& team_;
    const Kernels& kernels_;
    const Experts& op_;
    const int rows_, chosen_;
    const int wave_pairs_;  // the most in a wave, which no group exceeds
    Buffer normed_{};       // by row
    uint8_t* shared_rows_[kDown] = {};
    Buffer inner_{}, results_{};  // by pair of the wave
    std::vector<Pair> pairs_;
    std::vector<int> row_pairs_;  // [rows][chosen], ascending
    std::vector<Group> groups_;
    Group *wave_ = nullptr, *wave_end_ = nullptr;
    std::vector<const Group*> wave_groups_;  // by pair of the wave
};

static_assert(2 * kWavePairsPerThread >= kMostTileRows);

}  // namespace

void Experts::find_shared_inputs() {
    for (const Role role : {kGate, kUp}) {
        const Matrix* first = nullptr;
        bool same = true;
        for (const Expert& expert : experts) {
            if (!expert[role]) continue;
            if (!first) first = expert[role]->matrix;
            same = same && same_inputs(*first, *expert[role]->matrix);
        }
        shared_inputs[role] = same ? first : nullptr;
        prepares_for_each |= !same;
    }
}

void run_op(Team& team, const Experts& op, const Batch& batch) { ExpertsRun(team, op, batch.rows).run(); }

}  // namespace halfbyte

#include "program.h"

#include <map>

namespace halfbyte {
namespace {

float from_bits(uint32_t bits) {
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
}

float table_value(const Lookup& op, size_t index) {
    if (op.type == TableType::float32) return static_cast<const float*>(op.table)[index];
    const uint32_t bits = static_cast<const uint16_t*>(op.table)[index];
    if (op.type == TableType::bfloat16) return from_bits(bits << 16);
    const uint32_t magnitude = bits & 0x7FFF;
    const float value =
        magnitude < 0x400 ? float(magnitude) * 0x1p-24f : from_bits((magnitude << 13) + (112 << 23));
    return bits & 0x8000 ? -value : value;
}

// `scratch` is room for a row.
void look_up(const Kernels& kernels, const Lookup& op, const Batch& batch, int row, float* scratch) {
    const int entry = (op.by_position ? batch.positions : batch.tokens)[row], width = op.out.width;
    float *out = op.out.row(row), *values = op.by_position ? scratch : out;
    if (op.matrix)
        kernels.read_row(*op.matrix, entry, values);
    else
        for (int i = 0; i < width; ++i) values[i] = table_value(op, size_t(entry) * width + i);
    if (op.by_position)
        for (int i = 0; i < width; ++i) out[i] += values[i];
}

void run_op(Team& team, const Lookup& op, const Batch& batch) {
    team.reserve_scratch(op.out.width * sizeof(float));
    team.pool.for_each(
        batch.rows, [&](int row, int thread) { look_up(team.kernels, op, batch, row, team.floats(thread)); });
}

void run_op(Team& team, const Paste& op, const Batch& batch) {
    const PictureRows& pictures = batch.pictures;
    const size_t width = op.out.width, first = op.level * pictures.count * width;
    if (first >= pictures.floats) return;
    team.pool.for_each(int(pictures.count), [&](int index, int) {
        const float* values = pictures.values + first + index * width;
        float* out = op.out.row(pictures.pasted[index]);
        for (size_t i = 0; i < width; ++i) out[i] = op.level ? out[i] + values[i] : values[i];
    });
}

void run_op(Team&, const KeepOutputRows& op, const Batch& batch) {
    for (const Buffer& buffer : op.buffers)
        for (int row = 0; row < batch.outputs; ++row)
            std::memmove(buffer.row(row), buffer.row(batch.output_rows[row]), buffer.width * sizeof(float));
}

void run_op(Team&, const Pause&, const Batch&) {}

// Entries of the table that are behind the window are never read, so they may be anything.
void check_pages(const Batch& batch, bool windowed, int window, int pages) {
    for (int sequence = 0; sequence < batch.sequences; ++sequence) {
        const int first = batch.starts[sequence], end = batch.starts[sequence + 1];
        for (int row = first + 1; row < end; ++row)
            require(batch.positions[row] == batch.positions[row - 1] + 1, "positions are not consecutive");
        const int needed = batch.positions[end - 1] / kPageTokens + 1;
        require(needed <= batch.page_columns, "a sequence has too few KV pages");
        const int first_seen = std::max(0, batch.positions[first] + 1 - window);
        for (int index = first_seen / kPageTokens; index < needed; ++index)
            require(unsigned(batch.pages(sequence, windowed)[index]) < unsigned(pages),
                    windowed ? "no such KV page of a window" : "no such KV page");
    }
}

void check_pictures(const Batch& batch) {
    const PictureRows& pictures = batch.pictures;
    for (size_t index = 0; index < pictures.count; ++index)
        require((index ? pictures.pasted[index - 1] : -1) < pictures.pasted[index] &&
                    pictures.pasted[index] < batch.rows,
                "the pictures' rows do not suit the batch");
    for (int index = 0; pictures.rotary_positions && index < 3 * batch.rows; ++index)
        require(0 <= pictures.rotary_positions[index] &&
                    pictures.rotary_positions[index] <= batch.positions[index / 3],
                "a rotary position is past its row's own");
    for (int sequence = 0; pictures.last_seen && sequence < batch.sequences; ++sequence) {
        const int end = batch.starts[sequence + 1];
        for (int row = end - 1, most = batch.positions[row]; row >= batch.starts[sequence]; --row) {
            require(batch.positions[row] <= pictures.last_seen[row] && pictures.last_seen[row] <= most,
                    "a row sees past its span, or less than the one before");
            most = pictures.last_seen[row];
        }
    }
}

// Sequences run side by side, so no slot may be written by one and used by another.
void check_slots(const Batch& batch, int slots) {
    std::map<int, int> writers;
    for (int sequence = 0; sequence < batch.sequences; ++sequence) {
        require(unsigned(batch.slots[sequence]) < unsigned(slots), "no such slot of recurrent state");
        for (int row = batch.starts[sequence]; row < batch.starts[sequence + 1]; ++row) {
            if (batch.saves[row] == -1) continue;
            require(unsigned(batch.saves[row]) < unsigned(slots), "no such slot of recurrent state");
            require(writers.emplace(batch.saves[row], sequence).second,
                    "a slot of recurrent state is written twice");
        }
    }
    for (int sequence = 0; sequence < batch.sequences; ++sequence) {
        const auto writer = writers.find(batch.span(sequence).slot);
        require(writer == writers.end() || writer->second == sequence,
                "a sequence reads a slot of recurrent state that another writes");
    }
}

}  // namespace

void Program::check(const Batch& batch) const {
    require(batch.rows <= limits.max_rows, "the batch has too many rows");
    require(batch.starts[0] == 0 && batch.starts[batch.sequences] == batch.rows,
            "starts do not span the rows");
    for (int sequence = 0; sequence < batch.sequences; ++sequence)
        require(batch.starts[sequence] < batch.starts[sequence + 1], "a sequence has no tokens");
    for (int index = 0, previous = -1; index < batch.outputs; previous = batch.output_rows[index++])
        require(previous < batch.output_rows[index] && batch.output_rows[index] < batch.rows,
                "output rows are not ascending rows of the batch");

    for (const Op& op : ops)
        if (const auto* lookup = std::get_if<Lookup>(&op))
            for (int row = 0; row < batch.rows; ++row)
                require(unsigned((lookup->by_position ? batch.positions : batch.tokens)[row]) <
                            unsigned(lookup->entries),
                        lookup->by_position ? "a position is past the model's last"
                                            : "a token is not in the vocabulary");

    check_pictures(batch);
    for (const Op& op : ops)
        if (const auto* paste = std::get_if<Paste>(&op); paste && batch.pictures.count)
            require(batch.pictures.floats % (batch.pictures.count * paste->out.width) == 0,
                    "the pictures' rows do not suit the batch");

    if (slots_.size()) check_slots(batch, limits.slots);
    for (const bool windowed : {false, true}) {
        if (!widest_window_[windowed]) continue;
        for (int row = 0; row < batch.rows; ++row)
            require(unsigned(batch.positions[row]) < unsigned(limits.max_positions),
                    "a position is past the context");
        check_pages(batch, windowed, widest_window_[windowed], windowed ? limits.window_pages : limits.pages);
    }
}

// A page holds the keys and values of every layer of its kind, so the pages in use are the only memory
// touched.
void Program::allocate_pages(bool windowed) {
    std::vector<Attention*> layers;
    size_t page_bytes = 0;
    for (Op& op : ops)
        if (auto* layer = std::get_if<Attention>(&op); layer && layer->windowed == windowed) {
            layers.push_back(layer);
            if (layer->lender < 0) page_bytes += layer->kv_heads * layer->head_bytes();
        }
    if (layers.empty()) return;
    page_bytes += 65 * kCacheLine;  // or a head's pages would all map to the same cache sets
    const int pages = windowed ? limits.window_pages : limits.pages;
    pages_[windowed] = Mapping(page_bytes * pages);
    items_[windowed] = {pages_[windowed].data(), page_bytes, pages};
    uint8_t* next = pages_[windowed].data();
    for (Attention* layer : layers) {
        widest_window_[windowed] = std::max(widest_window_[windowed], layer->window);
        layer->page_stride = page_bytes;
        layer->cache = layer->lender < 0 ? std::exchange(next, next + layer->kv_heads * layer->head_bytes())
                                         : std::get<Attention>(ops[layer->lender]).cache;
    }
}

// Likewise a slot holds every layer's state.
void Program::allocate_slots() {
    std::vector<std::pair<States*, size_t>> offsets;
    size_t slot_floats = 0;
    const auto place = [&](auto* layer) {
        if (!layer) return;
        offsets.emplace_back(&layer->states, slot_floats);
        slot_floats += round_up(layer->state_floats(), kCacheLine / sizeof(float));
    };
    for (Op& op : ops) place(std::get_if<Convolve>(&op)), place(std::get_if<DeltaRule>(&op));
    if (offsets.empty()) return;
    slots_ = Mapping(slot_floats * sizeof(float) * limits.slots);
    items_[2] = {slots_.data(), slot_floats * sizeof(float), limits.slots};
    for (const auto& [states, offset] : offsets)
        *states = {reinterpret_cast<float*>(slots_.data()) + offset, slot_floats};
}

void Program::join_linears() {
    for (size_t index = 1; index < ops.size(); ++index) {
        auto *before = std::get_if<Linear>(&ops[index - 1]), *op = std::get_if<Linear>(&ops[index]);
        if (!before || !op || op->in_place || before->in_place) continue;
        op->joined =
            op->x.data == before->x.data && op->out.data == before->out.data + before->product.columns;
        if (op->joined) before->next = op;
    }
}

void Program::start() {
    if (!started_) allocate_pages(false), allocate_pages(true), allocate_slots(), join_linears();
    started_ = true;
}

Items Program::items(int kind) {
    start();
    return items_.at(kind);
}

int Program::run(const Batch& batch, int stretch) {
    std::lock_guard lock(team->turn);
    start();
    check(batch);

    std::vector<const Adapter*> kept_adapters;
    for (int row = 0; batch.adapters && row < batch.outputs; ++row)
        kept_adapters.push_back(batch.adapters[batch.output_rows[row]]);

    Batch left = batch;
    int pauses = 0;
    for (const Op& op : ops) {
        if (left.rows == 0 || (std::holds_alternative<Pause>(op) && pauses++ == stretch)) break;
        if (pauses == stretch) std::visit([&](const auto& one) { run_op(*team, one, left); }, op);
        if (!std::holds_alternative<KeepOutputRows>(op)) continue;
        left.rows = batch.outputs;
        if (batch.adapters) left.adapters = kept_adapters.data();
    }
    return left.rows;
}

}  // namespace halfbyte

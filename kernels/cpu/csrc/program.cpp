#include "program.h"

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

void keep_rows(const Buffer& buffer, const Batch& batch) {
    for (int row = 0; row < batch.outputs; ++row)
        std::memmove(buffer.row(row), buffer.row(batch.output_rows[row]), buffer.width * sizeof(float));
}

void check_pages(const Batch& batch, const Limits& limits) {
    for (int sequence = 0; sequence < batch.sequences; ++sequence) {
        const int first = batch.starts[sequence], end = batch.starts[sequence + 1];
        for (int row = first + 1; row < end; ++row)
            require(batch.positions[row] == batch.positions[row - 1] + 1, "positions are not consecutive");
        const int needed = batch.positions[end - 1] / kPageTokens + 1;
        require(needed <= batch.page_columns, "a sequence has too few KV pages");
        for (int index = 0; index < needed; ++index)
            require(unsigned(batch.pages(sequence)[index]) < unsigned(limits.pages), "no such KV page");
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

    if (cache_.size() == 0) return;
    for (int row = 0; row < batch.rows; ++row)
        require(unsigned(batch.positions[row]) < unsigned(limits.max_positions),
                "a position is past the context");
    check_pages(batch, limits);
}

// A page holds every layer's keys and values, so the pages in use are the only memory touched.
void Program::allocate_cache() {
    size_t page_halves = 0;
    for (const Op& op : ops)
        if (const auto* attention = std::get_if<Attention>(&op))
            page_halves += attention->kv_heads * attention->head_halves();
    if (page_halves == 0) return;
    page_halves += 65 * kCacheLine / sizeof(half);  // or a head's pages would all map to the same cache sets
    cache_ = Mapping(page_halves * sizeof(half) * limits.pages);
    half* next = reinterpret_cast<half*>(cache_.data());
    for (Op& op : ops)
        if (auto* attention = std::get_if<Attention>(&op)) {
            attention->cache = next;
            attention->page_stride = page_halves;
            next += attention->kv_heads * attention->head_halves();
        }
}

int Program::run(const Batch& batch, int stretch) {
    std::lock_guard lock(team->turn);
    if (!started_) allocate_cache();
    started_ = true;
    check(batch);

    int rows = batch.rows, pauses = 0;
    for (const Op& op : ops) {
        if (rows == 0) break;
        if (std::holds_alternative<Pause>(op)) {
            if (pauses++ == stretch) break;
        } else if (pauses < stretch) {
            if (std::holds_alternative<KeepOutputRows>(op)) rows = batch.outputs;
        } else if (const auto* linear = std::get_if<Linear>(&op)) {
            run_linear(*team, *linear, rows);
        } else if (const auto* attention = std::get_if<Attention>(&op)) {
            run_attention(*team, *attention, batch);
        } else if (const auto* lookup = std::get_if<Lookup>(&op)) {
            team->reserve_scratch(lookup->out.width * sizeof(float));
            team->pool.for_each(rows, [&](int row, int thread) {
                auto* scratch = reinterpret_cast<float*>(team->scratch[thread].data());
                look_up(team->kernels, *lookup, batch, row, scratch);
            });
        } else if (const auto* norm = std::get_if<Normalize>(&op)) {
            team->pool.for_each(rows, [&](int row, int) {
                team->kernels.normalize(norm->norm, norm->x.row(row), norm->x.width, norm->out.row(row));
            });
        } else {
            for (const Buffer& buffer : std::get<KeepOutputRows>(op).buffers) keep_rows(buffer, batch);
            rows = batch.outputs;
        }
    }
    return rows;
}

}  // namespace halfbyte

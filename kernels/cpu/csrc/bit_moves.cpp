// A lane holds a row, so a move is a plain shift of a vector, and the results lie as the outputs want them.
#include "bit_moves.h"

#include <stdexcept>

namespace halfbyte {
namespace {

typedef uint32_t Quad __attribute__((vector_size(16), may_alias));  // every 64-bit processor has these
typedef uint32_t Octet __attribute__((vector_size(32), may_alias));
typedef uint64_t Pairs __attribute__((vector_size(16)));

constexpr int kQuads = 8, kRows = 4 * kQuads;

// One word of a record, in each of kRows rows.
struct alignas(kCacheLine) Word {
    uint32_t rows[kRows];

    Quad& quad(int index) { return reinterpret_cast<Quad*>(rows)[index]; }
};

void transpose(const Quad (&rows)[4], Word* words, int quad) {
    const auto low = [](Quad a, Quad b) { return Pairs(Quad{a[0], b[0], a[1], b[1]}); };
    const auto high = [](Quad a, Quad b) { return Pairs(Quad{a[2], b[2], a[3], b[3]}); };
    const Pairs a = low(rows[0], rows[1]), b = low(rows[2], rows[3]);
    const Pairs c = high(rows[0], rows[1]), d = high(rows[2], rows[3]);
    words[0].quad(quad) = Quad(Pairs{a[0], b[0]});
    words[1].quad(quad) = Quad(Pairs{a[1], b[1]});
    words[2].quad(quad) = Quad(Pairs{c[0], d[0]});
    words[3].quad(quad) = Quad(Pairs{c[1], d[1]});
}

// Reads `bytes`, a multiple of 16, from each of kRows rows.
void load_words(const uint8_t* first, size_t stride, size_t bytes, Word* words) {
    for (int quad = 0; quad < kQuads; ++quad)
        for (size_t byte = 0; byte < bytes; byte += sizeof(Quad)) {
            Quad rows[4];
            for (int row = 0; row < 4; ++row)
                std::memcpy(&rows[row], first + (4 * quad + row) * stride + byte, sizeof(Quad));
            transpose(rows, words + byte / 4, quad);
        }
}

// Four vectors at a time, since more would not stay in 16 registers.
template <class Vector>
inline __attribute__((always_inline)) void run_steps_with(const BitMoves& list, Word* words) {
    constexpr int kHeld = 4, kLanes = sizeof(Vector) / 4;
    for (int row = 0; row < kRows; row += kHeld * kLanes) {
        const BitMove* move = list.moves.data();
        Word* made = words + list.record_words();
        for (const BitStep step : list.steps) {
            Vector sums[kHeld];
            for (Vector& sum : sums) sum = Vector{} + step.flips;
            for (const BitMove* end = move + step.moves; move < end; ++move) {
                const Vector* from = reinterpret_cast<const Vector*>(words[move->word].rows + row);
                const int shift = move->shift;
                const uint32_t mask = move->mask;
                if (shift >= 0)
                    for (int index = 0; index < kHeld; ++index) sums[index] ^= (from[index] << shift) & mask;
                else
                    for (int index = 0; index < kHeld; ++index) sums[index] ^= (from[index] >> -shift) & mask;
            }
            uint32_t* results = made++->rows + row;
            Vector* to = reinterpret_cast<Vector*>(results);
            for (int index = 0; index < kHeld; ++index) to[index] = sums[index];
            if (step.table_size) {
                const uint32_t *table = &list.tables[step.table_start], last = step.table_size - 1;
                for (int lane = 0; lane < kHeld * kLanes; ++lane) results[lane] = table[results[lane] & last];
            }
        }
    }
}

#ifdef __x86_64__
__attribute__((target("avx2"))) void run_steps_with_avx2(const BitMoves& list, Word* words) {
    run_steps_with<Octet>(list, words);
}
#endif

void run_steps(const BitMoves& list, Word* words) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) return run_steps_with_avx2(list, words);
#endif
    run_steps_with<Quad>(list, words);
}

// Each value's next store will be `ahead` values further on.
template <class Value>
void store_values(const Word* words, int count, uint8_t* to, size_t columns, size_t rows, size_t ahead) {
    for (int index = 0; index < count; ++index, to += columns * sizeof(Value)) {
        // The outputs are written in more streams than the processor follows by itself.
        for (size_t line = 0; line < kRows * sizeof(Value); line += kCacheLine)
            __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(to) + ahead * sizeof(Value) + line), 1);
        Value values[kRows];
        for (int row = 0; row < kRows; ++row) values[row] = Value(words[index].rows[row]);
        if (rows == kRows)
            std::memcpy(to, values, sizeof values);
        else
            std::memcpy(to, values, rows * sizeof(Value));
    }
}

size_t count_values(const std::vector<BitOutput>& outputs) {
    size_t values = 0;
    for (const BitOutput& output : outputs) values += output.values;
    return values;
}

}  // namespace

void check_bit_moves(const BitMoves& list, const std::vector<BitOutput>& outputs) {
    size_t words = list.record_words(), next = 0;
    for (const BitStep& step : list.steps) {
        if (step.moves > list.moves.size() - next) throw std::invalid_argument("a step lacks its moves");
        for (const size_t end = next + step.moves; next < end; ++next) {
            const BitMove& move = list.moves[next];
            if (move.word >= words || move.shift < -31 || move.shift > 31)
                throw std::invalid_argument("a move is out of range");
        }
        if (size_t(step.table_start) + step.table_size > list.tables.size())
            throw std::invalid_argument("a table is out of range");
        ++words;
    }
    if (count_values(outputs) > list.steps.size()) throw std::invalid_argument("an output lacks its steps");
}

void run_bit_moves(const BitMoves& list, const RecordRows& source, const std::vector<BitOutput>& outputs) {
    const size_t stride = source.records * list.record_bytes;
    const size_t loaded = round_up(list.record_bytes, sizeof(Quad));
    std::vector<Word> words(loaded / 4 + list.steps.size());
    std::vector<uint8_t> padded(kRows * loaded);
    const Word* results = &words[list.record_words()] + list.steps.size() - count_values(outputs);
    for (size_t record = 0; record < source.records; ++record)
        for (size_t row = 0; row < source.rows; row += kRows) {
            const size_t rows = std::min<size_t>(kRows, source.rows - row);
            const size_t start = row * stride + record * list.record_bytes;
            if (start + (kRows - 1) * stride + loaded <= source.rows * stride) {
                load_words(source.data + start, stride, loaded, words.data());
            } else {  // whole vectors would pass the end
                for (size_t index = 0; index < rows; ++index)
                    std::memcpy(&padded[index * loaded], source.data + start + index * stride,
                                list.record_bytes);
                load_words(padded.data(), loaded, loaded, words.data());
            }
            run_steps(list, words.data());
            const Word* result = results;
            for (const BitOutput& output : outputs) {
                const size_t first = record * output.values * source.columns + source.first_column + row;
                const auto store = output.value_bytes == 4   ? store_values<uint32_t>
                                   : output.value_bytes == 2 ? store_values<uint16_t>
                                                             : store_values<uint8_t>;
                const size_t next = row + kRows < source.rows ? kRows : output.values * source.columns - row;
                store(result, output.values, output.data + first * output.value_bytes, source.columns, rows,
                      next);
                result += output.values;
            }
        }
}

}  // namespace halfbyte

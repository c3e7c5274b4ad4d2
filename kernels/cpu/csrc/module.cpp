// The Python module. It checks every size that it is given, so that no kernel has to.
#include "python/adapters.h"
#include "python/grid_search.h"
#include "python/matrices.h"
#include "python/ops.h"
#include "python/pages.h"
// Python.h comes before any standard header.
#include "bit_moves.h"

namespace halfbyte {
namespace {

PyObject* instruction_sets(PyObject*) {
    std::string names;
    for (const Kernels* kernels : supported_kernels()) names += std::string(kernels->name) + " ";
    return PyUnicode_FromString(names.c_str());
}

PyObject* new_team(PyObject* arguments) {
    const char* name;
    int threads;
    parse(arguments, "si", &name, &threads);
    require(threads > 0, "a team needs a thread");
    for (const Kernels* kernels : supported_kernels())
        if (std::strcmp(kernels->name, name) == 0)
            return wrap(std::make_unique<TeamHandle>(TeamHandle{std::make_shared<Team>(*kernels, threads)}));
    throw std::invalid_argument("no such instruction set");
}

PyObject* new_program(PyObject* arguments) {
    PyObject* team;
    Limits limits;
    parse(arguments, "Oiiiii", &team, &limits.max_rows, &limits.max_positions, &limits.pages,
          &limits.window_pages, &limits.slots);
    require(limits.max_rows > 0 &&
                std::min({limits.max_positions, limits.pages, limits.window_pages, limits.slots}) >= 0,
            "a limit is negative");
    return wrap(std::make_unique<ProgramHandle>(unwrap<TeamHandle>(team).team, limits));
}

// Holds the arrays of a PictureRows in batch.py. The values are large, and so are not copied.
class PictureArrays {
  public:
    PictureArrays(PyObject* arrays, size_t batch_rows) {
        PyObject *pasted, *values, *rotary_positions, *last_seen;
        parse(arrays, "OOOO", &pasted, &values, &rotary_positions, &last_seen);
        pasted_ = copy_of<int32_t>(pasted);
        rotary_positions_ = copy_of<int32_t>(rotary_positions);
        last_seen_ = copy_of<int32_t>(last_seen);
        require((rotary_positions_.empty() || rotary_positions_.size() == 3 * batch_rows) &&
                    (last_seen_.empty() || last_seen_.size() == batch_rows),
                "the batch's arrays do not match");
        if (!rotary_positions_.empty()) rows.rotary_positions = rotary_positions_.data();
        if (!last_seen_.empty()) rows.last_seen = last_seen_.data();
        if (pasted_.empty()) return;
        rows.count = pasted_.size(), rows.pasted = pasted_.data();
        rows.floats = values_.emplace(values).count<float>();
        rows.values = values_->exactly<float>(rows.floats, "the pictures' values");
    }

    PictureRows rows;

  private:
    std::vector<int32_t> pasted_, rotary_positions_, last_seen_;
    std::optional<View> values_;
};

PyObject* run(PyObject* arguments) {
    PyObject *handle, *arrays[9], *adapters = nullptr, *indexes = Py_None;
    int stretch, rows;
    parse(arguments, "OOOOOOOOOOi|O!O", &handle, &arrays[0], &arrays[1], &arrays[2], &arrays[3], &arrays[4],
          &arrays[5], &arrays[6], &arrays[7], &arrays[8], &stretch, &PyTuple_Type, &adapters, &indexes);
    const auto tokens = copy_of<int32_t>(arrays[0]), positions = copy_of<int32_t>(arrays[1]),
               starts = copy_of<int32_t>(arrays[2]), page_table = copy_of<int32_t>(arrays[3]),
               output_rows = copy_of<int32_t>(arrays[4]), window_table = copy_of<int32_t>(arrays[5]),
               slots = copy_of<int32_t>(arrays[6]), saves = copy_of<int32_t>(arrays[7]);
    require(starts.size() > 1 && positions.size() == tokens.size() && saves.size() == tokens.size() &&
                slots.size() == starts.size() - 1 && window_table.size() == page_table.size(),
            "the batch's arrays do not match");
    const int sequences = int(slots.size());
    const PictureArrays pictures(arrays[8], tokens.size());
    Batch batch{int(tokens.size()),
                sequences,
                int(page_table.size() / sequences),
                int(output_rows.size()),
                tokens.data(),
                positions.data(),
                starts.data(),
                page_table.data(),
                output_rows.data(),
                window_table.data(),
                slots.data(),
                saves.data(),
                pictures.rows};
    Program& program = unwrap<ProgramHandle>(handle).program;
    std::vector<const Adapter*> adapted;
    if (adapters) {
        adapted = row_adapters(program, adapters, indexes);
        require(adapted.size() == tokens.size(), "the batch's arrays do not match");
        batch.adapters = adapted.data();
    }
    {
        const WithoutGil released;
        rows = program.run(batch, stretch);
    }
    return PyLong_FromLong(rows);
}

// Each output is (array, bytes of a value, values of a record).
PyObject* move_bits(PyObject* arguments) {
    PyObject *steps, *moves, *tables, *stored, *arrays;
    int record_bytes, rows, records, first_column, columns;
    parse(arguments, "iOOOOiiO!ii", &record_bytes, &steps, &moves, &tables, &stored, &rows, &records,
          &PyList_Type, &arrays, &first_column, &columns);
    constexpr int kLargest = 1 << 12;  // of a record's bytes and values, so that no size below overflows
    require(0 < record_bytes && record_bytes <= kLargest && 0 < records && records <= kLargest * kLargest,
            "wrong size of the records");
    require(rows > 0 && first_column >= 0 && int64_t(first_column) + rows <= columns &&
                columns <= kLargest * kLargest,
            "the rows do not fit the outputs");
    const BitMoves list{record_bytes, copy_of<BitStep>(steps), copy_of<BitMove>(moves),
                        copy_of<uint32_t>(tables)};
    std::deque<View> views;
    const RecordRows source{
        views.emplace_back(stored).exactly<uint8_t>(size_t(rows) * records * record_bytes, "the rows"),
        size_t(rows), size_t(records), size_t(first_column), size_t(columns)};
    std::vector<BitOutput> outputs;
    for (Py_ssize_t index = 0; index < PyList_Size(arrays); ++index) {
        PyObject* array;
        int size, values;
        parse(PyList_GetItem(arrays, index), "Oii", &array, &size, &values);
        require((size == 1 || size == 2 || size == 4) && 0 < values && values <= kLargest,
                "wrong size of an output's values");
        const View& view = views.emplace_back(array, PyBUF_WRITABLE);
        outputs.push_back(
            {view.exactly<uint8_t>(size_t(records) * values * columns * size, "an output"), size, values});
    }
    check_bit_moves(list, outputs);
    {
        const WithoutGil released;
        run_bit_moves(list, source, outputs);
    }
    Py_RETURN_NONE;
}

#define FUNCTION(name) {#name, guarded<name>, METH_VARARGS, nullptr}
PyMethodDef functions[] = {
    FUNCTION(instruction_sets),
    FUNCTION(new_team),
    FUNCTION(new_program),
    FUNCTION(add_quantized_matrix),
    FUNCTION(add_table_matrix),
    FUNCTION(add_half_matrix),
    FUNCTION(add_float_matrix),
    FUNCTION(multiplies_words),
    FUNCTION(add_word_matrix),
    FUNCTION(add_linear),
    FUNCTION(add_lookup),
    FUNCTION(add_matrix_lookup),
    FUNCTION(add_paste),
    FUNCTION(add_normalize),
    FUNCTION(add_scale),
    FUNCTION(add_multiply),
    FUNCTION(add_experts),
    FUNCTION(add_attention),
    FUNCTION(add_encoder_attention),
    FUNCTION(add_convolve),
    FUNCTION(add_delta_rule),
    FUNCTION(new_adapter),
    FUNCTION(add_update),
    FUNCTION(run),
    FUNCTION(item_bytes),
    FUNCTION(read_item),
    FUNCTION(write_item),
    FUNCTION(add_keep_output_rows),
    FUNCTION(add_pause),
    FUNCTION(move_bits),
    FUNCTION(search_grids),
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT,
                          "_native",
                          "halfbyte's CPU kernels.",
                          0,
                          functions,
                          nullptr,
                          nullptr,
                          nullptr,
                          nullptr};

}  // namespace
}  // namespace halfbyte

PyMODINIT_FUNC PyInit__native() { return PyModuleDef_Init(&halfbyte::definition); }

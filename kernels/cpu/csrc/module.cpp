// The Python module. It checks every size that it is given, so that no kernel has to.
#include "python_matrices.h"
// Python.h comes before any standard header.
#include "bit_moves.h"

namespace halfbyte {
namespace {

// From None or (weight, bias, centered, eps).
Norm parse_norm(PyObject* fields, size_t width) {
    if (fields == Py_None) return {};
    PyObject *weight, *bias;
    int centered;
    float eps;
    parse(fields, "OOpf", &weight, &bias, &centered, &eps);
    Norm norm{copy_of<float>(weight), copy_of<float>(bias), bool(centered), eps};
    require(norm.weight.size() == width && (norm.bias.empty() || norm.bias.size() == width),
            "wrong size of a norm");
    return norm;
}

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
    parse(arguments, "Oiii", &team, &limits.max_rows, &limits.max_positions, &limits.pages);
    require(limits.max_rows > 0 && limits.max_positions >= 0 && limits.pages >= 0, "a limit is negative");
    return wrap(std::make_unique<ProgramHandle>(unwrap<TeamHandle>(team).team, limits));
}

PyObject* add_linear(PyObject* arguments) {
    PyObject *handle, *x, *out, *norm, *bias;
    int first_column, columns, index, activation, gated, combine;
    parse(arguments, "OOOiiiOOipi", &handle, &x, &out, &first_column, &columns, &index, &norm, &bias,
          &activation, &gated, &combine);
    auto& owner = unwrap<ProgramHandle>(handle);
    const Matrix& matrix = owner.program.matrices.at(index);
    Linear op{owner.buffer(x),
              owner.buffer(out),
              first_column,
              columns,
              &matrix,
              parse_norm(norm, matrix.inputs),
              copy_of<float>(bias),
              Activation(activation),
              bool(gated),
              Combine(combine)};
    require(op.x.width == matrix.inputs, "a linear's input has the wrong width");
    require(first_column >= 0 && first_column + columns <= op.out.width &&
                int(ceil_div(columns, gated ? kPanel / 2 : kPanel)) == matrix.panels,
            "a linear's output has the wrong width");
    require(op.bias.empty() || op.bias.size() == size_t(matrix.panels) * kPanel, "wrong size of a bias");
    owner.program.ops.emplace_back(std::move(op));
    Py_RETURN_NONE;
}

PyObject* add_lookup(PyObject* arguments) {
    PyObject *handle, *out, *table;
    int entries, type, by_position;
    parse(arguments, "OOOiip", &handle, &out, &table, &entries, &type, &by_position);
    auto& owner = unwrap<ProgramHandle>(handle);
    const Buffer buffer = owner.buffer(out);
    const size_t bytes = size_t(entries) * buffer.width * (TableType(type) == TableType::float32 ? 4 : 2);
    owner.program.ops.emplace_back(Lookup{buffer, nullptr,
                                          owner.keep(table).exactly<uint8_t>(bytes, "a table"),
                                          TableType(type), entries, bool(by_position)});
    Py_RETURN_NONE;
}

PyObject* add_matrix_lookup(PyObject* arguments) {
    PyObject *handle, *out;
    int index, entries, by_position;
    parse(arguments, "OOiip", &handle, &out, &index, &entries, &by_position);
    auto& owner = unwrap<ProgramHandle>(handle);
    const Buffer buffer = owner.buffer(out);
    const Matrix& matrix = owner.program.matrices.at(index);
    require(matrix.is_float() || matrix.coding == Coding::table, "a lookup cannot read zero-points");
    require(buffer.width == matrix.inputs && entries <= matrix.panels * kPanel, "wrong size of a table");
    owner.program.ops.emplace_back(Lookup{buffer, &matrix, nullptr, {}, entries, bool(by_position)});
    Py_RETURN_NONE;
}

PyObject* add_normalize(PyObject* arguments) {
    PyObject *handle, *x, *out, *norm;
    parse(arguments, "OOOO", &handle, &x, &out, &norm);
    auto& owner = unwrap<ProgramHandle>(handle);
    const Buffer from = owner.buffer(x), to = owner.buffer(out);
    require(from.width == to.width && norm != Py_None, "a norm's buffers differ in width");
    owner.program.ops.emplace_back(Normalize{from, to, parse_norm(norm, from.width)});
    Py_RETURN_NONE;
}

PyObject* add_attention(PyObject* arguments) {
    PyObject *handle, *qkv, *out, *rotary, *query_norm, *key_norm, *sinks;
    int heads, kv_heads, dim, window, pairs, interleaved;
    float scale, softcap;
    parse(arguments, "OOOiiifiOipOOfO", &handle, &qkv, &out, &heads, &kv_heads, &dim, &scale, &window,
          &rotary, &pairs, &interleaved, &query_norm, &key_norm, &softcap, &sinks);
    require(kv_heads > 0 && heads >= kv_heads && heads % kv_heads == 0, "KV heads do not divide the heads");
    require(0 < dim && dim <= kMaxHeadDim, "the CPU kernels take heads of at most 512 dimensions");
    require(0 <= pairs && 2 * pairs <= dim && window > 0, "a rotation or a window is out of range");
    auto& owner = unwrap<ProgramHandle>(handle);
    const size_t table_floats = size_t(owner.program.limits.max_positions) * 2 * pairs;
    Attention op{owner.buffer(qkv),
                 owner.buffer(out),
                 heads,
                 kv_heads,
                 dim,
                 scale,
                 window,
                 pairs ? owner.keep(rotary).exactly<float>(table_floats, "a rotary table") : nullptr,
                 pairs,
                 bool(interleaved),
                 parse_norm(query_norm, dim),
                 parse_norm(key_norm, dim),
                 softcap,
                 copy_of<float>(sinks)};
    require(op.sinks.empty() || op.sinks.size() == size_t(heads), "there is not one sink for each head");
    require(op.qkv.width == (heads + 2 * kv_heads) * dim && op.out.width == heads * dim,
            "attention's buffers have the wrong width");
    owner.program.ops.emplace_back(std::move(op));
    Py_RETURN_NONE;
}

PyObject* add_keep_output_rows(PyObject* arguments) {
    PyObject *handle, *buffers;
    parse(arguments, "OO!", &handle, &PyList_Type, &buffers);
    auto& owner = unwrap<ProgramHandle>(handle);
    KeepOutputRows op;
    for (Py_ssize_t index = 0; index < PyList_Size(buffers); ++index)
        op.buffers.push_back(owner.buffer(PyList_GetItem(buffers, index)));
    owner.program.ops.emplace_back(std::move(op));
    Py_RETURN_NONE;
}

PyObject* add_pause(PyObject* arguments) {
    PyObject* handle;
    parse(arguments, "O", &handle);
    unwrap<ProgramHandle>(handle).program.ops.emplace_back(Pause{});
    Py_RETURN_NONE;
}

PyObject* run(PyObject* arguments) {
    PyObject *handle, *arrays[5];
    int stretch, rows;
    parse(arguments, "OOOOOOi", &handle, &arrays[0], &arrays[1], &arrays[2], &arrays[3], &arrays[4],
          &stretch);
    const auto tokens = copy_of<int32_t>(arrays[0]), positions = copy_of<int32_t>(arrays[1]),
               starts = copy_of<int32_t>(arrays[2]), page_table = copy_of<int32_t>(arrays[3]),
               output_rows = copy_of<int32_t>(arrays[4]);
    require(starts.size() > 1 && positions.size() == tokens.size(), "the batch's arrays do not match");
    const int sequences = int(starts.size() - 1);
    const Batch batch{int(tokens.size()),      sequences,         int(page_table.size() / sequences),
                      int(output_rows.size()), tokens.data(),     positions.data(),
                      starts.data(),           page_table.data(), output_rows.data()};
    Program& program = unwrap<ProgramHandle>(handle).program;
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
    FUNCTION(add_linear),
    FUNCTION(add_lookup),
    FUNCTION(add_matrix_lookup),
    FUNCTION(add_normalize),
    FUNCTION(add_attention),
    FUNCTION(run),
    FUNCTION(add_keep_output_rows),
    FUNCTION(add_pause),
    FUNCTION(move_bits),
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

// The Python module's functions that pack a matrix, for module.cpp alone.
#pragma once

#include "handles.h"
// Python.h comes before any standard header.
#include "../pack.h"

namespace halfbyte {
namespace {

Matrix empty_matrix(int inputs, int outputs, float gain) {
    require(inputs > 0 && outputs > 0 && outputs % kPanel == 0, "a matrix is not whole panels");
    Matrix matrix{};
    matrix.inputs = inputs;
    matrix.panels = outputs / kPanel;
    matrix.gain = gain;
    return matrix;
}

// Packs with the team's threads, and gives (index, bytes).
template <class Pack>
PyObject* add_matrix(Program& program, Matrix& matrix, const Pack& pack) {
    matrix.reading = best_reading(program.team->kernels);
    if (matrix.blocks) matrix.unit = program.team->kernels.unit;
    {
        const WithoutGil released;
        std::lock_guard lock(program.team->turn);
        pack(program.arena, program.team->pool);
    }
    matrix.banded = matrix.coding == Coding::table && program.team->kernels.bands;
    program.matrices.push_back(matrix);
    return Py_BuildValue("nn", Py_ssize_t(program.matrices.size() - 1), Py_ssize_t(matrix.bytes));
}

PyObject* add_quantized_matrix(PyObject* arguments) {
    PyObject *handle, *codes, *scales, *zeros, *group_blocks, *order;
    int inputs, outputs, bits;
    float gain;
    parse(arguments, "OiifiOOOOO", &handle, &inputs, &outputs, &gain, &bits, &codes, &scales, &zeros,
          &group_blocks, &order);
    require(bits == 8 || (2 <= bits && bits <= 4), "unsupported bits");
    Matrix matrix = empty_matrix(inputs, outputs, gain);
    matrix.group_blocks = copy_of<int32_t>(group_blocks);
    matrix.order = copy_of<int32_t>(order);
    for (int blocks : matrix.group_blocks) {
        require(0 <= blocks && blocks <= inputs, "wrong size of a group");
        matrix.blocks += blocks;
    }
    require(size_t(matrix.blocks) * kBlock == (matrix.order.empty() ? inputs : matrix.order.size()),
            "groups do not cover the inputs");
    for (int input : matrix.order) require(0 <= input && input <= inputs, "no such input");

    const View code_view(codes), scale_view(scales), zero_view(zeros);
    const size_t group_values = size_t(matrix.groups()) * outputs;
    const QuantizedSource source{
        code_view.exactly<uint32_t>(ceil_div(size_t(inputs) * bits, 32) * outputs, "the codes"),
        scale_view.exactly<half>(group_values, "the scales"),
        zero_view.exactly<uint8_t>(group_values, "the zero-points"), bits};
    Program& program = unwrap<ProgramHandle>(handle).program;
    matrix.staggered = program.team->kernels.staggered;
    return add_matrix(program, matrix,
                      [&](Arena& arena, Pool& pool) { pack_quantized(matrix, source, arena, pool); });
}

// From (outputs, codes, scales, offsets, subscales, suboffsets).
TablePart parse_table_part(PyObject* fields, const Matrix& matrix, int bits, std::deque<View>& views) {
    PyObject *codes, *scales, *offsets, *subscales, *suboffsets;
    int outputs;
    parse(fields, "iOOOOO", &outputs, &codes, &scales, &offsets, &subscales, &suboffsets);
    require(
        outputs > 0 && codes != Py_None && scales != Py_None && (offsets != Py_None || suboffsets == Py_None),
        "a part of a matrix is incomplete");
    const auto bytes_of = [&](PyObject* array, size_t count, const char* name) -> const uint8_t* {
        return array == Py_None ? nullptr : views.emplace_back(array).exactly<uint8_t>(count * outputs, name);
    };
    const Table& table = matrix.table;
    const size_t groups = matrix.inputs / table.group_size;
    const size_t floats = ceil_div(groups, table.block_groups) * table.scale_bytes();
    return {outputs,
            bytes_of(codes, size_t(matrix.inputs) / 8 * bits, "the codes"),
            bytes_of(scales, floats, "the scales"),
            bytes_of(offsets, floats, "the offsets"),
            bytes_of(subscales, groups, "the subscales"),
            bytes_of(suboffsets, groups, "the suboffsets")};
}

PyObject* add_table_matrix(PyObject* arguments) {
    PyObject *handle, *values, *parts;
    int inputs, bits, group_size, block_groups, scale_type, gated;
    float gain;
    parse(arguments, "OifiOiiiO!p", &handle, &inputs, &gain, &bits, &values, &group_size, &block_groups,
          &scale_type, &PyList_Type, &parts, &gated);
    require(bits == 8 || (1 <= bits && bits <= 6), "unsupported bits");
    require((group_size == kSmallestGroup || group_size == kBlock) && inputs % kBlock == 0,
            "wrong size of a group");
    require(
        0 < block_groups && block_groups <= kChunkInputs && kChunkInputs % (block_groups * group_size) == 0,
        "wrong size of a block");
    require(0 <= scale_type && scale_type <= int(ScaleType::float8), "no such type of scale");
    Matrix matrix = empty_matrix(inputs, kPanel, gain);
    matrix.blocks = inputs / kBlock;
    Table& table = matrix.table;
    table.group_size = group_size, table.block_groups = block_groups,
    table.scale_type = ScaleType(scale_type);

    std::deque<View> views;
    TableSource source{
        {}, bool(gated), bits, views.emplace_back(values).exactly<int8_t>(1 << bits, "the table")};
    for (Py_ssize_t index = 0; index < PyList_Size(parts); ++index) {
        const TablePart part = parse_table_part(PyList_GetItem(parts, index), matrix, bits, views);
        source.parts.push_back(part);
        const TablePart& first = source.parts[0];
        require(!part.offsets == !first.offsets && !part.subscales == !first.subscales &&
                    !part.suboffsets == !first.suboffsets && (!gated || part.outputs == first.outputs),
                "the parts of a matrix differ");
    }
    require(gated ? source.parts.size() == 2 : !source.parts.empty(), "wrong count of parts");
    Program& program = unwrap<ProgramHandle>(handle).program;
    return add_matrix(program, matrix,
                      [&](Arena& arena, Pool& pool) { pack_table(matrix, source, arena, pool); });
}

template <class Value>
PyObject* add_matrix_of(PyObject* arguments) {
    PyObject *handle, *weights;
    int inputs, outputs;
    float gain;
    parse(arguments, "OiifO", &handle, &inputs, &outputs, &gain, &weights);
    Matrix matrix = empty_matrix(inputs, outputs, gain);
    const View view(weights);
    const Value* source = view.exactly<Value>(size_t(inputs) * outputs, "the weights");
    return add_matrix(unwrap<ProgramHandle>(handle).program, matrix,
                      [&](Arena& arena, Pool& pool) { pack_floats(matrix, source, arena, pool); });
}

PyObject* add_half_matrix(PyObject* arguments) { return add_matrix_of<half>(arguments); }
PyObject* add_float_matrix(PyObject* arguments) { return add_matrix_of<float>(arguments); }

PyObject* multiplies_words(PyObject* arguments) {
    PyObject* handle;
    parse(arguments, "O", &handle);
    return PyBool_FromLong(unwrap<ProgramHandle>(handle).program.team->kernels.words);
}

PyObject* add_word_matrix(PyObject* arguments) {
    PyObject *handle, *words, *steps;
    int inputs, outputs;
    parse(arguments, "OiiOO", &handle, &inputs, &outputs, &words, &steps);
    Program& program = unwrap<ProgramHandle>(handle).program;
    Matrix matrix = empty_matrix(inputs, outputs, 1);
    matrix.steps = copy_of<float>(steps);
    require(program.team->kernels.words, "these kernels do not multiply words");
    require(matrix.steps.size() == size_t(outputs), "there is not one step for each output");
    const View view(words);
    const uint32_t* source = view.exactly<uint32_t>(size_t(matrix.pairs()) * outputs, "the words");
    return add_matrix(program, matrix,
                      [&](Arena& arena, Pool& pool) { pack_words(matrix, source, arena, pool); });
}

}  // namespace
}  // namespace halfbyte

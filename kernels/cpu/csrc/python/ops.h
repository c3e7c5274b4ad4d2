// The Python module's functions that record an op, for module.cpp alone.
#pragma once

#include "handles.h"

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

// From (matrix, columns, bias, activation, gated, combine).
Product parse_product(PyObject* fields, const Program& program, int inputs) {
    PyObject* bias;
    int index, columns, activation, gated, combine;
    parse(fields, "iiOipi", &index, &columns, &bias, &activation, &gated, &combine);
    const Matrix& matrix = program.matrices.at(index);
    Product product{&matrix,     columns,         copy_of<float>(bias), Activation(activation),
                    bool(gated), Combine(combine)};
    require(matrix.inputs == inputs, "a linear's input has the wrong width");
    require(int(ceil_div(columns, product.panel_outputs())) == matrix.panels,
            "a linear's output has the wrong width");
    require(product.bias.empty() || product.bias.size() == size_t(matrix.panels) * kPanel,
            "wrong size of a bias");
    return product;
}

// Gives the op's number, by which an adapter names it.
PyObject* add_linear(PyObject* arguments) {
    PyObject *handle, *x, *out, *norm, *product;
    int first_column;
    parse(arguments, "OOOiOO", &handle, &x, &out, &first_column, &norm, &product);
    auto& owner = unwrap<ProgramHandle>(handle);
    const Buffer from = owner.buffer(x);
    Linear op{from, owner.buffer(out), parse_norm(norm, from.width),
              parse_product(product, owner.program, from.width)};
    require(first_column >= 0 && first_column + op.product.columns <= op.out.width,
            "a linear's output has the wrong width");
    op.in_place = op.out.data == op.x.data;
    op.out.data += first_column;
    op.number = int(owner.program.ops.size());
    owner.program.ops.emplace_back(std::move(op));
    return PyLong_FromSize_t(owner.program.ops.size() - 1);
}

// From (chosen, groups, chosen_groups, sigmoid, normalize, scale, bias, expert_scales).
Routing parse_routing(PyObject* fields, int experts) {
    PyObject *bias, *scales;
    int chosen, groups, chosen_groups, sigmoid, normalize;
    float scale;
    parse(fields, "iiippfOO", &chosen, &groups, &chosen_groups, &sigmoid, &normalize, &scale, &bias, &scales);
    require(0 < chosen_groups && chosen_groups <= groups && experts % groups == 0 && 0 < chosen &&
                chosen <= experts / groups * chosen_groups && (groups == 1 || experts / groups > 1),
            "the choice does not suit the experts");
    Routing routing{experts,
                    chosen,
                    groups,
                    chosen_groups,
                    bool(sigmoid),
                    bool(normalize),
                    scale,
                    copy_of<float>(bias),
                    copy_of<float>(scales)};
    for (const auto* values : {&routing.bias, &routing.expert_scales})
        require(values->empty() || values->size() == size_t(experts),
                "there is not one value for each expert");
    return routing;
}

// From (gate, up or None, down).
Expert parse_expert(PyObject* fields, const Program& program, const Experts& op, std::optional<float> limit) {
    PyObject *gate, *up, *down;
    parse(fields, "OOO", &gate, &up, &down);
    Expert expert;
    const int inner = expert[kGate].emplace(parse_product(gate, program, op.x.width)).columns;
    if (up != Py_None) expert[kUp] = parse_product(up, program, op.x.width);
    expert[kDown] = parse_product(down, program, inner);
    require((op.experts.empty() || inner == op.inner()) && (!expert[kUp] || expert[kUp]->columns == inner) &&
                expert[kDown]->columns == op.out.width,
            "an expert has the wrong shape");
    for (const auto& product : expert)
        require(!product || product->matrix->coding != Coding::words, "an expert cannot be words");
    for (const Role role : {kGate, kUp})
        if (limit && expert[role]) {
            expert[role]->activation = role == kGate ? Activation::limited_gate : Activation::limited_up;
            expert[role]->limit = *limit;
        }
    return expert;
}

PyObject* add_experts(PyObject* arguments) {
    PyObject *handle, *x, *logits, *out, *norm, *routing, *experts;
    int limited, accumulate;
    float limit;
    parse(arguments, "OOOOOOO!pfp", &handle, &x, &logits, &out, &norm, &routing, &PyList_Type, &experts,
          &limited, &limit, &accumulate);
    auto& owner = unwrap<ProgramHandle>(handle);
    const Buffer from = owner.buffer(x), router = owner.buffer(logits);
    require(PyList_Size(experts) == router.width, "there is not one logit for each expert");
    Experts op{from,
               router,
               owner.buffer(out),
               parse_norm(norm, from.width),
               parse_routing(routing, router.width),
               {},
               bool(accumulate)};
    for (int index = 0; index < router.width; ++index)
        op.experts.push_back(parse_expert(PyList_GetItem(experts, index), owner.program, op,
                                          limited ? std::optional(limit) : std::nullopt));
    op.find_shared_inputs();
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
    int run, accumulate;
    parse(arguments, "OOOOip", &handle, &x, &out, &norm, &run, &accumulate);
    auto& owner = unwrap<ProgramHandle>(handle);
    const Buffer from = owner.buffer(x), to = owner.buffer(out);
    require(from.width == to.width && norm != Py_None && run > 0 && from.width % run == 0,
            "a norm does not suit its buffers");
    owner.program.ops.emplace_back(Normalize{from, to, parse_norm(norm, run), bool(accumulate)});
    Py_RETURN_NONE;
}

PyObject* add_paste(PyObject* arguments) {
    PyObject *handle, *out;
    int level;
    parse(arguments, "OOi", &handle, &out, &level);
    require(level >= 0, "a level of pictures is negative");
    auto& owner = unwrap<ProgramHandle>(handle);
    owner.program.ops.emplace_back(Paste{owner.buffer(out), level});
    Py_RETURN_NONE;
}

PyObject* add_scale(PyObject* arguments) {
    PyObject *handle, *out;
    float factor, cap;
    parse(arguments, "OOff", &handle, &out, &factor, &cap);
    auto& owner = unwrap<ProgramHandle>(handle);
    owner.program.ops.emplace_back(Scale{owner.buffer(out), factor, cap});
    Py_RETURN_NONE;
}

PyObject* add_multiply(PyObject* arguments) {
    PyObject *handle, *out, *by;
    int first_column, sigmoid;
    parse(arguments, "OOOip", &handle, &out, &by, &first_column, &sigmoid);
    auto& owner = unwrap<ProgramHandle>(handle);
    Multiply op{owner.buffer(out), owner.buffer(by), bool(sigmoid)};
    require(0 <= first_column && first_column <= op.by.width - (op.by.width == 1 ? 1 : op.out.width),
            "a factor has too few columns");
    op.by.data += first_column;
    owner.program.ops.emplace_back(op);
    Py_RETURN_NONE;
}

// Gives the op's number, by which a later one may borrow its pages.
PyObject* add_attention(PyObject* arguments) {
    PyObject *handle, *qkv, *out, *rotary, *query_norm, *key_norm, *value_norm, *sinks;
    int heads, kv_heads, dim, window, pairs, interleaved, period, windowed, lender;
    int row_pairs, column_pairs, both_ways, kv_bits;
    float scale, softcap, rate;
    parse(arguments, "OOOiiifiOipOOOfOfipiiipi", &handle, &qkv, &out, &heads, &kv_heads, &dim, &scale,
          &window, &rotary, &pairs, &interleaved, &query_norm, &key_norm, &value_norm, &softcap, &sinks,
          &rate, &period, &windowed, &lender, &row_pairs, &column_pairs, &both_ways, &kv_bits);
    require(kv_bits == 8 || kv_bits == 16, "keys and values take 8 or 16 bits");
    require(kv_heads > 0 && heads >= kv_heads && heads % kv_heads == 0, "KV heads do not divide the heads");
    require(0 < dim && dim <= kMaxHeadDim, "the CPU kernels take heads of at most 512 dimensions");
    require(0 <= pairs && 2 * pairs <= dim && window > 0 && period > 0,
            "a rotation, a window or a period is out of range");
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
                 parse_norm(value_norm, dim),
                 softcap,
                 copy_of<float>(sinks),
                 rate,
                 period,
                 bool(windowed),
                 lender,
                 {0, row_pairs, column_pairs},
                 bool(both_ways),
                 kv_bits};
    require(op.sinks.empty() || op.sinks.size() == size_t(heads), "there is not one sink for each head");
    require(op.qkv.width == (heads + (lender < 0 ? 2 * kv_heads : 0)) * dim && op.out.width == heads * dim,
            "attention's buffers have the wrong width");
    if (lender >= 0) {
        const auto* other = std::get_if<Attention>(&owner.program.ops.at(lender));
        require(other && other->kv_heads == kv_heads && other->head_dim == dim && other->window == window &&
                    other->windowed == op.windowed,
                "attention borrows pages of other heads or of another window");
    }
    owner.program.ops.emplace_back(std::move(op));
    return PyLong_FromSize_t(owner.program.ops.size() - 1);
}

PyObject* add_encoder_attention(PyObject* arguments) {
    PyObject *handle, *qkv, *out;
    int heads;
    float scale;
    parse(arguments, "OOOif", &handle, &qkv, &out, &heads, &scale);
    auto& owner = unwrap<ProgramHandle>(handle);
    const Buffer from = owner.buffer(qkv), to = owner.buffer(out);
    require(heads > 0 && to.width % heads == 0 && from.width == 3 * to.width,
            "attention's buffers have the wrong width");
    owner.program.ops.emplace_back(EncoderAttention{from, to, heads, to.width / heads, scale});
    Py_RETURN_NONE;
}

PyObject* add_convolve(PyObject* arguments) {
    PyObject *handle, *x, *out, *weight, *bias;
    int taps, activation;
    parse(arguments, "OOOiOOi", &handle, &x, &out, &taps, &weight, &bias, &activation);
    auto& owner = unwrap<ProgramHandle>(handle);
    Convolve op{owner.buffer(x),        owner.buffer(out),    taps,
                copy_of<float>(weight), copy_of<float>(bias), Activation(activation)};
    const size_t width = op.out.width;
    require(taps > 0 && op.out.width <= op.x.width && op.weight.size() == taps * width &&
                (op.bias.empty() || op.bias.size() == width),
            "a convolution does not suit its buffers");
    owner.program.ops.emplace_back(std::move(op));
    Py_RETURN_NONE;
}

PyObject* add_delta_rule(PyObject* arguments) {
    PyObject *handle, *qkv, *gates, *out, *decay, *decay_bias, *norm;
    int key_heads, heads, key_dim, value_dim, cycled;
    parse(arguments, "OOOOiiiiOOOp", &handle, &qkv, &gates, &out, &key_heads, &heads, &key_dim, &value_dim,
          &decay, &decay_bias, &norm, &cycled);
    auto& owner = unwrap<ProgramHandle>(handle);
    DeltaRule op{owner.buffer(qkv),
                 owner.buffer(gates),
                 owner.buffer(out),
                 key_heads,
                 heads,
                 key_dim,
                 value_dim,
                 copy_of<float>(decay),
                 copy_of<float>(decay_bias),
                 parse_norm(norm, value_dim),
                 bool(cycled)};
    require(std::min({key_heads, heads, key_dim, value_dim}) > 0 && heads % key_heads == 0 &&
                norm != Py_None && op.out.width == heads * value_dim &&
                op.qkv.width == 2 * key_heads * key_dim + op.out.width &&
                op.gates.width >= op.out.width + 2 * heads && op.decay.size() == size_t(heads) &&
                op.decay_bias.size() == size_t(heads),
            "the delta rule does not suit its buffers");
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

}  // namespace
}  // namespace halfbyte

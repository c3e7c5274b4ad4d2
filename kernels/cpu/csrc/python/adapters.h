// The Python module's functions that make an adapter for a program, for module.cpp alone.
#pragma once

#include "handles.h"

namespace halfbyte {
namespace {

struct AdapterHandle {
    static constexpr const char* kName = "halfbyte.Adapter";

    const Program* program;
    Adapter updates;
    Arena arena;

    template <class Value>
    const Value* keep(PyObject* array, size_t count, const char* name) {
        const View view(array);
        const Value* values = view.exactly<Value>(count, name);
        auto* copy = reinterpret_cast<Value*>(arena.allocate(count * sizeof(Value)));
        std::copy_n(values, count, copy);
        return copy;
    }
};

PyObject* new_adapter(PyObject* arguments) {
    PyObject* handle;
    parse(arguments, "O", &handle);
    auto adapter = std::make_unique<AdapterHandle>();
    adapter->program = &unwrap<ProgramHandle>(handle).program;
    adapter->updates.resize(adapter->program->ops.size());
    return wrap(std::move(adapter));
}

PyObject* add_update(PyObject* arguments) {
    PyObject *handle, *capsule, *a, *b, *firsts;
    int number;
    LowRank update;
    parse(arguments, "OOiiifOOO", &handle, &capsule, &number, &update.ranks, &update.window, &update.gain, &a,
          &b, &firsts);
    const Program& program = unwrap<ProgramHandle>(handle).program;
    auto& adapter = unwrap<AdapterHandle>(capsule);
    require(adapter.program == &program, "the adapter is another program's");
    const auto* op = std::get_if<Linear>(&program.ops.at(number));
    require(op && 0 < update.window && update.window <= update.ranks && update.ranks % kRankGroup == 0,
            "an update does not suit its op");
    const size_t panels = op->product.matrix->panels;
    update.blocks = int(ceil_div(op->x.width, kBlock));
    update.a = adapter.keep<half>(a, size_t(update.ranks) * update.blocks * kBlock, "an adapter's A");
    update.b = adapter.keep<half>(b, panels * update.window * kPanel, "an adapter's B");
    update.firsts = adapter.keep<int32_t>(firsts, 2 * panels, "an adapter's windows");
    for (size_t index = 0; index < 2 * panels; ++index)
        require(0 <= update.firsts[index] && update.firsts[index] <= update.ranks - update.window,
                "a window is outside an adapter's ranks");
    adapter.updates.at(number) = update;
    Py_RETURN_NONE;
}

// Each row's adapter, from a tuple of them and each row's index into it, or -1.
std::vector<const Adapter*> row_adapters(const Program& program, PyObject* adapters, PyObject* indexes) {
    std::vector<const Adapter*> used{nullptr}, rows;
    for (Py_ssize_t index = 0; index < PyTuple_Size(adapters); ++index) {
        const auto& adapter = unwrap<AdapterHandle>(PyTuple_GetItem(adapters, index));
        require(adapter.program == &program && adapter.updates.size() == program.ops.size(),
                "the adapter is another program's");
        used.push_back(&adapter.updates);
    }
    for (const int64_t index : copy_of<int32_t>(indexes)) rows.push_back(used.at(index + 1));
    return rows;
}

}  // namespace
}  // namespace halfbyte

// The Python module's functions that copy a page or a slot out of a program and into it, for module.cpp
// alone. They know nothing of what lies inside one.
#pragma once

#include "handles.h"

namespace halfbyte {
namespace {

PyObject* item_bytes(PyObject* arguments) {
    PyObject* handle;
    int kind;
    parse(arguments, "Oi", &handle, &kind);
    return PyLong_FromSize_t(unwrap<ProgramHandle>(handle).program.items(kind).bytes);
}

PyObject* read_item(PyObject* arguments) {
    PyObject* handle;
    int kind, index;
    parse(arguments, "Oii", &handle, &kind, &index);
    const Items items = unwrap<ProgramHandle>(handle).program.items(kind);
    return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(items.at(index)), items.bytes);
}

PyObject* write_item(PyObject* arguments) {
    PyObject *handle, *data;
    int kind, index;
    parse(arguments, "OiiO", &handle, &kind, &index, &data);
    const Items items = unwrap<ProgramHandle>(handle).program.items(kind);
    const View view(data);
    const uint8_t* source = view.exactly<uint8_t>(items.bytes, "a page or a slot");
    uint8_t* target = items.at(index);
    {
        const WithoutGil released;  // other threads are reading the next pages
        std::copy_n(source, items.bytes, target);
    }
    Py_RETURN_NONE;
}

}  // namespace
}  // namespace halfbyte

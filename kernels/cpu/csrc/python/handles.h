// The objects that Python holds.
#pragma once

#include "values.h"
// Python.h comes before any standard header.
#include "../program.h"

namespace halfbyte {

struct TeamHandle {
    static constexpr const char* kName = "halfbyte.Team";
    std::shared_ptr<Team> team;
};

struct ProgramHandle {
    static constexpr const char* kName = "halfbyte.Program";
    ProgramHandle(std::shared_ptr<Team> team, Limits limits) : program(std::move(team), limits) {}

    const View& keep(PyObject* array, int flags = PyBUF_SIMPLE) { return views.emplace_back(array, flags); }

    // From (array, width).
    Buffer buffer(PyObject* pair) {
        PyObject* array;
        int width;
        parse(pair, "Oi", &array, &width);
        return {
            keep(array, PyBUF_WRITABLE).exactly<float>(size_t(program.limits.max_rows) * width, "a buffer"),
            width};
    }

    std::deque<View> views;
    Program program;
};

}  // namespace halfbyte

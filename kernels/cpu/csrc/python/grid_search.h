// The quantizer's search, which runs on the calling thread.
#pragma once

#include "handles.h"

namespace halfbyte {

inline PyObject* search_grids(PyObject* arguments) {
    PyObject *team, *arrays[6];
    parse(arguments, "OOOOOOO", &team, &arrays[0], &arrays[1], &arrays[2], &arrays[3], &arrays[4], &arrays[5]);
    const View values(arrays[0]), costs(arrays[1]), scales(arrays[3]), offsets(arrays[4]);
    const auto spread = copy_of<float>(arrays[2]), table = copy_of<float>(arrays[5]);
    const size_t inputs = costs.count<float>();
    require(inputs > 0 && values.count<float>() >= inputs && values.count<float>() < INT32_MAX,
            "wrong size of the group");
    const size_t outputs = values.count<float>() / inputs, grids = scales.count<float>() / outputs;
    require(0 < grids && grids < 1 << 16 && 1 < table.size() && table.size() <= 256,
            "wrong size of the grids");
    require(spread.empty() || (spread.size() == inputs * inputs && inputs < 1 << 15), "wrong size of spread");
    std::vector<float> middles, found((2 * inputs + 2) * outputs);
    std::vector<float> scratch(inputs * GridSearch::kScratchPerInput + 16);
    for (size_t index = 1; index < table.size(); ++index)
        middles.push_back((table[index - 1] + table[index]) / 2);
    const GridSearch job{int(inputs),
                         int(outputs),
                         int(grids),
                         int(table.size()),
                         values.exactly<float>(inputs * outputs, "the values"),
                         costs.exactly<float>(inputs, "the costs"),
                         spread.empty() ? nullptr : spread.data(),
                         scales.exactly<float>(grids * outputs, "the scales"),
                         offsets.exactly<float>(grids * outputs, "the offsets"),
                         table.data(),
                         middles.data(),
                         found.data(),
                         scratch.data() + -uintptr_t(scratch.data()) % 64 / sizeof(float)};
    const Kernels& kernels = unwrap<TeamHandle>(team).team->kernels;
    {
        const WithoutGil released;
        kernels.search_grids(job);
    }
    return PyBytes_FromStringAndSize(reinterpret_cast<char*>(found.data()), found.size() * sizeof(float));
}

}  // namespace halfbyte

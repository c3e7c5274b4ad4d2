// The quantizer's inner loop: GPTQ on one group of inputs, once for each of many grids. A lane is an output.

constexpr int kGridsAtOnce = 8;  // independent chains, which hide the latency of rounding

// The nearest entry of the table. With `kCode`, its index.
template <bool kCode>
HALFBYTE_INLINE Floats nearest_entry(const GridSearch& job, Floats level) {
    const float first = job.table[0], last = job.table[job.entries - 1];
    if (last - first == job.entries - 1) {
        constexpr float kRounder = 3 << 22;  // a sum with it has no fraction
        const Floats entry = minimum(maximum(level, splat(first)), splat(last)) + kRounder - kRounder;
        return kCode ? entry - first : entry;
    }
    Floats found = splat(kCode ? 0 : first);
    for (int index = 1; index < job.entries; ++index)
        found = level > job.middles[index - 1] ? splat(kCode ? index : job.table[index]) : found;
    return found;
}

// Leaves each input's errors in `errors`, [inputs][kCount], and each grid's cost in `losses`.
template <int kCount>
HALFBYTE_INLINE void sweep(const GridSearch& job, const float* values, const Floats* scales,
                           const Floats* offsets, float* errors, Floats* losses, float* codes = nullptr) {
    Floats inverses[kCount], sums[kCount];
    UNROLLED_FOR (int grid = 0; grid < kCount; ++grid) {
        inverses[grid] = scales[grid] == 0 ? Floats{} : 1 / scales[grid];
        losses[grid] = Floats{};
    }
    for (int input = 0; input < job.inputs; ++input) {
        UNROLLED_FOR (int grid = 0; grid < kCount; ++grid)
            sums[grid] = load<Floats>(values + input * kLanes) - offsets[grid];
        for (int earlier = 0; job.spread && earlier < input; ++earlier) {
            const Floats share = splat(-job.spread[earlier * job.inputs + input]);
            UNROLLED_FOR (int grid = 0; grid < kCount; ++grid)
                sums[grid] =
                    multiply_add(share, load<Floats>(errors + (earlier * kCount + grid) * kLanes), sums[grid]);
        }
        const Floats cost = splat(job.costs[input]);
        UNROLLED_FOR (int grid = 0; grid < kCount; ++grid) {
            const Floats level = sums[grid] * inverses[grid];
            const Floats error = multiply_add(nearest_entry<false>(job, level), -scales[grid], sums[grid]);
            store(errors + (input * kCount + grid) * kLanes, error);
            losses[grid] = multiply_add(cost * error, error, losses[grid]);
            if (kCount == 1) store(codes + input * kLanes, nearest_entry<true>(job, level));
        }
    }
}

void search_grids(const GridSearch& job) {
    const size_t stride = job.outputs, size = size_t(job.inputs) * kLanes;
    float *values = job.scratch, *codes = values + size, *errors = codes + size;
    for (int first = 0; first < job.outputs; first += kLanes) {
        const int count = job.outputs - first;
        for (int input = 0; input < job.inputs; ++input)
            store(values + input * kLanes, load_some(job.values + input * stride + first, count));
        Floats scales[kGridsAtOnce], offsets[kGridsAtOnce], losses[kGridsAtOnce];
        Floats scale = load_some(job.scales + first, count), offset = load_some(job.offsets + first, count);
        Floats least = splat(__builtin_inff());
        for (int start = 0; start < job.grids; start += kGridsAtOnce) {
            for (int grid = 0; grid < kGridsAtOnce; ++grid) {
                const size_t place = std::min(start + grid, job.grids - 1) * stride + first;
                scales[grid] = load_some(job.scales + place, count);
                offsets[grid] = load_some(job.offsets + place, count);
            }
            sweep<kGridsAtOnce>(job, values, scales, offsets, errors, losses);
            for (int grid = 0; grid < kGridsAtOnce; ++grid) {
                const Ints better = losses[grid] < least;
                least = select(better, losses[grid], least);
                scale = select(better, scales[grid], scale);
                offset = select(better, offsets[grid], offset);
            }
        }
        sweep<1>(job, values, &scale, &offset, errors, losses, codes);
        float* found = job.found + first;
        for (const float* rows : {codes, errors})
            for (int input = 0; input < job.inputs; ++input, found += stride)
                store_some(found, load<Floats>(rows + input * kLanes), count);
        store_some(found, scale, count);
        store_some(found + stride, offset, count);
    }
}

static_assert((2 + kGridsAtOnce) * kLanes <= GridSearch::kScratchPerInput);

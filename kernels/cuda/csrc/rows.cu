// The kernels that work on float32 rows between the products.
#include "handoff.cuh"
#include "norm.cuh"
#include "output.cuh"

constexpr int kAtOnce = 4;  // loads that a thread has in flight

// Four values from i on, and `fill` past the width. A row whose width is a multiple of four is ALIGNED.
template <bool ALIGNED>
DEVICE float4 load_four(const float* row, int i, int width, float fill) {
    if constexpr (ALIGNED) {
        return i < width ? load<float4>(row + i) : float4{fill, fill, fill, fill};
    } else {
        float values[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) values[j] = i + j < width ? load<float>(row + i + j) : fill;
        return {values[0], values[1], values[2], values[3]};
    }
}

// With one row this is all latency, so a thread asks for 64 bytes before it uses any.
template <bool ALIGNED>
DEVICE float2 measure(Norm& norm, const float* x, int width) {
    constexpr int kLoads = ALIGNED ? kAtOnce : 1;
    const int stride = 4 * blockDim.x;
    float4 values[kLoads], weights[kLoads];
    if (norm.centered) {
        float sum = 0;
#pragma unroll 1
        for (int first = 4 * threadIdx.x; first < width; first += kLoads * stride) {
#pragma unroll
            for (int j = 0; j < kLoads; ++j) values[j] = load_four<ALIGNED>(x, first + j * stride, width, 0);
#pragma unroll
            for (int j = 0; j < kLoads; ++j) sum += values[j].x + values[j].y + values[j].z + values[j].w;
        }
        norm.mean = block_sum_and_max({sum, 0}, shared_memory()).x / width;
    }
    float squares = 0, peak = 0;
#pragma unroll 1
    for (int first = 4 * threadIdx.x; first < width; first += kLoads * stride) {
#pragma unroll
        for (int j = 0; j < kLoads; ++j) {
            values[j] = load_four<ALIGNED>(x, first + j * stride, width, norm.mean);
            weights[j] = load_four<ALIGNED>(norm.weight, first + j * stride, norm.weight ? width : 0, 1);
        }
#pragma unroll
        for (int j = 0; j < kLoads; ++j) {
            const float4 v = values[j], w = weights[j];
            const float a = v.x - norm.mean, b = v.y - norm.mean, c = v.z - norm.mean, d = v.w - norm.mean;
            squares += a * a + b * b + c * c + d * d;
            peak = fmaxf(peak, fmaxf(fmaxf(fabsf(a * w.x), fabsf(b * w.y)), fmaxf(fabsf(c * w.z), fabsf(d * w.w))));
        }
    }
    const float2 total = block_sum_and_max({squares, peak}, shared_memory() + 256);
    if (norm.weight) norm.factor = rsqrtf(total.x / width + norm.eps);
    return {total.x, total.y * norm.factor};
}

// Fills in the norm's mean and factor for a row. Gives the sum of its squares about that mean, and the largest
// magnitude of its result before the bias.
DEVICE float2 measure_row(Norm& norm, const float* x, int width) {
    return width % 4 ? measure<false>(norm, x, width) : measure<true>(norm, x, width);
}

// A block for each row, or for each run of one. It may work in place: after the last barrier a thread reads only what
// it writes.
extern "C" __global__ void __launch_bounds__(1024, 1)
    normalize(const float* x, float* out, int width, NORM_PARAMETERS(row), int adds) {
    x += (long long)blockIdx.x * width, out += (long long)blockIdx.x * width;
    Norm norm = NORM(row);
    measure_row(norm, x, width);
    for (int i = threadIdx.x; i < width; i += blockDim.x)
        store<float>(out + i, adds ? load<float>(out + i) + norm.apply(x, i) : norm.apply(x, i));
}

// The grid of these two is (blocks of columns, rows). A cap of 0 is none.
extern "C" __global__ void scale_rows(float* out, int width, float factor, float cap) {
    const int column = blockIdx.x * blockDim.x + threadIdx.x;
    if (column >= width) return;
    out += (long long)blockIdx.y * width + column;
    const float value = load<float>(out) * factor;
    store<float>(out, cap ? cap * tanhf(value / cap) : value);
}

extern "C" __global__ void
    multiply_rows(float* out, int width, const float* by, int by_width, int first_column, int by_sigmoid) {
    const int column = blockIdx.x * blockDim.x + threadIdx.x;
    if (column >= width) return;
    out += (long long)blockIdx.y * width + column;
    by += (long long)blockIdx.y * by_width;
    const float factor = load<float>(by_width > 1 ? by + first_column + column : by);
    store<float>(out, load<float>(out) * (by_sigmoid ? sigmoid(factor) : factor));
}

// A linear's input: normalized, in the weights' order (where -1 is padding), and in float16.
// Each row is scaled by a power of two to just under 2^15, so float16 neither overflows nor loses a tiny row.
// The grid is (rows, shares): every block measures its whole row, and converts one share of it.
// `moments`, unless null, get a bound on the row's length, in one part of four (handoff.cuh).
extern "C" __global__ void __launch_bounds__(1024, 1)
    prepare(const float* x, int width, NORM_PARAMETERS(row), float bias_peak, const int* order,
            unsigned short* halves, int padded_width, float* row_scales, float* moments) {
    x += (long long)blockIdx.x * width, halves += (long long)blockIdx.x * padded_width;
    Norm norm = NORM(row);
    const float2 measured = measure_row(norm, x, width);
    const int exponent = unit_exponent(measured.y + bias_peak);
    const float scale = power_of_two(-exponent);
    if (threadIdx.x == 0 && blockIdx.y == 0) {
        store<float>(row_scales + blockIdx.x, power_of_two(exponent));
        if (moments) {
            // Squares of tiny values vanish, and those of huge ones are infinite.
            const float length = sqrtf(measured.x) + 1e-16f;
            const float bound = norm.weight ? length : fminf(length, measured.y * sqrtf(width));
            write_unit(moments, 4, blockIdx.x, bound, norm.mean);
            store<float>(moments + squares_at(blockIdx.x, 4), 1);
        }
    }

    const int share = kAtOnce * blockDim.x;
    for (int first = blockIdx.y * share + threadIdx.x; first < padded_width; first += gridDim.y * share) {
        int sources[kAtOnce];
        float values[kAtOnce];
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) {
            const int i = first + j * blockDim.x;
            sources[j] = order && i < padded_width ? load<int>(order + i) : i < width ? i : -1;
        }
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) values[j] = norm.apply(x, max(sources[j], 0));
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) {
            const int i = first + j * blockDim.x;
            const unsigned short half = sources[j] < 0 ? 0 : float_to_half(values[j] * scale);
            if (i < padded_width) store<unsigned short>(halves + i, half);
        }
    }
}

// The output of a product that cuBLAS made, [rows, columns]. A thread takes four columns of kAtOnce rows.
extern "C" __global__ void __launch_bounds__(128)
    finish(const float* products, int rows, int columns, int first_column, const float* row_scales, float gain,
           const float* bias, OUTPUT_PARAMETERS) {
    const int column = 4 * (blockIdx.x * blockDim.x + threadIdx.x), row = kAtOnce * blockIdx.y;
    if (column >= columns) return;
    const float4 b = bias ? load<float4>(bias + first_column + column) : float4{};
    float4 sums[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
        const long long from = min(row + i, rows - 1);
        const float4 raw = load<float4>(products + from * columns + column);
        sums[i] = add(times(times(raw, gain), load<float>(row_scales + from)), b);
    }
    write_outputs(sums, row, 1, rows, first_column + column, OUTPUT_ARGUMENTS);
}

enum TableType { kFloat16, kBfloat16, kFloat32 };

// The grid is (blocks of columns, rows).
extern "C" __global__ void
    look_up(const void* table, int type, int stride, float gain, const int* entries, float* out, int width, int adds) {
    const int column = blockIdx.x * blockDim.x + threadIdx.x;
    if (column >= width) return;
    const long long i = (long long)load<int>(entries + blockIdx.y) * stride + column;
    float value;
    if (type == kFloat32) {
        value = load<float>(static_cast<const float*>(table) + i);
    } else {
        const unsigned short bits = load<unsigned short>(static_cast<const unsigned short*>(table) + i);
        value = type == kFloat16 ? half_to_float(bits) : __int_as_float(unsigned(bits) << 16);
    }
    out += (long long)blockIdx.y * width + column;
    store<float>(out, adds ? load<float>(out) + gain * value : gain * value);
}

// Moves rows to the top, in place. `kept` ascends, and a column stays with one thread, so no row is lost.
extern "C" __global__ void keep_rows(float* values, int width, const int* kept, int count) {
    const int column = blockIdx.x * blockDim.x + threadIdx.x;
    if (column >= width) return;
    for (long long row = 0; row < count; ++row) {
        const long long from = load<int>(kept + row);
        if (from != row) store<float>(values + row * width + column, load<float>(values + from * width + column));
    }
}

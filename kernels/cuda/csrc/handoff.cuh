// In a decode step, the launch that makes a linear's input also writes it as that linear reads it, in place of a
// launch of `prepare`. No block sees a whole row, so the work is divided differently:
//
// - The maker stores (value - origin) / unit times the norm's weight, in float16 and in the reader's order. `unit` is a
//   power of two, taken from a bound on the row that is known before any of it is computed, so nothing can overflow.
//   `origin` is 0, or for a layer norm an estimate of the mean.
// - It also stores the sums and the sums of squares of (value - origin) / unit over each part of the row. From these
//   moments the reader finds the norm's mean and factor, and applies them to its results.
//
// The bound is that of Cauchy and Schwarz: the length of the maker's own input times that of its longest row of
// weights. It is too high by some powers of two, of which float16 has 29 before it loses a bit.
#include "reduce.cuh"

// A row's moments are floats: unit, origin, two unused, then `parts` squares and `parts` sums. `parts` is a multiple
// of four, and those that nothing writes are zero.
DEVICE int squares_at(int row, int parts) { return row * (4 + 2 * parts) + 4; }

DEVICE void write_unit(float* moments, int parts, int row, float unit, float origin) {
    store<float4>(moments + squares_at(row, parts) - 4, {unit, origin, 0, 0});
}

struct Moments {
    float unit, origin, squares, sum;
};

// Four neighbouring lanes add up one row. The whole warp must call it.
DEVICE Moments read_moments(const float* moments, int parts, int row, bool with_sum) {
    const float* from = moments + squares_at(row, parts);
    const float2 header = load<float2>(from - 4);
    float squares = 0, sum = 0;
#pragma unroll 1
    for (int first = threadIdx.x % 4 * 4; first < parts; first += 64) {
        float4 a[4], b[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int part = first + 16 * i;
            a[i] = part < parts ? load<float4>(from + part) : float4{};
            b[i] = part < parts && with_sum ? load<float4>(from + parts + part) : float4{};
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            squares += a[i].x + a[i].y + a[i].z + a[i].w;
            sum += b[i].x + b[i].y + b[i].z + b[i].w;
        }
    }
#pragma unroll
    for (int lanes = 1; lanes < 4; lanes *= 2) squares += shuffle_xor(squares, lanes), sum += shuffle_xor(sum, lanes);
    return {header.x, header.y, squares, sum};
}

// The exponent of the unit in which a magnitude is just under 2^15.
DEVICE int unit_exponent(float peak) { return max(-100, min(100, (__float_as_int(peak) >> 23 & 0xFF) - 127 - 14)); }

DEVICE float power_of_two(int exponent) { return __int_as_float((127 + exponent) << 23); }

// Where a launch leaves its result for the next linear. With null `next_moments` it leaves nothing, and with null
// `next_halves` the moments alone. `next_places` is the place of each column, or null if they are in order.
#define NEXT_PARAMETERS \
    float *next_moments, int next_parts, unsigned short *next_halves, int next_stride, const int *next_places
#define NEXT_ARGUMENTS next_moments, next_parts, next_halves, next_stride, next_places

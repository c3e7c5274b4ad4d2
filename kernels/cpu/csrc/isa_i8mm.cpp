// Arm's i8mm: Graviton 3, Neoverse N2 and later. It takes the sums of many rows, and the rest is NEON.
// Apple's cores have it too, but it multiplies no faster there than the dot product does.
#include "isa.h"

#if defined(__aarch64__) && defined(__linux__) && \
    (defined(__clang__) ? __clang_major__ >= 16 : __GNUC__ >= 10)
#include <arm_neon.h>
#include <sys/auxv.h>

#ifdef __clang__
BEGIN_TARGET("i8mm")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod+i8mm")
#endif
namespace halfbyte::i8mm {
namespace {

#include "primitives/neon.h"

// Multiplies `Lines` lines of a block by 8 rows. smmla takes 8 inputs of 2 rows and of 2 outputs.
template <int Lines>
class Multiplier {
  public:
    static constexpr int kRows = 8;

    HALFBYTE_INLINE void hold(const Ints (&lines)[kPanelVectors][kBlock / 4], int first_line) {
        UNROLLED_FOR (int v = 0; v < kPanelVectors; ++v)
            UNROLLED_FOR (int step = 0; step < kSteps; ++step) {
                const Ints* two = lines[v] + first_line + 2 * step;
                codes_[v][step][0] = int8x16_t(vzip1q_s32(two[0], two[1]));
                codes_[v][step][1] = int8x16_t(vzip2q_s32(two[0], two[1]));
            }
    }

    HALFBYTE_INLINE void multiply(const int8_t* inputs, size_t stride, int32_t (*sums)[kPanel]) const {
        int8x16_t x[kRows / 2][kSteps];
        UNROLLED_FOR (int pair = 0; pair < kRows / 2; ++pair, inputs += 2 * stride)
            UNROLLED_FOR (int step = 0; step < kSteps; ++step)
                x[pair][step] = vcombine_s8(vld1_s8(inputs + 8 * step), vld1_s8(inputs + stride + 8 * step));
        _Pragma("GCC unroll 1") for (int v = 0; v < kPanelVectors; ++v)
            UNROLLED_FOR (int pair = 0; pair < kRows / 2; ++pair) {
            Ints low{}, high{};  // each is two outputs of the first row, then of the second
            UNROLLED_FOR (int step = 0; step < kSteps; ++step) {
                low = vmmlaq_s32(low, x[pair][step], codes_[v][step][0]);
                high = vmmlaq_s32(high, x[pair][step], codes_[v][step][1]);
            }
            store(sums[2 * pair] + v * kLanes, vzip1q_s64(int64x2_t(low), int64x2_t(high)));
            store(sums[2 * pair + 1] + v * kLanes, vzip2q_s64(int64x2_t(low), int64x2_t(high)));
        }
    }

  private:
    static constexpr int kSteps = Lines / 2;

    int8x16_t codes_[kPanelVectors][kSteps][2];
};

#include "vector/matrix_unit.h"

}  // namespace
}  // namespace halfbyte::i8mm
END_TARGET

const halfbyte::Kernels* halfbyte::i8mm_kernels() {
    constexpr unsigned long has_i8mm = 1 << 13;  // HWCAP2_I8MM
    const Kernels* base = neon_kernels();
    if (!base || !(getauxval(AT_HWCAP2) & has_i8mm)) return nullptr;
    static const Kernels kernels = base->with_unit("i8mm", i8mm::kUnit);
    return &kernels;
}
#else
const halfbyte::Kernels* halfbyte::i8mm_kernels() { return nullptr; }
#endif

// AMX: Intel Xeons since Sapphire Rapids. It takes the sums of many rows, and the rest is AVX-512 with VNNI.
#include "isa.h"

#if defined(__x86_64__) && defined(__linux__) && !defined(HALFBYTE_OLD_TOOLS)  // see setup.py
#include <sys/syscall.h>
#include <unistd.h>

#include "primitives/x86.h"

BEGIN_X86("avx512f,avx512bw,avx512vl,avx512dq,amx-tile,amx-int8,fma,f16c,prfchw")
namespace halfbyte::amx {
namespace {

#include "primitives/avx512.h"

// Multiplies `Lines` lines of a block by 16 rows. Tiles 6 and 7 are the codes. The others are two sets of
// inputs and their sums, which take turns, since a tile is not renamed.
template <int Lines>
class Multiplier {
  public:
    static constexpr int kRows = 16;

    Multiplier() {
        struct alignas(64) {
            uint8_t palette = 1, reserved[15] = {};
            uint16_t row_bytes[16] = {64, 64, 64, 64, 4 * Lines, 4 * Lines, 64, 64};
            uint8_t rows[16] = {kRows, kRows, kRows, kRows, kRows, kRows, Lines, Lines};
        } shapes;
        publish(&shapes);
        _tile_loadconfig(&shapes);
    }
    ~Multiplier() { _tile_release(); }

    HALFBYTE_INLINE void hold(const Ints (&lines)[kPanelVectors][kBlock / 4], int first_line) {
        publish(lines);
        _tile_loadd(6, &lines[0][first_line], sizeof(Ints));
        _tile_loadd(7, &lines[1][first_line], sizeof(Ints));
    }

    // A tile's number has to be a literal.
#define MULTIPLY(low, high, x)                  \
    _tile_loadd(x, inputs, stride);             \
    _tile_zero(low);                            \
    _tile_zero(high);                           \
    _tile_dpbsud(low, x, 6);                    \
    _tile_dpbsud(high, x, 7);                   \
    _tile_stored(low, sums[0], sizeof sums[0]); \
    _tile_stored(high, sums[0] + kLanes, sizeof sums[0])

    HALFBYTE_INLINE void multiply(const int8_t* inputs, size_t stride, int32_t (*sums)[kPanel]) {
        if ((turn_ = !turn_)) {
            MULTIPLY(0, 1, 4);
        } else {
            MULTIPLY(2, 3, 5);
        }
    }

  private:
    // GCC does not know that a tile's load reads memory.
    static HALFBYTE_INLINE void publish(const void* data) { asm volatile("" : : "r"(data) : "memory"); }

    bool turn_ = false;
};

#include "vector/matrix_unit.h"

}  // namespace
}  // namespace halfbyte::amx
END_X86

const halfbyte::Kernels* halfbyte::amx_kernels() {
    constexpr int request_permission = 0x1023, tile_data = 18;  // ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA
    const Kernels* base = avx512_kernels();
    const bool supported = (x86::extended_features(0).edx >> 24 & 3) == 3 &&
                           syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
    if (!base || !(supported || x86::kEmulated)) return nullptr;
    static const Kernels kernels = base->with_unit("amx", amx::kUnit);
    return &kernels;
}
#else
const halfbyte::Kernels* halfbyte::amx_kernels() { return nullptr; }
#endif

// Many rows times a panel of codes, where a matrix instruction takes the integer sums. Those are exact, and
// the floats are then added as the vector kernels add them, so a row's result is the same with or without it.
//
// The file that includes this provides the primitives other than products, and a class Multiplier<Lines>:
//
//   kRows      of inputs in one multiplication
//   hold       takes `Lines` lines of an unpacked block
//   multiply   writes sums[kRows][32], of those lines times the rows' inputs

// Only some of the vector kernels are used here, and none that calls this.
#pragma GCC diagnostic ignored "-Wunused-function"
HALFBYTE_INLINE Ints dot_bytes(Ints, Ints, Ints) { __builtin_trap(); }

#include "../primitives/long_sums.h"
#include "products.h"

template <int Parts>
class BlockSums {
  public:
    // Calls add(row) for each row, once its sums are there. Earlier rows are added beside the next
    // multiplication.
    template <class Inputs, class Add>
    HALFBYTE_INLINE void for_each_row(const UnpackedBlock& block, const Inputs* x, int rows, const Add& add) {
        int added = 0;
        UNROLLED_FOR (int part = 0; part < Parts; ++part) {
            multiplier_.hold(block.lines, part * kLines);
            for (int done = 0; done < rows; done += kRows) {
                const int first = std::min(done, rows - kRows);  // the last rows overlap those before
                multiplier_.multiply(x[first].codes + part * 4 * kLines, sizeof(Inputs), sums_[part] + first);
                if (part == Parts - 1)
                    for (; added < first; ++added) add(added);
            }
        }
        for (; added < rows; ++added) add(added);
    }

    HALFBYTE_INLINE Ints at(int part, int row, int vector) const {
        return load<Ints>(sums_[part][row] + vector * kLanes);
    }

  private:
    static constexpr int kLines = kBlockLines / Parts, kRows = Multiplier<kLines>::kRows;

    Multiplier<kLines> multiplier_;
    alignas(kCacheLine) int32_t sums_[Parts][kMostTileRows][kPanel];
};

template <Sums Kind, bool Offsets>
struct UnitTableProducts {
    using Table = TableProducts<Kind, Offsets>;

    static void run(const Matrix& matrix, int panel, const RowTile& tile, float* totals) {
        BlockSums<Table::kParts> block_sums;
        const auto add_block = [&](const UnpackedBlock& block, const TableInputs* x, const Levels& levels,
                                   int group) {
            typename Table::Factors factors[kPanelVectors];
            UNROLLED_FOR (int v = 0; v < kPanelVectors; ++v) factors[v].read(levels, group, v * kLanes);
            block_sums.for_each_row(block, x, tile.rows, [&](int row) {
                Ints sums[kPanelVectors][Table::kParts];
                UNROLLED_FOR (int v = 0; v < kPanelVectors; ++v)
                    UNROLLED_FOR (int part = 0; part < Table::kParts; ++part)
                        sums[v][part] = block_sums.at(part, row, v) +
                                        Table::template first_sum<kPanelVectors>(x[row], part);
                Table::add_sums(sums, x[row], factors, totals + row * kPanel);
            });
        };
        Table::for_each_block(matrix, panel, tile, totals, add_block);
    }
};

void multiply_on_unit(const Matrix& matrix, int panel, const RowTile& tile, void* scratch, float* totals) {
    if (matrix.coding == Coding::table)
        return for_table<UnitTableProducts>(matrix)(matrix, panel, tile, totals);
    start_totals(matrix, panel, tile, static_cast<float*>(scratch), totals);
    const auto unpack = for_reader<UnpackBlock>(matrix);
    const auto* x = static_cast<const InputBlock*>(tile.blocks);
    const GroupHeader* header = matrix.panel_headers(panel);
    const uint8_t* codes = matrix.panel(panel);
    BlockSums<1> block_sums;
    UnpackedBlock block;
    for (int blocks : matrix.group_blocks) {
        Floats scales[kPanelVectors];
        UNROLLED_FOR (int v = 0; v < kPanelVectors; ++v) scales[v] = load_halves(header->scales + v * kLanes);
        for (; blocks > 0; --blocks, codes += matrix.block_stride, x += tile.rows) {
            unpack(matrix, codes, uintptr_t(codes) + 2 * kPrefetchBytes, block);
            block_sums.for_each_row(block, x, tile.rows, [&](int row) {
                const Floats step = splat(x[row].step);
                UNROLLED_FOR (int v = 0; v < kPanelVectors; ++v) {
                    float* total = totals + row * kPanel + v * kLanes;
                    store(total, multiply_add(to_floats(block_sums.at(0, row, v)) * step, scales[v],
                                              load<Floats>(total)));
                }
            });
        }
        ++header;
    }
}

constexpr MatrixUnit kUnit{Multiplier<kBlockLines>::kRows, multiply_on_unit};

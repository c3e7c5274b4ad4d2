// Unpacks a block's codes into bytes.

constexpr int kBlockLines = kBlock / 4;  // multiplications of four inputs

// Unpacks blocks whose codes have `Bits` bits, as pieces_of lays them out.
template <int Bits, bool LookedUp>
class CodeReader {
  public:
    HALFBYTE_INLINE explicit CodeReader(const Matrix& matrix)
        : plane_stride_(matrix.plane_stride), half_stride_(matrix.half_stride) {
        if constexpr (LookedUp) {
            UNROLLED_FOR (int lane = 0; lane < kLanes; ++lane)
                table_[lane] = load<int32_t>(matrix.table.bytes + lane % 4 * 4);
            table_ = without_bias(table_);
        }
    }

    // The bytes of one vector of outputs, four inputs to each of the block's lines.
    HALFBYTE_INLINE void unpack(const uint8_t* block, int column, Ints (&lines)[kBlockLines]) const {
        Words stored[Bits];
        UNROLLED_FOR (int line = 0; line < Bits; ++line)
            stored[line] = pinned(load<Words>(block + offset(line, column)));
        unpack_from<0>(stored, lines);
    }

    // Fetches the share of a block that falls to a vector of outputs, since a burst of fetches would wait for
    // free buffers.
    HALFBYTE_INLINE void fetch(uintptr_t block, int column) const {
        const int within = column % kHalfPanel;
        for (int line = within * Bits / kHalfPanel; line < (within + kLanes) * Bits / kHalfPanel; ++line)
            prefetch(block + offset(line, column - within));
    }

  private:
    static constexpr int kPlaneLines = plane_lines(Bits);

    HALFBYTE_INLINE size_t offset(int line, int column) const {
        return line / kPlaneLines * plane_stride_ + line % kPlaneLines * kLineBytes +
               column / kHalfPanel * (Bits > 4 ? kLineBytes / 2 : half_stride_) + column % kHalfPanel * 4;
    }

    static HALFBYTE_INLINE Ints without_bias(Ints bytes) {
        return kByteBias ? Ints(Words(bytes) ^ 0x80808080) : bytes;
    }

    template <int Quad>
    HALFBYTE_INLINE void unpack_from(const Words (&stored)[Bits], Ints (&lines)[kBlockLines]) const {
        constexpr Pieces from = pieces_of(Bits, Quad);
        Words codes{};
        UNROLLED_FOR (int i = 0; i < from.count; ++i) {
            const Piece piece = from.pieces[i];
            const uint32_t mask = (((1u << piece.count) - 1) << piece.first_bit) * 0x01010101u;
            codes |= stored[piece.line] >> (piece.shift - piece.first_bit) & mask;
        }
        if constexpr (LookedUp)
            lines[Quad] = look_up_bytes(table_, Ints(codes));
        else
            lines[Quad] = Bits == 8 ? without_bias(Ints(codes)) : Ints(codes);
        if constexpr (Quad + 1 < kBlockLines) unpack_from<Quad + 1>(stored, lines);
    }

    size_t plane_stride_, half_stride_;
    Ints table_{};  // 16 bytes, over and over
};

// Gives Function<the matrix's CodeReader>::run.
template <template <class> class Function>
HALFBYTE_INLINE auto for_reader(const Matrix& matrix) {
    if (matrix.table.looked_up)
        return matrix.bits == 2 ? Function<CodeReader<2, true>>::run : Function<CodeReader<4, true>>::run;
    switch (matrix.bits) {
        case 2: return Function<CodeReader<2, false>>::run;
        case 3: return Function<CodeReader<3, false>>::run;
        case 4: return Function<CodeReader<4, false>>::run;
        case 5: return Function<CodeReader<5, false>>::run;
        case 6: return Function<CodeReader<6, false>>::run;
        default: return Function<CodeReader<8, false>>::run;
    }
}

// One block of a panel as bytes: [vector of outputs][line].
struct UnpackedBlock {
    Ints lines[kPanelVectors][kBlockLines];
};

// It also fetches the block at `ahead`.
template <class Reader>
struct UnpackBlock {
    static void run(const Matrix& matrix, const uint8_t* block, uintptr_t ahead, UnpackedBlock& unpacked) {
        const Reader reader(matrix);
        COLUMNS_FOR (int v = 0; v < kPanelVectors; ++v) {
            reader.fetch(ahead, v * kLanes);
            reader.unpack(block, v * kLanes, unpacked.lines[v]);
        }
    }
};

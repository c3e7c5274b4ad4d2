// Rearranges the bits of fixed-size records, by a list that bit_moves.py compiles and explains.
#pragma once

#include "types.h"

namespace halfbyte {

struct BitMove {
    uint32_t word;  // one of the record's, or after them one that an earlier step made
    int32_t shift;  // leftwards
    uint32_t mask;  // applied after the shift
};

// Makes one word: `flips`, xor its moves, and then what a table has at that index, if it has a table.
struct BitStep {
    uint32_t flips, moves;
    uint32_t table_start, table_size;  // the size is a power of two, or 0
};

// An array [records of a row][values][columns]. The last steps make the outputs' values, in order.
struct BitOutput {
    uint8_t* data;
    int value_bytes;  // 1, 2 or 4
    int values;
};

struct BitMoves {
    int record_bytes;
    std::vector<BitStep> steps;
    std::vector<BitMove> moves;
    std::vector<uint32_t> tables;

    size_t record_words() const { return ceil_div(record_bytes, 4); }
};

// [rows][records][record bytes], whose row r goes to column `first_column + r` of each output.
struct RecordRows {
    const uint8_t* data;
    size_t rows, records, first_column, columns;
};

// Throws std::invalid_argument if the list would read outside its words or its tables.
void check_bit_moves(const BitMoves& list, const std::vector<BitOutput>& outputs);

void run_bit_moves(const BitMoves& list, const RecordRows& source, const std::vector<BitOutput>& outputs);

}  // namespace halfbyte

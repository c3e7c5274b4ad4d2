// The products of experts with a table, of any form. Needs ROWS, PLAIN and BLOCKS (to a multiprocessor).
#include "experts/job.cuh"
#include "table_stage.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS) expert_table_product(MATRIX_PARAMETERS, JOB_PARAMETERS) {
    const Matrix matrix = MATRIX;
    const auto copy_weights = [&](char* slot, int stage) {
        copy_bytes(slot + kCodesAt, matrix.codes_of(stage), code_bytes);
        copy_bytes(slot + kCodesAt + code_bytes, matrix.floats_of(stage), float_bytes);
        copy_bytes(slot + kCodesAt + code_bytes + float_bytes, matrix.bytes_of(stage), byte_bytes);
    };
    const auto multiply_slot = [&](auto& sums, const char* slot) { multiply_stage(sums, matrix, slot); };
    run_job(copy_weights, multiply_slot, 0, kCodesAt + code_bytes + float_bytes + byte_bytes, JOB_ARGUMENTS);
}

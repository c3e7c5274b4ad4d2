// The products of experts with zero-points, or in float16. Needs BITS, ROWS, PLAIN and BLOCKS (to a multiprocessor).
#include "experts/job.cuh"
#include "mma_stage.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS)
    expert_product(const char* codes, const char* groups, int spans, JOB_PARAMETERS) {
    const auto copy_weights = [=](char* slot, long long stage) {
        copy_bytes(slot, codes + stage * kStageCodeBytes, kStageCodeBytes);
        copy_bytes(slot + kGroupsAt, groups + stage * spans * kSpanBytes, spans * kSpanBytes);
    };
    const auto multiply_slot = [=](auto& sums, const char* slot) { multiply_stage(sums, slot, spans); };
    run_job(copy_weights, multiply_slot, kRowsAt, kSlotBytes, JOB_ARGUMENTS);
}

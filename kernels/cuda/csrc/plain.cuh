// Copies to shared memory and products on tensor cores, on any card. PLAIN is 1 for sm_75, which has no async
// copies and only the shorter mma.
#include "ptx.cuh"

#if PLAIN
DEVICE void copy_chunk(void* to, const void* from) { store<uint4>(to, load<uint4>(from)); }
DEVICE void await_chunks() {}
DEVICE void multiply(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    mma_k8(c, a[0], a[1], b0);
    mma_k8(c, a[2], a[3], b1);
}
#else
DEVICE void copy_chunk(void* to, const void* from) { copy_async(to, from); }
DEVICE void await_chunks() {
    commit_copies();
    wait_for_copies<0>();
}
DEVICE void multiply(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { mma(c, a, b0, b1); }
#endif

// Every memory access and PTX instruction that the kernels use. The tests replace this file, and no other,
// with a host emulation; so a kernel never dereferences a pointer itself.
//
// No CUDA header is included, which keeps compiling short. Two float16 values travel as one `unsigned`, called
// a pair, with the first in the low bits.
#ifndef HALFBYTE_PTX
#define HALFBYTE_PTX

#define DEVICE __device__ __forceinline__

DEVICE char* shared_memory() {
    extern __shared__ uint4 dynamic_shared[];
    return reinterpret_cast<char*>(dynamic_shared);
}

// Global or shared memory, aligned to sizeof(T).
template <class T>
DEVICE T load(const void* from) {
    return *static_cast<const T*>(from);
}

template <class T>
DEVICE void store(void* to, T value) {
    *static_cast<T*>(to) = value;
}

// Reads what another block of this launch wrote. L1 is not coherent between multiprocessors, so it is bypassed.
DEVICE float4 load_from_l2(const float* from) { return __ldcg(reinterpret_cast<const float4*>(from)); }

DEVICE int atomic_increment(int* counter) { return atomicAdd(counter, 1); }

// The same for a counter that only hands out places. It publishes nothing within its launch, so it needs no fence.
DEVICE int take_place(int* count) { return atomicAdd(count, 1); }

DEVICE float shuffle_xor(float value, int lanes) { return __shfl_xor_sync(0xFFFFFFFF, value, lanes); }

// (value & mask) | bits, in one instruction. The table is that expression on 0xF0, 0xCC and 0xAA.
DEVICE unsigned and_or(unsigned value, unsigned mask, unsigned bits) {
    unsigned result;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
    return result;
}

// Nibble i of `selector` picks the result's byte i: 0 to 3 from `low`, 4 to 7 from `high`.
DEVICE unsigned pick_bytes(unsigned low, unsigned high, unsigned selector) {
    return __byte_perm(low, high, selector);
}

// The same, without the instruction that clears each nibble's top bit. A set one spreads the sign of the picked byte.
DEVICE unsigned permute_bytes(unsigned low, unsigned high, unsigned selector) {
    unsigned result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
    return result;
}

// One half of a pair, twice. Arithmetic on pairs can read an operand that way, so it takes no instruction or register.
DEVICE unsigned pair_repeat(unsigned pair, bool second) {
    unsigned firsts, seconds;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; mov.b32 %0, {low, low}; mov.b32 %1, {high, high}; }"
        : "=r"(firsts), "=r"(seconds)
        : "r"(pair));
    return second ? seconds : firsts;
}

DEVICE unsigned pair_subtract(unsigned a, unsigned b) {
    unsigned result;
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

DEVICE unsigned pair_multiply(unsigned a, unsigned b) {
    unsigned result;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

DEVICE unsigned pair_fma(unsigned a, unsigned b, unsigned c) {
    unsigned result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

DEVICE float half_to_float(unsigned short half) {
    float result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(half));
    return result;
}

DEVICE unsigned short float_to_half(float value) {
    unsigned short result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(value));
    return result;
}

DEVICE float2 pair_to_floats(unsigned pair) {
    float2 result;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(result.x), "=f"(result.y)
        : "r"(pair));
    return result;
}

DEVICE unsigned floats_to_pair(float low, float high) {
    unsigned result;
    asm("{ .reg .b16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high}; }"
        : "=r"(result)
        : "f"(low), "f"(high));
    return result;
}

DEVICE unsigned shared_address(const void* pointer) { return unsigned(__cvta_generic_to_shared(pointer)); }

// Four 8 x 8 float16 matrices. Lane l gives the address of row l % 8 of matrix l / 8, and from each matrix
// receives pair l % 4 of row l / 4.
DEVICE void load_matrices(unsigned (&pairs)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// The same addresses, but from each matrix lane l receives column l / 4 of rows 2 (l % 4) and 2 (l % 4) + 1.
DEVICE void load_matrices_transposed(unsigned (&pairs)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// C[16, 8] += A[16, 8] B[8, 8] across a warp: the first half of `mma` below, and all that sm_75 has.
DEVICE void mma_k8(float (&c)[4], unsigned a0, unsigned a1, unsigned b) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a0), "r"(a1), "r"(b));
}

#if __CUDA_ARCH__ >= 800

// Starts copying 16 bytes from global to shared memory, past the registers and L1.
DEVICE void copy_async(void* to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// Closes a group of this thread's copies. An empty group counts too.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's newest PENDING groups. Other threads see the data only after a barrier.
template <int PENDING>
DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// C[16, 8] += A[16, 16] B[16, 8] across a warp. With g = lane / 4 and t = lane % 4, a lane holds
//   a: A[g, 2t..], A[g + 8, 2t..], A[g, 2t + 8..], A[g + 8, 2t + 8..]
//   b: B[2t.., g], B[2t + 8.., g]
//   c: C[g, 2t], C[g, 2t + 1], C[g + 8, 2t], C[g + 8, 2t + 1]
DEVICE void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#endif
#endif

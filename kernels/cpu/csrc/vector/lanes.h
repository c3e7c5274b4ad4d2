// Vectors of kLanes 32-bit lanes, with the compiler's own arithmetic operators.
//
// Each isa_*.cpp includes this inside its namespace, defines the few primitives that need intrinsics,
// and then includes kernels.h. So the kernels are written once and compiled for every instruction set.

#define HALFBYTE_INLINE inline __attribute__((always_inline))
#ifndef UNROLLED_FOR  // test builds make it a plain loop, to compile quickly
#define UNROLLED_FOR _Pragma("GCC unroll 32") for
#endif
#ifndef COLUMNS_FOR  // over a panel, where each pass has so much code that a compact build may keep the loop
#define COLUMNS_FOR UNROLLED_FOR
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));

constexpr int kPanelVectors = kPanel / kLanes;

template <class Value>
HALFBYTE_INLINE Value load(const void* from) {
    Value value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class Value>
HALFBYTE_INLINE void store(void* to, Value value) {
    std::memcpy(to, &value, sizeof value);
}

// The first `count` floats of a vector, or all of it. The rest load as zeros.
HALFBYTE_INLINE Floats load_some(const float* from, int count) {
    if (count >= kLanes) return load<Floats>(from);
    float values[kLanes] = {};
    std::memcpy(values, from, count * sizeof(float));
    return load<Floats>(values);
}

HALFBYTE_INLINE void store_some(float* to, Floats values, int count) {
    if (count >= kLanes) return store(to, values);
    float copy[kLanes];
    store(copy, values);
    std::memcpy(to, copy, count * sizeof(float));
}

HALFBYTE_INLINE void prefetch(uintptr_t address) {
    __builtin_prefetch(reinterpret_cast<const void*>(address));
}

HALFBYTE_INLINE Floats splat(float value) { return value - Floats{}; }
HALFBYTE_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
HALFBYTE_INLINE Floats absolute(Floats values) { return Floats(Ints(values) & 0x7FFFFFFF); }
HALFBYTE_INLINE Floats select(Ints mask, Floats yes, Floats no) {
    return Floats((mask & Ints(yes)) | (~mask & Ints(no)));
}

template <int Distance>
HALFBYTE_INLINE Floats swap_lanes(Floats values) {
    Floats swapped;
    UNROLLED_FOR (int lane = 0; lane < kLanes; ++lane) swapped[lane] = values[(lane ^ Distance) % kLanes];
    return swapped;
}

// Keeps a value in a register, and keeps the compiler from reassociating the integer sum that made it,
// which would hold every product at once and spill.
template <class Vector>
HALFBYTE_INLINE Vector pinned(Vector value) {
#if defined(HALFBYTE_EMULATE_X86)
#elif defined(__x86_64__)
    asm("" : "+v"(value));
#elif defined(__aarch64__)
    asm volatile("" : "+w"(value));  // or GCC moves all loads to the front
#endif
    return value;
}

// Keeps the compiler from sharing what was loaded through a pointer before, which would spill.
template <class Value>
HALFBYTE_INLINE void hide(Value*& pointer) {
    asm volatile("" : "+r"(pointer));
}

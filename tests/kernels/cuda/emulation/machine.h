// What an emulated kernel (cuda.h) and the machine that runs it (machine.cpp) share.
#pragma once

struct Dim {
    unsigned x, y, z;
};

struct Place {
    Dim thread, block, block_size, grid_size;
};

enum Collective { kShuffle, kLoadMatrices, kLoadTransposed, kMma, kMmaK8 };

// A kernel's pointers are not host addresses: each is its region's number in the high bits and an offset, so that
// every access is checked against the very tensor that its pointer came from, and a plain dereference crashes.
constexpr int kRegionShift = 48;
constexpr unsigned long long kRegionStart = 1ull << 40;
constexpr int kSharedRegion = 1;

namespace machine {

extern Place place;

// The host address of `size` bytes, once they are known to be in bounds, aligned and free of races.
void* reach(const void* pointer, int size, bool writes);
void* reach_past_l1(const void* pointer, int size);
int increment(int* counter);
void fence();
void barrier();
// Waits for the whole warp. `words` holds this lane's operands before, and its results after.
void collective(Collective kind, unsigned (&words)[10]);
void copy_async(void* to, const void* from);
void commit_copies();
void wait_for_copies(int pending);

}  // namespace machine

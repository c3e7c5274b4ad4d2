// Runs a launch on the CPU: one block at a time, each thread a fiber.
//
// A warp runs as far ahead as barriers allow, so a missing barrier shows. Shared memory starts as NaNs, and each of
// its words remembers who used it since the last barrier, which finds races that this order of threads would hide.
#include "machine.h"

#include <setjmp.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

namespace machine {

Place place;

namespace {

constexpr int kStackBytes = 64 << 10;
constexpr int kNobody = -1, kSeveral = -2;

struct Region {
    char* start;
    int64_t size;
};

struct Copy {
    void* to;
    char bytes[16];
    int group;
};

enum State { kRunning, kInCollective, kAtBarrier, kDone };

struct Fiber {
    jmp_buf context;
    State state;
    Collective kind;
    unsigned* words;
    std::vector<Copy> copies;
    int groups;
    bool unfenced;  // it has written global memory since its last fence
};

struct Use {
    int64_t epoch;
    int writer, reader;
};

Fiber fibers[1024];
int started_fibers;
jmp_buf scheduler, failure;
char message[300];
void (*kernel)(const uint64_t*);
const uint64_t* arguments;
std::vector<Region> regions;
std::vector<Use> uses;
int64_t epoch;  // barriers so far

[[noreturn]] void fail(const char* what, const void* pointer = nullptr) {
    const uint64_t bits = uint64_t(pointer);
    int length = snprintf(message, sizeof message, "%s in thread %u of block (%u, %u, %u)", what, place.thread.x,
                          place.block.x, place.block.y, place.block.z);
    if (pointer)
        snprintf(message + length, sizeof message - length, ", at byte %lld of region %d",
                 (long long)(bits % (1ull << kRegionShift) - kRegionStart), int(bits >> kRegionShift));
    _longjmp(failure, 1);
}

Fiber& self() { return fibers[place.thread.x]; }

// swapcontext makes a system call, so it only starts a fiber.
void pause(State state) {
    self().state = state;
    if (!_setjmp(self().context)) _longjmp(scheduler, 1);
}

void fiber_main() {
    for (;;) {
        pause(kDone);
        kernel(arguments);
        if (!self().copies.empty()) fail("an async copy was never waited for");
    }
}

void start_fiber(int thread) {
    static char* stacks = static_cast<char*>(malloc(1024 * size_t(kStackBytes + 256)));
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {};
    context.uc_stack.ss_sp = stacks + thread * size_t(kStackBytes + 256);
    context.uc_stack.ss_size = kStackBytes;
    makecontext(&context, fiber_main, 0);
    place.thread.x = thread;
    if (!_setjmp(scheduler)) setcontext(&context);
}

__attribute__((noinline)) void resume(int thread) {
    place.thread.x = thread;
    if (!_setjmp(scheduler)) _longjmp(fibers[thread].context, 1);
}

float half_of(unsigned pair, int i) { return __builtin_bit_cast(_Float16, uint16_t(pair >> 16 * i)); }

// "Matrix Fragments for mma.m16n8k16 with floating point type": element i of each operand, for each lane.
// Those for m16n8k8 are the first half of A's elements and of B's.
void multiply(Fiber* lanes, int depth) {
    float a[16][16], b[16][8], d[16][8] = {};
    for (int lane = 0; lane < 32; ++lane) {
        const unsigned* words = lanes[lane].words;
        const int group = lane >> 2, in_group = lane % 4;
        for (int i = 0; i < 8; ++i) {
            const int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
            a[row][in_group * 2 + (i & 1) + (i >= 4 ? 8 : 0)] = half_of(words[4 + i / 2], i % 2);
        }
        for (int i = 0; i < 4; ++i)
            b[in_group * 2 + (i & 1) + (i >= 2 ? 8 : 0)][group] = half_of(words[8 + i / 2], i % 2);
    }
    for (int k = 0; k < depth; ++k)
        for (int row = 0; row < 16; ++row)
            for (int column = 0; column < 8; ++column) d[row][column] += a[row][k] * b[k][column];
    for (int lane = 0; lane < 32; ++lane)
        for (int i = 0; i < 4; ++i)
            reinterpret_cast<float*>(lanes[lane].words)[i] += d[(lane >> 2) + (i >= 2 ? 8 : 0)][lane % 4 * 2 + (i & 1)];
}

void exchange(Fiber* lanes) {
    for (int lane = 0; lane < 32; ++lane)
        if (lanes[lane].state != kInCollective || lanes[lane].kind != lanes[0].kind)
            fail("a warp-wide instruction is missing a lane");
    unsigned given[32][4];
    for (int lane = 0; lane < 32; ++lane) {
        memcpy(given[lane], lanes[lane].words, 16);
        lanes[lane].state = kRunning;
    }
    if (lanes[0].kind == kMma || lanes[0].kind == kMmaK8) return multiply(lanes, lanes[0].kind == kMma ? 16 : 8);
    for (int lane = 0; lane < 32; ++lane) {
        if (lanes[0].kind == kShuffle) lanes[lane].words[0] = given[(lane ^ given[lane][1]) % 32][0];
        else if (lanes[0].kind == kLoadTransposed)  // four neighbouring lanes share a column
            for (int m = 0; m < 4; ++m) {
                const auto at = [&](int row) { return given[8 * m + row][lane / 8] >> lane / 4 % 2 * 16 & 0xFFFF; };
                lanes[lane].words[m] = at(lane % 4 * 2) | at(lane % 4 * 2 + 1) << 16;
            }
        else  // lanes 8m to 8m + 7 addressed the rows of matrix m, and four neighbouring lanes share a row
            for (int m = 0; m < 4; ++m) lanes[lane].words[m] = given[8 * m + lane / 4][lane % 4];
    }
}

void run_warp(int warp, bool reversed) {
    for (Fiber* lanes = fibers + 32 * warp;; exchange(lanes)) {
        bool meets = false;
        for (int i = 0; i < 32; ++i) {
            const int lane = reversed ? 31 - i : i;
            if (lanes[lane].state == kRunning) resume(32 * warp + lane);
            meets |= lanes[lane].state == kInCollective;
        }
        if (!meets) return;
    }
}

void run_block(int threads, bool reversed) {
    if (regions[kSharedRegion].size) memset(regions[kSharedRegion].start, 0xFF, regions[kSharedRegion].size);
    for (int thread = 0; thread < threads; ++thread) fibers[thread].unfenced = false;
    for (int waiting = threads; waiting;) {
        if (waiting != threads) fail("a barrier is missing a thread");
        ++epoch;
        for (int thread = 0; thread < threads; ++thread) fibers[thread].state = kRunning;
        for (int i = 0; i < threads / 32; ++i) run_warp(reversed ? threads / 32 - 1 - i : i, reversed);
        waiting = 0;
        for (int thread = 0; thread < threads; ++thread) waiting += fibers[thread].state == kAtBarrier;
    }
}

void note_use(const void* pointer, int64_t offset, int size, bool writes) {
    const int thread = place.thread.x;
    for (int64_t word = offset / 4; word < (offset + size + 3) / 4; ++word) {
        Use& use = uses[word];
        if (use.epoch != epoch) use = {epoch, kNobody, kNobody};
        const bool others_read = use.reader != kNobody && use.reader != thread;
        if ((use.writer != kNobody && use.writer != thread) || (writes && others_read))
            fail("a race on shared memory", pointer);
        if (writes) use.writer = thread;
        else use.reader = others_read ? kSeveral : thread;
    }
}

int region_of(const void* pointer) { return uint64_t(pointer) >> kRegionShift; }

}  // namespace

void* reach(const void* pointer, int size, bool writes) {
    const size_t region = region_of(pointer);
    const int64_t offset = uint64_t(pointer) % (1ull << kRegionShift) - kRegionStart;
    if (!region || region >= regions.size()) fail("a null or wild pointer", pointer);
    // A tensor that is a view need not start on a 16-byte boundary; its pointer keeps that remainder.
    const int64_t skew = uint64_t(regions[region].start) % 16;
    if (offset < skew || offset - skew + size > regions[region].size) fail("an access out of bounds", pointer);
    if (offset % size) fail("a misaligned access", pointer);
    if (region == kSharedRegion) note_use(pointer, offset, size, writes);
    else if (writes) self().unfenced = true;
    return regions[region].start + offset - skew;
}

void* reach_past_l1(const void* pointer, int size) {
    if (region_of(pointer) == kSharedRegion) fail("a global load from shared memory", pointer);
    return reach(pointer, size, false);
}

// The counters publish a block's writes to other blocks, so every thread's writes must have been fenced.
int increment(int* counter) {
    for (unsigned thread = 0; thread < place.block_size.x; ++thread)
        if (fibers[thread].unfenced) fail("writes were published without a fence", counter);
    return (*static_cast<int*>(reach(counter, 4, true)))++;
}

void fence() { self().unfenced = false; }

void barrier() { pause(kAtBarrier); }

void collective(Collective kind, unsigned (&words)[10]) {
    self().kind = kind, self().words = words;
    pause(kInCollective);
}

// The destination is spoilt at once and filled only at the wait: a real copy lands at any time between the two.
void copy_async(void* to, const void* from) {
    if (region_of(to) != kSharedRegion) fail("an async copy to global memory", to);
    Copy copy = {to, {}, self().groups};
    memcpy(copy.bytes, reach_past_l1(from, 16), 16);
    memset(reach(to, 16, true), 0xFF, 16);
    self().copies.push_back(copy);
}

void commit_copies() { ++self().groups; }

void wait_for_copies(int pending) {
    auto& copies = self().copies;
    auto copy = copies.begin();
    for (; copy != copies.end() && copy->group < self().groups - pending; ++copy)
        memcpy(reach(copy->to, 16, true), copy->bytes, 16);
    copies.erase(copies.begin(), copy);
}

// Gives null, or what went wrong. `tensors` are the regions from 2 on.
extern "C" const char* launch(void (*entry)(const uint64_t*), const uint64_t* words, const Region* tensors, int count,
                              const unsigned* grid, int threads, int shared_bytes, int reversed) {
    alignas(16) static char shared[256 << 10];
    kernel = entry, arguments = words;
    regions = {{nullptr, 0}, {shared, shared_bytes}};
    regions.insert(regions.end(), tensors, tensors + count);
    uses.resize(sizeof shared / 4);
    place = {{}, {}, {unsigned(threads), 1, 1}, {grid[0], grid[1], grid[2]}};
    if (_setjmp(failure)) {
        started_fibers = 0;
        for (Fiber& fiber : fibers) fiber.copies.clear();
        return message;
    }
    for (; started_fibers < threads; ++started_fibers) start_fiber(started_fibers);
    const unsigned blocks = grid[0] * grid[1] * grid[2];
    for (unsigned i = 0; i < blocks; ++i) {
        const unsigned block = reversed ? blocks - 1 - i : i;
        place.block = {block % grid[0], block / grid[0] % grid[1], block / grid[0] / grid[1]};
        run_block(threads, reversed);
    }
    return nullptr;
}

}  // namespace machine

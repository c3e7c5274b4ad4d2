#include "pool.h"

#include <algorithm>
#include <chrono>

namespace halfbyte {
namespace {

constexpr int kParts = 4;  // a thread takes one of this many from what is left of a share
constexpr int kSpinsBeforeYield = 1000;
// Longer than the sampling between two steps, since waking a thread costs tens of microseconds.
constexpr std::chrono::milliseconds kIdleBeforeSleep{2};

void relax(int spins) {
    if (spins >= kSpinsBeforeYield) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
}

struct Tasks {
    uint32_t first, end;
};

// Takes a part of what is left of a share; none if nothing is. Consecutive tasks read consecutive weights, so
// a thread that takes several fetches each one's ahead, even from the back of another's share.
Tasks take(std::atomic<uint64_t>& share, bool from_front) {
    uint64_t range = share.load(std::memory_order_relaxed);
    while (uint32_t(range) < range >> 32) {
        const uint32_t first = uint32_t(range), end = range >> 32, count = (end - first - 1) / kParts + 1;
        const uint64_t rest = from_front ? range + count : range - (uint64_t(count) << 32);
        if (share.compare_exchange_weak(range, rest, std::memory_order_acquire, std::memory_order_relaxed))
            return from_front ? Tasks{first, first + count} : Tasks{end - count, end};
    }
    return {};
}

}  // namespace

Pool::Pool(int threads) : shares_(threads) {
    try {
        for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&Pool::serve, this, thread);
    } catch (...) {
        stop();
        throw;
    }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
    {
        std::lock_guard lock(mutex_);
        stopping_ = true;
        ++loops_;
    }
    wake_.notify_all();
    for (std::thread& worker : workers_) worker.join();
}

void Pool::run(int tasks, const void* context, Call call) {
    if (tasks <= 1 || workers_.empty()) {
        for (int task = 0; task < tasks; ++task) call(context, task, 0);
        return;
    }
    context_ = context;
    call_ = call;
    unfinished_.store(tasks, std::memory_order_relaxed);
    const uint64_t count = threads();
    for (uint64_t thread = 0; thread < count; ++thread) {
        const uint64_t first = (tasks * thread + count - 1) / count;
        const uint64_t end = (tasks * (thread + 1) + count - 1) / count;
        shares_[thread].range.store(first | end << 32, std::memory_order_release);
    }
    ++loops_;
    if (sleepers_ > 0) {
        std::lock_guard lock(mutex_);
        wake_.notify_all();
    }
    work(0);
    for (int spins = 0; unfinished_.load(std::memory_order_acquire) > 0; spins += spins < kSpinsBeforeYield)
        relax(spins);
}

// A worker tries the shares 1, 2, 4 and so on after its own: if all tried all, 64 threads would pass 4,000
// cache lines around at the end of each loop. The caller does try all, so no share is left undone.
void Pool::work(int thread) {
    for (int offset = 0; offset < threads(); offset += thread ? std::max(offset, 1) : 1) {
        auto& share = shares_[(thread + offset) % threads()].range;
        int finished = 0;
        for (Tasks tasks; tasks = take(share, offset == 0), tasks.first < tasks.end;)
            for (; tasks.first < tasks.end; ++finished) call_(context_, int(tasks.first++), thread);
        if (finished && unfinished_.fetch_sub(finished, std::memory_order_acq_rel) == finished) return;
    }
}

void Pool::serve(int thread) {
    for (uint64_t seen = loops_; !stopping_; seen = loops_) {
        work(thread);
        wait_for_loop(seen);
    }
}

void Pool::wait_for_loop(uint64_t seen) {
    const auto deadline = std::chrono::steady_clock::now() + kIdleBeforeSleep;
    for (int spins = 0; loops_.load(std::memory_order_acquire) == seen; ++spins) {
        relax(spins);
        if (spins >= kSpinsBeforeYield && std::chrono::steady_clock::now() > deadline) {
            std::unique_lock lock(mutex_);
            ++sleepers_;
            wake_.wait(lock, [&] { return loops_ != seen; });
            --sleepers_;
        }
    }
}

}  // namespace halfbyte

// A thread team for thousands of short parallel loops a second.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace halfbyte {

// A loop ends when its tasks are done, not when every thread has arrived. So a thread that has lost its
// core to another program holds up nothing unless it lost it with tasks in hand.
class Pool {
  public:
    explicit Pool(int threads);
    ~Pool();

    int threads() const { return int(shares_.size()); }

    // Calls body(task, thread) for each task, and body must not throw. Every thread starts on a run of
    // consecutive tasks, then takes others' from the back.
    template <class Body>
    void for_each(int tasks, const Body& body) {
        run(tasks, &body, [](const void* context, int task, int thread) {
            (*static_cast<const Body*>(context))(task, thread);
        });
    }

  private:
    using Call = void (*)(const void*, int, int);
    struct alignas(128) Share {
        std::atomic<uint64_t> range{0};  // the next task in the low half, the end in the high half
    };

    void run(int tasks, const void* context, Call call);
    void work(int thread);
    void serve(int thread);
    void wait_for_loop(uint64_t seen);
    void stop();

    std::vector<Share> shares_;
    std::vector<std::thread> workers_;
    // A thread reads these two only while it holds a task, which keeps their loop from ending.
    alignas(128) const void* context_ = nullptr;
    Call call_ = nullptr;
    std::atomic<uint64_t> loops_{0};
    std::atomic<bool> stopping_{false};
    alignas(128) std::atomic<int> unfinished_{0};
    alignas(128) std::atomic<int> sleepers_{0};
    std::mutex mutex_;
    std::condition_variable wake_;
};

}  // namespace halfbyte

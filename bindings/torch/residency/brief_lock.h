/* A recursive lock that is taken a dozen times for each operator, and that threads hardly ever meet
 * at. Its waiters poll, so it costs one atomic instruction where a mutex costs two. */
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace pageweave {

class BriefLock {
  public:
    void lock() {
        std::thread::id self = std::this_thread::get_id();
        if (owner_.load(std::memory_order_relaxed) != self)
            for (int tries = 0; !try_to_own(self); tries++)
                tries < YIELDS ? std::this_thread::yield() : std::this_thread::sleep_for(NAP);
        depth_++;
    }

    void unlock() {
        if (!--depth_)
            owner_.store(std::thread::id(), std::memory_order_release);
    }

  private:
    static constexpr int YIELDS = 16;
    static constexpr std::chrono::microseconds NAP{20};

    bool try_to_own(std::thread::id self) {
        std::thread::id nobody;
        return owner_.compare_exchange_strong(nobody, self, std::memory_order_acquire);
    }

    std::atomic<std::thread::id> owner_{std::thread::id()};
    int depth_ = 0;
};

} // namespace pageweave

/* With the cache off, as for a memory checker, each block is a driver allocation of its own. */
#pragma once

#include <atomic>
#include <cstddef>

namespace pageweave::uncached {

/* By caching_allocator_enable(False), or for good by PYTORCH_NO_CUDA_MEMORY_CACHING. */
inline std::atomic<bool> by_call{false}, by_variable{false};

inline bool is_wanted() {
    return by_call.load(std::memory_order_relaxed) || by_variable.load(std::memory_order_relaxed);
}

void read_variable();

void *allocate(size_t size);
bool owns(void *pointer);
void release(void *pointer);

} // namespace pageweave::uncached

#include "allocator/uncached.h"

#include <c10/cuda/CUDAException.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <unordered_set>

#include "compat/versions.h"
#include "translate.h"

namespace pageweave::uncached {
namespace {

std::mutex live_lock;
/* Never destroyed: tensors are freed until the very end of the process. */
auto &live = *new std::unordered_set<void *>; /* NOLINT(bugprone-unhandled-exception-at-new) */

} // namespace

void read_variable() {
    const char *value = std::getenv("PYTORCH_NO_CUDA_MEMORY_CACHING");
    if (value && *value && std::strcmp(value, "0") != 0 && !by_variable.exchange(true))
        std::fputs("pageweave: PYTORCH_NO_CUDA_MEMORY_CACHING is set, so each tensor is a driver "
                   "allocation, with no remapping, limit, spilling or overflow\n",
                   stderr);
}

void *allocate(size_t size) {
    if (!size)
        return nullptr;
    void *pointer = nullptr;
    cudaError_t error = cudaMalloc(&pointer, size);
    if (error == cudaErrorMemoryAllocation) {
        cudaGetLastError();
        check(pageweave_empty_cache());
        error = cudaMalloc(&pointer, size);
    }
    C10_CUDA_CHECK(error);
    trace_memory(pointer, true);
    std::lock_guard<std::mutex> guard(live_lock);
    live.insert(pointer);
    return pointer;
}

bool owns(void *pointer) {
    std::lock_guard<std::mutex> guard(live_lock);
    return live.count(pointer);
}

void release(void *pointer) {
    if (!pointer)
        return;
    trace_memory(pointer, false);
    std::unique_lock<std::mutex> guard(live_lock);
    live.erase(pointer);
    guard.unlock();
    C10_CUDA_CHECK(cudaFree(pointer));
}

} // namespace pageweave::uncached

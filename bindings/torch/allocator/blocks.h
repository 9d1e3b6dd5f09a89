/* Allocating and freeing for PyTorch: from the library, or from a pool of PyTorch's own. */
#pragma once

#include <optional>
#include <string>

#include "compat/versions.h"
#include "translate.h"

namespace pageweave {

void *allocate_block(size_t size, c10::DeviceIndex device, cudaStream_t stream, unsigned flags);

/* As AllocatorServices describes them. */
void *allocate_from_heap(size_t size, int device, cudaStream_t stream, unsigned flags);
void *adopt_block(void *pointer);
std::string explain_shortage(std::string error);

/* The one deleter of both kinds, since CUDA graph trees compare deleters. */
void release_block(void *pointer);

/* Nothing for a block of PyTorch's own. */
std::optional<pageweave_block_info> describe(const void *pointer);

/* The library leaves the caller's context alone. But code on the driver's interface counts on a
 * thread's first tensor to make one current, as PyTorch's own cudaMalloc does. */
void make_context_current(c10::DeviceIndex device);

pageweave_device_stats device_stats(c10::DeviceIndex device);
void add_out_of_memory_observer(caching::OutOfMemoryObserver observer);

} // namespace pageweave

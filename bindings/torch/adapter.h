/* What the parts of the adapter offer one another. */
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/core/TensorImpl.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/FunctionRef.h>

#include <cstddef>
#include <string>

#include "pageweave.h"

#define ADAPTER_EXPORT extern "C" __attribute__((visibility("default")))

namespace pageweave {

void install_device_allocator();
void install_host_allocator();
bool is_from_host_pool(const c10::DataPtr &data);

/* Labels the block or the buffer of a tensor on a GPU. It fetches nothing, and takes no pointer. */
ADAPTER_EXPORT void pageweave_adapter_label_one(c10::TensorImpl *tensor, pageweave_kind kind);

using Visitor = c10::function_ref<void(void *memory, pageweave_buffer *buffer)>;

/* What paging is told. Given a storage that is not paged, those with a result return false. */
struct PagingHooks {
    void (*record_stream)(const c10::DataPtr &data, c10::cuda::CUDAStream stream);
    bool (*pointer_taken)(c10::StorageImpl &storage);
    void (*allocated)(void *block, size_t size);
    /* Returns whether the next capture will be given more room. */
    bool (*graph_failed)(c10::DeviceIndex device);
    /* Calls `visit` with the storage's memory and buffer, either of which may be NULL. */
    bool (*inspect)(c10::StorageImpl &storage, Visitor visit);
};

/* What the offload unit asks of the allocator. */
struct AllocatorServices {
    /* Never from a pool of PyTorch's own. Throws, unless the request is optional. */
    void *(*allocate)(size_t size, int device, cudaStream_t stream, unsigned flags);
    /* Reports a block that the library has allocated by itself, and returns it. */
    void *(*adopt)(void *block);
    /* By PyTorch, on any thread. */
    bool (*is_any_stream_captured)();
    /* Calls `action`, outside any capture, once the graph that is being captured on the stream is
     * gone, with all others in its pool. Returns false if PyTorch knows of no such graph. */
    bool (*after_graphs)(cudaStream_t stream, void (*action)(void *), void *argument);
    /* Turns the library's message for this thread's last shortage into the full error. It runs
     * Python, so hold no lock. */
    std::string (*explain_shortage)(std::string error);
    /* Call it once, before any storage is paged. They must last. */
    void (*set_paging)(const PagingHooks *hooks);
    decltype(&pageweave_adapter_label_one) label;
};

ADAPTER_EXPORT const AllocatorServices *pageweave_adapter_services();
const PagingHooks *paging_hooks();

} // namespace pageweave

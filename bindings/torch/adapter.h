/* What the parts of the adapter offer one another. */
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/cuda/CUDAStream.h>

#include <cstddef>

#define ADAPTER_EXPORT extern "C" __attribute__((visibility("default")))

namespace pageweave {

void install_device_allocator();
void install_host_allocator();

ADAPTER_EXPORT void *pageweave_adapter_allocate_optional(size_t size, int device);

/* Never from a pool of PyTorch's own. Throws, unless the request is optional. */
ADAPTER_EXPORT void *pageweave_adapter_allocate(size_t size, int device, cudaStream_t stream,
                                                unsigned flags);

/* How paging is told of its storages. The second returns false for any other. */
struct PagingHooks {
    void (*record_stream)(const c10::DataPtr &data, c10::cuda::CUDAStream stream);
    bool (*pointer_taken)(c10::StorageImpl &storage);
};

/* Call it once, before any storage is paged. They must last. */
ADAPTER_EXPORT void pageweave_adapter_set_paging(const PagingHooks *hooks);
const PagingHooks *paging_hooks();

} // namespace pageweave

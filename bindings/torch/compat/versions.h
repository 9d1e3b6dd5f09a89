/* Every difference between releases of PyTorch. The build defines TORCH_MINOR, and the macros
 * SINCE_2_5 and so on, each of which keeps its text only from the release that it names. */
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>

#if TORCH_MINOR >= 11
#define ONLY_2_6_AND_2_7(...)
#define POOL_ALLOCATOR std::shared_ptr<caching::CUDAAllocator>
#elif TORCH_MINOR == 6 || TORCH_MINOR == 7
#define ONLY_2_6_AND_2_7(...) __VA_ARGS__
#else
#define ONLY_2_6_AND_2_7(...)
#define POOL_ALLOCATOR caching::CUDAAllocator *
#endif

/* Before this, the pinned allocator can only be replaced by patching. */
#define HAS_HOST_ALLOCATOR_API (TORCH_MINOR >= 8)

#define ALLOCATOR_MAKES_IPC_HANDLES (TORCH_MINOR >= 5)

/* Before this, only copy-on-write storages notice that their pointer is taken. */
#define HAS_MATERIALIZER_API (TORCH_MINOR >= 13)
#define MATERIALIZE_SYMBOL "_ZN3c104impl3cow23materialize_cow_storageERNS_11StorageImplE"

/* The oldest layout of an expandable segment's handle that this version reads. */
#define IPC_HANDLE_VERSION (TORCH_MINOR >= 13 ? 3 : 1)

namespace pageweave {

namespace caching = c10::cuda::CUDACachingAllocator;

#if TORCH_MINOR >= 9
using PoolId = c10::MempoolId_t;
#else
using PoolId = c10::cuda::MempoolId_t;
#endif

using DeviceStats = decltype(caching::getDeviceStats(0));

#if TORCH_MINOR >= 10
#define HOST_STATS(stats)                                                                          \
    (stats).active_requests, (stats).active_bytes, (stats).allocations, (stats).allocated_bytes
#else
#define HOST_STATS(stats)                                                                          \
    (stats).allocation, (stats).allocated_bytes, (stats).segment, (stats).reserved_bytes
#endif

/* NULL if Python has never seen the storage. Otherwise the object lasts as long as the storage. */
inline const PyObject *python_object_of(const c10::StorageImpl &storage) {
#if TORCH_MINOR >= 10
    return storage.pyobj_slot()->load_pyobj();
#else
    return storage.pyobj_slot()->_unchecked_untagged_pyobj();
#endif
}

/* From 2.10 a storage that Python has ever seen is referred to by its Python object for good. That
 * object's count, its first word, is then 1. PyTorch's own way to read it takes Python's lock. */
inline size_t references_from_idle_python_object([[maybe_unused]] const c10::StorageImpl &storage) {
#if TORCH_MINOR >= 10
    const auto *count = reinterpret_cast<const volatile uint32_t *>(python_object_of(storage));
    return count && *count == 1;
#else
    return 0;
#endif
}

/* For PyTorch's CUDA sanitizer. */
inline void trace_memory(void *pointer, bool allocated) {
    const auto *interpreter = c10::impl::GPUTrace::get_trace();
    if (!interpreter || !pointer)
        return;
    auto address = reinterpret_cast<uintptr_t>(pointer);
#if TORCH_MINOR >= 4
    allocated ? (*interpreter)->trace_gpu_memory_allocation(c10::kCUDA, address)
              : (*interpreter)->trace_gpu_memory_deallocation(c10::kCUDA, address);
#else
    allocated ? (*interpreter)->trace_gpu_memory_allocation(address)
              : (*interpreter)->trace_gpu_memory_deallocation(address);
#endif
}

/* The share of the GPU that PyTorch's own options allow. */
inline double configured_memory_fraction() {
#if TORCH_MINOR >= 10
    return caching::CUDAAllocatorConfig::per_process_memory_fraction();
#else
    return 1.0;
#endif
}

/* The pointer that PyTorch's kernels see, with no report. */
inline c10::DataPtr &pointer_of(c10::StorageImpl &storage) {
#if TORCH_MINOR >= 7
    return storage._mutable_data_ptr_no_checks();
#else
    return const_cast<c10::DataPtr &>(storage.data_ptr());
#endif
}

} // namespace pageweave

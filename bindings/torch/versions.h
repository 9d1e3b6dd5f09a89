/* Every difference between PyTorch versions. The build defines TORCH_MINOR. */
#pragma once

#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>

/* Each keeps its text only in the versions that it names. */
#if TORCH_MINOR >= 5
#define SINCE_2_5(...) __VA_ARGS__
#else
#define SINCE_2_5(...)
#endif

#if TORCH_MINOR >= 6
#define SINCE_2_6(...) __VA_ARGS__
#else
#define SINCE_2_6(...)
#endif

#if TORCH_MINOR >= 8
#define SINCE_2_8(...) __VA_ARGS__
#else
#define SINCE_2_8(...)
#endif

#if TORCH_MINOR >= 10
#define SINCE_2_10(...) __VA_ARGS__
#else
#define SINCE_2_10(...)
#endif

#if TORCH_MINOR >= 11
#define SINCE_2_11(...) __VA_ARGS__
#else
#define SINCE_2_11(...)
#endif

#if TORCH_MINOR >= 12
#define SINCE_2_12(...) __VA_ARGS__
#else
#define SINCE_2_12(...)
#endif

/* Before this, the pinned allocator can only be replaced by patching. */
#define HAS_HOST_ALLOCATOR_API (TORCH_MINOR >= 8)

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

/* The share of the card that PyTorch's own options allow. */
inline double configured_memory_fraction() {
#if TORCH_MINOR >= 10
    return caching::CUDAAllocatorConfig::per_process_memory_fraction();
#else
    return 1.0;
#endif
}

} // namespace pageweave

/* pageweave's statuses and counters, in PyTorch's terms. */
#pragma once

#include <c10/cuda/CUDAStream.h>
#include <c10/util/Exception.h>

#include "pageweave.h"

namespace pageweave {

inline void check(pageweave_status status) {
    TORCH_CHECK_WITH(OutOfMemoryError, status != PAGEWEAVE_OUT_OF_DEVICE_MEMORY,
                     pageweave_last_error());
    TORCH_CHECK(status == PAGEWEAVE_OK, "pageweave: ", pageweave_last_error());
}

inline bool is_capturing(c10::Device device) {
    cudaStreamCaptureStatus status{};
    cudaStreamIsCapturing(c10::cuda::getCurrentCUDAStream(device.index()), &status);
    return status != cudaStreamCaptureStatusNone;
}

template <typename Stat> void translate(const pageweave_counter &counter, Stat &stat) {
    stat.current = counter.current;
    stat.peak = counter.peak;
    stat.allocated = counter.added;
    stat.freed = counter.removed;
}

} // namespace pageweave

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

/* For entry points that Python calls. NULL, or text that lasts until the thread's next failure. */
template <typename Action> const char *reason_for_failure(Action action) {
    thread_local std::string reason;
    try {
        action();
        return nullptr;
    } catch (const c10::Error &error) {
        reason = error.what_without_backtrace();
    } catch (const std::exception &error) {
        reason = error.what();
    }
    return reason.c_str();
}

/* PyTorch never destroys the streams of its own pools. An external stream's id is its address,
 * and so even. */
inline unsigned flags_for(c10::cuda::CUDAStream stream) {
    return stream.id() % 2 ? PAGEWEAVE_PERMANENT_STREAM : 0;
}

inline pageweave_status record_stream(void *pointer, c10::cuda::CUDAStream stream) {
    auto record = flags_for(stream) ? pageweave_record_stream : pageweave_record_transient_stream;
    return record(pointer, stream.device_index(), stream);
}

/* Through PyTorch, since the default stream's bare handle would mean the current GPU's. */
inline void synchronize_quietly(c10::cuda::CUDAStream stream) noexcept {
    reason_for_failure([&] { stream.synchronize(); });
}

inline bool is_capturing(cudaStream_t stream) {
    cudaStreamCaptureStatus status{};
    cudaStreamIsCapturing(stream, &status);
    return status != cudaStreamCaptureStatusNone;
}

template <typename Stat> void add(const pageweave_counter &counter, Stat &stat) {
    stat.current += counter.current;
    stat.peak += counter.peak;
    stat.allocated += counter.added;
    stat.freed += counter.removed;
}

} // namespace pageweave

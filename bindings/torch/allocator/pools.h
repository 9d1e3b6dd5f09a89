/* Graph pools and MemPool stay with PyTorch's own allocator, which is kept behind ours. */
#pragma once

#include <atomic>
#include <functional>
#include <optional>

#include "compat/versions.h"
#include "pageweave.h"

namespace pageweave::pools {

inline caching::CUDAAllocator *native;

/* How many pools are being allocated to. While none is, a request pays only for reading this. */
inline std::atomic<int> open_count{0};

/* Whether PyTorch's allocator has ever served a request. */
inline std::atomic<bool> native_used{false};

void begin(c10::DeviceIndex device, PoolId pool, std::function<bool(cudaStream_t)> filter);
void end(c10::DeviceIndex device, PoolId pool);
void retain(c10::DeviceIndex device, PoolId pool);
void release(c10::DeviceIndex device, PoolId pool);

/* The pool of a capture that is under way on any thread. The library must then leave the GPU
 * alone: polling or waiting for a stream would spoil the capture. */
std::optional<PoolId> capture();

/* The pool of the capture that this stream is part of. */
std::optional<PoolId> capture_of(cudaStream_t stream);

bool wants(c10::DeviceIndex device, cudaStream_t stream);

/* Puts `action` off until no capture is under way. Returns false if none is. */
bool after_capture(void (*action)(void *), void *pointer);

/* Calls `action` once the last graph that was captured into the pool is gone. Returns false if
 * it is gone already. */
bool after_graphs(PoolId pool, std::function<void()> action);

/* From PyTorch's allocator, within what the limit leaves for it. */
void *allocate(size_t size, c10::DeviceIndex device, cudaStream_t stream);

/* Whether any pool has been offered for use when memory runs out. */
inline std::atomic<bool> any_lends{false};

/* From such a pool, or NULL. */
void *borrow(size_t size, c10::DeviceIndex device, cudaStream_t stream);

/* Counts what PyTorch's allocator now holds against the limit. Returns whether that has fallen. */
bool recount(c10::DeviceIndex device);

/* Allocating, pinning and polling would otherwise spoil a capture on any thread. */
class RelaxedCapture {
  public:
    RelaxedCapture() { exchange(); }
    RelaxedCapture(const RelaxedCapture &) = delete;
    RelaxedCapture &operator=(const RelaxedCapture &) = delete;
    ~RelaxedCapture() { exchange(); }

  private:
    void exchange() {
        if (needed_)
            cudaThreadExchangeStreamCaptureMode(&mode_);
    }

    bool needed_ = open_count > 0;
    cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

} // namespace pageweave::pools

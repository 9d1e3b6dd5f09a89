/* pageweave as PyTorch's CUDA allocator. */
#include <c10/core/DeviceGuard.h>

#include <array>
#include <cstring>
#include <mutex>

#include "adapter.h"
#include "caller.h"
#include "translate.h"
#include "versions.h"

namespace pageweave {
namespace {

using c10::DeviceIndex;

pageweave_device_stats device_stats(DeviceIndex device) {
    pageweave_device_stats stats;
    pageweave_get_device_stats(device, &stats, sizeof stats);
    return stats;
}

void report_to_profiler(void *pointer, int64_t change, DeviceIndex device) {
    auto stats = device_stats(device);
    c10::reportMemoryUsageToProfiler(pointer, change, stats.allocated_bytes[PAGEWEAVE_ALL].current,
                                     stats.held_bytes[PAGEWEAVE_ALL].current,
                                     c10::Device(c10::kCUDA, device));
}

void note_allocation(void *pointer) {
    pageweave_block_info block;
    if (c10::memoryProfilingEnabled() &&
        pageweave_describe(pointer, &block, sizeof block) == PAGEWEAVE_OK)
        report_to_profiler(pointer, static_cast<int64_t>(block.size),
                           static_cast<DeviceIndex>(block.device));
}

void release_block(void *pointer) {
    pageweave_block_info block;
    bool profiled = c10::memoryProfilingEnabled() &&
                    pageweave_describe(pointer, &block, sizeof block) == PAGEWEAVE_OK;
    check(pageweave_release(pointer));
    if (profiled)
        report_to_profiler(pointer, -static_cast<int64_t>(block.size),
                           static_cast<DeviceIndex>(block.device));
}

/* PyTorch never destroys the streams of its own pools. An external stream's id is its address,
 * and so even. */
unsigned flags_for(c10::cuda::CUDAStream stream) {
    return stream.id() % 2 ? PAGEWEAVE_PERMANENT_STREAM : 0;
}

[[noreturn]] void refuse(const char *feature) {
    TORCH_CHECK(false, "pageweave does not support ", feature,
                "; take backend:pageweave out of PYTORCH_CUDA_ALLOC_CONF to run this job");
}

class DeviceAllocator final : public caching::CUDAAllocator {
  public:
    std::string name() override { return "pageweave"; }

    void init(int device_count) override {
        if (fractions_.empty())
            fractions_.assign(device_count, configured_memory_fraction());
        /* Set at each device's first use: now, it would start a context on every card. */
        fraction_is_due_ = fractions_.empty() || fractions_[0] == 1.0 ? 0 : ~uint64_t{0};
    }

    bool initialized() override { return !fractions_.empty(); }

    /* Blocks */

    c10::DataPtr allocate(size_t size) override {
        DeviceIndex device = c10::cuda::current_device();
        auto stream = c10::cuda::getCurrentCUDAStream(device);
        void *pointer = allocate_block(size, device, stream, flags_for(stream) | activation_flag(size));
        return {pointer, pointer, release_block, c10::Device(c10::kCUDA, device)};
    }

    void *raw_alloc(size_t size) override { return allocate(size).release_context(); }

    void *raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
        return allocate_block(size, c10::cuda::current_device(), stream, 0);
    }

    void raw_delete(void *pointer) override { release_block(pointer); }

    c10::DeleterFnPtr raw_deleter() const override { return release_block; }

    void recordStream(const c10::DataPtr &data, c10::cuda::CUDAStream stream) override {
        /* Memory from elsewhere, such as from_blob, is its owner's to order. */
        if (data.get_deleter() == release_block)
            check(pageweave_record_stream(data.get_context(), stream.device_index(), stream));
    }

    void *getBaseAllocation(void *pointer, size_t *size) override {
        pageweave_block_info block;
        check(pageweave_describe(pointer, &block, sizeof block));
        if (size)
            *size = block.size;
        return pointer;
    }

    void emptyCache(SINCE_2_8(PoolId)) override { check(pageweave_empty_cache()); }

    void cacheInfo(DeviceIndex device, size_t *largest) override {
        check(pageweave_largest_block(device, largest));
    }

    /* Limits and statistics */

    void setMemoryFraction(double fraction, DeviceIndex device) override {
        check(pageweave_set_memory_fraction(device, fraction));
        fractions_.at(device) = fraction;
        fraction_is_due_ &= ~(uint64_t{1} << device);
    }

    SINCE_2_6(double getMemoryFraction(DeviceIndex device)
                  override { return fractions_.at(device); })

    DeviceStats getDeviceStats(DeviceIndex device) override {
        auto ours = device_stats(device);
        DeviceStats stats;
        for (size_t kind = 0; kind < PAGEWEAVE_CLASSES; kind++) {
            translate(ours.blocks[kind], stats.allocation[kind]);
            translate(ours.active_blocks[kind], stats.active[kind]);
            translate(ours.requested_bytes[kind], stats.requested_bytes[kind]);
            translate(ours.allocated_bytes[kind], stats.allocated_bytes[kind]);
            translate(ours.active_bytes[kind], stats.active_bytes[kind]);
            translate(ours.held_bytes[kind], stats.reserved_bytes[kind]);
        }
        translate(ours.handles, stats.segment[PAGEWEAVE_ALL]);
        translate(ours.handles, stats.segment[PAGEWEAVE_LARGE]);
        stats.num_alloc_retries = ours.retries;
        stats.num_ooms = ours.failures;
        stats.num_sync_all_streams = ours.synchronizations;
        stats.num_device_alloc = ours.handles.added;
        stats.num_device_free = ours.handles.removed;
        stats.max_split_size = -1;
        return stats;
    }

    void resetAccumulatedStats(DeviceIndex device) override {
        pageweave_reset_device_stats(device, PAGEWEAVE_RESET_TOTALS);
    }

    void resetPeakStats(DeviceIndex device) override {
        pageweave_reset_device_stats(device, PAGEWEAVE_RESET_PEAKS);
    }

    void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
        std::lock_guard<std::mutex> guard(observers_lock_);
        observers_.push_back(std::move(observer));
    }

    /* Copies */

    void copy_data(void *to, const void *from, size_t size) const override {
        C10_CUDA_CHECK(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault,
                                       c10::cuda::getCurrentCUDAStream()));
    }

    void enablePeerAccess(DeviceIndex device, DeviceIndex owner) override {
        c10::DeviceGuard guard(c10::Device(c10::kCUDA, device));
        cudaError_t error = cudaDeviceEnablePeerAccess(owner, 0);
        if (error == cudaErrorPeerAccessAlreadyEnabled)
            cudaGetLastError();
        else
            C10_CUDA_CHECK(error);
        check(pageweave_enable_peer(owner, device));
    }

    /* Without peer access, only the peer call can reach mapped pages on another card. */
    cudaError_t memcpyAsync(void *to, int to_device, const void *from, int from_device, size_t size,
                            cudaStream_t stream, bool /*p2p_enabled*/) override {
        return to_device == from_device
                   ? cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream)
                   : cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
    }

    /* Accepted, with nothing to do: no segment is registered, and no request rejected early. */

    void attachAllocatorTraceTracker(caching::AllocatorTraceTracker) override {}
    SINCE_2_12(void attachOomRejectionObserver(caching::OomRejectionObserver) override{})
    SINCE_2_6(bool isEnabled() const override { return true; })
    bool isHistoryEnabled() override { return false; }
    SINCE_2_10(std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex)
                   override { return {}; })

    /* Unsupported */

    SINCE_2_6(void enable(bool caching) override {
        if (!caching)
            refuse("turning the cache off");
    })

    caching::SnapshotInfo snapshot(SINCE_2_8(PoolId) SINCE_2_11(, bool)) override {
        refuse("memory snapshots");
    }

    void recordHistory(bool enabled, caching::CreateContextFn, size_t,
                       caching::RecordContext SINCE_2_8(, bool)
                           SINCE_2_11(, const std::vector<std::string> &)) override {
        if (enabled)
            refuse("memory history");
    }

    void beginAllocateToPool(DeviceIndex, PoolId, std::function<bool(cudaStream_t)>) override {
        refuse("CUDA graphs or MemPool");
    }
    void endAllocateToPool(DeviceIndex, PoolId) override {}
    void releasePool(DeviceIndex, PoolId) override {}

    std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex, PoolId) override {
        refuse("CUDA graphs or MemPool");
    }

    caching::CheckpointDelta
    setCheckpointPoolState(DeviceIndex, std::shared_ptr<caching::AllocatorState>) override {
        refuse("CUDA graphs or MemPool");
    }

    SINCE_2_5(caching::ShareableHandle shareIpcHandle(void *)
                  override { refuse("sharing CUDA tensors between processes"); })

    std::shared_ptr<void> getIpcDevPtr(std::string) override {
        refuse("sharing CUDA tensors between processes");
    }

  private:
    void *allocate_block(size_t size, DeviceIndex device, cudaStream_t stream, unsigned flags) {
        if (fraction_is_due_ >> device & 1)
            setMemoryFraction(fractions_.at(device), device);
        void *pointer = nullptr;
        pageweave_status status = pageweave_allocate(&pointer, size, device, stream, flags);
        if (status == PAGEWEAVE_OUT_OF_DEVICE_MEMORY)
            run_out(size, device);
        check(status);
        note_allocation(pointer);
        return pointer;
    }

    [[noreturn]] void run_out(size_t size, DeviceIndex device) {
        /* Copied, because an observer may call the allocator. */
        std::string message = pageweave_last_error();
        auto stats = device_stats(device);
        c10::reportOutOfMemoryToProfiler(
            static_cast<int64_t>(size), stats.allocated_bytes[PAGEWEAVE_ALL].current,
            stats.held_bytes[PAGEWEAVE_ALL].current, c10::Device(c10::kCUDA, device));

        std::unique_lock<std::mutex> guard(observers_lock_);
        auto observers = observers_;
        guard.unlock();
        size_t free = 0, total = 0;
        if (!observers.empty())
            C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
        for (const auto &observer : observers)
            observer(device, size, total, free);
        C10_THROW_ERROR(OutOfMemoryError, message);
    }

    std::vector<double> fractions_;
    std::atomic<uint64_t> fraction_is_due_{0};
    std::mutex observers_lock_;
    std::vector<caching::OutOfMemoryObserver> observers_;
};

} // namespace

/* For the spill unit's prefetches. NULL if the card has no room to spare. */
ADAPTER_EXPORT void *pageweave_adapter_allocate_optional(size_t size, int device) {
    auto stream = c10::cuda::getCurrentCUDAStream(static_cast<DeviceIndex>(device));
    void *pointer = nullptr;
    if (pageweave_allocate(&pointer, size, device, stream,
                           flags_for(stream) | PAGEWEAVE_OPTIONAL) == PAGEWEAVE_OK)
        note_allocation(pointer);
    return pointer;
}

void install_device_allocator() {
    /* Never destroyed: tensors are freed until the very end of the process. */
    auto *ours = new DeviceAllocator;
    pageweave_binding binding = {nullptr, is_cudnn_trial, nullptr};
    pageweave_set_binding(&binding, sizeof binding);
    caching::allocator.store(ours);
    c10::SetAllocator(c10::kCUDA, ours);
}

} // namespace pageweave

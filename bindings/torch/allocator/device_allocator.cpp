/* pageweave as PyTorch's CUDA allocator. */
#include <c10/util/ScopeExit.h>

#include <iomanip>
#include <sstream>

#include "adapter.h"
#include "allocator/blocks.h"
#include "allocator/caller.h"
#include "allocator/history.h"
#include "allocator/pools.h"
#include "allocator/sharing.h"
#include "allocator/uncached.h"
#include "translate.h"

namespace pageweave {
namespace {

using c10::DeviceIndex;
using pools::native;

bool empty_native_cache(SINCE_2_8(PoolId pool = {})) {
    bool freed = false;
    if (!pools::native_used)
        return freed;
    native->emptyCache(SINCE_2_8(pool));
    for (DeviceIndex device = 0; device < c10::cuda::device_count(); device++)
        freed |= pools::recount(device);
    return freed;
}

/* Called from C, so nothing may be thrown. */
int free_cached(int /*device*/) {
    bool freed = false;
    reason_for_failure([&] {
        freed |= sharing::collect_finished();
        freed |= empty_native_cache();
    });
    return freed;
}

/* A script may have given it to PyTorch directly, and not through the variable. */
void adopt_configured_fraction() {
    std::ostringstream option;
    option.imbue(std::locale::classic());
    option << "per_process_memory_fraction:" << std::setprecision(17)
           << configured_memory_fraction();
    if (configured_memory_fraction() != 1)
        check(pageweave_configure(option.str().c_str(), nullptr, 0));
}

class DeviceAllocator final : public caching::CUDAAllocator {
  public:
    std::string name() override { return "pageweave"; }

    void init(int device_count) override {
        native->init(device_count);
        adopt_configured_fraction();
        uncached::read_variable();
    }

    bool initialized() override { return native->initialized(); }

    /* Blocks */

    c10::DataPtr allocate(size_t size) override {
        DeviceIndex device = c10::cuda::current_device();
        auto stream = c10::cuda::getCurrentCUDAStream(device);
        cudaStream_t handle = stream.stream();
        if (bypasses_cache(device, handle)) {
            void *pointer = uncached::allocate(size);
            return {pointer, pointer, uncached::release, c10::Device(c10::kCUDA, device)};
        }
        void *pointer =
            allocate_block(size, device, handle, flags_for(stream) | activation_flag(size));
        return {pointer, pointer, release_block, c10::Device(c10::kCUDA, device)};
    }

    void *raw_alloc(size_t size) override {
        return raw_alloc_with_stream(size, c10::cuda::getCurrentCUDAStream());
    }

    void *raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
        DeviceIndex device = c10::cuda::current_device();
        auto current = c10::cuda::getCurrentCUDAStream(device);
        if (bypasses_cache(device, stream))
            return uncached::allocate(size);
        return allocate_block(size, device, stream, stream == current ? flags_for(current) : 0);
    }

    void raw_delete(void *pointer) override { release_block(pointer); }

    c10::DeleterFnPtr raw_deleter() const override { return release_block; }

    void recordStream(const c10::DataPtr &data, c10::cuda::CUDAStream stream) override {
        /* Memory from elsewhere, such as from_blob, is its owner's to order. */
        if (data.get_deleter() != release_block) {
            if (const PagingHooks *paging = paging_hooks())
                paging->record_stream(data, stream);
            return;
        }
        void *pointer = data.get_context();
        if (!pools::native_used || describe(pointer))
            return check(record_stream(pointer, stream));
        c10::DataPtr theirs(pointer, pointer, native->raw_deleter(), data.device());
        auto borrowed = c10::make_scope_exit([&] { theirs.release_context(); });
        native->recordStream(theirs, stream);
    }

    void *getBaseAllocation(void *pointer, size_t *size) override {
        auto block = describe(pointer);
        if (!block)
            return native->getBaseAllocation(pointer, size);
        void *base = sharing::base_of(pointer);
        if (size)
            *size = block->size + (static_cast<char *>(pointer) - static_cast<char *>(base));
        return base;
    }

    void emptyCache(SINCE_2_8(PoolId pool)) override {
        empty_native_cache(SINCE_2_8(pool));
        if (!pools::capture() SINCE_2_8(&&pool == PoolId{}))
            history::note_releases_of([] {
                check(pageweave_empty_cache());
                check(pageweave_offload_empty_cache());
            });
    }

    void cacheInfo(DeviceIndex device, size_t *largest) override {
        if (pools::wants(device, c10::cuda::getCurrentCUDAStream(device)))
            return native->cacheInfo(device, largest);
        check(pageweave_largest_block(device, largest));
    }

    SINCE_2_6(void enable(bool caching) override { uncached::by_call = !caching; })

    SINCE_2_6(bool isEnabled() const override { return !uncached::by_call; })

    /* Limits and statistics */

    void setMemoryFraction(double fraction, DeviceIndex device) override {
        pools::RelaxedCapture relaxed;
        check(pageweave_set_memory_fraction(device, fraction));
    }

    SINCE_2_6(double getMemoryFraction(DeviceIndex device) override {
        double fraction = 1;
        check(pageweave_get_memory_fraction(device, &fraction));
        return fraction;
    })

    /* Ours are added to those of PyTorch's own allocator, peak to peak. */
    DeviceStats getDeviceStats(DeviceIndex device) override {
        DeviceStats stats = native->getDeviceStats(device);
        auto ours = device_stats(device);
        for (size_t kind = 0; kind < PAGEWEAVE_CLASSES; kind++) {
            add(ours.blocks[kind], stats.allocation[kind]);
            add(ours.active_blocks[kind], stats.active[kind]);
            add(ours.requested_bytes[kind], stats.requested_bytes[kind]);
            add(ours.allocated_bytes[kind], stats.allocated_bytes[kind]);
            add(ours.active_bytes[kind], stats.active_bytes[kind]);
            add(ours.held_bytes[kind], stats.reserved_bytes[kind]);
        }
        add(ours.handles, stats.segment[PAGEWEAVE_ALL]);
        add(ours.handles, stats.segment[PAGEWEAVE_LARGE]);
        stats.num_alloc_retries += ours.retries;
        stats.num_ooms += ours.failures;
        stats.num_sync_all_streams += ours.synchronizations;
        stats.num_device_alloc += ours.handles.added;
        stats.num_device_free += ours.handles.removed;
        return stats;
    }

    void resetAccumulatedStats(DeviceIndex device) override {
        native->resetAccumulatedStats(device);
        pageweave_reset_device_stats(device, PAGEWEAVE_RESET_TOTALS);
    }

    void resetPeakStats(DeviceIndex device) override {
        native->resetPeakStats(device);
        pageweave_reset_device_stats(device, PAGEWEAVE_RESET_PEAKS);
    }

    void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
        add_out_of_memory_observer(std::move(observer));
    }

    /* Copies */

    void copy_data(void *to, const void *from, size_t size) const override {
        C10_CUDA_CHECK(
            cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, c10::cuda::getCurrentCUDAStream()));
    }

    void enablePeerAccess(DeviceIndex device, DeviceIndex owner) override {
        pools::RelaxedCapture relaxed;
        native->enablePeerAccess(device, owner);
        check(pageweave_enable_peer(owner, device));
    }

    /* Without peer access, only the peer call can reach mapped pages on another GPU. But that
     * call cannot be captured. */
    cudaError_t memcpyAsync(void *to, int to_device, const void *from, int from_device, size_t size,
                            cudaStream_t stream, bool p2p_enabled) override {
        bool reachable = p2p_enabled || to_device == from_device;
        if (!reachable && !is_capturing(stream))
            return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
        cudaError_t error = cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
        TORCH_CHECK(reachable || error == cudaSuccess,
                    "pageweave: a copy between GPUs that have no peer access cannot be captured (",
                    cudaGetErrorString(cudaGetLastError()), "); add vmm:off to the options");
        return error;
    }

    /* History */

    caching::SnapshotInfo snapshot(SINCE_2_8(PoolId pool) SINCE_2_11(, bool traces)) override {
        auto snapshot = native->snapshot(SINCE_2_8(pool) SINCE_2_11(, traces));
        if (true SINCE_2_8(&&pool == PoolId{})) /* NOLINT(readability-*) */
            history::add_to(snapshot, true SINCE_2_11(&&traces));
        return snapshot;
    }

    void recordHistory(bool enabled, caching::CreateContextFn gather, size_t most_entries,
                       caching::RecordContext when SINCE_2_8(, bool clear)
                           SINCE_2_11(, const std::vector<std::string> &skipped)) override {
        native->recordHistory(enabled, gather, most_entries,
                              when SINCE_2_8(, clear) SINCE_2_11(, skipped));
        history::Settings settings{gather, most_entries, when, {}};
        SINCE_2_11(for (const auto &action
                        : skipped)
                       settings.skipped.push_back(
                           c10::CachingDeviceAllocator::parseTraceEntryAction(action)));
        history::configure(enabled, settings, false SINCE_2_8(|| clear));
    }

    bool isHistoryEnabled() override { return history::enabled; }

    SINCE_2_12(std::shared_ptr<c10::GatheredContext> getContextForPointer(const void *pointer)
                   override {
                       return describe(pointer) ? history::context_of(pointer)
                                                : native->getContextForPointer(pointer);
                   })

    SINCE_2_14(void annotateMemory(const void *pointer, const std::string &text) override {
        auto block = describe(pointer);
        if (!block)
            native->annotateMemory(pointer, text);
        else if (history::enabled)
            history::note_annotation(pointer, *block, text);
    })

    /* Graphs and pools */

    void beginAllocateToPool(DeviceIndex device, PoolId pool,
                             std::function<bool(cudaStream_t)> filter) override {
        pools::begin(device, pool, std::move(filter));
    }

    void endAllocateToPool(DeviceIndex device, PoolId pool) override { pools::end(device, pool); }

    void releasePool(DeviceIndex device, PoolId pool) override { pools::release(device, pool); }

    ONLY_2_6_AND_2_7(void ensureExistsAndIncrefPool(DeviceIndex device, PoolId pool) override {
        native->ensureExistsAndIncrefPool(device, pool);
        pools::retain(device, pool);
    })

    SINCE_2_8(void createOrIncrefPool(DeviceIndex device, PoolId pool, POOL_ALLOCATOR allocator)
                  override {
                      native->createOrIncrefPool(device, pool, std::move(allocator));
                      pools::retain(device, pool);
                  })

    caching::CheckpointDelta
    setCheckpointPoolState(DeviceIndex device,
                           std::shared_ptr<caching::AllocatorState> state) override {
        auto delta = native->setCheckpointPoolState(device, std::move(state));
        for (c10::DataPtr &data : delta.dataptrs_allocd)
            TORCH_CHECK(data.compare_exchange_deleter(native->raw_deleter(), release_block),
                        "pageweave: a block of a graph pool has an unknown deleter");
        return delta;
    }

    SINCE_2_13(c10::DataPtr allocateWithAddress(size_t size, void *address) override {
        pools::native_used = true;
        auto counted = c10::make_scope_exit([] { pools::recount(c10::cuda::current_device()); });
        return native->allocateWithAddress(size, address);
    })

    SINCE_2_8(void setUseOnOOM(DeviceIndex device, PoolId pool SINCE_2_11(, bool use)) override {
        native->setUseOnOOM(device, pool SINCE_2_11(, use));
        if (true SINCE_2_11(&&use))
            pools::any_lends = true;
    })

    /* Other processes */

    SINCE_2_5(caching::ShareableHandle shareIpcHandle(void *pointer)
                  override { return sharing::handle_for(pointer); })

    std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
        return sharing::open(handle);
    }

    /* Left wholly to PyTorch's own allocator. Trackers are how NCCL registers its segments. */

#define FORWARD(result, name, parameters, arguments)                                               \
    result name parameters override { return native->name arguments; }

    using Annotation = std::vector<std::pair<std::string, std::string>>;
    using Ranges = std::vector<std::pair<size_t, size_t>>;

    /* clang-format off */
    FORWARD(void, attachAllocatorTraceTracker, (caching::AllocatorTraceTracker tracker),
            (std::move(tracker)))
    FORWARD(std::shared_ptr<caching::AllocatorState>, getCheckpointState,
            (DeviceIndex device, PoolId pool), (device, pool))
    FORWARD(bool, checkPoolLiveAllocations,
            (DeviceIndex device, PoolId pool, const std::unordered_set<void *> &expected),
            (device, pool, expected))
    SINCE_2_5(FORWARD(void, recordAnnotation, (const Annotation &annotation), (annotation)))
    SINCE_2_6(FORWARD(int, getPoolUseCount, (DeviceIndex device, PoolId pool), (device, pool)))
    SINCE_2_8(FORWARD(void, pushCompileContext, (std::string &context), (context)))
    SINCE_2_8(FORWARD(void, popCompileContext, (), ()))
    SINCE_2_10(FORWARD(void, setNoSplit, (DeviceIndex device, PoolId pool), (device, pool)))
    SINCE_2_10(FORWARD(void, setUserMetadata, (const std::string &text), (text)))
    SINCE_2_10(FORWARD(std::string, getUserMetadata, (), ()))
    SINCE_2_10(FORWARD(std::vector<caching::StreamSegmentSize>, getExpandableSegmentSizes,
                       (DeviceIndex device), (device)))
    SINCE_2_12(FORWARD(void, attachOomRejectionObserver, (caching::OomRejectionObserver observer),
                       (std::move(observer))))
    SINCE_2_13(FORWARD(void, markCaptureBegin, (DeviceIndex device), (device)))
    SINCE_2_13(FORWARD(void, markCaptureEnd, (DeviceIndex device), (device)))
    SINCE_2_14(FORWARD(bool, supportsUserMetadata, (), ()))
    SINCE_2_16(FORWARD(bool, isCaptureContext, (DeviceIndex device), (device)))
    SINCE_2_16(FORWARD(void, restoreExpandableSegment,
                       (DeviceIndex device, cudaStream_t stream, PoolId pool, bool small,
                        size_t address, size_t reserved, size_t size,
                        caching::Expandable_Segments_Handle_Type type, const Ranges &mapped),
                       (device, stream, pool, small, address, reserved, size, type, mapped)))
    /* clang-format on */

  private:
    static bool bypasses_cache(DeviceIndex device, cudaStream_t stream) {
        return uncached::is_wanted() && !pools::wants(device, stream);
    }
};

} // namespace

void install_device_allocator() {
    native = caching::get();
    pageweave_binding binding = {free_cached, is_cudnn_trial};
    pageweave_set_binding(&binding, sizeof binding);
    pageweave_take_over_reporting();
    /* Never destroyed: tensors are freed until the very end of the process. */
    auto *ours = new DeviceAllocator;
    caching::allocator.store(ours);
    /* For torch.accelerator. Recent releases register their own at priority 1. */
    c10::SetAllocator(c10::kCUDA, ours, 1);
}

} // namespace pageweave

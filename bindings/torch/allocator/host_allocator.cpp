/* pageweave's host pool as PyTorch's pinned allocator. */
#include <ATen/cuda/CachingHostAllocator.h>
#include <c10/cuda/CUDAFunctions.h>

#include <cstring>
#include <map>
#include <mutex>

#include "adapter.h"
#include "allocator/blocks.h"
#include "allocator/pools.h"
#include "compat/patches.h"
#include "compat/versions.h"
#include "translate.h"

namespace pageweave {
namespace {

/* A graph copies from or to these at every replay, so they outlive their tensors. */
std::mutex captured_lock;
auto &captured = *new std::map<void *, PoolId>; /* NOLINT(bugprone-unhandled-exception-at-new) */

void release_host_block_now(void *pointer) { check(pageweave_host_release(pointer)); }

void release_host_block(void *pointer);

bool outlives_its_tensor(void *pointer) {
    std::unique_lock<std::mutex> guard(captured_lock);
    auto found = captured.extract(pointer);
    guard.unlock();
    return found && pools::after_graphs(found.mapped(), [pointer] {
               /* The last replay may still be running, on any stream. */
               if (!pools::capture())
                   c10::cuda::device_synchronize();
               release_host_block(pointer);
           });
}

void release_host_block(void *pointer) {
    if (!pools::native_used ||
        !(outlives_its_tensor(pointer) || pools::after_capture(release_host_block_now, pointer)))
        release_host_block_now(pointer);
}

/* Returns false for memory that is not ours, which PyTorch reports too. */
bool record_copy(void *pointer, void *context, c10::cuda::CUDAStream stream) {
    if (auto pool = pools::capture(); pool && is_capturing(stream)) {
        std::lock_guard<std::mutex> guard(captured_lock);
        captured[context] = *pool;
        return true;
    }
    auto record =
        flags_for(stream) ? pageweave_host_record_stream : pageweave_host_record_transient_stream;
    pageweave_status status = record(pointer, stream.device_index(), stream);
    if (status != PAGEWEAVE_INVALID_ARGUMENT)
        check(status);
    return status == PAGEWEAVE_OK;
}

void empty_host_cache() {
    if (!pools::capture())
        check(pageweave_host_empty_cache());
}

/* Has no data, so that it can lend its table of virtual functions to another object. */
template <typename Base> struct HostBlocks : Base {
    c10::DataPtr allocate(size_t size) override {
        pools::RelaxedCapture relaxed;
        void *pointer = nullptr;
        check(pageweave_host_allocate(&pointer, size));
        /* But start none on a GPU that the job has not used. */
        thread_local bool first = true;
        if (pointer && std::exchange(first, false) &&
            c10::cuda::hasPrimaryContext(c10::cuda::current_device()))
            make_context_current(c10::cuda::current_device());
        return {pointer, pointer, release_host_block, c10::kCPU};
    }

    c10::DeleterFnPtr raw_deleter() const override { return release_host_block; }

    void copy_data(void *to, const void *from, size_t size) const override {
        std::memcpy(to, from, size);
    }
};

#if HAS_HOST_ALLOCATOR_API

struct HostAllocator final : HostBlocks<at::HostAllocator> {
    bool record_event(void *pointer, void *context, c10::Stream stream) override {
        return record_copy(pointer, context, c10::cuda::CUDAStream(stream));
    }

    void empty_cache() override { empty_host_cache(); }

    at::HostStats get_stats() override {
        pageweave_host_stats ours;
        pageweave_get_host_stats(&ours, sizeof ours);
        at::HostStats stats;
        auto [blocks, live_bytes, chunks, pinned_bytes] = std::tie(HOST_STATS(stats));
        add(ours.blocks, blocks);
        add(ours.live_bytes, live_bytes);
        add(ours.pinned_chunks, chunks);
        add(ours.pinned_bytes, pinned_bytes);
        stats.num_host_alloc = ours.pinned_chunks.added;
        stats.num_host_free = ours.pinned_chunks.removed;
        return stats;
    }

    void reset_accumulated_stats() override { pageweave_reset_host_stats(PAGEWEAVE_RESET_TOTALS); }

    void reset_peak_stats() override { pageweave_reset_host_stats(PAGEWEAVE_RESET_PEAKS); }

    /* A graph's blocks are known by their copies instead. */
    SINCE_2_11(void begin_allocate_to_pool(PoolId, std::function<bool(c10::Stream)>) override{})
    SINCE_2_11(void end_allocate_to_pool(PoolId) override{})
    SINCE_2_11(void release_pool(PoolId) override{})

    SINCE_2_16(void create_pool(PoolId) override {
        TORCH_CHECK(false,
                    "pageweave has no private pools of pinned memory; keep the pinned tensors "
                    "alive instead, or take backend:pageweave out of the variable");
    })
};

#else

/* These releases have no interface for it. So PyTorch keeps using its own object, which gets our
 * table of virtual functions. It is static, so its destructor is still called directly. */
std::vector<Write> lend_virtual_table(const char *getter, PyObject * /*holder*/) {
    HostBlocks<c10::Allocator> ours;
    auto *theirs = reinterpret_cast<c10::Allocator *(*)()>(find_symbol(getter))();
    Write write{reinterpret_cast<void **>(theirs), nullptr};
    std::memcpy(&write.value, static_cast<const void *>(&ours), sizeof write.value);
    return {write};
}

const Patch pinned_patches[] = {
    {"at::cuda::getCachingHostAllocator", lend_virtual_table},
    {"at::cuda::CachingHostAllocator_recordEvent",
     [](const char *symbol, PyObject *) {
         /* A build that calls it directly from here would hide its copies from us. */
         imports("libtorch_cuda", symbol, nullptr);
         return imports("libtorch_", symbol, reinterpret_cast<void *>(record_copy));
     }},
    {"at::cuda::CachingHostAllocator_emptyCache", [](const char *symbol, PyObject *) {
         return imports("libtorch_", symbol, reinterpret_cast<void *>(empty_host_cache));
     }}};

#endif

} // namespace

bool is_from_host_pool(const c10::DataPtr &data) {
    return data.get_deleter() == release_host_block;
}

void install_host_allocator() { SINCE_2_8(at::setHostAllocator(c10::kCUDA, new HostAllocator, 1);) }

} // namespace pageweave

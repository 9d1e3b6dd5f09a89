/* A handle for mapped pages starts as one of PyTorch's expandable segments does, so that a receiver
 * without pageweave can open it. Our ticket follows, which needs no right to trace the sender. */
#include "allocator/sharing.h"

#include <unistd.h>

#include <cstring>
#include <map>
#include <mutex>

#include "allocator/blocks.h"
#include "allocator/pools.h"
#include "compat/patches.h"
#include "translate.h"

namespace pageweave::sharing {
namespace {

/* A handle of a ticket's size, from before 2.5, has no offset and stands for the block itself. */
struct Trailer {
    size_t offset;
    pageweave_ticket ticket;
};

std::mutex opened_lock;
/* Never destroyed: tensors are freed until the very end of the process. */
auto &opened = *new std::map<std::string, std::weak_ptr<void>>; /* NOLINT(bugprone-unhandled-*) */

pageweave_export_info exported(void *pointer) {
    TORCH_CHECK(!describe(pointer)->overflowed,
                "pageweave: this tensor has overflowed to host memory, so it cannot be sent to "
                "another process as a CUDA tensor. Send tensor.cpu(), or make room on the GPU");
    pageweave_export_info info;
    check(pageweave_export(pointer, &info, sizeof info));
    return info;
}

template <typename Value> std::string bytes_of(const Value &value) {
    return {reinterpret_cast<const char *>(&value), sizeof value};
}

[[maybe_unused]] std::string segment_header(const pageweave_export_info &info) {
    constexpr uint64_t FILE_DESCRIPTORS = 1;
    std::string header = std::string{IPC_HANDLE_VERSION, 'e'} + bytes_of(int64_t{getpid()}) +
                         bytes_of(info.page_size) + bytes_of(info.pages);
    return IPC_HANDLE_VERSION < 3 ? header : header + bytes_of(FILE_DESCRIPTORS);
}

std::optional<Trailer> trailer_of(const std::string &handle) {
    Trailer trailer{};
    size_t size = std::min(handle.size(), sizeof trailer);
    std::memcpy(reinterpret_cast<char *>(&trailer + 1) - size, handle.data() + handle.size() - size,
                size);
    return pageweave_is_ticket(&trailer.ticket) ? std::optional(trailer) : std::nullopt;
}

void close_now(void *pointer) {
    /* It fails only after an error on the GPU, which every later call reports. */
    pageweave_close_import(pointer);
}

/* Before 2.5, PyTorch asks the runtime for the handle, and not its allocator. */
[[maybe_unused]] cudaError_t get_memory_handle(cudaIpcMemHandle_t *handle, void *pointer) {
    auto info = describe(pointer) ? exported(pointer) : pageweave_export_info{};
    if (!info.pages)
        return cudaIpcGetMemHandle(handle, pointer);
    std::memcpy(handle, &info.ticket, sizeof *handle);
    return cudaSuccess;
}

#if !ALLOCATOR_MAKES_IPC_HANDLES
const Patch handle_patch("cudaIpcGetMemHandle", [](const char *symbol, PyObject *) {
    return imports("libtorch_python", symbol, reinterpret_cast<void *>(get_memory_handle));
});
#endif

} // namespace

void *base_of(void *pointer) {
    auto info = ALLOCATOR_MAKES_IPC_HANDLES ? pageweave_export_info{} : exported(pointer);
    return static_cast<char *>(pointer) - (info.pages ? 0 : info.offset);
}

SINCE_2_5(caching::ShareableHandle handle_for(void *pointer) {
    if (!describe(pointer))
        return pools::native->shareIpcHandle(pointer);
    auto info = exported(pointer);
    auto offset = static_cast<ptrdiff_t>(info.offset);
    if (!info.pages) {
        cudaIpcMemHandle_t plain;
        C10_CUDA_CHECK(cudaIpcGetMemHandle(&plain, static_cast<char *>(pointer) - offset));
        return {offset, bytes_of(plain)};
    }
    std::vector<int> descriptors(info.pages);
    check(pageweave_export_descriptors(pointer, descriptors.data(), descriptors.size()));
    std::string handle = segment_header(info);
    for (int descriptor : descriptors)
        handle += bytes_of(descriptor);
    return {offset, handle + bytes_of(Trailer{info.offset, info.ticket})};
})

std::shared_ptr<void> open(const std::string &handle) {
    auto trailer = trailer_of(handle);
    if (!trailer)
        return pools::native->getIpcDevPtr(handle);
    std::string key = bytes_of(*trailer);
    std::unique_lock<std::mutex> guard(opened_lock);
    if (auto found = opened.find(key); found != opened.end())
        if (auto mapping = found->second.lock())
            return mapping;
    guard.unlock();

    pools::RelaxedCapture relaxed;
    void *block = nullptr;
    check(pageweave_import(&block, &trailer->ticket, c10::cuda::current_device()));
    std::shared_ptr<void> mapping(
        static_cast<char *>(block) - trailer->offset, [block, key](void *) {
            if (!pools::after_capture(close_now, block))
                close_now(block);
            std::lock_guard<std::mutex> erasing(opened_lock);
            if (auto found = opened.find(key); found != opened.end() && found->second.expired())
                opened.erase(found);
        });
    guard.lock();
    opened[key] = mapping;
    return mapping;
}

bool collect_finished() {
    bool freed = false;
    auto *callbacks = c10::FreeCudaMemoryCallbacksRegistry();
    for (const auto &name : callbacks->Keys())
        freed |= callbacks->Create(name)->Execute();
    return freed;
}

} // namespace pageweave::sharing

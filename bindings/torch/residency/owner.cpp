#include "residency/owner.h"

#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <dlfcn.h>

#include <array>
#include <cstdio>

#include "compat/python.h"
#include "compat/versions.h"
#include "translate.h"

namespace pageweave {
namespace {

std::array<std::atomic<pageweave_manager *>, 64> managers;
std::atomic<void (*)(int)> wake_paging{nullptr};
thread_local std::exception_ptr allocation_error;
thread_local std::vector<int> pauses; /* the states of Python's lock before them */

} // namespace

/* The functions of pageweave_owner. No exception may pass through C. */
struct Owner {
    static Owned &self(void *storage) { return *static_cast<Owned *>(storage); }

    static void *locate(void *storage, int only_if_idle) try {
        Owned::Guard guard(self(storage).lock_);
        return only_if_idle && !self(storage).is_idle() ? nullptr : self(storage).memory();
    } catch (...) {
        return nullptr;
    }

    static void *attach(void *storage, void *memory) noexcept {
        Owned::Guard guard(self(storage).lock_);
        return self(storage).replace_memory(memory);
    }

    /* Safe without waiting: a thread that takes a hold later has not read the pointer yet. */
    static void *detach(void *storage, int even_if_in_use) noexcept {
        Owned::Guard guard(self(storage).lock_);
        return even_if_in_use || locate(storage, true) ? attach(storage, nullptr) : nullptr;
    }

    static int record_stream(void *storage, pageweave_stream stream, unsigned flags) try {
        Owned::Guard guard(self(storage).lock_);
        void *memory = self(storage).memory();
        c10::DeviceIndex device = self(storage).device_;
        /* By its handle alone, PyTorch cannot tell that a stream is one of its own. */
        auto record = flags ? pageweave_record_stream : pageweave_record_transient_stream;
        if (!memory || (allocator_services() && record(memory, device, stream) == PAGEWEAVE_OK))
            return true;
        c10::DataPtr data(memory, memory, caching::get()->raw_deleter(), {c10::kCUDA, device});
        auto keep = c10::make_scope_exit([&] { data.release_context(); });
        caching::get()->recordStream(data, c10::cuda::getStreamFromExternal(stream, device));
        return true;
    } catch (...) {
        return false;
    }

    /* On another allocator the stream is always the current one. So is one that is captured. */
    static void *allocate(size_t size, int device, pageweave_stream stream, unsigned flags) try {
        const AllocatorServices *services = allocator_services();
        bool is_captured = services && services->is_any_stream_captured();
        if (is_captured && flags & PAGEWEAVE_OPTIONAL)
            return nullptr;
        if (services && !(is_captured && stream && is_capturing(stream)))
            return services->allocate(size, device, stream, flags);
        c10::DeviceGuard guard({c10::kCUDA, static_cast<c10::DeviceIndex>(device)});
        return caching::get()->raw_allocate(size);
    } catch (...) {
        if (!(flags & PAGEWEAVE_OPTIONAL))
            allocation_error = std::current_exception();
        return nullptr;
    }

    /* With Python's lock in hand, every Python thread comes to a stop. */
    static int pause_threads() {
        if (!Py_IsInitialized())
            return false;
        pauses.push_back(PyGILState_Ensure());
        if (!allocator_services()->is_any_stream_captured())
            return true;
        resume_threads();
        return false;
    }

    static void resume_threads() {
        PyGILState_Release(pauses.back());
        pauses.pop_back();
    }

    static pageweave_owner functions() {
        const AllocatorServices *services = allocator_services();
        return {locate,
                attach,
                detach,
                record_stream,
                allocate,
                Owned::free_memory,
                services != nullptr,
                wake_paging,
                services ? services->adopt : nullptr,
                pause_threads,
                resume_threads};
    }
};

const AllocatorServices *allocator_services() {
    static std::atomic<const AllocatorServices *> found{nullptr};
    if (!found && caching::name() == "pageweave")
        found = reinterpret_cast<decltype(&pageweave_adapter_services)>(
            dlsym(RTLD_DEFAULT, "pageweave_adapter_services"))();
    return found;
}

pageweave_manager *manager_of(c10::DeviceIndex device) {
    if (pageweave_manager *open = managers.at(device))
        return open;
    const pageweave_owner owner = Owner::functions();
    /* Of two threads that both open one, the later leaves its own empty. */
    pageweave_manager *opened = nullptr, *first = nullptr;
    check(pageweave_manager_open(&opened, device, &owner, sizeof owner));
    return managers.at(device).compare_exchange_strong(first, opened) ? opened : first;
}

void start_paging(void (*wake)(int device)) {
    wake_paging = wake;
    /* One that was opened earlier is still empty, and would wake nobody. */
    for (auto &manager : managers)
        manager = nullptr;
}

bool is_paging() { return wake_paging; }

pageweave_status Owned::open_buffer() {
    return pageweave_buffer_open(&buffer_, manager_of(device_), size_, this);
}

bool Owned::close_buffer() {
    Lock guard(lock_);
    pageweave_buffer *buffer = std::exchange(buffer_, nullptr);
    guard.unlock();
    bool is_closed = pageweave_buffer_close(buffer) == PAGEWEAVE_OK;
    if (!is_closed)
        std::fprintf(stderr, "pageweave: a tensor is never freed, because %s\n",
                     pageweave_last_error());
    return is_closed;
}

void Owned::check_fetch(pageweave_status status) {
    std::exception_ptr error = std::exchange(allocation_error, nullptr);
    if (error && status != PAGEWEAVE_OK)
        std::rethrow_exception(error);
    check(status);
}

void Owned::free_memory(void *memory) {
    reason_for_failure([&] { caching::get()->raw_deallocate(memory); });
}

} // namespace pageweave

#include "paging/paged.h"

#include <pthread.h>

#include <cstdio>

#include "adapter.h"
#include "compat/pointer_watch.h"
#include "paging/placeholders.h"
#include "translate.h"

namespace pageweave::paging {

using Guard = std::lock_guard<std::recursive_mutex>;

namespace {

struct PagedDevice {
    std::atomic<pageweave_manager *> manager{nullptr};
    std::atomic<bool> awake{false};
    std::mutex lock;
    std::list<Paged *> dormant; /* oldest first */
};

/* Never destroyed: tensors are freed until the very end of the process. */
auto &paged_devices = *new std::array<PagedDevice, 64>; /* NOLINT(bugprone-unhandled-*) */
auto &placeholders = *new Placeholders;                 /* NOLINT(bugprone-unhandled-*) */

decltype(&pageweave_adapter_allocate) allocate_from_heap;
c10::DeleterFnPtr free_to_heap;
bool in_forked_child;
thread_local std::exception_ptr fetch_error;

} // namespace

/* Python reads it. */
extern "C" {
__attribute__((visibility("default"))) std::atomic<bool> pageweave_paging_has_woken{false};
}

/* The library's view of a Paged. A memory is a block's address. */
struct Owner {
    static Paged &self(void *paged) { return *static_cast<Paged *>(paged); }

    static void *locate(void *paged, int only_if_idle) {
        Guard guard(self(paged).lock_);
        if (only_if_idle && self(paged).holds_)
            return nullptr;
        /* Its pages may be about to go, and whoever takes the pointer next must get them back. */
        if (only_if_idle)
            self(paged).renew_watch();
        return self(paged).memory_;
    }

    static void *attach(void *paged, void *memory) {
        Guard guard(self(paged).lock_);
        return std::exchange(self(paged).memory_, memory);
    }

    /* A holder who comes too late has not been shown the address yet. */
    static void *detach(void *paged, int regardless) {
        Guard guard(self(paged).lock_);
        return regardless || !self(paged).holds_ ? attach(paged, nullptr) : nullptr;
    }

    static int record_stream(void *paged, pageweave_stream stream, unsigned flags) {
        Guard guard(self(paged).lock_);
        auto record = flags ? pageweave_record_stream : pageweave_record_transient_stream;
        return record(self(paged).memory_, self(paged).device_, stream) == PAGEWEAVE_OK;
    }

    static void *allocate(size_t size, int device, pageweave_stream stream, unsigned flags) try {
        return allocate_from_heap(size, device, stream, flags);
    } catch (...) {
        fetch_error = std::current_exception();
        return nullptr;
    }

    static void free(void *memory) {
        reason_for_failure([&] { free_to_heap(memory); });
    }

    static void wake(int ordinal) {
        PagedDevice &device = paged_devices.at(ordinal);
        std::lock_guard<std::mutex> listing(device.lock);
        device.awake = pageweave_paging_has_woken = true;
        for (Paged *paged : std::exchange(device.dormant, {})) {
            paged->among_dormant_.reset();
            Guard guard(paged->lock_);
            if (!paged->holds_)
                paged->open(0, nullptr, PAGEWEAVE_PERMANENT_STREAM);
        }
    }

    static void bury(void *dying) {
        if (in_forked_child)
            return;
        auto paged = c10::intrusive_ptr<Paged>::reclaim(&self(dying));
        PagedDevice &device = paged_devices.at(paged->device_);
        std::unique_lock<std::mutex> listing(device.lock);
        if (paged->among_dormant_)
            device.dormant.erase(*paged->among_dormant_);
        listing.unlock();

        std::unique_lock<std::recursive_mutex> guard(paged->lock_);
        paged->dead_ = true;
        pageweave_buffer *buffer = std::exchange(paged->buffer_, nullptr);
        guard.unlock();
        if (pageweave_buffer_close(buffer) != PAGEWEAVE_OK)
            std::fprintf(stderr, "pageweave: a tensor is never freed, because %s\n",
                         pageweave_last_error());
        else if (paged->memory_)
            free(paged->memory_);
        if (paged->placeholder_)
            placeholders.give(paged->placeholder_, paged->size_);
    }

    /* Of two threads that both open one, the later leaves its own empty. */
    static void open_manager(c10::DeviceIndex ordinal) {
        const pageweave_owner owner{
            locate,        attach,   detach,
            record_stream, allocate, [](void *) -> void * { return nullptr; },
            free,          1,        wake};
        pageweave_manager *opened = nullptr, *first = nullptr;
        check(pageweave_manager_open(&opened, ordinal, &owner, sizeof owner));
        paged_devices.at(ordinal).manager.compare_exchange_strong(first, opened);
    }
};

using Watch = PointerWatch<Owner::bury, note_pointer_taken>;

bool install_storages() {
    static const PagingHooks hooks{[](const c10::DataPtr &data, c10::cuda::CUDAStream stream) {
                                       if (Paged *paged = Paged::of(data))
                                           paged->record_stream(stream);
                                   },
                                   note_pointer_taken,
                                   [](c10::StorageImpl &storage, Visitor visit) {
                                       Paged *paged = Paged::of(storage);
                                       if (paged)
                                           paged->inspect(visit);
                                       return paged != nullptr;
                                   }};
    allocate_from_heap = reinterpret_cast<decltype(allocate_from_heap)>(
        dlsym(RTLD_DEFAULT, "pageweave_adapter_allocate"));
    free_to_heap = caching::get()->raw_deleter();
    pthread_atfork(nullptr, nullptr, [] { in_forked_child = true; });
    reinterpret_cast<decltype(&pageweave_adapter_set_paging)>(
        dlsym(RTLD_DEFAULT, "pageweave_adapter_set_paging"))(&hooks);
    return Watch::install();
}

pageweave_manager *awake_manager(c10::DeviceIndex device) {
    return paged_devices[device].awake ? paged_devices[device].manager.load() : nullptr;
}

Paged *Paged::of(const c10::DataPtr &data) {
    return in_forked_child ? nullptr : static_cast<Paged *>(Watch::watcher_of(data));
}

Paged *Paged::of(c10::StorageImpl &storage) { return of(pointer_of(storage)); }

Paged::Paged(c10::StorageImpl &storage)
    : storage_(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage)),
      size_(storage.nbytes()), device_(storage.device().index()),
      memory_(pointer_of(storage).get()), shown_(memory_) {}

Paged *Paged::adopt(c10::StorageImpl &storage, bool escaped) {
    pageweave_block_info block;
    if (pointer_of(storage).get_deleter() != free_to_heap || storage.nbytes() < SMALLEST_PAGED ||
        pageweave_describe(pointer_of(storage).get(), &block, sizeof block) != PAGEWEAVE_OK ||
        block.overflowed)
        return of(storage);
    PagedDevice &device = paged_devices.at(block.device);
    if (!device.manager)
        Owner::open_manager(storage.device().index());
    auto paged = c10::make_intrusive<Paged>(storage);
    paged->exposure_ = escaped ? PAGEWEAVE_ESCAPES : 0;

    std::lock_guard<std::mutex> listing(device.lock);
    if (Paged *earlier = of(storage))
        return earlier;
    if (!device.awake)
        paged->among_dormant_ = device.dormant.insert(device.dormant.end(), paged.get());
    Guard guard(paged->lock_);
    paged->context_ = Watch::begin(storage, paged.get());
    return paged.release();
}

/* The memory can be moved to another storage, but only by taking its pointer. */
bool Paged::is_attached() {
    return !dead_ && pointer_of(*storage_._unsafe_get_target()).get_context() == context_;
}

void Paged::renew_watch() {
    if (!Watch::CLEARS_ITSELF)
        return;
    Guard guard(lock_);
    if (is_attached())
        Watch::renew(*storage_._unsafe_get_target());
}

void Paged::show(void *address) {
    if (is_attached())
        repoint(pointer_of(*storage_._unsafe_get_target()), std::exchange(shown_, address),
                address);
}

void *Paged::identity() {
    Guard guard(lock_);
    if (!exposure_ && !placeholder_ && !(placeholder_ = placeholders.take(size_)))
        exposure_ = PAGEWEAVE_WIRES;
    return exposure_ ? memory_ : placeholder_;
}

/* If anything fails, the storage stays where it is. */
void Paged::open(uint64_t site, cudaStream_t stream, unsigned flags) noexcept {
    void *shown = identity();
    if (buffer_ || dead_ ||
        pageweave_buffer_open(&buffer_, paged_devices[device_].manager, size_, this) !=
            PAGEWEAVE_OK)
        return;
    if (pageweave_buffer_access(buffer_, site, stream, flags | exposure_) != PAGEWEAVE_OK)
        return;
    show(shown);
    pageweave_buffer_leave(buffer_);
}

pageweave_buffer *Paged::buffer() {
    Guard guard(lock_);
    return buffer_;
}

void Paged::inspect(Visitor visit) {
    Guard guard(lock_);
    visit(memory_, buffer_);
}

bool Paged::hold() {
    Guard guard(lock_);
    holds_++;
    return buffer_;
}

void Paged::access(uint64_t site, c10::cuda::CUDAStream stream, unsigned flags) {
    pageweave_status status =
        pageweave_buffer_access(buffer_, site, stream, flags | flags_for(stream));
    std::exception_ptr error = std::exchange(fetch_error, nullptr);
    if (error && status != PAGEWEAVE_OK)
        std::rethrow_exception(error);
    check(status);
}

void Paged::announce(uint64_t site, c10::cuda::CUDAStream stream, unsigned flags) {
    access(site, stream, flags);
    Guard guard(lock_);
    show(memory_);
}

void Paged::release(int announcements, uint64_t site, c10::cuda::CUDAStream stream) noexcept {
    std::unique_lock<std::recursive_mutex> guard(lock_);
    bool unheard = !buffer_ && !dead_ && paged_devices[device_].awake;
    holds_--;
    renew_watch();
    if (buffer_ && !holds_ && !exposure_)
        show(placeholder_);
    for (; buffer_ && announcements; announcements--)
        pageweave_buffer_leave(buffer_);
    if (unheard && !holds_) {
        open(site, stream, flags_for(stream));
    } else if (unheard) {
        /* The last holder will tell the library of its own stream alone. */
        cudaStreamSynchronize(stream);
    }
}

/* With no hold, so that the library may still move it. */
void Paged::expose(uint64_t site, c10::cuda::CUDAStream stream, unsigned flags) {
    std::unique_lock<std::recursive_mutex> guard(lock_);
    if (!buffer_) {
        exposure_ |= flags;
        if (!holds_ && paged_devices[device_].awake)
            open(site, stream, flags_for(stream));
        return;
    }
    guard.unlock();
    access(site, stream, flags);
    guard.lock();
    exposure_ |= flags;
    show(memory_);
    pageweave_buffer_leave(buffer_);
}

void Paged::disown() {
    std::unique_lock<std::recursive_mutex> guard(lock_);
    if (!is_attached())
        return;
    c10::StorageImpl &storage = *storage_._unsafe_get_target();
    void *memory = std::exchange(memory_, nullptr);
    guard.unlock();
    storage.set_data_ptr_noswap(c10::DataPtr(memory, memory, free_to_heap, storage.device()));
}

/* Memory that it gets later is recorded on each stream that is announced. */
void Paged::record_stream(c10::cuda::CUDAStream stream) {
    Guard guard(lock_);
    check(pageweave::record_stream(memory_, stream));
}

} // namespace pageweave::paging
